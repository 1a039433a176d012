import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, cycle_answers
from tests.scripted_server import Failure
from thinktwice.modules.discriminator import mask_solution_suffix


def make_candidate(name, answer, **scores):
    steps = "\n".join(f"{name} takes step {word}." for word in "abcd")
    return {"reasoning": f"{steps}\nThe answer is {answer}.", "answer": answer, **scores}


def test_highest_score_wins_and_lower_scores_are_not_checked(server):
    server.script = lambda request: f" The answer is {1 if 'Ann takes' in request.prefill else 2}."
    candidates = [
        make_candidate("Ann", 1, reward=0.9, confidence=0.2),
        make_candidate("Bo", 2, reward=0.6, confidence=0.5),
    ]
    p = tt.Discriminator(NUMBER)(candidates=candidates, question=QUESTION)
    assert (p.answer, p.reward, p.confidence, p.verified) == (2, 0.6, 0.5, True)
    assert p.chains[0].check is None and p.chains[1].check.agrees
    assert len(server.requests) == 1


def test_discriminator_filters_vote_chains_without_mutating_them(server):
    server.script = cycle_answers(9, 9, 18)
    chains = tt.SelfConsistency(NUMBER, 3, stop="never")(question=QUESTION).chains
    server.script = " The answer is 18."
    assert tt.Discriminator(NUMBER)(candidates=chains, question=QUESTION).answer == 18
    assert not any(chain.flatten_details() for chain in chains)


def run_discriminator(server, checker_answers, has_scores=True):
    """Check Ann's 1, Bo's 2 and Di's 1. None in `checker_answers` is a failed request."""
    server.script = lambda request: next(
        Failure(500) if answer is None else f" The answer is {answer}."
        for name, answer in zip(("Ann", "Bo", "Di"), checker_answers, strict=True)
        if f"{name} takes" in request.prefill
    )
    candidates = [
        make_candidate(
            name, answer, **({"reward": reward, "confidence": 0.9} if has_scores else {})
        )
        for name, answer, reward in [("Ann", 1, 0.9), ("Bo", 2, 0.5), ("Di", 1, 0.1)]
    ]
    return tt.Discriminator(NUMBER)(candidates=candidates, question=QUESTION)


@pytest.mark.parametrize("has_scores", [True, False])
@pytest.mark.parametrize(
    ("checker_answers", "answer", "author"),
    [
        ((None, None, None), 1, "Ann"),
        ((7, 8, 9), 1, "Ann"),
        ((2, 8, 9), 2, "Bo"),
        ((7, 7, 9), 7, "Ann"),
        ((7, 7, 2), 2, "Bo"),
    ],
)
def test_fallback_vote_selects_answer_with_two_votes(
    server, checker_answers, answer, author, has_scores
):
    p = run_discriminator(server, checker_answers, has_scores)
    assert (p.answer, p.verified) == (answer, False)
    assert p.reasoning.startswith(author) and p.reasoning.endswith(f"{answer}.")
    assert p.confidence <= 1 / 3


def test_winner_from_checker_is_added_to_chains_with_zero_score(server):
    p = run_discriminator(server, (7, 7, 9))
    assert [chain.answer for chain in p.chains] == [1, 2, 1, 7]
    assert (p.check, p.reward, p.score) == (None, 0, 0)
    assert [chain.confidence for chain in p.chains] == [0.9, 0.9, 0.9, 0]
    assert p.votes == {7: 2, 1: 1, 2: 1, 9: 1}
    assert p.toDict()["evidence"]["winner"] == 3


@pytest.mark.parametrize(
    ("checker_answers", "selected_by", "other_answers"),
    [((1, 8, 9), "score", None), ((7, 7, 9), "vote", [7, 9]), ((7, 8, 9), "fallback", [7, 8, 9])],
)
def test_prediction_records_selection_rule_and_other_voters(
    server, checker_answers, selected_by, other_answers
):
    fields = run_discriminator(server, checker_answers).toDict()
    assert fields["selected_by"] == selected_by
    assert ([voter["answer"] for voter in fields.get("other_voters", ())] or None) == other_answers


def test_candidates_unchecked_due_to_budget_keep_their_votes(server):
    server.script = " The answer is 7."
    candidates = [make_candidate(f"P{'x' * n}", 1) for n in range(6)]
    discriminator = tt.Discriminator(NUMBER, budget=tt.Budget(samples=2))
    p = discriminator(candidates=candidates, question=QUESTION)
    assert (p.answer, p.votes, p.stopped) == (1, {1: 5, 7: 2}, "budget")


def test_highest_score_wins_if_checker_fails(server):
    server.script = Failure(500)
    scores = [("Ann", 1, 0.9), ("Bo", 2, 0.1), ("Di", 2, 0.1)]
    candidates = [
        make_candidate(name, n, reward=reward, confidence=0.9) for name, n, reward in scores
    ]
    assert tt.Discriminator(NUMBER)(candidates=candidates, question=QUESTION).answer == 1


def test_single_completion_does_not_win_by_text_centrality(server):
    server.script = lambda request: (
        f" The answer is {'not red, green' if 'Ann' in request.prefill else 'tan'}."
    )
    candidates = [make_candidate("Ann", "red apples"), make_candidate("Bo", "green pears")]
    p = tt.Discriminator("question -> answer: str")(candidates=candidates, question=QUESTION)
    assert (p.answer, p.verified) == ("red apples", False)


