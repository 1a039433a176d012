"""Each layer by itself: RestrictedPython with no worker, and a worker with no RestrictedPython."""

import decimal
import subprocess
import sys

import pytest

from thinktwice.sandbox import SandboxError
from thinktwice.sandbox.pool import WorkerConfig, call_in_worker
from thinktwice.sandbox.python.restricted import Program, parse_program

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")


@pytest.mark.parametrize(
    "source",
    [
        "import os",
        "from . import math",
        "from fractions import sys",
        "from math import __loader__",
        "from decimal import DefaultContext",
        "open('notes.txt')",
        "eval('1')",
        "getattr(1, 'real')",
        "().__class__",
        "(x for x in []).gi_frame",
        "'{0.real}'.format(1)",
        "str.format('{0.real}', 1)",
        "'{a.real}'.format_map({'a': 1})",
        "_write_ = lambda target: target",
        "def f(_getattr_, /): pass",
        "__builtins__",
        "__name__ = 'fractions'",
        "math.pi = 3",
        "math.pi += 1",
        "del math.pi",
        "fractions.Fraction.limit_denominator = None",
        "fractions.Fraction.from_float.note = 1",
        "fractions.Fraction.register(str)",
        "type(int)",
        "class Lingering:\n    def __del__(self): pass",
    ],
)
def test_restricted_python_rejects_unsafe_source(source):
    expected_errors = SandboxError, ImportError, NameError, NotImplementedError
    with decimal.localcontext(), pytest.raises(expected_errors):
        Program(max_output=100).run_statements(*parse_program(source))


def run_unrestricted(source, *, may_import=False, seconds=0.3):
    config = WorkerConfig("builtins", memory_mb=128, may_import=may_import)
    return call_in_worker(config, "exec", f"import os, sys\n{source}", {}, seconds=seconds)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("while True: pass", "time limit"),
        pytest.param("bytearray(200 * 2**20)", "memory limit", marks=linux_only),
        ("os._exit(7)", "died with status 7"),
    ],
)
def test_worker_reports_limit_or_exit_and_next_call_succeeds(source, reason):
    with pytest.raises(SandboxError, match=reason):
        run_unrestricted(source)
    assert run_unrestricted("print('not a reply')") is None


def test_blocked_worker_uses_no_cpu_time_but_times_out():
    assert run_unrestricted("import select; select.select([], [], [], 0.3)", seconds=0.05) is None
    with pytest.raises(SandboxError, match="time limit"):
        run_unrestricted("os.read(0, 1)", seconds=0.01)


@pytest.mark.parametrize("may_import", [False, True])
@pytest.mark.parametrize(
    "source",
    [
        "open({directory!r} + '/old.txt').read()",
        "open({directory!r} + '/new.py', 'w')",
        "os.remove({directory!r} + '/old.txt')",
        "os.listdir({directory!r})",
        "os.system('exit 0')",
        pytest.param("os.fork()", marks=linux_only),
        "import subprocess; subprocess.run([sys.executable, '-V'])",
    ],
)
def test_worker_is_denied_files_and_processes(source, may_import, tmp_path):
    (tmp_path / "old.txt").write_text("private")
    with pytest.raises(SandboxError, match="denied in the sandbox"):
        run_unrestricted(source.format(directory=str(tmp_path)), may_import=may_import)
    assert [file.name for file in tmp_path.iterdir()] == ["old.txt"]


@pytest.mark.parametrize("may_import", [False, True])
def test_worker_is_denied_sockets(may_import):
    with pytest.raises(SandboxError, match=r"socket\.__new__ is denied"):
        call_in_worker(WorkerConfig("socket", may_import=may_import), "socket", seconds=1)


def test_worker_environment_is_empty(monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", "made-up")
    config = WorkerConfig("builtins", memory_mb=129)  # no worker of this kind is running yet
    assert call_in_worker(config, "eval", "dict(__import__('os').environ)", {}, seconds=1) == {}


@linux_only
@pytest.mark.parametrize(
    ("action", "error"),
    [
        ("open(os.devnull)", "Too many open files"),
        ("socket.socket()", "Too many open files"),
        ("os.fork()", "BlockingIOError"),
    ],
)
def test_resource_limits_apply_without_audit_hook(action, error):
    script = (
        "import os, socket; from thinktwice.sandbox.limits import limit_resources;"
        f"limit_resources(128, may_open_files=False); {action}"
    )
    assert (
        error in subprocess.run([sys.executable, "-c", script], capture_output=True).stderr.decode()
    )


@pytest.mark.parametrize("may_import", [False, True])
def test_only_a_database_worker_may_connect_to_sqlite(may_import):
    config = WorkerConfig("sqlite3", may_import=may_import)
    with pytest.raises(SandboxError, match=r"sqlite3\.connect is denied"):
        call_in_worker(config, "connect", ":memory:", seconds=1)


def test_database_worker_may_not_open_a_file_for_writing(tmp_path):
    config = WorkerConfig("builtins", may_read_database=True)
    with pytest.raises(SandboxError, match="open is denied"):
        call_in_worker(config, "open", str(tmp_path / "new.txt"), "w", seconds=1)
    assert list(tmp_path.iterdir()) == []
