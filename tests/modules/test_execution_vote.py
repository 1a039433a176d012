import itertools
import json
import math
import re

import dspy
import pytest

import thinktwice as tt
from tests.helpers import call_with_lm, reply_with_correct_answer
from tests.scripted_server import Failure, Reply
from thinktwice.modules import execution_vote

SIGNATURE = "task -> code"
TASK = "Write double(n), which doubles a number."
DOUBLE = "def double(n):\n    return 2 * n"
SQUARE = "def double(n):\n    return n * n"
TESTS = "f(2) == 4\nassert f(3) == 6\nassert f(5) == 10"
SOLVE = "def solve():\n    return 18"


def make_script(*functions, tests=TESTS):
    """Reply with `functions` in turn, and with `tests` in which `f` is the requested function."""
    replies = itertools.cycle(functions)

    def make_reply(request):
        if "assert statements" not in request.text:
            reply = next(replies)
            return f"\n{reply}\n```" if isinstance(reply, str) else reply
        name = re.search(r"header: def (\w+)", request.question)[1]
        return f" {tests.replace('f(', f'{name}(')}\n```" if isinstance(tests, str) else tests

    return make_reply


def run_execution_vote(server, *functions, tests=TESTS, **options):
    server.script = make_script(*functions, tests=tests)
    options = {"samples": len(functions), "stop": "never", **options}
    return tt.ExecutionVote(SIGNATURE, **options)(task=TASK)


def test_different_code_with_equal_outputs_agrees_and_stops_early(server):
    renamed = "def add(a, b):\n    return a + b\n\ndef twice(x):\n    return add(x, x)\nprint(1)"
    functions = renamed, DOUBLE, "def times_two(n):\n    print(n)\n    return n * 2.0"
    p = run_execution_vote(server, *functions, samples=8, stop="lead")
    assert (p.code, p.function_name, p.checked) == (DOUBLE, "double", True)
    assert (p.stopped, p.confidence, p.spent.samples) == ("settled", 0.8, 6)
    assert p.votes == {DOUBLE: pytest.approx(9 * math.sqrt(3))}
    assert json.loads(json.dumps(p.toDict()))["passed_tests"][0] == "assert candidate(2) == 4"


def test_solution_class_agrees_with_function_on_pytest_tests(server):
    solution = "class Solution:\n    def double(self, n):\n        return math.fsum([n, n])"
    tests = "```python\nimport pytest\n\ndef test_it():\n    assert f(0.1) == pytest.approx(0.2)"
    p = run_execution_vote(server, solution, DOUBLE, tests=tests)
    assert (p.checked, p.confidence) == (True, 0.75)
    for chain in p.chains:
        exec(chain.answer, namespace := {})
        assert namespace[chain.function_name](3) == 6


def test_passed_tests_outweigh_a_majority(server):
    p = run_execution_vote(server, SQUARE, SQUARE, SQUARE, DOUBLE)
    assert list(p.votes) == [DOUBLE, SQUARE]
    assert p.confidence == pytest.approx(2 / 6)


def test_outputs_decide_if_every_expected_value_is_incorrect(server):
    p = run_execution_vote(server, SQUARE, DOUBLE, DOUBLE, tests="f(3) == 0")
    assert (p.code, p.checked, p.confidence) == (DOUBLE, False, 0.2)
    assert p.failed_tests == ("assert candidate(3) == 0",)


def test_infinite_loop_fails_only_its_own_test(server):
    p = run_execution_vote(server, "def double(n):\n    while n == 3: pass\n    return 2 * n")
    assert p.failed_tests == ("assert candidate(3) == 6",) and len(p.passed_tests) == 2


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ("return 1 / 0", "ZeroDivisionError"),
        ("return eval('n')", "not allowed"),
        ("n + 1", "no test"),
    ],
)
def test_failing_functions_do_not_agree(server, body, error):
    failing = f"def double(n):\n    {body}"
    p = run_execution_vote(server, failing, failing, failing, stop=2)
    assert (p.code, p.checked, p.confidence) == (failing, False, 0.2)
    assert p.stopped != "settled" and error in p.chains[0].error
    dspy.cache.reset_memory_cache()
    assert run_execution_vote(server, failing, failing, failing, SQUARE).code == SQUARE


def test_sampling_stops_if_sandbox_rejects_every_function(server):
    code = "import numpy\n\ndef double(n):\n    return numpy.multiply(n, 2)"
    p = run_execution_vote(server, code, samples=8, stop="lead")
    assert (p.code, p.checked, p.stopped, len(p.chains)) == (code, False, "undecided", 3)
    assert "importing numpy is not allowed" in p.chains[0].error


