"""`verifier=` and `key=`: what they receive, what their results mean, and where they run."""

import asyncio
import json
import math
import subprocess
import sys
import threading
from collections import Counter
from decimal import Decimal
from random import Random

import dspy
import numpy as np
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, ROOT, Recorded, call_with_lm, cycle_answers, run_recorded_vote
from tests.scripted_server import Reply
from thinktwice.core import threads
from thinktwice.core.chain import Chain
from thinktwice.core.context import get_sample_context
from thinktwice.core.result import MethodResult
from thinktwice.reasoning import TaskMethod


def is_even(inputs, prediction):
    return prediction.answer % 2 == 0


async def is_even_async(inputs, prediction):
    await asyncio.sleep(0)
    return is_even(inputs, prediction)


class EvenVerifier(dspy.Module):
    def forward(self, inputs, prediction):
        return dspy.Prediction(score=is_even(inputs, prediction))


class AsyncEvenVerifier(dspy.Module):
    async def aforward(self, inputs, prediction):
        return is_even(inputs, prediction)


def get_answer(inputs, prediction):
    return prediction.answer


@pytest.fixture
def blocked_event():
    event = threading.Event()
    yield event
    event.set()


@pytest.mark.parametrize(
    "verifier",
    [
        is_even,
        is_even_async,
        lambda *arguments: is_even_async(*arguments),
        EvenVerifier(),
        AsyncEvenVerifier(),
    ],
)
def test_first_sample_that_passes_is_returned(verifier):
    vote = tt.SelfConsistency(Recorded(1, 1, 3, 4, 6), 5, verifier=verifier, stop=1)
    for p in (vote(question="?"), asyncio.run(vote.acall(question="?"))):
        assert (p.answer, p.verified, p.votes, p.stopped) == (4, True, {4: 1}, "settled")
        assert [chain.verified for chain in p.chains] == [False, False, False, True]
        assert (p.confidence, p.lost) == (0.75, 0)


def test_stop_of_one_is_settled_by_concurrent_samples_that_tie():
    class ImmediateSolver(TaskMethod):
        async def solve(self, inputs):
            answer = get_sample_context().path[-1]
            return MethodResult.from_chain(Chain(answer=answer, outputs={"answer": answer}))

        async def verify(self, inputs, prediction):
            return True

    solver = ImmediateSolver(NUMBER)
    p = tt.SelfConsistency(solver, verifier=solver, stop=1, in_flight=4)(question="?")
    assert (p.answer, p.stopped) == (0, "settled") and len(p.chains) <= 4


def test_stopping_rule_and_confidence_count_only_samples_that_pass():
    p = run_recorded_vote(1, 1, 1, 2, 1, 2, 2, *[4] * 9, verifier=is_even, stop="lead")
    assert (p.votes, p.confidence, len(p.chains)) == ({2: 3}, 0.8, 7)


def test_most_frequent_answer_is_returned_unverified_if_none_passes():
    p = run_recorded_vote(1, 3, 3, 3, 3, 5, verifier=is_even, stop=1)
    assert (p.answer, p.verified, p.confidence, p.stopped) == (3, False, 1 / 8, "ceiling")


def test_highest_score_wins_if_none_passes():
    scores = {"a": 0.2, "b": 0.9, "c": 0}
    p = run_recorded_vote(*"aacab", verifier=lambda inputs, p: scores[p.answer])
    assert (p.answer, p.verified, p.verifier_score) == ("b", False, 0.9)


@pytest.mark.parametrize(
    ("verdict", "score"),
    [
        (True, 1),
        (0, 0),
        (0.99, 0.99),
        (1 - 1e-16, 1),
        (np.True_, 1),
        (np.False_, 0),
        (np.float32(0.5), 0.5),
        (Decimal(1), 1),
        (dspy.Prediction(score=1, feedback="Correct."), 1),
        (dspy.Prediction(score=False), 0),
        (None, None),
        (math.nan, None),
        (dspy.Prediction(score=None), None),
    ],
)
def test_only_a_score_of_one_passes(verdict, score):
    p = run_recorded_vote(1, verifier=lambda inputs, p: verdict)
    assert p.verified is (score == 1)
    assert (p.verifier_score, p.lost) == (score, int(score is None))


