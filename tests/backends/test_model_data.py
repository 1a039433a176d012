"""Hosted models get the requests that their model data permits."""

import json
import subprocess
import sys
from importlib.metadata import distribution

import openai
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, ROOT, call_with_lm
from tests.scripted_server import Failure, Reply
from thinktwice.backends import (
    CompletionOptions,
    Conversation,
    batching,
    capabilities,
    request_completion,
)
from thinktwice.core.event_loop import run_on_background_loop
from thinktwice.serving.server import run_server

TRIGGER, REPLY_TEXT = "Let's think step by step.", "The answer is 18."
LONG_THINKING_REPLY = Reply(REPLY_TEXT, hidden_tokens=2000)


@pytest.fixture(autouse=True)
def simulate_provider(server, monkeypatch):
    """Make the scripted server pass for each provider, and reject what the model rejects."""
    monkeypatch.setattr(capabilities, "get_base_url", lambda lm: None)
    server.simulates_provider = True


def read_chat_models(provider):
    path = distribution("litellm").locate_file(
        "litellm/model_prices_and_context_window_backup.json"
    )
    entries = json.loads(path.read_bytes())
    # An entry with a prefix inherits the flags of the one without.
    return {
        f"{provider}/{name.removeprefix('gemini/')}": entries.get(name.removeprefix("gemini/"), {})
        | entry
        for name, entry in entries.items()
        if entry.get("litellm_provider") == provider
        and entry.get("mode") in ("chat", "responses")
        and entry.get("deprecation_date", "9999") >= "2027"
        and (provider != "gemini" or name.startswith("gemini/"))
        and not name.startswith("openai/")  # a billing item
    }


def reasons_by_default(entry):
    if entry["litellm_provider"] == "anthropic":
        return bool(entry.get("thinking_always_on") or entry.get("thinking_on_by_default"))
    return bool(entry.get("supports_reasoning")) and entry.get("default_reasoning_effort") != "none"


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
def test_first_requests_suit_every_current_chat_model(server, provider):
    models, failures = read_chat_models(provider), {}
    assert len(models) > 15
    for model, entry in models.items():
        reasons, accepted_requests = reasons_by_default(entry), []

        def make_reply(request, reasons=reasons, accepted_requests=accepted_requests):
            accepted_requests.append(request)
            return LONG_THINKING_REPLY if reasons else REPLY_TEXT

        server.script = make_reply
        server.requests.clear()
        vote = call_with_lm(server.lm(model), tt.SelfConsistency(NUMBER, 2, stop="never"))
        checks = {
            "no refusal": vote.spent.requests == len({r.number for r in accepted_requests}),
            "no repetition": vote.spent.samples == vote.votes[18] == 2,
            "the trigger": {TRIGGER in r.text for r in accepted_requests} == {not reasons},
            "the temperature": entry.get("supports_sampling_params", True)
            or not any("temperature" in json.dumps(r.body) for r in accepted_requests),
        }
        if not all(checks.values()):
            failures[model] = [name for name, passed in checks.items() if not passed]
    assert failures == {}


def test_model_with_reasoning_off_by_default_gets_chain_of_thought(server):
    lm = server.lm("openai/gpt-5.4-mini")
    prediction = call_with_lm(lm, tt.ZeroShotCoT("question -> answer"))
    assert server.requests[0].question == f"{QUESTION}\n\n{TRIGGER}"
    assert prediction.reasoning.startswith(REPLY_TEXT)


def test_always_thinking_model_uses_one_request_per_sample(server):
    server.script = LONG_THINKING_REPLY
    vote = call_with_lm(server.lm("anthropic/claude-sonnet-5-5"), tt.SelfConsistency(NUMBER))
    assert (vote.votes, vote.spent.requests) == ({18: 3}, 3)


@pytest.mark.parametrize("model", ["claude-sonnet-5-5", "claude-unreleased-9"])
def test_endpoint_returns_content_after_long_thinking(server, model):
    server.script, server.simulates_provider = LONG_THINKING_REPLY, False
    with (
        run_server(server.lm(f"anthropic/{model}"), ()) as address,
        openai.OpenAI(base_url=address, api_key="k", max_retries=0) as client,
    ):
        messages = [{"role": "user", "content": QUESTION}]
        reply = client.chat.completions.create(model="self-consistency", messages=messages)
    assert (reply.choices[0].message.content, len(server.requests)) == (REPLY_TEXT, 3)


@pytest.mark.parametrize("model", ["openai/gpt-5.6", "gemini/gemini-2.5-flash-lite"])
def test_guess_is_corrected_once_and_thinking_is_never_truncated(server, model):
    server.script = [REPLY_TEXT, REPLY_TEXT, LONG_THINKING_REPLY, REPLY_TEXT, REPLY_TEXT]
    lm = server.lm(model, cache=False)
    assert [call_with_lm(lm).spent.requests for _ in range(5)] == [1] * 5
    assert [TRIGGER in r.text for r in server.requests] == [False, True, True, False, False]


def test_documented_thinking_is_not_corrected_by_easy_prompt(server):
    lm = server.lm("anthropic/claude-sonnet-5-5", cache=False)
    assert [call_with_lm(lm).answer for _ in range(2)] == [18, 18]
    assert not any(TRIGGER in request.text for request in server.requests)


