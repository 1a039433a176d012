"""`price=`, the other sources of a price, and `Budget(cost=)`."""

import json
import math
from contextlib import suppress

import dspy
import pytest

import thinktwice as tt
from tests.helpers import (
    NUMBER,
    QUESTION,
    block_until_request_count,
    call_with_lm,
    cycle_answers,
    reply_with_correct_answer,
)
from tests.scripted_server import Reply
from thinktwice.backends import get_model_identity, track_usage
from thinktwice.serialization.identity import compute_run_digest

PRICE = {"input": 2, "output": 10}
LONG_REPLY = " word" * 300 + " The answer is 18."


def load_priced_lm(server, price=PRICE, model="hosted_vllm/scripted", **settings):
    return tt.load_lm(model, api_base=server.url, price=price, num_retries=0, **settings)


def compute_bill(server, price=PRICE):
    return (
        server.prompt_tokens * price["input"] + server.completion_tokens * price["output"]
    ) / 1e6


def test_price_sets_the_cost_and_is_not_sent(server):
    lm = load_priced_lm(server)
    assert call_with_lm(lm).spent.cost == pytest.approx(compute_bill(server))
    assert all("price" not in json.dumps(request.body) for request in server.requests)
    assert get_model_identity(lm) == get_model_identity(load_priced_lm(server, None))


def test_price_applies_to_replicas(server, other_server):
    lm = tt.load_lm("hosted_vllm/scripted", api_base=[server.url, other_server.url], price=PRICE)
    cost = call_with_lm(lm, tt.SelfConsistency(NUMBER, 4, stop="never")).spent.cost
    assert cost == pytest.approx(compute_bill(server) + compute_bill(other_server))


@pytest.mark.parametrize("options", [{}, {"in_flight": 6}])
def test_cached_replies_have_the_current_price(server, options):
    vote = tt.SelfConsistency(NUMBER, **options)
    first = call_with_lm(load_priced_lm(server), vote).spent
    doubled = call_with_lm(load_priced_lm(server, {"input": 4, "output": 20}), vote).spent
    assert doubled.cached == doubled.samples
    assert doubled.cost == pytest.approx(2 * first.cost)
    assert call_with_lm(load_priced_lm(server, None), vote).spent.cost is None


def test_litellm_registration_sets_the_price(server):
    import litellm

    rates = {"input_cost_per_token": 2e-6, "output_cost_per_token": 1e-5}
    model = "hosted_vllm/registered"
    litellm.register_model({model: {**rates, "litellm_provider": "hosted_vllm", "mode": "chat"}})
    solve = tt.ZeroShotCoT(NUMBER, budget=tt.Budget(cost=1))
    cost = call_with_lm(server.lm(model), solve).spent.cost
    assert cost == pytest.approx(compute_bill(server))


@pytest.mark.parametrize("limit", [0.001, 0.004, 0.011, 0.03, 0.06])
@pytest.mark.parametrize("thinks", [False, True])
def test_concurrent_samples_stay_within_the_cost_limit(server, limit, thinks):
    server.script = LONG_REPLY
    vote = tt.SelfConsistency(NUMBER, 40, stop="never", budget=tt.Budget(cost=limit))
    lm = load_priced_lm(server, capabilities={"thinks": thinks})
    with track_usage() as tracker:
        try:
            assert call_with_lm(lm, vote).stopped == "budget"
        except tt.NoAnswerError:
            assert limit < 0.004
    assert tracker.spent.cost == pytest.approx(compute_bill(server))
    assert 0.7 * limit < compute_bill(server) <= limit


def test_ample_cost_limit_changes_no_request(server):
    server.script = block_until_request_count(server, reply_with_correct_answer, 3)
    lm = load_priced_lm(server, cache=False)
    for budget in (tt.Budget(cost=1), None):
        prediction = call_with_lm(lm, tt.SelfConsistency(NUMBER, budget=budget))
        assert prediction.stopped == "settled"
    assert [request.body for request in server.requests] == [server.requests[0].body] * 6


def test_thinking_samples_overlap_under_an_ample_cost_limit(server):
    reply = Reply("The answer is 18.", thinking="Six times three.")
    server.script = block_until_request_count(server, lambda request: reply, 3)
    lm = load_priced_lm(server, capabilities={"thinks": True})
    assert call_with_lm(lm, tt.SelfConsistency(NUMBER, budget=tt.Budget(cost=1))).answer == 18
    assert server.peak_in_flight == 3


def test_prompt_above_the_cost_limit_is_not_sent(server):
    solve = tt.ZeroShotCoT(NUMBER, budget=tt.Budget(cost=0.001))
    with pytest.raises(tt.NoAnswerError, match=r"cost=0\.001.*could cost \$0\.02"):
        call_with_lm(load_priced_lm(server), solve, question="word " * 2000)
    assert not server.requests


@pytest.mark.parametrize(("limit", "request_count"), [(0.015, 0), (0.022, 1), (0.05, 2)])
def test_prompts_of_one_token_per_byte_stay_within_the_cost_limit(server, limit, request_count):
    def report_bytes(request):
        usage = {"prompt_tokens": len(request.text), "completion_tokens": 5}
        message = {"content": "The answer is 18."}
        return {"choices": [{"finish_reason": "stop", "message": message}], "usage": usage}

    server.script = report_bytes
    vote = tt.SelfConsistency(NUMBER, 8, stop="never", budget=tt.Budget(cost=limit))
    with track_usage() as tracker, suppress(tt.NoAnswerError):
        call_with_lm(load_priced_lm(server, max_tokens=50), vote, question="acgt" * 2500)
    assert len(server.requests) == request_count
    assert tracker.spent.cost <= limit


