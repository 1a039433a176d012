"""An answer is accepted only under the conditions in which the bound was tested."""

import re
from contextlib import suppress
from random import Random
from typing import Literal

import dspy
import pytest

import thinktwice as tt
from tests.helpers import reply_with_correct_answer
from tests.scripted_server import Failure, Reply
from thinktwice.evaluation import evaluate
from thinktwice.programs import Cascade

SIGNATURE = "question -> answer: int"
CORRECT = " The answer is 18."


def make_examples(count):
    return [
        dspy.Example(question=f"Item {index}?", answer=18).with_inputs("question")
        for index in range(count)
    ]


def get_index(text):
    return int(re.findall(r"Item (\d+)", text)[-1])


def calibrate_program(program, count=6, max_error=0.5):
    return tt.Calibrate(max_error=max_error).compile(program, trainset=make_examples(count))


class ConstantModule(dspy.Module):
    """A user's module that calls `inner`, and states the same confidence whatever happened."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, question):
        return dspy.Prediction(answer=self.inner(question=question).answer, confidence=0.9)


@pytest.fixture
def vote(server):
    """It stops after three samples. Even an interrupted vote reaches its threshold."""
    server.script = CORRECT
    return calibrate_program(ConstantModule(tt.SelfConsistency(SIGNATURE)))


@pytest.mark.parametrize(
    ("budget", "expected"),
    [
        (tt.Budget(samples=2), False),
        (tt.Budget(tokens=8), False),
        (tt.Budget(samples=3), True),
        (tt.Budget(samples=50, tokens=10_000, seconds=60), True),
    ],
)
def test_budget_of_caller_or_enclosing_module_rejects_only_if_reached(vote, budget, expected):
    assert vote(question="New?", budget=budget).accepted is expected
    assert Cascade(vote, budget=budget)(question="Other?").accepted is expected


def test_own_budget_accepts_and_lower_call_budget_rejects(server):
    inner = tt.SelfConsistency(SIGNATURE, stop="never", budget=tt.Budget(samples=4))
    program = calibrate_program(inner)
    for samples in (4, 50):
        prediction = program(question="New?", budget=tt.Budget(samples=samples))
        assert (prediction.stopped, prediction.accepted) == ("budget", True)
    program = calibrate_program(
        Cascade(ConstantModule(tt.SelfConsistency(SIGNATURE)), budget=inner.budget)
    )
    assert program(question="New?", budget=tt.Budget(samples=2)).accepted is False


def test_caller_cannot_raise_budget_of_calibrated_cascade(server):
    vote = tt.SelfConsistency(SIGNATURE, stop="never")
    program = calibrate_program(Cascade(vote, tt.Direct(SIGNATURE), budget=tt.Budget(samples=4)))
    assert program(question="New?", budget=tt.Budget(samples=50)).spent.samples == 4


def test_cascade_keeps_stages_that_consumed_its_budget(server):
    stages = [tt.SelfConsistency(SIGNATURE, count, stop="never") for count in (3, 2)]
    limited = calibrate_program(Cascade(*stages, budget=tt.Budget(samples=5)))
    assert limited.calibration.route.stages == (0, 1)
    assert calibrate_program(Cascade(*stages)).calibration.route.stages == (1,)


def test_budget_that_limits_only_the_search_of_rstar_rejects(server):
    server.script = reply_with_correct_answer
    program = calibrate_program(
        ConstantModule(tt.RStar(SIGNATURE, actions="finish", stop="never", wave=1))
    )
    unlimited = program(question="New?")
    limited = program(question="New?", budget=tt.Budget(samples=unlimited.spent.samples))
    assert (unlimited.accepted, limited.accepted) == (True, False)


def test_thinking_truncated_at_its_share_of_a_budget_rejects(server):
    def make_reply(request):
        is_long = request.number == request_count + 1
        return Reply(CORRECT + " So" * 40_000 * is_long, thinking="Hm.")

    request_count = 1000
    server.script, server.streams = make_reply, False
    with dspy.context(lm=server.lm("hosted_vllm/Qwen3-8B")):
        program = calibrate_program(ConstantModule(tt.SelfConsistency(SIGNATURE)))
        request_count = len(server.requests)
        assert program(question="New?", budget=tt.Budget(tokens=100_000)).accepted is False


def test_lost_sample_rejects(vote, server):
    first_request_index = len(server.requests)
    server.script = lambda request: (
        Failure(504) if request.number == first_request_index else CORRECT
    )
    prediction = vote(question="New?")
    assert (prediction.lost, prediction.accepted) == (1, False)


def test_failed_request_that_a_fallback_hides_rejects(vote, server):
    server.script = lambda request: Failure(504) if "Therefore" in request.text else " It makes 18"
    prediction = vote(question="New?")
    assert (prediction.answer, prediction.lost, prediction.accepted) == (18, 0, False)


def test_own_deadline_rejects(server):
    class Fallback(dspy.Module):
        def forward(self, question):
            if question == "Slow?":
                with suppress(tt.NoAnswerError):
                    tt.Direct(SIGNATURE, budget=tt.Budget(seconds=0.05))(question=question)
            return dspy.Prediction(answer=18, confidence=0.9)

    server.script, program = Reply(CORRECT, delay=600), calibrate_program(Fallback())
    assert [program(question=text).accepted for text in ("New?", "Slow?")] == [True, False]


def test_enclosing_vote_rejects(vote):
    class AcceptedReporter(dspy.Module):
        def forward(self, question):
            return dspy.Prediction(answer=vote(question=question).accepted)

    assert tt.SelfConsistency(AcceptedReporter())(question="New?").answer is False


def test_other_adapter_rejects_only_if_it_formats_the_prompts(vote, server, caplog):
    with dspy.context(adapter=dspy.JSONAdapter()):
        assert vote(question="New?").accepted is True
        server.script = lambda request: (
            "<answer>18</answer>" if "<answer>" in request.text else '{"answer": 18}'
        )
        program = calibrate_program(tt.SelfConsistency(dspy.Predict(SIGNATURE)))
        assert program(question="New?").accepted is True
    assert program(question="New?").accepted is False
    assert "calibrated with JSONAdapter and now runs with XMLAdapter" in caplog.text


def test_calibrated_user_module_reports_no_votes_or_chains(vote):
    prediction = vote(question="New?")
    assert (prediction.votes, prediction.chains, prediction.stopped) == ({}, [], None)
    assert prediction.toDict()["spent"]["samples"] == 3


def test_output_named_confidence_becomes_stated_confidence(server):
    class Rated(dspy.Signature):
        question: str = dspy.InputField()
        answer: int = dspy.OutputField()
        confidence: Literal["low", "high"] = dspy.OutputField()

    server.script = '{"answer": 18, "confidence": "low"}'
    prediction = calibrate_program(tt.SelfConsistency(Rated))(question="New?")
    assert (type(prediction.confidence), prediction.stated_confidence) == (float, "low")


@pytest.fixture(params=["Calibrate", "eval"])
def fit(request, tmp_path):
    """Calibrate a program by either of the two routes."""

    def fit_by_calibrate(program, examples, max_error):
        return tt.Calibrate(max_error=max_error).compile(program, trainset=examples)

    def fit_by_eval(program, examples, max_error):
        path = tmp_path / "program.json"
        options = {"max_error": max_error, "save": path, "out": tmp_path / "run"}
        evaluate(examples, program, signature=SIGNATURE, **options)
        return tt.load(path, program)

    return fit_by_calibrate if request.param == "Calibrate" else fit_by_eval


@pytest.mark.parametrize(("failed_count", "max_error"), [(12, 0.1), (12, None), (3, 0.1)])
def test_failed_examples_must_be_retried(fit, server, failed_count, max_error):
    server.script = lambda request: (
        Failure(504) if get_index(request.text) < failed_count else CORRECT
    )
    program, examples = tt.SelfConsistency(SIGNATURE, 2), make_examples(40)
    with pytest.raises(tt.ThinkTwiceError, match=r"of 40 examples failed.*Run again to retry"):
        fit(program, examples, max_error)
    server.script = CORRECT
    assert fit(program, examples, max_error).calibration.labels == 40


def test_examples_that_lost_a_sample_must_be_retried(fit, server):
    pending_failures = dict.fromkeys(range(5), True)
    server.script = lambda request: (
        Failure(504) if pending_failures.pop(get_index(request.text), False) else CORRECT
    )
    program, examples = tt.SelfConsistency(SIGNATURE), make_examples(10)
    with pytest.raises(tt.ThinkTwiceError, match="Run again to retry"):
        fit(program, examples, 0.5)
    assert fit(program, examples, 0.5).calibration.labels == 10


def test_failure_that_cannot_break_the_bound_does_not_block_the_fit(fit, server):
    server.script = lambda request: Failure(400) if get_index(request.text) == 0 else CORRECT
    calibration = fit(tt.SelfConsistency(SIGNATURE, 2), make_examples(20), 0.3).calibration
    assert (calibration.labels, calibration.accepted) == (19, 19)


def test_repeated_input_counts_once(fit, server):
    program = fit(tt.SelfConsistency(SIGNATURE, 2), make_examples(5) * 10, 0.05)
    assert (program.calibration.labels, program(question="New?").accepted) == (5, False)


def test_demo_is_excluded_under_another_input_name(fit, server):
    class Renaming(dspy.Module):
        def __init__(self):
            super().__init__()
            demos = [dspy.Example(text="Item 0?", answer=18)]
            self.vote = tt.SelfConsistency(tt.ZeroShotCoT("text -> answer: int", demos=demos))

        def forward(self, question):
            return self.vote(text=question)

    assert fit(Renaming(), make_examples(4), 0.5).calibration.labels == 3


def test_cascade_route_is_chosen_for_the_bound(server):
    class Cheap(dspy.Module):
        """88% accurate, with an uninformative confidence."""

        def forward(self, question):
            is_correct = Random(f"cheap {question}").random() < 0.88
            return dspy.Prediction(answer=18 * is_correct, confidence=0.9)

    class Expensive(dspy.Module):
        """Correct on the 70% with high confidence, and on 30% of the others."""

        def forward(self, question):
            dspy.settings.lm(question)
            random_value = Random(f"expensive {question}").random()
            confidence = 0.95 if random_value < 0.7 else 0.5
            return dspy.Prediction(answer=18 * (random_value < 0.79), confidence=confidence)

    program = calibrate_program(Cascade(Cheap(), Expensive()), count=400, max_error=0.05)
    assert program.calibration.coverage > 0.6


def test_token_budget_that_raises_sample_limit_of_thinking_vote_rejects(server):
    server.script = Reply(CORRECT, thinking="Hm.")
    with dspy.context(lm=server.lm("hosted_vllm/Qwen3-8B")):
        program = calibrate_program(ConstantModule(tt.SelfConsistency(SIGNATURE)))
        assert program(question="New?").accepted is True
        assert program(question="New?", budget=tt.Budget(tokens=10**7)).accepted is False


def test_inputs_that_differ_only_in_spacing_or_unused_fields_count_once(server):
    trainset = [
        dspy.Example(question=f"Item {index % 5}?" + " " * index, id=index, answer=18)
        for index in range(50)
    ]
    trainset = [example.with_inputs("question", "id") for example in trainset]
    program = tt.Calibrate(max_error=0.05).compile(tt.SelfConsistency(SIGNATURE), trainset=trainset)
    assert program(question="New?").accepted is False
