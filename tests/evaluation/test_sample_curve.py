import json
import random
from functools import partial

import dspy
import pytest

import thinktwice as tt
from thinktwice.core.context import get_sample_context
from thinktwice.evaluation import Run, load_data
from thinktwice.voting import Judge


class RecordedSolver(dspy.Module):
    """Its nth sample for a question is the nth of that question's answers."""

    def __init__(self, answers):
        super().__init__()
        self.answers = answers

    def forward(self, question):
        return dspy.Prediction(answer=self.answers[question][get_sample_context().path[-1]])


@pytest.fixture
def evaluate(server, tmp_path):
    return partial(tt.evaluation.evaluate, models=server.lm(cache=False), out=tmp_path / "run")


def make_vote(answers, samples, **options):
    return tt.SelfConsistency(RecordedSolver(answers), samples, **{"stop": "never", **options})


def list_accuracies(run):
    return [point.accuracy for point in run.summaries[0].sample_curve]


ANSWERS = {"a": [7, 1, 1], "b": [1, 7, 7], "c": [None, 1, 1], "d": [None] * 3}
ROWS = [{"question": question, "answer": 1} for question in ANSWERS]


def test_curve_counts_unanswered_questions_at_every_point(evaluate):
    run = evaluate(ROWS, make_vote(ANSWERS, 3))
    assert list_accuracies(run) == [0.25, 0.5, 0.5]
    assert Run(run.folder).to_json()["methods"][0]["sample_curve"][-1] == {
        "samples": 3,
        **{name: getattr(run.summaries[0], name) for name in ("accuracy", "low", "high", "f1")},
    }


@pytest.mark.parametrize(
    "options",
    [
        [1, 1.0, 2, 3],
        [True, False],
        ["the Eiffel Tower", "Eiffel tower", "Eiffel Tower in Paris", "Big Ben"],
        [{"city": city, "nights": nights} for city in ("Oslo", "Rome") for nights in (1, 2)],
    ],
    ids=["number", "label", "text", "record"],
)
def test_each_point_equals_a_run_with_that_many_samples(evaluate, options):
    generator = random.Random(0)
    answers = {f"Question {n}": generator.choices(options, k=5) for n in range(20)}
    data = load_data([{"question": question, "answer": options[0]} for question in answers])
    run = evaluate(data, {str(count): make_vote(answers, count) for count in range(1, 6)})
    curve = run.summaries[-1].sample_curve
    assert len({point.accuracy for point in curve}) > 1
    for point, summary in zip(curve, run.summaries, strict=True):
        assert (point.accuracy, point.f1) == pytest.approx((summary.accuracy, summary.f1))


def test_vote_that_a_budget_ended_keeps_its_last_grade(evaluate, server):
    def generate_reply(request):
        return "Let me see. " * 30 * ("Hard" in request.text) + "The answer is 1."

    server.script = generate_reply
    rows = [{"question": "Easy?", "answer": 7}, {"question": "Hard?", "answer": 1}]
    run = evaluate(rows, "self-consistency:samples=6,stop=never,tokens=300")
    easy_count, hard_count = (len(row["correct_by_samples"]) for row in run.rows())
    assert hard_count < easy_count == 6
    assert list_accuracies(run) == [0.5] * 6


def test_curve_uses_the_metric(evaluate):
    run = evaluate(ROWS[:2], make_vote(ANSWERS, 3), metric=lambda gold, answer: answer.answer == 7)
    assert [row["correct_by_samples"] for row in run.rows()] == [
        [True, True, False],
        [False, False, True],
    ]


@pytest.mark.parametrize("judge_class", [dspy.Predict, tt.Direct])
def test_metric_that_calls_a_model_costs_no_further_request(evaluate, server, judge_class):
    server.script = "<valid>True</valid>" if judge_class is dspy.Predict else "Yes"

    def judge_answer(example, prediction):
        return judge_class("number -> valid: bool")(number=str(prediction.answer)).valid

    run = evaluate(ROWS[:2], make_vote(ANSWERS, 3), metric=judge_answer)
    assert (len(server.requests), run.summaries[0].correct, list_accuracies(run)) == (2, 2, [])


@pytest.mark.parametrize(
    "options", [{"stop": "lead"}, {"same": Judge()}, {"weight": lambda chain: 1}]
)
def test_adaptive_or_custom_vote_has_no_curve(evaluate, options):
    run = evaluate(ROWS[:1], make_vote({"a": [1, 1, 1]}, 3, **options))
    assert (run.summaries[0].correct, list_accuracies(run)) == (1, [])


def test_rows_without_stored_grades_give_no_curve(evaluate):
    path = evaluate(ROWS, make_vote(ANSWERS, 3), limit=2).folder / "results.jsonl"
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    assert [row.pop("correct_by_samples") for row in rows if row["answer"]]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert list_accuracies(evaluate(ROWS, make_vote(ANSWERS, 3))) == []
