"""Which replica receives a request."""

import pytest

import thinktwice as tt
from tests.helpers import NUMBER, call_with_lm
from tests.scripted_server import wait_until
from thinktwice.backends.engines.replicas import MAX_LOAD_IMBALANCE

DOCUMENT = " word" * 5000


@pytest.fixture
def replicas(server, other_server):
    return [server, other_server]


@pytest.fixture
def lm(replicas):
    return tt.load_lm("hosted_vllm/m", api_base=[r.url for r in replicas], cache=False)


def run_overlapping_samples(lm, replicas, sample_count, question):
    """Return the sorted request counts of a vote whose samples are all in flight at once."""

    def reply_when_all_arrived(request):
        wait_until(lambda: sum(len(replica.requests) for replica in replicas) >= sample_count)
        return "The answer is 18."

    for replica in replicas:
        replica.script = reply_when_all_arrived
    call_with_lm(lm, tt.SelfConsistency(NUMBER, sample_count, stop="never"), question=question)
    return sorted(len(replica.requests) for replica in replicas)


def test_samples_of_long_prompt_go_to_one_replica(lm, replicas):
    assert run_overlapping_samples(lm, replicas, 8, DOCUMENT) == [0, 8]


def test_samples_of_short_prompt_are_balanced(lm, replicas):
    assert run_overlapping_samples(lm, replicas, 8, "How many pears?") == [4, 4]


def test_overloaded_replica_shares_its_prompt(lm, replicas):
    sample_count = 2 * MAX_LOAD_IMBALANCE + 8
    counts = run_overlapping_samples(lm, replicas, sample_count, DOCUMENT)
    assert counts == [sample_count // 2] * 2


def test_second_stage_goes_to_replica_of_first(lm, replicas):
    for replica in replicas:
        replica.script = lambda r: " 18." if r.text.endswith("is") else " I add them."
    for index in range(8):
        call_with_lm(lm, question=f"{index}{DOCUMENT}")
    for replica in replicas:
        questions = [request.question for request in replica.requests]
        assert all(questions.count(question) == 2 for question in questions)


def test_prompt_moves_when_its_replica_fails(lm, replicas):
    call_with_lm(lm, question=DOCUMENT)
    unused, used = sorted(replicas, key=lambda replica: len(replica.requests))
    used.close()
    vote = tt.SelfConsistency(NUMBER, 4, stop="never")
    assert call_with_lm(lm, vote, question=DOCUMENT).votes == {18: 4}
    assert len(unused.requests) == 4
