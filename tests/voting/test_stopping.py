"""The default rule requires a margin of 3, or of 2 once the runner-up has 5 votes."""

import pytest

import thinktwice as tt
from tests.helpers import Recorded, run_recorded_vote

# Enough remaining samples that no vote ends early because its lead is final.
PADDING = [2] * 20


@pytest.mark.parametrize(
    ("runner_up", "leader"), [(0, 3), (1, 4), (3, 6), (4, 7), (5, 7), (6, 8), (9, 11)]
)
def test_lead_rule_stops_at_the_required_margin(runner_up, leader):
    votes = [*[1, 2] * runner_up, *[1] * 5, *PADDING]
    p = tt.SelfConsistency(Recorded(*votes), len(votes))(question="?")
    assert (p.answer, p.stopped) == (1, "settled")
    assert (p.votes[1], len(p.chains)) == (leader, leader + runner_up)


def test_lead_rule_keeps_margin_three_when_other_votes_are_split():
    p = run_recorded_vote(*[1, 2, 3] * 3, 1, 1, 1, *PADDING, stop="lead")
    assert (p.votes, p.stopped) == ({1: 6, 2: 3, 3: 3}, "settled")


def test_lead_rule_allows_the_leader_to_change_in_a_close_vote():
    p = run_recorded_vote(*[1, 2] * 5, 1, 2, 2, 2, *[1] * 20, stop="lead")
    assert (p.answer, p.votes, p.stopped) == (2, {2: 8, 1: 6}, "settled")


@pytest.mark.parametrize(("runner_up", "stopped"), [(4, "ceiling"), (5, "settled")])
def test_margin_of_two_on_the_last_sample_settles_only_a_close_vote(runner_up, stopped):
    p = run_recorded_vote(*[1, 2] * runner_up, 1, 1, stop="lead")
    assert (p.votes, p.stopped) == ({1: runner_up + 2, 2: runner_up}, stopped)


def test_integer_margin_is_not_reduced_in_a_close_vote():
    assert run_recorded_vote(*[1, 2] * 5, 1, 1, 1, *PADDING, stop=3).votes == {1: 8, 2: 5}
