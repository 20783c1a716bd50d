"""What a request means to a ClickHouse server."""

import json
import re
import traceback
import uuid
import zlib
from urllib.parse import parse_qsl

from . import compression
from .access import Access
from .engine import Context, Engine
from .errors import ServerError, refusal
from .wire import Request, Response

_MAX_FIELD = 128 << 10  # http_max_field_value_size
# URL parameters that are not settings, or that tune a streaming which the front does not do.
_NOT_SETTINGS = frozenset(
    """buffer_size client_protocol_version compress database decompress default_format password
    query query_id quota_key stacktrace user wait_end_of_query""".split()
)


def answer(engine: Engine, access: Access, request: Request) -> Response:
    path, _, query_string = request.target.partition("?")
    if request.method not in ("GET", "HEAD", "POST"):
        return Response(501, b"")
    if request.method != "POST" and (path in ("/ping", "/replicas_status") or request.target == "/"):
        return Response(200, b"Ok.\n")
    if path != "/":
        return Response(404, f"There is no handle {path}\n".encode(errors="replace"))
    try:
        return _run_query(engine, access, request, query_string)
    except ServerError as error:
        failure = error
    except Exception as error:
        traceback.print_exc()
        failure = refusal(1001, "STD_EXCEPTION", f"The HTTP front failed: {error!r}")
    headers = {"X-ClickHouse-Exception-Code": str(failure.code)}
    return Response(failure.status, failure.text + b"\n", headers)


def _run_query(engine: Engine, access: Access, request: Request, query_string: str) -> Response:
    headers = request.headers
    fields = dict(parse_qsl(query_string, keep_blank_values=True, errors="surrogateescape"))
    body = _decode_content(request)
    if headers.get("content-type", "").startswith("multipart/form-data"):
        fields |= _form_fields(headers["content-type"], body)
        body = b""
    if any(len(_bytes(value)) > _MAX_FIELD for value in fields.values()):
        raise refusal(1000, "POCO_EXCEPTION", "HTML Form Exception: Field value too long")
    access.authenticate(headers, fields)
    if fields.get("decompress") == "1":
        body = compression.decompress(body)
    text = _bytes(fields["query"]) + b"\n" + body if fields.get("query") else body

    params, settings = {}, {}
    for name, value in fields.items():
        if name.startswith("param_"):
            params[name.removeprefix("param_")] = _escape_binary(value)
        elif name not in _NOT_SETTINGS:
            settings[name] = value
    if request.method != "POST" and settings.get("readonly", "0") == "0":
        settings["readonly"] = "2"
    database = fields.get("database") or headers.get("x-clickhouse-database") or "default"
    output_format = fields.get("default_format") or headers.get("x-clickhouse-format") or "TabSeparated"

    result = engine.run(text, Context(database, tuple(settings.items())), output_format, params)
    summary = {name: str(value) for name, value in result.summary.items()}
    return Response(
        200,
        compression.compress(result.output) if fields.get("compress") == "1" else result.output,
        {
            "X-ClickHouse-Query-Id": fields.get("query_id") or str(uuid.uuid4()),
            "X-ClickHouse-Summary": json.dumps(summary, separators=(",", ":")),
        },
    )


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _escape_binary(value: str) -> str:
    """The extension takes parameters as UTF-8 only, but the engine reads \\xNN in them."""
    return _bytes(value).decode(errors="backslashreplace")


def _decode_content(request: Request) -> bytes:
    encoding = request.headers.get("content-encoding")
    if not encoding:
        return request.body
    if encoding not in ("gzip", "deflate"):
        raise refusal(48, "NOT_IMPLEMENTED", f"The front does not read Content-Encoding {encoding}")
    try:
        return zlib.decompress(request.body, zlib.MAX_WBITS | 32)
    except zlib.error as error:
        raise refusal(354, "ZLIB_INFLATE_FAILED", str(error)) from error


def _form_fields(content_type: str, body: bytes) -> dict[str, str]:
    boundary = re.search(r'boundary="?([^";]+)', content_type)
    if not boundary:
        raise refusal(36, "BAD_ARGUMENTS", "The multipart form has no boundary")
    fields = {}
    for part in (b"\r\n" + body).split(b"\r\n--" + _bytes(boundary[1]))[1:-1]:
        head, _, value = part.partition(b"\r\n\r\n")
        name = re.search(rb'\bname="?([^";\r]*)', head)
        if not name or b"filename=" in head:
            raise refusal(48, "NOT_IMPLEMENTED", "The front does not take external tables")
        fields[name[1].decode(errors="replace")] = value.decode(errors="surrogateescape")
    return fields
