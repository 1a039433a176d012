"""mypy, with no configuration of ours, rejects mistakes in a user's file."""

import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT

HEADER = 'import thinktwice as tt\nSIGNATURE = "question -> answer: int"\n'
# (invalid statement, mypy's error code, corrected statement)
CASES = [
    (
        "tt.SelfConsistency(SIGNATURE, sampels=3)",
        "call-arg",
        "tt.SelfConsistency(SIGNATURE, samples=3, max_tokens=99)",
    ),
    (
        'tt.SelfConsistency(SIGNATURE, stop="laed")',
        "arg-type",
        'tt.SelfConsistency(SIGNATURE, stop="lead")',
    ),
    ("tt.Auto(SIGNATURE, sampels=3)", "call-arg", "tt.Auto(SIGNATURE, samples=3, stop=2, seed=1)"),
    ('tt.Auto(SIGNATURE, weight="summ")', "arg-type", 'tt.Auto(SIGNATURE, weight="sum")'),
    (
        "tt.Direct(SIGNATURE, temprature=0)",
        "call-arg",
        'tt.Direct(SIGNATURE, temperature=0, extra_body={"priority": 1})',
    ),
    ('tt.RStar(SIGNATURE, rollouts="8")', "arg-type", "tt.RStar(SIGNATURE, rollouts=8)"),
    (
        "tt.Cascade(tt.Auto(SIGNATURE), budget=2000)",
        "arg-type",
        "tt.Cascade(tt.Auto(SIGNATURE), budget=tt.Budget(tokens=2000))",
    ),
    ("tt.Calibrate(max_eror=0.05)", "call-arg", "tt.Calibrate(max_error=0.05)"),
    (
        'tt.Auto(SIGNATURE)(question="?").confidence > 0.9',
        "operator",
        '(tt.Auto(SIGNATURE)(question="?").confidence or 0) > 0.9',
    ),
    (
        'async def run() -> None: (await tt.Auto(SIGNATURE).acall(question="?")).spent.sampels',
        "attr-defined",
        'async def run() -> None: (await tt.Auto(SIGNATURE).acall(question="?")).spent.samples',
    ),
]


@pytest.fixture(scope="module")
def error_codes(tmp_path_factory):
    """Run mypy once, and return its error codes by statement."""
    directory = tmp_path_factory.mktemp("typing")
    statements = [statement for invalid, _, valid in CASES for statement in (invalid, valid)]
    paths = [directory / f"user_{index}.py" for index in range(len(statements))]
    for path, statement in zip(paths, statements, strict=True):
        path.write_text(f"{HEADER}{statement}\n")
    # `silent` treats thinktwice as an installed package, whose own errors are not reported.
    options = ["--config-file=", "--follow-imports=silent", f"--cache-dir={directory / 'cache'}"]
    process = subprocess.run(
        [sys.executable, "-m", "mypy", *options, *paths], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 1, process.stdout + process.stderr
    return {
        statement: re.findall(rf"{path.name}:\d+: error: .*\[([a-z-]+)\]", process.stdout)
        for path, statement in zip(paths, statements, strict=True)
    }


@pytest.mark.parametrize(("invalid", "expected_code", "valid"), CASES)
def test_mypy_rejects_mistake_and_accepts_correction(error_codes, invalid, expected_code, valid):
    assert error_codes[invalid] == [expected_code]
    assert error_codes[valid] == []
