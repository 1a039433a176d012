"""The requirements of thinktwice on a real server. No test asserts on generated text.

pytest tests/conformance --model NAME --api-base URL [--chat-template FILE ...]
pytest tests/conformance --model PROVIDER/NAME [--max-cost DOLLARS]
"""

from contextlib import suppress
from pathlib import Path

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, call_with_lm
from thinktwice.backends import (
    CompletionOptions,
    Conversation,
    get_capabilities,
    is_thinking_model,
    request_completion,
)
from thinktwice.backends.capabilities import get_capabilities_with_sources
from thinktwice.cli.diagnosis import diagnose_model
from thinktwice.core.event_loop import run_on_background_loop
from thinktwice.core.thinking import mentions_tag
from thinktwice.programs import METHODS, build_method

pytestmark = pytest.mark.real_model

COUNTING_PROMPT = Conversation("Count from one to two hundred in words, separated by commas.")
HOSTED_SETTINGS = {
    "self-consistency": {"samples": 3},
    "rstar": {"rollouts": 1, "depth": 2, "votes": 1},
}
NO_COT_DECODING = "CoT-decoding needs both prefill and logprobs, which most hosted APIs lack."


@pytest.fixture
def non_thinking_lm(lm):
    if get_capabilities(lm).thinks:
        pytest.skip("A thinking model takes no prefill.")
    return lm


def get_prediction_or_error(module, question=QUESTION):
    """A small model may give no answer, and the error still has its chains and usage."""
    try:
        return module(question=question)
    except tt.NoAnswerError as error:
        return error


@pytest.mark.self_hosted_only(NO_COT_DECODING)
def test_server_supports_every_method(non_thinking_lm):
    assert not any(diagnose_model(non_thinking_lm).methods.values())


@pytest.mark.parametrize("name", METHODS)
def test_every_method_runs_within_its_budget(lm, name, is_hosted):
    if is_hosted and name == "cot-decoding":
        pytest.skip(NO_COT_DECODING)
    thinking = get_capabilities(lm).thinks
    tokens = 20_000 if thinking else 600
    settings = HOSTED_SETTINGS.get(name, {}) if is_hosted else {}
    signature = "question -> answer" if name == "execution-vote" else NUMBER
    module = build_method(name, signature, tokens=tokens, **settings)
    if thinking and name == "cot-decoding":
        with pytest.raises(tt.UnsupportedBackendError, match="thinks first"):
            module(question=QUESTION)
        return
    result = get_prediction_or_error(module, "What is 2 + 3?")
    assert result.chains and not any(chain.failure for chain in result.chains)
    assert 0 < result.spent.completion_tokens <= tokens


@pytest.mark.self_hosted_only("Most hosted APIs take no prefill.")
def test_prefill_is_continued_and_not_repeated(non_thinking_lm):
    options = CompletionOptions(
        prefill_text="one, two, three, four, five, six,", request=None, max_tokens=6
    )
    text = run_on_background_loop(
        request_completion(non_thinking_lm, COUNTING_PROMPT, options, {})
    ).text
    assert text.split()[0].strip(",") == "seven"


@pytest.mark.self_hosted_only(NO_COT_DECODING)
def test_decoding_paths_differ_and_tokens_match_text(non_thinking_lm):
    chains = get_prediction_or_error(
        tt.CoTDecoding(NUMBER, k=4, stop_early=False, max_tokens=40)
    ).chains
    distinct_chains = [chain for chain in chains if chain.error != "It repeats another path."]
    assert len({chain.text.strip() for chain in distinct_chains}) == len(distinct_chains) > 1
    for chain in distinct_chains:
        joined_tokens = "".join(chain.text[token.start : token.end] for token in chain.tokens)
        assert joined_tokens.strip() == chain.text.strip()
        assert all(0 <= token.margin <= 1 for token in chain.tokens)


