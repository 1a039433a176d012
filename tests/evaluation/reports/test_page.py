"""What the page says about each answer, for new runs and for one that 0.2.0 stored."""

import html
import re
from pathlib import Path

import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, cycle_answers, reply_with_correct_answer
from tests.scripted_server import Reply
from thinktwice.evaluation import Run, evaluate

RUN_0_2_0 = Path(__file__).parent / "run_0_2_0"
DATA = [{"question": QUESTION, "answer": 18}]


@pytest.fixture
def run_method(server, tmp_path):
    return lambda method, data=DATA: evaluate(data, method, server.lm(), out=tmp_path / "run")


@pytest.fixture
def render_text(tmp_path):
    """Return the visible text of the page's questions."""

    def render_text(run):
        run.save_html(tmp_path / "report.html")
        markup = (tmp_path / "report.html").read_text(encoding="utf-8").partition("<main>")[2]
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())

    return render_text


def make_rstar(server, checker, checker_answers):
    """Its candidates answer 18 at the root and 20 after one step; 9 is outvoted at the root."""
    reply_at_root = cycle_answers(18, 9, 18, 18, 18)

    def generate_reply(request):
        if "\n" in request.body.get("stop", []):
            return " Count the bags."
        if "Count" in request.prefill:
            return " Add them up.\nThe answer is 20."
        return f" Multiply them all.\n{reply_at_root(request).strip()}"

    server.script = generate_reply
    checker.script = lambda r: f" The answer is {checker_answers['Count' in r.prefill]}."
    search_options = {"actions": ["step", "finish"], "width": 1, "depth": 2, "wave": 1}
    return tt.RStar(NUMBER, 2, checker.lm(), stop="lead", **search_options)


def reply_with_disagreeing_solutions(request):
    if "algebraic" in request.text:
        return " A + B"
    return "\ndef solve(A, B):\n    return A * B\n```"


def truncate_every_reply(request):
    return Reply("\n# Each bag holds", truncated=True)


@pytest.mark.parametrize(
    ("checker_answers", "chosen", "reason", "chain_answers"),
    [
        ((7, 7), "checker's completion · 7", "won a vote", [7, 7, 9, 18, 20]),
        ((9, 7), "outvoted sample · 9", "won a vote", [7, 9, 9, 18, 20]),
        ((6, 7), "RStar · 20 · reward 1.00", "top-ranked candidate", [6, 7, 9, 18, 20]),
    ],
)
def test_unverified_rstar_answer_shows_selection_rule_and_every_voter(
    server, other_server, run_method, render_text, checker_answers, chosen, reason, chain_answers
):
    text = render_text(run_method(make_rstar(server, other_server, checker_answers)))
    assert "The answer is unverified" in text and reason in text
    assert f"chosen · {chosen}" in text and "reward 0.00" not in text
    assert ("is not in the search tree" in text) == (reason == "won a vote")
    headings = re.findall(r"Chain \d+ (?:· chosen )?· [^·]+ · (\d+)", text)
    assert sorted(map(int, headings)) == chain_answers


def test_unverified_mathprompter_answer_shows_its_sources(server, run_method, render_text):
    server.script = reply_with_disagreeing_solutions
    text = render_text(run_method("mathprompter:rounds=2"))
    assert "correct mathprompter:rounds=2 : 18 unverified" in text
    assert "It came from round 1 (Python), round 2 (Python)." in text
    assert "chosen · MathPrompter · 18 · failed its check" in text and "no answer" not in text


def test_check_table_shows_the_extra_solution_that_disagrees(server, run_method, render_text):
    server.script = lambda r: (
        "Answer = A - B" if "backwards" in r.text else reply_with_correct_answer(r)
    )
    text = render_text(run_method(tt.MathPrompter(NUMBER, 1, extra_prompts="Work backwards.")))
    assert "Algebra Python Extra 1 A = 6, B = 3 18 18 3 differs" in text


@pytest.mark.parametrize(
    ("method", "gold", "expected_count"),
    [
        (tt.ProgramOfThought(NUMBER), 18, 1),
        (tt.MathPrompter(NUMBER, 3), 18, 3),
        ("direct", "pears", 1),
        ("direct", {"fruit": "pear"}, 1),
    ],
)
def test_every_kind_of_truncated_chain_is_counted(server, run_method, method, gold, expected_count):
    server.script = truncate_every_reply
    [summary] = run_method(method, [{"question": QUESTION, "answer": gold}]).summaries
    assert summary.cut_off_chains == expected_count


def test_rstar_counts_truncated_chains_that_it_does_not_list(server, other_server, run_method):
    server.script = other_server.script = Reply(" The answer is 18. To check", truncated=True)
    [summary] = run_method(tt.RStar(NUMBER, 1, other_server.lm(), stop="lead")).summaries
    assert summary.cut_off_chains == summary.samples == 3


def test_stop_reason_and_token_margins_are_visible_text(server, run_method, render_text):
    server.script = reply_with_correct_answer
    text = render_text(run_method("cot-decoding:k=2"))
    assert "Stopped: ceiling (the method used all the samples" in text
    assert "Δ scale: 0 0.25 0.5 0.75 1" in text and re.search(r"Δ by token: 18\S* 0\.85", text)


def test_run_stored_by_0_2_0_is_explained_without_invented_values(render_text):
    """Never rewrite run_0_2_0/: that release wrote it."""
    run = Run(RUN_0_2_0)
    text = render_text(run)
    assert "chosen · checker's completion · 7" in text and "reward 0.00" not in text
    assert "does not record the selection rule" in text and "won a vote" not in text
    assert "chosen · MathPrompter · 18 · failed its check" in text and "came from" not in text
    assert [summary.cut_off_chains for summary in run.summaries] == [0, 0, 1]