@pytest.mark.parametrize(
    "verdict",
    ["False", "1", [], (False, "why"), 2, -1, math.inf, np.ones(2), dspy.Prediction(passed=False)],
)
def test_value_that_is_no_verdict_is_an_error(verdict):
    with pytest.raises(tt.ConfigError, match="verifier must return True, False or a score"):
        run_recorded_vote(1, verifier=lambda inputs, p: verdict)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"verifier": "tests"}, "verifier must be"),
        ({"verifier": lambda p: True}, "verifier must take two arguments"),
        ({"key": len}, "key must take two arguments"),
        ({"key": get_answer, "same": tt.Judge()}, "Pass only one"),
        ({"verifier": is_even, "verifier_timeout": 0}, "verifier_timeout must be"),
    ],
)
@pytest.mark.parametrize("vote_class", [tt.SelfConsistency, tt.Auto])
def test_invalid_option_is_an_error(vote_class, options, message):
    with pytest.raises(tt.ConfigError, match=message):
        vote_class(NUMBER, **options)


@pytest.mark.parametrize("error", [KeyError("x"), SystemExit(1), TimeoutError(), StopIteration()])
def test_exception_fails_only_its_samples(error, caplog):
    def verify(inputs, prediction):
        if prediction.answer == 1:
            raise error
        return True

    p = run_recorded_vote(1, 1, 2, verifier=verify, stop=1)
    assert (p.answer, p.verified, p.lost) == (2, True, 2)
    assert isinstance(p.chains[1].failure, tt.VerifierError)
    assert type(error).__name__ in p.chains[0].error and p.chains[0].error in caplog.text


def test_verifier_that_always_raises_ends_the_vote_unverified():
    p = run_recorded_vote(*range(40), verifier=lambda inputs, p: p.missing, stop=1)
    assert (p.answer, p.verified, p.stopped, p.lost) == (0, False, "failures", 6)
    assert "verifier raised AttributeError" in p.chains[0].error


@pytest.mark.parametrize("is_async", [False, True])
def test_hung_verifier_times_out_and_occupies_no_shared_thread(
    is_async, blocked_event, monkeypatch
):
    async def hang_async(inputs, prediction):
        blocked_event.wait()

    single_thread_pool = threads.ThreadPool(1)
    monkeypatch.setattr(threads, "_get_pool", lambda depth: single_thread_pool)
    verifier = hang_async if is_async else lambda inputs, p: blocked_event.wait()
    p = run_recorded_vote(1, 2, verifier=verifier, verifier_timeout=0.05, stop=1)
    assert (p.verified, p.lost) == (False, 2)
    assert p.chains[0].error == "verifier did not return within verifier_timeout=0.05 seconds."
    assert run_recorded_vote(2, verifier=is_even).verified


def test_hung_verifier_does_not_block_interpreter_exit():
    code = (
        "import threading; from tests.helpers import run_recorded_vote\n"
        "hang = lambda inputs, p: threading.Event().wait()\n"
        "print(run_recorded_vote(1, verifier=hang, verifier_timeout=0.05).verified)"
    )
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, timeout=300)
    assert output.strip() == b"False"


def test_distinct_answers_are_verified_concurrently():
    barrier = threading.Barrier(3, timeout=30)
    p = run_recorded_vote(1, 2, 3, verifier=lambda inputs, p: barrier.wait() >= 0)
    assert (len(p.votes), p.lost) == (3, 0)


def test_async_verifier_runs_on_the_callers_loop():
    async def call_vote():
        loop = asyncio.get_running_loop()

        async def is_on_callers_loop(inputs, prediction):
            return asyncio.get_running_loop() is loop

        return await tt.SelfConsistency(Recorded(1), 1, verifier=is_on_callers_loop).acall(q="?")

    assert asyncio.run(call_vote()).verified


@pytest.mark.parametrize("option", ["verifier", "key"])
def test_runs_once_for_each_exactly_distinct_answer(option):
    answers = ["a < b", "a > b", "A < b", " a < b", "a < b.", "Paris", "paris", 1, 1.0, True]
    calls = []
    run_recorded_vote(*answers * 3, **{option: lambda i, p: not calls.append(repr(p.answer))})
    assert sorted(calls) == sorted(map(repr, answers))


def test_outputs_that_are_not_voted_on_are_distinct_but_reasoning_is_not():
    calls = []
    samples = [{"reasoning": r, "answer": 1, "explanation": e} for r, e in ["ax", "bx", "cy"]]
    run_recorded_vote(*samples, verifier=lambda i, p: not calls.append((i, p.explanation)))
    assert sorted(calls, key=str) == [({"question": "?"}, "x"), ({"question": "?"}, "y")]


