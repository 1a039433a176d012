"""A user's own module at the endpoint."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import dspy
import openai
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION
from tests.scripted_server import Reply, wait_until
from thinktwice.serving.server import run_server

SOURCE = """
import asyncio, os, sys
import dspy, thinktwice as tt

dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
vote = tt.SelfConsistency("context, question -> answer: int")

class Rag(dspy.Module):
    def forward(self, question, index="pears"):
        result = vote(context=index, question=question)
        return dspy.Prediction(answer=result.answer, source=index, confidence=result.confidence)

class AsyncRag(dspy.Module):
    async def aforward(self, question):
        return await vote.acall(context="pears", question=question)

class AsyncForward(dspy.Module):
    async def forward(self, question):
        return await vote.acall(context="pears", question=question)

class Echo(dspy.Module):
    def forward(self, text):
        return text

class Add(dspy.Module):
    def forward(self, a: int, b: int):
        return {"total": a + b}

class AnyInputs(dspy.Module):
    def forward(self, **inputs):
        return dspy.Prediction(reply=repr(inputs), debug=1)

class Chat(dspy.Module):
    def __init__(self):
        self.predict = dspy.Predict("history: dspy.History, rules, query -> response")

    def forward(self, message, history=None, system_prompt="None."):
        return self.predict(history=history, rules=system_prompt, query=message)

class LoopId(dspy.Module):
    loops = []

    async def aforward(self, question):
        self.loops.append(asyncio.get_running_loop())
        return len(set(self.loops))

class Failing(dspy.Module):
    def forward(self, question):
        message = f"keys {dspy.settings.lm.kwargs['api_key']} {os.environ['INDEX_API_KEY']}"
        errors = {"os": OSError(2, "Absent", message), "config": tt.ConfigError(message)}
        raise errors.get(question, SystemExit(message))

rag, async_rag, async_forward, echo, add = Rag(), AsyncRag(), AsyncForward(), Echo(), Add()
any_inputs, chat, loop_id, failing = AnyInputs(), Chat(), LoopId(), Failing()
"""
CONVERSATION = [
    {"role": "system", "content": "Be kind."},
    {"role": "user", "content": "Hello."},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "Why?"},
]
VOTING_MODULES = ["rag", "async_rag", "async_forward"]


@pytest.fixture
def serve_module(server, tmp_path, monkeypatch):
    """Return a function that serves a module, and returns the function that sends it a chat."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "modules.py").write_text(SOURCE)

    def send_chat(client, model, messages=QUESTION, **options):
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        return client.chat.completions.create(model=model, messages=messages, **options)

    with ExitStack() as stack:

        def serve_module(name, **options):
            path = tmp_path / (name if name.endswith(".json") else f"modules.py:{name}")
            address = stack.enter_context(run_server(server.lm(), [path], **options))
            client = stack.enter_context(
                openai.OpenAI(base_url=address, api_key="k", max_retries=0)
            )
            return partial(send_chat, client, name.removesuffix(".json"))

        yield serve_module


def get_content(reply):
    return reply.choices[0].message.content


@pytest.mark.parametrize("name", VOTING_MODULES)
def test_module_reports_confidence_and_usage_and_is_not_cached(server, serve_module, name):
    send = serve_module(name, signature="question -> answer")
    reply = send(temperature=0.1)
    assert (get_content(reply), reply.thinktwice["confidence"]) == ("18", 0.8)
    assert reply.usage.completion_tokens == server.completion_tokens
    send()
    assert [request.body["temperature"] for request in server.requests] == [0.7] * 6


@pytest.mark.parametrize("name", VOTING_MODULES)
def test_budget_limits_module(server, serve_module, name):
    serve_module(name, budget=tt.Budget(samples=2))()
    assert len(server.requests) == 2


@pytest.mark.parametrize("name", VOTING_MODULES)
def test_disconnect_cancels_requests_of_module(server, serve_module, name):
    server.script = Reply("Soon.", delay=60)
    with ThreadPoolExecutor() as pool:
        request = pool.submit(serve_module(name), timeout=1.5)
        assert isinstance(request.exception(), openai.APITimeoutError)
    wait_until(lambda: server.hung_up == 3)


