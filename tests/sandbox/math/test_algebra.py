import operator
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinktwice.sandbox import SandboxError, evaluate_algebra, evaluate_function, read_algebra

VALUES = {"A": Fraction(5), "B": Fraction(15), "C": Fraction(8)}
PROPERTY_SETTINGS = settings(derandomize=True, max_examples=80, deadline=None)


@pytest.mark.parametrize(
    "reply",
    [
        "Answer = A(B - C)",
        "A * (B - C)",
        "Answer = A × (B − C).",
        "Answer = A x (B - C)",
        "Answer = AB - AC",
        "Answer = a*(b-c)",
        "Answer = (B - C) ÷ (1/A)",
        "Answer = A times (B minus C)",
        "Answer = $A * [B - C] dollars per visit",
        "Answer = A(B - C) (in dollars)",
        "Answer = A dollars/person * (B people - C people)",
        "Answer = A(B - C) dollars for all B people",
        "**Answer = A * (B - C)**",
        "So **Answer** = `A * (B - C)`, where A is the price and B = 15.",
        "The answer is A(B - C).",
        "Answer: A(B - C)",
        "A(B - C) = Answer",
        "Answer =\n\nA(B - C)",
        "Answer = A(B - C) = 3(9 - 2) = 21",
        "Answer = Total bill = A(B - C)",
        "Answer = A(B - C)\nFor example, with A = 3:\nAnswer = 3 * (9 - 2)\nAnswer = 21 dollars",
        "Answer = A * B\nThe children are free, so:\nAnswer = A * (B - C)",
        "Starting with 'Answer =':\n```python\nAnswer = A * (B - C)  # the bill\n```",
        r"\[ \text{Answer} = A \cdot \left( B - C \right) \text{ dollars} \]",
        r"$$\boxed{\text{Answer} = \frac{2A(B - C)}{2}}$$",
        "\\begin{align*} \\text{Answer} &= \\text{bill} \\\\ &= A \\times (B - C) \\end{align*}",
        "Let A = 3 and B = 4.\nadults = B - C\nAnswer = A * adults",
        "1. Number of adults = B - C\n2. Total cost = Number of adults * A\nAnswer = Total cost",
        "Answer = A * paying guests\nwhere paying guests = B - C",
        "Answer = A * N, where N = B - C",
        "Answer = AN, where N = B - C",
        "So the number of adults (N) = B - C. Answer = A(N)",
        "- paying_guests = B - C\n- Answer = A * paying guests",
        "total = A * B\ntotal = total - A * C\nAnswer = total",
        "Let x = the number of adults.\nx = B - C\nAnswer = A * x",
        "Adults = B - C\nBill = Adults * A",
        "Total apples = B\nAnswer = A * (Total apples - C) apples",
    ],
)
def test_evaluate_algebra_parses_varied_replies(reply):
    assert evaluate_algebra(reply, VALUES) == 35


@pytest.mark.parametrize(
    ("formula", "expected"),
    [
        ("A / B", Fraction(1, 3)),
        ("0.1A + 2C", Fraction(33, 2)),
        ("-A^2", -25),
        ("A**2 + C**2", 89),
        ("A ** 2 + C ** 2", 89),
        ("CA²", 200),
        ("2^3^2", 512),
        ("A^{-1}", Fraction(1, 5)),
        ("B% * C", Fraction(6, 5)),
        ("B% of C", Fraction(6, 5)),
        (r"C(1 - B\%)", Fraction(34, 5)),
        ("B % C", 7),
        ("B // C", 1),
        ("1,000A", 5000),
        (r"\frac{A}{\frac{B}{C}}", Fraction(8, 3)),
        (r"\left\lceil \frac{B}{C} \right\rceil", 2),
        ("math.ceil(B / C)", 2),
        ("max(A, C) + round(A / 2)", 10),
        (r"\sqrt{A + 4}", 3),
        ("42", 42),
    ],
)
def test_evaluate_algebra_supports_notation(formula, expected):
    assert evaluate_algebra(f"Answer = {formula}", VALUES) == expected


