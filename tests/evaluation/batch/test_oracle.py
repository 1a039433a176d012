"""`run_batch` with an oracle: the bound, repeated runs, failures, costs and pinned models."""

from statistics import fmean

import dspy
import pytest

import thinktwice as tt
from tests.scripted_server import Failure
from thinktwice.evaluation.batch.records import Answer
from thinktwice.metrics import answer_match

SIGNATURE = "index: int -> answer: int"


class Program:
    """Answers 1 for every `error_period`-th index, and otherwise 0, as the oracle does."""

    def __init__(self, error_period=None, confidence=1.0):
        self.indexes, self.failing_indexes = [], set()

        def predict(index):
            self.indexes.append(index)
            if index in self.failing_indexes:
                raise TimeoutError("The request timed out.")
            is_error = bool(error_period) and index % error_period == 0
            score = confidence(index) if callable(confidence) else confidence
            return dspy.Prediction(answer=int(is_error), confidence=score)

        self.predict = predict


@pytest.fixture
def make_program(monkeypatch):
    """Modules that refer to a `Program` by name, so that its calls do not change their digests."""

    def register_program(name, **settings):
        monkeypatch.setitem(PROGRAMS, name, Program(**settings))
        return PROGRAMS[name]

    return register_program


PROGRAMS = {}


class NamedModule(dspy.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, index):
        return PROGRAMS[self.name].predict(index)


def run_job(indexes, max_error=0.1, oracle=None, **options):
    inputs = [{"index": index} for index in indexes]
    oracle = oracle or NamedModule("oracle")
    return tt.run_batch(
        NamedModule("cheap"), inputs, oracle, max_error, signature=SIGNATURE, **options
    )


def list_program_indexes(result):
    return [row.cells[0] for row in result.iterate_rows() if row.role == "program"]


def count_disagreements(result):
    return sum(prediction.get("answer") != 0 for prediction in result.predictions)


def test_oracle_answers_the_sample_and_the_least_confident_rows(make_program):
    cheap = make_program("cheap", error_period=2, confidence=lambda index: index % 2 / 2)
    oracle = make_program("oracle")
    result = run_job([*range(200), 7, 7])
    assert len(cheap.indexes) == 200 and len(oracle.indexes) == len(set(oracle.indexes))
    assert sum(index % 2 for index in oracle.indexes) < 35 and count_disagreements(result) <= 20
    assert all(prediction.accepted for prediction in result.predictions)
    assert str(result.bound).startswith("With 90% certainty, at most 10% of the 202 valid rows")
    assert result.bound.oracle_row_count == 202 - len(list_program_indexes(result))


def test_bound_holds_with_ties_duplicates_failures_and_a_resume(make_program, tmp_path):
    indexes, violations = [*range(24), *[0, 1, 2] * 2], []
    for seed in range(40):
        cheap, oracle = make_program("cheap", error_period=2), make_program("oracle")
        cheap.failing_indexes, oracle.failing_indexes = {3, 4}, set(range(0, 24, 5))
        options = {"seed": seed, "output_directory": tmp_path / str(seed)}
        run_job(indexes, **options)
        cheap.failing_indexes = oracle.failing_indexes = set()
        result = run_job(indexes[::-1], **options)
        assert result.bound.is_claimed
        violations.append(count_disagreements(result) > 3)
    assert fmean(violations) <= 0.1


def test_resumed_and_reordered_job_keeps_its_sample(make_program, tmp_path):
    make_program("cheap", error_period=4)
    oracle = make_program("oracle")
    first = list_program_indexes(run_job(range(150), output_directory=tmp_path))
    oracle.indexes.clear()
    second = list_program_indexes(run_job(range(149, -1, -1), output_directory=tmp_path))
    assert first == second[::-1] and oracle.indexes == []
    run_job(range(151), output_directory=tmp_path)
    assert len(oracle.indexes) <= 1


def test_removing_sampled_disagreements_does_not_move_the_cutoff(make_program, tmp_path):
    make_program("cheap", error_period=1)
    make_program("oracle")
    unchecked = list_program_indexes(run_job(range(200), output_directory=tmp_path))
    # Only new rows and rows that are known to be outside the sample remain.
    result = run_job([*unchecked, *range(200, 400 - len(unchecked))], output_directory=tmp_path)
    with_new_directory = run_job([*unchecked, *range(200, 400 - len(unchecked))])
    assert count_disagreements(result) < count_disagreements(with_new_directory)


