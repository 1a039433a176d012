"""Fitting a calibration, and calling the calibrated program."""

import asyncio
from random import Random

import dspy
import pytest

import thinktwice as tt
from thinktwice.metrics import answer_match
from thinktwice.metrics.calibrations import Observation, fit_calibration


class SelfScoringModule(dspy.Module):
    """It is correct if `ease` exceeds `min_ease`, and reports an uncalibrated confidence."""

    def __init__(self, min_ease=0.3):
        super().__init__()
        self.min_ease, self.call_count = min_ease, 0

    def forward(self, ease):
        self.call_count += 1
        return dspy.Prediction(answer=int(ease > self.min_ease), confidence=0.2 + ease / 2)


class ExpensiveModule(dspy.Module):
    def forward(self, ease):
        dspy.settings.lm(f"Think hard about {ease}.")
        return dspy.Prediction(answer=1)


def make_examples(count):
    return [dspy.Example(ease=n / count, answer=1).with_inputs("ease") for n in range(count)]


def calibrate_program(program, count=200, max_error=0.1):
    return tt.Calibrate(answer_match, max_error).compile(program, trainset=make_examples(count))


def test_calibrated_user_module_returns_probability_and_accepted():
    program = calibrate_program(SelfScoringModule())
    easy, hard = program(ease=0.9), asyncio.run(program.acall(ease=0.1))
    assert (easy.accepted, hard.accepted, easy.raw_confidence) == (True, False, 0.65)
    assert easy.confidence > 0.95 and hard.confidence < 0.2
    assert calibrate_program(SelfScoringModule(), max_error=None)(ease=0.9).accepted is None


def test_calibration_with_too_few_labels_reports_required_count():
    program = calibrate_program(SelfScoringModule(-1), count=10)
    assert program(ease=1).accepted is False
    assert str(program.calibration).endswith("It would take about 31.")


def test_calibrate_rejects_missing_confidence_and_invalid_max_error(server):
    with dspy.context(lm=server.lm()), pytest.raises(tt.ConfigError, match="no confidence"):
        calibrate_program(ExpensiveModule(), count=3)
    with pytest.raises(tt.ConfigError, match=r"such as 0\.05"):
        tt.Calibrate(max_error=5)


def test_calibrate_rejects_output_named_accepted():
    class SelfAcceptingModule(dspy.Module):
        def forward(self, ease):
            return dspy.Prediction(answer=0, confidence=1, accepted=True)

    with pytest.raises(tt.ConfigError, match="another name"):
        calibrate_program(SelfAcceptingModule(), count=3)


def test_calibrated_cascade_escalates_only_at_low_confidence(server):
    with dspy.context(lm=server.lm()):
        cascade = calibrate_program(tt.programs.Cascade(SelfScoringModule(), ExpensiveModule()))
        easy, hard = cascade(ease=0.9), cascade(ease=0.1)
    assert [(p.stage, p.answer, p.accepted, p.spent.requests) for p in (easy, hard)] == [
        (0, 1, True, 0),
        (1, 1, True, 1),
    ]


def test_calibrated_raises_if_program_or_model_changed(server, other_server):
    vote = tt.SelfConsistency("ease -> answer: int")
    with dspy.context(lm=server.lm()):
        program = calibrate_program(vote, count=3)
    with dspy.context(lm=other_server.lm(api_key="another-key")):
        assert program(ease=1).answer == 18
    for lm in (server.lm("hosted_vllm/other"), server.lm(max_tokens=9)):
        with dspy.context(lm=lm), pytest.raises(tt.ConfigError, match="calibrated on hosted_vllm"):
            program(ease=1)
    program.set_lm(server.lm())
    assert program(ease=1).answer == 18
    program.program.samples = 5
    with dspy.context(lm=server.lm()), pytest.raises(tt.ConfigError, match="have changed"):
        program(ease=1)


def test_calibrate_excludes_examples_used_as_demos(server):
    vote = tt.SelfConsistency(tt.ZeroShotCoT("ease -> answer: int", demos=make_examples(4)[:1]))
    with dspy.context(lm=server.lm()):
        assert calibrate_program(vote, count=4).calibration.labels == 3


def test_fit_with_extra_feature_tests_on_held_out_rows():
    random = Random(0)
    deltas = [random.random() for _ in range(400)]
    rows = [[Observation({"confidence": 0.75, "delta": delta}, delta > 0.4)] for delta in deltas]
    fit = fit_calibration(rows, 0.1)
    assert fit.tested == 200 and 0.5 < fit.coverage < 0.7


def test_calibrated_rejects_lm_and_config_overrides(server, other_server):
    examples = [dspy.Example(question=f"{n}?", answer=18).with_inputs("question") for n in range(5)]
    program = tt.SelfConsistency("question -> answer: int", 2)
    fitted = tt.Calibrate(answer_match).compile(program, trainset=examples)
    for change in ({"lm": other_server.lm("hosted_vllm/other")}, {"config": {"max_tokens": 9}}):
        with pytest.raises(tt.ConfigError, match="calibrat"):
            fitted(question="?", **change)
    assert not other_server.requests
