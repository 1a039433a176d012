"""Programs that 0.2.0 saved still load, send the same requests, and keep their calibrations."""

import json
import sys

import dspy
import pytest

import thinktwice as tt
from tests.helpers import QUESTION, ROOT, reply_with_correct_answer
from tests.serialization.stored_programs import REPLY, UNCALIBRATED, make_programs, reply_yes
from thinktwice.programs.revisions import REVISIONS

DIRECTORY = ROOT / "tests/saved_programs/0.2.0/methods"
LOADERS = {"json": lambda name: tt.load(DIRECTORY / f"{name}.json")}
if sys.version_info[:2] == (3, 14):  # A pickled signature holds that version's bytecode.
    LOADERS["pickle"] = lambda name: dspy.load(DIRECTORY / name, allow_pickle=True)


def call_program(server, name, program):
    """Return the prediction and the distinct request bodies."""
    server.requests.clear()
    server.script = (
        reply_with_correct_answer if name in ("mathprompter", "program_of_thought") else reply_yes
    )
    inputs = {"candidates": [REPLY]} if name == "discriminator" else {}
    with dspy.context(lm=server.lm(cache=False)):
        prediction = program(question=QUESTION, **inputs)
    return prediction, {json.dumps(request.body, sort_keys=True) for request in server.requests}


@pytest.mark.parametrize("file_format", LOADERS)
@pytest.mark.parametrize("name", make_programs())
def test_stored_program_behaves_like_a_new_one(server, monkeypatch, name, file_format):
    # An outdated calibration would skip the check of its digest.
    for method in ("Auto", "Direct", "RStar"):
        monkeypatch.setitem(REVISIONS[method], "boolean", 1)
    actual, actual_bodies = call_program(server, name, LOADERS[file_format](name))
    expected, expected_bodies = call_program(server, name, make_programs()[name])
    assert actual.answer == expected.answer
    assert actual_bodies == expected_bodies or name == "cascade"  # Its fit chose one stage.
    # The thresholds of these two require the higher confidence that 0.2.0 gave.
    is_accepted = name not in ("cascade", "rstar")
    assert actual.get("accepted") is (None if name in UNCALIBRATED else is_accepted)


@pytest.mark.parametrize("name", ["auto", "direct"])
def test_calibration_of_earlier_direct_confidence_answers_and_accepts_nothing(server, name):
    prediction, _ = call_program(server, name, LOADERS["json"](name))
    assert (prediction.answer, prediction.accepted) == (True, False)


@pytest.mark.parametrize("file_format", [None, *LOADERS])
@pytest.mark.parametrize("name", make_programs())
def test_saved_file_describes_the_program_as_0_2_0_did(tmp_path, name, file_format):
    program = LOADERS[file_format](name) if file_format else make_programs()[name]
    program.save(tmp_path / "program.json")
    actual = json.loads((tmp_path / "program.json").read_bytes())
    expected = json.loads((DIRECTORY / f"{name}.json").read_bytes())
    for state in (actual, expected):
        del state["metadata"], state["thinktwice"]["calibration"]
    assert actual == expected