def test_evaluate_algebra_with_true_division_does_not_floor():
    assert evaluate_algebra("Answer = B // C", VALUES, true_division=True) == Fraction(15, 8)


def test_evaluate_algebra_accepts_numbered_variables():
    values = {"A": Fraction(2), "A1": Fraction(7), "B1": Fraction(10)}
    assert evaluate_algebra("Answer = A1B1 + A * A_{1}", values) == 84


def test_irrational_result_matches_evaluate_function():
    python_result = evaluate_function("answer = B * math.sqrt(A) / C", VALUES)
    assert evaluate_algebra("Answer = B / C * sqrt(A)", VALUES) == python_result


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("Answer = A * Z", "unknown name: Z"),
        ("Answer = A * price = 15", "unknown name: price"),
        ("Answer = AZ", "unknown name"),
        ("x = y\ny = x\nAnswer = x", "unknown name"),
        ("Answer = (B - 3A) / (B - 3A)", "division by zero"),
        ("Answer = 1 / (1 / (A - A))", "division by zero"),
        ("Answer = A * (B - ", "cannot be parsed"),
        ("Answer = A 5", "cannot be parsed"),
        ("Answer = A!", "cannot be parsed"),
        ("Answer = A + ... + C", "cannot be parsed"),
        ("Answer = A if B > C else C", "cannot be parsed"),
        ("Answer = A more than twice B + C", "cannot be parsed"),
        ("", "cannot be parsed"),
        ("Answer = sqrt(-A)", "not a real number"),
        ("Answer = 9^9^9^9", "too many digits"),
        ("Answer = __import__('os').getpid()", "unknown name"),
    ],
)
def test_evaluate_algebra_reports_cause_of_failure(reply, reason):
    with pytest.raises(SandboxError, match=reason):
        evaluate_algebra(reply, VALUES)


def test_read_algebra_returns_python_syntax():
    assert read_algebra("N = B − C\nAnswer = A(N) dollars", VALUES) == "A*(B - C)"


OPERATORS_BY_TEMPLATE = {
    "({} + {})": operator.add,
    "[{} − {}]": operator.sub,
    "({})({})": operator.mul,
    r"\left({} \times {}\right)": operator.mul,
    r"\frac{{{}}}{{({})^2 + 1}}": lambda numerator, denominator: numerator / (denominator**2 + 1),
}


def combine_formulas(template, first, second):
    return template.format(first[0], second[0]), OPERATORS_BY_TEMPLATE[template](
        first[1], second[1]
    )


FORMULAS = st.recursive(
    st.sampled_from([*VALUES.items(), ("2", Fraction(2)), ("0.25", Fraction(1, 4))]),
    lambda parts: st.builds(
        combine_formulas, st.sampled_from(list(OPERATORS_BY_TEMPLATE)), parts, parts
    ),
    max_leaves=6,
)


@PROPERTY_SETTINGS
@given(FORMULAS)
def test_generated_formula_evaluates_and_round_trips(formula):
    text, value = formula
    assert evaluate_algebra(f"Answer = {text}", VALUES) == value
    assert evaluate_algebra(read_algebra(text, VALUES), VALUES) == value


@PROPERTY_SETTINGS
@given(st.lists(st.sampled_from([*"ABx2.,()+-*/^%= \n_", r"\frac", "max", " of "]), max_size=12))
def test_random_tokens_return_fraction_or_handled_error(tokens):
    try:
        assert isinstance(evaluate_algebra("Answer = " + "".join(tokens), VALUES), Fraction)
    except SandboxError as error:
        assert "Error" not in str(error)


@pytest.mark.parametrize(("formula", "expected"), [("1e2 * A", 500), ("A * 2.5e-1 * 4", 5)])
def test_evaluate_algebra_does_not_parse_exponent_as_unit(formula, expected):
    assert evaluate_algebra(f"Answer = {formula}", {"A": Fraction(5)}) == expected