def test_completion_shared_by_two_candidates_counts_once(server):
    server.script = " The answer is 7."
    p = tt.Discriminator(NUMBER)(candidates=[make_candidate("Ann", 1)] * 2, question=QUESTION)
    assert (p.answer, len(server.requests)) == (1, 1)


def test_checker_lm_survives_set_lm_and_load(server, other_server, tmp_path):
    module = tt.Discriminator(NUMBER, other_server.lm())
    module.set_lm(server.lm())
    module = module.reset_copy()
    module.save(tmp_path / "saved.json")
    module.load(tmp_path / "saved.json")
    module(candidates=[make_candidate("Ann", 18)], question=QUESTION)
    assert other_server.requests and not server.requests


def test_mask_starts_between_20_and_80_percent_of_steps():
    text = "\n".join(f"Step {letter}." for letter in "abcdefghi") + "\nThe answer is 7."
    step_counts = {
        mask_solution_suffix(text, 7, random.Random(seed)).count("Step") for seed in range(200)
    }
    assert step_counts == set(range(2, 9))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.integers(70, 75), max_size=8), st.sampled_from([" ", "\n"]), st.integers())
def test_unmasked_prefix_never_contains_answer(results, separator, seed):
    text = separator.join([*(f"That makes ${n}.00 so far." for n in results), "The answer is 72."])
    prefix = mask_solution_suffix(text, 72, random.Random(seed))
    assert text.startswith(prefix) and "72" not in prefix


def test_discriminator_beats_majority_on_simulated_model(server):
    """Candidates are 40% correct and share one wrong answer. The checker is 85% correct."""

    def reply_as_checker(request):
        is_correct = random.Random(request.text).random() < 0.85
        return f" The answer is {18 if is_correct else 9}."

    server.script, rng = reply_as_checker, random.Random(0)
    majority_correct_count = discriminator_correct_count = 0
    for number in range(60):
        votes = [18 if rng.random() < 0.4 else 9 for _ in range(7)]
        candidates = [make_candidate(f"P{'x' * n}", vote) for n, vote in enumerate(votes)]
        p = tt.Discriminator(NUMBER)(candidates=candidates, question=f"Question {number}")
        majority_correct_count += votes.count(18) > 3
        discriminator_correct_count += p.answer == 18
    assert discriminator_correct_count >= 1.5 * majority_correct_count > 0


def test_missing_candidates_raise_config_error(server):
    with pytest.raises(tt.ConfigError, match="candidates"):
        tt.Discriminator(NUMBER)(question=QUESTION)
    assert not server.requests


def test_label_containing_candidate_label_does_not_verify_it(server):
    server.script = " The answer is very good."
    discriminator = tt.Discriminator("question -> answer: Literal['good', 'very good']")
    assert not discriminator(
        candidates=[make_candidate("Ann", "good")], question="How was it?"
    ).verified


@pytest.mark.parametrize("factory", [tt.Judge, lambda lm: tt.Discriminator(NUMBER, lm)])
def test_non_model_checker_raises_config_error(factory):
    with pytest.raises(tt.ConfigError, match="a model, or its name"):
        factory(3)


def test_commentary_is_requested_from_the_checker(server, other_server):
    other_server.script = lambda request: (
        '"answer": 1, "explanation": "Counted."}' if "JSON" in request.text else " The answer is 1."
    )
    module = tt.Discriminator("question -> answer: int, explanation", other_server.lm())
    prediction = module(candidates=[make_candidate("Ann", 1)], question=QUESTION)
    assert prediction.explanation == "Counted." and not server.requests


def make_verified_vote(checker, **options):
    return tt.SelfConsistency(NUMBER, 8, verifier=tt.Discriminator(NUMBER, checker.lm()), **options)


def test_vote_counts_only_samples_that_discriminator_keeps(server, other_server):
    server.script, other_server.script = cycle_answers(9, 9, 9, 18), " The answer is 18."
    p = make_verified_vote(other_server, stop=2)(question=QUESTION)
    assert (p.answer, p.verified, p.votes) == (18, True, {18: 2})
    assert p.spent.samples == len(p.chains) + 2  # one check for each distinct solution
    assert {request.body["temperature"] for request in other_server.requests} == {0}
    assert not any("18" in request.prefill for request in other_server.requests)


@pytest.mark.parametrize(("reply", "is_lost"), [(" The answer is 7.", False), (Failure(500), True)])
def test_vote_is_unverified_if_discriminator_keeps_no_sample(server, other_server, reply, is_lost):
    server.script, other_server.script = cycle_answers(9), reply
    p = make_verified_vote(other_server)(question=QUESTION)
    assert (p.answer, p.verified, bool(p.lost)) == (9, False, is_lost)


def test_budget_of_vote_includes_its_discriminator(server, other_server):
    server.script = cycle_answers(9)
    p = make_verified_vote(other_server, budget=tt.Budget(samples=1))(question=QUESTION)
    assert (p.answer, p.verified, p.stopped, p.lost) == (9, False, "budget", 0)
    assert not other_server.requests


def test_saved_vote_keeps_its_discriminator(server, tmp_path):
    tt.SelfConsistency(NUMBER, verifier=tt.Discriminator(NUMBER)).save(tmp_path / "vote.json")
    assert tt.load(tmp_path / "vote.json")(question=QUESTION).verified
