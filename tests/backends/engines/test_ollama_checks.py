"""What Ollama discards without an error: parts of a prompt, and settings."""

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, call_with_lm
from tests.scripted_server import Failure
from thinktwice.backends import format_error


@pytest.fixture(autouse=True)
def set_context_length(server):
    server.ollama_context = 1024


@pytest.mark.parametrize("num_keep", [None, 0, 5, 300, 1023])
@pytest.mark.parametrize("stream", [False, True])
def test_truncated_prompt_raises(server, num_keep, stream):
    server.ollama_num_keep = num_keep
    lm = tt.load_lm("ollama_chat/scripted", api_base=server.url, capabilities={"stream": stream})
    assert call_with_lm(lm, question="pear " * 900).answer == 18
    with pytest.raises(dspy.ContextWindowExceededError, match="OLLAMA_CONTEXT_LENGTH"):
        call_with_lm(lm, question="pear " * 1100)


@pytest.mark.parametrize("model_type", ["chat", "text"])
def test_truncated_prompt_raises_under_another_prefix(server, model_type):
    server.ollama_num_keep = 4
    with pytest.raises(dspy.ContextWindowExceededError, match="1024 tokens"):
        call_with_lm(server.lm(model_type=model_type), question="pear " * 1100)


def test_whole_prompt_with_the_length_of_a_truncated_one_is_answered(server):
    lm = server.lm("ollama_chat/scripted", cache=False)
    call_with_lm(lm, question="pear " * 600)
    prompt_tokens = min(request.usage.input_tokens for request in server.requests[-2:])
    server.ollama_num_keep = 2 * prompt_tokens - server.ollama_context
    assert call_with_lm(lm, question="pear " * 600).spent.prompt_tokens == prompt_tokens


def test_prompt_below_half_the_context_takes_one_request(server):
    call_with_lm(server.lm("ollama_chat/scripted"), question="pear " * 400)
    assert sum("pear" in request.text for request in server.requests) == 1


def test_reply_that_overruns_the_context_is_not_an_answer(server):
    server.script = "word " * 300 + "The answer is 18."
    with pytest.raises(dspy.LMProviderError, match="above OLLAMA_CONTEXT_LENGTH=1024"):
        call_with_lm(server.lm("ollama_chat/scripted"), question="pear " * 900)
    assert sum("pear" in request.text for request in server.requests) == 2  # one is the probe


@pytest.mark.parametrize(
    "message",
    [
        "the input length exceeds the context length",
        "the prompt is longer than the context length currently available to the model",
    ],
)
def test_own_overflow_error_has_the_fix(server, message):
    server.script = Failure(400, message)
    with pytest.raises(dspy.LMError) as raised:
        call_with_lm(server.lm("ollama_chat/scripted"))
    assert "Shorten the input" in format_error(raised.value)


def test_ignored_settings_are_reported_once(server, caplog):
    lm = server.lm("ollama_chat/scripted", top_k=20, extra_body={"repetition_penalty": 1.1})
    assert call_with_lm(lm, tt.SelfConsistency(NUMBER)).answer == 18
    assert caplog.text.count("ignores top_k=20. Add `PARAMETER top_k 20`") == 1
    assert caplog.text.count("`PARAMETER repeat_penalty 1.1`") == 1


def test_base_model_sends_top_k_and_disables_truncation(server):
    server.script = {"response": " The answer is 18.", "eval_count": 5, "prompt_eval_count": 9}
    call_with_lm(server.lm("ollama_chat/scripted", model_type="text", top_k=20))
    body = server.requests[0].body
    assert (body["options"]["top_k"], body["truncate"], body["shift"]) == (20, False, False)
