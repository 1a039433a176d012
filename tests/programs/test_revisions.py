"""A calibration holds only for the prompts and algorithms that it was fitted with.

The files in saved_programs/ were written by earlier releases. Never rewrite them.
"""

import json
from typing import Literal

import cloudpickle
import dspy
import pytest

import thinktwice as tt
from tests.helpers import (
    NUMBER,
    QUESTION,
    ROOT,
    Recorded,
    make_reply,
    make_signature,
    reply_with_correct_answer,
)
from tests.programs.revision_cases import make_cases, record_case
from tests.programs.revision_snapshot import (
    SNAPSHOT_PATH,
    get_version,
    is_released,
    refresh_snapshot,
)
from thinktwice.evaluation import Run, evaluate
from thinktwice.programs.revisions import REVISIONS, get_revisions

CASES = make_cases()
SAVED_DIRECTORY = ROOT / "tests/saved_programs"


@pytest.fixture
def snapshot():
    return json.loads(SNAPSHOT_PATH.read_bytes())


def calibrate_program(program, answer):
    trainset = [dspy.Example(question=f"{n}?", answer=answer) for n in range(10)]
    trainset = [example.with_inputs("question") for example in trainset]
    return tt.Calibrate(max_error=0.5).compile(program, trainset=trainset)


@pytest.mark.parametrize("name", CASES)
def test_requests_and_confidences_match_the_revision(snapshot, name):
    program, variant = CASES[name]
    actual = {"revisions": get_revisions(program), **record_case(program, variant)}
    assert actual == snapshot["cases"].get(name), (
        "If the change is intended, raise the revision in thinktwice/programs/revisions.py unless "
        "it is still unreleased. Then run: python -m tests.programs.revision_snapshot"
    )


def test_every_method_has_a_revision_and_a_case(snapshot):
    exported = [*vars(tt.modules).values(), *vars(tt.programs).values()]
    methods = [c for c in exported if isinstance(c, type) and issubclass(c, dspy.Module)]
    names = {method.__name__ for method in methods} - {"Calibrated", "SelfConsistency"}
    assert names == REVISIONS.keys() == {name.partition("/")[0] for name in snapshot["cases"]}


def test_new_version_has_released_its_revisions(snapshot):
    assert snapshot["release"] == get_version(), (
        "Run: python -m tests.programs.revision_snapshot --release"
    )


def test_changed_prompt_cannot_be_recorded_without_a_new_revision(snapshot, monkeypatch):
    name = "ZeroShotCoT/choice"
    _, variant = CASES[name]
    cases = {name: (tt.ZeroShotCoT(variant.signature, trigger="Think."), variant)}
    snapshot["released_revisions"] |= snapshot["cases"][name]["revisions"]
    with pytest.raises(SystemExit, match=name):
        refresh_snapshot(snapshot, cases)
    monkeypatch.setitem(REVISIONS, "ZeroShotCoT", {"choice": 99})
    refresh_snapshot(snapshot, cases)
    assert not is_released(snapshot, snapshot["cases"][name]["revisions"])


@pytest.mark.parametrize(
    ("make_program", "expected"),
    [
        (lambda: tt.Direct(make_signature(Literal["a", "b"])), {"Direct/choice"}),
        (
            lambda: tt.Direct("question -> answer: bool, explanation"),
            {"Direct/boolean", "Direct/structured"},
        ),
        (lambda: tt.SelfConsistency(dspy.ChainOfThought(NUMBER)), {"MultiChainVote/number"}),
        (lambda: Recorded(18), set()),
    ],
)
def test_program_depends_only_on_its_methods_and_answer_kinds(make_program, expected):
    assert get_revisions(make_program()).keys() == expected


def test_unchanged_calibration_of_an_earlier_release_still_accepts(server, monkeypatch, caplog):
    for method in ("Auto", "Direct", "RStar"):  # The file was written with these revisions.
        monkeypatch.setitem(REVISIONS[method], "boolean", 1)
    server.script = make_reply({"yes": 0.9 - 1e-9, "no": 0.1 + 1e-9})  # just within its threshold
    prediction = tt.load(SAVED_DIRECTORY / "0.2.0/boolean_cascade.json")(question="New?")
    assert (prediction.confidence, prediction.accepted) == (pytest.approx(0.85723617), True)
    assert "Fit it again" not in caplog.text


def test_outdated_calibration_answers_and_warns_to_refit(server, caplog, tmp_path):
    server.script = reply_with_correct_answer
    tt.load(SAVED_DIRECTORY / "calibrated.json").save(tmp_path / "copy.json")
    caplog.clear()
    program = tt.load(tmp_path / "copy.json")
    prediction = program(question=QUESTION)
    assert (prediction.answer, prediction.accepted) == (18, False)
    assert "Direct/number" in caplog.text and "Fit it again" in str(program.calibration)
    assert calibrate_program(program, 18)(question=QUESTION).accepted is True


@pytest.mark.parametrize(("answer", "expected"), [(True, True), (18, False)])
def test_pickle_without_revisions_defaults_to_revision_1(server, answer, expected):
    server.script = f" The answer is {answer}."
    program = calibrate_program(tt.SelfConsistency(make_signature(type(answer))), answer)
    del vars(program.subject)["revisions"], vars(program.subject)["adapter"]
    del vars(program.calibration)["outdated"]
    prediction = cloudpickle.loads(cloudpickle.dumps(program))(question="New?")
    assert (prediction.answer, prediction.accepted) == (answer, expected)


def test_outdated_calibration_answers_even_if_its_digest_changed(server, tmp_path):
    server.script = reply_with_correct_answer
    saved = json.loads((SAVED_DIRECTORY / "calibrated.json").read_bytes())
    saved["thinktwice"]["calibration"]["subject"]["program"] = "0" * 64
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    assert tt.load(tmp_path / "saved.json")(question=QUESTION).accepted is False


@pytest.mark.parametrize("answer", ["yes", 18])
def test_run_without_revisions_resumes_only_if_unchanged(server, tmp_path, answer):
    server.script = f" The answer is {answer}."
    rows = [{"question": f"{n}?", "answer": answer} for n in range(2)]
    evaluate(rows, "zero-shot-cot", out=tmp_path, limit=1)
    settings = json.loads((tmp_path / "run.json").read_bytes())
    del settings["methods"][0]["program"]["revisions"]
    (tmp_path / "run.json").write_text(json.dumps(settings))
    if answer == "yes":
        assert evaluate(rows, "zero-shot-cot", out=tmp_path).summaries[0].correct == 2
    else:
        with pytest.raises(tt.ConfigError, match=r"prompts or algorithms \(ZeroShotCoT/number\)"):
            evaluate(rows, "zero-shot-cot", out=tmp_path)
        assert Run(tmp_path).summaries[0].correct == 1


def test_new_revision_of_a_method_built_in_forward_stops_accepting(server, monkeypatch, caplog):
    class Builder(dspy.Module):
        def forward(self, question):
            return tt.SelfConsistency(NUMBER)(question=question)

    program = calibrate_program(Builder(), 18)
    assert program(question=QUESTION).accepted is True
    monkeypatch.setitem(REVISIONS, "ZeroShotCoT", {"number": 99})
    assert program(question=QUESTION).accepted is False
    assert "ZeroShotCoT/number" in caplog.text
