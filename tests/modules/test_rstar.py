import itertools
import random
import time
from typing import Literal

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, cycle_answers
from tests.scripted_server import Failure
from thinktwice.core.event_loop import run_on_background_loop
from thinktwice.modules import Chain
from thinktwice.modules.rstar import NEXT_ACTIONS, UctSearch
from thinktwice.modules.tree_search import Node
from thinktwice.signatures import Math

EXPECTED_NEXT_ACTIONS = {
    "root": {"step", "finish", "subquestion", "rephrase"},
    "rephrase": {"step", "finish", "subquestion"},
    "subquestion": {"step", "finish", "subquestion", "reanswer"},
    "reanswer": {"step", "finish", "subquestion"},
    "step": {"step", "finish"},
    "finish": set(),
}


def reply_with_random_step(request):
    """Reply with a seeded random step and a usually correct answer, after a random delay."""
    rng = random.Random(f"{request.body.get('seed')} {request.text}")
    time.sleep(random.random() / 200)
    line = f" We consider part {rng.choice('abcdefgh')}."
    if request.prefill.rpartition("\n")[2].startswith("Question") and rng.random() < 0.2:
        line = " Now we can answer: how many?"
    return f"{line}\nThe answer is {rng.choice([18, 18, 18, 9, 3])}."


@pytest.fixture
def seeded_server(server):
    server.script = reply_with_random_step
    with dspy.context(lm=server.lm(seed=1, cache=False)):
        yield server


def test_tree_uses_all_five_actions_in_allowed_order(seeded_server):
    p = tt.RStar(NUMBER, width=2, stop="never")(question=QUESTION)
    nodes = list(p.tree.walk())
    assert {node.action for node in nodes} == EXPECTED_NEXT_ACTIONS.keys()
    assert all(
        child.action in EXPECTED_NEXT_ACTIONS[node.action]
        for node in nodes
        for child in node.children
    )
    assert max(len(node.path) for node in nodes) <= 5
    assert p.tree.visits == sum(child.visits for child in p.tree.children) == 32
    for node in nodes:
        texts = [(child.action, child.text) for child in node.children]
        assert len(texts) == len(set(texts))
    assert p.score == p.reward * p.evidence.winner.confidence
    assert p.check.agrees and p.check.answer == p.answer == 18


@pytest.mark.parametrize("stop", ["verified", "never"])
def test_search_with_equal_seed_is_deterministic(seeded_server, other_server, stop):
    other_server.script = " The answer is 7."
    first, repeated, other_seed = (
        tt.RStar(NUMBER, 12, other_server.lm(), stop=stop, seed=seed)(
            question=QUESTION
        ).tree.to_json()
        for seed in (0, 0, 1)
    )
    assert first == repeated != other_seed


@pytest.mark.parametrize("actions", [["finish"], ["subquestion"], ["step", "finish"]])
def test_actions_option_limits_the_tree_to_those_actions(seeded_server, actions):
    tree = tt.RStar(NUMBER, actions=actions, stop="lead")(question=QUESTION).tree
    assert {node.action for node in tree.walk()} == {"root", *actions}


def test_search_stops_when_vote_is_settled(server):
    server.script = lambda request: f" Part {request.number}.\nThe answer is 18."
    p = tt.RStar(NUMBER, stop="lead")(question=QUESTION)
    assert (p.stopped, p.tree.visits) == ("settled", 4)


@pytest.mark.parametrize(("checker_answer", "answer"), [(9, 9), (7, 18)])
def test_outvoted_answer_wins_if_checker_produces_it(server, other_server, checker_answer, answer):
    server.script = cycle_answers(18, 9, 18, 18, 18)
    other_server.script = f" The answer is {checker_answer}."
    p = tt.RStar(NUMBER, 1, other_server.lm(), actions=["finish"], stop="lead")(question=QUESTION)
    assert (p.answer, p.verified, p.chains[-1].answer) == (answer, False, answer)
    assert len(other_server.requests) == 1


def search_two_solutions(server, checker, outvoted_answers, checker_answers):
    """Search a tree with 18 at the root and 20 after a step, each with one outvoted answer."""
    votes = [
        itertools.cycle([n, outvoted_answer, n, n, n])
        for n, outvoted_answer in zip((18, 20), outvoted_answers, strict=True)
    ]

    def make_reply(request):
        if "\n" in request.body.get("stop", []):
            return " Count the bags."
        return f" Multiply them all.\nThe answer is {next(votes['Count' in request.prefill])}."

    server.script = make_reply
    checker.script = lambda request: (
        f" The answer is {checker_answers['Count' in request.prefill]}."
    )
    search_options = {"actions": ["step", "finish"], "width": 1, "depth": 2, "wave": 1}
    return tt.RStar(NUMBER, 2, checker.lm(), stop="lead", **search_options)(question=QUESTION)


