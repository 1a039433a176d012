"""Votes on free text."""

import time
from typing import Literal

import dspy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import thinktwice as tt
from tests.helpers import Recorded, make_signature, run_recorded_vote
from tests.scripted_server import Failure
from thinktwice.core.context import get_sample_context

DISTINCT_ANSWERS = [f"Room {number}" for number in range(20)]


def is_agreement(a, b, question="?"):
    return len(tt.SelfConsistency(Recorded(a, b), 2, stop="never")(question=question).votes) == 1


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("Paris", "It is Paris."),
        ("The department head", "Department head"),
        ("```sql\nSELECT name FROM users\n```", "SELECT name FROM users"),
        ("```python\ndef f():\n    return 1\n```", "def f():\r\n    return 1\n"),
        ("`ls Docs`", "ls Docs"),
        ("환불", "환불."),
        ("MÜNCHEN", "München"),
        ("2013", "In 2013"),
        ("30 days", "It is 30 days."),
    ],
)
def test_equivalent_texts_agree(a, b):
    assert is_agreement(a, b) and is_agreement(b, a)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("Paris", "It is not Paris."),
        ("Paris", "Paris or Lyon"),
        ("Paris", "Lyon is bigger than Paris"),
        ("York", "New York"),
        ("Emily Brontë", "Anne Brontë"),
        ("Apollo", "Apollo 11"),
        ("It takes 5 days to arrive", "It takes 6 days to arrive"),
        ("It takes five days", "It takes twenty five days"),
        ("5 degrees", "-5 degrees"),
        ("$5", "€5"),
        ("Vitamin", "Vitamin A"),
        ("Ann beat Bob", "Bob beat Ann"),
        ("The request is approved", "The request is denied"),
        ("You can claim it", "You can't claim it"),
        ("Yes", "Yes, but only with a receipt"),
        ("x < y", "x > y"),
        ("9 am", "9 pm"),
        ("Turn it on", "Turn it off"),
        ("IT department", "legal department"),
        ("Alice paid Bob", "Alice was paid by Bob"),
        ("President", "Vice President"),
        ("git push", "git push --force"),
        ("a - b", "a * b"),
        ("is_valid", "is_Valid"),
        ("bob@x.com", "bob.smith@x.com"),
        ("SELECT name FROM users", "SELECT name FROM users WHERE active"),
        ("select a from t order by a", "select a from t order by a desc"),
        ("select a from t where b like 'Bob'", "select a from t where b like 'bob'"),
        ("if a:\n    f()\ng()", "if a:\n    f()\n    g()"),
        ("Vivaldi", "Antonio Vivaldi"),
        ("refund", "partial refund"),
        ("パン", "バン"),
        ("환불", "환불 불가"),
        ("año", "ano"),
        ("Maße", "Masse"),
        ("aBcD", "AbCd"),
        ("3.1", "3.10"),
        ("5 MB", "5 Mb"),
        ("US", "us"),
        (r"\d+.", r"\d+"),
        ("grep 'a  b' f", "grep 'a b' f"),
        ("Set it to 'My New Page'", "Set it to 'My new Page'"),
        ("Rename foo to Foo", "Rename Foo to foo"),
        ("An Anna", "Anna"),
        ("a few", "few"),
        ("A positive", "positive"),
        ("now here", "nowhere"),
        ("mkdir Logs", "mkdir logs"),
        ("__init__", "init"),
        ("Loading...", "Loading"),
        ("Let's eat, Ann", "Let's eat Ann"),
    ],
)
def test_similar_texts_with_different_meanings_do_not_agree(a, b):
    assert not is_agreement(a, b) and not is_agreement(b, a)


def test_only_the_subject_of_the_question_is_ignored_in_an_answer():
    assert is_agreement(
        "Paris", "The capital of France is Paris.", "What is the capital of France?"
    )
    assert not is_agreement("환불", "환불 불가", "환불 가능 또는 불가?")
    assert not is_agreement("Ann", "Bob is older than Ann", "Who is older, Ann or Bob?")
    assert not is_agreement("Send it to billing", "Send it to shipping", "Billing or shipping?")
    assert not is_agreement("Refund 40 dollars", "Refund 25 dollars", "I paid 40, not 25.")


