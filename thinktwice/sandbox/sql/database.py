"""Open a database in a worker without creating or changing a file.

`mode=ro` is not enough: for a database in WAL mode, SQLite still creates the log (`-wal`) and
writes its index (`-shm`). This must not run in the caller's process, since closing a file releases
all of that process's POSIX locks on it, including those of the caller's own connections.
"""

import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import quote

if sys.platform != "win32":
    import fcntl

_LOCKLESS_VFS = "win32-none" if sys.platform == "win32" else "unix-none"
# From SQLite's file format.
_READ_VERSION_OFFSET, _WAL_READ_VERSION = 19, b"\x02"
_SHARED_LOCK_OFFSET, _SHARED_LOCK_LENGTH = 2**30 + 2, 510


@contextmanager
def open_database(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a read-only connection that sees every committed row.

    Raises:
        BlockingIOError: A writer holds the lock, or opened the database during the block.
    """
    log_path, index_path = Path(f"{path}-wal"), Path(f"{path}-shm")

    def get_file_state() -> tuple[bool, bool, int]:
        return log_path.exists(), index_path.exists(), path.stat().st_mtime_ns

    with path.open("rb") as file:
        if sys.platform != "win32":  # SQLite's shared lock keeps writers from deleting the log.
            fcntl.lockf(
                file, fcntl.LOCK_SH | fcntl.LOCK_NB, _SHARED_LOCK_LENGTH, _SHARED_LOCK_OFFSET
            )
        file.seek(_READ_VERSION_OFFSET)
        uses_wal = file.read(1) == _WAL_READ_VERSION
        has_log, has_index, _ = initial_state = get_file_state()
        # Without both files no writer is connected, and SQLite could lock only by creating them.
        is_lockless = uses_wal and not (has_log and has_index)
        if not is_lockless:
            option = "readonly_shm=1"
        else:
            option = f"vfs={_LOCKLESS_VFS}" if has_log else "immutable=1"
        uri = f"file:{quote(bytes(path))}?mode=ro&{option}"
        with closing(sqlite3.connect(uri, timeout=0, uri=True, autocommit=True)) as connection:
            try:
                connection.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
                if is_lockless:  # The log's index is then kept in memory.
                    connection.execute("PRAGMA locking_mode = EXCLUSIVE")
                connection.execute("PRAGMA temp_store = MEMORY")
                connection.execute("PRAGMA query_only = ON")
                yield connection
            finally:
                if is_lockless and get_file_state() != initial_state:
                    raise BlockingIOError("a writer opened the database during the query")
