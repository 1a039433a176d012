"""A worker's main loop: import one module, drop privileges, then handle calls until EOF."""

import gc
import importlib
import sys
from collections.abc import Callable
from typing import Any

from thinktwice.sandbox import limits, wire
from thinktwice.sandbox.wire import encode_result

MAX_ERROR_LENGTH = 300


def main() -> None:
    requests, replies = sys.stdin.buffer, sys.stdout.buffer

    def send_reply(line: bytes) -> None:
        replies.write(line)
        replies.flush()

    module_name, memory_mb, may_import, may_read_database = wire.decode_message(requests.readline())
    module = importlib.import_module(module_name)
    sys.stdin = sys.stdout = sys.stderr = None  # a stray print must not be parsed as a reply
    sys.unraisablehook = lambda _: None
    sys.set_int_max_str_digits(0)  # the time limit already bounds `str(factorial(2000))`
    gc.freeze()  # excludes the loaded objects, so that a collection after each call is cheap
    limits.confine_process(memory_mb, may_import, may_read_database)
    send_reply(wire.encode_message((True, "ready")))
    for request in requests:
        function, arguments, seconds, max_bytes = wire.decode_message(request)
        with limits.limit_cpu_time(seconds):
            reply = _call_function(getattr(module, function), arguments, max_bytes)
        send_reply(reply)
        gc.collect()  # one call's garbage must not count against the next call's memory


def _call_function(
    function: Callable[..., Any], arguments: tuple[Any, ...], max_bytes: int
) -> bytes:
    try:
        return encode_result(function(*arguments), max_bytes)
    except MemoryError:
        message = "the memory limit was exceeded"
    except RecursionError:
        message = "the recursion limit was exceeded"
    except ZeroDivisionError:
        message = "division by zero"
    except wire.SandboxError as error:
        message = str(error)
    except BaseException as error:  # even SystemExit fails only this call
        message = f"{type(error).__name__}: {error}"
    return wire.encode_message(
        (False, message[:MAX_ERROR_LENGTH].encode(errors="replace").decode())
    )
