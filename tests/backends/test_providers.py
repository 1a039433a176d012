"""The errors and response formats of real servers. The error messages are verbatim."""

import math
import subprocess
import sys
from shutil import copytree, ignore_patterns

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, ROOT, call_with_lm, reply_with_correct_answer
from tests.scripted_server import Events, Failure, Reply

SGLANG_OVERFLOW = Failure(
    400,
    "Requested token count exceeds the model's maximum context length. You requested a total of "
    "1100 tokens: 76 tokens from the input messages and 1024 tokens for the completion.",
    flat=True,
)
VLLM_OVERFLOW = Failure(
    400, "max_tokens=20000 cannot be greater than max_model_len=max_total_tokens=2048."
)


@pytest.mark.parametrize("rejection", [SGLANG_OVERFLOW, VLLM_OVERFLOW])
@pytest.mark.parametrize("model", ["hosted_vllm/m", "hosted_vllm/Qwen3-8B"])
def test_max_tokens_above_context_length_is_omitted(server, rejection, model):
    server.script = lambda request: (
        rejection if request.body.get("max_tokens") else reply_with_correct_answer(request)
    )
    assert (
        call_with_lm(
            server.lm(model), tt.ZeroShotCoT(NUMBER, budget=tt.Budget(tokens=20000))
        ).answer
        == 18
    )


def test_unnested_error_body_keeps_its_message(server):
    server.script = SGLANG_OVERFLOW
    with pytest.raises(dspy.LMError, match="You requested a total of 1100"):
        call_with_lm(server.lm())


def test_model_prefix_is_sent_if_server_requires_it(server):
    not_found = Failure(404, "The model `gpt-oss-20b` does not exist.")
    server.script = lambda request: (
        reply_with_correct_answer(request)
        if request.body["model"] == "openai/gpt-oss-20b"
        else not_found
    )
    assert call_with_lm(tt.load_lm("openai/gpt-oss-20b", api_base=server.url)).answer == 18


@pytest.mark.parametrize("use_load_lm", [True, False])
def test_openai_gateway_receives_no_prefill_and_is_priced(server, use_load_lm):
    model = "openai/gpt-4o-mini"
    prediction = call_with_lm(
        tt.load_lm(model, api_base=server.url) if use_load_lm else server.lm(model)
    )
    (request,) = server.requests
    assert prediction.spent.cost > 0 and not request.prefill and "max_tokens" not in request.body


