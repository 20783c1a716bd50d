"""Holds JSON against the types of grafana-foundation-sdk, which Grafana generates from its own schema.

The SDK's `from_json` accepts anything, so the types are walked here. A key that they lack is a fault.
"""

import enum
import importlib
import inspect
import re
import types
import typing
from collections.abc import Iterator
from functools import cache
from typing import Any


def models(module: str) -> Any:
    return importlib.import_module(f"grafana_foundation_sdk.models.{module}")


@cache
def fields(model: type[Any]) -> dict[str, Any]:
    """The type of each JSON key. Only `to_json` knows which attribute a key stands for."""
    hints = typing.get_type_hints(model)
    pairs = re.findall(r'"(\w+)"(?::|\] =) self\.(\w+)', inspect.getsource(model.to_json))
    return {key: hints[attribute] for key, attribute in pairs}


def is_optional(hint: Any) -> bool:
    return types.NoneType in typing.get_args(hint)


def is_scalar(value: Any, hint: type) -> bool:
    return type(value) is hint or (hint is float and type(value) is int)


def faults(value: Any, hint: Any, path: str) -> Iterator[str]:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is object or hint is importlib.import_module("grafana_foundation_sdk.cog.variants").Dataquery:
        # The schema leaves these to the plugin, and `panel_faults` looks at them.
        return
    if origin in (typing.Union, types.UnionType):
        choices = [choice for choice in arguments if value is None or choice is not types.NoneType]
        yield from min((list(faults(value, choice, path)) for choice in choices), key=len)
    elif origin is typing.Literal or isinstance(hint, enum.EnumType):
        allowed = arguments or tuple(member.value for member in hint)
        if value not in allowed:
            yield f"{path}: {value!r} is not one of {allowed}"
    elif origin is list and isinstance(value, list):
        for index, item in enumerate(value):
            yield from faults(item, arguments[0], f"{path}[{index}]")
    elif origin is dict and isinstance(value, dict):
        for key, item in value.items():
            yield from faults(item, arguments[1], f"{path}.{key}")
    elif hasattr(hint, "to_json") and isinstance(value, dict):
        known = fields(hint)
        yield from (
            f"{path}: {key!r} is missing" for key in known if key not in value and not is_optional(known[key])
        )
        for key, item in value.items():
            if key in known:
                yield from faults(item, known[key], f"{path}.{key}")
            else:
                yield f"{path}: {key!r} is not in the schema"
    elif not is_scalar(value, hint):
        yield f"{path}: {value!r} is not {getattr(hint, '__name__', hint)}"


def panel_faults(panel: Any, path: str) -> Iterator[str]:
    plugin, defaults = models(panel["type"]), panel["fieldConfig"]["defaults"]
    yield from faults(panel["options"], plugin.Options, f"{path}.options")
    if "custom" in defaults:
        yield from faults(defaults["custom"], plugin.FieldConfig, f"{path}.custom")
    yield from faults(
        panel["targets"], types.GenericAlias(list, models("prometheus").Dataquery), f"{path}.targets"
    )
    if defaults["unit"] not in vars(models("units")).values():
        yield f"{path}: {defaults['unit']!r} is not a unit"


def dashboard_faults(board: Any, path: str) -> Iterator[str]:
    yield from faults(board, models("dashboard").Dashboard, path)
    for index, panel in enumerate(board["panels"]):
        if panel["type"] != "row":
            yield from panel_faults(panel, f"{path}.panels[{index}]")
