"""`eval --per-field --save` fits the same calibration as `Calibrate`, from the rows of a run."""

import json
import re
from pathlib import Path

import dspy
import pytest
from typer.testing import CliRunner

import thinktwice as tt
from tests.helpers import make_reply
from thinktwice.cli import app

SIGNATURE = "text -> cities: list[str]"
ROWS = [{"text": f"Trip {index} to Oslo.", "cities": ["Oslo"]} for index in range(60)]


def test_eval_saves_calibration_by_field_and_repeats_rows_that_lack_fields(
    server, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("trips.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    server.script = make_reply('"cities": ["Oslo", "Rome"]}')
    arguments = ["eval", "trips.jsonl", f"--signature={SIGNATURE}", "--method=direct", "--out=run"]
    arguments += ["--model=hosted_vllm/scripted", f"--api-base={server.url}"]
    for options in (["--limit=5"], ["--max-error=0.1", "--per-field", "--save=trips.json"]):
        result = CliRunner().invoke(app, [*arguments, *options], catch_exceptions=False)
    assert "It accepts 50% of the fields" in " ".join(result.output.split())

    saved = tt.load("trips.json")
    tt.evaluation.Run("run").save_html("report.html")
    text = " ".join(re.sub("<[^>]*>", " ", Path("report.html").read_text("utf-8")).split())
    assert "an accepted answer" not in text
    counts = saved.calibration.by_field["cities.*"]
    assert f"cities.* {counts.total} {counts.accepted} (50.0%) 0 of {counts.accepted}" in text
    lm = tt.load_lm("hosted_vllm/scripted", api_base=server.url)
    [row] = tt.evaluation.evaluate(ROWS[:1], saved, lm, signature=SIGNATURE, out="check").rows()
    assert (row["evidence"]["fields_to_review"], row["accepted"]) == (["cities.1"], False)
    with dspy.context(lm=lm):
        examples = [dspy.Example(**row).with_inputs("text") for row in ROWS]
        fitted = tt.Calibrate(max_error=0.1, per_field=True).compile(saved, trainset=examples)
    assert fitted.calibration == saved.calibration


def test_per_field_requires_save():
    with pytest.raises(tt.ConfigError, match="Pass save"):
        tt.evaluation.evaluate(ROWS, per_field=True)
