"""The default and the inferred capabilities of each provider, against the scripted server."""

import time
import traceback

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, call_with_lm, reply_with_correct_answer
from tests.scripted_server import Failure, Reply
from thinktwice.backends import capabilities
from thinktwice.backends.capabilities import get_capabilities


@pytest.mark.parametrize("model", ["hosted_vllm/m", "openai/m", "ollama_chat/m", "lm_studio/m"])
def test_self_hosted_prefill_sends_continuation_flags(server, model):
    server.script = reply_with_correct_answer
    assert call_with_lm(server.lm(model), tt.CoTDecoding(NUMBER)).answer == 18
    probe, path, *_ = (request.body for request in server.requests)
    assert "continue_final_message" not in probe
    assert (path["continue_final_message"], path["add_generation_prompt"]) == (True, False)


def test_litellm_engine_sends_continuation_flags(server):
    server.script = reply_with_correct_answer
    assert call_with_lm(server.lm(engine="litellm"), tt.CoTDecoding(NUMBER)).answer == 18
    assert server.requests[-1].body["continue_final_message"]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("temperature", "`temperature` is deprecated for this model."),
        ("seed", "Unknown parameter: 'seed'."),
        ("continue_final_message", "Extra inputs are not permitted: continue_final_message"),
    ],
)
def test_rejected_setting_is_omitted_from_later_requests(server, setting, message):
    server.script = lambda request: (
        Failure(400, message) if setting in request.body else reply_with_correct_answer(request)
    )
    lm = server.lm(seed=1, cache=False)
    assert call_with_lm(lm, tt.SelfConsistency(NUMBER)).votes == {18: 3}
    assert call_with_lm(lm, tt.SelfConsistency(NUMBER)).spent.requests == 3


def test_top_logprobs_is_lowered_after_rejection(server):
    rejection = Failure(400, "top_logprobs must be at most 5.")
    server.script = lambda request: (
        rejection if request.body["top_logprobs"] > 5 else reply_with_correct_answer(request)
    )
    assert call_with_lm(server.lm(), tt.CoTDecoding(NUMBER)).answer == 18
    server.script = Failure(400, "Logprobs is not enabled for this model.")
    with pytest.raises(tt.UnsupportedBackendError, match="logprobs"):
        call_with_lm(server.lm("hosted_vllm/another"), tt.CoTDecoding(NUMBER))


@pytest.fixture
def make_openai_lm(server, monkeypatch):
    """Make the scripted server pass for OpenAI's API."""
    monkeypatch.setattr(capabilities, "get_base_url", lambda lm: None)
    server.script = reply_with_correct_answer
    return lambda model, **settings: server.lm(model, model_type="chat", **settings)


def test_openai_receives_trigger_in_question(server, make_openai_lm):
    prediction = call_with_lm(make_openai_lm("openai/gpt-4o-mini"), tt.ZeroShotCoT(NUMBER))
    assert server.requests[0].messages[-1]["content"] == f"{QUESTION}\n\nLet's think step by step."
    assert prediction.spent.cost > 0
    with pytest.raises(tt.UnsupportedBackendError, match="prefill"):
        call_with_lm(make_openai_lm("openai/gpt-4o-mini"), tt.CoTDecoding(NUMBER))
    assert len(server.requests) == 1


@pytest.mark.parametrize("module", [tt.SelfConsistency, tt.RStar])
def test_openai_reasoning_models_receive_no_max_tokens_temperature_or_stop(
    server, make_openai_lm, module
):
    assert call_with_lm(make_openai_lm("openai/gpt-5-mini"), module(NUMBER)).answer == 18
    sent_fields = {name for request in server.requests for name in request.body}
    assert sent_fields == {"model", "messages", "stream", "stream_options"}


def test_anthropic_supports_votes_but_not_logprobs(server):
    lm = server.lm("anthropic/claude-sonnet-4-6")
    assert call_with_lm(lm, tt.SelfConsistency(NUMBER)).spent.completion_tokens == 15
    with pytest.raises(tt.UnsupportedBackendError, match="logprobs"):
        call_with_lm(lm, tt.CoTDecoding(NUMBER))
    assert [(request.path, request.prefill) for request in server.requests] == [
        ("/v1/messages", "")
    ] * 3


def test_gemini_supports_votes_and_missing_logprobs_raise(server):
    server.logprobs = "none"
    lm = server.lm("gemini/gemini-2.0-flash")
    assert call_with_lm(lm, tt.SelfConsistency(NUMBER)).votes == {18: 3}
    with pytest.raises(tt.UnsupportedBackendError, match="logprobs"):
        call_with_lm(lm, tt.CoTDecoding(NUMBER))


@pytest.mark.parametrize(
    "provider", ["deepseek", "groq", "together_ai", "fireworks_ai", "openrouter", "mistral"]
)
def test_other_hosted_providers_receive_no_prefill(server, provider):
    assert call_with_lm(server.lm(f"{provider}/m"), tt.SelfConsistency(NUMBER)).answer == 18
    assert not any(request.prefill for request in server.requests)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": "hosted_vllm/Qwen/Qwen3-8B"},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": True}}},
    ],
)
def test_thinking_model_receives_no_prefill_or_max_tokens(server, settings):
    server.script = "<think>Maybe the answer is 9.</think>The answer is 18."
    prediction = call_with_lm(server.lm(**settings), tt.ZeroShotCoT(NUMBER))
    assert prediction.answer == 18 and "Maybe" in prediction.reasoning
    assert not server.requests[0].prefill and "max_tokens" not in server.requests[0].body


