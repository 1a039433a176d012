"""The concurrency limit of each server, and the retry policy."""

import asyncio
import threading

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, call_with_lm
from tests.scripted_server import Failure
from thinktwice.backends.limiter import get_limiter


def call_concurrently(lm, module, call_count):
    async def call_all():
        return await asyncio.gather(*(module.acall(question=f"{n}?") for n in range(call_count)))

    with dspy.context(lm=lm):
        return asyncio.run(call_all())


def test_max_concurrent_is_shared_by_all_calls_to_server(server, other_server):
    server.delay = other_server.delay = 0.05
    server.script = other_server.script = "<answer>18</answer>"
    lms = [tt.load_lm(name, api_base=server.url, max_concurrent=3) for name in "ab"]
    lms.append(tt.load_lm("a", api_base=other_server.url))
    modules = [tt.SelfConsistency(dspy.Predict(NUMBER)), dspy.Predict(NUMBER)]
    threads = [
        threading.Thread(target=call_concurrently, args=(lm, module, 6))
        for lm in lms
        for module in modules
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(server.requests) == 48
    assert server.peak_in_flight == 3 < other_server.peak_in_flight


def test_rate_limits_lower_limit_and_successes_raise_it(server):
    server.max_in_flight, server.delay, server.retry_after = 4, 0.05, 1
    lm = server.lm(cache=False)
    limiter, limits = get_limiter(lm), []

    def make_reply(request):
        limits.append(limiter.limit)
        return "The answer is 18."

    server.script = make_reply
    predictions = call_concurrently(lm, tt.SelfConsistency(NUMBER), 12)
    assert [(prediction.votes, prediction.lost) for prediction in predictions] == [
        ({18: 3}, 0)
    ] * 12
    assert server.refused and min(limits) < 12
    server.max_in_flight = None
    call_concurrently(lm, tt.SelfConsistency(NUMBER), 40)
    assert server.peak_in_flight > 8 and limiter.limit > min(limits)


def test_persistent_rate_limit_fails_queued_requests(server):
    server.script = Failure(429, "Your quota is used up.")
    lm = tt.load_lm("m", api_base=server.url, num_retries=1, max_concurrent=1)
    with pytest.raises(dspy.LMRateLimitError, match="quota"):
        call_with_lm(lm, tt.SelfConsistency(NUMBER, 40, stop="never"))
    assert len(server.requests) < 40  # fewer than were queued


def test_thread_count_does_not_grow_with_vote_count(server):
    thread_counts = []
    server.script = lambda request: (
        thread_counts.append(count_library_threads()) or "The answer is 18."
    )

    def count_library_threads():
        return sum(thread.name.startswith("thinktwice") for thread in threading.enumerate())

    initial_count = count_library_threads()
    call_concurrently(server.lm(), tt.SelfConsistency(NUMBER), 50)
    assert max(thread_counts) <= initial_count + 4


def test_rate_limit_of_one_model_does_not_delay_another(server):
    rate_limit = Failure(429, "Slow down.", retry_after=200)
    server.script = lambda request: (
        rate_limit if request.body["model"] == "big" else "The answer is 18."
    )
    module = tt.ZeroShotCoT(NUMBER, budget=tt.Budget(seconds=0.5))
    with pytest.raises(tt.NoAnswerError):
        call_with_lm(server.lm("hosted_vllm/big", num_retries=1), module)
    assert call_with_lm(server.lm("hosted_vllm/small")).answer == 18


def test_final_failure_leaves_no_long_pause(server):
    server.script = [Failure(429, "Slow down.", retry_after=200), "The answer is 18."]
    with pytest.raises(dspy.LMRateLimitError):
        call_with_lm(server.lm())
    assert (
        call_with_lm(server.lm(), tt.ZeroShotCoT(NUMBER, budget=tt.Budget(seconds=30))).answer == 18
    )


def test_custom_engine_uses_one_slot_per_request():
    class UserEngine:
        def complete(self, request):
            message = dspy.lm15.Message.assistant("The answer is 18.")
            return dspy.lm15.Response(None, request.model, message, "stop", dspy.lm15.Usage())

    lm = tt.load_lm("own/m", engine=UserEngine(), max_concurrent=1)
    assert call_with_lm(lm, tt.SelfConsistency(NUMBER, budget=tt.Budget(seconds=30))).votes == {
        18: 3
    }


def test_sync_call_completes_while_callers_loop_holds_all_slots(server):
    async def call_both():
        stock_task = asyncio.create_task(dspy.Predict(NUMBER).acall(question="?"))
        while not server.requests:
            await asyncio.sleep(0.01)
        prediction = tt.ZeroShotCoT(NUMBER, budget=tt.Budget(seconds=30))(question="?")
        return prediction.answer, (await stock_task).answer

    server.script, server.delay = "<answer>18</answer>", 0.2
    with dspy.context(lm=tt.load_lm("m", api_base=server.url, max_concurrent=1)):
        assert asyncio.run(call_both()) == (18, 18)


@pytest.fixture
def backoff_delays(monkeypatch):
    """Record every delay that is passed to `asyncio.sleep`, and skip it."""
    delays, sleep = [], asyncio.sleep

    async def record_delay(seconds):
        if seconds:
            delays.append(seconds)
        await sleep(0)

    monkeypatch.setattr(asyncio, "sleep", record_delay)
    return delays


@pytest.mark.parametrize(("has_responded", "expected_delays"), [(False, []), (True, [1, 2, 4])])
def test_unreachable_server_is_retried_only_if_it_has_responded(
    server, backoff_delays, has_responded, expected_delays
):
    lm = server.lm(num_retries=3, cache=False)
    if has_responded:
        call_with_lm(lm)
    server.close()
    with pytest.raises(dspy.LMTransportError):
        call_with_lm(lm)
    assert backoff_delays == expected_delays