def test_unlisted_model_is_learned_from_replies(server):
    rejection = Failure(400, "`temperature` is deprecated for this model.")
    server.simulates_provider = False
    server.script = lambda r: rejection if "temperature" in r.body else LONG_THINKING_REPLY
    lm = server.lm("anthropic/successor", cache=False)
    assert [call_with_lm(lm).spent.requests for _ in range(2)] == [2, 1]
    assert TRIGGER not in server.requests[-1].text


@pytest.mark.parametrize(
    ("model", "may_think"),
    [
        ("openrouter/deepseek/deepseek-r1", True),
        ("openrouter/qwen/qwen3-8b:free", True),
        ("groq/qwen/qwen3-32b", True),
        ("together_ai/openai/gpt-oss-20b", True),
        ("openrouter/meta-llama/llama-3.3-70b-instruct", False),
    ],
)
def test_weights_that_reason_at_another_provider_get_no_token_limit(server, model, may_think):
    server.script, server.simulates_provider = REPLY_TEXT, False
    call_with_lm(server.lm(model))
    (request,) = server.requests
    assert request.body.keys().isdisjoint({"max_tokens", "max_completion_tokens"}) == may_think


def test_samples_with_thinking_setting_of_module_share_one_request(server, monkeypatch):
    monkeypatch.setattr(batching, "BATCH_WINDOW_SECONDS", 0.5)  # for a busy machine
    server.script, server.simulates_provider = REPLY_TEXT, False
    vote = tt.SelfConsistency(NUMBER, 8, stop="never", reasoning_effort="none")
    assert call_with_lm(server.lm("together_ai/scripted"), vote).votes == {18: 8}
    assert [request.body.get("n") for request in server.requests] == [8]


@pytest.mark.parametrize("on_module", [False, True])
@pytest.mark.parametrize(
    ("model", "effort", "has_trigger"),
    [
        ("openai/gpt-5.4-mini", "low", False),
        ("openai/gpt-5.6", "none", True),
        ("openai/gpt-5.4-mini", "off", True),
        ("anthropic/claude-haiku-4-5", "low", False),
    ],
)
def test_reasoning_effort_overrides_model_data(server, model, effort, has_trigger, on_module):
    settings = {"reasoning_effort": effort}
    lm = server.lm(model, **({} if on_module else settings))
    server.script = REPLY_TEXT if has_trigger else LONG_THINKING_REPLY
    vote = call_with_lm(lm, tt.SelfConsistency(NUMBER, **(settings if on_module else {})))
    assert (vote.spent.requests, len(lm.history)) == (3, 3)
    for request in server.requests:
        assert (TRIGGER in request.text) == ("temperature" in request.body) == has_trigger


def test_thinking_that_continues_despite_the_setting_is_not_truncated(server):
    server.script = LONG_THINKING_REPLY
    prediction = call_with_lm(server.lm("anthropic/claude-sonnet-5", reasoning_effort="none"))
    assert (prediction.spent.requests, TRIGGER in server.requests[0].text) == (1, True)


def test_reasoning_effort_of_one_module_does_not_change_the_model(server):
    server.script, lm = [LONG_THINKING_REPLY, REPLY_TEXT], server.lm("openai/gpt-5.4-mini")
    call_with_lm(lm, tt.ZeroShotCoT(NUMBER, reasoning_effort="low"))
    call_with_lm(lm)
    assert [TRIGGER in request.text for request in server.requests] == [False, True]


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("openai/gpt-5.4-mini", {"model_type": "responses"}),
        ("openai/gpt-5.4-mini", {"model_type": "chat"}),
        ("openai/gpt-5.6", {"reasoning_effort": "none"}),
        ("openai/gpt-4.1-mini", {}),
        ("gemini/gemini-2.5-flash", {"reasoning_effort": "none"}),
    ],
)
def test_twenty_top_logprobs_reach_completion(server, model, settings):
    probabilities = {chr(ord("A") + index): 0.5 ** (index + 1) for index in range(20)}
    server.script = Reply("A", [("A", probabilities)])
    options = CompletionOptions(max_tokens=1, top_logprobs=20)
    completion = run_on_background_loop(
        request_completion(server.lm(model, **settings), Conversation("Which?"), options, {})
    )
    assert dict(completion.get_top_tokens(0)) == pytest.approx(probabilities)


@pytest.mark.parametrize("model", ["openai/gpt-5.6", "gemini/gemini-3.5-flash"])
def test_missing_logprobs_raise_before_any_request(server, model):
    with pytest.raises(tt.UnsupportedBackendError, match="logprobs"):
        call_with_lm(server.lm(model), tt.SelfConsistency(NUMBER, weight="delta"))
    assert server.requests == []


OFFLINE_CHECK = """
import sys, dspy, thinktwice as tt
from dspy.clients import model_metadata
for name in ("Qwen3-8B", "openai/my-model"):
    with dspy.context(lm=tt.load_lm(name, api_base=sys.argv[1], cache=False)):
        assert tt.ZeroShotCoT("question -> answer: int")(question="?").answer == 18
assert "litellm.main" not in sys.modules and model_metadata._data is None
"""


def test_self_hosted_model_neither_imports_litellm_nor_downloads_model_data(other_server):
    subprocess.run([sys.executable, "-c", OFFLINE_CHECK, other_server.url], cwd=ROOT, check=True)
    assert len(other_server.requests) == 2
