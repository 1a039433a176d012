"""Auto, Cascade and build_method."""

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, cycle_answers, reply_with_correct_answer
from tests.scripted_server import Failure
from thinktwice.programs import METHODS, Auto, Cascade, build_method


def test_auto_stops_after_two_samples_if_chain_and_program_agree(server):
    server.script = reply_with_correct_answer
    prediction = Auto(NUMBER)(question=QUESTION)
    assert [chain.solver for chain in prediction.chains] == ["ZeroShotCoT", "ProgramOfThought"]
    assert [request.body["temperature"] for request in server.requests] == [0, 0]


def test_auto_continues_if_sandbox_rejects_the_program(server):
    server.script = lambda request: (
        "\nimport os\n```" if "Python" in request.text else " The answer is 18."
    )
    prediction = Auto(NUMBER)(question=QUESTION)
    assert prediction.answer == 18 and "os" in prediction.chains[1].error


def test_auto_stops_if_chain_and_direct_answer_agree(server):
    server.script = " The answer is yes."
    prediction = Auto("question -> answer: bool")(question="Is it?")
    assert [chain.solver for chain in prediction.chains] == ["ZeroShotCoT", "Direct"]
    assert (prediction.votes, prediction.stopped) == ({True: 2}, "settled")


def test_auto_samples_only_chains_after_disagreement(server):
    server.script = lambda request: (
        " The answer is yes." if "step by" in request.prefill else " No."
    )
    program = Auto("question -> answer: bool").deepcopy()
    assert program(question="Is it?").votes == {True: 4, False: 1}
    assert [name for name, _ in program.named_predictors()] == ["solvers[0].predict"]


def test_auto_votes_on_maths_by_equivalence(server):
    server.script = cycle_answers(r"$\boxed{\frac{1}{2}}$", r"$\boxed{0.5}$", r"$\boxed{2^{-1}}$")
    assert list(Auto("question -> answer: Math")(question="Half?").votes.values()) == [3]


def test_cascade_stops_at_stage_that_reaches_threshold(server, other_server):
    prediction = Cascade(tt.SelfConsistency(NUMBER), other_server.lm())(question=QUESTION)
    assert (prediction.stage, prediction.stopped, other_server.requests) == (0, "settled", [])


@pytest.mark.parametrize("first_stage_script", [cycle_answers(1, 2, 3), " No idea.", Failure(500)])
def test_cascade_escalates_after_low_confidence_or_failure(
    server, other_server, first_stage_script
):
    server.script = first_stage_script
    cascade = Cascade(tt.SelfConsistency(NUMBER, 3), (tt.ZeroShotCoT(NUMBER), other_server.lm()))
    with dspy.context(trace=[]):
        prediction = cascade(question=QUESTION)
        assert [outputs.answer for _, _, outputs in dspy.settings.trace] == [18]
    assert (prediction.answer, prediction.stage) == (18, 1)
    assert prediction.spent.requests == len(server.requests) + 1


def test_cascade_escalates_without_confidence_and_falls_back_on_failure(server, other_server):
    server.script, other_server.script = "<answer>7</answer>", Failure(500)
    prediction = Cascade(dspy.Predict(NUMBER), other_server.lm())(question=QUESTION)
    assert (prediction.answer, prediction.confidence) == (7, None) and other_server.requests


@pytest.mark.parametrize("name", METHODS)
def test_build_method_builds_each_method_and_rejects_unknown_setting(server, name):
    server.script = reply_with_correct_answer
    signature, expected = NUMBER, 18
    if name == "execution-vote":
        signature, expected = "question -> answer", "def solve():\n    return 18"
    assert build_method(name, signature, tokens=5000)(question=QUESTION).answer == expected
    with pytest.raises(tt.ConfigError, match="no setting 'sample'"):
        build_method(name, NUMBER, sample=3)


def test_cascade_set_lm_keeps_lm_of_a_stage(server, other_server):
    server.script = " The answer is 1."
    cascade = Cascade(tt.ZeroShotCoT(NUMBER), other_server.lm())
    cascade.set_lm(server.lm())
    assert cascade(question=QUESTION).answer == 18


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("setting", [{"max_tokens": -1}, {"top_p": "high"}])
def test_build_method_names_invalid_generation_setting(name, setting):
    with pytest.raises(tt.ConfigError, match=next(iter(setting))):
        build_method(name, NUMBER, **setting)


@pytest.mark.parametrize("threshold", ["0.8", -0.1, 80])
def test_cascade_rejects_threshold_that_is_not_a_probability(threshold):
    with pytest.raises(tt.ConfigError, match="threshold"):
        Cascade(tt.Direct(NUMBER), threshold=threshold)


def test_cascade_signature_can_be_assigned():
    cascade = tt.Cascade(tt.Direct(NUMBER))
    cascade.signature = signature = dspy.Signature("ticket -> team")
    assert cascade.signature is signature
