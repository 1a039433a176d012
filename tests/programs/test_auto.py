"""`Auto` returns a direct answer only where reasoning gains nothing."""

import itertools
import json
from typing import Literal

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import call_with_lm, make_reply
from tests.scripted_server import Reply

ROUTE = "ticket -> queue: Literal['billing', 'shipping']"
READ = "context, question -> answer"


def is_reasoning_request(request):
    return "step by step" in request.text


def reply_to_solvers(direct_reply, reasoned_answer):
    return lambda r: (
        f" So.\nThe answer is {reasoned_answer}." if is_reasoning_request(r) else direct_reply
    )


def count_reasoning_requests(server):
    return sum(map(is_reasoning_request, server.requests))


def make_label_reply(probability, label="billing", other="shipping"):
    return make_reply({label: probability, other: 1 - probability})


def test_confident_named_label_takes_one_request(server):
    server.script = make_label_reply(0.99)
    p = tt.Auto(ROUTE)(ticket="?")
    assert (p.queue, p.confidence, p.stopped) == ("billing", pytest.approx(0.99), "settled")
    assert p.probabilities["shipping"] == pytest.approx(0.01)
    assert len(server.requests) == 1


def test_doubtful_label_is_outvoted_and_requested_once(server):
    server.script = reply_to_solvers(make_label_reply(0.6), "shipping")
    p = call_with_lm(server.lm(cache=False), tt.Auto(ROUTE), ticket="?")
    assert p.votes == {"shipping": 4, "billing": 1}
    assert p.spent.requests == len(server.requests) == 5


@pytest.mark.parametrize("options", [{"always_reason": True}, {"stop": "never", "samples": 2}])
def test_options_force_reasoning_and_are_saved(server, tmp_path, options):
    server.script = reply_to_solvers(make_label_reply(0.99), "billing")
    tt.Auto(ROUTE, **options).save(tmp_path / "auto.json")
    assert tt.load(tmp_path / "auto.json")(ticket="?").votes == {"billing": 2}


def test_without_logprobs_chain_and_direct_answer_vote(server):
    server.script, server.logprobs = reply_to_solvers("billing", "billing"), "none"
    p = tt.Auto(ROUTE)(ticket="?")
    assert (p.votes, p.confidence, len(server.requests)) == ({"billing": 2}, 0.75, 2)


@pytest.mark.parametrize(
    ("annotation", "names", "chain_count"),
    [
        ("bool", ("Yes", "No"), 1),
        ("Literal['A', 'B']", "AB", 2),
        ("Literal['yes', 'no']", ("yes", "no"), 2),
        ("Literal['heads', 'tails']", ("heads", "tails"), 2),
    ],
)
def test_exam_question_is_reasoned_however_confident(server, annotation, names, chain_count):
    server.script = reply_to_solvers(make_label_reply(0.999, *names), names[0])
    tt.Auto(f"question -> answer: {annotation}")(question="?")
    assert count_reasoning_requests(server) == chain_count


@pytest.mark.parametrize(
    ("answer", "probability", "is_direct"),
    [
        ("Oslo", 0.95, True),
        ("東京", 0.95, True),
        ("Oslo", 0.1, False),
        ("Rome", 0.95, False),  # only in the question
        ("Os", 0.95, False),
        ("no", 0.95, False),
    ],
)
def test_text_is_direct_only_if_probable_and_copied(server, answer, probability, is_direct):
    server.script = reply_to_solvers(make_reply({f" {answer}": probability}), answer)
    p = tt.Auto(READ)(context="She has no car in OSLO. 彼は東京にいる", question="Is she in Rome?")
    assert p.answer == answer
    assert (count_reasoning_requests(server) == 0) is is_direct


@pytest.mark.parametrize(
    ("signature", "inputs", "answer"),
    [
        ("query -> answer", {"query": "Is Oslo or Rome larger?"}, "Rome"),
        (
            "history: dspy.History, question -> answer",
            {"history": dspy.History(messages=[{"question": "Rome?"}]), "question": "?"},
            "Rome",
        ),
        (
            "image: dspy.Image -> answer",
            {"image": dspy.Image(url="data:image/png;base64,iVBORw0KGgo=")},
            "png",
        ),
        ("context -> answer: str | None", {"context": "She is in Oslo."}, "None"),
    ],
)
def test_text_that_is_not_copied_from_source_is_reasoned(server, signature, inputs, answer):
    server.script = reply_to_solvers(make_reply({f" {answer}": 0.95}), answer)
    tt.Auto(signature)(**inputs)
    assert count_reasoning_requests(server) > 0


def test_speculative_vote_after_direct_answer_is_replayed_from_cache(server):
    def reply(request):
        if not is_reasoning_request(request):
            return make_label_reply(0.6)
        # The vote cancels the greedy chain, so only a replay avoids requesting it again.
        return Reply(" The answer is shipping.", delay=0 if request.body["temperature"] else 60)

    server.script = reply
    program = tt.Auto(ROUTE, in_flight=4)
    first, second = program(ticket="?"), program(ticket="?")
    assert second.votes == first.votes
    assert second.spent.cached == second.spent.samples


def test_one_sample_is_not_exceeded(server):
    server.script = reply_to_solvers(make_label_reply(0.6), "billing")
    assert tt.Auto(ROUTE, samples=1)(ticket="?").spent.samples == 1


def test_confidence_covers_only_selected_fields(server):
    server.script = make_reply('"name": "', {"Ann": 0.1}, '", "city": "', {"Oslo": 0.9}, '"}')
    p = tt.Auto("message -> name, city", fields="city")(message="Ann is in Oslo.")
    assert (p.confidence, len(server.requests)) == (pytest.approx(0.9), 1)


