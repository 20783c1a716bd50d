"""Grafana's JSON for panels, rows and variables."""

from typing import Any

from .queries import MEMORY, Answer, first_of

Json = dict[str, Any]

DATASOURCE = {"type": "prometheus", "uid": "${datasource}"}
GRID_WIDTH = 24
HEIGHTS = {"stat": 5, "timeseries": 8}
PANELS_ACROSS = {"stat": 4, "timeseries": 3}


def _panel(kind: str, title: str, about: str, queries: dict[str, str], options: Json, defaults: Json) -> Json:
    """`queries` go from the legend to the expression."""
    is_stat = kind == "stat"
    targets = [
        {
            "refId": chr(ord("A") + place),
            "datasource": DATASOURCE,
            "expr": expression,
            "legendFormat": legend,
            # A stat of the range's last value would go on showing what a dead process once said.
            "instant": is_stat,
            "range": not is_stat,
        }
        for place, (legend, expression) in enumerate(queries.items())
    ]
    return {
        "type": kind,
        "title": title,
        "description": about,
        "datasource": DATASOURCE,
        "targets": targets,
        "options": options,
        "fieldConfig": {"defaults": defaults, "overrides": []},
    }


def stat(title: str, about: str, query: str, unit: str, limits: dict[float, str], **defaults: Any) -> Json:
    """One tile for each pipeline. It is green below the first of `limits`, and plain without any."""
    options = {
        "reduceOptions": {"calcs": ["lastNotNull"], "values": False},
        "colorMode": "value",
        "graphMode": "none",
        "justifyMode": "center",
        "textMode": "auto",
        "orientation": "horizontal",
        "wideLayout": True,
        "showPercentChange": False,
        "percentChangeColorMode": "standard",
    }
    steps = [{"value": None, "color": "green" if limits else "text"}]
    thresholds = {
        "mode": "absolute",
        "steps": [*steps, *({"value": at, "color": colour} for at, colour in limits.items())],
    }
    defaults = {
        "unit": unit,
        "noValue": "Unknown",
        "color": {"mode": "thresholds"},
        "thresholds": thresholds,
        **defaults,
    }
    if limits:
        # Without this, a tile with no value would take the colour of a good one.
        unknown = {"match": "null+nan", "result": {"text": defaults["noValue"], "color": "text", "index": 0}}
        defaults["mappings"] = [{"type": "special", "options": unknown}]
    return _panel("stat", title, about, {"{{namespace}} {{pipeline}}": query}, options, defaults)


def verdict(title: str, about: str, answers: list[Answer]) -> Json:
    words = {
        str(place): {"text": answer.text, "color": answer.colour, "index": place}
        for place, answer in enumerate(answers, 1)
    }
    return stat(title, about, first_of(answers), "none", {}, mappings=[{"type": "value", "options": words}])


def graph(title: str, about: str, unit: str, queries: dict[str, str], *, from_zero: bool = True) -> Json:
    options = {
        "legend": {"displayMode": "list", "placement": "bottom", "showLegend": True, "calcs": []},
        "tooltip": {"mode": "multi", "sort": "desc"},
    }
    custom = {
        "drawStyle": "line",
        "lineWidth": 1,
        "fillOpacity": 10,
        "showPoints": "never",
        "spanNulls": False,
    }
    defaults = {"unit": unit, "color": {"mode": "palette-classic"}, "custom": custom}
    return _panel(
        "timeseries", title, about, queries, options, {**defaults, **({"min": 0} if from_zero else {})}
    )


def _label_variable(label: str, matchers: str, everything: str | None) -> Json:
    """`label_values` would forget a pipeline that has been dead for longer than the range on show."""
    seen = f"last_over_time(tidemark_build_info{matchers}[{MEMORY}])"
    variable = {
        "type": "query",
        "name": label,
        "label": label.capitalize(),
        "datasource": DATASOURCE,
        "query": f"query_result(group by ({label}) ({seen}))",
        "regex": f'/{label}="([^"]+)"/',
        "refresh": 2,
        "sort": 1,
    }
    if everything is None:
        return variable
    current = {"text": ["All"], "value": ["$__all"]}
    return {**variable, "multi": True, "includeAll": True, "allValue": everything, "current": current}


def _lay_out(rows: dict[str, list[Json]]) -> list[Json]:
    placed: list[Json] = []
    top = 0
    for title, panels in rows.items():
        position = {"x": 0, "y": top, "w": GRID_WIDTH, "h": 1}
        placed.append({"type": "row", "title": title, "collapsed": False, "panels": [], "gridPos": position})
        top += 1
        across, height = PANELS_ACROSS[panels[0]["type"]], HEIGHTS[panels[0]["type"]]
        for first in range(0, len(panels), across):
            line = panels[first : first + across]
            width = GRID_WIDTH // len(line)
            for place, panel in enumerate(line):
                placed.append({**panel, "gridPos": {"x": place * width, "y": top, "w": width, "h": height}})
            top += height
    return [{"id": number, **panel} for number, panel in enumerate(placed, 1)]


def dashboard(uid: str, title: str, rows: dict[str, list[Json]], *, many_pipelines: bool = False) -> Json:
    link = {
        "type": "dashboards",
        "title": "Tidemark",
        "tags": ["tidemark"],
        "icon": "external link",
        "tooltip": "",
        "asDropdown": False,
        "targetBlank": False,
        "includeVars": True,
        "keepTime": True,
    }
    variables = [
        {
            "type": "datasource",
            "name": "datasource",
            "label": "Data source",
            "query": "prometheus",
            "refresh": 1,
        },
        # Outside Kubernetes there is no such label, which both `.*` and an empty value match.
        _label_variable("namespace", "", ".*" if many_pipelines else None),
        _label_variable("pipeline", '{namespace=~"$namespace"}', ".+" if many_pipelines else None),
    ]
    return {
        "uid": f"tidemark-{uid}",
        "title": f"Tidemark: {title}",
        "tags": ["tidemark"],
        "schemaVersion": 39,
        "editable": True,
        "graphTooltip": 1,
        "refresh": "30s",
        "time": {"from": "now-1h", "to": "now"},
        "annotations": {"list": []},
        "links": [link],
        "templating": {"list": variables},
        "panels": _lay_out(rows),
    }
