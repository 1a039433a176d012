"""Batching several samples into one request with `n`."""

import asyncio
import threading

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, cycle_answers, reply_with_correct_answer
from tests.scripted_server import Failure, Reply, split_tokens
from thinktwice.backends import batching, capabilities


@pytest.fixture
def call_hosted(server, monkeypatch):
    """Call a module, with the scripted server passing for OpenAI's API."""
    monkeypatch.setattr(capabilities, "get_base_url", lambda lm: None)

    def call_module(module, model="openai/gpt-4o-mini", **settings):
        with dspy.context(lm=server.lm(model, **{"model_type": "chat", **settings})):
            return module(question=QUESTION)

    return call_module


def list_batch_sizes(server):
    return [request.body.get("n", 1) for request in server.requests]


@pytest.mark.parametrize(
    "model", ["openai/gpt-4o-mini", "azure/m", "together_ai/m", "fireworks_ai/m"]
)
def test_batch_is_one_request_and_bills_prompt_once(server, call_hosted, model):
    server.script = cycle_answers(18, 7, 18, 18, 9)
    prediction = call_hosted(tt.SelfConsistency(NUMBER, 5, stop="never"), model, model_type="auto")
    assert [chain.answer for chain in prediction.chains] == [18, 7, 18, 18, 9]
    assert list_batch_sizes(server) == [5]
    assert server.requests[0].path.endswith("/chat/completions")
    assert (prediction.spent.samples, prediction.spent.requests) == (5, 1)
    assert prediction.spent.prompt_tokens == len(split_tokens(server.requests[0].text))
    assert prediction.spent.completion_tokens == server.completion_tokens


@pytest.mark.parametrize("first_reply", ["It is 18.", Reply(None, refusal="I cannot.")])
@pytest.mark.parametrize("ignores_n", [False, True])
def test_dspy_usage_and_history_count_batch_once(server, call_hosted, first_reply, ignores_n):
    replies = iter([first_reply])
    server.script = lambda request: next(replies, "The answer is 18.")
    server.ignores_n = ignores_n
    with dspy.context(track_usage=True):
        vote = tt.SelfConsistency(NUMBER, 8, stop="never")
        prediction = call_hosted(vote)
    assert list_batch_sizes(server)[0] == 8
    [usage] = prediction.get_lm_usage().values()
    for name in ("prompt_tokens", "completion_tokens"):
        expected = getattr(server, name)
        assert usage[name] == getattr(prediction.spent, name) == expected
        assert sum(entry["usage"][name] for entry in vote.history) == expected
    assert sum(entry["cost"] for entry in vote.history) == pytest.approx(prediction.spent.cost)


def test_n_stays_enabled_after_one_incomplete_batch(server, call_hosted):
    for server.ignores_n in (False, True, False):
        call_hosted(tt.SelfConsistency(NUMBER), cache=False)
    assert list_batch_sizes(server) == [3, 3, 1, 1, 3]


def test_batch_cost_is_that_of_one_request(server, call_hosted):
    batch_usage = call_hosted(tt.SelfConsistency(NUMBER)).spent
    single_usage = call_hosted(tt.ZeroShotCoT(NUMBER)).spent
    assert batch_usage.prompt_tokens == single_usage.prompt_tokens
    assert single_usage.cost < batch_usage.cost < 3 * single_usage.cost


def test_later_batches_are_new_samples_and_rerun_is_cached(server, call_hosted):
    server.script = cycle_answers(18, 7, 18, 18, 18)
    vote = tt.SelfConsistency(NUMBER)
    first, second = call_hosted(vote, seed=1), call_hosted(vote, seed=1)
    assert list_batch_sizes(server) == [3, 2]
    assert len({request.body["seed"] for request in server.requests}) == 2
    assert first.votes == second.votes == {18: 4, 7: 1}
    assert (second.spent.cached, second.spent.cost) == (5, first.spent.cost)


def test_concurrent_calls_batch_only_within_a_question(server, call_hosted):
    async def call_both():
        vote = tt.SelfConsistency(NUMBER)
        return await asyncio.gather(vote.acall(question="One?"), vote.acall(question="Two?"))

    call_hosted(lambda question: asyncio.run(call_both()))
    assert list_batch_sizes(server) == [3, 3]


def test_solvers_have_separate_batches_and_greedy_sample_is_not_batched(server, call_hosted):
    server.script = reply_with_correct_answer
    prediction = call_hosted(tt.programs.Auto(NUMBER, samples=8, stop="never"))
    assert prediction.votes == {18: 8}
    assert sorted(list_batch_sizes(server)) == [1, 1, 3, 3]


def test_stock_module_is_batched_and_loses_only_unparsable_sample(server, call_hosted):
    replies = iter(["<answer>18</answer>", "Eighteen?", "<answer>18</answer>"])
    server.script = lambda request: next(replies, "No idea.")
    assert call_hosted(tt.SelfConsistency(dspy.Predict(NUMBER), 3, stop="never")).votes == {18: 2}
    assert list_batch_sizes(server)[0] == 3


def test_batched_samples_have_separate_logprobs(server, call_hosted):
    server.script = cycle_answers(18, 7, 18)
    prediction = call_hosted(tt.SelfConsistency(NUMBER, 3, weight="delta"))
    assert prediction.votes == pytest.approx({18: 1.7, 7: 0.85})
    assert list_batch_sizes(server) == [3]


