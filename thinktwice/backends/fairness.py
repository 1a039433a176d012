"""Prevent the processing of a large prompt or reply from delaying other calls on the event loop.

Python code can move to a thread. C code such as `json.dumps` holds the GIL wherever it runs, so
those steps run one at a time instead, with the loop idle in between.
"""

import asyncio
from collections.abc import AsyncIterable, AsyncIterator, Callable
from typing import Any

from dspy import lm15

from thinktwice.core.process_state import cache_per_process
from thinktwice.core.threads import run_in_thread

LARGE_SIZE = 2**18
"""In characters or bytes. Work on less takes about a millisecond."""
OBJECT_SIZE = 100
"""The size that takes as long to process as one small object, such as a token's logprobs."""
MAX_IDLE_SECONDS = 0.02
LINES_PER_ITERATION = 16


def estimate_request_size(request: lm15.Request) -> int:
    system = request.system or ""
    system_size = len(system) if isinstance(system, str) else sum(map(_estimate_part_size, system))
    return system_size + sum(map(estimate_message_size, request.messages))


def estimate_message_size(message: lm15.Message) -> int:
    return sum(map(_estimate_part_size, message.parts))


def _estimate_part_size(part: Any) -> int:
    if isinstance(part, lm15.ToolResultPart):
        return sum(map(_estimate_part_size, part.content))
    content = getattr(part, "text", None) or getattr(part, "data", None)
    return OBJECT_SIZE + (len(content) if isinstance(content, str) else 0)


async def run_in_thread_if_large[T](
    size: int, function: Callable[..., T], /, *args: Any, **kwargs: Any
) -> T:
    """Return `function(*args, **kwargs)`, computed in a thread if `size` reaches `LARGE_SIZE`."""
    if size < LARGE_SIZE:
        return function(*args, **kwargs)
    return await run_in_thread(function, *args, **kwargs)


async def throttle_if_large(size: int) -> None:
    """Wait until the caller's code, up to its next `await`, may process `size` characters.

    The next caller then waits as long as that code took, up to `MAX_IDLE_SECONDS`.
    """
    if size < LARGE_SIZE:
        return
    lock, loop = _get_lock(size.bit_length()), asyncio.get_running_loop()
    await lock.acquire()
    start_time = loop.time()
    loop.call_soon(
        lambda: loop.call_later(min(loop.time() - start_time, MAX_IDLE_SECONDS), lock.release)
    )


@cache_per_process
def _get_lock(size_class: int) -> asyncio.Lock:
    """Return the lock of one power of two, so that no step queues behind much larger ones."""
    return asyncio.Lock()


async def iterate_cooperatively(lines: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yield to the loop regularly, which a stream never does while it has buffered lines."""
    line_count = 0
    async for line in lines:
        yield line
        line_count += 1
        if line_count % LINES_PER_ITERATION == 0:
            await asyncio.sleep(0)
