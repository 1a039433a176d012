"""A verifier or a key in `Auto`, `Cascade`, `Calibrate` and an evaluation."""

import json
import sqlite3
from contextlib import closing

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, Recorded, call_with_lm, cycle_answers
from tests.programs.test_auto import (
    ROUTE,
    count_reasoning_requests,
    extract_booking,
    make_label_reply,
    reply_to_solvers,
)
from tests.scripted_server import Reply
from thinktwice.core.context import get_sample_context
from thinktwice.serialization.identity import compute_program_digest, compute_run_digest


def is_shipping(inputs, prediction):
    return prediction.queue == "shipping"


def is_even(inputs, prediction):
    return prediction.answer % 2 == 0


def test_auto_returns_a_confident_direct_answer_that_passes(server):
    server.script = make_label_reply(0.99, "shipping", "billing")
    p = tt.Auto(ROUTE, verifier=is_shipping)(ticket="?")
    assert (p.verified, p.confidence, len(server.requests)) == (True, pytest.approx(0.99), 1)


def test_auto_reasons_after_a_rejected_direct_answer_and_verifies_it_once(server):
    calls = []

    def record_and_verify(inputs, prediction):
        calls.append(prediction.queue)
        return is_shipping(inputs, prediction)

    server.script = reply_to_solvers(make_label_reply(0.99), "shipping")
    p = tt.Auto(ROUTE, verifier=record_and_verify)(ticket="?")
    assert (p.votes, p.verified, calls) == ({"shipping": 2}, True, ["billing", "shipping"])


@pytest.mark.parametrize(("budget", "chain_count"), [(None, 8), (tt.Budget(samples=1), 1)])
def test_auto_has_low_confidence_if_nothing_passes(server, budget, chain_count):
    server.script = reply_to_solvers(make_label_reply(0.99), "billing")
    p = tt.Auto(ROUTE, verifier=is_shipping, budget=budget)(ticket="?")
    assert (p.queue, p.verified, p.confidence) == ("billing", False, 1 / (chain_count + 2))


def test_auto_keeps_a_verified_direct_answer_if_the_budget_ends_after_a_rejected_chain(server):
    server.script = reply_to_solvers(make_label_reply(0.6, "shipping", "billing"), "billing")
    p = tt.Auto(ROUTE, verifier=is_shipping, stop=1, budget=tt.Budget(samples=2))(ticket="?")
    assert (p.queue, p.verified, len(p.chains)) == ("shipping", True, 2)


def test_auto_does_not_return_a_direct_answer_without_a_key(server):
    server.script = reply_to_solvers(make_label_reply(0.99), "shipping")
    p = tt.Auto(ROUTE, key=lambda *arguments: is_shipping(*arguments) or None)(ticket="?")
    assert p.queue == "shipping"


def test_auto_keeps_the_field_probabilities_of_a_verified_record(server):
    p = extract_booking(server, "noon", 0.95, verifier=lambda inputs, p: True)
    assert p.field_confidence["booking.time"] == p.confidence == pytest.approx(0.95)


def test_auto_does_not_limit_a_verified_search_for_a_doubtful_field(server):
    p = extract_booking(server, "noon", 0.2, verifier=lambda inputs, p: p.booking.time == "six")
    assert (p.verified, count_reasoning_requests(server)) == (False, 7)
    assert set(p.field_confidence.values()) == {p.confidence} == {0.1}


def test_calibrated_auto_never_stops_at_a_rejected_direct_answer(server):
    server.script = reply_to_solvers(make_label_reply(0.99), "billing")
    examples = [
        dspy.Example(ticket=str(n), queue="billing").with_inputs("ticket") for n in range(20)
    ]
    student = tt.Auto(ROUTE, verifier=lambda inputs, p: inputs["ticket"] != "rejected")
    program = tt.Calibrate().compile(student, trainset=examples)
    assert program(ticket="other").spent.samples == 1
    p = program(ticket="rejected")
    assert (p.verified, p.spent.samples) == (False, 8)


def make_verified_vote(*answers):
    return tt.SelfConsistency(Recorded(*answers), len(answers), verifier=is_even, stop=1)


@pytest.mark.parametrize(
    ("answers", "threshold", "expected"),
    [((2, 4), 0.75, 2), ((1, 4), 0.75, 4), ((2, 3), 0.9, 2), ((1, 3), 0.75, 3)],
)
def test_cascade_prefers_a_verified_answer(answers, threshold, expected):
    cascade = tt.Cascade(*map(make_verified_vote, answers), threshold=threshold)
    p = cascade(question="?")
    assert (p.answer, p.verified) == (expected, expected % 2 == 0)


class LateSolver(dspy.Module):
    """Its first `index % 3` samples are odd. The next one is even, and correct only if first."""

    def forward(self, index):
        sample_index = get_sample_context().path[-1]
        return dspy.Prediction(answer=1 if sample_index < index % 3 else 2 * sample_index)


