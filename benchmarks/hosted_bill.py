"""The bill and the latency of eight samples on a document of 20,000 tokens.

python -m benchmarks.hosted_bill

The provider is the scripted server, with the documented caching rules and LiteLLM's prices. Every
library gets replies of the same length, and runs once on a short question before it is measured.
"""

import asyncio
import os
import time
from contextlib import closing
from functools import partial

import dspy
import its_hub

import thinktwice as tt
from benchmarks import SIGNATURE
from tests.scripted_server import Reply, ScriptedServer, split_tokens

SAMPLE_COUNT = 8
DOCUMENT_TOKENS = 20_000
REPLY_TOKENS = 300
TIME_TO_FIRST_TOKEN_SECONDS = 2
SECONDS_PER_TOKEN = 0.01
SENTENCE = " A crate holds 14 pears, and a basket holds 9 plums."
QUESTION = "How many pears are in two crates?"
MODELS = {
    "anthropic/claude-sonnet-5-5": "auto",
    "anthropic/claude-haiku-4-5": "auto",
    "openai/gpt-5.6": "responses",
    "openai/gpt-5.4-mini": "responses",
}


def repeat_sentence(token_count):
    return SENTENCE * (token_count // len(split_tokens(SENTENCE)))


def reply_in_requested_format(request):
    reasoning, answer = repeat_sentence(REPLY_TOKENS), "<answer>\n28\n</answer>"
    if "<plan>" in request.text:
        return f"<plan>\n{reasoning}\n</plan>\n{answer}"
    if "<answer>" in request.text:
        return Reply(answer, thinking=reasoning)
    return f"{reasoning}\nThe answer is 28."


def run_thinktwice(server, question):
    return tt.SelfConsistency(SIGNATURE, SAMPLE_COUNT, stop="never")(question=question).answer


def run_stock_with_n(server, question):
    prediction = dspy.ChainOfThought(SIGNATURE, n=SAMPLE_COUNT)(question=question)
    return dspy.majority(prediction, normalize=str, field="answer").answer


def run_stock_in_parallel(server, question):
    module = dspy.ChainOfThought(SIGNATURE)
    examples = [dspy.Example(question=question).with_inputs("question")] * SAMPLE_COUNT
    predictions = module.batch(examples, num_threads=SAMPLE_COUNT, disable_progress_bar=True)
    return dspy.majority(predictions, normalize=str, field="answer").answer


def run_its_hub(server, question):
    """its-hub implements only OpenAI's chat API, and detects it by "openai" in the URL."""
    url, name = server.url.replace("/v1", "/openai/v1"), dspy.settings.lm.model.partition("/")[2]
    vote = its_hub.SelfConsistency(lambda text: text.split()[-1])

    async def run_vote():
        async with its_hub.OpenAICompatibleLanguageModel(url, "test-key", name) as lm:
            return await vote.ainfer(lm, f"{question}\n\nThink step by step.", SAMPLE_COUNT)

    return float(asyncio.run(run_vote())["content"].split()[-1])


LIBRARIES = {
    "thinktwice": run_thinktwice,
    "DSPy, batch of 8": run_stock_in_parallel,
    "DSPy, n=8": run_stock_with_n,
    "its-hub": run_its_hub,
}


def measure_library(model, run_library):
    """Return the dollars, the seconds and the number of requests for one document."""
    with closing(ScriptedServer(reply_in_requested_format, simulates_provider=True)) as server:
        answer_question = partial(run_library, server)
        with dspy.context(lm=server.lm(model, model_type=MODELS[model], cache=False)):
            answer_question(QUESTION)
            server.time_to_first_token = TIME_TO_FIRST_TOKEN_SECONDS
            server.token_delay = SECONDS_PER_TOKEN
            server.requests.clear()
            initial_cost, start_time = server.cost, time.perf_counter()
            answer = answer_question(f"{repeat_sentence(DOCUMENT_TOKENS)}\n{QUESTION}")
            seconds = time.perf_counter() - start_time
        assert answer == 28
        return server.cost - initial_cost, seconds, len(server.requests)


def print_comparison(model):
    results = {}
    for name, run_library in LIBRARIES.items():
        try:
            results[name] = measure_library(model, run_library)
        except dspy.LMInvalidRequestError as error:
            print(f" | {model} | {name} | rejected: {error} |")
    our_cost, our_seconds, _ = results["thinktwice"]
    for name, (cost, seconds, request_count) in results.items():
        extra_latency = (our_seconds - seconds) / TIME_TO_FIRST_TOKEN_SECONDS
        cells = [model, name, request_count, f"${cost:.4f}", f"{our_cost / cost:.3f}"]
        print("", *cells, f"{seconds:.2f}", f"{extra_latency:+.2f}", "", sep=" | ", flush=True)


if __name__ == "__main__":
    os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
    print(" | Model | Library | Requests | Bill | Ours / theirs | Seconds | Our extra TTFTs |")
    for model in MODELS:
        print_comparison(model)
