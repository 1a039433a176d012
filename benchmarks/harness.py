"""Timing and subprocess helpers for the benchmarks."""

import multiprocessing
import subprocess
import threading
import time
from contextlib import contextmanager
from statistics import median

from tests.scripted_server import ScriptedServer


def measure_median_seconds(task, repeat_count):
    """Return the median duration of `repeat_count` calls to `task`, after one warm-up call."""
    task()
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        task()
        durations.append(time.perf_counter() - start)
    return median(durations)


def start_process(stack, *command, **options):
    """Start `command`, and kill it when the `ExitStack` `stack` closes."""
    process = stack.enter_context(subprocess.Popen(command, text=True, **options))
    stack.callback(process.kill)
    return process


@contextmanager
def run_scripted_server(script, delay=0.0):
    """Run a scripted server in another process, and yield its URL."""
    parent_pipe, child_pipe = multiprocessing.Pipe()
    process = multiprocessing.Process(
        target=_serve_script, args=(child_pipe, script, delay), daemon=True
    )
    process.start()
    try:
        yield parent_pipe.recv()
    finally:
        process.kill()


def _serve_script(pipe, script, delay):
    def reply_without_recording(request):
        server.requests.clear()
        return script(request)

    server = ScriptedServer(reply_without_recording, delay)
    pipe.send(server.url)
    threading.Event().wait()