def test_limit_on_open_ended_answers_counts_only_samples_that_pass():
    texts = [f"This is attempt number {index} at a sentence." for index in range(30)]
    p = run_recorded_vote(*texts, verifier=lambda i, p: p.answer in texts[20:], stop="lead")
    assert (p.verified, p.stopped, len(p.chains)) == (True, "undecided", 25)


def test_verified_record_is_a_sample_and_never_a_merge():
    records = [dict(zip("xyz", row, strict=True)) for row in [(1, 1, 0), (1, 0, 1), (0, 1, 1)]]
    p = run_recorded_vote(*records, verifier=lambda i, p: p.x + p.y + p.z == 2)
    assert (p.verified, p.x + p.y + p.z) == (True, 2)
    assert p.field_confidence.keys() == set("xyz")


@pytest.mark.parametrize(("verdict", "confidence"), [(True, 0.75), (False, 0.2)])
def test_field_confidence_follows_the_verdict(verdict, confidence):
    p = run_recorded_vote(*[{"x": 1, "y": 2}] * 3, verifier=lambda i, p: verdict, stop=1)
    assert p.field_confidence == {"x": confidence, "y": confidence}


def test_rejected_tool_call_is_never_returned():
    samples = [
        {"calls": dspy.ToolCalls(tool_calls=[{"name": "refund", "args": {"order": order}}])}
        for order in (1, 1, 2)
    ]

    def has_known_order(inputs, prediction):
        return prediction.calls.tool_calls[0].args["order"] == 2

    p = run_recorded_vote(*samples, verifier=has_known_order)
    assert p.calls.tool_calls[0].args == {"order": 2}
    with pytest.raises(tt.NoMajorityError, match=r"\(order=1\) did not pass the verifier"):
        run_recorded_vote(*samples[:2], verifier=has_known_order)


def test_json_has_the_verdicts_and_no_keys():
    p = run_recorded_vote(1, 2, verifier=is_even, key=lambda inputs, p: "private rows")
    data = p.evidence.to_json()
    assert (data["verified"], data["winner"]) == (True, 1)
    assert [chain["verified"] for chain in data["chains"]] == [False, True]
    assert "private rows" not in json.dumps(p.toDict())
    assert "verified" not in run_recorded_vote(1, key=get_answer)


def reply_as_judge(request):
    return "Yes" if "answer: 8" in request.text.lower() else "No"


def test_module_with_a_signature_verifies_and_is_saved(server, other_server, tmp_path):
    server.script, other_server.script = cycle_answers(7, 7, 8), reply_as_judge
    judge = tt.Direct("question, answer -> is_correct: bool")
    tt.SelfConsistency(NUMBER, verifier=judge, stop=1).save(tmp_path / "vote.json")
    vote = tt.load(tmp_path / "vote.json")
    vote.verifier.set_lm(other_server.lm())
    with dspy.context(trace=[]):
        p = vote(question="?")
        assert [entry[0] for entry in dspy.settings.trace] == [vote.solvers[0].predict]
    assert (p.answer, p.verified, p.spent.requests, len(other_server.requests)) == (8, True, 5, 2)
    assert not any(request.body.get("temperature") for request in other_server.requests)


def test_module_with_an_unknown_input_is_an_error():
    with pytest.raises(tt.ConfigError, match="takes the input 'code'"):
        run_recorded_vote(1, verifier=tt.Direct("code -> is_correct: bool"))


def test_answer_that_the_budget_leaves_unchecked_beats_a_rejected_one(server):
    def ask_model(inputs, prediction):
        return dspy.settings.lm(f"Is {prediction.answer} correct?") == ["Yes"]

    answer = cycle_answers(7, 8)
    server.script = lambda request: "No" if "correct?" in request.text else answer(request)
    vote = tt.SelfConsistency(NUMBER, verifier=ask_model, stop=1, budget=tt.Budget(samples=3))
    p = vote(question="?")
    assert (p.answer, p.verified, p.verifier_score, p.stopped) == (8, False, None, "budget")
    assert (p.lost, p.spent.samples, len(server.requests)) == (0, 3, 3)


