"""Outputs that are requested as JSON, and the retry after an invalid field."""

import json
from datetime import date

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, make_signature, reply_with_correct_answer
from tests.scripted_server import Failure
from thinktwice.metrics import read_fields


class Invoice(pydantic.BaseModel):
    vendor: str
    due: date | None = None
    lines: list[str] = []


def request_invoice(server, first_fields, schema_fields=None):
    def make_reply(request):
        fields = schema_fields if "response_format" in request.body else None
        text = json.dumps({"answer": {"vendor": "Acme", **(fields or first_fields)}})
        return text.removeprefix(request.prefill)

    server.script = make_reply
    return tt.Direct(make_signature(Invoice))(question="?").answer


def test_no_answer_error_names_invalid_field(server):
    with pytest.raises(tt.NoAnswerError, match=r"answer\.due, '03/04/2031', does not fit"):
        request_invoice(server, {"due": "03/04/2031"})
    assert "YYYY-MM-DD" in server.requests[0].text


def test_null_list_field_uses_default(server):
    assert request_invoice(server, {"lines": None}) == Invoice(vendor="Acme")
    assert len(server.requests) == 1


def test_record_with_unknown_key_is_retried_with_schema(server):
    invoice = request_invoice(server, {"due_date": "2031-03-09"}, {"due": "2031-03-09"})
    assert invoice.due == date(2031, 3, 9)


def test_first_record_is_returned_if_retry_is_invalid(server):
    assert request_invoice(server, {"note": "Paid."}, {"due": "soon"}) == Invoice(vendor="Acme")


def test_prompt_names_answer_field_if_there_are_other_outputs(server):
    server.script = '"answer": "Paris", "page": 2}'
    tt.Direct("question -> answer, page: int")(question="?")
    assert "Work out the answer.\nWork out the page." in server.requests[0].text


def test_dspy_reasoning_output_is_accepted_under_any_name(server):
    server.script = '"notes": "I looked.", "page": 2}'
    signature = dspy.Signature("question -> notes, page: int")
    signature = signature.with_updated_fields("notes", dspy.Reasoning)
    assert tt.Direct(signature)(question="?").page == 2


def test_call_accepts_lm_and_config_like_dspy_predict(server, other_server):
    module = tt.ZeroShotCoT(NUMBER)
    module(question=QUESTION, lm=other_server.lm(), config={"max_tokens": 77})
    assert not server.requests
    assert [request.body["max_tokens"] for request in other_server.requests] == [77]


@pytest.mark.parametrize("text", ["Not specified", "None mentioned", "not provided"])
def test_missing_value_phrase_is_none_unless_valid_as_json_value(text):
    fields = {"count": int | None, "city": str | None, "note": str}
    reply = json.dumps(dict.fromkeys(fields, text))
    assert read_fields(reply, fields) == {"count": None, "city": text, "note": text}
    lines = "\n".join(f"{name}: {text}" for name in fields)
    assert read_fields(lines, fields) == {"count": None, "city": None, "note": text}


@pytest.mark.parametrize(("value", "expected"), [("not given", "not given"), (None, "given")])
def test_default_replaces_only_null_value(server, value, expected):
    class Form(dspy.Signature):
        text: str = dspy.InputField()
        age: int = dspy.OutputField()
        consent: str = dspy.OutputField(default="given")

    server.script = json.dumps({"age": 30, "consent": value})
    assert tt.Direct(Form)(text="?").consent == expected


def test_judge_uses_lm_of_call(server, other_server):
    other_server.script = [" The answer is Rome.", " The answer is Lyon.", " 0"]
    tt.SelfConsistency("question -> answer", 2, same=tt.Judge())(question="?", lm=other_server.lm())
    assert "earlier answer" in other_server.requests[-1].text and not server.requests


@pytest.mark.parametrize(("reply", "lost"), [(Failure(500), 1), ("I cannot say.", 0)])
def test_failure_to_fill_in_commentary_is_reported(server, caplog, reply, lost):
    server.script = lambda request: (
        reply if "JSON" in request.question else reply_with_correct_answer(request)
    )
    prediction = tt.MathPrompter("question -> answer: int, explanation")(question=QUESTION)
    assert (prediction.answer, prediction.explanation, prediction.lost) == (18, None, lost)
    assert "The request for explanation failed" in prediction.evidence.winner.error
    assert prediction.evidence.winner.error in caplog.text


@pytest.mark.parametrize(
    ("first_record", "reason"),
    [
        ('{"vendor": "Acme", "due": "soon"}', "Its answer.due, 'soon', does not fit"),
        ('{"vendor": "Acme", "due_date": "2031-03-09"}', "a key that is not listed"),
        (r'{"vendor": "\sqrt"}', "not valid JSON"),
    ],
)
@pytest.mark.parametrize("model", ["openai/scripted", "hosted_vllm/scripted"])
def test_rejected_record_is_requested_again_with_the_reason(server, model, first_record, reason):
    def make_reply(request):
        record = (
            '{"vendor": "Acme", "due": "2031-03-09"}' if reason in request.text else first_record
        )
        return f'{{"answer": {record}}}'.removeprefix(request.prefill)

    server.script = make_reply
    prediction = tt.Direct(make_signature(Invoice))(
        question="?", lm=server.lm(model, model_type="chat")
    )
    assert (prediction.answer.due, prediction.spent.requests) == (date(2031, 3, 9), 2)


def test_omitted_commentary_is_reported(server, caplog):
    server.script = '"answer": 18}'
    assert tt.Direct("question -> answer: int, explanation")(question="?").explanation is None
    assert "no explanation" in caplog.text


def test_thinking_tag_inside_a_json_string_is_text(server):
    server.script = '"answer": {"vendor": "a</think>b"}}'
    assert tt.Direct(make_signature(Invoice))(question="?").answer.vendor == "a</think>b"
