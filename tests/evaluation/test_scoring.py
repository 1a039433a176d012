"""Matching a program's fields to the dataset, and grading its outputs."""

import dspy
import pytest
from typer.testing import CliRunner

import thinktwice as tt
from thinktwice.cli import app
from thinktwice.evaluation import evaluate, load_data


def test_instructions_are_sent_and_must_match_on_resume(server, tmp_path):
    server.script = " The answer is billing."
    (tmp_path / "tickets.csv").write_text("question,answer\nI was charged twice.,billing\n")
    command = ["eval", str(tmp_path / "tickets.csv"), "--choices=billing,tech", "--model=m"]
    command += [f"--api-base={server.url}", f"--out={tmp_path / 'run'}"]
    assert CliRunner().invoke(app, [*command, "--instructions=Route it."]).exit_code == 0
    assert server.requests[0].messages[0]["content"].startswith("Route it.")
    assert CliRunner().invoke(app, [*command, "--instructions=Rate it."]).exit_code != 0


class FirstWordRouter(dspy.Module):
    def forward(self, ticket):
        return dspy.Prediction(queue=ticket.split()[0])


@pytest.fixture
def run_evaluation(server, tmp_path):
    return lambda *args, **options: evaluate(*args, server.lm(), out=tmp_path / "run", **options)


@pytest.mark.parametrize("names", [("ticket", "queue"), ("question", "answer")])
def test_module_field_names_are_mapped_to_the_data(run_evaluation, names):
    rows = [dict(zip(names, row, strict=True)) for row in [("tech help", "tech"), ("hi", "sales")]]
    assert [row["outcome"] for row in run_evaluation(rows, FirstWordRouter()).rows()] == [
        "correct",
        "wrong",
    ]


def test_program_with_a_missing_input_is_rejected_before_the_run(run_evaluation, tmp_path):
    with pytest.raises(tt.ConfigError, match="takes question, hint, but the data gives question"):
        run_evaluation(load_data("coin-flip"), dspy.Predict("question, hint -> answer"))
    assert not (tmp_path / "run").exists()


def test_record_is_scored_by_field_and_by_f1(server, run_evaluation):
    server.script = '{"order": {"item": "Pear", "count": 2, "notes": ["ripe"]}}'
    rows = [{"text": "Pears", "order": {"item": "pear", "count": 3, "notes": ["ripe", "big"]}}]
    [summary] = run_evaluation(rows, "direct", signature="text -> order").summaries
    assert (summary.accuracy, summary.f1) == (0, pytest.approx(4 / 7))
    assert summary.fields == {"order.count": 0, "order.item": 1, "order.notes": 0}


def test_baseline_text_is_scored_by_exact_match_and_token_f1(server, run_evaluation):
    answer_tag = "<answer>The Blue Nile</answer>"
    server.script = lambda request: "<plan>Look.</plan>" * ("<plan>" in request.text) + answer_tag
    golds = [["Abay", "blue nile"], ["Nile"]]
    rows = [
        {"context": "Far.", "question": f"River {n}?", "answers": g} for n, g in enumerate(golds)
    ]
    run = run_evaluation(
        rows, ["predict", "chain-of-thought"], signature="context, question -> answer"
    )
    assert [(summary.accuracy, summary.f1) for summary in run.summaries] == [
        (0.5, pytest.approx(5 / 6))
    ] * 2


def test_custom_metric_scores_unlabelled_data(run_evaluation):
    def score_brevity(example, prediction):
        return min(1, 4 / len(prediction.queue))

    [summary] = run_evaluation(
        [{"ticket": "tech"}, {"ticket": "accounts"}], FirstWordRouter(), metric=score_brevity
    ).summaries
    assert (summary.accuracy, summary.score) == (0.5, 0.75)
