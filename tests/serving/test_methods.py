"""A method's name at the endpoint: its algorithm, its settings and its streamed reply."""

import json
from contextlib import ExitStack
from urllib.request import urlopen

import dspy
import openai
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, reply_with_correct_answer
from tests.scripted_server import Events, Reply
from thinktwice.programs import METHODS, build_method
from thinktwice.serving.methods import CHAT_METHODS
from thinktwice.serving.server import run_server

TEXT_QUESTION = "Describe a pear."
TEXT = "It is sweet and green, and wider at the base.\n\nIt grows on a tree."
TOOL = {"type": "function", "function": {"name": "count", "parameters": {"type": "object"}}}
MARKER = "<<CUSTOM-TYPE-START-IDENTIFIER>>{}<<CUSTOM-TYPE-END-IDENTIFIER>>"


@pytest.fixture
def send_chat(server):
    with ExitStack() as stack:

        def send_chat(model, messages=QUESTION, lm=None, **options):
            if isinstance(messages, str):
                messages = [{"role": "user", "content": messages}]
            address = stack.enter_context(run_server(lm or server.lm()))
            client = stack.enter_context(
                openai.OpenAI(base_url=address, api_key="k", max_retries=0)
            )
            return client.chat.completions.create(model=model, messages=messages, **options)

        yield send_chat


def pop_request_bodies(server):
    bodies = sorted(json.dumps(request.body, sort_keys=True) for request in server.requests)
    server.requests.clear()
    return bodies


def list_deltas(stream):
    return [text for chunk in stream if (text := chunk.choices[0].delta.content)]


@pytest.mark.parametrize("name", METHODS)
def test_method_sends_the_same_requests_as_in_eval(server, send_chat, name):
    server.script = reply_with_correct_answer
    signature = "question -> answer" if name == "execution-vote" else NUMBER
    send_chat(name)  # The first call discovers the server's capabilities.
    server.requests.clear()
    settings = {"max_tokens": 4096} if name in CHAT_METHODS else {}
    prediction = build_method(name, signature, **settings)(question=QUESTION)
    expected_bodies = pop_request_bodies(server)
    reply = send_chat(name)
    assert pop_request_bodies(server) == expected_bodies
    assert "18" in reply.choices[0].message.content
    assert reply.thinktwice["votes"] == prediction.toDict()["votes"]
    assert reply.thinktwice["confidence"] == prediction.confidence


def test_auto_receives_system_message_and_history_as_its_signature_would(server, send_chat):
    server.script = lambda request: (
        " Green." if "only the final" in request.text else "Answer: Green"
    )
    history = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    system = [
        {"role": "system", "content": "Be kind."},
        {"role": "developer", "content": "Be brief."},
    ]
    send_chat("auto", [*system, *history, {"role": "user", "content": "Which colour?"}])
    bodies = pop_request_bodies(server)
    signature = dspy.Signature("history: dspy.History, question -> answer", "Be kind.\n\nBe brief.")
    tt.Auto(signature, max_tokens=4096)(
        history=dspy.History(messages=history), question="Which colour?"
    )
    assert bodies == pop_request_bodies(server)


@pytest.mark.parametrize("options", [{}, {"tools": [TOOL]}])
@pytest.mark.parametrize(
    ("model", "requested", "expected", "request_count"),
    [
        ("self-consistency", 0.1, 0.7, 3),
        ("self-consistency", 1, 1, 3),
        ("self-consistency", 0, 0, 1),
        ("zero-shot-cot", 0.1, 0.1, 1),
        ("zero-shot-cot", None, 0, 1),
    ],
)
def test_reply_reports_the_temperature_that_was_used(
    server, send_chat, model, requested, expected, request_count, options
):
    reply = send_chat(model, temperature=requested, **options)
    assert [request.body["temperature"] for request in server.requests] == [
        expected
    ] * request_count
    assert reply.thinktwice["temperature"] == expected


def test_temperature_is_omitted_for_a_model_that_refuses_it(server, send_chat):
    server.simulates_provider = True
    reply = send_chat(
        "self-consistency", lm=server.lm("anthropic/claude-sonnet-5-5"), temperature=0.1
    )
    assert (reply.thinktwice["votes"], reply.thinktwice.get("temperature")) == ({"18": 3}, None)


