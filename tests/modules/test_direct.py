"""`Direct` computes a confidence from the logprobs of one request."""

import json
import random
from enum import Enum
from typing import Literal

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import call_with_lm, make_reply, make_signature
from tests.scripted_server import Failure, Reply

LABEL_SIGNATURE = "question -> answer: Literal['pay bill', 'refund']"
REPLY = make_reply({"pay": 0.6, "refund": 0.2, "**": 0.2}, " bill")


def call_direct(server, annotation, *tokens):
    server.script = make_reply(*tokens)
    return tt.Direct(make_signature(annotation))(question="?")


@pytest.mark.parametrize("model", ["hosted_vllm/m", "openai/gpt-4.1", "openrouter/a/b"])
def test_label_probabilities_are_normalized_over_options(server, model):
    server.script = REPLY
    p = call_with_lm(server.lm(model), tt.Direct(LABEL_SIGNATURE))
    assert p.probabilities == pytest.approx({"pay bill": 0.75, "refund": 0.25})
    assert (p.answer, p.confidence, len(server.requests)) == ("pay bill", pytest.approx(0.75), 1)


def test_label_request_opens_quote_and_stops_at_closing_one(server):
    server.script = 'refund", because they want their money back.'
    assert tt.Direct(LABEL_SIGNATURE)(question="?").spent.completion_tokens == 1
    [request] = server.requests
    assert request.prefill == 'Among pay bill, refund, the answer is "'
    assert request.body["top_logprobs"] == 20


@pytest.mark.parametrize("punctuation", [".", ",", ").", "。"])
def test_label_has_probabilities_if_stop_token_starts_with_punctuation(server, punctuation):
    server.script = Reply(f'refund{punctuation}"', [("refund", {"refund": 0.8, "pay": 0.2})])
    assert tt.Direct(LABEL_SIGNATURE)(question="?").confidence == pytest.approx(0.8)


def test_spellings_of_one_option_are_added_and_can_change_answer(server):
    top = {"pay": 0.4, "Refund": 0.25, " refund": 0.2, '"REF': 0.15}
    p = call_direct(server, Literal["pay_bill", "refund"], top, "_bill")
    assert (p.answer, p.confidence) == ("refund", pytest.approx(0.6))


def test_options_that_share_first_tokens_are_split_where_they_differ(server):
    options = Literal["card_lost", "card_stolen", "loan_new", "loan_end"]
    p = call_direct(server, options, {"card": 0.8, "loan": 0.2}, {"_lost": 0.75, " stolen": 0.25})
    expected = {"card_lost": 0.6, "card_stolen": 0.2, "loan_new": 0.1, "loan_end": 0.1}
    assert p.probabilities == pytest.approx(expected)


def test_option_that_is_prefix_of_another_is_split_at_its_end(server):
    p = call_direct(server, Literal["card", "card lost"], "card", {'".': 0.7, " lost": 0.3})
    assert p.probabilities == pytest.approx({"card": 0.7, "card lost": 0.3})
    assert not server.requests[0].body.get("stop")


def test_prefix_option_is_uncertain_without_logprobs_of_reply_end(server):
    p = call_direct(server, Literal["card", "card lost", "loan"], {"card": 0.8, "loan": 0.2})
    assert p.answer == "card"
    assert p.probabilities == pytest.approx({"card": 0.4, "card lost": 0.4, "loan": 0.2})


@pytest.mark.parametrize(
    ("options", "tokens"),
    [
        (["billing", "theft"], [{"billing": 0.4, "The": 0.35, "the": 0.25}]),
        (["card", "loan_new", "loan_end"], [{"card": 0.3, "loan": 0.29, "Loan": 0.25, "L": 0.16}]),
        (["shipping", "billing"], [{"shipping": 0.3, "billing": 0.7}]),  # sampled
        (["**", "*", "***"], [{"**": 0.6, "*": 0.4}, '"']),
    ],
)
def test_answer_is_not_replaced_by_partial_name_or_after_sampling(server, options, tokens):
    p = call_direct(server, Literal[*options], *tokens)
    assert p.answer == options[0]
    assert p.confidence <= 0.61


