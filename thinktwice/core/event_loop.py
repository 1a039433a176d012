"""The background event loop, which runs every method and request.

With a single loop, limiters, budget trackers and connection pools serve all callers without locks.
Code that runs a user's callbacks moves to a callback loop, where blocking delays only its own call.
"""

import asyncio
import atexit
import concurrent.futures
import os
import selectors
import threading
from collections.abc import Callable, Collection, Coroutine, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any
from weakref import WeakValueDictionary

from thinktwice.core.context import get_run_context
from thinktwice.core.errors import ConfigError
from thinktwice.core.process_state import cache_per_process, register_fork_callback

MAX_CALLBACK_LOOPS = 64
"""Each has a thread and three file descriptors. Further concurrent calls share these loops."""

callers_loop: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("loop", default=None)
"""The loop that awaits the current call, if it came through `acall`."""

_entry_locks: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()


@cache_per_process
def _get_background_loop() -> asyncio.AbstractEventLoop:
    return _start_loop(asyncio.SelectorEventLoop(), "thinktwice-loop")


@cache_per_process
def get_program_loop() -> asyncio.AbstractEventLoop:
    """Return the loop for users' async code whose caller has none, as in the endpoint."""
    return _start_loop(asyncio.SelectorEventLoop(), "thinktwice-programs")


def _start_loop(loop: asyncio.SelectorEventLoop, thread_name: str) -> asyncio.AbstractEventLoop:

    def run_loop() -> None:
        while True:
            # A task that raises one of these stops the loop. Its caller still receives it.
            with suppress(KeyboardInterrupt, SystemExit):
                loop.run_forever()

    threading.Thread(target=run_loop, name=thread_name, daemon=True).start()
    atexit.register(_suppress_warnings, loop)
    register_fork_callback(lambda: _detach_from_parent(loop))
    return loop


@dataclass
class CancelScope:
    """The tasks that blocking code has submitted to the loop, which are cancelled with its caller.

    It is part of `RunContext`, since `dspy.Parallel` passes only DSPy's context to its threads.
    """

    depth: int = 0
    tasks: set[asyncio.Task[Any]] = field(default_factory=set)
    cancelled: bool = False

    @staticmethod
    def get_current() -> CancelScope:
        return get_run_context().cancel_scope or CancelScope()

    async def cancel(self) -> None:
        self.cancelled = True
        await cancel_tasks(self.tasks)


def submit_to_background_loop[T](
    coroutine: Coroutine[Any, Any, T], awaiting_loop: asyncio.AbstractEventLoop | None = None
) -> concurrent.futures.Future[T]:
    """Start `coroutine` on the background loop, in the caller's context.

    Args:
        coroutine: The coroutine to run.
        awaiting_loop: The loop that will await the result, on which the user's async code runs.

    Returns:
        A future for the result. Cancelling it cancels the coroutine.
    """
    return asyncio.run_coroutine_threadsafe(
        _run_in_scope(coroutine, awaiting_loop), _get_background_loop()
    )


async def _run_in_scope[T](
    coroutine: Coroutine[Any, Any, T], awaiting_loop: asyncio.AbstractEventLoop | None
) -> T:
    scope, task = CancelScope.get_current(), asyncio.current_task()
    assert task
    task.add_done_callback(scope.tasks.discard)
    if scope.cancelled:
        coroutine.close()
        raise asyncio.CancelledError
    scope.tasks.add(task)
    callers_loop.set(awaiting_loop)
    await _yield_to_loop(coroutine)
    return await coroutine


