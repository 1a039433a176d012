"""Run one query in a worker, and deny every operation but reading."""

import re
import sqlite3
import time
from itertools import islice
from pathlib import Path
from typing import Any

from thinktwice.sandbox.sql.database import open_database
from thinktwice.sandbox.wire import SandboxError

RETRY_DELAY_SECONDS = 0.01

_ALLOWED_ACTIONS = {
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_RECURSIVE,
    # Virtual tables compile these when they are opened. The read-only connection never runs them.
    sqlite3.SQLITE_INSERT,
    sqlite3.SQLITE_UPDATE,
    sqlite3.SQLITE_DELETE,
}
_DENIED_FUNCTIONS = {"load_extension", "fts3_tokenizer"}  # Both give access to native code.
_SCHEMA_PRAGMAS = {
    "foreign_key_list",
    "index_info",
    "index_list",
    "index_xinfo",
    "table_info",
    "table_list",
    "table_xinfo",
}
_FULL_TEXT_PRAGMAS = {"data_version", "page_size"}  # Full-text tables read these.
_READ_ONLY_HINT = "run_sql runs one read-only query, such as SELECT"
_HINT_BY_ERROR_CODE = {
    sqlite3.SQLITE_AUTH: _READ_ONLY_HINT,
    sqlite3.SQLITE_READONLY: _READ_ONLY_HINT,
    sqlite3.SQLITE_READONLY_ROLLBACK: "open the database for writing once, to roll back an "
    "interrupted transaction",
    sqlite3.SQLITE_NOTADB: "database_path must name an unencrypted SQLite file",
}
_RETRYABLE_ERROR_CODES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_BUSY_RECOVERY,
    sqlite3.SQLITE_READONLY_CANTINIT,  # This and the next: a writer is rebuilding the log's index.
    sqlite3.SQLITE_READONLY_RECOVERY,
}
_TOKEN = re.compile(
    r"""'[^']*' | "[^"]*" | `[^`]*` | \[[^\]]*\] | --[^\n]* | /\*.*?(?:\*/|\Z)
      | (?:[\w$]|[^\x00-\x7f])+ | [()]""",
    re.VERBOSE | re.DOTALL,
)


def run_query(
    database_path: str, query: str, max_rows: int, seconds: float
) -> tuple[tuple[str, ...], tuple[Any, ...], bool]:
    """Return the fields of a `QueryResult`, waiting up to `seconds` for a locked database."""
    deadline = time.monotonic() + seconds
    while True:
        try:
            with open_database(Path(database_path)) as connection:
                return *_fetch_rows(connection, query, max_rows), _has_outer_order_by(query)
        except BlockingIOError:
            pass
        except sqlite3.Error as error:
            error_code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR)
            if error_code not in _RETRYABLE_ERROR_CODES:
                hint = _HINT_BY_ERROR_CODE.get(error_code)
                raise SandboxError(f"{error}: {hint}" if hint else str(error)) from None
        if time.monotonic() > deadline:
            raise SandboxError(
                f"the database is locked by a writer after seconds={seconds}: "
                "commit its transaction, or raise seconds"
            )
        time.sleep(RETRY_DELAY_SECONDS)


def _fetch_rows(
    connection: sqlite3.Connection, query: str, max_rows: int
) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    connection.text_factory = _decode_text
    connection.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # VACUUM INTO attaches its target too.
    connection.set_authorizer(_authorize_action)
    cursor = connection.execute(query)
    if cursor.description is None:
        raise SandboxError(f"{_READ_ONLY_HINT}, not {query!r}")
    rows = tuple(islice(cursor, max_rows))
    if cursor.fetchone() is not None:
        raise SandboxError(
            f"the row limit was exceeded: raise max_rows={max_rows}, or add a LIMIT clause"
        )
    return tuple(column[0] for column in cursor.description), rows


def _authorize_action(action: int, name: str | None, argument: str | None, *_: str | None) -> int:
    if action == sqlite3.SQLITE_FUNCTION:
        is_allowed = argument not in _DENIED_FUNCTIONS
    elif action == sqlite3.SQLITE_PRAGMA:
        pragma = str(name).lower()
        is_allowed = pragma in _SCHEMA_PRAGMAS or (pragma in _FULL_TEXT_PRAGMAS and not argument)
    else:
        is_allowed = action in _ALLOWED_ACTIONS
    return sqlite3.SQLITE_OK if is_allowed else sqlite3.SQLITE_DENY


def _decode_text(data: bytes) -> str | bytes:
    """Keep invalid UTF-8 as bytes, since replacement characters would make distinct texts equal."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _has_outer_order_by(query: str) -> bool:
    """Detect the reserved word ORDER outside parentheses, quotes and comments."""
    depth = 0
    for token in _TOKEN.findall(query):
        depth += (token == "(") - (token == ")")
        if depth == 0 and token.upper() == "ORDER":
            return True
    return False
