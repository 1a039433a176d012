import asyncio
import math
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinktwice.core.errors import ConfigError
from thinktwice.sandbox import SandboxError, run_python, wire

CLASS_SOURCE = """
class Jar:
    made = 0
    def __init__(self, beans):
        self.beans = beans
        Jar.made += 1
jar = Jar(4)
jar.beans *= 2
x = jar.beans, Jar.made
"""
CLOSURE_SOURCE = """
def count():
    n: int = 0
    def step():
        nonlocal n
        n += 1
    step()
    return n
if __name__ == "__main__":
    x = count()
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("x = 0\nfor _ in range(3):\n    x += 2", 6),
        ("a, (b, *c) = 1, (2, 3, 4)\nx = a + b + sum(c)", 10),
        ("x = {k: v for k, v in zip('ab', sorted([2, 1]))}\nx['a'] += 5", {"a": 6, "b": 2}),
        ("_low = min(3, 4)\n__high = max(*[5, 6])\nx = _low + __high", 9),
        ("printed = 2\nprint('hello', end='')\nx = printed", 2),
        ("x = f'{2 / 3:.2f}' + ' {:,} {n}'.format(1000, n=1)", "0.67 1,000 1"),
        ("from math import *\nimport itertools as it\nx = prod(it.repeat(2, 3))", 8),
        ("from fractions import Fraction\nx = Fraction(1, 3)", Fraction(1, 3)),
        ("from decimal import *\ngetcontext().prec = 3\nx = Decimal(1) / 3", Decimal("0.333")),
        ("def odd():\n    yield 1\n    yield 3\nx = list(odd())", [1, 3]),
        ("    café = 2\n    x = type(café) == int", True),
        ("x = math.inf", math.inf),
        ("x = len(str(10**5000))", 5001),
        (CLASS_SOURCE, (8, 1)),
        (CLOSURE_SOURCE, 1),
    ],
)
def test_run_python_evaluates_ordinary_code(source, expected):
    result = run_python(source, "x")
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("while True: pass", "time limit"),
        ("9**9**9**9", "time limit"),
        ("while True:\n    try: sum(itertools.count())\n    except BaseException: pass", "time"),
        ("[0] * 10**12", "memory limit"),
        ("def f(): f()\nf()", "recursion limit"),
        ("while True: print('x' * 10_000)", "output limit"),
        ("x = 'x' * 10**7", "output limit"),
        ("import os", "importing os is not allowed"),
        ("from sympy import solve", "importing sympy is not allowed"),
        ("x = lambda: 1", "not plain data"),
        ("x = decimal.Decimal('1e999999999')", "too many digits"),
        ("x = 1 / 0", "division by zero"),
        ("x = (", "SyntaxError"),
        ("raise SystemExit", "SystemExit"),
    ],
)
def test_run_python_reports_cause_of_failure_and_recovers(source, reason):
    with pytest.raises(SandboxError, match=reason):
        run_python(source, "x", seconds=0.3)
    assert run_python("x = 2", "x + 1") == 3


def test_run_python_isolates_consecutive_programs():
    run_python("leftover = 1\ndecimal.getcontext().prec = 2", "0")
    assert run_python("", "decimal.getcontext().prec") == 28
    with pytest.raises(SandboxError, match="NameError"):
        run_python("", "leftover")


def test_paused_generator_does_not_run_during_next_program():
    source = """
def linger():
    try:
        yield
    finally:
        while True:
            pass
paused = linger()
next(paused)
"""
    assert run_python(source, "1") == 1
    assert run_python("x = [[] for _ in range(10_000)]", "len(x)") == 10_000


def test_run_python_applies_and_validates_limit_arguments():
    assert run_python("", "len([0] * 10**7)") == 10**7
    with pytest.raises(SandboxError, match="output limit"):
        run_python("print('x' * 200)", "0", max_output=100)
    assert run_python("", "1", seconds=1e12) == 1
    for seconds in (0, None):
        with pytest.raises(ConfigError, match="seconds"):
            run_python("", "0", seconds=seconds)


def test_run_python_is_safe_from_threads_and_asyncio():
    def compute_square(number):
        return run_python(f"x = {number}", "x * x")

    async def main():
        return compute_square(3), await asyncio.to_thread(compute_square, 4)

    with ThreadPoolExecutor(12) as threads:
        assert list(threads.map(compute_square, range(200))) == [number**2 for number in range(200)]
    assert asyncio.run(main()) == (9, 16)


SCALARS = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.fractions()
    | st.decimals(-(10**9), 10**9, places=4)
    | st.text('a\n"é\\')
)
PLAIN_DATA = st.recursive(
    SCALARS | st.sets(SCALARS, max_size=1),
    lambda parts: st.lists(parts) | st.tuples(parts, parts) | st.dictionaries(SCALARS, parts),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(PLAIN_DATA)
def test_plain_data_round_trips(value):
    source = "from decimal import Decimal\nfrom fractions import Fraction\nfrom math import inf"
    assert repr(run_python(source, repr(value))) == repr(value)


@pytest.mark.parametrize("line", [b"\x80\x04K\x01.", b'["eval","1"]', b'["fraction",1,0]', b"[]"])
def test_wire_rejects_malformed_reply(line):
    with pytest.raises(SandboxError, match="not plain data"):
        wire.decode_message(line)
