import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from thinktwice.core.errors import ConfigError
from thinktwice.sandbox.pool import MAX_IDLE_WORKERS, WorkerConfig, call_in_worker

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

PRELUDE = """
import os, sys
from thinktwice.sandbox import run_python, same_math
from thinktwice.sandbox.pool import WorkerConfig, call_in_worker
def get_worker_pid():
    return call_in_worker(WorkerConfig("os"), "getpid", seconds=1)
"""


def get_worker_pid():
    return call_in_worker(WorkerConfig("os"), "getpid", seconds=1)


def is_running(pid):
    try:
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    except FileNotFoundError, ProcessLookupError:
        return False


def run_script(script, directory):
    file = directory / "script.py"
    file.write_text(PRELUDE + script)
    process = subprocess.run([sys.executable, file], capture_output=True, text=True, timeout=120)
    assert not process.stderr
    return process.stdout.split()


def test_pool_bounds_worker_count_and_workers_outlive_threads():
    with ThreadPoolExecutor(20) as threads:
        pids = set(threads.map(lambda _: get_worker_pid(), range(100)))
    assert len(pids) <= MAX_IDLE_WORKERS
    assert get_worker_pid() in pids


@linux_only
def test_pool_replaces_worker_killed_while_idle():
    killed_pid = get_worker_pid()
    os.kill(killed_pid, 9)
    os.waitid(os.P_PID, killed_pid, os.WEXITED | os.WNOWAIT)
    assert get_worker_pid() != killed_pid


def test_worker_start_failure_reports_cause():
    with pytest.raises(ConfigError, match=r"(?s)did not start.*No module named 'missing'"):
        call_in_worker(WorkerConfig("missing"), "anything", seconds=1)


def test_sandbox_needs_no_main_guard_or_heavy_imports(tmp_path):
    script = """
print(run_python("", "6 * 7"), same_math("2/4", "0.5"))
print(*{"dspy", "math_verify", "sympy"} & {*sys.modules})
"""
    assert run_script(script, tmp_path) == ["42", "True"]


@linux_only
def test_forked_child_starts_new_workers(tmp_path):
    script = """
import warnings
warnings.filterwarnings("ignore", "This process .* is multi-threaded")
before = get_worker_pid()
if os.fork() == 0:
    print(get_worker_pid() != before)
    sys.exit()
os.wait()
print(get_worker_pid() == before)
"""
    assert run_script(script, tmp_path) == ["True", "True"]


@linux_only
def test_busy_worker_exits_when_parent_is_killed():
    script = """
config = WorkerConfig("builtins")
print(call_in_worker(config, "eval", "__import__('os').getpid()", {}, seconds=1), flush=True)
import threading
threading.Timer(0.3, os.kill, (os.getpid(), 9)).start()
call_in_worker(config, "eval", "sum(range(10**15))", {}, seconds=60)
"""
    with subprocess.Popen(
        [sys.executable, "-c", PRELUDE + script], stdout=subprocess.PIPE
    ) as parent:
        worker_pid = int(parent.stdout.readline())
    deadline = time.monotonic() + 20
    while is_running(worker_pid) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(worker_pid)