def test_answer_outvoted_twice_has_one_fallback_vote(server, other_server):
    p = search_two_solutions(server, other_server, outvoted_answers=(9, 9), checker_answers=(6, 7))
    assert (p.answer, p.votes[9]) == (18, 1)


def test_outvoted_winner_keeps_ancestor_trace(server, other_server):
    with dspy.context(trace=[]):
        p = search_two_solutions(
            server, other_server, outvoted_answers=(9, 10), checker_answers=(10, 7)
        )
        assert (p.answer, len(dspy.settings.trace)) == (10, 2)
    assert [node.text for node in p.tree.walk() if node.chosen] == ["Count the bags."]


def test_winner_from_checker_has_discriminator_as_solver(server, other_server):
    p = search_two_solutions(server, other_server, outvoted_answers=(9, 10), checker_answers=(7, 7))
    assert [chain.solver for chain in p.chains] == ["RStar", "RStar", "Discriminator"]


def test_search_reserves_budget_for_discriminator(seeded_server, other_server):
    module = tt.RStar(NUMBER, 32, other_server.lm(), stop="never", budget=tt.Budget(tokens=300))
    p = module(question=QUESTION)
    assert (p.stopped, p.verified) == ("budget", True)
    assert (
        seeded_server.completion_tokens + other_server.completion_tokens
        == p.spent.completion_tokens
        <= 300
    )


@pytest.mark.parametrize(
    ("answer_type", "answer_text", "answer"),
    [(bool, "No", False), (Literal["A", "B"], "B", "B"), (Math, r"$\boxed{2\pi}$", r"2\pi")],
)
def test_rstar_supports_non_numeric_answer_types(server, answer_type, answer_text, answer):
    server.script = f" We look closely.\nThe answer is {answer_text}."
    signature = dspy.Signature("question -> answer").with_updated_fields("answer", answer_type)
    assert tt.RStar(signature)(question="Which?").answer == answer


def test_rstar_raises_server_error_if_all_requests_fail(server):
    server.script = Failure(500)
    with pytest.raises(dspy.LMServerError):
        tt.RStar(NUMBER)(question=QUESTION)
    assert len(server.requests) < 20


@pytest.mark.parametrize("stop", ["verified", "lead"])
def test_search_that_ends_on_server_errors_reports_failures(server, other_server, stop):
    other_server.script = " The answer is 7."
    server.script = lambda request: (
        " Multiply.\nThe answer is 18." if request.number < 2 else Failure(500)
    )
    p = tt.RStar(NUMBER, discriminator=other_server.lm(), wave=1, stop=stop)(question=QUESTION)
    assert (p.answer, p.stopped) == (18, "failures")


class RandomSearch(UctSearch):
    def select_child(self, node):
        return self.rng.choice(node.children)


def compute_correct_rollout_fraction(search_class, seed):
    """Each step has a 40% error rate. A leaf below an error is wrong, and has a low value."""
    rng = random.Random(seed)

    async def generate_child(node, action_key):
        node_rng = random.Random(f"{seed} {node.action_keys} {action_key}")
        is_correct = "error" not in node.text and node_rng.random() > 0.4
        text = f"{'correct' if is_correct else 'error'} {action_key}"
        if len(node.action_keys) < 2:
            return Node("step", text)
        value = node_rng.uniform(0.7, 1) if is_correct else node_rng.uniform(0.1, 0.5)
        return Node("step", text, solution=Chain(answer=is_correct), value=value)

    search = search_class(Node("root", ""), generate_child, NEXT_ACTIONS, {"step": 3}, 3, 0.5, rng)
    for _ in range(32):
        run_on_background_loop(search.run_rollouts(1))
    return sum(node.visits for node in search.leaves if node.solution.answer) / 32


def test_uct_selects_more_correct_leaves_than_random_selection():
    uct_fraction, random_fraction = (
        sum(compute_correct_rollout_fraction(search, seed) for seed in range(60)) / 60
        for search in (UctSearch, RandomSearch)
    )
    assert uct_fraction > random_fraction + 0.1
