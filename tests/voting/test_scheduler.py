"""Sampling, weights, budgets and failures in a vote."""

import itertools
import math
from collections import Counter

import dspy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import thinktwice as tt
from tests.helpers import (
    NUMBER,
    QUESTION,
    block_until_request_count,
    cycle_answers,
    run_recorded_vote,
)
from tests.scripted_server import Failure, Reply, wait_until


@pytest.mark.parametrize(
    ("votes", "winner"),
    [
        ([20, 20, 18, 18.0, 18], 18),
        (["-5", "5", "5"], "5"),
        (["1.5", "15", "15"], "15"),
        (["B", "A", "A", "A"], "A"),
        ([[1, 2], [2, 1], [2.0, 1]], [2, 1]),
        ([7, 9, 9, 7], 7),
        ([None, None, 0], 0),
    ],
)
def test_vote_groups_by_value_and_breaks_ties_by_sample_index(votes, winner):
    assert run_recorded_vote(*votes).answer == winner


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=20), st.integers(1, 4))
def test_concurrent_sampling_draws_the_same_count_as_sequential_sampling(votes, margin):
    for sample_count in range(1, len(votes) + 1):
        (leader, leader_count), (_, runner_up_count), *_ = [
            *Counter(votes[:sample_count]).most_common(),
            (None, 0),
        ]
        lead = leader_count - runner_up_count
        if lead >= margin or lead > len(votes) - sample_count:
            break
    p = run_recorded_vote(*votes, stop=margin)
    assert (p.answer, len(p.chains)) == (leader, sample_count)


@pytest.mark.parametrize(
    ("stop", "sample_count"), [("lead", 3), ("quick", 2), ("beta", 4), ("never", 40)]
)
def test_stopping_rule_sets_the_sample_count_of_a_unanimous_vote(server, stop, sample_count):
    p = tt.SelfConsistency(NUMBER, stop=stop)(question=QUESTION)
    assert len(server.requests) == sample_count
    assert p.stopped == ("ceiling" if stop == "never" else "settled")


def test_confidence_increases_with_the_number_of_agreeing_samples():
    assert run_recorded_vote(1).confidence is None
    assert run_recorded_vote(1, 1, 1).confidence == 0.8
    assert (
        run_recorded_vote(1, 1, 2).confidence
        < run_recorded_vote(1, 1, 1).confidence
        < run_recorded_vote(*[1] * 9).confidence
        < 1
    )


def test_vote_applies_custom_weight_and_same_functions():
    assert run_recorded_vote(1, 1, 5, weight=lambda chain: chain.answer).votes == {5: 5, 1: 2}
    assert (
        run_recorded_vote("cat", "a dog", "the dog", same=lambda a, b: a[-3:] == b[-3:]).answer
        == "a dog"
    )


def test_fields_option_selects_the_voted_outputs():
    rows = [
        {"label": "x", "size": 1, "explanation": "one"},
        {"label": "y", "size": 2, "explanation": "two"},
        {"label": "y", "size": 1, "explanation": "three"},
        {"label": "y", "size": 2, "explanation": "four"},
    ]
    assert run_recorded_vote(*rows).explanation == "two"
    assert run_recorded_vote(*rows[:3], fields="size").label == "x"
    with pytest.raises(tt.ConfigError, match="'colour'"):
        run_recorded_vote(*rows, fields=["colour"])


@pytest.mark.parametrize(
    ("weight", "winner", "score"),
    [
        ("sum", 2, 0.9**4),
        ("average", 2, 0.9**4),
        ("normalized-sum", 1, 1.2),
        ("normalized-average", 2, 0.9),
        ("delta", 1, 1.1),
    ],
)
def test_logprob_weight_determines_the_winner_and_its_score(server, weight, winner, score):
    def make_reply(answer, probability):
        tokens = [" The", " answer", " is", f" {answer}"]
        return Reply(
            "".join(tokens), [(token, {token: probability, "?": 0.05}) for token in tokens]
        )

    server.script = [make_reply(1, 0.6), make_reply(1, 0.6), make_reply(2, 0.9)]
    p = tt.SelfConsistency(NUMBER, samples=3, stop="never", weight=weight)(question=QUESTION)
    assert p.answer == winner
    assert math.isclose(p.votes[winner], score)


def test_logprob_weight_supports_stock_modules_and_requires_logprobs(server):
    server.script = "<answer>18</answer>"
    module = tt.SelfConsistency(dspy.Predict(NUMBER), weight="delta")
    assert module(question=QUESTION).votes == {18: pytest.approx(3 * 0.85)}
    server.logprobs = "none"
    with pytest.raises(tt.UnsupportedBackendError, match="logprobs"):
        module(question="Another?")


