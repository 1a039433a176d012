import csv
import json
import re
import signal
import subprocess
import sys
import threading

import dspy
import pytest
from typer.testing import CliRunner

import thinktwice as tt
from tests.scripted_server import Failure, Reply
from thinktwice.cli import app, main
from thinktwice.core.errors import UnsupportedBackendError


@pytest.fixture
def command(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (f"Question {n}?;{18 if n % 4 else 7}" for n in range(12))
    (tmp_path / "quiz.csv").write_text("\n".join(["Question;Answer", *rows]))
    model = ["--model", "hosted_vllm/scripted", "--api-base", server.url]
    settings = ["--model-setting", "cache=false", "--model-setting", "num_retries=0"]
    return ["eval", "quiz.csv", "--method", "zero-shot-cot", *model, *settings]


def invoke_cli(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def test_eval_json_has_one_summary_per_method(command):
    method = "self-consistency:samples=4,stop=never"
    result = invoke_cli(*command, "--method", method, "--json")
    methods = json.loads(result.stdout)["methods"]
    assert [
        (summary["method"], summary["examples"], summary["accuracy"], summary["samples"])
        for summary in methods
    ] == [
        ("zero-shot-cot", 12, 0.75, 1),
        (method, 12, 0.75, 4),
    ]
    assert "12 questions; answer type: number" in result.stderr


def test_preview_matches_the_first_request_and_precedes_it(command, server, tmp_path, capsys):
    rows = [f"Quiz {n},Colour {n}?,red|blue,{['red', 'blue'][n % 2]}" for n in range(6)]
    (tmp_path / "quiz.csv").write_text("\n".join(["Quiz Title,question,options,answer", *rows]))
    stderr_by_request = []

    def record_stderr(request):
        stderr_by_request.append(capsys.readouterr().err)
        return "The answer is B."

    server.script = record_stderr
    options = ["--signature=quiz_title, question -> answer", "--instructions=Pick one."]
    app([*command, *options, "--limit=1", "--json"], standalone_mode=False)

    question = "Quiz title: Quiz 5\nQuestion: Colour 5?\nAnswer Choices: (A) red (B) blue"
    assert question in server.requests[0].text
    assert (
        f"Instructions:\nPick one.\n\nFirst question (id 6):\n{question}\n\n"
        "Gold answer (choice of A, B): B\n"
    ) in stderr_by_request[0]
    assert json.loads(capsys.readouterr().out)["methods"][0]["accuracy"] == 1


@pytest.mark.parametrize(
    ("record", "expected_line"),
    [
        ({"answer": ["blue", "azure"]}, 'Gold answer (text): any of ["blue", "azure"]'),
        ({"answer": "$1,200.50"}, "Gold answer (number): 1200.5"),
        ({"answer": "[red]\x1b[2J"}, "Gold answer (text): [red]\ufffd[2J"),
        ({"question": "[red]Sky?\x1b[2J\r!"}, "[red]Sky?\ufffd[2J\ufffd!"),
        ({}, "Gold answer (text): not given"),
    ],
)
def test_preview_shows_the_typed_gold_as_plain_text(command, tmp_path, record, expected_line):
    (tmp_path / "quiz.jsonl").write_text(json.dumps({"question": "Sky?", **record}))
    assert expected_line in invoke_cli("eval", "quiz.jsonl", *command[2:]).stderr.splitlines()


def test_eval_table_ends_with_recommendation_and_report_matches_it(command, tmp_path):
    table = invoke_cli(*command, "--method", "direct", "--out", "run").stdout
    assert "75.0% (46.8–91.1)" in table
    assert table.splitlines()[-1].startswith("The data cannot tell direct and zero-shot-cot apart.")
    assert invoke_cli("report", "run", "--csv", "all.csv", "--plot", "plot.svg").stdout == table
    assert all((tmp_path / name).is_file() for name in ("run/report.html", "all.csv", "plot.svg"))


def test_eval_without_gold_answers_writes_answers_csv(command, tmp_path):
    (tmp_path / "quiz.csv").write_text("question\nFirst?\nSecond?")
    assert invoke_cli(*command, "--type", "number", "--out", "run").exit_code == 0
    with (tmp_path / "run" / "answers.csv").open(encoding="utf-8-sig") as file:
        answers = [(row["question"], row["answer"]) for row in csv.DictReader(file)]
    assert answers == [("First?", "18"), ("Second?", "18")]


def test_eval_without_gold_answers_writes_partial_csv_on_failure(command, server, tmp_path):
    (tmp_path / "quiz.csv").write_text("question\nFirst?\nSecond?")
    server.script = ["The answer is 18.", Failure(401)]
    result = CliRunner().invoke(app, [*command, "--concurrency", "1", "--out", "run"])
    assert result.exit_code == 1 and "Wrong" not in result.stdout
    with (tmp_path / "run" / "answers.csv").open(encoding="utf-8-sig") as file:
        assert sorted(row["outcome"] for row in csv.DictReader(file)) == ["answered", "failed"]


def test_eval_json_excludes_program_output(command, tmp_path):
    (tmp_path / "loud.py").write_text(
        "import dspy\n"
        "class Loud(dspy.Module):\n"
        "    def forward(self, question):\n"
        "        print('Hello')\n"
        "        return dspy.Prediction(answer=18)\n"
    )
    result = invoke_cli(*command, "--method", "loud.py:Loud", "--json")
    assert json.loads(result.stdout)["methods"][1]["accuracy"] == 0.75
    assert "Hello" in result.stderr


def test_report_with_unwritable_path_prints_one_line_error(command, monkeypatch):
    invoke_cli(*command, "--limit", "1", "--out", "run")
    monkeypatch.setattr(sys, "argv", ["thinktwice", "report", "run", "--out", "absent/page.html"])
    with pytest.raises(SystemExit, match=r"^Error: .*No such file.*absent/page\.html"):
        main()


def test_eval_failed_row_is_sanitized_and_exits_1(command, server):
    server.script = ["The answer is 18.", Failure(500, "[red]Down\x1b[2J")]
    result = invoke_cli(*command, "--limit", "2")
    assert result.exit_code == 1
    assert "[red]Down" in result.stderr and "\x1b" not in result.output


def test_eval_prints_completed_results_when_another_method_is_unsupported(command, server):
    server.logprobs = "none"
    result = CliRunner().invoke(app, [*command, "--method", "cot-decoding"])
    assert isinstance(result.exception, UnsupportedBackendError)
    assert "zero-shot-cot scored 75.0%" in result.stdout


def test_eval_applies_target_to_partial_results(command, server):
    server.logprobs = "none"
    methods = ["--method", "cot-decoding", "--method", "self-consistency"]
    result = CliRunner().invoke(app, [*command, *methods, "--target", "0.4"])
    assert "keeps 100% of the questions at 40% accuracy or better" in result.stdout


@pytest.mark.parametrize(("signal_number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_eval_resumes_after_interrupt(command, server, signal_number, status):
    request_received, release_reply = threading.Event(), threading.Event()

    def generate_reply(request):
        if request.number == 5:
            request_received.set()
            release_reply.wait(60)
        return "The answer is 18."

    server.script = generate_reply
    arguments = [*command, "--concurrency", "1", "--json"]
    with subprocess.Popen([sys.executable, "-m", "thinktwice", *arguments]) as process:
        request_received.wait(60)
        process.send_signal(signal_number)
        assert process.wait(30) == status
    release_reply.set()

    [method] = json.loads(invoke_cli(*arguments).stdout)["methods"]
    assert (method["examples"], method["correct"], len(server.requests)) == (12, 9, 13)


def test_eval_saves_calibrated_program_from_labelled_file(command, server, tmp_path):
    def generate_reply(request):
        probability = 0.6 if "vague" in request.text else 0.99
        return Reply(" tech", [(" tech", {" tech": probability, " sales": 1 - probability})])

    server.script = generate_reply
    rows = [f"vague {n},sales" if n % 4 == 0 else f"broken {n},tech" for n in range(60)]
    (tmp_path / "tickets.csv").write_text("\n".join(["Ticket,Queue", *rows]))
    base_arguments = ["eval", "tickets.csv", *command[4:]]
    options = ["--signature=ticket -> queue", "--max-error=0.1", "--save=router.json", "--out=run"]
    output = invoke_cli(*base_arguments, "--method=direct", *options).stdout
    assert "Saved direct as router.json. It accepts 75% of the questions" in output
    invoke_cli("report", "run")
    assert "tokens an accepted answer" in (tmp_path / "run/report.html").read_text("utf-8")
    with dspy.context(lm=server.lm()):
        router = tt.load("router.json")
        assert [router(ticket=text).accepted for text in ("broken", "vague")] == [True, False]
    assert (
        "accepted 45 of 60 (75%), of which 0 wrong"
        in invoke_cli(*base_arguments, "--method=router.json").stdout
    )


def test_eval_csv_export_replaces_control_codes(command, tmp_path):
    (tmp_path / "quiz.csv").write_text("question\nFirst\x1b[2J?")
    invoke_cli(*command, "--type", "number", "--out", "run")
    assert "First\ufffd[2J?" in (tmp_path / "run/answers.csv").read_text("utf-8")


def test_run_does_not_resume_after_a_file_that_the_program_imports_changes(command, tmp_path):
    (tmp_path / "shop_rules.py").write_text("ANSWER = 18\n")
    (tmp_path / "shop.py").write_text(
        "import dspy\n"
        "class Shop(dspy.Module):\n"
        "    def forward(self, question):\n"
        "        import shop_rules\n"
        "        return dspy.Prediction(answer=shop_rules.ANSWER)\n"
    )
    arguments = [*command, "--method", "shop.py:Shop", "--out", "run"]
    assert [invoke_cli(*arguments).exit_code for _ in range(2)] == [0, 0]
    (tmp_path / "shop_rules.py").write_text("ANSWER = 7\n")
    with pytest.raises(tt.ConfigError, match=r"shop_rules\.py"):
        invoke_cli(*arguments)


def test_eval_and_report_show_demos_and_accuracy_by_samples(command, server, tmp_path):
    method = "self-consistency:samples=4,stop=never,demos=2"
    result = invoke_cli(*command, "--method", method, "--limit", "4", "--out", "run")
    assert len(server.requests) == 4 * (1 + 4)
    invoke_cli("report", "run")
    page = (tmp_path / "run/report.html").read_text()
    assert 'alt="Accuracy against samples"' in page
    for text in (result.stdout, page):
        assert "No method is scored or calibrated on the 2 demo(s)." in text
        assert re.search(rf"{method}, by number of samples: (\S+) at 1, \1 at 3, \1 at 4\.", text)


def test_eval_says_how_to_get_accuracy_by_samples(command):
    result = invoke_cli(*command, "--method", "self-consistency", "--limit", "1")
    assert "for accuracy by number of samples, run it with stop=never" in result.stdout


def test_solve_refers_demos_to_eval():
    with pytest.raises(tt.ConfigError, match="thinktwice eval DATA --method direct:demos=8"):
        invoke_cli("solve", "What is 6 times 3?", "--method", "direct:demos=8")
