"""Bounded thread pools for blocking code: users' modules, the sandbox and the disk cache.

Unlike those of a `ThreadPoolExecutor`, the threads are daemons, so Ctrl-C never waits for one.
"""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine
from contextvars import copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from thinktwice.core.context import update_run_context
from thinktwice.core.event_loop import CancelScope, callers_loop
from thinktwice.core.process_state import cache_per_process

MAX_THREADS = 128

type _JobQueue = SimpleQueue[Callable[[], None]]


class ThreadPool:
    """Starts up to `size` threads on demand. Use it only from the background loop."""

    def __init__(self, size: int) -> None:
        self._available_threads = asyncio.Semaphore(size)
        self._idle_queues: list[_JobQueue] = []

    async def run[T](self, function: Callable[[], T]) -> T:
        """Return `function()`. If cancelled, it still occupies its thread until it returns."""
        await self._available_threads.acquire()
        loop = asyncio.get_running_loop()
        future: asyncio.Future[T] = loop.create_future()
        job_queue = self._idle_queues.pop() if self._idle_queues else self._start_thread()

        def finish_job(set_outcome: Callable[[Any], None], value: Any) -> None:
            self._idle_queues.append(job_queue)
            self._available_threads.release()
            if not future.done():
                set_outcome(value)

        def run_job() -> None:
            try:
                loop.call_soon_threadsafe(finish_job, future.set_result, function())
            except StopIteration as error:  # `set_exception` rejects this class.
                loop.call_soon_threadsafe(
                    finish_job, future.set_exception, RuntimeError(repr(error))
                )
            except BaseException as error:
                loop.call_soon_threadsafe(finish_job, future.set_exception, error)

        job_queue.put(run_job)
        return await future

    def _start_thread(self) -> _JobQueue:
        job_queue: _JobQueue = SimpleQueue()
        threading.Thread(
            target=self._run_worker, args=[job_queue], name="thinktwice-worker", daemon=True
        ).start()
        return job_queue

    def _run_worker(self, job_queue: _JobQueue) -> None:
        while True:
            job_queue.get()()


class _SingleJobPool(ThreadPool):
    """Its thread exits after one job."""

    def _run_worker(self, job_queue: _JobQueue) -> None:
        job_queue.get()()


@cache_per_process
def _get_pool(depth: int) -> ThreadPool:
    """Return the pool of one nesting depth, so that no thread waits for a job queued behind it."""
    return ThreadPool(MAX_THREADS)


async def run_in_thread[T](function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Return `function(*args, **kwargs)`, run in a thread. Cancelling also cancels its requests."""
    pool = _get_pool(CancelScope.get_current().depth + 1)
    return await _run_in_pool(pool, partial(function, *args, **kwargs))


async def run_in_new_thread[T](function: Callable[[], T]) -> T:
    """Like `run_in_thread`, for a `function` that may never return and so exhaust a shared pool."""
    return await _run_in_pool(_SingleJobPool(1), function)


async def _run_in_pool[T](pool: ThreadPool, function: Callable[[], T]) -> T:
    scope = CancelScope(CancelScope.get_current().depth + 1)
    with update_run_context(cancel_scope=scope):
        call = partial(copy_context().run, function)
    try:
        return await pool.run(call)
    finally:
        await scope.cancel()


async def await_on_callers_loop[T](
    function: Callable[[], Coroutine[Any, Any, T]],
    run_new_loop: Callable[[Callable[[], T]], Awaitable[T]] = run_in_thread,
) -> T:
    """Await `function()` on the caller's loop, which owns its clients and locks, or a new loop."""
    if loop := callers_loop.get():
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(function(), loop))
    return await run_new_loop(lambda: asyncio.run(function()))
