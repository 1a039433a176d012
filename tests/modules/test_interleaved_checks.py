"""The default search of `RStar`, which alternates rollouts and checks."""

import itertools
import random
import re
from collections import Counter

import cloudpickle
import pytest
from pytest import approx

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION
from tests.scripted_server import Failure
from thinktwice.voting import lead


def format_solution(index, answer):
    """Every prefix names the solution, so each solution has its own check."""
    return f" Use method {'x' * (index + 1)} here.\nThe answer is {answer}."


@pytest.fixture
def run_search(server, other_server):
    def run(answers, checker_answers, **options):
        """Generate `answers` in order. `checker_answers` has one entry for each of them."""
        solutions = enumerate(answers)
        server.script = lambda request: format_solution(*next(solutions))

        def reply_as_checker(request):
            index = len(re.search(r"method (x+)", request.prefill)[1]) - 1
            return f" The answer is {checker_answers[index]}."

        other_server.script = reply_as_checker
        module = tt.RStar(
            NUMBER, len(answers), other_server.lm(), actions="finish", wave=1, **options
        )
        return module(question=QUESTION)

    return run


def list_checked_indexes(prediction):
    return [index for index, chain in enumerate(prediction.chains) if chain.check]


def test_easy_question_costs_one_solution_and_one_check(server, other_server):
    server.script, other_server.script = format_solution(0, 18), " The answer is 18."
    p = tt.RStar(NUMBER, discriminator=other_server.lm())(question=QUESTION)
    assert (p.answer, p.verified, p.stopped, p.confidence) == (18, True, "settled", approx(2 / 3))
    assert (len(server.requests), len(other_server.requests)) == (1, 1)


def test_search_continues_past_unanimous_rejected_answer_and_checks_it_rarely(run_search):
    p = run_search([9, 9, 9, 9, 18, 5], [18, 7, 7, 9, 18, 5])
    assert (p.answer, p.verified, p.stopped) == (18, True, "settled")
    assert (len(p.chains), list_checked_indexes(p)) == (5, [0, 1, 4])
    assert [node.solution.answer for node in p.tree.walk() if node.chosen] == [18]


def test_rejected_answer_is_verified_once_agreeing_completions_outnumber_rejections(run_search):
    p = run_search([18, 18, 9, 18], [7, 18, 18, 18])
    assert (p.answer, p.verified, list_checked_indexes(p)) == (18, True, [0, 1, 2])
    assert p.confidence == approx(3 / 5)


def test_frequent_answer_needs_two_passing_checks_after_one_rejection(run_search):
    p = run_search([18] * 5, [7, 18, 18, 18, 18])
    assert (p.verified, len(p.chains), list_checked_indexes(p)) == (True, 3, [0, 1, 2])


def test_one_passing_check_does_not_verify_rejected_answer(run_search):
    p = run_search([9] * 5, [7, 9, 8, 9, 9])
    assert (p.verified, list_checked_indexes(p)) == (False, [0, 1, 2])


def test_passing_answer_is_not_verified_if_checker_reached_another_more_often(run_search):
    p = run_search([4, 5, 6, 3], [18, 18, 18, 3])
    assert p.chains[3].check.agrees
    assert (p.answer, p.verified, p.stopped) == (18, False, "ceiling")
    assert p.confidence <= 1 / 3


def test_search_continues_while_checker_is_tied(run_search):
    p = run_search([4, 3, 18], [18, 3, 18])
    assert (p.answer, p.verified, p.stopped) == (18, True, "settled")


def test_largest_score_wins_among_tied_verified_solutions(run_search):
    p = run_search([4, 6, 3, 5, 5, 3, 5], [7, 7, 3, 5, 5, 3, 9])
    assert (p.answer, p.verified, p.stopped) == (5, True, "ceiling")
    assert [chain.answer for chain in p.chains if chain.check.agrees] == [3, 5, 5, 3]
    assert p.score == approx(3 / 7 * 4 / 9)


def test_rejected_answer_has_one_fallback_vote(run_search):
    p = run_search([9, 9, 3, 3], [18, None, 18, None])
    assert (p.answer, p.verified, p.votes) == (18, False, {18: 2, 9: 1, 3: 1})


def test_top_scored_solution_wins_if_checker_has_no_repeated_answer(run_search):
    p = run_search([3, 9, 9], [5, 6, None])
    assert (p.answer, p.selected_by, p.reward) == (9, "fallback", approx(2 / 3))


def test_search_ends_if_every_check_fails(server, other_server):
    indexes = itertools.count()
    server.script = lambda request: format_solution(next(indexes), 18)
    other_server.script = Failure(500)
    p = tt.RStar(NUMBER, 32, other_server.lm(), actions="finish", wave=1)(question=QUESTION)
    assert (p.answer, p.verified, p.stopped, len(p.chains)) == (18, False, "failures", 6)


