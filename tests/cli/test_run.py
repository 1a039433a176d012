import csv
import json
import re
import shlex
from pathlib import Path

import dspy
import pytest
from typer.testing import CliRunner

import thinktwice as tt
from tests.helpers import ROOT
from tests.scripted_server import Failure
from thinktwice.cli import app
from thinktwice.cli.batch_display import format_progress
from thinktwice.evaluation.batch import writers
from thinktwice.evaluation.batch.records import Progress

COMMAND = shlex.split(
    'run tickets.csv --signature "ticket -> queue" --choices billing,shipping --out answers.csv '
    "--model cheap"
)
ORACLE_OPTIONS = ["--oracle", "expensive", "--max-error", "0.05"]


def make_script(label):
    return lambda request: label if request.text.endswith(' is "') else f"The answer is {label}."


@pytest.fixture(autouse=True)
def project(server, other_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    server.script, other_server.script = make_script("billing"), make_script("shipping")
    Path("tickets.csv").write_text("id,ticket\n" + "".join(f"{n},Ticket {n}\n" for n in range(6)))
    Path("thinktwice.toml").write_text(
        "".join(
            f'[profiles.{name}]\nmodel = "hosted_vllm/{name}"\napi_base = "{url}"\n'
            f"cache = false\nnum_retries = 0\nprice = {{input = {price}, output = {price}}}\n"
            for name, url, price in (("cheap", server.url, 1), ("expensive", other_server.url, 50))
        )
    )


def invoke_cli(*arguments, **options):
    return CliRunner().invoke(app, arguments, catch_exceptions=False, **options)


def read_column(name, path="answers.csv"):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def list_documented_commands():
    page = (ROOT / "docs/batch.md").read_text("utf-8").replace("\\\n", "")
    return [shlex.split(line) for line in re.findall(r"^thinktwice (run .*)", page, re.M)]


def test_documented_command_writes_the_output_and_resumes_without_requests(server, other_server):
    command = list_documented_commands()[0]
    result = invoke_cli(*command)
    assert result.exit_code == 0
    assert "With 90% certainty, at most 5% of the 6 valid rows differ" in result.stdout
    assert "The oracle alone would cost about $" in result.stdout
    assert re.search(r"Program: 6 of 6, \$.* spent\n(.*\n)*Oracle: 6 of 6", result.stderr)
    assert (read_column("queue"), read_column("accepted")) == (["shipping"] * 6, ["true"] * 6)
    assert "expensive" in read_column("model")[0]

    request_count = len(server.requests) + len(other_server.requests)
    assert invoke_cli(*command).exit_code == 0
    assert len(server.requests) + len(other_server.requests) == request_count


def test_documented_command_waits_for_a_person_and_writes_no_output():
    result = invoke_cli(*list_documented_commands()[1])
    assert result.exit_code == 5 and not Path("answers.csv").exists()
    assert "Fill in queue for 6 row(s) of review.xlsx" in result.stdout


def test_filled_review_file_completes_the_job():
    command = [*COMMAND, "--oracle", "review.csv", "--max-error", "0.05", "--json"]
    assert json.loads(invoke_cli(*command).stdout)["awaiting_review"] == {"review.csv": 6}
    path = Path("review.csv")
    path.write_bytes(path.read_bytes().replace(b",\r\n", b",shipping\r\n"))
    result = invoke_cli(*command)
    assert result.exit_code == 0 and json.loads(result.stdout)["bound"]["is_claimed"]
    assert read_column("model") == ["person"] * 6


def test_max_cost_marks_the_remaining_rows_and_a_rerun_completes_them():
    result = invoke_cli(*COMMAND, "--max-cost", "0.00001", "--concurrency", "1")
    assert result.exit_code == 3 and "Stopped at --max-cost" in result.stdout
    assert read_column("error")[-1] and not read_column("queue")[-1]
    assert invoke_cli(*COMMAND).exit_code == 0
    assert read_column("queue") == ["billing"] * 6


def test_max_cost_claims_no_bound():
    result = invoke_cli(*COMMAND, *ORACLE_OPTIONS, "--max-cost", "0.00001", "--concurrency", "1")
    assert result.exit_code == 3 and "The bound of 5% is not claimed" in result.stdout


def test_row_on_which_the_oracle_fails_is_outside_the_bound(other_server):
    failure = Failure(400, "This model's maximum context length is 10 tokens.")
    reply = other_server.script
    other_server.script = lambda request: failure if "Ticket 2" in request.text else reply(request)
    result = invoke_cli(*COMMAND, *ORACLE_OPTIONS, "--json")
    bound = json.loads(result.stdout)["bound"]
    assert (result.exit_code, bound["is_claimed"], bound["failed_row_count"]) == (4, True, 1)
    assert read_column("accepted") == ["true", "true", "false", "true", "true", "true"]


def test_failed_row_has_its_own_exit_status_and_is_retried(server):
    failure, reply = Failure(500, "[red]Crash\x1b[2J"), server.script
    server.script = lambda request: failure if "Ticket 2" in request.text else reply(request)
    result = invoke_cli(*COMMAND)
    assert result.exit_code == 4 and "5 answered, 1 failed" in result.stdout
    assert re.search(r"data row 3: .*\[red\]Crash", result.stdout) and "\x1b" not in result.output
    server.script = reply
    assert invoke_cli(*COMMAND).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "answers.txt"], "suffix"),
        (["--out", "missing/answers.csv"], "Create its directory"),
        (["--out", "./tickets.csv", "--overwrite"], "is the input file"),
        (["--out", "answers.jsonl", "--job-directory", ".", "--overwrite"], "stores answers"),
        (["--out", "notes.csv"], "--overwrite"),
        (["--out", "answers.xlsx"], "xlsx allows 5"),
        (["--oracle", "expensive"], "--max-error"),
        (["--oracle", "answers.xlsx", "--max-error", "0.05"], "conflicts"),
        (["--oracle", "notes.csv", "--max-error", "0.05"], "as a review file"),
        (["--oracle-setting", "seed=1"], "needs --oracle MODEL"),
    ],
)
def test_invalid_options_are_rejected_before_any_request(server, monkeypatch, arguments, message):
    monkeypatch.setattr(writers, "MAX_XLSX_ROWS", 5)
    Path("notes.csv").write_text("my,notes\n1,2\n")
    with pytest.raises(tt.ConfigError, match=message):
        invoke_cli(*COMMAND, *arguments)
    assert not server.requests


