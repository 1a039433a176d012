"""Speculative sampling: a vote runs more samples than it may need, and cancels the surplus."""

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, block_until_request_count, call_with_lm, cycle_answers
from tests.scripted_server import Failure, Reply, wait_until
from thinktwice.voting import scheduler

LONG_DELAY_SECONDS = 60


@pytest.fixture
def thinking_lm(server):
    return server.lm(extra_body={"chat_template_kwargs": {"enable_thinking": True}})


def make_thinking_script(*replies):
    """Reply with one (answer, delay) per request, in order. Further requests never finish."""

    def reply_to_request(request):
        answer, seconds = (
            replies[request.number] if request.number < len(replies) else (0, LONG_DELAY_SECONDS)
        )
        return Reply(f"The answer is {answer}.", thinking="Let me see.", delay=seconds)

    return reply_to_request


def repeat_vote(server, thinking_lm, vote):
    """Return the prediction and its requests. The API key excludes earlier, cancelled ones."""
    p = call_with_lm(thinking_lm.copy(api_key="again"), vote)
    return p, [request for request in server.requests if request.key == "again"]


DISAGREEMENT_SCRIPT = make_thinking_script(
    (18, 0),
    (7, 0),
    (7, LONG_DELAY_SECONDS),
    (18, 0.3),
    (5, LONG_DELAY_SECONDS),
    (18, 0.3),
    (18, 0.3),
)


def test_unanimous_vote_on_a_thinking_model_draws_three_samples(server, thinking_lm):
    server.script = make_thinking_script(*[(18, 0)] * 3)
    p = call_with_lm(thinking_lm, tt.SelfConsistency(NUMBER))
    assert (p.votes, p.spent.requests, p.spent.cancelled) == ({18: 3}, 3, 0)


def test_disagreement_raises_concurrency_and_settling_cancels_the_surplus(server, thinking_lm):
    server.script = block_until_request_count(server, DISAGREEMENT_SCRIPT, until=10, but_first=2)
    p = call_with_lm(thinking_lm, tt.SelfConsistency(NUMBER))
    assert (p.votes, p.stopped) == ({18: 4, 7: 1}, "settled")
    assert server.peak_in_flight == 8 and p.spent.cancelled >= 5
    wait_until(lambda: server.in_flight == 0)


def test_repeated_vote_returns_the_same_result_without_requests(server, thinking_lm):
    server.script = DISAGREEMENT_SCRIPT
    first = call_with_lm(thinking_lm, tt.SelfConsistency(NUMBER))
    repeated, requests = repeat_vote(server, thinking_lm, tt.SelfConsistency(NUMBER))
    assert (repeated.votes, repeated.stopped, requests) == (first.votes, "settled", [])
    assert repeated.spent.completion_tokens == first.spent.completion_tokens


def test_repeated_vote_excludes_samples_that_finished_after_it_settled(server, thinking_lm):
    weighted_chains = []

    def reply_to_request(request):
        if request.number >= 3:
            wait_until(lambda: len(weighted_chains) >= 3)
        return "The answer is 18."

    def get_weight(chain):
        weighted_chains.append(chain)
        if len(weighted_chains) == 3:
            wait_until(lambda: len(thinking_lm.history) == 6)
        return 1

    server.script = reply_to_request
    vote = tt.SelfConsistency(NUMBER, 6, in_flight=6, weight=get_weight)
    first = call_with_lm(thinking_lm, vote)
    repeated, requests = repeat_vote(server, thinking_lm, vote)
    assert (first.votes, repeated.votes, requests) == ({18: 3}, {18: 3}, [])
    assert repeated.spent.completion_tokens == first.spent.completion_tokens
    assert repeated.spent.cached == repeated.spent.samples == 6


def test_in_flight_sets_the_initial_concurrency_on_any_model(server):
    server.script = block_until_request_count(server, make_thinking_script(*[(18, 0)] * 3), until=6)
    p = call_with_lm(server.lm(), tt.SelfConsistency(NUMBER, in_flight=6, samples=6))
    assert (p.votes, p.spent.cancelled, server.peak_in_flight) == ({18: 3}, 3, 6)


def test_stop_never_draws_all_samples_on_a_thinking_model(server, thinking_lm):
    assert call_with_lm(thinking_lm, tt.SelfConsistency(NUMBER, stop="never")).votes == {18: 40}


def test_thinking_model_has_default_sample_and_token_limits(server, thinking_lm, monkeypatch):
    server.script = cycle_answers(*range(99))
    assert len(call_with_lm(thinking_lm, tt.SelfConsistency(NUMBER)).chains) == 16
    assert len(call_with_lm(thinking_lm, tt.SelfConsistency(NUMBER, 20)).chains) == 20

    monkeypatch.setattr(scheduler, "MAX_THINKING_TOKENS", 100)
    server.requests.clear()
    server.token_delay = 0.01
    server.script = lambda r: Reply("The answer is 18.", thinking="Hm. " * 5000 * r.number)
    p = call_with_lm(thinking_lm, tt.SelfConsistency(NUMBER), question="Another?")
    assert (p.votes, p.stopped, p.spent.cancelled) == ({18: 1}, "budget", 2)


def test_token_budget_allows_concurrent_thinking_samples(server, thinking_lm):
    server.script, server.delay = (
        block_until_request_count(server, cycle_answers(18), until=3, but_first=1),
        0.1,
    )
    with dspy.context(lm=thinking_lm):
        p = tt.SelfConsistency(NUMBER)(question="?", budget=tt.Budget(tokens=20000))
    assert (p.votes, server.peak_in_flight) == ({18: 3}, 2)
    assert sum(request.body["max_tokens"] for request in server.requests[1:]) <= 20000


@pytest.mark.parametrize("options", [{}, {"in_flight": 6}])
def test_repeated_vote_under_a_token_budget_makes_no_requests(server, thinking_lm, options):
    server.script = make_thinking_script((18, 0.2), (7, 0), (7, 0.1), *[(18, 0)] * 20)
    vote = tt.SelfConsistency(NUMBER, budget=tt.Budget(tokens=60_000), **options)
    first = call_with_lm(thinking_lm, vote)
    repeated, requests = repeat_vote(server, thinking_lm, vote)
    assert (repeated.votes, requests) == (first.votes, [])


def test_vote_that_settled_despite_a_failure_is_replayed_from_cache(server, thinking_lm):
    success_script = make_thinking_script((0, 0), (18, 0), (7, 0), *[(18, 0.2)] * 3)
    server.script = lambda request: success_script(request) if request.number else Failure(500)
    first = call_with_lm(thinking_lm, tt.SelfConsistency(NUMBER))
    repeated, requests = repeat_vote(server, thinking_lm, tt.SelfConsistency(NUMBER))
    assert (repeated.votes, requests) == (first.votes, [])


def test_stricter_rule_continues_a_cached_vote(server, thinking_lm):
    server.script = cycle_answers(7, *[18] * 30)
    for lead in (2, 12):
        vote = tt.SelfConsistency(NUMBER, stop=lambda a, b, n, lead=lead: a - b >= lead, samples=40)
        p = call_with_lm(thinking_lm, vote)
        assert p.stopped == "settled" and p.votes[18] - p.votes.get(7, 0) >= lead
