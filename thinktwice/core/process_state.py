"""The one owner of process-wide state. No other module keeps such state in a global.

A module declares its state by decorating a factory. `cache_per_process` is for resources: the event
loop, thread pools, connections and subprocesses. `cache_server_state` is for what is known about
model servers: limiters, capabilities, discovery results and speeds. A forked child discards both.
"""

import os
import sys
import threading
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any

_resources: dict[Hashable, Any] = {}
_server_state: dict[Hashable, Any] = {}
_fork_callbacks: list[Callable[[], None]] = []
_inherited_values: list[Any] = []
_creation_lock = threading.RLock()


def cache_per_process[T](factory: Callable[..., T]) -> Callable[..., T]:
    """Like `functools.cache`, but a forked child calls `factory` again."""
    return _memoize_factory(_resources, factory)


def cache_server_state[T](factory: Callable[..., T]) -> Callable[..., T]:
    """Like `cache_per_process`, but `reset_server_state` also discards the values."""
    return _memoize_factory(_server_state, factory)


def reset_server_state() -> None:
    """Discard everything that is known about model servers. Resources stay open."""
    _server_state.clear()


def register_fork_callback(callback: Callable[[], None]) -> None:
    """Call `callback` in each direct child process, before it discards the parent's resources."""
    _fork_callbacks.append(callback)


def _memoize_factory[T](values: dict[Hashable, Any], factory: Callable[..., T]) -> Callable[..., T]:
    @wraps(factory, updated=())
    def get_value(*args: Hashable) -> T:
        key = (factory, *args)
        if key not in values:
            with _creation_lock:
                if key not in values:
                    values[key] = factory(*args)
        return values[key]

    return get_value


def _reset_after_fork() -> None:
    global _creation_lock
    _creation_lock = threading.RLock()
    while _fork_callbacks:
        _fork_callbacks.pop()()
    for values in (_resources, _server_state):
        _inherited_values.extend(values.values())  # Only the parent may run their finalizers.
        values.clear()
    if litellm := getattr(sys.modules.get("litellm.main"), "litellm", None):
        litellm.in_memory_llm_clients_cache.flush_cache()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)