def run_on_background_loop[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on the background loop, and block until its result. Ctrl-C cancels it."""
    loop = _get_running_loop()
    if loop is _get_background_loop() or isinstance(loop, _CallbackLoop):
        coroutine.close()
        raise ConfigError(
            "A blocking call to a model was made from async code inside a thinktwice method. "
            "Use `await module.acall(...)` there."
        )
    future = submit_to_background_loop(coroutine)
    try:
        return future.result()
    except concurrent.futures.CancelledError:
        raise asyncio.CancelledError from None  # which `except Exception` does not swallow
    finally:
        future.cancel()


async def await_on_background_loop[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on the background loop, and await its result from any loop."""
    loop = asyncio.get_running_loop()
    if loop is _get_background_loop():
        return await coroutine
    await _yield_to_loop(coroutine)
    awaiting_loop = callers_loop.get() if isinstance(loop, _CallbackLoop) else loop
    return await _await_on_loop(_run_in_scope(coroutine, awaiting_loop), _get_background_loop())


class _CallbackLoop(asyncio.SelectorEventLoop):
    """A loop for the code that runs a user's callbacks, which may block."""


class _ActivitySelector(selectors.DefaultSelector):
    """Records whether its loop has work, as opposed to waiting for an event."""

    is_busy = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        self.is_busy = timeout == 0
        events = super().select(timeout)
        self.is_busy = True
        return events


class _CallbackThread:
    call_count = 0
    selector: _ActivitySelector | None = None

    @cached_property
    def loop(self) -> asyncio.AbstractEventLoop:
        self.selector = _ActivitySelector()
        return _start_loop(_CallbackLoop(self.selector), "thinktwice-callbacks")


_callback_thread: ContextVar[_CallbackThread | None] = ContextVar("thread", default=None)


@cache_per_process
def _get_callback_threads() -> list[_CallbackThread]:
    return [_CallbackThread() for _ in range(MAX_CALLBACK_LOOPS)]


@contextmanager
def reserve_callback_thread() -> Iterator[_CallbackThread]:
    """Yield the enclosing call's thread, or the least used one. It starts on its first use."""
    thread = _callback_thread.get() or min(_get_callback_threads(), key=attrgetter("call_count"))
    token = _callback_thread.set(thread)
    thread.call_count += 1
    try:
        yield thread
    finally:
        thread.call_count -= 1
        _callback_thread.reset(token)


async def sleep_past_callbacks(seconds: float) -> None:
    """Sleep in periods of `seconds`, until one starts and ends with the call's callback loop idle.

    Callbacks delay a call's requests by different amounts, and this lets them all arrive.
    """
    thread = _callback_thread.get()

    def is_busy() -> bool:
        return bool(thread and thread.selector and thread.selector.is_busy)

    while True:
        was_busy = is_busy()
        await asyncio.sleep(seconds)
        if not (was_busy or is_busy()):
            return


async def await_on_callback_loop[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Move `coroutine` from the background loop to the callback loop of the current call.

    It must use `await_on_background_loop` for its requests. On any other loop, it stays there.
    """
    if asyncio.get_running_loop() is not _get_background_loop():
        return await coroutine
    with reserve_callback_thread() as thread:
        return await _await_on_loop(coroutine, thread.loop)


async def _await_on_loop[T](
    coroutine: Coroutine[Any, Any, T], loop: asyncio.AbstractEventLoop
) -> T:
    """Await `coroutine` on `loop`, in a copy of the current context.

    Unlike `asyncio.wrap_future`, it raises `CancelledError` only after `coroutine` has ended. By
    then its usage is recorded, and its spans have ended before their parents.
    """
    own_loop, finished = asyncio.get_running_loop(), asyncio.Event()
    tasks: list[asyncio.Task[T]] = []

    def start_task() -> None:
        tasks.append(loop.create_task(coroutine))
        tasks[0].add_done_callback(notify_caller)

    def notify_caller(task: asyncio.Task[T]) -> None:
        if not task.cancelled():
            task.exception()  # A cancelled caller never retrieves it, which asyncio would log.
        with suppress(RuntimeError):  # `own_loop` is closed.
            own_loop.call_soon_threadsafe(finished.set)

    loop.call_soon_threadsafe(start_task)
    cancellation = None
    while not finished.is_set():
        try:
            await finished.wait()
        except asyncio.CancelledError as error:
            cancellation = error
            # The second iteration follows the task's first step, so its cleanup code runs.
            loop.call_soon_threadsafe(lambda: loop.call_soon(tasks[0].cancel))
    if cancellation:
        raise cancellation
    return tasks[0].result()


async def _yield_to_loop(coroutine: Coroutine[Any, Any, Any]) -> None:
    """Admit one call in each iteration of the running loop, so that a burst does not stall it."""
    try:
        async with _entry_locks.setdefault(asyncio.get_running_loop(), asyncio.Lock()):
            await asyncio.sleep(0)
    except asyncio.CancelledError:
        coroutine.close()
        raise


def call_soon(callback: Callable[[], object]) -> None:
    """Schedule `callback` on the background loop, from any thread."""
    _get_background_loop().call_soon_threadsafe(callback)


async def gather_or_cancel[T](coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Return the results of `coroutines` in order. The first exception cancels the others."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel_tasks(tasks)


async def cancel_tasks(tasks: Collection[asyncio.Future[Any]]) -> None:
    """Cancel `tasks`, and wait until they have closed their connections and recorded usage."""
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _get_running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def _suppress_warnings(loop: asyncio.AbstractEventLoop) -> None:
    """Suppress the warnings about pooled connections, which stay open until exit."""
    loop.set_exception_handler(lambda loop, context: None)


def _detach_from_parent(loop: asyncio.SelectorEventLoop) -> None:
    """In a forked child, release the sockets of the parent's `loop` without affecting the parent.

    While the child holds a socket, the server does not see the parent close it. Each descriptor is
    replaced instead of closed, because the object that owns it still has its number.
    """
    _suppress_warnings(loop)
    selector = loop._selector  # type: ignore[attr-defined]
    with open(os.devnull) as null_device:  # noqa: PTH123
        for descriptor in (*selector.get_map(), selector.fileno()):
            os.dup2(null_device.fileno(), descriptor, inheritable=False)