@pytest.mark.parametrize(
    "preamble", [[{"**": 0.6, "refund": 0.4}], [{"The": 0.6, "Refund": 0.4}, " answer", " is", " "]]
)
def test_label_that_could_have_started_reply_keeps_its_probability(server, preamble):
    server.script = make_reply(*preamble, {"pay": 0.9, "refund": 0.1}, " bill")
    p = call_with_lm(server.lm("openai/gpt-4.1"), tt.Direct(LABEL_SIGNATURE))
    assert p.probabilities == pytest.approx({"pay bill": 0.54, "refund": 0.46})


@pytest.mark.parametrize(
    ("signature", "tokens"),
    [
        (LABEL_SIGNATURE, ["They want money back. The answer is", " refund"]),
        ("question -> answer: int", ["Six bags of three. The answer is", " 18"]),
        ("question -> answer", ["She lives in Norway.\nThe answer is", " Oslo"]),
        ("question -> explanation, answer: int", ['{"explanation": "6 bags of 3", "answer": 18}']),
    ],
)
def test_answer_after_reasoning_has_no_confidence(server, signature, tokens):
    server.script = make_reply(*tokens)
    p = call_with_lm(server.lm("openai/gpt-4.1"), tt.Direct(signature))
    assert p.answer in ("refund", 18, "Oslo")
    assert (p.confidence, p.get("probabilities")) == (None, None)


@pytest.mark.parametrize("fragment", ["<0xE9>", "éħ", "\ufffd"])
def test_alternative_that_is_part_of_character_is_counted(server, fragment):
    p = call_direct(server, Literal["返金", "配送"], {"返": 0.6, fragment: 0.4, "x": 1e-9}, "金")
    assert p.probabilities == pytest.approx({"返金": 0.6, "配送": 0.4})


def test_null_is_name_of_none(server):
    p = call_direct(server, Literal["refund"] | None, {"refund": 0.6, "null": 0.4})
    assert p.probabilities == pytest.approx({"refund": 0.6, None: 0.4})


def test_none_listed_in_literal_is_option(server):
    p = call_direct(server, Literal["abc", None], {"None": 0.75, "abc": 0.25})
    assert (p.answer, p.probabilities) == (None, pytest.approx({None: 0.75, "abc": 0.25}))


@pytest.mark.parametrize("option", ["[b]", "(b)", "*b", "'b'"])
def test_markup_character_that_starts_option_is_counted(server, option):
    p = call_direct(server, Literal["cat", option], {"cat": 0.6, option[0]: 0.4})
    assert p.probabilities == pytest.approx({"cat": 0.6, option: 0.4})


def test_unlisted_option_gets_at_most_the_lowest_listed_probability(server):
    p = call_direct(server, Literal["red", "green", "blue"], {"red": 0.6, "green": 0.1})
    assert p.probabilities == pytest.approx({"red": 0.75, "green": 0.125, "blue": 0.125})


def test_word_that_only_starts_with_option_is_not_counted(server):
    p = call_direct(server, Literal["A", "B"], {"B": 0.3, "A": 0.3, "Answer": 0.4})
    assert p.probabilities == pytest.approx({"A": 0.5, "B": 0.5})


def test_options_that_differ_only_in_case_are_separate(server):
    p = call_direct(server, Literal["US", "us"], {"US": 0.8, "us": 0.2})
    assert p.probabilities == pytest.approx({"US": 0.8, "us": 0.2})


def test_japanese_options_that_share_first_character_are_split(server):
    p = call_direct(server, Literal["返金", "返品"], "返", {"金": 0.9, "品": 0.1})
    assert p.probabilities == pytest.approx({"返金": 0.9, "返品": 0.1})


def test_boolean_and_null_names_are_options(server):
    p = call_direct(server, bool | None, {"Yes": 0.5, "true": 0.2, "No": 0.2, "None": 0.1})
    assert p.probabilities == pytest.approx({True: 0.7, False: 0.2, None: 0.1})


def test_enum_probabilities_are_serializable(server):
    queue = Enum("Queue", {"BILLING": "billing", "SHIPPING": "shipping"})
    p = call_direct(server, queue, {"billing": 0.75, "ship": 0.25})
    assert p.probabilities[queue.SHIPPING] == pytest.approx(0.25)
    assert list(json.loads(json.dumps(p.toDict()))["probabilities"]) == ["billing", "shipping"]


