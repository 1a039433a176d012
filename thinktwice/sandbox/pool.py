"""The worker pool, in the caller's process: starts, reuses and replaces workers."""

import atexit
import io
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, cast

from thinktwice.core.errors import ConfigError
from thinktwice.sandbox import wire
from thinktwice.sandbox.wire import SandboxError

MAX_BUSY_WORKERS = min(os.cpu_count() or 1, 8)
MAX_IDLE_WORKERS = 2 * MAX_BUSY_WORKERS  # so that Python and SymPy workers do not evict each other
STARTUP_TIMEOUT_SECONDS = 120
DEFAULT_MAX_OUTPUT = 1_000_000

# A fresh interpreter, unlike multiprocessing, never imports the caller's script.
_BOOTSTRAP_CODE = (
    "import sys; sys.path += sys.argv[1:]; from thinktwice.sandbox.worker import main; main()"
)
_PACKAGE_PARENT_DIRECTORY = str(Path(__file__).parents[2])
_INHERITED_ENVIRONMENT_VARIABLES = (
    "SYSTEMROOT",
    "LD_LIBRARY_PATH",
    "DYLD_LIBRARY_PATH",
    "PYTHONHOME",
)
_TIMEOUT_EXIT_STATUS = 1 if sys.platform == "win32" else -signal.SIGPROF


class WorkerStartError(ConfigError):
    """No worker could be started. It is not a `SandboxError`, since the input did not cause it."""


class WorkerConfig(NamedTuple):
    """A worker's startup settings: the module whose functions it calls, and its limits."""

    module: str
    memory_mb: int = 512
    may_import: bool = False
    may_read_database: bool = False


def call_in_worker(
    config: WorkerConfig,
    function: str,
    *arguments: Any,
    seconds: float,
    max_output: int = DEFAULT_MAX_OUTPUT,
    reuse_worker: bool = True,
) -> Any:
    """Call a function in a worker process.

    Args:
        config: The type of worker to use.
        function: The name of a function in `config.module`.
        *arguments: Its arguments, as plain data.
        seconds: The CPU time limit.
        max_output: The limit on the result's size in bytes.
        reuse_worker: Whether to return the worker to the pool afterwards.

    Returns:
        The function's result, as plain data.

    Raises:
        SandboxError: The function raised an exception or exceeded a limit.
        WorkerStartError: No worker could be started.
    """
    request = wire.encode_message((function, arguments, seconds, max_output))
    pool = _pool
    with pool.slots:
        worker = pool.acquire_worker(config)
        try:
            worker.wait_until_ready()
            # The worker limits its CPU time; this timeout covers a worker that is blocked.
            succeeded, value = worker.send_request(
                request, 2 + 10 * seconds, max(max_output, DEFAULT_MAX_OUTPUT)
            )
        except BaseException:  # after Ctrl-C too, its late reply must not reach the next caller
            pool.terminate_worker(worker)
            raise
        (pool.release_worker if reuse_worker else pool.terminate_worker)(worker)
    if not succeeded:
        raise SandboxError(value)
    return value


class _Worker:
    def __init__(self, config: WorkerConfig) -> None:
        self.config, self.is_ready, self.timed_out = config, False, False
        paths = [str(Path(path).resolve()) for path in (*sys.path, _PACKAGE_PARENT_DIRECTORY)]
        environment = {
            name: os.environ[name]
            for name in _INHERITED_ENVIRONMENT_VARIABLES
            if name in os.environ
        }
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-S", "-Wignore", "-c", _BOOTSTRAP_CODE, *paths],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,  # raw pipes have no lock that a fork could inherit while it is held
            env=environment | {"PYTHONHASHSEED": "0"},  # sets iterate alike in every worker
            start_new_session=True,  # Ctrl-C at the terminal is for the caller to handle
        )
        self.replies = io.BufferedReader(cast(io.RawIOBase, self.process.stdout))

    def wait_until_ready(self) -> None:
        if not self.is_ready:
            self.is_ready, _ = self.send_request(
                wire.encode_message(self.config), STARTUP_TIMEOUT_SECONDS, DEFAULT_MAX_OUTPUT
            )

    def send_request(self, request: bytes, timeout_seconds: float, max_output: int) -> Any:
        watchdog = threading.Timer(timeout_seconds, self._kill_on_timeout)
        watchdog.daemon = True
        watchdog.start()
        try:
            with suppress(OSError):  # if the worker has exited, that is reported below
                while request:
                    request = request[self.process.stdin.write(request) :]
            reply = self.replies.readline(max_output)
            if reply.endswith(b"\n"):
                return wire.decode_message(reply)
            if len(reply) == max_output:
                raise SandboxError(f"the output limit was exceeded: {max_output:,} bytes")
            raise self._make_exit_error()
        finally:
            watchdog.cancel()

    def close_pipes(self) -> None:
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            pipe.close()

    def _kill_on_timeout(self) -> None:
        self.timed_out = True
        self.process.kill()

    def _make_exit_error(self) -> Exception:
        status = self.process.wait()
        if not self.is_ready:
            stderr = self.process.stderr.read().decode(errors="replace").strip()
            return WorkerStartError(f"the worker did not start: {stderr[-300:] or status}")
        if self.timed_out or status == _TIMEOUT_EXIT_STATUS:
            return SandboxError("the time limit was exceeded")
        return SandboxError(f"the worker died with status {status}")


class _Pool:
    def __init__(self) -> None:
        self.slots = threading.Semaphore(MAX_BUSY_WORKERS)
        self.lock = threading.RLock()
        self.workers: set[_Worker] = set()
        self.idle: list[_Worker] = []  # least recently used first

    def acquire_worker(self, config: WorkerConfig) -> _Worker:
        with self.lock:
            for worker in [idle for idle in reversed(self.idle) if idle.config == config]:
                self.idle.remove(worker)
                if worker.process.poll() is None:
                    return worker
                self.terminate_worker(worker)
            try:
                worker = _Worker(config)
            except OSError as error:
                raise WorkerStartError(f"the worker did not start: {error}") from error
            self.workers.add(worker)
            return worker

    def release_worker(self, worker: _Worker) -> None:
        with self.lock:
            self.idle.append(worker)
            if len(self.idle) > MAX_IDLE_WORKERS:
                self.terminate_worker(self.idle.pop(0))

    def terminate_worker(self, worker: _Worker) -> None:
        worker.process.kill()
        worker.process.wait()
        with self.lock:
            worker.close_pipes()
            self.workers.discard(worker)


def _reset_after_fork() -> None:
    """In a forked child, close the pipes that would keep the parent's workers alive."""
    global _pool
    for worker in _pool.workers:
        worker.close_pipes()
        worker.process.poll()  # marks it as finished, so that Popen never waits or warns
    _pool = _Pool()


@atexit.register
def _terminate_all_workers() -> None:
    for worker in list(_pool.workers):
        _pool.terminate_worker(worker)


_pool = _Pool()
if sys.platform != "win32":
    os.register_at_fork(  # the lock keeps a fork from copying a half-started worker's pipes
        before=lambda: _pool.lock.acquire(),
        after_in_parent=lambda: _pool.lock.release(),
        after_in_child=_reset_after_fork,
    )