def test_hosted_model_matches_its_model_data(lm, is_hosted):
    if not is_hosted:
        pytest.skip("The capabilities of a self-hosted model are discovered.")
    spent = get_prediction_or_error(tt.SelfConsistency(NUMBER, 2, stop="never")).spent
    assert spent.cost > 0 and not spent.estimated
    sources = get_capabilities_with_sources(lm)
    assert {name: why for name, (_, why) in sources.items() if why.startswith("learned")} == {}


def test_stream_delivers_complete_reply_and_usage(lm):
    chunks = []
    completion = run_on_background_loop(
        request_completion(
            lm,
            Conversation("Count to twenty in words."),
            CompletionOptions(on_text=chunks.append),
            {},
        )
    )
    assert len(chunks) > 1 and chunks[-1].strip().endswith(completion.text.strip())
    assert lm.history[-1]["usage"]["completion_tokens"] > 1


@pytest.mark.self_hosted_only("A provider bills a cancelled request, and takes no ignore_eos.")
def test_server_responds_after_cancelled_request(load_model):
    endless_lm = load_model(max_tokens=1500, extra_body={"ignore_eos": True})
    run_on_background_loop(is_thinking_model(endless_lm))
    with dspy.context(lm=endless_lm):
        vote = tt.SelfConsistency(NUMBER, budget=tt.Budget(seconds=0.5))
        assert get_prediction_or_error(vote, COUNTING_PROMPT.question).spent.cancelled > 0
    assert run_on_background_loop(
        request_completion(load_model(max_tokens=4), COUNTING_PROMPT, CompletionOptions(), {})
    ).truncated


@pytest.mark.self_hosted_only("--max-cost would lower max_tokens before it is sent.")
def test_max_tokens_above_context_length_succeeds(load_model):
    options = CompletionOptions(stop=(",", ".", "\n"))
    assert run_on_background_loop(
        request_completion(load_model(max_tokens=10**7), Conversation("Say hello."), options, {})
    ).text


@pytest.mark.self_hosted_only("A prompt of a hosted model's context length can cost dollars.")
def test_prompt_above_context_length_raises_with_fix(lm, request):
    word_count = request.config.getoption("--context") + 100
    with pytest.raises(dspy.LMError) as raised:
        tt.Direct(NUMBER)(question="pear " * word_count)
    assert "Shorten the input" in tt.backends.format_error(raised.value)


def test_schema_constrains_reply(lm):
    if not get_capabilities(lm).can_constrain_reply:
        pytest.skip("No schema is sent to this model.")
    schema = {
        "type": "object",
        "properties": {"n": {"type": "integer", "enum": [7]}},
        "required": ["n"],
    }
    options = CompletionOptions(schema={**schema, "additionalProperties": False}, prefill=False)
    assert (
        "".join(
            run_on_background_loop(
                request_completion(lm, COUNTING_PROMPT, options, {})
            ).text.split()
        )
        == '{"n":7}'
    )


@pytest.mark.self_hosted_only("A provider may hide thinking, and never mixes it into the text.")
def test_thinking_is_separated_from_reply(lm):
    if not get_capabilities(lm).thinks:
        pytest.skip("This model does not think.")
    (chain,) = get_prediction_or_error(tt.ZeroShotCoT(NUMBER), "What is 2 + 3?").chains
    assert chain.thinking and chain.text and not mentions_tag(chain.text + chain.thinking)


@pytest.mark.self_hosted_only("A hosted model has a fixed chat template.")
def test_methods_run_with_other_chat_template(load_model, chat_template):
    lm = load_model(
        max_tokens=24, extra_body={"chat_template": Path(chat_template).read_text("utf-8")}
    )
    with dspy.context(lm=lm):
        assert not any(
            chain.failure for chain in get_prediction_or_error(tt.ZeroShotCoT(NUMBER)).chains
        )
    with suppress(tt.UnsupportedBackendError, tt.NoAnswerError):
        prediction = call_with_lm(lm, tt.CoTDecoding(NUMBER, k=5, stop_early=False))
        texts = [chain.text.strip() for chain in prediction.chains if chain.answered]
        assert len({*texts}) == len(texts)