def test_thinking_is_detected_in_truncated_reply(server):
    truncated_reply = Reply("", truncated=True, thinking="Hmm")
    server.script = lambda request: (
        truncated_reply
        if "max_tokens" in request.body
        else Reply("The answer is 18.", thinking="Hmm")
    )
    assert call_with_lm(server.lm(), tt.ZeroShotCoT(NUMBER)).answer == 18


def test_rate_limit_is_retried(server):
    server.script = [Failure(429), Failure(429), " The answer is 18."]
    assert call_with_lm(server.lm(num_retries=2), tt.ZeroShotCoT(NUMBER)).answer == 18


def test_timeout_loses_no_finished_chain(server):
    def make_reply(request):
        time.sleep(1.5 * (request.number == 0))
        return " The answer is 18."

    server.script = make_reply
    assert call_with_lm(server.lm(timeout=1), tt.SelfConsistency(NUMBER)).votes == {18: 3}


def test_dummy_lm_supports_votes():
    lm = dspy.utils.DummyLM([{"answer": "18"}] * 9, adapter=dspy.XMLAdapter())
    assert call_with_lm(lm, tt.SelfConsistency(NUMBER)).votes == {18: 3}


@pytest.mark.parametrize(
    "message", ["temperature: range: 0..1", "Bad: {'temperature': 0.7, 'role': 'assistant'}"]
)
def test_unrelated_rejection_changes_no_capability(server, message):
    server.script = Failure(400, message)
    with pytest.raises(dspy.LMInvalidRequestError):
        call_with_lm(server.lm(), tt.ZeroShotCoT(NUMBER))
    server.script = reply_with_correct_answer
    call_with_lm(server.lm(), tt.ZeroShotCoT(NUMBER))
    assert server.requests[0].body == server.requests[1].body


def test_persistent_rejection_raises_after_one_adaptation(server):
    server.script = Failure(400, "Unknown field add_generation_prompt.")
    with pytest.raises(dspy.LMInvalidRequestError):
        call_with_lm(server.lm(extra_body={"add_generation_prompt": True}), tt.ZeroShotCoT(NUMBER))
    assert len(server.requests) == 2


def test_code_methods_run_if_server_ignores_prefill(server):
    server.script, server.ignores_prefill = reply_with_correct_answer, True
    assert call_with_lm(server.lm(), tt.ProgramOfThought(NUMBER)).answer == 18
    assert call_with_lm(server.lm(), tt.MathPrompter(NUMBER)).checked


def test_ollama_base_model_uses_raw_route(server):
    server.script = {"response": " The answer is 18.", "eval_count": 5, "prompt_eval_count": 9}
    prediction = call_with_lm(server.lm("ollama_chat/m", model_type="text"), tt.ZeroShotCoT(NUMBER))
    assert (prediction.answer, prediction.spent.completion_tokens) == (18, 5)
    assert (server.requests[0].path, server.requests[0].body["raw"]) == ("/api/generate", True)


def test_error_redacts_api_key(server):
    server.script = Failure(401, "Incorrect key: sk-very-secret")
    with pytest.raises(dspy.LMAuthError) as raised:
        call_with_lm(server.lm(api_key="sk-very-secret"), tt.ZeroShotCoT(NUMBER))
    assert "very-secret" not in "".join(traceback.format_exception(raised.value, limit=0))


def test_error_redacts_key_from_header(server):
    server.script = Failure(401, "Incorrect key: sk-very-secret")
    lm = server.lm(extra_headers={"X-Gateway": "Bearer sk-very-secret"})
    with pytest.raises(dspy.LMAuthError) as raised:
        call_with_lm(lm)
    assert "very-secret" not in "".join(traceback.format_exception(raised.value, limit=0))


@pytest.mark.parametrize(
    "reply", ["Models end with `</think>`. The answer is 18.", "The answer is 18. See </think>."]
)
def test_quoted_think_tag_changes_no_capability(server, caplog, reply):
    server.script, lm = reply, server.lm(cache=False)
    assert [call_with_lm(lm).answer for _ in range(2)] == [18, 18]
    assert server.requests[0].body == server.requests[1].body
    assert not caplog.records


def test_capability_update_is_logged_and_user_setting_is_preserved(server, caplog):
    server.script = "<think>Hmm.</think>The answer is 18."
    for overrides in ({"thinks": False}, {}):
        lm = tt.load_lm("m", api_base=server.url, cache=False, capabilities=overrides)
        call_with_lm(lm), call_with_lm(lm)
    assert [bool(request.prefill) for request in server.requests] == [True, True, True, False]
    assert caplog.messages == [
        "hosted_vllm/m: thinks is now True, because a reply began with its thinking."
    ]


@pytest.mark.parametrize(
    ("host", "is_self_hosted"),
    [
        ("myopenai.com", True),
        ("gpu.eastus.cloudapp.azure.com", True),
        ("x.openai.azure.com", False),
    ],
)
def test_only_openai_hosts_are_detected_as_openai(host, is_self_hosted):
    lm = dspy.LM("openai/qwen", api_base=f"https://{host}/v1")
    assert get_capabilities(lm).self_hosted == is_self_hosted
