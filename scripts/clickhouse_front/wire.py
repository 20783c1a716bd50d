"""HTTP/1.1 framing. http.server is not used: it refuses URLs that ClickHouse accepts."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from http import HTTPStatus
from io import BufferedReader

_MAX_LINE = 1 << 20  # http_max_uri_size


@dataclass
class Request:
    method: str
    target: str
    headers: dict[str, str]
    body: bytes
    keep_alive: bool


@dataclass
class Response:
    status: int
    body: bytes
    headers: dict[str, str] = field(default_factory=dict)


def _line(stream: BufferedReader) -> str:
    line = stream.readline(_MAX_LINE)
    if len(line) == _MAX_LINE:
        raise ValueError("a line is too long")
    if not line.endswith(b"\n"):
        raise EOFError
    return line.rstrip(b"\r\n").decode(errors="surrogateescape")


def _exactly(stream: BufferedReader, size: int) -> bytes:
    if size < 0:
        raise ValueError("a length is negative")
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


def _chunks(stream: BufferedReader) -> bytes:
    chunks = []
    while size := int(_line(stream).partition(";")[0], 16):
        chunks.append(_exactly(stream, size))
        _line(stream)
    while _line(stream):
        pass
    return b"".join(chunks)


def _read(client: socket.socket, stream: BufferedReader) -> Request:
    method, target, version = _line(stream).split(" ")
    headers = {}
    while line := _line(stream):
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    if headers.get("expect", "").lower() == "100-continue":
        client.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
    if headers.get("transfer-encoding", "").lower() == "chunked":
        body = _chunks(stream)
    else:
        body = _exactly(stream, int(headers.get("content-length", "0")))
    connection = headers.get("connection", "keep-alive" if version == "HTTP/1.1" else "close")
    return Request(method, target, headers, body, connection.lower() != "close")


def _head(response: Response, keep_alive: bool) -> bytes:
    headers = {
        "Content-Type": "text/plain; charset=UTF-8",
        **response.headers,
        "Content-Length": str(len(response.body)),
        "Connection": "Keep-Alive" if keep_alive else "Close",
    }
    lines = [f"HTTP/1.1 {response.status} {HTTPStatus(response.status).phrase}"]
    lines += (f"{name}: {value}" for name, value in headers.items() if value.isprintable())
    return "\r\n".join([*lines, "", ""]).encode()


def serve_connection(client: socket.socket, answer: Callable[[Request], Response]) -> None:
    with client.makefile("rb") as stream:
        try:
            while True:
                try:
                    request = _read(client, stream)
                except ValueError as error:
                    response = Response(400, f"Malformed request: {error}\n".encode())
                    client.sendall(_head(response, False) + response.body)
                    return
                response = answer(request)
                body = b"" if request.method == "HEAD" else response.body
                client.sendall(_head(response, request.keep_alive) + body)
                if not request.keep_alive:
                    return
        except (EOFError, ConnectionError):
            # The client left. A request that it did not finish has not run.
            return
