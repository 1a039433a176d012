"""`eval` scores a correct answer as correct, or rejects the file and suggests options that work."""

import json
import shlex
from pathlib import Path

import pytest
from typer.testing import CliRunner

from thinktwice.cli import app
from thinktwice.core.errors import ConfigError

COLOURS = ["red", "blue", "green"]
USER_TURN = {"role": "user", "content": "Capital of Peru?"}
ASSISTANT_TURN = {"role": "assistant", "content": "Lima"}
COPA_ROW = {
    "premise": "The ice melted.",
    "choice1": "The sun rose.",
    "choice2": "Snow fell.",
    "question": "cause",
    "label": 0,
}


def make_rows(*golds, column="answer", **cells):
    return [{"question": f"Item {n}?", column: gold, **cells} for n, gold in enumerate(golds)]


@pytest.fixture
def run_eval(server, tmp_path, monkeypatch):
    """Evaluate `rows`, and return the outcome of the first when the model replies `answer`."""
    monkeypatch.chdir(tmp_path)

    def run_eval(rows, options="", answer=""):
        Path("data.jsonl").write_text("\n".join(map(json.dumps, rows)))
        server.script = f"The answer is {answer}"
        arguments = ["eval", "data.jsonl", "--method=zero-shot-cot", "--model=hosted_vllm/scripted"]
        arguments += [f"--api-base={server.url}", "--model-setting=cache=false", "--out=run"]
        CliRunner().invoke(app, [*arguments, *shlex.split(options)], catch_exceptions=False)
        results = map(json.loads, Path("run/results.jsonl").read_text().splitlines())
        return next(result["outcome"] for result in results if result["id"] == 1)

    return run_eval


@pytest.mark.parametrize(
    ("rows", "options", "answer"),
    [
        (make_rows("9 (apples)", "Mia", "Tom"), "", "9"),
        (make_rows("9 (apples)", "Mia", "Tom"), "", "9 apples"),
        (make_rows("9 (apples)", "\\pi"), "", "9"),
        (make_rows("The Nile", "Mount Kenya", "E=mc^2"), "", "Nile"),
        (make_rows("blue", options=COLOURS), "--type text", "blue"),
        (make_rows("blue", options=COLOURS), "--type text", "(B) blue"),
        (make_rows("a", "the", options=["the", "an", "a"]), "", "C"),
        (make_rows("us", options=["US", "us"]), "", "B"),
        (make_rows('[ "blue", "azure" ]'), "", "azure"),
        (make_rows([ASSISTANT_TURN]), "", "Lima"),
    ],
)
def test_correct_answer_is_scored_as_correct(run_eval, rows, options, answer):
    assert run_eval(rows, options, answer) == "correct"