def test_oracle_profile_keeps_its_server_despite_api_base(server, other_server):
    invoke_cli(*COMMAND, *ORACLE_OPTIONS, "--api-base", server.url)
    assert read_column("queue") == ["shipping"] * 6


def test_oracle_setting_selects_the_server(server, other_server):
    models = ["--model", "hosted_vllm/a", "--oracle", "hosted_vllm/b", "--api-base", server.url]
    setting = f"api_base={other_server.url}"
    invoke_cli(*COMMAND, *models, "--max-error", "0.05", "--oracle-setting", setting)
    assert read_column("queue") == ["shipping"] * 6


def test_user_programs_are_the_method_and_the_oracle_and_do_not_corrupt_the_json():
    Path("rules.py").write_text(
        "import dspy\n"
        "class Rule(dspy.Module):\n"
        "    def forward(self, ticket):\n"
        "        print('debugging')\n"
        "        return dspy.Prediction(queue='shipping')\n"
    )
    programs = ["--method", "rules.py:Rule", "--oracle", "rules.py:Rule", "--max-error", "0.05"]
    summary = json.loads(invoke_cli(*COMMAND, *programs, "--json").stdout)
    assert (summary["output"], summary["status_counts"]["answered"]) == ("answers.csv", 6)


def test_program_without_predictors_gets_no_default_model():
    Path("rules.py").write_text(
        "import dspy\n"
        "class Rule(dspy.Module):\n"
        "    def forward(self, ticket):\n"
        "        return dspy.Prediction(has_model=dspy.settings.lm is not None)\n"
    )
    with dspy.context(lm=None):
        invoke_cli("run", "tickets.csv", "--method", "rules.py:Rule", "--out", "answers.csv")
    assert (read_column("has_model"), read_column("model")) == (["false"] * 6, [""] * 6)


def test_input_with_no_rows_gives_an_empty_output():
    Path("tickets.csv").write_text("id,ticket\n")
    assert "Wrote 0 rows to answers.csv: no data." in invoke_cli(*COMMAND).stdout
    assert Path("answers.csv").read_text("utf-8-sig").startswith("id,ticket,queue,")


def test_terminal_shows_a_progress_bar():
    result = invoke_cli(*COMMAND, env={"FORCE_COLOR": "1", "TERM": "xterm"})
    assert "━" in result.stderr and "Program: 6 of 6" in result.stderr


def test_progress_line_has_failures_spend_and_remaining_time():
    assert format_progress(Progress("oracle", 1040, 2000, 1, 0.03125, 900, 65.2)) == (
        "Oracle: 1,040 of 2,000, 1 failed, $0.0312 spent, 0:01:05 left"
    )


def test_progress_shows_tokens_for_a_model_with_no_price(server):
    result = invoke_cli(*COMMAND, "--model", "hosted_vllm/a", "--api-base", server.url)
    [tokens] = re.findall(r"Program: ([\d,]+ tokens) for 6", result.stdout)
    assert "Program: 0 of 6\n" in result.stderr and f"6 of 6, {tokens}\n" in result.stderr


@pytest.mark.parametrize("command", ["solve", "eval", "run"])
def test_help_lists_every_method(command):
    text = "".join(invoke_cli(command, "--help").stdout.split())
    assert [name for name in tt.programs.METHODS if name not in text] == []


@pytest.mark.parametrize(
    ("encoding", "delimiter"), [("utf-8-sig", ";"), ("utf-16", "\t"), ("utf-16", ";")]
)
def test_excel_dialects_keep_non_latin_text(server, encoding, delimiter):
    tickets = ["二重に請求されました", "Где посылка; заказ 1,5?", "أين\nطلبي"]
    with Path("tickets.csv").open("w", encoding=encoding, newline="") as file:
        rows = [("номер", "ticket", "note"), *(("007", ticket, "") for ticket in tickets)]
        csv.writer(file, delimiter=delimiter).writerows(rows)
    assert invoke_cli(*COMMAND).exit_code == 0
    assert (read_column("ticket"), read_column("номер")) == (tickets, ["007"] * 3)
    assert all(any(ticket in request.text for request in server.requests) for ticket in tickets)
