"""`spent.cost` and `Budget(cost=)` against the bill of each scripted provider."""

import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, call_with_lm
from tests.scripted_server import Events, Reply, wait_until
from thinktwice.backends import track_usage, usage_meter

MODELS = ["anthropic/claude-sonnet-5-5", "openai/gpt-5.6", "gemini/gemini-3.5-flash"]
LONG_QUESTION = " the" * 20_000 + f" {QUESTION}"
REPLY = Reply("The answer is 18.", hidden_tokens=200)


@pytest.fixture
def load_hosted_lm(server):
    server.simulates_provider, server.script = True, REPLY

    def load(model, **settings):
        api = {"model_type": "responses"} if model.startswith("openai/") else {}
        return tt.load_lm(model, api_base=server.url, **{"num_retries": 0, **api, **settings})

    return load


def make_vote(samples=8, **options):
    return tt.SelfConsistency(NUMBER, samples, stop="never", **options)


@pytest.mark.parametrize("model", MODELS)
def test_cost_equals_the_bill_with_prompt_caching(server, load_hosted_lm, model):
    spent = call_with_lm(load_hosted_lm(model), make_vote(), question=LONG_QUESTION).spent
    assert (spent.cost, spent.estimated) == (pytest.approx(server.cost), False)
    assert sum(request.usage.cache_read_tokens for request in server.requests) > 100_000


def test_price_has_rates_for_the_prompt_cache(server, load_hosted_lm):
    price = {"input": 4, "output": 20, "cache_read": 0.2, "cache_write": 5}  # twice the list price
    lm = load_hosted_lm(MODELS[0], price=price)
    spent = call_with_lm(lm, make_vote(), question=LONG_QUESTION).spent
    assert spent.cost == pytest.approx(2 * server.cost)


def test_cost_reflects_the_service_tier(server, load_hosted_lm):
    model = "openai/gpt-5.6"
    default_cost = call_with_lm(load_hosted_lm(model), make_vote(2)).spent.cost
    flex_cost = call_with_lm(load_hosted_lm(model, service_tier="flex"), make_vote(2)).spent.cost
    assert flex_cost == pytest.approx(default_cost / 2)
    assert default_cost + flex_cost == pytest.approx(server.cost)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("limit", [0.003, 0.02, 0.05])
def test_hidden_reasoning_stays_within_the_cost_limit(server, load_hosted_lm, model, limit):
    with track_usage() as tracker:
        try:
            call_with_lm(load_hosted_lm(model), make_vote(40, budget=tt.Budget(cost=limit)))
        except tt.NoAnswerError:
            assert limit == 0.003
    assert tracker.spent.cost == pytest.approx(server.cost)
    assert limit / 2 < server.cost <= limit


@pytest.mark.parametrize(("model", "limit"), [(MODELS[0], 0.22), (MODELS[1], 0.55)])
def test_cost_limit_far_below_eight_prompts_affords_eight_cached_samples(
    server, load_hosted_lm, model, limit
):
    vote = make_vote(budget=tt.Budget(cost=limit))
    prediction = call_with_lm(load_hosted_lm(model), vote, question=LONG_QUESTION)
    assert (prediction.votes, prediction.stopped) == ({18: 8}, "ceiling")
    assert prediction.spent.cost == pytest.approx(server.cost)
    assert server.cost <= limit


def test_measured_document_is_not_reserved_by_its_bytes_in_another_prompt(server, load_hosted_lm):
    lm = load_hosted_lm(MODELS[0])
    with track_usage(tt.Budget(cost=0.22)):
        for prefix in ("First:", "Second:", "Third:"):
            assert call_with_lm(lm, question=prefix + LONG_QUESTION).answer == 18
        with pytest.raises(tt.NoAnswerError):
            call_with_lm(lm, question=" new" * 20_000)
    assert len(server.requests) == 3
    assert server.cost <= 0.22


@pytest.mark.parametrize(
    "settings",
    [
        {"max_output_tokens": 9000},
        {"extra_body": {"max_output_tokens": 9000}},
        {"extra_body": {"service_tier": "priority"}},
        {"extra_body": {"generationConfig": {"maxOutputTokens": 9000}}},
    ],
)
def test_setting_that_bypasses_the_cost_limit_is_rejected(server, load_hosted_lm, settings):
    with pytest.raises(tt.ConfigError, match=r"whose body has \w+=(9000|'priority')"):
        call_with_lm(load_hosted_lm(MODELS[1], **settings), make_vote(budget=tt.Budget(cost=0.02)))
    assert not server.requests


def test_cost_limit_covers_a_thinking_budget_that_is_added_to_max_tokens(server, load_hosted_lm):
    server.script = Reply("The answer is 18.", hidden_tokens=10_000)
    lm = load_hosted_lm("anthropic/claude-haiku-4-5", reasoning_effort="low")
    with pytest.raises(tt.NoAnswerError):
        call_with_lm(lm, make_vote(budget=tt.Budget(cost=0.02)))
    assert 0 < server.cost <= 0.02


