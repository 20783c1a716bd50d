"""Just enough lexing to tell where an INSERT's text ends and its data begins."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_TOKEN = re.compile(
    rb"""(?P<skip> \s+ | (?:--|//|\#[ !])[^\n]* | /\*.*?\*/ )
    | '(?:[^'\\]++|\\.|'')*+' | "(?:[^"\\]++|\\.|"")*+" | `(?:[^`\\]++|\\.|``)*+`
    | \$(?P<tag>\w*)\$.*?\$(?P=tag)\$
    | \w+ | .""",
    re.VERBOSE | re.DOTALL,
)
# A server skips blanks and at most one line end after the format's name.
_BEFORE_DATA = re.compile(rb"[ \t\f]*\r?\n?")
# After one of these, a word is a name even if it is spelled like a keyword.
_BEFORE_NAME = (b"INTO", b"TABLE", b"FUNCTION", b"FROM", b"AS", b"SELECT", b".", b",", b"=")


@dataclass
class Insert:
    """An INSERT with data, cut where `FROM INFILE` belongs."""

    target: bytes
    clauses: bytes
    data: memoryview


def _tokens(text: bytes) -> Iterator[re.Match[bytes]]:
    return (token for token in _TOKEN.finditer(text) if token["skip"] is None)


def _outer_tokens(text: bytes) -> Iterator[re.Match[bytes]]:
    depth = 0
    for token in _tokens(text):
        if token[0] in (b"(", b"{"):
            depth += 1
        elif token[0] in (b")", b"}"):
            depth -= 1
        if depth == 0:
            yield token


def first_word(text: bytes) -> bytes:
    return next((token[0].upper() for token in _tokens(text)), b"")


def has_second_statement(text: bytes) -> bool:
    if b";" not in text:
        return False
    ended = False
    for token in _tokens(text):
        if token[0] == b";":
            ended = True
        elif ended:
            return True
    return False


def split_insert(text: bytes) -> Insert | None:
    """Cuts an INSERT … FORMAT. The engine reads VALUES and a plain SELECT by itself."""
    cut = None
    selects = False
    previous = b""
    tokens = _outer_tokens(text)
    for token in tokens:
        word = token[0].upper()
        is_name = previous in _BEFORE_NAME
        previous = b"name" if is_name and word not in (b"TABLE", b"FUNCTION") else word
        if is_name:
            continue
        if word == b"VALUES" and not selects:
            return None
        if word in (b"SETTINGS", b"SELECT", b"WITH", b"FORMAT"):
            cut = cut or token.start()
            selects |= word == b"SELECT"
        if word == b"FORMAT" and (name := next(tokens, None)):
            if selects and not re.search(rb"(?i)\binput\s*\(", text[: token.start()]):
                return None
            gap = _BEFORE_DATA.match(text, name.end())
            assert gap
            return Insert(text[:cut], text[cut : name.end()], memoryview(text)[gap.end() :])
    return None


def quote(text: str, mark: str) -> bytes:
    escaped = text.replace("\\", "\\\\").replace(mark, "\\" + mark)
    return f"{mark}{escaped}{mark}".encode(errors="surrogateescape")