@pytest.mark.parametrize("options", [{}, {"tools": [TOOL]}])
def test_sampling_settings_reach_the_model_and_cannot_raise_max_tokens(server, send_chat, options):
    settings = {"top_p": 0.5, "presence_penalty": 1, "stop": ["END"]}
    send_chat("auto", lm=server.lm(max_tokens=50), max_tokens=99, **settings, **options)
    for request in server.requests:
        assert (request.body["top_p"], request.body["presence_penalty"]) == (0.5, 1)
        assert request.body["max_tokens"] <= 50 and "END" in request.body["stop"]


@pytest.mark.parametrize("text", [None, "<think>They want a count.</think>"])
def test_thinking_before_a_tool_call_is_not_content(server, send_chat, text):
    server.script = Reply(text, thinking="" if text else "Count.", tool_calls=[("count", {})])
    message = send_chat("auto", tools=[TOOL]).choices[0].message
    assert (message.content, message.tool_calls[0].function.name) == (None, "count")


def test_truncated_reply_has_no_votes_or_confidence(server, send_chat):
    server.script = ['{"a": 1}', *[Reply('{"a": 1, "b": [1, 2,', truncated=True)] * 7]
    reply = send_chat("auto", response_format={"type": "json_object"})
    details = [reply.thinktwice[name] for name in ("votes", "confidence", "field_confidence")]
    assert (reply.choices[0].finish_reason, details) == ("length", [{}, None, None])


def test_reply_without_a_number_is_returned_with_no_confidence(server, send_chat):
    server.script = "That cannot be known."
    reply = send_chat("zero-shot-cot")
    assert (reply.choices[0].message.content, reply.thinktwice["votes"]) == (server.script, {})


def test_auto_replies_with_its_text_chain_and_not_its_program(server, send_chat):
    server.script = reply_with_correct_answer
    expected = "Six bags hold three each.\nThat is 6 * 3.\nThe answer is 18."
    assert send_chat("auto").choices[0].message.content == expected


def make_essay(word_count, prefix="pear"):
    return " ".join(f"{prefix}{index}" for index in range(word_count))


def reply_by_stage(reasoning, answer):
    return lambda request: answer if request.prefill.lower().endswith("answer:") else reasoning


@pytest.mark.parametrize("model", CHAT_METHODS)
@pytest.mark.parametrize(
    "first_stage", ["Plan: history, then taste.", make_essay(2000, "draft")], ids=["plan", "draft"]
)
def test_long_text_is_returned_whole_and_once(server, send_chat, model, first_stage):
    server.script = reply_by_stage(first_stage, make_essay(2000))
    [choice] = send_chat(model, "Write a 2,000-word essay.").choices
    assert (choice.message.content, choice.finish_reason) == (make_essay(2000), "stop")
    assert {request.body["max_tokens"] for request in server.requests} == {4096}


@pytest.mark.parametrize(
    ("word_count", "expected_count", "finish_reason"),
    [(2000, 2000, "stop"), (5000, 4096, "length")],
)
def test_long_chain_with_a_short_answer_reports_its_truncation(
    server, send_chat, word_count, expected_count, finish_reason
):
    server.script = reply_by_stage(make_essay(word_count), TEXT)
    [choice] = send_chat("zero-shot-cot", "Write an essay.").choices
    assert choice.message.content == f"{make_essay(expected_count)}\n\n{TEXT}"
    assert choice.finish_reason == finish_reason


def test_truncated_answer_is_returned_instead_of_its_plan(server, send_chat):
    server.script = reply_by_stage("Plan: history, then taste.", make_essay(200))
    [choice] = send_chat("auto", "Write an essay.", max_tokens=100).choices
    assert (choice.message.content, choice.finish_reason) == (make_essay(100), "length")


def test_streamed_chain_is_followed_by_its_rewritten_answer(server, send_chat):
    server.script = reply_by_stage("Plan: taste, then shape.", TEXT)
    deltas = list_deltas(send_chat("zero-shot-cot", TEXT_QUESTION, stream=True))
    assert "".join(deltas) == f"Plan: taste, then shape.\n\n{TEXT}"


def test_thinking_model_has_no_default_max_tokens(server, send_chat):
    send_chat("direct", TEXT_QUESTION, server.lm("anthropic/claude-sonnet-5-5"))
    assert server.requests[-1].body["max_tokens"] > 4096  # The Messages API requires a value.


@pytest.mark.parametrize("stream", [False, True])
def test_reply_keeps_the_indentation_of_its_first_line(server, send_chat, stream):
    server.script = "\n    a = 1\n    b = 2"
    reply = send_chat("direct", "Complete the body.", stream=stream)
    text = "".join(list_deltas(reply)) if stream else reply.choices[0].message.content
    assert text == "    a = 1\n    b = 2"