def test_rollouts_prefer_subtree_with_new_answers(server, other_server):
    """Every solution below the step "Repeat" has the answer 9. Those below "Vary" all differ."""
    indexes, steps = itertools.count(), iter([" Repeat it.", " Vary it."])

    def make_reply(request):
        index = next(indexes)
        if request.prefill.endswith("Step 1:") and "\n" in request.body.get("stop", []):
            return next(steps)
        return format_solution(index, 100 + index if "Vary" in request.prefill else 9)

    server.script, other_server.script = make_reply, " The answer is 7."
    options = {"actions": ["step", "finish"], "width": 2, "depth": 2, "wave": 1, "exploration": 0}
    p = tt.RStar(NUMBER, 16, other_server.lm(), **options)(question=QUESTION)
    visits = {node.text: node.visits for node in p.tree.children if node.action == "step"}
    assert visits["Repeat it."] == 1 < visits["Vary it."]


@pytest.mark.parametrize("tokens", [40, 100, 200])
def test_search_ends_within_token_budget(server, other_server, tokens):
    server.script = lambda request: format_solution(request.number, 100 + request.number)
    other_server.script = " The answer is 7."
    p = tt.RStar(NUMBER, 32, other_server.lm(), budget=tt.Budget(tokens=tokens))(question=QUESTION)
    assert p.stopped == "budget" and p.chains[0].check
    assert server.completion_tokens + other_server.completion_tokens <= tokens


@pytest.mark.parametrize("stop", ["verified", "lead", "never"])
@pytest.mark.parametrize("limit", ["cost", "tokens"])
def test_budget_that_fits_one_solution_returns_it(server, stop, limit):
    server.script = " Count the bags." * 8 + format_solution(0, 18)
    lm = tt.load_lm("hosted_vllm/scripted", api_base=server.url, price={"input": 0, "output": 10})
    spent = tt.RStar(NUMBER, 1, votes=1)(
        question=QUESTION, lm=lm, budget=tt.Budget(samples=1)
    ).spent
    budget = tt.Budget(
        **{limit: spent.cost * 1.2 if limit == "cost" else spent.completion_tokens + 1}
    )
    p = tt.RStar(NUMBER, stop=stop)(question="How many more?", lm=lm, budget=budget)
    assert (p.answer, p.chains[0].truncated) == (18, False)


@pytest.mark.parametrize("stop", ["verified", "lead"])
def test_cost_limit_that_barely_fits_the_prompt_returns_an_answer(server, stop):
    server.script = format_solution(0, 18)
    lm = tt.load_lm("hosted_vllm/scripted", api_base=server.url, price={"input": 10, "output": 0})
    with pytest.raises(tt.NoAnswerError) as error:
        tt.RStar(NUMBER, actions="finish")(question=QUESTION, lm=lm, budget=tt.Budget(cost=1e-9))
    request_cost = float(re.search(r"could cost \$([\d.]+\d)", str(error.value))[1])
    budget = tt.Budget(cost=1.1 * request_cost)
    assert tt.RStar(NUMBER, stop=stop)(question=QUESTION, lm=lm, budget=budget).answer == 18


def test_subclass_with_own_choose_is_called_once_after_fixed_search(server):
    candidate_counts = []

    class CountingDiscriminator(tt.Discriminator):
        async def choose(self, candidates, inputs, outvoted=()):
            candidate_counts.append(len(candidates))
            return await super().choose(candidates, inputs, outvoted)

    server.script = lambda request: f" Part {request.number}.\nThe answer is 18."
    p = tt.RStar(NUMBER, discriminator=CountingDiscriminator(NUMBER))(question=QUESTION)
    assert (p.answer, p.verified, candidate_counts) == (18, True, [4])


@pytest.mark.parametrize(("stop", "rollout_count"), [("verified", 1), ("lead", 4)])
def test_saved_program_keeps_its_search(server, tmp_path, stop, rollout_count):
    server.script = lambda request: f" Part {request.number}.\nThe answer is 18."
    tt.RStar(NUMBER, stop=stop).save(tmp_path / "rstar.json")
    assert tt.load(tmp_path / "rstar.json")(question=QUESTION).tree.visits == rollout_count


def test_unknown_stop_error_lists_verified():
    with pytest.raises(tt.ConfigError, match="verified"):
        tt.RStar(NUMBER, stop="checked")


@pytest.mark.parametrize("seed", range(8))
def test_verified_answer_has_most_completions_and_more_than_its_rejections(run_search, seed):
    rng = random.Random(seed)
    p = run_search(rng.choices([3, 4, 5], k=8), rng.choices([3, 4, 5], k=8))
    checked = [chain for chain in p.chains if chain.check]
    support = Counter(chain.check.answer for chain in checked)
    rejections = Counter(chain.answer for chain in checked if not chain.check.agrees)
    verified = [
        chain
        for chain in checked
        if chain.check.agrees
        and rejections[chain.answer] < support[chain.answer] == max(support.values())
    ]
    assert p.verified == bool(verified)
    assert not verified or p.evidence.winner is max(verified, key=lambda chain: chain.score)


@pytest.mark.parametrize("options", [{}, {"stop": "lead"}, {"stop": lead}])
def test_pickle_from_earlier_release_keeps_an_explicit_lead(server, options):
    server.script = format_solution(0, 18)
    module = tt.RStar(NUMBER, 2, actions="finish", **options)
    vars(module).pop("_has_explicit_lead", None)  # 0.2.0 did not store it.
    p = cloudpickle.loads(cloudpickle.dumps(module))(question=QUESTION)
    is_fixed_search = p.spent.samples > 2
    assert is_fixed_search == bool(options)