def test_gateway_with_custom_model_name_receives_max_completion_tokens(server):
    def make_reply(request):
        if "continue_final_message" in request.body:
            return Failure(400, "Unknown parameter: 'continue_final_message'.")
        if "max_tokens" in request.body:
            return Failure(400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens'.")
        return reply_with_correct_answer(request)

    server.script = make_reply
    assert call_with_lm(server.lm("openai/company-default")).answer == 18
    assert server.requests[-1].body["max_completion_tokens"] == 1024


def test_self_hosted_server_with_openai_model_name_is_detected(server):
    server.script, server.owned_by = reply_with_correct_answer, "vllm"
    assert call_with_lm(server.lm("openai/gpt-4o"), tt.CoTDecoding(NUMBER)).answer == 18


def test_prefill_is_disabled_if_template_cannot_continue(server):
    rejection = Failure(
        400,
        "Qwen4 native chat encoding does not support continuing a final message. "
        "(parameter=continue_final_message)",
    )
    server.script = lambda request: (
        rejection
        if "continue_final_message" in request.body
        else reply_with_correct_answer(request)
    )
    assert call_with_lm(server.lm()).answer == 18
    assert [bool(request.prefill) for request in server.requests] == [True, False]


def test_user_stop_strings_take_precedence(server):
    server.script, stops = " The answer is 18.\nQ: More? The answer is 7.", ["w0", "x0", "y0", "z0"]
    assert call_with_lm(server.lm(model_type="text", stop=stops)).answer == 18
    assert server.requests[0].body["stop"] == stops


def test_temperature_scaled_logprobs_raise_with_fix(server):
    server.owned_by, weighted = "sglang", tt.SelfConsistency(NUMBER, weight="delta")
    with pytest.raises(tt.UnsupportedBackendError, match="SGLANG_RETURN_ORIGINAL_LOGPROB"):
        call_with_lm(server.lm(), weighted)
    raw_logprobs_lm = tt.load_lm("m", api_base=server.url, capabilities={"raw_logprobs": True})
    assert call_with_lm(raw_logprobs_lm, weighted).answer == 18


@pytest.mark.parametrize("samples", [1, 3])
def test_together_receives_logprobs_as_count(server, samples):
    server.logprobs = "arrays"
    prediction = call_with_lm(
        server.lm("together_ai/m"), tt.SelfConsistency(NUMBER, samples, weight="delta")
    )
    assert prediction.votes == pytest.approx({18: 0.85 * samples})
    assert server.requests[0].body["logprobs"] == 2 and len(server.requests) == 1


def test_openrouter_reported_cost_is_used(server):
    choice = {"index": 0, "finish_reason": "stop", "delta": {"content": "The answer is 18."}}
    usage = {"prompt_tokens": 9, "completion_tokens": 5, "total_tokens": 14, "cost": 0.0021}
    common_fields = {"id": "1", "object": "chat.completion.chunk", "created": 1, "model": "m"}
    server.script = Events(
        [
            {**common_fields, "choices": [choice]},
            {**common_fields, "choices": [], "usage": usage},
            "[DONE]",
        ]
    )
    assert call_with_lm(server.lm("openrouter/some/model")).spent.cost == 0.0021


def test_logprobs_requested_by_lm_reach_chain(server):
    server.script = Reply("The answer is 18.")
    (chain,) = call_with_lm(server.lm(logprobs=True, top_logprobs=2)).chains
    assert chain.delta == pytest.approx(0.85) and chain.tokens[0].logprob == math.log(0.9)


@pytest.mark.parametrize("model", ["ollama_chat/scripted", "hosted_vllm/scripted"])
def test_ollama_truncated_prompt_raises(server, model):
    server.ollama_context = 1024
    assert (
        call_with_lm(server.lm(model), tt.ZeroShotCoT(NUMBER), question="pear " * 900).answer == 18
    )
    with pytest.raises(dspy.ContextWindowExceededError, match="OLLAMA_CONTEXT_LENGTH"):
        call_with_lm(server.lm(model), tt.ZeroShotCoT(NUMBER), question="pear " * 1100)


def test_ollama_dropped_demos_raise(server):
    server.ollama_context = 1024
    module, lm = tt.ZeroShotCoT(NUMBER), server.lm("ollama_chat/scripted")
    demo = dspy.Example(question="pear " * 400, reasoning="We count them.", answer=400)
    for predictor in module.predictors():
        predictor.demos = [demo] * 2
    assert call_with_lm(lm, module, question="Few pears?").answer == 18
    with pytest.raises(dspy.ContextWindowExceededError, match="OLLAMA_CONTEXT_LENGTH"):
        call_with_lm(lm, module, question="pear " * 400)


NEW_PROVIDER_FILE = """
from thinktwice.backends.providers.base import Capabilities, Provider

PROVIDERS = [
    Provider(("acme",), Capabilities(top_logprobs=3), error_patterns={"context_overflow": "2 long"})
]
"""
NEW_PROVIDER_CHECK = """
from thinktwice.backends import get_capabilities, is_overflow, load_lm
assert get_capabilities(load_lm("acme/m")).top_logprobs == 3
assert is_overflow(Exception("The input is 2 long."))
"""


def test_provider_is_added_with_one_file(tmp_path):
    package = copytree(
        ROOT / "thinktwice", tmp_path / "thinktwice", ignore=ignore_patterns("*.pyc")
    )
    (package / "backends" / "providers" / "acme.py").write_text(NEW_PROVIDER_FILE)
    subprocess.run([sys.executable, "-c", NEW_PROVIDER_CHECK], cwd=tmp_path, check=True)