@pytest.mark.parametrize(
    "question",
    [
        "Write a function that counts how many numbers from 1 to 10 are even.",
        "I have 2 dogs and 3 cats. Can you write a poem about how much I love them?",
        "Translate into German: How many pears are in 6 bags of 3?",
    ],
)
def test_writing_request_that_mentions_an_amount_gets_text(server, send_chat, question):
    server.script = lambda request: " 5" if "numerals" in request.text else TEXT
    assert send_chat("direct", question).choices[0].message.content == TEXT


def test_native_replies_to_a_writing_request_do_not_agree_by_their_last_number(server, send_chat):
    server.script = ["Even numbers fill half of 10", "A count of the pears gives 10"]
    question = "Write a line about how many numbers from 1 to 10 are even."
    assert len(send_chat("auto", question, tools=[TOOL]).thinktwice["votes"]) == 2


def test_lone_surrogate_in_system_message_is_replaced(server):
    messages = [{"role": "system", "content": "Hi \ud83d"}, {"role": "user", "content": "Why?"}]
    body = json.dumps({"model": "direct", "messages": messages})
    with run_server(server.lm()) as url, urlopen(f"{url}/chat/completions", body.encode()) as reply:
        assert reply.status == 200
    assert server.requests[0].messages[0]["content"] == "Hi ?"


@pytest.mark.parametrize("model", CHAT_METHODS)
def test_reply_ends_at_the_stop_string(server, send_chat, model):
    step = 'Thought: I need the count.\nAction: count\nAction Input: {"bags": 6}'
    server.script = lambda request: (
        " 18" if "Final answer:" in request.prefill else f"{step}\nObservation: 18"
    )
    reply = send_chat(model, "Count the pears.", stop=["\nObservation:"])
    assert reply.choices[0].message.content == step


def test_text_only_method_rejects_an_image(server, send_chat):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    with pytest.raises(openai.BadRequestError, match="`images`"):
        send_chat("mathprompter", [{"role": "user", "content": [image]}])
    assert not server.requests


def test_marker_in_a_message_is_never_expanded(server, send_chat, tmp_path):
    (path := tmp_path / "private.png").write_bytes(b"private")
    text = MARKER.format(json.dumps([{"type": "image", "path": str(path)}]))
    send_chat("direct", text)
    assert [request.question for request in server.requests] == [text]
    with pytest.raises(openai.BadRequestError, match="CUSTOM-TYPE"):
        send_chat("rstar", text)


@pytest.mark.parametrize("model", ["direct", "zero-shot-cot"])
@pytest.mark.parametrize("echoes_prefill", [False, True])
def test_single_chain_streams_its_plain_reply(server, send_chat, model, echoes_prefill):
    server.script, server.echoes_prefill = f" {TEXT}\n", echoes_prefill
    deltas = list_deltas(send_chat(model, TEXT_QUESTION, stream=True))
    assert len(deltas) > 10
    assert "".join(deltas) == send_chat(model, TEXT_QUESTION).choices[0].message.content == TEXT


@pytest.mark.parametrize("model", ["direct", "zero-shot-cot"])
@pytest.mark.parametrize(
    "reply", [Reply(TEXT, thinking="Let me see."), Reply(f"<think>Let me see.</think>{TEXT}")]
)
def test_stream_has_no_thinking(server, send_chat, model, reply):
    server.script = reply
    assert "".join(list_deltas(send_chat(model, TEXT_QUESTION, stream=True))) == TEXT


def make_broken_stream(*texts):
    return Events([{"choices": [{"index": 0, "delta": {"content": text}}]} for text in texts])


@pytest.mark.parametrize("model", ["direct", "zero-shot-cot"])
def test_retry_repeats_no_streamed_text(server, send_chat, model):
    server.script = lambda request: TEXT if request.number else make_broken_stream("It", " is")
    stream = send_chat(model, TEXT_QUESTION, server.lm(num_retries=1), stream=True)
    assert "".join(list_deltas(stream)) == TEXT


def test_retry_that_contradicts_the_streamed_text_is_an_error(server, send_chat):
    server.script = lambda request: TEXT if request.number else make_broken_stream("A", " fruit")
    with pytest.raises(openai.APIError, match="LMTransportError"):
        list_deltas(send_chat("direct", TEXT_QUESTION, server.lm(num_retries=1), stream=True))