def test_cached_vote_of_a_thinking_model_is_verified_again(server):
    answers = iter(range(1, 100))
    server.script = lambda request: Reply(f"The answer is {next(answers)}.", thinking="Hm.")
    lm = server.lm(extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    passing_answers = {2}
    vote = tt.SelfConsistency(
        NUMBER, verifier=lambda inputs, p: p.answer in passing_answers, stop=1, in_flight=1
    )
    assert [call_with_lm(lm, vote).answer for _ in range(2)] == [2, 2]
    assert len(server.requests) == 2
    passing_answers = {3}
    p = call_with_lm(lm, vote)
    assert (p.answer, p.verified, len(server.requests)) == (3, True, 3)


def test_functions_survive_copying_and_pickling_and_json_needs_the_program(server, tmp_path):
    server.script = cycle_answers(1, 2)
    vote = tt.SelfConsistency(NUMBER, verifier=is_even, key=lambda i, p: p.answer, stop=1)
    vote.save(tmp_path / "vote", save_program=True)
    vote.save(tmp_path / "vote.json")
    for copy in (vote.deepcopy(), dspy.load(tmp_path / "vote", allow_pickle=True)):
        assert copy(question="?").votes == {2: 1}
    with pytest.raises(tt.ConfigError, match="is_even is your own code"):
        tt.load(tmp_path / "vote.json")


@pytest.mark.parametrize(
    "make_key", [int, lambda n: [(n, "row")], lambda n: {"n": {n}}, np.int64, lambda n: [0] * n]
)
def test_samples_with_equal_keys_agree(make_key):
    p = run_recorded_vote(1, 1, 2, 4, 6, key=lambda inputs, p: make_key(p.answer % 2))
    assert (p.answer, p.votes) == (2, {2: 3, 1: 2})


def test_equal_texts_with_different_keys_disagree():
    assert run_recorded_vote("Paris", "paris.", "paris.", key=get_answer).answer == "paris."


def test_records_with_equal_keys_agree_and_have_no_sample_limit():
    p = run_recorded_vote(
        *({"x": n, "y": -n} for n in range(20)), key=lambda i, p: min(p.x, 12), stop=3
    )
    assert (p.x >= 12, p.y, p.stopped, len(p.chains)) == (True, -p.x, "settled", 16)


def test_samples_without_a_key_are_excluded_and_lower_the_confidence():
    p = run_recorded_vote(0, 0, 0, 5, 5, 1, key=lambda inputs, p: (1 // p.answer) or None)
    assert (p.votes, p.confidence, p.lost) == ({1: 1}, 2 / 8, 0)
    assert "key raised ZeroDivisionError" in p.chains[0].error
    assert (p.chains[3].error, p.chains[3].outputs) == ("key returned None.", {"answer": 5})


def test_no_key_for_any_sample_is_an_error_that_names_the_cause():
    with pytest.raises(tt.NoAnswerError, match="key raised ZeroDivisionError"):
        run_recorded_vote(0, 0, key=lambda inputs, p: 1 / p.answer)


@pytest.mark.parametrize("make_key", [np.ones, lambda n: iter([n]), lambda n: [np.ones(2)]])
def test_key_that_cannot_be_compared_is_an_error(make_key):
    with pytest.raises(tt.ConfigError, match="key must return a value for which =="):
        run_recorded_vote(2, 3, key=lambda inputs, p: make_key(p.answer))


def test_key_does_not_run_on_a_rejected_answer():
    calls = []
    run_recorded_vote(1, 2, 3, verifier=is_even, key=lambda i, p: not calls.append(p.answer))
    assert calls == [2]


@pytest.mark.parametrize("seed", range(30))
def test_verified_vote_equals_a_plain_vote_among_the_samples_that_pass(seed):
    random = Random(seed)
    answers = [random.randrange(6) for _ in range(random.randint(1, 16))]
    passing_answers = set(random.sample(range(6), random.randint(0, 4)))
    stop = random.choice([1, 2, "lead", "quick", "never"])
    p = run_recorded_vote(*answers, verifier=lambda i, p: p.answer in passing_answers, stop=stop)
    passed = [answer for answer in answers if answer in passing_answers]
    assert p.verified is bool(passed) is (p.answer in passing_answers)
    if passed:
        assert p.answer == run_recorded_vote(*passed, stop=stop).answer
    else:
        assert (len(p.chains), p.votes) == (len(answers), Counter(answers))
        assert p.confidence <= 1 / 3


@pytest.mark.parametrize("seed", range(20))
def test_vote_by_key_equals_a_plain_vote_on_the_keys(seed):
    random = Random(seed)
    answers = [random.randrange(30) for _ in range(random.randint(1, 16))]
    stop = random.choice([1, 2, "lead", "quick", "never"])
    actual = run_recorded_vote(*answers, key=lambda i, p: [p.answer % 3], stop=stop)
    expected = run_recorded_vote(*(answer % 3 for answer in answers), stop=stop)
    assert {answer % 3: count for answer, count in actual.votes.items()} == expected.votes
    assert (actual.answer % 3, actual.confidence) == (expected.answer, expected.confidence)
