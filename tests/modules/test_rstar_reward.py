"""A candidate's reward is the mean of the rewards along its path, and it decides the winner.

Four rollouts build this tree. `exploration=100` distributes them evenly:

    root
      finish: 18, by 4 votes of 5     two rollouts
      step "Count the bags."          two rollouts
        finish: 20, by 2 votes of 2   one rollout
        step "Guess the rest."        one rollout
          finish: `deepest_votes`
"""

import itertools

import pytest
from pytest import approx

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION

SPLIT_VOTES = [30, 31, 30, 31, 30, 30, 30]  # 5 votes of 7, which an eighth could not overturn


@pytest.fixture
def run_search(server, other_server):
    def run(deepest_votes):
        answers_by_depth = [
            itertools.cycle(votes) for votes in ([18, 9, 18, 18, 18], [20], deepest_votes)
        ]

        def make_reply(request):
            depth = sum(word in request.prefill for word in ("Count", "Guess"))
            if "\n" in request.body.get("stop", []):
                return [" Count the bags.", " Guess the rest."][depth]
            answer = None if "JSON" in request.question else next(answers_by_depth[depth])
            return f" Multiply them all.\nThe answer is {answer}." if answer else " I give up."

        server.script = make_reply
        # The check passes both 18 and 20, so only the scores choose between them.
        other_server.script = lambda request: (
            f" The answer is {20 if 'Count' in request.text else 18}."
        )
        search_options = {"actions": ["step", "finish"], "width": 1, "depth": 3, "wave": 1}
        module = tt.RStar(
            NUMBER, 4, other_server.lm(), exploration=100, stop="never", **search_options
        )
        return module(question=QUESTION)

    return run


def get_detail_by_answer(prediction, name):
    return {chain.answer: chain.flatten_details()[name] for chain in prediction.chains}


def test_reward_is_mean_of_node_rewards_on_path(run_search):
    p = run_search(SPLIT_VOTES)
    first_step_reward = (1 + 5 / 7) / 2
    rewards = {node.text: node.reward for node in p.tree.walk() if node.action == "step"}
    assert rewards == approx({"Count the bags.": first_step_reward, "Guess the rest.": 5 / 7})
    assert get_detail_by_answer(p, "reward") == approx(
        {18: 4 / 5, 20: (first_step_reward + 1) / 2, 30: (first_step_reward + 5 / 7 + 5 / 7) / 3}
    )
    assert (p.answer, p.verified) == (20, True)


def test_unanswered_sibling_lowers_reward_and_changes_winner(run_search):
    p = run_search([None])
    first_step_reward = (1 + 0) / 2
    assert get_detail_by_answer(p, "confidence") == approx({18: 5 / 7, 20: 3 / 4})
    assert get_detail_by_answer(p, "score") == approx(
        {18: 4 / 5 * 5 / 7, 20: (first_step_reward + 1) / 2 * 3 / 4}
    )
    assert (p.answer, p.verified) == (18, True)


def test_higher_confidence_outweighs_slightly_higher_reward(run_search):
    p = run_search(range(30, 38))
    first_step_reward = (1 + 1 / 8) / 2
    assert p.reward == approx((first_step_reward + 1) / 2)
    assert p.reward < get_detail_by_answer(p, "reward")[18]
    assert (p.answer, p.verified) == (20, True)
