"""Failed and duplicate questions in a run's statistics and recommendation."""

import pytest

import thinktwice as tt
from tests.scripted_server import Failure
from thinktwice.evaluation import Run, evaluate
from thinktwice.evaluation.reports.advice import describe_thresholds, format_table

DATA = [{"question": f"What is {n} plus 100?", "answer": n + 100} for n in range(60)]


def get_question_number(request):
    return int(request.question.split("What is ")[-1].split()[0])


@pytest.fixture
def unreliable_server(addition_server):
    """The trigger "Quickly." gets a 504 on a third of the questions, and the rest correct.

    Any other trigger is wrong on a twelfth of the questions, none of which fail.
    """

    def generate_reply(request):
        number = get_question_number(request)
        if "Quickly." in request.text:
            return Failure(504) if number % 3 == 0 else addition_server.reply_with_sum(request)
        return "The answer is 0." if number % 12 == 1 else addition_server.reply_with_sum(request)

    addition_server.script = generate_reply
    return addition_server


def test_failed_questions_count_against_a_method(unreliable_server, tmp_path):
    methods = {
        "failing": tt.ZeroShotCoT("question -> answer: int", trigger="Quickly."),
        "reliable": tt.ZeroShotCoT("question -> answer: int", trigger="Carefully."),
    }
    path = tmp_path / "program.json"
    run = evaluate(DATA, methods, unreliable_server.lm(), out=tmp_path, save=path, concurrency=1)
    [comparison] = run.comparisons
    assert (comparison.first, comparison.value, comparison.examples) == ("reliable", 0.25, 60)
    assert run.recommendation.startswith("Use reliable. It is more accurate than failing by 25.0")
    assert run.recommendation.endswith("until retried: failing 20 of 60.")
    failing = format_table(run.summaries)[0]
    assert (failing["n"], failing["Accuracy"][:5], failing["Failed"]) == ("60", "66.7%", "20")
    assert tt.load(path).trigger == "Carefully."


def test_threshold_test_counts_failed_questions_as_wrong(addition_server, tmp_path):
    addition_server.script = lambda r: (
        Failure(504) if get_question_number(r) == 0 else addition_server.reply_with_sum(r)
    )
    run = evaluate(DATA, "self-consistency", addition_server.lm(), out=tmp_path)
    assert run.summaries[0].threshold is None
    assert "1 failed question(s) counted as wrong" in next(describe_thresholds(run.summaries, 0.95))
    assert Run(tmp_path, target=0.9).summaries[0].threshold.coverage == 59 / 60

    addition_server.script = addition_server.reply_with_sum
    run = evaluate(DATA, "self-consistency", addition_server.lm(), out=tmp_path)
    run.save_html(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Circled: confidence ≥ 0.8 keeps 60 of 60 questions, 0 of them wrong." in page


def test_duplicate_questions_count_once_toward_a_threshold(addition_server, tmp_path):
    run = evaluate(DATA[:5] * 12, "self-consistency", addition_server.lm(), out=tmp_path)
    assert run.summaries[0].threshold is run.threshold("self-consistency", 0.95) is None