@pytest.mark.parametrize("has_own_lm", [False, True])
def test_nested_vote_draws_distinct_samples_despite_cache_and_seed(server, has_own_lm):
    server.script = "<plan>Multiply.</plan><answer>18</answer>"
    lm = server.lm(seed=7, temperature=0)
    inner = tt.SelfConsistency(dspy.ChainOfThought(NUMBER), samples=3)
    module = tt.SelfConsistency(inner, samples=3)
    if has_own_lm:
        module.set_lm(lm)
    with dspy.context(lm=None if has_own_lm else lm):
        p = module(question=QUESTION)
        assert module(question=QUESTION).spent.cached == 4
    assert (p.answer, p.reasoning, p.spent.requests) == (18, "Multiply.", 4)
    assert len({request.body["seed"] for request in server.requests}) == len(server.requests) == 4
    assert {request.body["temperature"] for request in server.requests} == {0.7}


def test_best_of_n_around_a_vote_draws_new_samples_for_each_attempt(server):
    module = dspy.BestOfN(tt.SelfConsistency(NUMBER), N=3, reward_fn=lambda *_: 0, threshold=1)
    module(question=QUESTION)
    assert len(server.requests) == 9


def test_vote_samples_a_module_that_calls_the_lm_directly(server):
    class DirectLMCaller(dspy.Module):
        async def aforward(self, question):
            return dspy.Prediction(answer=(await dspy.settings.lm.acall(question))[0])

    assert (
        tt.SelfConsistency(DirectLMCaller())(question=QUESTION).spent.requests
        == len(server.requests)
        == 3
    )


def test_scheduler_runs_samples_concurrently(server):
    server.script = block_until_request_count(server, cycle_answers(18), until=8)
    tt.SelfConsistency(NUMBER, samples=8, stop="never")(question=QUESTION)
    assert server.peak_in_flight == 8


@pytest.mark.parametrize(
    "bad_reply",
    [
        Failure(500),
        Failure(400, "The prompt was flagged."),
        "",
        " Who knows.",
    ],
)
def test_failed_sample_does_not_affect_the_other_samples(server, bad_reply):
    valid_reply = " The answer is 18."
    # Only a chain's first request is prefilled with the trigger, so its later ones fail too.
    server.script = lambda r: valid_reply if r.number and r.prefill.endswith("step.") else bad_reply
    p = tt.SelfConsistency(NUMBER)(question=QUESTION)
    assert (p.votes, len(p.chains)) == ({18: 3}, 4)


def test_vote_raises_the_server_error_after_max_consecutive_failures(server):
    server.script = Failure(500)
    with pytest.raises(dspy.LMServerError):
        tt.SelfConsistency(NUMBER)(question=QUESTION)
    assert len(server.requests) == 6


def test_vote_propagates_an_exception_from_a_users_module():
    with pytest.raises(KeyError):
        run_recorded_vote(*[KeyError("oops")] * 3)


def test_nested_votes_share_a_budget_and_stop_when_it_is_exceeded(server):
    server.script = cycle_answers(*range(99))
    inner = tt.SelfConsistency(NUMBER, samples=4)
    p = tt.SelfConsistency(inner, budget=tt.Budget(samples=7))(question=QUESTION)
    assert (p.stopped, len(server.requests)) == ("budget", 7)


def test_token_budget_is_enforced_when_the_server_reports_no_usage(server):
    server.script, server.reports_usage = cycle_answers(*range(99)), False
    p = tt.SelfConsistency(NUMBER, budget=tt.Budget(tokens=2500))(question=QUESTION)
    assert sum(request.body["max_tokens"] for request in server.requests) <= 2500
    assert p.spent.completion_tokens is None


def test_bootstrap_uses_only_winning_chains_as_demos(server):
    answers = itertools.cycle([99, 18, 18, 18, 98])
    server.script = lambda request: f" The answer is {next(answers)}."
    examples = [dspy.Example(question=f"Q{n}", answer=18).with_inputs("question") for n in range(4)]
    optimizer = dspy.BootstrapFewShot(lambda gold, p, trace=None: p.answer == gold.answer)
    compiled = optimizer.compile(tt.SelfConsistency(NUMBER, 5, stop="never"), trainset=examples)
    demos = compiled.predictors()[0].demos
    assert [demo.answer for demo in demos] == [18] * 4
    assert all(demo.reasoning.endswith("The answer is 18.") for demo in demos)


@pytest.mark.parametrize(
    "options", [{"samples": 0}, {"stop": "soon"}, {"weight": "x"}, {"budget": 5}]
)
def test_invalid_option_raises_config_error(options):
    with pytest.raises(tt.ConfigError, match=next(iter(options))):
        tt.SelfConsistency(NUMBER, **options)


