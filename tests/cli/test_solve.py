import json
import signal
import subprocess
import sys
import threading

import pytest

from tests.helpers import QUESTION, reply_with_correct_answer
from tests.scripted_server import Failure

COMMAND = [sys.executable, "-m", "thinktwice"]
CUSTOM_METHOD_SOURCE = """
import thinktwice as tt
from thinktwice.reasoning import register_method

print("Imported.")

@register_method("custom")
class Custom(tt.ZeroShotCoT):
    pass
"""


@pytest.fixture
def run_cli(server):
    def run_cli(command, *arguments, stdin=""):
        command_line = [*COMMAND, command, "--model", "m", "--api-base", server.url, *arguments]
        return subprocess.run(
            command_line, input=stdin, capture_output=True, text=True, timeout=120
        )

    server.script = reply_with_correct_answer
    return run_cli


def test_solve_reads_standard_input_and_prints_json(run_cli):
    result = json.loads(run_cli("solve", "--json", stdin=f"\ufeff{QUESTION}\r\n").stdout)
    assert (result["answer"], result["confidence"], result["votes"]) == (18, 0.75, {"18": 2})
    assert result["spent"]["samples"] == len(result["chains"]) == 2


def test_solve_prints_tree_and_sanitizes_model_text(run_cli, server):
    server.script = " \x1b[2J[bold]Look[/bold].\nThe answer is blue."
    output = run_cli(
        "solve", "Which?", "--choices", "red, blue", "--method", "rstar:depth=2"
    ).stdout
    assert "\x1b" not in output and "[bold]Look[/bold]" in output
    assert all(part in output for part in ("└── ", "Answer:     blue", "Votes:", "tokens read"))


def test_solve_marks_discriminator_only_answer_as_unverified(run_cli, server):
    def generate_reply(request):
        answer = 7 if request.body["temperature"] == 0 else 5
        return f" Count the {'very ' * len(server.requests)}big bags.\nThe answer is {answer}."

    server.script = generate_reply
    output = run_cli("solve", "How many?", "--type", "int", "--method", "rstar").stdout
    assert "Answer:     7" in output and "(no solution passed its check)" in output
    assert "Votes:      7 (" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "QUESTION is empty"),
        (["Q", "--method", "magic"], "'self-consistency'"),
        (["Q", "--import", "absent.py"], "absent.py"),
        (["Q", "--type", "colour"], "'int'"),
        (["Q", "--type", "bool", "--method", "direct"], "right type"),
        (["Q", "--api-base", "nowhere"], "URL"),
    ],
)
def test_solve_with_invalid_arguments_prints_one_line_error(run_cli, arguments, cause):
    result = run_cli("solve", *arguments)
    assert result.returncode == 1
    assert cause in result.stderr and result.stderr.count("\n") == 1


def test_solve_errors_for_invalid_key_and_unreachable_server_name_the_fix(run_cli, server):
    server.key = "another"
    assert "api_key_env" in run_cli("solve", QUESTION).stderr
    server.close()
    assert "Start the server" in run_cli("solve", QUESTION).stderr


def test_solve_runs_method_from_imported_file(run_cli, tmp_path):
    (tmp_path / "methods.py").write_text(CUSTOM_METHOD_SOURCE)
    options = [f"--import={tmp_path / 'methods.py'}", "--method=custom", "--json"]
    result = run_cli("solve", QUESTION, *options)
    assert json.loads(result.stdout)["answer"] == 18
    assert "Imported." in result.stderr


def test_ctrl_c_does_not_wait_for_replies(server):
    request_received, release_reply = threading.Event(), threading.Event()
    server.script = lambda request: (request_received.set(), release_reply.wait(60), "late")[-1]
    process = subprocess.Popen([*COMMAND, "solve", "Q", "-m", "m", "--api-base", server.url])
    assert request_received.wait(60)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 130
    release_reply.set()


def test_doctor_reports_methods_that_need_prefill(run_cli, server):
    server.script = lambda request: " seven" if request.prefill else "one"
    assert not any(json.loads(run_cli("doctor", "--json").stdout)["methods"].values())
    server.ignores_prefill = True
    features, capabilities = run_cli("doctor").stdout.split("Capabilities")
    lines = {line.split()[0]: line for line in capabilities.splitlines() if line}
    assert "will not run" in lines["cot-decoding"] and "vLLM" in lines["cot-decoding"]
    assert lines["rstar"].endswith("runs") and "prefill           no" in features
    assert "false (learned: different prefills all got the same reply)" in lines["prefill"]


def test_importing_cli_does_not_load_heavy_dependencies():
    code = (
        "import sys, thinktwice.cli; assert 'dspy' not in sys.modules;"
        "import thinktwice as tt; tt.programs.Auto('question -> answer: float');"
        "print([m for m in ('litellm.main', 'datasets', 'sympy') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


@pytest.mark.parametrize(
    ("question", "reply", "answer"),
    [
        ("Who wrote Emma?", "Jane Austen", "Jane Austen"),
        ("How much did World War 2 change?", "A great deal", "A great deal"),
        ("What is 6 times 3?", "18", 18),
    ],
)
def test_solve_without_type_infers_answer_type(run_cli, server, question, reply, answer):
    server.script = f" The answer is {reply}."
    assert json.loads(run_cli("solve", question, "--json").stdout)["answer"] == answer


def test_solve_warns_about_rejected_parameter(run_cli, server):
    rejection = Failure(
        400, "Unsupported parameter: 'temperature' is not supported with this model."
    )
    server.script = lambda request: (
        rejection if "temperature" in request.body else reply_with_correct_answer(request)
    )
    result = run_cli("solve", QUESTION, "--method", "zero-shot-cot")
    assert "18" in result.stdout and "temperature" in result.stderr


def test_answer_is_escaped_where_the_locale_cannot_encode_it(run_cli, server, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    server.script = " The answer is 서울."
    assert r"\uc11c\uc6b8" in run_cli("solve", "Which city?").stdout