def test_changed_seed_is_refused_before_any_call(make_program, tmp_path):
    cheap, _ = make_program("cheap"), make_program("oracle")
    run_job(range(30), output_directory=tmp_path)
    with pytest.raises(tt.ConfigError, match="Use seed=0"):
        run_job(range(31), seed=1, output_directory=tmp_path)
    assert 30 not in cheap.indexes


def test_second_max_error_is_tested_more_strictly_and_reuses_answers(make_program, tmp_path):
    make_program("cheap")
    oracle = make_program("oracle")
    run_job(range(200), 0.5, output_directory=tmp_path)
    second = run_job(range(200), 0.05, output_directory=tmp_path)
    assert len(oracle.indexes) == len(set(oracle.indexes))
    assert second.bound.oracle_row_count > run_job(range(200), 0.05).bound.oracle_row_count


def test_bound_excludes_oracle_failures_until_they_are_retried(make_program, tmp_path):
    cheap, oracle = make_program("cheap"), make_program("oracle")
    cheap.failing_indexes, oracle.failing_indexes = {0}, set(range(60))
    result = run_job(range(60), output_directory=tmp_path)
    assert f"not counting {len(oracle.indexes)} row(s) on which the oracle" in str(result.bound)
    rejected = {index for index, item in enumerate(result.predictions) if not item.accepted}
    assert (
        rejected == set(oracle.indexes) and len(rejected) > 40
    )  # Failures count as disagreements.
    assert all("timed out" in result.predictions[index].error for index in rejected)
    oracle.failing_indexes = set()
    result = run_job(range(60), output_directory=tmp_path)
    assert result.bound.is_claimed and all(item.accepted for item in result.predictions)
    assert count_disagreements(result) == 0 and "not counting" not in str(result.bound)


def test_permanent_oracle_failures_move_the_cutoff_as_disagreements_do(make_program):
    make_program("cheap", error_period=4)
    oracle = make_program("oracle")
    expected = list_program_indexes(run_job(range(100)))
    make_program("cheap")
    oracle.failing_indexes = set(range(0, 100, 4))
    result = run_job(range(100))
    assert result.bound.is_claimed and result.bound.failed_row_count
    assert [
        index for index in list_program_indexes(result) if result.predictions[index].accepted
    ] == expected


def test_person_gets_the_sample_and_then_the_doubtful_rows(make_program, tmp_path):
    class Person:
        def __init__(self):
            self.rounds = []

        def answer_inputs(self, job, keys):
            keys = sorted(keys)
            if keys and keys not in self.rounds:
                self.rounds.append(keys)
                return False
            for key in keys:
                job.add_answer("oracle", key, Answer("answered", {"answer": 0}, model="person"))
            return True

    make_program("cheap", error_period=2, confidence=None)
    person, accepted_counts = Person(), []
    for is_claimed in (False, False, True):
        result = run_job(range(100), oracle=person, output_directory=tmp_path)
        assert result.bound.is_claimed == is_claimed != ("awaiting review" in str(result.bound))
        accepted_counts.append(sum(item.accepted for item in result.predictions))
    sample, doubtful = person.rounds
    assert accepted_counts == [0, 100 - len(doubtful), 100] and len(sample) < len(doubtful)
    assert result.bound.oracle_only_cost is None


@pytest.mark.parametrize(
    ("output", "cheap_value", "oracle_value", "is_agreement"),
    [
        ("str", "The Hague", "the hague", True),
        ("str", "Paris", "Lyon", False),
        ("set[int]", {1, 2}, {2, 1}, True),
        ("dict[str, int]", {"a": 1, "b": 2}, {"a": 1, "b": 3}, False),
        ("int | None", None, None, True),
        ("int | None", 0, None, False),
    ],
)
def test_answers_are_compared_by_value_without_commentary(
    output, cheap_value, oracle_value, is_agreement
):
    result = tt.run_batch(
        lambda index: dspy.Prediction(answer=cheap_value, explanation="A guess."),
        [{"index": index} for index in range(60)],
        ConstantModule(oracle_value),
        0.1,
        signature=f"index: int -> answer: {output}, explanation",
    )
    assert (result.bound.oracle_row_count < 30) == is_agreement


