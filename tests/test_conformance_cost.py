"""Run the conformance suite on simulated providers, and check its cap against their own bill."""

import os
import re
import subprocess
import sys

import pytest

from tests.helpers import ROOT, reply_with_correct_answer
from tests.scripted_server import Reply

THINKING_TOKENS = 150


def run_suite(server, model, *options):
    server.simulates_provider = True
    arguments = ["tests/conformance", "--model", model, "--api-base", server.url, *options]
    return subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-rs", "-p", "no:cacheprovider", *arguments],
        cwd=ROOT,
        env={**os.environ, "THINKTWICE_API_KEY": "test-key"},
        capture_output=True,
        text=True,
    )


def make_script(hidden_tokens):
    def make_reply(request):
        is_schema_test = "n" in (request.schema or {}).get("properties", {})
        text = '{"n": 7}' if is_schema_test else reply_with_correct_answer(request)
        return Reply(text, hidden_tokens=hidden_tokens)

    return make_reply


@pytest.mark.parametrize(
    ("model", "model_type", "hidden_tokens"),
    [
        ("anthropic/claude-sonnet-5-5", "auto", THINKING_TOKENS),
        ("openai/gpt-5.4-mini", "chat", 0),
        ("openai/gpt-5.6-luna", "responses", THINKING_TOKENS),
        ("gemini/gemini-3.5-flash", "auto", THINKING_TOKENS),
    ],
)
def test_suite_passes_and_reports_the_bill(server, model, model_type, hidden_tokens):
    server.script = make_script(hidden_tokens)
    result = run_suite(server, model, "--model-type", model_type)
    assert result.returncode == 0, result.stdout
    assert "can cost dollars" in result.stdout
    reported_cost = float(re.search(r"Spent \$([\d.]+) of --max-cost=0.1\.", result.stdout)[1])
    assert 0 < server.cost <= 0.1
    assert reported_cost == pytest.approx(server.cost, abs=1e-4)


def test_suite_fails_at_max_cost_if_the_model_never_stops(server):
    server.script = make_script(hidden_tokens=100_000)
    result = run_suite(server, "anthropic/claude-sonnet-5-5", "--max-cost", "0.02")
    assert result.returncode == pytest.ExitCode.TESTS_FAILED
    assert "reached --max-cost=0.02" in result.stdout
    assert 0.01 < server.cost <= 0.02


def test_hosted_model_without_a_price_gets_no_request(server):
    result = run_suite(server, "anthropic/unlisted")
    assert result.returncode and "--max-cost=0.1 cannot be enforced" in result.stdout
    assert server.requests == []
