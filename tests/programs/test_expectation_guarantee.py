"""`guarantee="expectation"` needs fewer labels, and is never mistaken for the default guarantee."""

import json
import pickle
from dataclasses import replace
from random import Random

import dspy
import pytest

import thinktwice as tt
from thinktwice.core.errors import ConfigError
from thinktwice.evaluation import evaluate
from thinktwice.metrics import calibrations

SIGNATURE = "question -> answer: int"
WEAKER = "That is the weaker guarantee"


def make_rows(count):
    return [{"question": f"Item {index}?", "answer": 18} for index in range(count)]


def calibrate_vote(count, **options):
    examples = [dspy.Example(row).with_inputs("question") for row in make_rows(count)]
    optimizer = tt.Calibrate(max_error=0.1, **options)
    return optimizer.compile(tt.SelfConsistency(SIGNATURE), trainset=examples)


@pytest.fixture(autouse=True)
def reply_correctly(server):
    server.script = " The answer is 18."


def test_expectation_accepts_with_labels_that_are_too_few_for_the_default():
    assert calibrate_vote(10)(question="New?").accepted is False
    program = calibrate_vote(10, guarantee="expectation")
    assert program(question="New?").accepted is True
    assert "an expected error of at most 10%" in str(program.calibration)
    assert WEAKER in str(program.calibration)


def test_expectation_estimates_its_own_required_labels():
    assert calibrate_vote(4, guarantee="expectation").calibration.labels_needed in (9, 10)


@pytest.mark.parametrize(("guarantee", "version"), [("probability", 1), ("expectation", 2)])
def test_saved_guarantee_is_restored_and_the_weaker_has_a_newer_format(
    tmp_path, guarantee, version
):
    program, path = calibrate_vote(25, guarantee=guarantee), tmp_path / "program.json"
    program.save(path)
    assert json.loads(path.read_text())["thinktwice"]["format"] == version
    assert tt.load(path).calibration == program.calibration
    assert tt.load(path).calibration.guarantee == guarantee


def test_pickle_of_weaker_guarantee_fails_to_load_without_the_parameter(monkeypatch):
    class EarlierCalibration:
        def __init__(self, threshold=None, **fields):
            if "guarantee" in fields:
                raise TypeError("unexpected keyword argument 'guarantee'")

    calibration = calibrate_vote(10, guarantee="expectation").calibration
    data = pickle.dumps(calibration)
    assert pickle.loads(data) == calibration
    assert "guarantee" not in vars(replace(calibration, guarantee="probability"))
    monkeypatch.setattr(calibrations, "FittedCalibration", EarlierCalibration)
    with pytest.raises(TypeError, match="guarantee"):
        pickle.loads(data)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"guarantee": "expectation"}, "needs max_error"),
        ({"guarantee": "average", "max_error": 0.1}, "guarantee"),
    ],
)
def test_invalid_guarantee_is_rejected(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        tt.Calibrate(**options)
    with pytest.raises(ConfigError, match=message):
        evaluate(make_rows(1), save=tmp_path / "program.json", out=tmp_path, **options)


def test_evaluate_rejects_guarantee_without_save(tmp_path):
    with pytest.raises(ConfigError, match="Pass save"):
        evaluate(make_rows(1), max_error=0.1, guarantee="expectation", out=tmp_path)


@pytest.mark.parametrize("method_count", [1, 2])
def test_evaluate_fits_on_rows_that_did_not_select_the_method(tmp_path, method_count):
    methods = ["self-consistency", "self-consistency:samples=4"][:method_count]
    path = tmp_path / "program.json"
    options = {"max_error": 0.1, "guarantee": "expectation", "save": path, "out": tmp_path / "run"}
    run = evaluate(make_rows(30), methods, **options)
    calibration = tt.load(path).calibration
    half_count = sum(Random(question_id).getrandbits(1) for question_id in range(1, 31))
    assert calibration.labels == calibration.accepted == (30, half_count)[method_count - 1]
    run.save_html(tmp_path / "report.html")
    assert WEAKER in (tmp_path / "report.html").read_text("utf-8")


def test_evaluate_estimates_required_labels_for_both_halves(tmp_path):
    methods, path = ["self-consistency", "self-consistency:samples=4"], tmp_path / "program.json"
    options = {"max_error": 0.1, "guarantee": "expectation", "save": path}
    evaluate(make_rows(10), methods, out=tmp_path / "run", **options)
    calibration = tt.load(path).calibration
    assert calibration.labels == 10 and 14 <= calibration.labels_needed <= 30
