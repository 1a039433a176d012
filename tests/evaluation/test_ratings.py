"""`evaluate` and `eval` on means and on DSPy's decision types."""

import json

import dspy
from dspy.experimental import Choice
from typer.testing import CliRunner

import thinktwice as tt
from tests.helpers import cycle_answers, make_signature
from thinktwice.cli import app
from thinktwice.evaluation import evaluate


def test_eval_scores_the_mean_and_stores_its_interval(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.script = cycle_answers(1, 1, 4, 4)
    (tmp_path / "data.jsonl").write_text(json.dumps({"question": "How good?", "answer": 2.5}))
    arguments = ["eval", "data.jsonl", "--model=hosted_vllm/scripted", f"--api-base={server.url}"]
    arguments += ["--method=self-consistency:aggregate=mean,samples=4,stop=never", "--out=run"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    row = json.loads((tmp_path / "run/results.jsonl").read_text())
    assert (row["answer"], row["outcome"], row["evidence"]["mean"]) == ("2.5", "correct", 2.5)
    assert row["evidence"]["interval"][0] < 2.5 < row["evidence"]["interval"][1]


def test_choice_is_graded_by_its_value(server, tmp_path):
    server.script = cycle_answers("billing")
    program = tt.SelfConsistency(make_signature(Choice[("billing", "Money"), ("bug", "Defect")]))
    rows = [dspy.Example(question=f"{n}?", answer=a) for n, a in enumerate(["billing", "bug"])]
    evaluate([row.with_inputs("question") for row in rows], [program], out=tmp_path / "run")
    results = map(json.loads, (tmp_path / "run/results.jsonl").read_text().splitlines())
    assert sorted((r["answer"], r["outcome"]) for r in results) == [
        ("billing", "correct"),
        ("billing", "wrong"),
    ]