def test_solver_with_a_private_lm_raises_config_error(server):
    class PrivateLMCaller(dspy.Module):
        def forward(self, question):
            return dspy.Prediction(answer=server.lm()(question)[0])

    with pytest.raises(tt.ConfigError, match="set_lm"):
        tt.SelfConsistency(PrivateLMCaller())(question=QUESTION)


def test_vote_on_a_copied_prediction_uses_only_its_outputs(server):
    class Wrapper(dspy.Module):
        def forward(self, question):
            return tt.ZeroShotCoT(NUMBER)(question=question).copy(unit="pears")

    p = tt.SelfConsistency(Wrapper())(question=QUESTION)
    assert (list(p.votes.values()), p.spent.samples) == ([3], 3)


def test_small_budget_completes_whole_chains_and_is_replayed_from_cache(server):
    server.script = lambda r: '"answer": [1]}' if r.prefill == "{" else " Let me see."
    for budget in (tt.Budget(samples=3), tt.Budget(tokens=30)):
        module = tt.SelfConsistency("question -> answer: list[int]", stop="never", budget=budget)
        assert module(question=QUESTION).answer == [1]
        repeated_usage = module(question=QUESTION).spent
        assert repeated_usage.cached == repeated_usage.samples


def test_vote_at_temperature_zero_draws_one_sample(server):
    p = tt.SelfConsistency(NUMBER, temperature=0)(question=QUESTION)
    assert (p.votes, p.confidence, len(server.requests)) == ({18: 1}, None, 1)


def test_greedy_solver_is_counted_once(server):
    p = tt.SelfConsistency(tt.ZeroShotCoT(NUMBER, temperature=0))(question=QUESTION)
    assert (p.votes, p.confidence) == ({18: 1}, None)


def test_slow_sample_does_not_block_later_samples(server):
    def reply_to_request(request):
        if request.number == 0:
            wait_until(lambda: len(server.requests) > 3)
        return "The answer is 7." if request.number == 1 else "The answer is 18."

    server.script = reply_to_request
    assert tt.SelfConsistency(NUMBER)(question=QUESTION).votes == {18: 4, 7: 1}


def test_vote_reports_failures_as_its_stop_reason(server):
    server.script = lambda request: Failure(500) if request.number else "The answer is 18."
    p = tt.SelfConsistency(NUMBER)(question=QUESTION)
    assert (p.votes, p.stopped, p.lost) == ({18: 1}, "failures", len(server.requests) - 1)


def test_lm_history_excludes_logprobs(server):
    server.script = "word " * 300 + "The answer is 18."
    tt.SelfConsistency(NUMBER, weight="delta")(question=QUESTION)
    assert "logprob=" not in repr(dspy.settings.lm.history) and dspy.settings.lm.history


def test_same_and_weight_functions_can_call_a_model(server):
    def reply_to_request(request):
        return "yes" if "Same?" in request.text else f"The answer is {request.number}."

    def is_same(a, b):
        return dspy.settings.lm(f"Same? {a} {b}") == ["yes"]

    server.script = reply_to_request
    vote = tt.SelfConsistency(
        NUMBER, 3, same=is_same, weight=lambda chain: 2 * is_same(chain.answer, 0)
    )
    assert list(vote(question=QUESTION).votes.values()) == [6]


def test_weight_is_computed_once_per_chain_and_tolerates_an_exceeded_budget(server):
    def get_weight(chain):
        weighted_chains.append(chain)
        return len(dspy.settings.lm(f"Rate chain {len(weighted_chains)}."))

    weighted_chains = []
    vote = tt.SelfConsistency(NUMBER, 8, stop="never", weight=get_weight)
    assert (vote(question=QUESTION).votes, len(weighted_chains)) == ({18: 8}, 8)
    assert vote(question="Another?", budget=tt.Budget(samples=1)).answer == 18


def test_nested_failure_is_counted_once_in_lost(server, other_server):
    server.script = Failure(500)
    p = tt.programs.Cascade(tt.SelfConsistency(NUMBER), other_server.lm())(question=QUESTION)
    assert p.lost == len(server.requests)


@pytest.mark.parametrize("wrap", [lambda value: value, lambda value: {"answer": value, "ok": True}])
def test_samples_with_zero_weight_do_not_settle_a_vote(wrap):
    def get_weight(chain):
        return float(chain.outputs["answer"] != 7)

    p = run_recorded_vote(*map(wrap, [7, 7, 7, 9, 9, 9, 9]), stop="lead", weight=get_weight)
    assert (p.answer, len(p.chains), p.stopped, p.confidence) == (9, 6, "settled", 0.5)
    p = run_recorded_vote(*map(wrap, [7, 7, 7]), stop="lead", weight=get_weight)
    assert (p.stopped, p.confidence) == ("ceiling", 0.2)