@pytest.mark.parametrize("model", MODELS)
def test_cancelled_hidden_reasoning_is_estimated(server, load_hosted_lm, model, monkeypatch):
    monkeypatch.setattr(usage_meter.UsageMeter, "_elapsed_seconds", 10)

    def reply_to_three(request):
        wait_until(lambda: len(server.requests) == 4)
        return REPLY if request.number < 3 else Reply("The answer is 18.", delay=60)

    server.script = reply_to_three
    spent = call_with_lm(load_hosted_lm(model), tt.SelfConsistency(NUMBER, 4, in_flight=4)).spent
    reported_tokens = server.requests[0].usage.output_tokens
    assert (spent.cancelled, spent.estimated) == (1, True)
    assert spent.completion_tokens == pytest.approx(4 * reported_tokens, abs=1)
    assert spent.prompt_tokens == 4 * server.requests[0].usage.input_tokens
    wait_until(lambda: not server.in_flight)
    assert spent.cost >= server.cost > 0


def test_cost_that_only_the_server_knows_covers_a_cancelled_request(server):
    choice = {"index": 0, "finish_reason": "stop", "message": {"content": "The answer is 18."}}
    usage = {"prompt_tokens": 20, "completion_tokens": 5, "cost": 0.01}

    def reply_to_three(request):
        wait_until(lambda: len(server.requests) == 4)
        return {"choices": [choice], "usage": usage} if request.number < 3 else Reply("", delay=60)

    server.script = reply_to_three
    spent = call_with_lm(server.lm(), tt.SelfConsistency(NUMBER, 4, in_flight=4)).spent
    assert spent.cancelled == 1
    assert spent.cost > 0.03


def test_retries_of_billed_failures_stay_within_the_cost_limit(server, monkeypatch):
    monkeypatch.setattr("thinktwice.backends.limiter.MAX_BACKOFF_SECONDS", 0)
    chunk = {"choices": [{"index": 0, "delta": {"content": " word"}}]}
    server.script = Events([*[chunk] * 90, {"error": {"message": "Overloaded.", "code": 503}}])
    settings = {"capabilities": {"stream": True}, "max_tokens": 100, "num_retries": 8}
    price = {"input": 0, "output": 10}
    lm = tt.load_lm("hosted_vllm/scripted", api_base=server.url, price=price, **settings)
    with track_usage() as tracker, pytest.raises(tt.NoAnswerError):
        call_with_lm(lm, tt.ZeroShotCoT(NUMBER, budget=tt.Budget(cost=0.003)))
    assert (len(server.requests), tracker.spent.cost) == (3, pytest.approx(0.0027))


def test_failed_attempt_is_charged_a_token_per_byte(server, monkeypatch):
    monkeypatch.setattr("thinktwice.backends.limiter.MAX_BACKOFF_SECONDS", 0)
    chunk = {"choices": [{"index": 0, "delta": {"content": " word"}}]}
    server.script = Events([chunk, {"error": {"message": "Overloaded.", "code": 503}}])
    settings = {"capabilities": {"stream": True}, "num_retries": 8}
    price = {"input": 1, "output": 0}
    lm = tt.load_lm("hosted_vllm/scripted", api_base=server.url, price=price, **settings)
    solve = tt.ZeroShotCoT(NUMBER, budget=tt.Budget(cost=0.025))
    with pytest.raises(tt.NoAnswerError):
        call_with_lm(lm, solve, question="acgt" * 2500)
    assert len(server.requests) == 2


def test_timed_out_attempts_stay_within_the_cost_limit(server, load_hosted_lm, monkeypatch):
    monkeypatch.setattr("thinktwice.backends.limiter.MAX_BACKOFF_SECONDS", 0)
    server.script = Reply("The answer is 18.", delay=60)
    lm = load_hosted_lm(MODELS[0], timeout=0.3, num_retries=3)
    solve = tt.ZeroShotCoT(NUMBER, budget=tt.Budget(cost=0.05))
    with track_usage() as tracker, pytest.raises(tt.NoAnswerError):
        call_with_lm(lm, solve, question=" a" * 8000)
    assert server.cost <= 0.05
    assert tracker.spent.estimated
    assert tracker.spent.cost > 0


def test_failed_batch_stays_within_the_cost_limit(server):
    def fail_batch(request):
        if (count := request.body.get("n", 1)) == 1:
            return " word" * 90 + " The answer is 18."
        chunks = [{"choices": [{"index": i, "delta": {"content": " word"}}]} for i in range(count)]
        return Events([*chunks * 90, {"error": {"message": "Overloaded.", "code": 503}}])

    server.script = fail_batch
    settings = {"capabilities": {"stream": True, "n": True}, "max_tokens": 100, "num_retries": 0}
    price = {"input": 0, "output": 10}
    lm = tt.load_lm("hosted_vllm/scripted", api_base=server.url, price=price, **settings)
    spent = call_with_lm(lm, make_vote(3, budget=tt.Budget(cost=0.004))).spent
    assert server.requests[0].body["n"] == 3
    assert spent.cost <= 0.004


def test_model_that_litellm_sends_has_a_price_for_the_cost_limit(server):
    lm = tt.load_lm("mistral/mistral-small-latest", api_base=server.url)
    assert call_with_lm(lm, tt.ZeroShotCoT(NUMBER, budget=tt.Budget(cost=0.01))).spent.cost > 0
    unknown_lm = tt.load_lm("mistral/unknown", api_base=server.url)
    with pytest.raises(tt.ConfigError, match="price="):
        call_with_lm(unknown_lm, tt.ZeroShotCoT(NUMBER, budget=tt.Budget(cost=0.01)))
