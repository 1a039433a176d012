"""Run tests on a function, and record a digest of what the function returns in each."""

import hashlib
import math
import signal
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import Decimal
from fractions import Fraction
from itertools import chain, islice
from types import CodeType, SimpleNamespace
from typing import Any

from thinktwice.sandbox.python.extraction import CANDIDATE_NAME
from thinktwice.sandbox.python.restricted import Program, compile_program

MAX_ITERATOR_ITEMS = 200
MAX_ERROR_LENGTH = 200
FLOAT_DIGITS = 9


class _TestTimeout(BaseException):
    """Not an `Exception`, which the function under test may catch."""


def _make_approximation(expected: Any, rel: float | None = None, abs: float | None = None) -> Any:
    """Replaces `pytest.approx`, for a number or a list or tuple of numbers."""
    if type(expected) in (list, tuple):
        return type(expected)(_make_approximation(item, rel, abs) for item in expected)
    tolerances = {"rel_tol": rel or (0 if abs else 1e-6), "abs_tol": abs or 1e-12}

    class Approximation:
        def __eq__(self, actual: Any) -> bool:
            return math.isclose(actual, expected, **tolerances)

    return Approximation()


def run_tests(
    source: str, function_name: str, tests: list[str], seconds: float, max_output: int
) -> list[tuple[bool, str | None, str | None]]:
    """Implement `api.run_tests`."""
    code = compile_program(source)
    return [_run_test(code, function_name, test, seconds, max_output) for test in tests]


def _run_test(
    code: CodeType, function_name: str, test: str, seconds: float, max_output: int
) -> tuple[bool, str | None, str | None]:
    # A missing import must fail here, as it would in the caller's interpreter.
    program = Program(max_output, predefine_modules=False)
    program.run_code(code)
    function, outputs = program.namespace[function_name], []

    def call_and_record(*args: Any, **kwargs: Any) -> Any:
        result = output = function(*args, **kwargs)
        if isinstance(result, Iterator):
            output = list(islice(result, MAX_ITERATOR_ITEMS))
            result = chain(output, result)
        # The output of a function that works in place is the new state of its arguments.
        outputs.append(_format_value((None, args, kwargs) if result is None else output))
        return result

    # The function keeps the original namespace, so the test's variables cannot replace its globals.
    pytest_names = {
        "pytest": SimpleNamespace(approx=_make_approximation),
        "approx": _make_approximation,
    }
    program.namespace = (
        program.modules | pytest_names | program.namespace | {CANDIDATE_NAME: call_and_record}
    )
    passed, message = False, None
    try:
        test_code = compile_program(test)
        with _interrupt_after(seconds):
            program.run_code(test_code)
        passed = True
    except _TestTimeout:
        return False, None, "the time limit was exceeded"
    except BaseException as error:
        if not (outputs and isinstance(error, AssertionError)):
            message = f"{type(error).__name__}: {error}"[:MAX_ERROR_LENGTH]
            message = message.encode(errors="replace").decode()
    digest = hashlib.sha256(ascii(outputs).encode()).hexdigest()[:16] if outputs else None
    return passed, digest, message


@contextmanager
def _interrupt_after(seconds: float) -> Iterator[None]:
    """Raise `_TestTimeout` after `seconds` of CPU time. Windows has only the worker's own limit."""
    if sys.platform == "win32":
        yield
        return
    is_expired = False

    def raise_timeout(*_arguments: Any) -> None:
        nonlocal is_expired
        is_expired = True
        raise _TestTimeout

    signal.signal(signal.SIGVTALRM, raise_timeout)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if is_expired:  # A bare `except` may have caught the first one.
            raise _TestTimeout


def _format_value(value: Any, parent_ids: tuple[int, ...] = ()) -> str:
    """Return a text that ignores rounding errors, the order of sets and dicts, and addresses."""
    if id(value) in parent_ids:
        return f"<cycle {parent_ids.index(id(value))}>"

    def format_items(items: Any) -> list[str]:
        return [_format_value(item, (*parent_ids, id(value))) for item in items]

    match value:
        case None | bool() | str() | bytes() | bytearray() | range():
            return repr(value)
        case int():
            return hex(value)  # Decimal conversion takes quadratic time.
        case float():
            rounded = value if value.is_integer() else float(f"{value:.{FLOAT_DIGITS}g}")
            return hex(int(rounded)) if rounded.is_integer() else repr(rounded)
        case complex():
            parts = format_items((value.real, value.imag))
        case Fraction() | Decimal():
            return str(value)
        case dict():
            return f"dict({','.join(sorted(format_items(value.items())))})"
        case set() | frozenset():
            return f"set({','.join(sorted(format_items(value)))})"
        case list() | tuple() | deque():
            parts = format_items(value)
        case _:
            parts = format_items([getattr(value, "__dict__", None)])
    return f"{type(value).__name__}({','.join(parts)})"
