"""Large prompts and replies. benchmarks/large_inputs.py measures how long they delay others."""

import asyncio
import json
import sys

import dspy
import pytest
from dspy import lm15

import thinktwice as tt
from tests.helpers import NUMBER, call_with_lm
from tests.scripted_server import Events, Reply
from thinktwice.backends import logprobs
from thinktwice.backends.client import sample_response
from thinktwice.backends.fairness import LARGE_SIZE, throttle_if_large
from thinktwice.core.event_loop import gather_or_cancel, run_on_background_loop
from thinktwice.sandbox import same_math


@pytest.mark.parametrize(("size", "is_throttled"), [(100, False), (LARGE_SIZE, True)])
def test_other_tasks_run_between_large_steps(size, is_throttled):
    order = []

    async def run_step():
        await throttle_if_large(size)
        order.append("step")

    async def run_other_task():
        while order.count("step") < 3:
            order.append("other")
            await asyncio.sleep(0)

    run_on_background_loop(gather_or_cancel([run_step(), run_step(), run_step(), run_other_task()]))
    assert ("step step" not in " ".join(order)) == is_throttled


def test_large_prompts_are_batched_and_have_distinct_cache_keys(server):
    lm, vote = server.lm("together_ai/m"), tt.SelfConsistency(NUMBER)
    for ending in "aab":
        assert call_with_lm(lm, vote, question="x" * LARGE_SIZE + ending).votes == {18: 3}
    assert [request.body["n"] for request in server.requests] == [3, 3]


def test_cached_large_reply_keeps_its_logprobs(server):
    server.script = " ".join(f"w{index}" for index in range(3000)) + "\nThe answer is 18."
    lm = server.lm(logprobs=True, top_logprobs=2, max_tokens=4000)
    first, second = call_with_lm(lm).chains[0], call_with_lm(lm).chains[0]
    assert len(first.tokens) > 3000 and first.tokens == second.tokens
    assert len(server.requests) == 1


def test_aligning_repetitive_reply_takes_linear_time(server, monkeypatch):
    token_count, locate, calls = 2000, logprobs._locate_token, []
    monkeypatch.setattr(logprobs, "_locate_token", lambda *args: calls.append(1) or locate(*args))
    tokens = [(" so", {" so": 0.9, " and": 0.05})] * token_count
    server.script = Reply(" so" * token_count + ". The answer is 18.", tokens)
    assert call_with_lm(server.lm(logprobs=True, top_logprobs=2, max_tokens=4000)).answer == 18
    assert token_count < len(calls) < 100 * token_count


def test_streamed_tool_arguments_are_joined_per_call(server):
    def make_chunk(delta, finish_reason=None):
        return {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    expected = [{"bags": 6}, {"fruit": "pear"}]
    calls = [
        {"index": index, "id": f"call_{index}", "function": {"name": "count"}} for index in range(2)
    ]
    for index, arguments in enumerate(expected):
        calls += [
            {"index": index, "function": {"arguments": character}}
            for character in json.dumps(arguments)
        ]
    chunks = [make_chunk({"tool_calls": [call]}) for call in calls]
    server.script = Events([*chunks, make_chunk({}, "tool_calls"), "[DONE]"])
    lm = server.lm("deepseek/m")
    request = lm15.Request(lm.model, (lm15.Message.user("Count."),))
    with dspy.context(lm=lm):
        response = run_on_background_loop(sample_response(lm, request))
    assert [call.input for call in response.tool_calls] == expected


def test_same_math_keeps_no_reference_to_its_arguments():
    answer = "".join(["1"] * 50)
    reference_count = sys.getrefcount(answer)
    assert not same_math(answer, "2")
    assert sys.getrefcount(answer) == reference_count
