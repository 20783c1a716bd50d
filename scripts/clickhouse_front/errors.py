"""Errors in the form that a server gives them."""

import re

_NAMES_BY_STATUS = {
    400: """BAD_ARGUMENTS CANNOT_COMPILE_REGEXP DUPLICATE_COLUMN ILLEGAL_COLUMN INCORRECT_DATA
        SYNTAX_ERROR THERE_IS_NO_COLUMN TOO_BIG_AST TOO_DEEP_AST TYPE_MISMATCH
        UNEXPECTED_AST_STRUCTURE UNKNOWN_ELEMENT_IN_AST VALUE_IS_OUT_OF_RANGE_OF_DATA_TYPE""",
    403: "ACCESS_DENIED AUTHENTICATION_FAILED",
    404: """UNKNOWN_AGGREGATE_FUNCTION UNKNOWN_DATABASE UNKNOWN_DATABASE_ENGINE UNKNOWN_FORMAT
        UNKNOWN_FUNCTION UNKNOWN_IDENTIFIER UNKNOWN_SETTING UNKNOWN_STORAGE UNKNOWN_TABLE
        UNKNOWN_TYPE""",
    408: "TIMEOUT_EXCEEDED",
    501: "NOT_IMPLEMENTED",
}
_STATUS = {name: status for status, names in _NAMES_BY_STATUS.items() for name in names.split()}
_PREFIXES = re.compile(rb"(Code: (\d+)\. DB::\w+: )+")
_NAME = re.compile(rb"\(([A-Z][A-Z_0-9]+)\)")


class ServerError(Exception):
    def __init__(self, code: int, name: str, text: bytes) -> None:
        super().__init__(text)
        self.code = code
        self.text = text
        self.status = 400 if name.startswith("CANNOT_PARSE_") else _STATUS.get(name, 500)


def refusal(code: int, name: str, message: str) -> ServerError:
    """An error that the front raises itself."""
    text = f"Code: {code}. DB::Exception: {message}. ({name})"
    return ServerError(code, name, text.encode(errors="replace"))


def from_engine(error: RuntimeError | UnicodeDecodeError) -> ServerError:
    # A message that quotes binary data fails to decode on its way out of the extension.
    text = bytes(error.object) if isinstance(error, UnicodeDecodeError) else str(error).encode()
    prefixes = _PREFIXES.match(text)
    if not prefixes:
        return refusal(1001, "STD_EXCEPTION", text.decode(errors="replace"))
    names = _NAME.findall(text)
    # The embedded client wraps some errors several times over.
    text = prefixes[1] + text[prefixes.end() :]
    return ServerError(int(prefixes[2]), names[-1].decode() if names else "", text)
