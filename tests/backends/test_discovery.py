"""Detecting thinking models, and sending them no prefill, `max_tokens` or `stop`."""

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, call_with_lm
from tests.scripted_server import Failure, Reply

THINKING_TEXT = "Maybe the answer is 7. Wait, " * 4
REPLY_TEXT = "The answer is 18."
THINKING_FORMATS = {
    "a reasoning parser": Reply(REPLY_TEXT, thinking=THINKING_TEXT),
    "tags": f"<think>\n{THINKING_TEXT}\n</think>\n\n{REPLY_TEXT}",
    "opened by the template": f"{THINKING_TEXT}\n</think>\n\n{REPLY_TEXT}",
    "closed on the same line": f"{THINKING_TEXT.strip()}</think>{REPLY_TEXT}",
    "Mistral's": f"[THINK]{THINKING_TEXT}[/THINK]{REPLY_TEXT}",
    "Seed's": f"<seed:think>{THINKING_TEXT}</seed:think>{REPLY_TEXT}",
    "channels": f"analysis{THINKING_TEXT}assistantfinal{REPLY_TEXT}",
}


@pytest.mark.parametrize("format_name", THINKING_FORMATS)
def test_probe_detects_thinking_and_disables_prefill(server, format_name):
    server.owned_by = "vllm"
    server.script = lambda request: (
        " The answer is 7." if request.prefill else THINKING_FORMATS[format_name]
    )
    prediction = tt.ZeroShotCoT(NUMBER)(question=QUESTION)
    (chain,) = prediction.chains
    assert (prediction.answer, chain.text, chain.thinking.strip()) == (
        18,
        REPLY_TEXT,
        THINKING_TEXT.strip(),
    )
    assert not any(request.prefill for request in server.requests)
    assert "max_tokens" not in server.requests[-1].body


def test_probe_runs_once_and_overrides_model_name(server):
    server.owned_by = "vllm"
    lm = server.lm("hosted_vllm/Qwen3-8B", cache=False)
    for _ in range(2):
        assert call_with_lm(lm, tt.SelfConsistency(NUMBER)).votes == {18: 3}
    assert [bool(request.prefill) for request in server.requests] == [False] + [True] * 6


@pytest.mark.parametrize("owner", ["vllm", "vllm-frontend-rs", "sglang"])
def test_self_hosted_server_is_probed(server, owner):
    server.owned_by = owner
    server.script = lambda r: " The answer is 7." if r.prefill else THINKING_FORMATS["tags"]
    assert call_with_lm(server.lm()).answer == 18


@pytest.mark.parametrize("owner", [None, "vllm"])
@pytest.mark.parametrize(
    "settings",
    [
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"extra_body": {"enable_thinking": False}},
        {"extra_body": {"thinking": {"type": "disabled"}}},
        {"extra_body": {"reasoning": {"enabled": False}}},
        {"reasoning_effort": "none"},
        {"capabilities": {"thinks": False}},
    ],
)
def test_reply_with_thinking_does_not_override_disabled_thinking(server, settings, owner):
    server.owned_by, server.script = owner, [THINKING_FORMATS["tags"], REPLY_TEXT]
    lm = tt.load_lm("Qwen3-8B", api_base=server.url, cache=False, **settings)
    assert [call_with_lm(lm).answer for _ in range(2)] == [18, 18]
    first, second = server.requests
    assert second.prefill == "Let's think step by step." and first.body == second.body


def test_reply_without_thinking_does_not_override_enabled_thinking(server):
    lm = server.lm(cache=False, extra_body={"chat_template_kwargs": {"thinking": True}})
    assert [call_with_lm(lm).answer for _ in range(2)] == [18, 18]
    assert not any("step by step" in request.text for request in server.requests)


def test_reply_without_thinking_corrects_guess_for_unidentified_server(server):
    lm = server.lm("hosted_vllm/Qwen3-8B", cache=False)
    assert [call_with_lm(lm).answer for _ in range(2)] == [18, 18]
    assert [bool(request.prefill) for request in server.requests] == [False, True]