class ConstantModule(dspy.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def forward(self, index):
        return dspy.Prediction(answer=self.value, explanation="A proof.")


@pytest.mark.parametrize(
    ("has_oracle", "max_error"), [(True, None), (True, 0), (True, 5), (False, 0.05)]
)
def test_invalid_max_error_is_refused_before_any_call(make_program, has_oracle, max_error):
    cheap = make_program("cheap")
    oracle = NamedModule("oracle") if has_oracle else None
    with pytest.raises(tt.ConfigError, match="max_error"):
        tt.run_batch(NamedModule("cheap"), [{"index": 0}], oracle, max_error, signature=SIGNATURE)
    assert cheap.indexes == []


QUESTIONS = [{"question": f"What is item {index}?"} for index in range(100, 140)]


@pytest.fixture
def lms(server, other_server):
    """A cheap LM that answers 1, and an oracle that answers 2 at ten times the price."""
    server.script, other_server.script = "The answer is 1.", "The answer is 2."
    return [
        tt.load_lm(
            f"hosted_vllm/{name}",
            api_base=url,
            price={"input": price, "output": price},
            num_retries=0,
        )
        for name, url, price in [("cheap", server.url, 10), ("oracle", other_server.url, 100)]
    ]


def make_vote():
    return tt.SelfConsistency("question -> answer: int", samples=2)


@pytest.mark.parametrize("kind", ["pinned", "cascade", "calibrated"])
def test_pinned_program_runs_on_the_oracle_lm(lms, kind):
    program = make_vote()
    program.set_lm(lms[0])
    if kind == "cascade":
        program = tt.Cascade((program, lms[0]))
    if kind == "calibrated":
        examples = [dspy.Example(**row, answer=1).with_inputs("question") for row in QUESTIONS]
        program = tt.Calibrate(answer_match, 0.2).compile(program, trainset=examples)
    result = tt.run_batch(program, QUESTIONS, lms[1], 0.1)
    answers = {(item.answer, item.model) for item in result.predictions}
    assert answers - {(1, "hosted_vllm/cheap")} == {(2, "hosted_vllm/oracle")}
    assert result.bound.oracle_row_count > 30


def test_program_that_selects_its_own_models_is_refused(lms, server):
    with pytest.raises(tt.ConfigError, match="Cascade selects its own model"):
        tt.run_batch(tt.Cascade(tt.Cascade((make_vote(), lms[0]))), QUESTIONS, lms[1], 0.1)
    assert not server.requests


def test_spent_budget_withholds_the_claim_and_a_resume_reports_the_costs(lms, tmp_path):
    def run_with_limit(max_cost):
        options = {"model": lms[0], "output_directory": tmp_path / "job", "concurrency": 1}
        return tt.run_batch(make_vote(), QUESTIONS, lms[1], 0.1, max_cost=max_cost, **options)

    program_cost = tt.run_batch(make_vote(), QUESTIONS, model=lms[0]).cost
    for max_cost in (program_cost / 2, program_cost * 1.5):
        result = run_with_limit(max_cost)
        assert "not claimed, because the job reached max_cost" in str(result.bound)
        assert result.bound.oracle_only_cost is None
        assert all(
            bool(row.answer.accepted) == (row.role == "oracle") for row in result.iterate_rows()
        )
    bound = run_with_limit(None).bound
    assert bound.is_claimed and bound.oracle_only_cost == pytest.approx(10 * program_cost)
    assert bound.cost == pytest.approx(program_cost * (1 + 10 * bound.oracle_row_count / 40))


def test_outage_of_the_oracle_withholds_the_claim(lms, other_server):
    other_server.script = Failure(401, "Invalid API key.")
    with pytest.raises(dspy.LMAuthError) as raised:
        tt.run_batch(make_vote(), QUESTIONS, lms[1], 0.1, model=lms[0])
    result = raised.value.result
    assert "not claimed, because an error stopped the job" in str(result.bound)
    assert {(item.answer, item.accepted) for item in result.predictions} == {(1, False)}
