import asyncio

import dspy
import pytest
from dspy.streaming import StatusMessage, StreamListener, StreamResponse

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION


@pytest.fixture(params=[False, True], ids=["forward", "acall"])
def collect_stream(request):
    def collect_items(module, *fields):
        listeners = [StreamListener(field) for field in fields]
        program = dspy.streamify(module, stream_listeners=listeners, is_async_program=request.param)

        async def read_all_items():
            return [item async for item in program(question=QUESTION)]

        return asyncio.run(read_all_items())

    return collect_items


def get_chunks(items, field):
    return [
        item.chunk
        for item in items
        if isinstance(item, StreamResponse) and item.signature_field_name == field
    ]


@pytest.mark.parametrize("echoes_prefill", [False, True])
def test_single_chain_streams_reasoning_in_chunks(server, collect_stream, echoes_prefill):
    server.script, server.echoes_prefill = " Six bags of three. The answer is 18.", echoes_prefill
    *items, prediction = collect_stream(tt.ZeroShotCoT(NUMBER), "reasoning", "answer")
    assert len(get_chunks(items, "reasoning")) > 5
    assert "".join(get_chunks(items, "reasoning")) == prediction.reasoning
    assert get_chunks(items, "answer") == ["18"]


def test_cached_chain_streams_as_one_chunk(server, collect_stream):
    reasoning = tt.ZeroShotCoT(NUMBER)(question=QUESTION).reasoning
    assert get_chunks(collect_stream(tt.ZeroShotCoT(NUMBER), "reasoning"), "reasoning") == [
        reasoning
    ]


@pytest.mark.parametrize("solver", [NUMBER, dspy.ChainOfThought(NUMBER)])
def test_vote_streams_progress_and_then_winner(server, collect_stream, solver):
    server.script = "<plan>Multiply.</plan><answer>18</answer>"
    *statuses, winner, prediction = collect_stream(tt.SelfConsistency(solver), "answer")
    assert all(isinstance(status, StatusMessage) for status in statuses)
    assert statuses[-1].message == "3 of 3 samples agree so far."
    assert (winner.chunk, winner.is_last_chunk, prediction.answer) == ("18", True, 18)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"aggregate": "mean"}, "3 of 3 samples are aggregated so far."),
        ({"verifier": lambda inputs, p: False}, "0 of 3 samples have a valid answer so far."),
    ],
)
def test_status_reports_agreement_only_for_counted_votes(server, collect_stream, options, expected):
    server.script = [f" The answer is {answer}." for answer in (1, 5, 9)]
    *statuses, _, _ = collect_stream(tt.SelfConsistency(NUMBER, 3, **options), "answer")
    assert statuses[-1].message == expected
