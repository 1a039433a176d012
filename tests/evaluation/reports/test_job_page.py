"""`thinktwice report` on a batch job: what was accepted, by whom, and by field."""

import html
import json
import re

import dspy
import pytest
from typer.testing import CliRunner

import thinktwice as tt
from thinktwice.cli import app
from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.batch.summary import MAX_ERROR_MESSAGES, MAX_FIELD_PATTERNS

MARKUP = "<script>alert(1)</script>"
GOLD = {"city": "Oslo", "items": ["tea", "jam"]}


def make_rows(count):
    return [{"text": f"Order {index}"} for index in range(count)]


def get_index(text):
    return int(text.split()[-1])


class Extractor(dspy.Module):
    """Its city is wrong in every `period`-th row. Its confidence is unrelated to that."""

    def __init__(self, period=None):
        super().__init__()
        self.period = period

    def forward(self, text):
        index = get_index(text)
        city = "Bergen" if self.period and index % self.period == 0 else "Oslo"
        return dspy.Prediction(order={**GOLD, "city": city}, confidence=0.5 + index % 7 / 15)


def invoke_report(directory, *options):
    return CliRunner().invoke(app, ["report", str(directory), *options], catch_exceptions=False)


def read_page_text(directory):
    markup = (directory / "report.html").read_text("utf-8")
    assert "<script" not in markup
    body = markup.partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())


@pytest.fixture
def report_job(tmp_path):
    """Run a job, and return the summary and the visible text of its report."""

    def report_job(program, rows, **options):
        directory = tmp_path / "job"
        tt.run_batch(
            program, rows, output_directory=directory, signature="text -> order: dict", **options
        )
        return json.loads(invoke_report(directory, "--json").stdout), read_page_text(directory)

    return report_job


def test_job_with_oracle_shows_bound_sources_and_disagreement_by_field(report_job):
    summary, text = report_job(Extractor(9), make_rows(600), oracle=Extractor(), max_error=0.2)
    assert "Accepted 600 of 600 rows (100.0%). With 90% certainty, at most 20% of the 600" in text
    sources = {source["label"].partition(":")[0]: source["total"] for source in summary["sources"]}
    assert sources["Program"] + sources["Oracle"] == 600
    assert f"The oracle answered {sources['Oracle']} of 600 rows." in text
    assert sum(summary["confidence_histograms"]["Sent to the oracle"]) == sources["Oracle"]
    city, items = summary["by_field"]["order.city"], summary["by_field"]["order.items.*"]
    assert 0 < city["wrong"] < city["checked"] <= sources["Oracle"]
    assert items == {"total": 1200, "accepted": 1200, "checked": 2 * city["checked"], "wrong": 0}
    assert f"order.city 600 600 (100.0%) {city['wrong']} of {city['checked']}" in text


def test_job_without_bound_says_so_and_shows_errors_as_text(report_job):
    def extract_order(text):
        if get_index(text) in (2, 5):
            raise ValueError(MARKUP)
        return dspy.Prediction(order=GOLD)

    summary, text = report_job(extract_order, [*make_rows(8), *[{"text": None}] * 2])
    assert summary["accepted_count"] is None
    assert "The job has no error bound." in text
    assert "Failed 2 (20.0%) Invalid input 2 (20.0%)" in text
    assert f"{MARKUP} 2 3" in text
    assert [(e["row_count"], e["first_row"]) for e in summary["errors"]] == [(2, 3), (2, 9)]


def test_bound_excludes_the_row_on_which_the_oracle_failed(report_job):
    class FailingOracle(Extractor):
        def forward(self, text):
            if get_index(text) == 3:
                raise ValueError("Unavailable.")
            return super().forward(text)

    summary, text = report_job(Extractor(), make_rows(10), oracle=FailingOracle(), max_error=0.05)
    assert summary["has_bound"] and "Accepted 9 of 10 rows (90.0%)." in text
    assert "not counting 1 row(s) on which the oracle failed" in text


def test_summary_size_is_limited_if_every_row_has_its_own_error(report_job):
    def extract_order(text):
        if get_index(text) % 4 == 0:
            raise ValueError(text)
        return dspy.Prediction(order=GOLD)

    summary, _ = report_job(extract_order, make_rows(240))
    assert len(summary["errors"]) == MAX_ERROR_MESSAGES + 1
    assert sum(error["row_count"] for error in summary["errors"]) == 60


def test_summary_size_is_limited_if_every_row_has_its_own_field(report_job):
    class OpenExtractor(Extractor):
        def forward(self, text):
            return dspy.Prediction(order={f"{MARKUP}{text}": 1})

    program = OpenExtractor()
    summary, text = report_job(program, make_rows(240), oracle=program, max_error=0.2)
    assert len(summary["by_field"]) == MAX_FIELD_PATTERNS + 1
    assert sum(counts["total"] for counts in summary["by_field"].values()) == 240
    assert f"order.{MARKUP}Order 1 " in text


def test_job_with_calibration_by_field_shows_its_bound_and_each_field(report_job):
    examples = [dspy.Example(row, order=GOLD).with_inputs("text") for row in make_rows(90)]
    optimizer = tt.Calibrate(max_error=0.1, per_field=True, guarantee="expectation")
    program = optimizer.compile(Extractor(2), trainset=examples)
    summary, text = report_job(program, make_rows(10))
    assert str(program.calibration) in text
    assert "weaker guarantee" in text
    tested_count = program.calibration.by_field["order.items.*"].accepted
    assert f"order.items.* 20 20 (100.0%) 0 of {tested_count} (0.0%)" in text
    assert summary["by_field"]["order.city"]["accepted"] < 10


def test_interrupted_job_does_not_report_its_previous_summary(report_job, tmp_path):
    def interrupt_job(progress):
        raise KeyboardInterrupt

    report_job(Extractor(), make_rows(3))
    with pytest.raises(ConfigError, match="--csv and --plot"):
        invoke_report(tmp_path / "job", "--csv", str(tmp_path / "answers.csv"))
    with pytest.raises(KeyboardInterrupt):
        report_job(Extractor(), make_rows(6), on_progress=interrupt_job)
    with pytest.raises(ConfigError, match="run it again to resume"):
        invoke_report(tmp_path / "job")
