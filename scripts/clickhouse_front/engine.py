"""The embedded engine. Its files are in the working folder."""

import importlib.util
import shutil
import tempfile
import threading
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from . import sql
from .errors import from_engine, refusal

_DATA = Path("data")
_SPOOL = Path("spool")
_ADDRESS = f"{_DATA}?config-file=config.xml"
_MAX_IDLE = 32
# These leave no state in a connection, as SET, USE and CREATE TEMPORARY TABLE do.
_STATELESS = (b"SELECT", b"WITH", b"INSERT", b"DESCRIBE", b"DESC", b"EXISTS", b"SHOW")
# Where the embedded engine's defaults are not a server's.
_SERVER_DEFAULTS = {"implicit_select": "0", "allow_introspection_functions": "0"}
# It differs in every request, and would otherwise cost each a new connection.
_TOKEN = "insert_deduplication_token"


class _Connection(Protocol):
    def query(self, text: bytes, output_format: str, *, params: dict[str, str] = ...) -> Any: ...
    def close(self) -> None: ...


@dataclass(frozen=True)
class Context:
    """What a connection has been told, and so which requests may reuse it."""

    database: str
    settings: tuple[tuple[str, str], ...]


@dataclass
class Result:
    output: bytes
    summary: dict[str, int]


def _load_extension() -> Any:
    # `import chdb` opens and closes the engine once, after which Kafka tables do not work.
    package = importlib.util.find_spec("chdb")
    assert package and package.origin
    path = next(Path(package.origin).parent.glob("_chdb.*so"))
    spec = importlib.util.spec_from_file_location("_chdb", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _prepare_files() -> None:
    shutil.rmtree(_SPOOL, ignore_errors=True)
    _SPOOL.mkdir()
    shutil.copyfile(Path(__file__).with_name("config.xml"), "config.xml")
    metadata = _DATA / "metadata"
    metadata.mkdir(parents=True, exist_ok=True)
    definition = metadata / "default.sql"
    if not definition.exists():
        draft = _SPOOL / "default.sql"
        draft.write_text(f"ATTACH DATABASE _ UUID '{uuid.uuid4()}' ENGINE = Atomic\n")
        draft.rename(definition)
    # The engine would give its built-in database the UUID in this link, and abort on the clash.
    (metadata / "default").unlink(missing_ok=True)


class Engine:
    def __init__(self) -> None:
        _prepare_files()
        self._extension = _load_extension()
        self._extension.set_signal_handlers_enabled(0)
        # The engine shuts down when its last connection closes.
        self._keeper: _Connection = self._extension.connect(_ADDRESS)
        self._idle: list[tuple[Context, _Connection]] = []
        self._lock = threading.Lock()

    def run(self, text: bytes, context: Context, output_format: str, params: dict[str, str]) -> Result:
        verb = sql.first_word(text)
        if not verb:
            raise refusal(62, "SYNTAX_ERROR", "Empty query")
        insert = sql.split_insert(text) if verb == b"INSERT" else None
        if insert is None:
            if sql.has_second_statement(text):
                raise refusal(62, "SYNTAX_ERROR", "Syntax error (Multi-statements are not allowed)")
            return self._execute(verb, text, context, output_format, params)
        # Only through a file does the engine both take any bytes and report the rows it refuses.
        with tempfile.NamedTemporaryFile(dir=_SPOOL) as spool:
            spool.write(insert.data)
            spool.flush()
            path = sql.quote(str(_SPOOL / Path(spool.name).name), "'")
            text = b"%s FROM INFILE %s %s" % (insert.target, path, insert.clauses)
            return self._execute(verb, text, context, output_format, params)

    def _execute(
        self, verb: bytes, text: bytes, context: Context, output_format: str, params: dict[str, str]
    ) -> Result:
        token = dict(context.settings).get(_TOKEN)
        shared = tuple((name, "" if name == _TOKEN else value) for name, value in context.settings)
        context = Context(context.database, shared)
        connection = self._take_idle(context)
        try:
            if connection is None:
                connection = self._extension.connect(_ADDRESS)
                _configure(connection, context)
            if token:
                connection.query(b"SET %s=%s" % (_TOKEN.encode(), sql.quote(token, "'")), "Null")
            raw = connection.query(text, output_format, params=params)
            summary = {
                "read_rows": raw.storage_rows_read(),
                "read_bytes": raw.storage_bytes_read(),
                "written_rows": raw.rows_written(),
                "written_bytes": raw.bytes_written(),
                "elapsed_ns": int(raw.elapsed() * 1e9),
            }
            result = Result(raw.bytes(), summary)
            if verb in _STATELESS:
                self._keep_idle(context, connection)
                connection = None
            elif verb in (b"DROP", b"DETACH", b"RENAME"):
                # An idle connection would not notice that its database is gone.
                self._trim_idle(0)
            return result
        except (RuntimeError, UnicodeDecodeError) as error:
            raise from_engine(error) from error
        finally:
            if connection is not None:
                connection.close()

    def _take_idle(self, context: Context) -> _Connection | None:
        with self._lock:
            for index in reversed(range(len(self._idle))):
                if self._idle[index][0] == context:
                    return self._idle.pop(index)[1]
        return None

    def _keep_idle(self, context: Context, connection: _Connection) -> None:
        with self._lock:
            self._idle.append((context, connection))
        self._trim_idle(_MAX_IDLE)

    def _trim_idle(self, limit: int) -> None:
        with self._lock:
            surplus = [self._idle.pop(0) for _ in range(len(self._idle) - limit)]
        for _, connection in surplus:
            connection.close()


def _configure(connection: _Connection, context: Context) -> None:
    connection.query(b"USE " + sql.quote(context.database, "`"), "Null")
    # One statement, since `readonly` would forbid a second.
    settings = _SERVER_DEFAULTS | dict(context.settings)
    pairs = (sql.quote(name, "`") + b"=" + sql.quote(value, "'") for name, value in settings.items())
    connection.query(b"SET " + b",".join(pairs), "Null")