@pytest.mark.parametrize("rejects_n", [True, False])
def test_n_is_disabled_if_server_rejects_or_ignores_it(server, call_hosted, rejects_n):
    server.ignores_n = True
    rejection = Failure(400, "Unsupported parameter: 'n'.")
    server.script = lambda request: (
        rejection if rejects_n and "n" in request.body else reply_with_correct_answer(request)
    )
    for _ in range(2):
        assert call_hosted(tt.SelfConsistency(NUMBER), cache=False).votes == {18: 3}
    assert list_batch_sizes(server) == [3] + [1] * (6 if rejects_n else 5)


@pytest.mark.parametrize("status", [400, 401, 500])
def test_unrelated_batch_failure_retries_samples_separately_and_keeps_n(
    server, call_hosted, status
):
    server.script = lambda request: (
        reply_with_correct_answer(request) if request.number else Failure(status, "It was flagged.")
    )
    vote = tt.SelfConsistency(NUMBER, 8, stop="never")
    prediction = call_hosted(vote, cache=False)
    assert (prediction.votes, prediction.spent.requests) == ({18: 8}, 9)
    call_hosted(vote, cache=False)
    assert list_batch_sizes(server) == [8, *[1] * 8, 8]


def test_lm_without_n_support_does_not_disable_n_for_others(server, call_hosted):
    call_hosted(tt.SelfConsistency(NUMBER), extra_headers={"team": "a"})
    call_hosted(tt.SelfConsistency(NUMBER))
    assert list_batch_sizes(server) == [1, 1, 1, 3]


def test_samples_are_not_retried_separately_after_deadline(server, call_hosted):
    server.delay = 60
    with pytest.raises(tt.NoAnswerError) as raised:
        call_hosted(tt.SelfConsistency(NUMBER, budget=tt.Budget(seconds=1)))
    assert (raised.value.spent.cancelled, list_batch_sizes(server)) == (1, [3])


def test_n_is_disabled_after_first_chunk_timeout(server, call_hosted, monkeypatch):
    monkeypatch.setattr(batching, "FIRST_CHUNK_TIMEOUT_SECONDS", 0.3)
    server.script = lambda request: (
        Reply("", delay=60) if "n" in request.body else reply_with_correct_answer(request)
    )
    server.streams = False
    for _ in range(2):
        assert call_hosted(tt.SelfConsistency(NUMBER), cache=False, num_retries=3).votes == {18: 3}
    assert list_batch_sizes(server).count(3) == 1


def test_capability_n_overrides_provider_default(server, call_hosted):
    for model, n in (("openai/gpt-4o-mini", False), ("hosted_vllm/m", True)):
        with dspy.context(lm=tt.load_lm(model, api_base=server.url, capabilities={"n": n})):
            tt.SelfConsistency(NUMBER)(question=QUESTION)
    assert list_batch_sizes(server) == [1, 1, 1, 3]


def test_samples_with_separate_budgets_are_not_batched(server, call_hosted):
    call_hosted(tt.SelfConsistency(tt.ZeroShotCoT(NUMBER, budget=tt.Budget(tokens=50))))
    assert list_batch_sizes(server) == [1, 1, 1]


def test_rate_limited_batch_is_retried_as_one_request(server, call_hosted):
    server.script = [Failure(429, "Slow down."), "The answer is 18."]
    assert call_hosted(tt.SelfConsistency(NUMBER), num_retries=1).votes == {18: 3}
    assert list_batch_sizes(server) == [3, 3]


def test_batches_stay_within_token_budget(server, call_hosted):
    server.script = "Hmm. " * 50 + "The answer is 18."
    budget = tt.Budget(tokens=700)
    prediction = call_hosted(
        tt.SelfConsistency(NUMBER, stop="never", budget=budget), max_tokens=200
    )
    assert max(list_batch_sizes(server)) == 3
    assert prediction.stopped == "budget"
    assert prediction.spent.completion_tokens == server.completion_tokens <= 700


def test_sequential_samples_do_not_wait_for_batch(server, call_hosted):
    lock = threading.Lock()

    class SequentialCoT(tt.ZeroShotCoT):
        def forward(self, **inputs):
            with lock:
                return super().forward(**inputs)

    assert call_hosted(tt.SelfConsistency(SequentialCoT(NUMBER))).votes == {18: 3}
    assert list_batch_sizes(server) == [1, 1, 1]


@pytest.mark.parametrize(
    "settings",
    [{"model": "hosted_vllm/m"}, {"model": "openai/gpt-5-mini"}, {"engine": "litellm"}],
)
def test_unbatchable_lm_sends_one_request_per_sample(server, call_hosted, settings):
    assert call_hosted(tt.SelfConsistency(NUMBER), **settings).spent.requests == 3
    assert list_batch_sizes(server) == [1, 1, 1]


def test_lm_subclass_receives_every_request(server):
    class LoggingLM(dspy.LM):
        def __call__(self, prompt, **options):
            prompts.append(prompt)
            return super().__call__(prompt, **options)

    prompts = []
    with dspy.context(lm=LoggingLM("together_ai/m", api_base=server.url, api_key="k")):
        tt.SelfConsistency(NUMBER)(question=QUESTION)
    assert len(prompts) == len(server.requests) == 3