@pytest.mark.parametrize("seed", range(20))
def test_probabilities_equal_those_of_generating_distribution(server, seed):
    generator = random.Random(seed)
    weights = [generator.random() for _ in range(4)]
    names = ["red", "green", "blue", "black"]
    expected = {name: weight / sum(weights) for name, weight in zip(names, weights, strict=True)}
    top = {"**": 0.1}
    for name, probability in expected.items():
        share = generator.random()
        top |= {
            name: 0.9 * probability * share,
            f" {name.title()}": 0.9 * probability * (1 - share),
        }
    p = call_direct(server, Literal[*names], dict(sorted(top.items(), key=lambda item: -item[1])))
    assert p.probabilities == pytest.approx(expected)
    assert p.answer == max(expected, key=expected.get)


@pytest.mark.parametrize(
    ("annotation", "first", "second", "expected"),
    [(int, " 1", "8", 18), (str, " New", " York", "New York")],
)
def test_confidence_in_value_is_its_span_probability(server, annotation, first, second, expected):
    p = call_direct(server, annotation, {first: 0.8}, {second: 0.5}, {".": 0.1})
    assert (p.answer, p.confidence) == (expected, pytest.approx(0.4))


class Order(pydantic.BaseModel):
    item: str
    sizes: list[int]
    note: str | None = None


@pytest.mark.parametrize(("opening", "closing"), [('"answer": {', "}}"), ("", "}")])
def test_record_has_confidence_for_each_written_value(server, opening, closing):
    tokens = [f'{opening}"Item": "', {"a, ": 0.9}, {"}b": 0.5}, '", "sizes": [', {"3": 0.8}, ", 4]"]
    p = call_direct(server, Order, *tokens, closing)
    expected = {"item": 0.45, "sizes.0": 0.8, "sizes.1": 1, "note": None}
    assert p.field_confidence == pytest.approx({f"answer.{k}": v for k, v in expected.items()})
    assert p.confidence == pytest.approx(0.45)


class Customer(pydantic.BaseModel):
    name: str = pydantic.Field(alias="Kunde")


@pytest.mark.parametrize(
    ("annotation", "opening", "closing", "path"),
    [
        (Customer, '{"Kunde": "', '"}}', "answer.name"),
        (Customer, '{"Kunde": "', '"}}\nSee [1].', "answer.name"),
        (dict[str, str], '{"pr\\u00e9nom": "', '"}}', "answer.prénom"),
        (pydantic.RootModel[list[str]], '["', '"]}', "answer.root.0"),
    ],
)
def test_value_is_measured_however_its_key_is_written(server, annotation, opening, closing, path):
    p = call_direct(server, annotation, {'"answer": ': 0.5}, opening, {"Ann": 0.2}, closing)
    expected = 0.1 if "root" in path else 0.2  # A root model's span includes the output's key.
    assert p.field_confidence == pytest.approx({path: expected})


def test_explanation_does_not_lower_confidence(server):
    server.script = make_reply('"count": ', {"3": 0.8}, ', "explanation": "', {"So.": 0.1}, '"}')
    signature = dspy.Signature("question -> count: int, explanation")
    assert tt.Direct(signature)(question="?").confidence == pytest.approx(0.8)


@pytest.mark.parametrize("logprobs", ["none", "placeholders"])
def test_confidence_is_none_without_valid_logprobs(server, logprobs):
    server.script, server.logprobs = REPLY, logprobs
    p = call_with_lm(server.lm(), tt.Direct(LABEL_SIGNATURE))
    assert (p.answer, p.confidence, len(server.requests)) == ("pay bill", None, 1)


@pytest.mark.parametrize("message", ["Logprobs are not enabled.", "Bad request."])
def test_direct_answers_if_server_rejects_logprobs(server, message):
    server.script = lambda request: Failure(400, message) if request.body.get("logprobs") else REPLY
    assert call_with_lm(server.lm(), tt.Direct(LABEL_SIGNATURE)).answer == "pay bill"


def test_forbidden_logprobs_are_requested_once(server):
    failure = Failure(403, "You are not allowed to request logprobs from this model")
    server.script = lambda request: failure if request.body.get("logprobs") else "Oslo"
    direct, lm = tt.Direct("question -> answer"), server.lm("openai/gpt-4.1")
    assert [call_with_lm(lm, direct, question=text).answer for text in "ab"] == ["Oslo", "Oslo"]
    assert len(server.requests) == 3


def test_context_overflow_is_not_retried_without_logprobs(server):
    server.script = Failure(400, "This model's maximum context length is 10 tokens.")
    with pytest.raises(dspy.LMInvalidRequestError):
        tt.Direct("question -> answer")(question="?")
    assert all(request.body["logprobs"] for request in server.requests)