@pytest.mark.parametrize("model", ["groq/renamed", "openai/behind-a-gateway"])
def test_hidden_thinking_removes_max_tokens(server, model):
    def has_token_limit(request):
        return "max_tokens" in request.body or "max_completion_tokens" in request.body

    def make_reply(request):
        is_limited = has_token_limit(request)
        message = {"role": "assistant", "content": "" if is_limited else REPLY_TEXT}
        choice = {
            "index": 0,
            "message": message,
            "finish_reason": "length" if is_limited else "stop",
        }
        usage = {"prompt_tokens": 9, "completion_tokens": 1024, "total_tokens": 1033}
        usage["completion_tokens_details"] = {"reasoning_tokens": 1019}
        return {"id": "1", "created": 1, "model": "m", "choices": [choice], "usage": usage}

    server.script = make_reply
    lm = server.lm(model, cache=False)
    assert [call_with_lm(lm).answer for _ in range(2)] == [18, 18]
    assert sum(map(has_token_limit, server.requests)) == 1


@pytest.mark.parametrize(
    "truncated_reply",
    [Reply(THINKING_TEXT, truncated=True), Reply("", thinking=THINKING_TEXT, truncated=True)],
)
def test_draft_in_truncated_thinking_is_not_an_answer(server, truncated_reply):
    server.script = truncated_reply
    with pytest.raises(tt.NoAnswerError, match="thinking reached the token limit"):
        call_with_lm(server.lm("hosted_vllm/Qwen3-8B", max_tokens=500))
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "reply", [f"<think>Six threes. {REPLY_TEXT}", Reply("", thinking=REPLY_TEXT)]
)
def test_reply_that_ends_inside_thinking_is_parsed(server, reply):
    server.script = reply
    assert call_with_lm(server.lm("hosted_vllm/Qwen3-8B"), tt.SelfConsistency(NUMBER)).votes == {
        18: 3
    }
    assert len(server.requests) == 3


def test_auto_on_record_uses_one_request_per_sample(server):
    server.script = Reply('{"count": 18, "fruit": "pear"}', thinking=THINKING_TEXT)
    with dspy.context(lm=server.lm("hosted_vllm/Qwen3-8B")):
        prediction = tt.programs.Auto("question -> count: int, fruit")(question=QUESTION)
    assert (prediction.count, prediction.reasoning.strip()) == (18, THINKING_TEXT.strip())
    assert [request.body["temperature"] for request in server.requests] == [0.7] * 3


def test_failed_probe_is_repeated(server):
    server.owned_by, lm = "vllm", server.lm()
    server.script = Failure(503)
    with pytest.raises(dspy.LMServerError):
        call_with_lm(lm)
    server.script = lambda request: (
        " The answer is 7." if request.prefill else THINKING_FORMATS["tags"]
    )
    assert call_with_lm(lm).answer == 18


def test_probe_without_answer_implies_thinking(server):
    server.owned_by = "vllm"
    long_thinking = " ".join(f"Maybe {n * n}?" for n in range(400))
    server.script = f"{long_thinking}</think>{REPLY_TEXT}"
    assert call_with_lm(server.lm()).answer == 18


def test_explicit_thinking_setting_skips_probe(server):
    server.owned_by = "vllm"
    call_with_lm(server.lm(extra_body={"chat_template_kwargs": {"enable_thinking": True}}))
    assert [request.prefill for request in server.requests] == [""]


def test_reply_can_quote_tag_after_separate_thinking(server):
    reply_text = "Strip everything up to the `</think>` tag."
    server.script = Reply(reply_text, thinking=THINKING_TEXT)
    assert (
        call_with_lm(server.lm("hosted_vllm/Qwen3-8B"), tt.Direct("question -> answer")).answer
        == reply_text
    )


def test_user_stop_strings_apply_to_reply_and_not_thinking(server):
    server.script = f"<think>{THINKING_TEXT}\n\nNo.</think>{REPLY_TEXT}\n\nThe answer is 9."
    assert call_with_lm(server.lm("hosted_vllm/Qwen3-8B", stop=["\n\n"])).answer == 18