def test_calibrate_learns_from_the_verdicts():
    examples = [dspy.Example(index=n, answer=0).with_inputs("index") for n in range(200)]
    student = tt.SelfConsistency(LateSolver(), 2, verifier=is_even, stop=1)
    program = tt.Calibrate().compile(student, trainset=examples)
    weights = program.calibration.models[0].weights
    assert weights["pass_rate"] > 0 and "verified" in weights
    first, second, rejected = (program(index=index) for index in range(3))
    assert first.raw_confidence == second.raw_confidence
    assert first.confidence > 0.5 > second.confidence > rejected.confidence


@pytest.mark.parametrize("compute_digest", [compute_program_digest, compute_run_digest])
def test_digests_cover_the_verifier_and_the_key(compute_digest):
    options = [{}, {"verifier": is_even}, {"verifier": is_shipping}, {"key": is_even}]
    digests = [compute_digest(tt.Auto(NUMBER, **kwargs)) for kwargs in options]
    assert len(set(digests)) == 4
    assert compute_digest(tt.Auto(NUMBER, verifier=None, key=None)) == digests[0]


def test_evaluation_stores_the_verdict_and_replays_without_the_verifier(server, tmp_path):
    calls = []
    vote = tt.SelfConsistency(
        Recorded(1, 1, 2), 3, stop="never", verifier=lambda i, p: calls.append(0) or is_even(i, p)
    )
    rows = [{"question": "?", "answer": 2}]
    run = tt.evaluation.evaluate(rows, vote, models=server.lm(), out=tmp_path / "run")
    assert [point.accuracy for point in run.summaries[0].sample_curve] == [0, 0, 1]
    row = json.loads((tmp_path / "run" / "results.jsonl").read_text())
    assert (row["evidence"]["verified"], len(calls)) == (True, 2)


def test_median_is_taken_among_the_samples_that_pass(server):
    server.script = cycle_answers(1, 1, 1, 2, 4, 8)
    vote = tt.SelfConsistency(NUMBER, 6, stop="never", aggregate="median", verifier=is_even)
    p = vote(question="?")
    assert (p.answer, p.verified) == (4, True)


@pytest.fixture
def make_query_vote(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as connection:
        connection.execute("CREATE TABLE fruits (name TEXT)")

    def has_rows(inputs, prediction):
        return bool(tt.sandbox.run_sql(tmp_path / "shop.db", prediction.answer).rows)

    def make_query_vote(option, *queries):
        return tt.SelfConsistency(Recorded(*queries), len(queries), stop=1, **{option: has_rows})

    return make_query_vote


@pytest.mark.parametrize("option", ["verifier", "key"])
def test_failed_query_is_a_wrong_answer_and_not_a_lost_chain(
    make_query_vote, option, server, tmp_path, caplog
):
    vote = make_query_vote(option, *["SELECT price FROM fruits"] * 7, "SELECT 1")
    p = vote(question="?")
    assert (p.answer, p.lost, caplog.text) == ("SELECT 1", 0, "")
    assert "no such column" in p.chains[0].error
    rows = [{"question": f"{n}?", "answer": "SELECT 1"} for n in range(5)]
    run = tt.evaluation.evaluate(rows, vote, models=server.lm(), out=tmp_path / "run")
    assert (run.summaries[0].correct, run.summaries[0].lost_chains) == (5, 0)
    examples = [dspy.Example(**row).with_inputs("question") for row in rows]
    program = tt.Calibrate(max_error=0.7).compile(vote, trainset=examples)
    assert program(question="New?").accepted is True


def test_rejected_query_that_runs_outranks_one_that_fails(make_query_vote):
    queries = ["SELECT price FROM fruits"] * 2 + ["SELECT name FROM fruits"]
    p = make_query_vote("verifier", *queries)(question="?")
    assert (p.answer, p.verified) == ("SELECT name FROM fruits", False)


@pytest.mark.parametrize("method_class", [tt.SelfConsistency, tt.Auto])
@pytest.mark.parametrize(("budget", "expected_count"), [(None, 16), (tt.Budget(samples=3), 3)])
def test_thinking_model_stops_at_its_limit_if_nothing_passes(
    server, method_class, budget, expected_count
):
    server.script = Reply("The answer is 1.", thinking="Hm.")
    lm = server.lm(extra_body={"chat_template_kwargs": {"enable_thinking": True}})
    p = call_with_lm(lm, method_class(NUMBER, verifier=is_even, stop=1, budget=budget))
    assert (p.answer, p.verified, len(p.chains)) == (1, False, expected_count)
    assert p.confidence == 1 / (expected_count + 2)


@pytest.mark.parametrize(
    ("answers", "expected"), [((1, 1, 2), (2, True, 0.75)), ((1, 1, 1), (1, False, 0.2))]
)
def test_enclosing_vote_counts_only_verified_answers(answers, expected):
    p = tt.MultiChainVote(*map(make_verified_vote, answers), samples=3)(question="?")
    assert (p.answer, p.verified, p.confidence) == expected
