"""DSPy's `Choice`, `Score` and `Noul` as the outputs of every method."""

import json
from functools import partial
from typing import Annotated, Literal

import dspy
import pytest
from dspy.experimental import Choice, Noul, Score

import thinktwice as tt
from tests.helpers import QUESTION, Recorded, cycle_answers, make_reply, reply_with_correct_answer
from thinktwice.metrics import AnswerMatch, answer_match

Queue = Choice[("billing", "Payment issue"), ("technical", "Product bug")]
Quality = Score["poor", "fair", "excellent"]
Blocked = Noul[(True, "Cannot work")]
METHODS = {
    "Auto": tt.Auto,
    "Cascade": lambda s: tt.Cascade(tt.Direct(s), tt.SelfConsistency(s), threshold=1.0),
    "CoTDecoding": partial(tt.CoTDecoding, k=2),
    "Direct": tt.Direct,
    "RStar": partial(tt.RStar, rollouts=2, votes=2),
    "SelfConsistency": tt.SelfConsistency,
    "ZeroShotCoT": tt.ZeroShotCoT,
}


def make_signature(annotation):
    fields = {"question": (str, dspy.InputField())}
    return dspy.Signature(fields | {"answer": (annotation, dspy.OutputField(desc="The verdict"))})


def reply_with(answer):
    def generate_reply(request):
        if request.text.endswith(' is "'):
            return f'{answer}".'
        if request.text.endswith(") is"):
            return f" {answer}."
        default = reply_with_correct_answer(request)
        return default.replace("18", answer) if isinstance(default, str) else default

    return generate_reply


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("annotation", "text", "value", "criterion"),
    [
        (Queue, "technical", "technical", "technical: Product bug"),
        (Quality, "2", 2.0, "2: excellent"),
        (Blocked, "Yes", True, "true: Cannot work"),
    ],
)
def test_method_returns_the_declared_class(server, method, annotation, text, value, criterion):
    server.script = reply_with(text)
    p = METHODS[method](make_signature(annotation))(question="?")
    assert (type(p.answer), p.answer.value, p.answer.confidence) == (
        annotation,
        value,
        p.confidence,
    )
    assert any(criterion in request.text for request in server.requests)
    assert json.loads(json.dumps(p.toDict()))["answer"]["value"] == value


@pytest.mark.parametrize("method", [tt.MathPrompter, tt.ProgramOfThought])
def test_program_computes_a_score(server, method):
    server.script = reply_with_correct_answer
    annotation = Score[tuple(f"level {index}" for index in range(20))]
    p = method(make_signature(annotation))(question=QUESTION)
    assert (type(p.answer), p.answer.value, p.answer.level) == (annotation, 18, 18)


def test_direct_choice_has_measured_probabilities(server):
    server.script = make_reply({"billing": 0.75, "technical": 0.25})
    answer = tt.Direct(make_signature(Queue))(question="?").answer
    assert answer.probabilities == pytest.approx({"billing": 0.75, "technical": 0.25})
    assert Queue.model_validate(answer.model_dump()) == answer


def test_annotated_literal_is_plain_and_its_criteria_are_sent(server):
    server.script = reply_with("billing")
    signature = make_signature(Annotated[Literal["billing", "technical"], Queue])
    assert tt.SelfConsistency(signature)(question="?").answer == "billing"
    assert "billing: Payment issue" in server.requests[0].text


def test_score_holds_the_mean(server):
    server.script = cycle_answers(1, 2, 2, 2)
    p = tt.SelfConsistency(make_signature(Quality), 4, aggregate="mean", stop="never")(question="?")
    assert (p.answer.value, p.answer.level, p.mean) == (1.75, 2, 1.75)


def test_stock_decisions_agree_despite_their_stated_confidences():
    answers = [Queue(value="technical", confidence=0.99)]
    answers += [Queue(value="billing", confidence=confidence) for confidence in (0.6, 0.7)]
    p = tt.SelfConsistency(Recorded(*answers), 3, stop="never")(question="?")
    assert (p.answer, p.votes) == (
        Queue(value="billing", confidence=0.6),
        {"billing": 2, "technical": 1},
    )


def test_stock_predictor_scores_are_averaged(server):
    evidence = [{"0": 0, "1": 0.5, "2": 0.5}, {"0": 0, "1": 0, "2": 1}]
    server.script = [
        json.dumps({"answer": {"probabilities": item, "confidence": 0.9}}) for item in evidence
    ]
    solver = dspy.Predict(make_signature(Quality))
    p = tt.SelfConsistency(solver, 2, aggregate="mean", stop="never")(question="?")
    assert (type(p.answer), p.answer.value, p.answer.probabilities) == (Quality, 1.75, None)


@pytest.mark.parametrize(
    ("annotation", "text"), [(Queue, "billing"), (Quality, "1"), (Blocked, "No")]
)
def test_saved_program_keeps_the_class(server, tmp_path, annotation, text):
    server.script = reply_with(text)
    tt.Auto(make_signature(annotation)).save(tmp_path / "judge.json")
    assert type(tt.load(tmp_path / "judge.json")(question="?").answer) is annotation


@pytest.mark.parametrize("metric", [answer_match, AnswerMatch(make_signature(Queue))])
def test_metric_compares_values(server, metric):
    server.script = reply_with("billing")
    p = tt.ZeroShotCoT(make_signature(Queue))(question="?")
    golds = ["billing", Queue(value="billing", confidence=1), "technical"]
    assert [metric(dspy.Example(answer=gold), p) for gold in golds] == [1, 1, 0]