WORDS = [
    "refund",
    "Paris",
    "desc",
    "환불",
    "불가",
    "パン",
    "退款",
    "возврат",
    "nicht",
    "वापसी",
    "5",
]
PHRASES = st.lists(st.sampled_from(WORDS), min_size=1, max_size=5)
deterministic = settings(max_examples=60, derandomize=True, deadline=None, database=None)


def assert_different(a, b):
    assert not is_agreement(a, b, question=f"{a} {b}?")
    assert not tt.metrics.answer_match(dspy.Example(answer=a), dspy.Prediction(answer=b))


@deterministic
@given(PHRASES, st.sampled_from(WORDS), st.data())
def test_texts_that_differ_by_a_word_never_merge(words, added_word, data):
    index = data.draw(st.integers(0, len(words)))
    assert_different(" ".join(words), " ".join([*words[:index], added_word, *words[index:]]))


@deterministic
@given(PHRASES, st.sampled_from("\u0301\u3099\u093c$€%+-!?,'\"*_()/"), st.data())
def test_texts_that_differ_by_a_mark_never_merge(words, mark, data):
    text = " ".join(words)
    index = data.draw(st.integers(0, len(text)))
    assert_different(text, text[:index] + mark + text[index:])


@deterministic
@given(st.lists(st.sampled_from(WORDS), min_size=2, max_size=5), st.data())
def test_texts_that_differ_by_indentation_never_merge(lines, data):
    index = data.draw(st.integers(0, len(lines) - 1))
    indentation = data.draw(st.sampled_from([" ", "  ", "    ", "\t"]))
    indented = [*lines[:index], indentation + lines[index], *lines[index + 1 :]]
    assert_different("\n".join(lines), "\n".join(indented))


def test_labels_agree_only_if_equal(server):
    server.script = [" The answer is bill.", " The answer is pay bill."]
    vote = tt.SelfConsistency(make_signature(Literal["bill", "pay bill"]), 4, stop="never")
    assert vote(question="?").votes == {"bill": 2, "pay bill": 2}


def test_text_tie_is_won_by_the_most_central_sample():
    texts = ["Red cars rust slowly", "Old red vans rust fast", "Blue vans drive fast"]
    assert run_recorded_vote(*texts).answer == texts[1]


def test_text_vote_without_agreement_stops_at_the_sample_limit():
    p = run_recorded_vote(*DISTINCT_ANSWERS, stop="lead")
    assert (len(p.chains), p.stopped, p.confidence) == (8, "undecided", 0.2)
    sentences = [f"{text} is down the hall on the left" for text in DISTINCT_ANSWERS]
    assert len(run_recorded_vote(*sentences, stop="lead").chains) == 5


def test_judge_is_called_once_for_each_distinct_answer(server):
    server.script = lambda request: " 1." if "New answer: Big Apple" in request.text else " 0."

    class ReverseOrderSolver(Recorded):
        def forward(self, **inputs):
            time.sleep(0.03 * (3 - get_sample_context().path[-1]))
            return super().forward(**inputs)

    solver = ReverseOrderSolver("New York", "Boston", "Big Apple", "New York")
    p = tt.SelfConsistency(solver, 4, stop="never", same=tt.Judge())(question="?")
    assert p.votes == {"New York": 3, "Boston": 1}
    assert len(server.requests) == p.spent.requests == 2


def compare_with_model(a, b):
    return dspy.settings.lm(f"Are {a} and {b} the same?") == ["yes"]


def test_same_function_is_called_concurrently_up_to_the_sample_limit(server):
    server.script, server.delay = "no", 0.02
    run_recorded_vote(*DISTINCT_ANSWERS, stop="lead", same=compare_with_model)
    assert len(server.requests) == 8 * 7 / 2 and server.peak_in_flight > 1


@pytest.mark.parametrize("same", [compare_with_model, tt.Judge()])
def test_failed_judge_falls_back_to_comparison_by_value(server, same):
    server.script = Failure(500)
    assert run_recorded_vote("Paris", "Lyon", "It is Paris.", same=same).votes == {
        "Paris": 2,
        "Lyon": 1,
    }