@pytest.mark.parametrize(
    ("rows", "suggestion", "answer", "expected_in_prompt"),
    [
        ([COPA_ROW], "--context-column premise --question-column question", "A", "The ice melted."),
        (
            [{"the scene": f"It is day {n}.", "question": "Why?", "answer": n} for n in range(4)],
            "--context-column 'the scene' --question-column question",
            "0",
            "It is day 0. Why?",
        ),
        (
            [{"instruction": "Add.", "input": x, "output": 3} for x in ("1 and 2", "")],
            "--context-column input --question-column instruction",
            "3",
            "1 and 2 Add.",
        ),
        (make_rows(3, story="It rained."), "--question-column question", "3", "Item 0?"),
        (make_rows("Cusco", ground_truth="Lima"), "--answer-column ground_truth", "Lima", ""),
        (make_rows("Cusco", ground_truth="Lima"), "--answer-column answer", "Cusco", ""),
        (make_rows("9 (apples)", "4 (figs)", "7 (cats)", "Mia"), "--type text", "9", ""),
        (make_rows("yes", "no", "yes", "maybe"), "--choices maybe,no,yes", "yes", ""),
        (make_rows("#N/A", "Lima"), "--type text", "#N/A", ""),
        (make_rows("['a', 'b']"), "--type text", "['a', 'b']", ""),
        (make_rows("B", "A"), "--choices A,B", "B", ""),
        (make_rows([1, 2]), "--type number", "2", ""),
        (make_rows(1, 0, 1, 0, 1, 0, column="label"), "--type int", "1", ""),
        (make_rows(0, 0, 0, **{"my list": COLOURS}), "--options-column 'my list'", "A", "(A) red"),
        (make_rows(1, 1, 1, tags=COLOURS), "--type number", "1", ""),
        (make_rows(1, options=["2", "1", "3"]), "--gold-numbers from-1", "A", ""),
        (
            [{"question": {"id": "7", "parts": [{"body": "Why?"}]}, "answer": 3}],
            "question.parts.0.body",
            "3",
            "Why?",
        ),
        (
            [{"input": [USER_TURN, ASSISTANT_TURN], "label": "polite"}],
            "--question-column input --answer-column input",
            "Lima",
            "Capital of Peru?",
        ),
        (
            [{"input": [USER_TURN, ASSISTANT_TURN], "label": "polite"}],
            '--signature "question: list[dict] -> answer"',
            "polite",
            "Lima",
        ),
    ],
)
def test_suggested_options_score_rejected_file_correctly(
    run_eval, server, rows, suggestion, answer, expected_in_prompt
):
    with pytest.raises(ConfigError) as error:
        run_eval(rows)
    assert suggestion in str(error.value) and not server.requests

    options = suggestion if suggestion.startswith("--") else f"--question-column {suggestion}"
    assert run_eval(rows, options, answer) == "correct"
    assert any(expected_in_prompt in request.text for request in server.requests)


def test_suggested_list_signature_scores_list_gold_correctly(run_eval):
    suggestion = '--signature "question -> answer: list[float]"'
    with pytest.raises(ConfigError) as error:
        run_eval(make_rows([1, 2]))
    assert suggestion in str(error.value)
    assert run_eval(make_rows([1, 2]), suggestion, "[1, 2]") == "correct"


@pytest.mark.parametrize(
    ("gold", "column"), [("icontains:hallo", "expected"), ("fn:is_hallo", "__expected")]
)
def test_assertion_is_scored_by_suggested_metric(run_eval, gold, column):
    rows = make_rows(gold, column=column)
    with pytest.raises(ConfigError, match=r"an assertion.*--metric, pass --type text"):
        run_eval(rows)
    Path("check.py").write_text("def check(gold, pred):\n    return pred.answer in gold.answer")
    assert run_eval(rows, "--type text --metric check.py:check", "hallo") == "correct"


def test_option_indexes_are_rejected_for_a_numeric_output(run_eval):
    rows = make_rows(0, 2, options=COLOURS)
    with pytest.raises(ConfigError, match=r"indexes of options.*unset.*--gold-numbers text"):
        run_eval(rows, "--type int")
    assert run_eval(rows, "", "A") == "correct"
    assert run_eval(rows, "--type int --gold-numbers text --out other", "0") == "correct"


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"messages": [USER_TURN, ASSISTANT_TURN]}, "--question-column messages"),
        ({"messages": json.dumps([USER_TURN, ASSISTANT_TURN])}, "--question-column messages"),
        ({"messages": [USER_TURN, ASSISTANT_TURN]}, "--signature 'messages -> answer'"),
        ({"input": [USER_TURN, ASSISTANT_TURN], "ideal": "Lima"}, ""),
        ({"input": [USER_TURN, ASSISTANT_TURN]}, "--answer-column input.1.content"),
    ],
)
def test_final_assistant_turn_is_the_gold_and_is_not_sent(run_eval, server, record, options):
    assert run_eval([record], options, "Lima") == "correct"
    assert "Capital of Peru?" in server.requests[0].text
    assert "Lima" not in server.requests[0].text