@pytest.mark.parametrize(
    "tests", ["", "True", Reply(" double(2) == 4", truncated=True), Failure(500)]
)
def test_function_without_tests_is_returned_unchecked(server, tests):
    p = run_execution_vote(server, DOUBLE, DOUBLE, tests=tests)
    assert (p.code, p.checked, p.confidence) == (DOUBLE, False, 0.25)


def test_reply_without_complete_function_has_no_answer(server):
    with pytest.raises(tt.NoAnswerError, match="no syntactically valid top-level function"):
        run_execution_vote(server, "x = 1")
    with pytest.raises(tt.NoAnswerError, match="truncated at max_tokens"):
        run_execution_vote(server, Reply(f"\n{DOUBLE}", truncated=True), max_tokens=20)


def test_budget_of_one_request_returns_unchecked_function(server):
    p = run_execution_vote(server, DOUBLE, samples=8, budget=tt.Budget(samples=1))
    assert (p.code, p.checked, p.stopped) == (DOUBLE, False, "budget")


def test_each_distinct_function_takes_one_worker_request(server, monkeypatch):
    calls = []

    def record_call(code, name, tests, **options):
        calls.append((code, len(tests)))
        return tt.sandbox.run_tests(code, name, tests, **options)

    monkeypatch.setattr(execution_vote, "run_tests", record_call)
    run_execution_vote(server, DOUBLE, SQUARE, samples=8, stop="lead")
    assert sorted(calls) == [(DOUBLE, 3), (SQUARE, 3)]


def test_request_for_tests_omits_function_body(server):
    run_execution_vote(server, DOUBLE)
    assert server.requests[1].question == f"Task: {TASK}\nFunction header: def double(n):"
    assert "2 * n" not in server.requests[1].text


@pytest.mark.parametrize("model", ["openai/gpt-4o-mini", "hosted_vllm/base"])
def test_call_works_without_prefill_and_on_base_model(server, model):
    server.script = lambda request: (
        Failure(400, "The conversation must end with a user message.")
        if request.prefill
        else reply_with_correct_answer(request)
    )
    lm = server.lm(model, model_type="text" if "base" in model else "chat")
    p = call_with_lm(lm, tt.ExecutionVote(SIGNATURE), task=TASK)
    assert (p.code, p.checked) == (SOLVE, True)


@pytest.mark.parametrize("signature", ["task -> code: int", "task -> code, name"])
def test_signature_must_have_one_text_output(signature):
    with pytest.raises(tt.ConfigError, match="one output of type str"):
        tt.ExecutionVote(signature)


@pytest.mark.parametrize("seconds", [0, -1, math.inf, "1"])
def test_invalid_test_seconds_is_rejected(seconds):
    with pytest.raises(tt.ConfigError, match="test_seconds"):
        tt.ExecutionVote(SIGNATURE, test_seconds=seconds)


def test_fields_may_have_the_names_that_the_method_uses(server):
    server.script = reply_with_correct_answer
    p = tt.ExecutionVote("tests, function_header -> function")(tests="None.", function_header="f()")
    assert (p.function, p.checked) == (SOLVE, True)


def test_bootstrapped_demos_are_saved_loaded_and_used(server, tmp_path):
    server.script = make_script(DOUBLE)
    example = dspy.Example(task="Multiply by two.", code=DOUBLE).with_inputs("task")
    optimizer = dspy.BootstrapFewShot(lambda gold, p, trace=None: p.checked)
    compiled = optimizer.compile(tt.ExecutionVote(SIGNATURE, 4), trainset=[example])
    compiled.save(tmp_path / "program.json")
    compiled.save(tmp_path / "program", save_program=True)
    for loaded in (
        tt.load(tmp_path / "program.json"),
        dspy.load(tmp_path / "program", allow_pickle=True),
    ):
        server.requests.clear()
        assert call_with_lm(server.lm(cache=False), loaded, task=TASK).code == DOUBLE
        demo_replies = {request.messages[2]["content"] for request in server.requests}
        tests = f"assert {TESTS}".replace("f(", "double(")
        assert demo_replies == {f"```python\n{code}\n```" for code in (DOUBLE, tests)}


def test_evaluate_runs_method_by_name_and_reports_code(server, tmp_path):
    server.script = make_script(DOUBLE)
    run = tt.evaluation.evaluate(
        [{"task": TASK, "code": DOUBLE}],
        methods=["execution-vote:samples=3"],
        models=[server.lm()],
        signature=SIGNATURE,
        out=tmp_path / "run",
    )
    assert [row["outcome"] for row in run.rows()] == ["correct"]
    run.save_html(tmp_path / "report.html")
    assert "return 2 * n" in (tmp_path / "report.html").read_text("utf-8")
