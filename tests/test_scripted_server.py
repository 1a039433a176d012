"""Other tests trust the scripted server, so OpenAI's own client checks it here."""

import json
import math
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import openai
import pytest

from tests.scripted_server import Events, Failure, Reply, wait_until

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hello there"}]}


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=server.url, api_key="test-key", max_retries=0) as made:
        yield made


@pytest.fixture
def connection(server):
    with closing(HTTPConnection(urlsplit(server.url).netloc, timeout=10)) as made:
        yield made


def post_chat(connection, **settings):
    connection.request("POST", "/v1/chat/completions", json.dumps({**CHAT, **settings}))


def test_stream_accumulates_to_the_unstreamed_reply(server, client):
    server.script = Reply("It is 18.", thinking="Six threes.")
    parameters = {**CHAT, "n": 2, "logprobs": True, "top_logprobs": 2}
    plain = client.chat.completions.create(**parameters)
    with client.chat.completions.stream(
        **parameters, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert streamed.usage == plain.usage
    assert server.completion_tokens == 2 * plain.usage.completion_tokens == 16
    for choice, expected in zip(streamed.choices, plain.choices, strict=True):
        assert (choice.index, choice.finish_reason) == (expected.index, "stop")
        assert choice.message.content == "It is 18."
        assert choice.message.reasoning_content == "Six threes."
        assert choice.logprobs == expected.logprobs


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_text_completion_streams(server, client):
    server.logprobs = "arrays"
    stream = client.completions.create(model="m", prompt="A", max_tokens=2, logprobs=1, stream=True)
    first, second, last = (chunk.choices[0] for chunk in stream)
    assert (first.text, second.text, last.finish_reason) == ("The", " answer", "length")
    assert second.logprobs.token_logprobs == [math.log(0.9)]


def test_refusal_is_sent_in_its_own_field(server, client):
    server.script = Reply(None, refusal="I can't.", finish_reason="content_filter")
    [plain] = client.chat.completions.create(**CHAT).choices
    assert (plain.message.content, plain.message.refusal) == (None, "I can't.")
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**CHAT, stream=True)]
    assert "".join(chunk.delta.refusal or "" for chunk in chunks) == "I can't."
    assert all(chunk.delta.content is None for chunk in chunks)
    assert chunks[-1].finish_reason == plain.finish_reason == "content_filter"


def test_raw_events_and_then_plain_replies_on_one_connection(server, connection):
    server.script = [Events([{"type": "ping"}, {"a": 1}, "[DONE]"]), {"a": 2}, "Three"]
    server.streams = False
    bodies = []
    for _ in server.script:
        post_chat(connection, stream=True)
        bodies.append(connection.getresponse().read().decode())
    assert bodies[0] == 'event: ping\ndata: {"type": "ping"}\n\ndata: {"a": 1}\n\ndata: [DONE]\n\n'
    assert json.loads(bodies[1]) == {"a": 2}
    assert json.loads(bodies[2])["choices"][0]["message"]["content"] == "Three"


@pytest.mark.parametrize("stream", [False, True])
def test_disconnection_ends_generation(server, connection, stream):
    server.script, server.token_delay = "word " * 5000, 0.01
    post_chat(connection, stream=stream)
    wait_until(lambda: server.completion_tokens)
    connection.close()
    wait_until(lambda: not server.in_flight)
    assert server.hung_up == 1
    assert server.completion_tokens < 5000


def test_server_at_max_in_flight_returns_429(server, client, connection):
    server.script = [Reply("Slow", delay=60), Failure(503, retry_after=7)]
    server.max_in_flight, server.retry_after = 1, 2
    post_chat(connection)
    wait_until(lambda: server.in_flight)
    with pytest.raises(openai.RateLimitError) as refused:
        client.chat.completions.create(**CHAT)
    connection.close()
    wait_until(lambda: server.hung_up)
    with pytest.raises(openai.InternalServerError) as failed:
        client.chat.completions.create(**CHAT)
    assert [e.value.response.headers["Retry-After"] for e in (refused, failed)] == ["2", "7"]
    assert (server.refused, server.peak_in_flight, server.completion_tokens) == (1, 1, 0)


def test_closing_ends_a_waiting_request(server, connection):
    server.delay = 60
    post_chat(connection)
    wait_until(lambda: server.in_flight)
    server.close()
    with pytest.raises(ConnectionError):
        connection.getresponse()
    assert (server.in_flight, server.hung_up) == (0, 0)


def test_wait_until_raises_on_timeout():
    with pytest.raises(AssertionError, match="still false"):
        wait_until(lambda: False, seconds=0)