def test_calibrate_does_not_route_as_if_an_unknown_cost_were_zero(server, other_server):
    server.script = cycle_answers(1, 2, 3)
    vote = tt.SelfConsistency(NUMBER, 3)
    cascade = tt.Cascade(
        (vote, load_priced_lm(server)),
        (vote, load_priced_lm(other_server, model="hosted_vllm/other")),
    )
    examples = [
        dspy.Example(question=f"Question {index}", answer=18).with_inputs("question")
        for index in range(30)
    ]

    def list_routed_stages():
        calibrated = tt.Calibrate(max_error=0.3).compile(cascade, trainset=examples)
        return list(calibrated.calibration.route.stages)

    assert list_routed_stages() == [1]
    cascade.models[1].cache, other_server.reports_usage = False, False
    assert list_routed_stages() == [0, 1]


def test_server_without_usage_is_charged_the_worst_case(server):
    server.script, server.reports_usage = LONG_REPLY, False
    vote = tt.SelfConsistency(NUMBER, 40, stop="never", budget=tt.Budget(cost=0.03))
    assert call_with_lm(load_priced_lm(server), vote).stopped == "budget"
    assert compute_bill(server) <= 0.03


def test_cascade_shares_the_limit_between_prices(server, other_server):
    server.script, other_server.script = cycle_answers(1, 2, 3, 4), LONG_REPLY
    high_price = {"input": 20, "output": 100}
    vote = tt.SelfConsistency(NUMBER, 4, stop="never")
    cascade = tt.Cascade(
        (vote, load_priced_lm(server)),
        (vote, load_priced_lm(other_server, high_price)),
        budget=tt.Budget(cost=0.08),
    )
    prediction = cascade(question=QUESTION)
    bill = compute_bill(server) + compute_bill(other_server, high_price)
    assert (prediction.answer, prediction.spent.cost) == (18, pytest.approx(bill))
    assert bill <= 0.08


@pytest.mark.parametrize(
    "method_class", [tt.Auto, tt.CoTDecoding, tt.MathPrompter, tt.RStar, tt.SelfConsistency]
)
def test_every_method_keeps_to_an_enclosing_cost_limit(server, method_class):
    server.script = reply_with_correct_answer
    with track_usage(tt.Budget(cost=0.004)) as tracker:
        assert call_with_lm(load_priced_lm(server), method_class(NUMBER)).answer == 18
    assert tracker.spent.cost == pytest.approx(compute_bill(server))
    assert compute_bill(server) <= 0.004


@pytest.mark.parametrize("method_class", [tt.Auto, tt.Direct, tt.RStar, tt.SelfConsistency])
def test_cost_limit_without_a_price_sends_nothing(server, method_class):
    server.owned_by = "vllm"  # which would be probed
    with pytest.raises(tt.ConfigError, match=r"price of hosted_vllm/scripted.*price="):
        method_class(NUMBER)(question=QUESTION, budget=tt.Budget(cost=1))
    assert not server.requests


def test_cascade_needs_every_price_before_its_first_stage(server, other_server):
    models = [load_priced_lm(server), other_server.lm("hosted_vllm/unpriced")]
    cascade = tt.Cascade(
        *((tt.SelfConsistency(NUMBER), lm) for lm in models), budget=tt.Budget(cost=1)
    )
    with pytest.raises(tt.ConfigError, match="price of hosted_vllm/unpriced"):
        cascade(question=QUESTION)
    assert not server.requests


def test_saved_program_keeps_its_cost_limit_and_prices(tmp_path):
    lm = tt.load_lm("openai/gpt-5.4-mini", price=PRICE)
    cascade = tt.Cascade((tt.Direct(NUMBER), lm), tt.Direct(NUMBER), budget=tt.Budget(cost=0.5))
    cascade.save(tmp_path / "cascade.json")
    loaded = tt.load(tmp_path / "cascade.json")
    assert (loaded.budget, loaded.models[0].price) == (tt.Budget(cost=0.5), PRICE)


@pytest.mark.parametrize("cost", [0, -1, math.nan, True, "0.02", pytest.param(10**400, id="huge")])
def test_invalid_cost_limit_is_rejected(cost):
    with pytest.raises(tt.ConfigError, match="cost must be a number above 0"):
        tt.Budget(cost=cost)


def test_calibrated_answer_is_not_accepted_once_a_cost_limit_binds(server):
    server.script = LONG_REPLY
    examples = [
        dspy.Example(question=f"Question {index}", answer=18).with_inputs("question")
        for index in range(30)
    ]
    vote = tt.SelfConsistency(NUMBER, budget=tt.Budget(cost=0.08))
    with dspy.context(lm=load_priced_lm(server)):
        calibrated = tt.Calibrate(max_error=0.3).compile(vote, trainset=examples)
    lower_price, higher_price = {"input": 1, "output": 5}, {"input": 20, "output": 100}
    assert call_with_lm(load_priced_lm(server, lower_price), calibrated).accepted
    limited = call_with_lm(load_priced_lm(server, higher_price), calibrated)
    assert (limited.answer, limited.accepted) == (18, False)


def test_budget_without_a_cost_keeps_its_stored_digest():
    assert compute_run_digest(tt.Budget(tokens=5)).startswith("509c2ba1b348e2a7")
    assert compute_run_digest(tt.Budget(tokens=5, cost=1)) != compute_run_digest(
        tt.Budget(tokens=5)
    )
