"""The outer layer: process-level restrictions that hold for any code in a worker."""

import faulthandler
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

NOBODY_UID = 65534

# Every audit event that is not listed is denied, so new ones in later Pythons are too.
ALLOWED_AUDIT_EVENTS = frozenset(
    {
        "builtins.id",
        "code.__new__",
        "compile",
        "exec",
        "function.__new__",
        "import",
        "object.__delattr__",
        "object.__getattr__",
        "object.__setattr__",
        "sys._getframe",
        "sys._getframemodulename",
    }
)
_DATABASE_AUDIT_EVENTS = {"fcntl.lockf", "sqlite3.connect", "sqlite3.connect/handle", "time.sleep"}


def confine_process(memory_mb: int, may_import: bool, may_read_database: bool) -> None:
    """Permanently drop access to the environment, files, the network and child processes.

    With `may_import`, Python modules stay readable: SymPy loads parts of itself on first use.
    With `may_read_database`, files stay readable, so such a worker must never run untrusted Python.
    """
    os.environ.clear()
    sys.dont_write_bytecode = True
    _exit_with_parent()
    limit_resources(memory_mb, may_open_files=may_import or may_read_database)
    deny_system_access(may_import, may_read_database)


def limit_resources(memory_mb: int, may_open_files: bool) -> None:
    """Set the system's limits on memory, file descriptors, file size and processes."""
    if sys.platform == "win32":
        return
    import resource

    if os.getuid() == 0 and not may_open_files:  # root is exempt from the limit on processes
        with suppress(OSError):
            os.setuid(NOBODY_UID)
    limits = {
        resource.RLIMIT_AS: memory_mb * 2**20,
        resource.RLIMIT_CORE: 0,
        resource.RLIMIT_FSIZE: 0,
        resource.RLIMIT_NOFILE: 16 if may_open_files else 0,
        resource.RLIMIT_NPROC: 0,
    }
    for resource_type, limit in limits.items():
        with suppress(ValueError, OSError):  # already lower, or memory on macOS
            resource.setrlimit(resource_type, (limit, limit))


def deny_system_access(may_import: bool, may_read_database: bool) -> None:
    """Install an audit hook that allows only computation, and the access that is requested."""
    library_paths = tuple(sys.path)

    def is_import(event: str, arguments: tuple[Any, ...]) -> bool:
        if event not in ("open", "os.listdir"):
            return event == "marshal.loads"
        path = os.path.normpath(str(arguments[0]))
        reads_code = event == "open" and arguments[1] == "r" and path.endswith((".py", ".pyc"))
        return path.startswith(library_paths) and (reads_code or event == "os.listdir")

    def is_database_read(event: str, arguments: tuple[Any, ...]) -> bool:
        return event in _DATABASE_AUDIT_EVENTS or (event == "open" and arguments[1] == "r")

    def check_event(event: str, arguments: tuple[Any, ...]) -> None:
        if not (
            event in ALLOWED_AUDIT_EVENTS
            or (may_import and is_import(event, arguments))
            or (may_read_database and is_database_read(event, arguments))
        ):
            raise PermissionError(f"{event} is denied in the sandbox")

    sys.addaudithook(check_event)


@contextmanager
def limit_cpu_time(seconds: float) -> Iterator[None]:
    """Terminate the process, even inside C code, after `seconds` of CPU time in the block.

    CPU time excludes waiting on a loaded machine. Windows has no such timer, so there the limit is
    `2 * seconds` of wall-clock time.
    """
    if sys.platform == "win32":
        faulthandler.dump_traceback_later(2 * seconds, exit=True, file=2)
    else:
        signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        if sys.platform == "win32":
            faulthandler.cancel_dump_traceback_later()
        else:
            signal.setitimer(signal.ITIMER_PROF, 0)


def _exit_with_parent() -> None:
    """Have Linux send a fatal SIGIO when the parent's end of the unused stderr pipe closes.

    PR_SET_PDEATHSIG would fire as soon as the thread that started this worker ends.
    """
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(2, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(2, fcntl.F_SETFL, os.O_ASYNC)
