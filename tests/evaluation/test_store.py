"""format_1/ is a run in the first format. Never rewrite it: every release must open it."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation import Run

FORMAT_1 = Path(__file__).parent / "format_1"


@pytest.fixture
def run_directory(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "run")


def test_run_reads_format_1():
    run = Run(FORMAT_1)
    counts = [
        (summary.correct, summary.wrong, summary.no_answer, summary.failed, summary.pending)
        for summary in run.summaries
    ]
    assert counts == [(2, 1, 0, 0, 0), (1, 0, 1, 0, 1), (1, 0, 0, 1, 1)]
    assert [summary.accuracy for summary in run.summaries] == [2 / 3, 1 / 2, 1 / 2]
    assert [row["answer"] for row in run.rows("cot-decoding")] == ["7", "11", "2"]
    assert run.threshold("cot-decoding", 0.95) is None


def test_reading_a_run_does_not_import_dspy(run_directory):
    script = (
        "import sys; from thinktwice.evaluation import Run; run = Run(sys.argv[1]);"
        "run.save_html(run.folder / 'report.html'); assert 'dspy' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, run_directory], check=True)


def test_cached_rows_count_toward_cost_but_not_seconds():
    summary = Run(FORMAT_1).summaries[0]
    assert (summary.cached, summary.tokens, summary.seconds) == (1, 140, 1.0)
    assert summary.cost == pytest.approx(0.002)


@pytest.mark.parametrize("line", ["oops", "{}", "[]"])
def test_missing_corrupt_or_newer_run_is_rejected_with_the_cause(run_directory, line):
    with pytest.raises(ConfigError, match="no readable run"):
        Run(run_directory / "elsewhere")
    with (run_directory / "results.jsonl").open("a") as file:
        file.write(f"{line}\n")
    with pytest.raises(ConfigError, match=r"Line 9 .* is corrupt"):
        list(Run(run_directory).rows())
    (run_directory / "run.json").write_text('{"format": 99}')
    with pytest.raises(ConfigError, match="has format version 99; this release reads up to 1"):
        Run(run_directory)


def test_rows_rejects_an_unknown_label():
    with pytest.raises(ConfigError, match="'cot-decoding', 'mathprompter', 'rstar', not 'r-star'"):
        Run(FORMAT_1).rows("r-star")


def test_page_omits_a_credential_in_a_stored_run(run_directory):
    text = (run_directory / "run.json").read_text()
    (run_directory / "run.json").write_text(
        text.replace("{}", '{"azure_ad_token": "s3cr3t", "top_k": 40}')
    )
    Run(run_directory).save_html(run_directory / "report.html")
    page = (run_directory / "report.html").read_text(encoding="utf-8")
    assert "top_k" in page and "s3cr3t" not in page
