"""A result is either rejected in the worker, or safe to compare, print and store."""

import json
import math
from decimal import Decimal
from fractions import Fraction

import dspy
import pytest

import thinktwice as tt
from tests.helpers import QUESTION, make_signature, run_recorded_vote
from thinktwice.evaluation import evaluate
from thinktwice.sandbox import SandboxError, evaluate_algebra, run_python, run_solution

NESTED_LIST = "answer = []\nfor _ in range(150):\n    answer = [answer]"
INT_SUBCLASS = """
class Small(int):
    def __ge__(self, other):
        return False
answer = Small(10**5000)
"""
OVERSIZED = [
    ("answer = math.factorial(2000)", "too many digits: the limit is 4,000"),
    ("answer = -(10**4000)", "too many digits"),
    ("answer = fractions.Fraction(1, 10**4000)", "too many digits"),
    ("answer = decimal.Decimal('1e5000')", "too many digits"),
    ("answer = decimal.Decimal('1e-5000')", "too many digits"),
    ("answer = decimal.Decimal('0.' + '3' * 5000)", "too many digits"),
    ("answer = {10**5000: 1}", "too many digits"),
    ("answer = [{'total': {10**5000}}]", "too many digits"),
    (INT_SUBCLASS, "too many digits"),
    ("answer = '9' * 10**6", "the limit is 1,000,000"),
    ("answer = [10**3999] * 1000", "the limit is 1,000,000"),
    (NESTED_LIST, "nested too deeply"),
    ("answer = chr(0xD800)", "lone surrogate"),
]
WITHIN_LIMITS = [
    "answer = 10**4000 - 1",
    "answer = fractions.Fraction(10**3999 + 1, 3)",
    "answer = fractions.Fraction(1, 2**13000)",
    "answer = decimal.Decimal('1e3990')",
    "answer = decimal.Decimal('NaN')",
    "answer = decimal.Decimal('sNaN')",
    "answer = math.inf",
    "answer = 1e308",
    "answer = '9' * 3900",
    "answer = '1e999999999'",
    "answer = [10**3999]",
    "raise ValueError(chr(0xD800))",
]


@pytest.mark.parametrize(("source", "cause"), OVERSIZED)
def test_run_python_rejects_oversized_result(source, cause):
    with pytest.raises(SandboxError, match=cause):
        run_python(source, "answer")


@pytest.mark.parametrize("value", ["math.factorial(20_000)", "'9' * 5000", "list(range(2000))"])
def test_run_solution_has_lower_size_limit(value):
    with pytest.raises(SandboxError, match="the limit is 4,000"):
        run_solution(f"answer = {value}")


def test_digit_limit_applies_to_python_and_symbolic_workers():
    assert run_python("", "math.factorial(1400)") == math.factorial(1400)
    with pytest.raises(SandboxError, match="too many digits"):
        evaluate_algebra("Answer = A * A", {"A": Fraction(10**3000)})


@pytest.mark.parametrize("answer_type", [int, float, Fraction, Decimal])
@pytest.mark.parametrize("source", [OVERSIZED[0][0], *WITHIN_LIMITS])
def test_program_result_or_error_is_serializable(server, source, answer_type):
    server.script = f"\n{source}\n"
    vote = tt.SelfConsistency(tt.ProgramOfThought(make_signature(answer_type)), 2)
    try:
        data = vote(question=QUESTION).toDict()
    except tt.NoAnswerError as error:
        data = [chain.to_json() for chain in error.chains]
    assert json.loads(json.dumps(data, ensure_ascii=False, allow_nan=False).encode()) == data


def test_evaluation_with_extreme_results_resumes(server, tmp_path):
    sources = [OVERSIZED[0][0], *WITHIN_LIMITS]
    server.script = lambda request: f"\n{sources[int(request.question.split('#')[1])]}\n"
    examples = [
        dspy.Example(question=f"How many pears are in bag #{index}#?", answer=18).with_inputs(
            "question"
        )
        for index in range(len(sources))
    ]
    methods = {"program": tt.ProgramOfThought("question -> answer: int")}
    for _ in range(2):
        run = evaluate(examples, methods, server.lm(cache=False), out=tmp_path / "r")
    outcomes = [row["outcome"] for row in run.rows()]
    assert len(outcomes) == len(server.requests) == len(sources)
    assert "correct" not in outcomes


@pytest.mark.parametrize(
    "value",
    [10**5000, Fraction(10**5000), Decimal("1e999999"), Decimal("NaN"), {10**5000}, "\ud800"],
    ids=["int", "fraction", "decimal", "nan", "set", "surrogate"],
)
def test_to_dict_serializes_any_value_of_a_users_module(value):
    prediction = run_recorded_vote(18)
    prediction["details"] = value
    assert json.loads(json.dumps(prediction.toDict()))["details"]
