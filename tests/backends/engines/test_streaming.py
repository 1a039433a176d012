"""An incomplete stream is a failure on every engine and API, and is never cached."""

from dataclasses import dataclass, field

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, call_with_lm
from tests.scripted_server import Events, Reply
from thinktwice.backends import capabilities
from thinktwice.backends.capabilities import get_capabilities

ERROR_MESSAGE = "The engine is overloaded."
CHAT_USAGE = {"prompt_tokens": 9, "completion_tokens": 5, "total_tokens": 14}


def make_chunk(content=None, finish_reason=None):
    delta = {} if content is None else {"content": content}
    choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
    return {"id": "1", "object": "chat.completion.chunk", "model": "m", "choices": [choice]}


def make_candidate(text, **fields):
    candidate = {"content": {"role": "model", "parts": [{"text": text}]}, **fields}
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 9}}


def make_block_delta(text):
    return {
        "type": "content_block_delta",
        "index": 0,
        "delta": {"type": "text_delta", "text": text},
    }


@dataclass
class Api:
    """`start` ends with "The answer is 1", and `end` adds "8." and finishes the stream."""

    start: list
    end: list
    silent_endings: list
    error_endings: list
    settings: dict = field(default_factory=dict)


CHAT = Api(
    [make_chunk("The answer is 1")],
    [make_chunk("8."), make_chunk(finish_reason="stop"), "[DONE]"],
    [[], ["[DONE]"], [{"choices": [], "usage": CHAT_USAGE}, "[DONE]"], ['{"choices": [{"del']],
    [
        [{"error": {"message": ERROR_MESSAGE, "type": "server_error"}}, "[DONE]"],
        [{"error": ERROR_MESSAGE, "error_type": "generation"}, "[DONE]"],
        [{"object": "error", "message": ERROR_MESSAGE, "code": 500}, "[DONE]"],
        [{"type": "error", "message": ERROR_MESSAGE}, make_chunk(finish_reason="stop"), "[DONE]"],
    ],
)
RESPONSES = Api(
    [
        {"type": "response.created", "response": {"id": "1", "error": None}},
        {"type": "response.output_text.delta", "output_index": 0, "delta": "The answer is 1"},
    ],
    [
        {"type": "response.output_text.delta", "output_index": 0, "delta": "8."},
        {"type": "response.completed", "response": {"id": "1", "status": "completed"}},
    ],
    [[], ["[DONE]"]],
    [
        [{"type": "error", "code": "server_error", "message": ERROR_MESSAGE}],
        [{"type": "response.failed", "response": {"error": {"message": ERROR_MESSAGE}}}, "[DONE]"],
    ],
    {"model_type": "responses"},
)
ANTHROPIC = Api(
    [
        {"type": "message_start", "message": {"id": "1", "model": "m"}},
        make_block_delta("The answer is 1"),
    ],
    [
        make_block_delta("8."),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}},
        {"type": "message_stop"},
    ],
    [[], [{"type": "message_stop"}]],
    [[{"type": "error", "error": {"type": "overloaded_error", "message": ERROR_MESSAGE}}]],
)
GEMINI = Api(
    [make_candidate("The answer is 1")],
    [make_candidate("8.", finishReason="STOP")],
    [[], [{"usageMetadata": {"promptTokenCount": 9}}]],
    [[{"error": {"code": 503, "status": "UNAVAILABLE", "message": ERROR_MESSAGE}}]],
)
APIS = {
    "hosted_vllm/m": CHAT,
    "deepseek/m": CHAT,
    "openai/gpt-4o-mini": RESPONSES,
    "anthropic/claude-sonnet-4-6": ANTHROPIC,
    "gemini/gemini-2.0-flash": GEMINI,
}
BROKEN_STREAMS = [
    (model, ending, cause)
    for model, api in APIS.items()
    for endings, cause in [(api.silent_endings, "stream"), (api.error_endings, ERROR_MESSAGE)]
    for ending in endings
]


@pytest.fixture(autouse=True)
def treat_server_as_provider(monkeypatch):
    monkeypatch.setattr(capabilities, "get_base_url", lambda lm: None)


def call_with_streaming(lm):
    """With a deadline, every provider's reply is streamed."""
    return call_with_lm(lm, tt.ZeroShotCoT(NUMBER, budget=tt.Budget(seconds=600)))


@pytest.mark.parametrize(("model", "ending", "cause"), BROKEN_STREAMS)
def test_incomplete_stream_raises_and_is_not_cached(server, model, ending, cause):
    api = APIS[model]
    lm = server.lm(model, **api.settings)
    server.script = Events(api.start + ending)
    with pytest.raises(dspy.LMError, match=cause):
        call_with_streaming(lm)
    server.script = Events(api.start + api.end)
    assert call_with_streaming(lm).answer == 18
    assert len(server.requests) == 2 and get_capabilities(lm).stream is not False


@pytest.mark.parametrize("ending", [["[DONE]"], CHAT.error_endings[1]])
def test_incomplete_batch_stream_contributes_no_votes(server, ending):
    broken_stream = Events(CHAT.start + ending)
    server.script = lambda request: broken_stream if "n" in request.body else "The answer is 18."
    lm = server.lm("openai/gpt-4o-mini", model_type="chat")
    assert call_with_lm(lm, tt.SelfConsistency(NUMBER)).votes == {18: 3}
    assert get_capabilities(lm).n


def test_incomplete_stream_is_retried_and_its_tokens_are_counted(server):
    server.script = [Events([*CHAT.start, "[DONE]"]), "The answer is 18."]
    prediction = call_with_lm(server.lm("deepseek/m", num_retries=1))
    assert prediction.answer == 18
    assert prediction.spent.estimated and prediction.spent.cancelled == 0
    assert prediction.spent.completion_tokens > server.completion_tokens


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        (
            Reply("The answer is 1", finish_reason="insufficient_system_resource"),
            "aborted the reply",
        ),
        (Reply("The answer is 1", finish_reason="error"), "aborted the reply"),
        (Reply(None, refusal="I cannot help."), "refused: I cannot help"),
    ],
)
def test_hosted_stream_preserves_finish_reason_and_refusal(server, reply, cause):
    server.script = reply
    with pytest.raises(dspy.LMError, match=cause):
        call_with_lm(server.lm("deepseek/m"))


def test_responses_api_refusal_raises(server):
    server.script = Reply(None, refusal="I cannot help.")
    with pytest.raises(dspy.LMError, match="refused: I cannot help"):
        call_with_lm(server.lm("openai/gpt-4o-mini"), tt.Direct("question -> answer"))


@pytest.mark.parametrize(
    "failure", [Events(CHAT.start), Events([]), {"error": {"message": ERROR_MESSAGE}}]
)
def test_streaming_stays_enabled_after_one_failure(server, failure):
    server.script = lambda request: failure if request.number == 5 else "The answer is 18."
    lm = server.lm("deepseek/m", cache=False, num_retries=1)
    assert [call_with_lm(lm).answer for _ in range(7)] == [18] * 7
    assert server.requests[-1].body.get("stream")


def test_streaming_is_disabled_if_server_ignores_it(server):
    server.streams, lm = False, server.lm("deepseek/m", cache=False)
    assert [call_with_lm(lm).answer for _ in range(2)] == [18, 18]
    assert [bool(request.body.get("stream")) for request in server.requests] == [True, False, False]
