from fractions import Fraction

import pytest

from thinktwice.sandbox import SandboxError, evaluate_function, run_solution

VALUES = {"A": Fraction(5), "B": Fraction(15), "C": Fraction(8)}
BILL = "def bill(A, B, C):\n    return A * (B - C)\n"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("answer = 7\nresult = 1\nprint(2)", 7),
        ("ans = 0", 0),
        ("result = None\nprint(1)\nprint(7)\nprint('-----')", 7),
        ("print('In 3 days:', 7, 'eggs')", 7),
        ("print(f'There are {3 + 4} eggs.')", "There are 7 eggs."),
        ("eggs = 7\nprint('counting')\neggs", 7),
        ("def answer():\n    return 7", 7),
        ("def eggs(days=7):\n    return days\ndef twice(x):\n    return 2 * x\n'''Done.'''", 7),
        ("def main():\n    print(7)", 7),
        ("hens = 3\neggs = hens + 4", 7),
        ("eggs = 3\neggs += 4", 7),
        ("eggs: int = 7", 7),
    ],
)
def test_run_solution_finds_answer_in_varied_programs(source, expected):
    assert run_solution(source) == expected


@pytest.mark.parametrize(
    "source", ["", "import math", "def f(x):\n    return x", "def f():\n    pass"]
)
def test_run_solution_without_answer_raises(source):
    with pytest.raises(SandboxError, match="no answer"):
        run_solution(source)


@pytest.mark.parametrize(
    "source",
    [
        BILL,
        "def bill(c, /, b, *, a):\n    return a * (b - c)",
        "def bill(A=1, B=2, tip=0):\n    return A * (B - C) + tip",
        "def bill():\n    print('Total:', A * (B - C))",
        "def bill(**given):\n    return given['A'] * 7",
        "def bill():\n    return 35",
        BILL + "print(bill(1, 2, 3))\nanswer = bill(1 / 0, price)\nassert False",
        BILL + "def main():\n    A, B = 1, 2\n    return bill(A, B, 3)\nmain()",
        BILL + "def test_bill():\n    assert bill(A, B, C) == 0",
        "def bill():\n    return A * (b - C)\nA = 1\nb, C = 2, 3\nprint(bill())",
        "def bill(A, B, C):\n    return A * adults(B, C)\ndef adults(B, C):\n    return B - C",
        "FREE = 8\ndef bill(A, B):\n    return A * (B - FREE)\nprice = float(input())",
        "A = int(input('Price?'))\nB = 2\nanswer = A * (B - C)",
        "c = 0\nfor _ in range(B - C):\n    c += A\nanswer = c",
        "def times(x, y):\n    return x * y\nanswer = times(A, B - C)",
    ],
)
def test_evaluate_function_finds_solver_in_varied_programs(source):
    assert evaluate_function(source, VALUES) == 35


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("answer = 0.1 * 3", Fraction(3, 10)),
        ("answer = 0.1234567890123456 * 10", Fraction("1.234567890123456")),
        ("answer = float(A) / B + 1 / 3", Fraction(2, 3)),
        ("answer = A\nanswer /= B", Fraction(1, 3)),
        ("answer = B ** -1 + math.pow(B, -1)", Fraction(2, 15)),
        ("answer = sum(range(B / A)) + len([0] * (0.2 * B))", 6),
        ("answer = round(A / B, 2)", Fraction(33, 100)),
        ("answer = math.sqrt(A + 4) / 7", Fraction(3, 7)),
        ("answer = A / B\nprint(f'{answer:.2f} {B / A:d}')", Fraction(1, 3)),
        ("answer = 1 if (B / A).is_integer() and isinstance(A / B, (int, float)) else 0", 1),
        ("answer = (A + 4) ** 0.5 + math.pi**0", 4),
        ("answer = B // C", 1),
    ],
)
def test_evaluate_function_uses_exact_arithmetic(source, expected):
    result = evaluate_function(source, VALUES)
    assert (result, type(result)) == (expected, Fraction)


def test_evaluate_function_with_true_division_does_not_floor():
    source = "answer = B // C\nanswer //= 2"
    assert evaluate_function(source, VALUES, true_division=True) == Fraction(15, 16)


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("def bill(price):\n    return price\nanswer = bill(3)", "unknown arguments: price"),
        ("def bill(A):\n    return 'five'", "not a number"),
        ("answer = A > B", "not a number"),
        ("answer = math.inf", "not a number"),
        ("answer = A / (B - 15)", "division by zero"),
        ("answer = len(range(A / B))", "not a whole number"),
        ("answer = pow(2, B / 5, 5)", "unsupported operand"),
        ("answer = B ** 100_000", "too many digits"),
        ("import os\n" + BILL, "not allowed"),
    ],
)
def test_evaluate_function_reports_cause_of_failure(source, reason):
    with pytest.raises(SandboxError, match=reason):
        evaluate_function(source, VALUES)
