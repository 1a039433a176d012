import pytest

import thinktwice as tt
from tests.helpers import NUMBER

MEAL_QUESTION = "Each meal costs $5. Of 15 people, 8 eat free. What is the bill?"


def make_solution_script(algebra, body, extra_solution=""):
    def make_reply(request):
        if "algebraic" in request.text:
            return f" {algebra}"
        return f"\ndef solve(A, B, C):\n    {body}\n```" if request.prefill else extra_solution

    return make_reply


def test_paper_example_settles_in_three_rounds(server):
    server.script = make_solution_script("A(B - C)", "return A * (B - C)")
    p = tt.MathPrompter(NUMBER)(question=MEAL_QUESTION)
    assert (p.answer, p.checked, p.confidence, len(server.requests)) == (35, True, 0.8, 6)
    assert p.template == "Each meal costs $A. Of B people, C eat free. What is the bill?"
    assert p.mapping == {"A": 5, "B": 15, "C": 8}
    assert p.expression.replace(" ", "") == "A*(B-C)"
    assert "return A * (B - C)" in p.code
    assert len(p.checks) == 6 and all(check.agree for check in p.checks)
    assert not any("15" in request.text for request in server.requests)


@pytest.mark.parametrize(
    ("algebra", "body", "answer"),
    [
        ("B / A", "return B // A", 3),
        ("B / A", "return B / A / (1 if C % 2 == 0 else 0)", 3),
        (r"\frac{A}{10} × 6", "return A * 0.1 * 6", 3),
    ],
)
def test_equivalent_solutions_pass_despite_random_value_edge_cases(server, algebra, body, answer):
    server.script = make_solution_script(algebra, body)
    p = tt.MathPrompter(NUMBER)(question=MEAL_QUESTION)
    assert (p.answer, p.checked) == (answer, True)


@pytest.mark.parametrize(
    ("algebra", "body"),
    [
        ("A * (B - C)", "return 35"),  # Agrees only on the original values.
        ("B / C", "return B // C"),  # Agrees only on random values.
        ("A * (B - C)", "import os"),
    ],
)
def test_disagreeing_solutions_return_unchecked_answer(server, algebra, body):
    server.script = make_solution_script(algebra, body)
    p = tt.MathPrompter(NUMBER)(question=MEAL_QUESTION)
    assert (p.checked, p.votes) == (False, {})
    assert p.confidence < 0.2


def test_extra_prompt_solution_must_agree(server):
    module = tt.MathPrompter(NUMBER, extra_prompts=["Work backwards."])
    server.script = make_solution_script("A * B", "return A * B", "Answer = B * A")
    assert module(question=MEAL_QUESTION).checks[0].others == [75]
    server.script = make_solution_script("A * B", "return A * B", "def f(A, B): return A + B")
    assert not module(question=MEAL_QUESTION + " Why?").checked


def test_numbers_in_multiple_inputs_get_distinct_variables(server):
    server.script = make_solution_script("A * B + C", "return A * B + C")
    p = tt.MathPrompter("order, tip: int -> total: int")(order="3 teas at $4", tip=2)
    assert (p.total, p.template) == (14, "Order: A teas at $B\nTip: C")


def test_locale_dependent_number_reaches_the_model_as_written(server):
    def make_reply(request):
        expression = "2400 * A" if "2.400" in request.text else "A * B"
        if "algebraic" in request.text:
            return f" {expression}"
        parameters = "A" if "2.400" in request.text else "A, B"
        return f"\ndef solve({parameters}):\n    return {expression}\n```"

    server.script = make_reply
    p = tt.MathPrompter(NUMBER)(question="Ein Rad kostet 2.400 Euro. Was kosten 3?")
    assert (p.answer, p.checked) == (7200, True)


def test_question_without_numbers_is_solved(server):
    server.script = lambda request: (
        " 12" if "algebraic" in request.text else "\ndef f():\n    return 12\n```"
    )
    assert tt.MathPrompter(NUMBER)(question="How many make a dozen?").answer == 12


def test_unparsable_solutions_raise_no_answer_error(server):
    server.script = "No idea!"
    with pytest.raises(tt.NoAnswerError):
        tt.MathPrompter(NUMBER)(question=MEAL_QUESTION)


def test_non_numeric_signature_raises_config_error():
    with pytest.raises(tt.ConfigError, match="float"):
        tt.MathPrompter("question -> answer")