def test_selected_explanation_is_voted_on(server):
    server.script = make_reply('"queue": "billing", "explanation": "', {"A fee.": 0.1}, '"}')
    tt.Auto(f"{ROUTE}, explanation", fields="explanation")(ticket="?")
    assert count_reasoning_requests(server) > 0


def test_doubtful_direct_answer_is_returned_if_budget_allows_no_more(server):
    server.script = make_label_reply(0.6)
    p = tt.Auto(ROUTE, budget=tt.Budget(samples=1))(ticket="?")
    assert (p.queue, p.confidence, p.stopped) == ("billing", pytest.approx(0.6), "budget")


class Booking(pydantic.BaseModel):
    city: str
    time: str | None = None
    guests: int | None = None


def extract_booking(server, time, probability, reasoned=None, guests="null", **options):
    """The direct reply has `time`. Each chain ends with the fields in `reasoned`."""
    opening, closing = '"booking": {"city": "', f'", "guests": {guests}}}}}'
    direct_reply = make_reply(opening, {"Oslo": 0.99}, '", "time": "', {time: probability}, closing)
    record = json.dumps({"city": "Oslo", **(reasoned or {})})
    server.script = reply_to_solvers(direct_reply, record)
    signature = dspy.Signature("message -> booking").with_updated_fields("booking", Booking)
    return tt.Auto(signature, **options)(message="A table in Oslo for me and Al, at noon or six.")


def test_record_with_no_doubtful_field_takes_one_request(server):
    p = extract_booking(server, "noon", 0.95)
    assert (p.booking, len(server.requests)) == (Booking(city="Oslo", time="noon"), 1)
    assert p.field_confidence["booking.time"] == p.confidence == pytest.approx(0.95)


@pytest.mark.parametrize(
    ("time", "probability", "reasoned_time", "expected", "confidence"),
    [
        ("noon", 0.2, "noon", "noon", 0.75),
        ("noon", 0.2, None, "noon", 0.5),
        ("noon", 0.2, "midnight", "noon", 0.5),
        ("midnight", 0.99, "six", "six", 0.5),
    ],
)
def test_doubtful_field_takes_one_chain_and_copied_value_wins_tie(
    server, time, probability, reasoned_time, expected, confidence
):
    p = extract_booking(server, time, probability, {"time": reasoned_time})
    assert (p.booking.time, len(server.requests)) == (expected, 2)
    assert p.confidence == p.field_confidence["booking.time"] == confidence
    assert p.field_confidence["booking.city"] == pytest.approx(0.99)


def test_explicit_samples_let_chains_outvote_doubtful_field(server):
    assert extract_booking(server, "noon", 0.2, samples=8).booking.time is None


def test_record_with_computed_number_gets_full_vote(server):
    p = extract_booking(server, "noon", 0.99, {"time": "noon", "guests": 2}, guests="3")
    assert (p.booking.guests, count_reasoning_requests(server)) == (2, 4)


def test_doubtful_list_gets_full_vote(server):
    direct_reply = make_reply('"names": ["', {"Al": 0.5}, '"]}')
    server.script = reply_to_solvers(direct_reply, '["Al", "Bo"]')
    assert tt.Auto("text -> names: list[str]")(text="Al met Bo.").names == ["Al", "Bo"]
    assert count_reasoning_requests(server) > 1


def test_confident_tool_call_still_needs_majority(server):
    orders = itertools.count()

    def reply(request):
        calls = {"calls": {"tool_calls": [{"name": "refund", "args": {"order": next(orders)}}]}}
        return make_reply(json.dumps(calls).removeprefix(request.prefill))

    server.script = reply
    signature = dspy.Signature("ticket -> calls").with_updated_fields("calls", dspy.ToolCalls)
    with pytest.raises(tt.NoMajorityError):
        tt.Auto(signature)(ticket="refund order 0")


def calibrate_router(server, direct_is_correct, options=Literal["billing", "shipping"]):
    """The gold answer is the first option, and reasoning always finds it."""
    gold, other = options.__args__

    def reply(request):
        probability = float(request.question)
        names = (gold, other) if direct_is_correct(probability) else (other, gold)
        return reply_to_solvers(make_label_reply(probability, *names), gold)(request)

    server.script = reply
    program = tt.Auto(dspy.Signature("ticket -> queue").with_updated_fields("queue", options))
    probabilities = [base + index / 1e9 for base in (0.6, 0.95, 0.99999) for index in range(20)]
    examples = [
        dspy.Example(ticket=str(p), queue=gold).with_inputs("ticket") for p in probabilities
    ]
    return tt.Calibrate().compile(program, trainset=examples)


def test_calibrate_raises_threshold_for_overconfident_model(server, tmp_path):
    calibrate_router(server, lambda probability: probability > 0.99).save(tmp_path / "auto.json")
    program = tt.load(tmp_path / "auto.json")
    confident, overconfident = program(ticket="0.999995"), program(ticket="0.9505")
    assert (confident.queue, confident.spent.requests) == ("billing", 1)
    assert (overconfident.queue, overconfident.spent.requests) == ("billing", 5)
    assert len(overconfident.chains) == 5


def test_calibrated_direct_answer_keeps_its_probability_if_budget_prevents_vote(server):
    program = calibrate_router(server, lambda probability: probability > 0.99)
    p = program(ticket="0.61", budget=tt.Budget(samples=1))
    assert (p.queue, p.stage) == ("shipping", 0)
    assert p.confidence < 0.5


def test_calibrate_lets_letters_skip_reasoning_if_labels_show_no_loss(server):
    program = calibrate_router(server, lambda probability: True, Literal["A", "B"])
    assert program(ticket="0.7").spent.requests == 1
