from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinktwice.sandbox import same_math

EQUAL = [
    (r"\frac{1}{2}", "0.5"),
    (r"\dfrac12", "1/2"),
    (r"$\boxed{\frac{3}{4}}$", r"\(0.75\)"),
    ("0.1 + 0.2", "0.3"),
    (r"2\frac{1}{4}", "2 1/4"),
    ("-0.333333", r"-\frac{1}{3}"),
    ("1.414214", r"\sqrt2"),
    ("12,500", "12500"),
    (r"12,\!500", "1.25e4"),
    ("3 million", "3000000"),
    (r"\sqrt{12}", "2*sqrt(3)"),
    (r"\frac{1}{\sqrt{2}}", "√2/2"),
    ("(x+1)^2", "x**2 + 2x + 1"),
    (r"\sin^2 x + \cos^2 x", "1"),
    ("(1+i)^2", "2i"),
    (r"\log_2 8", "3"),
    ("7 × 10^(-3)", "0.007"),
    ("x = 7", "7"),
    ("y = 2x + 1", "2x - y + 1 = 0"),
    ("x + y + 1 = 0", "2x + 2y = -2"),
    ("x = y + 1", "y = x - 1"),
    ("x > 3", "6 < 2x"),
    (r"x \geq 4", r"[4, +\infty)"),
    (r"2 < t \le 9", "(2, 9]"),
    (r"x < 0 \text{ or } x > 5", "(-∞, 0) ∪ (5, ∞)"),
    (r"\{y \mid 0 < y < 4\}", "(0, 4)"),
    (r"x \ne 2", r"(-\infty, 2) \cup (2, \infty)"),
    (r"\{9, 6\}", "6 and 9"),
    (r"2 \pm \sqrt{7}", r"2 - \sqrt7, 2 + \sqrt7"),
    ("x = 4, y = 9", "(4, 9)"),
    (r"\begin{pmatrix} 1/2 \\ 3 \end{pmatrix}", r"\begin{bmatrix} 0.5 \\ 3 \end{bmatrix}"),
    (r"\begin{pmatrix} 8 \\ 3 \end{pmatrix}", "(8, 3)"),
    (r"45^\circ", r"\frac{\pi}{4}"),
    ("45°", "45"),
    (r"25\%", "0.25"),
    (r"9 \text{ cm}^2", "9"),
    (r"\$4.50", "4.5 dollars"),
    ("2:6", "1:3"),
    ("2:4:6", "1:2:3"),
    (r"\text{(C)}", "C"),
    (r"\text{Even}", "even"),
    (r"\text{Odd}", "odd"),
    (r"\textbf{5}", r"\mathbf{5.0}"),
    (r"\varnothing", r"\{\}"),
    (r"1.1\overline{6}", "7/6"),
    (r"\sin 30^\circ", "1/2"),
    (r"\cos^2(45°)", "1/2"),
    (r"\sqrt{5} \approx 2.24", r"\sqrt{5}"),
]
UNEQUAL = [
    ("x+y+1=0", "2x-y+5=0"),
    ("x + y = 3", "3"),
    ("x = 3", "y = 3"),
    ("x = 4, y = 9", "x = 9, y = 4"),
    ("x > 3", "x < 3"),
    ("x > 3", "y > 3"),
    ("x > 3", r"x \ge 3"),
    ("(1, 2)", "(2, 1)"),
    ("(3, 1)", "(4, 2)"),
    ("(1, 2)", "[1, 2]"),
    ("(1, 2)", "1, 2"),
    ("1, 1, 2", "1, 2, 2"),
    ("1, 2", "2"),
    ("-5", "5"),
    ("0.33", r"\frac{1}{3}"),
    ("0.0000001", "0.0000002"),
    ("10^{-40}", "0"),
    ("123456.0", "123456.4"),
    ("10^{30} + 1", "10^{30}"),
    (r"\sqrt{x^2}", "x"),
    ("2m", "2"),
    ("R - r", "0"),
    (r"5 \text{ cm}", r"5 \text{ m}"),
    ("3 million", "3"),
    (r"101_2", r"101_3"),
    ("3:30", "1:10"),
    (r"4:30 \text{ pm}", r"4:30 \text{ am}"),
    ("listen", "silent"),
    ("no", "on"),
    (r"\sin 30^\circ", r"\sin 30"),
    (r"0.\overline{3}", "0.3"),
    (r"\emptyset", "0"),
    (r"\frac{1}{0}", r"\frac{2}{0}"),
    (r"\frac{1}{", "1"),
    ("", "0"),
]


@pytest.mark.parametrize(("a", "b"), EQUAL)
def test_same_math_accepts_equivalent_pairs(a, b):
    assert same_math(a, b)
    assert same_math(b, a)


@pytest.mark.parametrize(("a", "b"), UNEQUAL)
def test_same_math_rejects_different_pairs(a, b):
    assert not same_math(a, b)
    assert not same_math(b, a)


def test_same_math_times_out_in_any_thread_and_recovers():
    with ThreadPoolExecutor(1) as threads:
        results = threads.map(same_math, ["9^{9^{9^9}}", "2^{10}"], ["1", "1024"])
        assert list(results) == [False, True]


def test_same_math_never_executes_an_answer(tmp_path):
    marker = tmp_path / "marker"
    assert not same_math(f"open('{marker}', 'w')", "1")
    assert not marker.exists()


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(-999, 999), st.integers(1, 999), st.integers(2, 9))
def test_same_math_compares_fractions_by_value(numerator, denominator, factor):
    fraction = rf"\frac{{{numerator}}}{{{denominator}}}"
    assert same_math(fraction, f"{numerator * factor}/{denominator * factor}")
    assert not same_math(fraction, f"{numerator + 1}/{denominator}")
