"""Other tests trust the scripted APIs, so the providers' own SDK types and DSPy check them here."""

import json
import math
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from urllib.parse import urlsplit

import anthropic
import dspy
import openai
import pytest
from dspy import lm15
from google import genai
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.scripted_server import Failure, Reply

MESSAGES = [{"role": "user", "content": "Hello there"}]
MODELS = ["openai/gpt-4.1", "anthropic/claude-sonnet-4-6", "gemini/gemini-2.5-flash"]
TOOL_CALLS = [("add", {"a": 1}), ("negate", {"b": 2})]
REPLIES = {
    "text": Reply("It is 18."),
    "thinking": Reply("It is 18.", thinking="Six threes.", hidden_tokens=2),
    "hidden": Reply("It is 18.", hidden_tokens=2),
    "tools": Reply("Adding.", tool_calls=TOOL_CALLS),
    "truncated": Reply("It is", truncated=True),
    "refusal": Reply(None, refusal="I can't.", finish_reason="content_filter"),
}


@dataclass
class Route:
    path: str
    body: dict
    response_type: object
    event_type: object


ROUTES = {
    "chat": Route(
        "/v1/chat/completions",
        {"model": "m", "messages": MESSAGES, "logprobs": True, "top_logprobs": 2},
        ChatCompletion,
        ChatCompletionChunk,
    ),
    "responses": Route(
        "/v1/responses",
        {
            "model": "m",
            "input": MESSAGES,
            "reasoning": {"summary": "auto"},
            "include": ["message.output_text.logprobs"],
            "top_logprobs": 2,
        },
        Response,
        ResponseStreamEvent,
    ),
    "messages": Route(
        "/v1/messages",
        {"model": "m", "messages": MESSAGES, "max_tokens": 100},
        anthropic.types.Message,
        anthropic.types.RawMessageStreamEvent,
    ),
    "gemini": Route(
        "/v1/models/m:generateContent",
        {
            "contents": [{"role": "user", "parts": [{"text": "Hello there"}]}],
            "generationConfig": {
                "thinkingConfig": {"includeThoughts": True},
                "responseLogprobs": True,
                "logprobs": 2,
            },
        },
        genai.types.GenerateContentResponse,
        genai.types.GenerateContentResponse,
    ),
}


def post_json(server, path, body):
    with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=10)) as connection:
        connection.request("POST", path, json.dumps(body))
        return connection.getresponse().read().decode()


def get_root_url(server):
    return server.url.removesuffix("/v1")


def make_request(lm, **config):
    messages = (lm15.Message.user("Hello there"),)
    return lm15.Request(lm.model, messages, system="Be brief.", config=lm15.Config(**config))


@pytest.mark.filterwarnings("error::UserWarning")  # google-genai warns of an unknown enum value
@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_responses_and_events_validate_against_sdk_types(server, route, reply):
    server.script = reply
    TypeAdapter(route.response_type).validate_json(post_json(server, route.path, route.body))
    path = route.path.replace(":generateContent", ":streamGenerateContent?alt=sse")
    lines = post_json(server, path, {**route.body, "stream": True}).splitlines()
    events = [line.removeprefix("data: ") for line in lines if line.startswith("data: {")]
    adapter = TypeAdapter(route.event_type)
    assert len([adapter.validate_json(event) for event in events]) > 2


@pytest.mark.parametrize("reply", REPLIES.values(), ids=REPLIES)
def test_anthropic_sdk_accumulates_the_unstreamed_message(server, reply):
    server.script = reply
    with anthropic.Anthropic(base_url=get_root_url(server), api_key="test-key") as client:
        expected = client.messages.create(**ROUTES["messages"].body)
        with client.messages.stream(**ROUTES["messages"].body) as stream:
            message = stream.get_final_message()
    assert message.to_dict(exclude_none=True) == expected.to_dict(exclude_none=True)


def test_openai_sdk_accumulates_the_response(server):
    server.script = Reply("It is 18.", thinking="Six threes.", tool_calls=TOOL_CALLS)
    with (
        openai.OpenAI(base_url=server.url, api_key="test-key") as client,
        client.responses.stream(**ROUTES["responses"].body) as stream,
    ):
        snapshots = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        response = stream.get_final_response()
    assert snapshots[-1] == response.output_text == "It is 18."
    assert [item.type for item in response.output] == [
        "reasoning",
        "message",
        *["function_call"] * 2,
    ]


def test_each_sdk_parses_its_error(server):
    server.script = Failure(400, "No such parameter.", param="n")
    options = {"api_key": "test-key", "base_url": get_root_url(server)}
    with openai.OpenAI(**options) as client, pytest.raises(openai.BadRequestError) as raised:
        client.responses.create(**ROUTES["responses"].body)
    assert openai.types.ErrorObject.model_validate(raised.value.body).param == "n"
    with (
        anthropic.Anthropic(**options) as client,
        pytest.raises(anthropic.APIStatusError) as raised,
    ):
        client.messages.create(**ROUTES["messages"].body)
    error = anthropic.types.ErrorResponse.model_validate(raised.value.body).error
    assert (error.type, error.message) == ("invalid_request_error", "No such parameter.")
    with (
        genai.Client(api_key="test-key", http_options={"base_url": options["base_url"]}) as client,
        pytest.raises(genai.errors.ClientError) as raised,
    ):
        client.models.generate_content(model="m", contents="Hello there")
    assert (raised.value.status, raised.value.message) == ("INVALID_ARGUMENT", "No such parameter.")
    assert [request.key for request in server.requests] == ["test-key"] * 3


@pytest.mark.parametrize("model", MODELS)
def test_one_script_drives_every_native_engine(server, model):
    server.script = lambda request: Reply(
        request.question, thinking="Six threes.", tool_calls=TOOL_CALLS
    )
    lm = server.lm(model, engine="lm15")
    schema = {"type": "object", "properties": {}, "additionalProperties": False}
    response_format = {"type": "json_schema", "name": "answer", "schema": schema}
    response = lm(make_request(lm, response_format=response_format))
    assert response.message.parts_of(lm15.TextPart)[0].text == "Hello there"
    assert [(call.name, call.input) for call in response.tool_calls] == TOOL_CALLS
    [request] = server.requests
    assert (request.text, request.schema) == ("Be brief.\nHello there", schema)
    assert response.usage.input_tokens == request.usage.input_tokens
    assert response.usage.reasoning_tokens == request.usage.reasoning_tokens == 3


@pytest.mark.parametrize("model", MODELS)
def test_reasoning_counts_against_max_tokens(server, model):
    server.script = Reply("It is 18.", hidden_tokens=18)
    lm = server.lm(model, engine="lm15")
    response = lm(make_request(lm, max_tokens=20))
    assert (response.text, response.finish_reason) == ("It is", "length")


@pytest.mark.parametrize("model", ["openai/gpt-4.1", "gemini/gemini-2.5-flash"])
def test_logprobs_reach_dspy(server, model):
    server.script = Reply("7", [("7", {"7": 0.6, "8": 0.3, "9": 0.1})])
    lm = server.lm(model, engine="lm15")
    [token] = lm(make_request(lm, logprobs=2)).logprobs
    assert [(t.token, t.logprob) for t in token.top] == [("7", math.log(0.6)), ("8", math.log(0.3))]


@pytest.mark.parametrize("model", MODELS)
def test_rate_limit_reaches_dspy(server, model):
    server.script = Failure(429, "Slow down.")
    with pytest.raises(dspy.LMRateLimitError, match="Slow down"):
        server.lm(model, engine="lm15")("Hello there")