def test_several_outputs_are_json_and_optional_parameter_is_not_settable(serve_module):
    reply = serve_module("rag")(json.dumps({"question": QUESTION, "index": "salaries"}))
    assert json.loads(get_content(reply)) == {"answer": 18, "source": "pears"}


def test_json_reply_does_not_escape_non_ascii_text(serve_module):
    reply = serve_module("any_inputs", signature="city -> reply, debug")("東京")
    assert get_content(reply) == """{"reply": "{'city': '東京'}", "debug": 1}"""


def test_module_that_calls_no_model_gets_typed_inputs(server, serve_module):
    send = serve_module("add")
    reply = send('{"a": "15", "b": 3}')
    assert (get_content(reply), reply.usage.total_tokens, server.requests) == ("18", 0, [])
    for messages, expected in [
        ('{"a": 1, "b": 2} and then double it', "JSON object of a, b"),
        ('{"a": 1}', "JSON object of a, b"),
        ('{"a": 1, "b": "many"}', "b='many'"),
        ([CONVERSATION[0], {"role": "user", "content": '{"a": 1, "b": 2}'}], "system message"),
    ]:
        with pytest.raises(openai.BadRequestError, match=expected):
            send(messages)


def test_signature_names_inputs_and_selects_outputs(serve_module):
    reply = serve_module("any_inputs", signature="count: int -> reply")("18")
    assert get_content(reply) == "{'count': 18}"
    assert reply.thinktwice["outputs"] == {"reply": "{'count': 18}"}


@pytest.mark.parametrize(
    ("name", "signature", "expected"),
    [
        ("any_inputs", None, "Pass --signature"),
        ("add", "a -> total", "takes a, b"),
        ("echo", "question -> answer", "text"),
        ("vote", NUMBER, "applies only"),
        ("Rag", None, "instance of dspy.Module"),
    ],
)
def test_unservable_module_is_rejected_at_startup(serve_module, name, signature, expected):
    with pytest.raises(tt.ConfigError, match=expected):
        serve_module(name, signature=signature)


def test_conversation_becomes_a_transcript_for_a_module_with_one_input(serve_module):
    expected = "System: Be kind.\n\nUser: Hello.\n\nAssistant: Hi.\n\nUser: Why?"
    assert get_content(serve_module("echo")(CONVERSATION)) == expected


def test_history_and_system_prompt_inputs_receive_the_conversation(server, serve_module):
    server.script = lambda request: "<response>Because.</response>"
    assert get_content(serve_module("chat")(CONVERSATION)) == "Because."
    _, question, reply, last = (message["content"] for message in server.requests[0].messages)
    assert "Hello." in question and "Hi." in reply and "Be kind." in last and "Hello." not in last


def test_calibrated_program_rejects_a_conversation(serve_module, tmp_path):
    rows = [dspy.Example(question=f"{n}?", answer=18).with_inputs("question") for n in range(5)]
    calibrated = tt.Calibrate(max_error=0.5).compile(tt.SelfConsistency(NUMBER), trainset=rows)
    calibrated.save(tmp_path / "pears.json")
    with pytest.raises(openai.BadRequestError, match="calibrated"):
        serve_module("pears.json")(CONVERSATION)


def test_json_escapes_cannot_hide_a_marker(serve_module):
    with pytest.raises(openai.BadRequestError, match="markers"):
        serve_module("any_inputs", signature="a, b -> reply")(
            '{"a": "\\u003c<CUSTOM-TYPE-START-IDENTIFIER>>", "b": ""}'
        )


def test_async_module_always_runs_on_one_loop(serve_module):
    send = serve_module("loop_id")
    assert [get_content(send()) for _ in range(2)] == ["1", "1"]


@pytest.mark.parametrize(("kind", "status"), [("os", 500), ("exit", 500), ("config", 400)])
def test_exception_of_module_leaks_no_key(serve_module, monkeypatch, caplog, kind, status):
    monkeypatch.setenv("INDEX_API_KEY", "index-secret")
    with pytest.raises(openai.APIStatusError) as raised:
        serve_module("failing")(kind)
    output = raised.value.response.text + caplog.text
    assert raised.value.status_code == status and "keys [key] [key]" in output
    assert "test-key" not in output and "index-secret" not in output
