"""Dollars on the command line: the total, `--max-cost`, `--dry-run` and `cost=`."""

import json

import pytest
from typer.testing import CliRunner

import thinktwice as tt
from tests.scripted_server import Reply, wait_until
from thinktwice.cli import app

PRICE = '--model-setting=price={"input": 2, "output": 10}'


@pytest.fixture
def invoke_eval(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"Question {index}?,18" for index in range(20))
    (tmp_path / "quiz.csv").write_text("\n".join(["question,answer", *rows]))

    def invoke_cli(*options, method="zero-shot-cot", model="hosted_vllm/scripted"):
        lm = [f"--model={model}", f"--api-base={server.url}", "--model-setting=cache=false"]
        command = ["eval", "quiz.csv", f"--method={method}", *lm]
        return CliRunner().invoke(app, [*command, *options], catch_exceptions=False)

    return invoke_cli


def compute_bill(server):
    return (2 * server.prompt_tokens + 10 * server.completion_tokens) / 1e6


def test_eval_prints_the_total(invoke_eval, server):
    result, tokens = invoke_eval(PRICE), server.prompt_tokens + server.completion_tokens
    assert f"Total: ${compute_bill(server):.5f} and {tokens} tokens for 20 result" in result.stdout
    assert result.exit_code == 0


def test_max_cost_has_its_own_exit_status_until_the_run_is_complete(invoke_eval, server):
    assert invoke_eval(PRICE, "--max-cost=0.0002", "--concurrency=1").exit_code == 3
    assert 0.0002 <= compute_bill(server) < 0.0004
    assert invoke_eval(PRICE, "--max-cost=1").exit_code == 0
    assert invoke_eval(PRICE, "--max-cost=0.0002").exit_code == 0
    assert len(server.requests) == 20


@pytest.mark.parametrize(("options", "row_count"), [([], 20), (["--limit=8"], 8)])
def test_dry_run_estimates_the_total_and_its_rows_are_reused(
    invoke_eval, server, options, row_count
):
    estimate = json.loads(invoke_eval(PRICE, "--dry-run", "--json", *options).stdout)["estimate"]
    result = invoke_eval(PRICE, "--dry-run", *options)
    assert "Estimate for the whole run: about $" in result.stdout
    assert (result.exit_code, len(server.requests)) == (0, 5)
    total = json.loads(invoke_eval(PRICE, "--json", *options).stdout)["total"]
    assert len(server.requests) == total["rows"] == estimate["rows"] == row_count
    assert estimate["cost"] == pytest.approx(total["cost"]) == compute_bill(server)


def test_price_can_be_added_to_a_run_that_had_none(invoke_eval, server):
    assert json.loads(invoke_eval("--dry-run", "--json").stdout)["estimate"]["cost"] is None
    estimate = json.loads(invoke_eval(PRICE, "--dry-run", "--json").stdout)["estimate"]
    result = invoke_eval(PRICE, "--max-cost=1")
    assert "The cost omits 5 with no known price." in result.stdout
    assert (result.exit_code, len(server.requests)) == (0, 20)
    assert estimate["cost"] == pytest.approx(compute_bill(server))


def test_cost_setting_limits_each_question(invoke_eval, server):
    result = invoke_eval(PRICE, "--limit=2", "--json", method="auto:cost=0.001")
    assert json.loads(result.stdout)["methods"][0]["accuracy"] == 1
    assert all(request.body["max_tokens"] < 100 for request in server.requests)


def test_cost_setting_without_a_price_sends_nothing(invoke_eval, server):
    with pytest.raises(tt.ConfigError, match="price="):
        invoke_eval(method="auto:cost=0.02")
    assert not server.requests


def test_solve_takes_a_price_and_a_cost_limit(server):
    server.script = " word" * 100 + " The answer is 18."
    model = ["--model=hosted_vllm/scripted", f"--api-base={server.url}", PRICE]
    method = "--method=self-consistency:stop=never,cost=0.005"
    result = CliRunner().invoke(app, ["solve", "6 * 3?", method, "--json", *model])
    output = json.loads(result.stdout)
    assert (output["answer"], output["stopped"]) == (18, "budget")
    assert output["spent"]["cost"] == pytest.approx(compute_bill(server))
    assert compute_bill(server) <= 0.005


@pytest.mark.parametrize(
    ("setting", "suggestion"), [("service_teir=flex", "'service_tier'"), ("name=x", "--model")]
)
def test_unknown_model_setting_is_refused(invoke_eval, server, setting, suggestion):
    with pytest.raises(tt.ConfigError, match=f"Did you mean {suggestion}"):
        invoke_eval(f"--model-setting={setting}")
    assert not server.requests


def test_cancelled_request_does_not_abort_max_cost(invoke_eval, server):
    def reply_to_three(request):
        wait_until(lambda: len(server.requests) == 4)
        return Reply("The answer is 18.", delay=60 * (request.number == 3))

    server.script = reply_to_three
    result = invoke_eval(
        "--max-cost=1",
        "--limit=1",
        model="anthropic/claude-sonnet-5-5",
        method="self-consistency:samples=4,in_flight=4",
    )
    assert (result.exit_code, "Total: about $" in result.stdout) == (0, True)
