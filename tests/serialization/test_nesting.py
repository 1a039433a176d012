"""Saving a module that holds calibrated modules, and saving from several threads."""

from concurrent.futures import ThreadPoolExecutor

import dspy
import pytest

import thinktwice as tt
from tests.helpers import ROOT
from thinktwice.programs import Cascade

SIGNATURE = "question -> answer: int"
TRAINSET = [dspy.Example(question=f"{n}?", answer=18).with_inputs("question") for n in range(5)]


class Parent(dspy.Module):
    def __init__(self, child=None):
        super().__init__()
        self.child = child or tt.SelfConsistency(SIGNATURE)
        self.writer = dspy.Predict("question -> reply")

    def forward(self, question):
        return self.child(question=question)


@pytest.fixture
def fitted(server):
    vote = tt.SelfConsistency(SIGNATURE)
    vote.predictors()[0].demos = [dspy.Example(question="Six threes?", answer=18)]
    return tt.Calibrate(max_error=0.5).compile(vote, trainset=TRAINSET)


def assert_restored(program, server):
    assert program(question="New?").accepted is True
    assert "Six threes?" in server.requests[-1].text


@pytest.mark.parametrize("file_name", ["parent.json", "parent.pkl"])
@pytest.mark.parametrize("is_calibrated", [False, True])
def test_load_restores_calibrated_child(server, fitted, tmp_path, file_name, is_calibrated):
    Parent(fitted).save(tmp_path / file_name)
    parent = Parent()
    if is_calibrated:
        parent.child = tt.Calibrate(max_error=0.01).compile(parent.child, trainset=TRAINSET)
    parent.load(tmp_path / file_name, allow_pickle=True)
    assert_restored(parent, server)


def test_tt_load_restores_calibrated_child_in_a_copy(server, fitted, tmp_path):
    class Outer(dspy.Module):
        def __init__(self, child=None):
            super().__init__()
            self.routes = {"first": Parent(child)}

    Outer(fitted).save(tmp_path / "outer.json")
    template = Outer()
    assert_restored(tt.load(tmp_path / "outer.json", template).routes["first"], server)
    assert type(template.routes["first"].child) is tt.SelfConsistency


def test_whole_program_keeps_calibrated_child(server, fitted, tmp_path):
    Parent(fitted).save(tmp_path / "program", save_program=True)
    assert_restored(dspy.load(tmp_path / "program", allow_pickle=True), server)


def test_cascade_with_calibrated_stage_loads_without_a_template(server, fitted, tmp_path):
    path = tmp_path / "cascade.json"
    Cascade(fitted, tt.Direct(SIGNATURE)).save(path)
    tt.load(path).save(path)
    assert_restored(tt.load(path), server)


def test_file_without_the_calibrated_child_still_loads(server, fitted):
    """0.2.0 left the child out, and its manual said to save that by itself."""
    parent, path = Parent(fitted), ROOT / "tests/saved_programs/0.2.0/parent.json"
    copy = tt.load(path, parent)
    parent.load(path)
    for program in (parent, copy):
        assert program.writer.demos[0]["reply"] == "Hello."
        assert_restored(program, server)


def test_optimizer_and_set_lm_leave_calibrated_child_unchanged(server, other_server, fitted):
    parent = dspy.LabeledFewShot().compile(Parent(fitted), trainset=TRAINSET)
    parent.set_lm(other_server.lm("hosted_vllm/other"))
    assert parent.get_lm().model == "hosted_vllm/other"
    assert_restored(parent, server)


@pytest.mark.parametrize("file_name", ["program.json", "program.pkl", "program"])
def test_concurrent_saves_are_atomic(tmp_path, file_name):
    path, save_program = tmp_path / file_name, file_name == "program"
    demos = [{"question": "?" * 200_000, "answer": 18}]
    program = tt.ZeroShotCoT(SIGNATURE, demos=demos)

    def save_and_load(_):
        program.save(path, save_program=save_program)
        if save_program:
            return dspy.load(path, allow_pickle=True).predict.demos
        copy = tt.ZeroShotCoT(SIGNATURE)
        copy.load(path, allow_pickle=True)
        return copy.predict.demos

    with ThreadPoolExecutor(4) as pool:
        assert all(loaded == demos for loaded in pool.map(save_and_load, range(100)))
    assert [file.name for file in tmp_path.iterdir()] == [file_name]


def test_calibrated_module_inside_an_optimized_one_is_saved(server, fitted, tmp_path):
    optimized = Parent(fitted)
    optimized.writer.demos = [{"question": "Hi?", "reply": "Hello."}]
    optimized._compiled = True  # as an optimizer leaves it
    Parent(optimized).save(tmp_path / "app.json")
    app = Parent(Parent())
    app.load(tmp_path / "app.json")
    assert app.child.writer.demos == optimized.writer.demos
    assert_restored(app, server)


def test_calibrated_child_does_not_count_as_another_lm(server, fitted):
    parent, lm = Parent(fitted), server.lm()
    parent.writer.set_lm(lm)
    assert parent.get_lm() is lm
