"""Votes on several outputs, models, dicts and lists."""

import json
from dataclasses import dataclass
from datetime import date
from typing import Literal

import dspy
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, make_signature, run_recorded_vote
from thinktwice.modules import get_result
from thinktwice.voting import record_merge


class Vendor(pydantic.BaseModel):
    name: str
    city: str | None = None


class Invoice(pydantic.BaseModel):
    vendor: Vendor
    total: float = pydantic.Field(alias="Total")
    due: date
    paid: bool


CORRECT_FIELDS = {"vendor": {"name": "Acme Ltd"}, "Total": 1250, "due": "2031-03-09", "paid": False}
FIELD_ERRORS = [
    {"Total": 125},
    {"vendor": {"name": "Apex Ltd"}},
    {"due": "2031-09-03"},
    {"paid": True},
    {"vendor": {"name": "Acme Ltd", "city": "Leeds"}},
]
INVOICES = [{"invoice": Invoice(**CORRECT_FIELDS | error)} for error in FIELD_ERRORS]


def vote_on_answers(*values, **options):
    return run_recorded_vote(*({"answer": value} for value in values), **options)


def test_each_field_takes_its_majority_value():
    p = run_recorded_vote(*INVOICES * 8, stop="lead")
    assert (p.invoice, len(p.chains), p.stopped) == (Invoice(**CORRECT_FIELDS), 5, "settled")
    paths = ["vendor.name", "vendor.city", "total", "due", "paid"]
    assert p.field_confidence == {f"invoice.{path}": 5 / 7 for path in paths}
    assert p.confidence == 5 / 7
    assert json.loads(json.dumps(p.toDict()))["invoice"]["due"] == "2031-03-09"


def test_merged_result_is_traced_only_if_a_sample_agrees_with_it(server):
    vote = tt.SelfConsistency(make_signature(Invoice), 5, stop="never")
    for errors, demo_count in ((FIELD_ERRORS, 0), ([*FIELD_ERRORS[:4], {}], 1)):
        replies = iter(json.dumps({"answer": CORRECT_FIELDS | error}) for error in errors)
        server.script = lambda r, replies=replies: next(replies) if "JSON" in r.text else " Hm."
        with dspy.context(trace=(trace := []), lm=server.lm(cache=False)):
            assert vote(question="?").answer == Invoice(**CORRECT_FIELDS)
        assert [outputs.answer["Total"] for _, _, outputs in trace] == [1250] * demo_count


def test_dotted_paths_select_the_voted_fields():
    assert run_recorded_vote(*INVOICES, fields="invoice.total").votes == {1250: 4, 125: 1}
    p = run_recorded_vote(*INVOICES[:3], fields=["invoice.total", "invoice.vendor.name"])
    assert (p.invoice.total, p.invoice.vendor.name) == (1250, "Acme Ltd")
    assert list(p.field_confidence) == ["invoice.total", "invoice.vendor.name"]
    with pytest.raises(tt.ConfigError, match=r"'invoice\.sum': choose from vendor, total"):
        run_recorded_vote(*INVOICES, fields="invoice.sum")


def test_invalid_merge_falls_back_to_the_medoid():
    class Bill(pydantic.BaseModel):
        net: int
        tax: int
        total: int

        @pydantic.model_validator(mode="after")
        def validate_total(self):
            assert self.net + self.tax == self.total
            return self

    bills = [Bill(net=n, tax=t, total=n + t) for n, t in ((10, 3), (11, 2), (10, 2), (9, 4))]
    p = vote_on_answers(*bills)
    assert p.answer is bills[0]
    assert p.field_confidence["answer.tax"] == 2 / 6


def test_free_text_does_not_delay_stopping_and_matches_the_winning_label():
    def make_row(label, number):
        return {"label": label, "summary": f"This is {label} for reason {number}, it seems."}

    p = run_recorded_vote(*(make_row("spam", number) for number in range(40)), stop="lead")
    assert (len(p.chains), p.confidence, p.stopped) == (3, 0.8, "settled")
    assert list(p.votes.values()) == [3]
    p = run_recorded_vote(
        make_row("ham", 0), make_row("ham", 0), *(make_row("spam", number) for number in range(3))
    )
    assert p.label == "spam" and "spam" in p.summary


@pytest.mark.parametrize(
    "text", ["第{}个原因说明这是垃圾邮件没有问题", "Why This Mail Is Spam, Part {}"]
)
def test_unspaced_and_title_case_texts_are_free_text(text):
    p = run_recorded_vote(
        *({"label": "spam", "title": text.format(n)} for n in range(9)), stop="lead"
    )
    assert (len(p.chains), p.confidence) == (3, 0.8)


@pytest.mark.parametrize(
    ("losing", "winning"),
    [
        ("No refund", ["Refunded", "Money returned", "Paid back"]),
        (None, [10, 11, 12]),
        ({}, [{"order": 1}, {"order": 1}, {"id": 1}]),
    ],
)
def test_field_without_majority_comes_from_samples_with_the_winning_label(losing, winning):
    rows = [{"approve": False, "detail": losing}] * 2
    p = run_recorded_vote(*rows, *({"approve": True, "detail": detail} for detail in winning))
    assert p.approve and p.detail in winning


def test_lists_that_differ_only_in_order_settle_after_three_samples():
    p = vote_on_answers(
        ["b", "a", "c"], ["a", "b", "c"], ["a", "c", "b"], *[["z"]] * 9, stop="lead"
    )
    assert (p.answer, len(p.chains), p.confidence) == (["a", "b", "c"], 3, 0.8)


@dataclass
class Line:
    item: str
    count: int
    price: int


@pytest.mark.parametrize(
    ("samples", "merged"),
    [
        ([["a", "x"], ["b", "a"], ["y", "b", "a"]], ["b", "a"]),
        ([["a", "a", "b"], ["a", "a"], ["a"]], ["a", "a"]),
        ([{"a", "x"}, {"a", "b"}, {"b", "a"}], {"a", "b"}),
        ([[1, 0, 1], [0, 1, 1], [1, 1, 0]], [1, 1, 1]),
        ([[10, 20, 30], [10, 25, 30], [10, 25, 31]], [10, 25, 30]),
        ([[3, 1, 2], [1, 2, 3], [1, 2, 3]], [1, 2, 3]),
        ([("a", 1), ("b", 2), ("a", 2)], ("a", 2)),
        ([["x"], [], []], []),
        ([["x"], None, None], None),
        ([{"a": [1], "b": [5]}, {"a": [1]}, {"a": [1], "c": 2}], {"a": [1]}),
        ([{"v": None}, {"v": {"k": 1}}, {"v": {"k": 1}}], {"v": {"k": 1}}),
        (
            [
                [Line("pen", 2, 30), Line("ink", 1, 5)],
                [Line("ink", 1, 5), Line("pen", 2, 3)],
                [Line("pin", 4, 7), Line("pen", 2, 3), Line("ink", 1, 5)],
            ],
            [Line("pen", 2, 3), Line("ink", 1, 5)],
        ),
    ],
)
def test_merge_returns_the_majority_of_each_item_and_field(samples, merged):
    assert (
        run_recorded_vote(*({"answer": sample, "ok": True} for sample in samples)).answer == merged
    )


def test_lossy_merge_falls_back_to_one_sample():
    steps = [["Open it", "Click save"], ["Start it", "Hit enter", "Wait"], ["Open it", "Press go"]]
    assert vote_on_answers(*steps).answer in steps
    assert vote_on_answers([], *steps).answer in steps
    assert vote_on_answers({"phone": 5}, {"tel": 5}, {"mobile": 5}).answer


def test_list_items_with_different_names_do_not_match():
    pen, ink, pad = ({"sku": sku, "count": 1, "unit": "box"} for sku in ("pen", "ink", "pad"))
    assert len(vote_on_answers([pen, ink], [pen, pad], [ink, pad]).answer) == 3


ATOMS = st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["a", "b c", "Dee"])
VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner)
)


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(VALUES, VALUES)
def test_merge_returns_the_value_that_a_majority_of_samples_has(value, outlier):
    p = run_recorded_vote(*({"answer": answer, "ok": True} for answer in (outlier, value, value)))
    assert p.answer == value
    assert 0 < get_result(p).confidence < 1


@pytest.mark.parametrize(
    ("written", "code", "is_agreement"),
    [("33.33", "100 / 3", True), ("$0.05", "20000.05 - 20000", True), ("0.3", "1 / 3", False)],
)
def test_rounded_answer_agrees_with_a_programs_result(server, written, code, is_agreement):
    server.script = lambda r: (
        f"\nanswer = {code}\n" if "Python" in r.text else f" The answer is {written}."
    )
    p = tt.programs.Auto(NUMBER)(question=QUESTION)
    assert (len(p.chains) == 2) == is_agreement
    assert p.answer == float(written.lstrip("$"))


def test_rounded_answers_do_not_agree_without_a_program():
    assert len(run_recorded_vote(0.3, 0.33, 0.333).votes) == 3


def test_field_with_an_alias_keeps_its_type(server):
    class Review(pydantic.BaseModel):
        mood: Literal["good", "very good"] = pydantic.Field(alias="Mood")

    moods = iter(["good", "very good", "very good"])
    server.script = lambda request: json.dumps({"answer": {"Mood": next(moods)}})
    p = tt.SelfConsistency(tt.Direct(make_signature(Review)), 3, stop="never")(question="?")
    assert (p.answer.mood, p.field_confidence) == ("very good", {"answer.mood": 0.6})


def test_vote_exposes_the_signature_of_a_stock_solver():
    vote = tt.SelfConsistency(dspy.ChainOfThought("question -> answer"))
    assert vote.signature.signature == "question -> answer"


@pytest.mark.parametrize("order", [("passage", "claim"), ("claim", "passage")])
def test_keyword_order_does_not_change_the_votes(server, order):
    server.script = [" The answer is Paris.", " The answer is Paris is the big old capital city."]
    inputs = {"passage": "It lies on a river.", "claim": "Which is the big old capital city?"}
    vote = tt.SelfConsistency("passage, claim -> answer", 2, stop="never")
    assert [*vote(**{name: inputs[name] for name in order}).votes.values()] == [2]


@pytest.mark.parametrize(
    ("name", "texts", "fields"),
    [
        ("answer", ["Yes, you may send it back.", "No, it is too late for that."], None),
        (
            "reply",
            ["Yes, you may send it back.", "No, it is too late for that."],
            ["reply", "page"],
        ),
        ("period", ["14 calendar days", "90 calendar days"], None),
        ("address", ["12 Elm Street, Old Town", "7 Mill Lane, Upper Ford"], None),
    ],
)
def test_contradictory_texts_do_not_settle_the_vote(name, texts, fields):
    p = run_recorded_vote(*({name: text, "page": 1} for text in texts), stop="quick", fields=fields)
    assert (p.confidence, p.stopped) == (0.5, "ceiling")


def make_refund_call(order, reason):
    calls = [{"name": "refund", "args": {"reason": reason, "order": order}}]
    return {"calls": dspy.ToolCalls(tool_calls=calls)}


def test_varied_reasons_do_not_split_the_vote_on_a_tool_call():
    p = run_recorded_vote(
        make_refund_call(70, "asked"),
        make_refund_call(70, "asked"),
        make_refund_call(7, "late"),
        make_refund_call(7, "lost"),
        make_refund_call(7, "wet"),
    )
    assert p.calls.tool_calls[0].args["order"] == 7
    assert p.calls.tool_calls[0].args["reason"] in ("late", "lost", "wet")


@pytest.mark.parametrize(
    ("signature", "paths"),
    [
        ("question -> city: str | None, page: int | None", ["city", "page"]),
        ("question -> cities: list[str] | None", ["cities"]),
    ],
)
def test_all_none_outputs_have_a_field_confidence(server, signature, paths):
    server.script = json.dumps(dict.fromkeys(paths))
    p = tt.SelfConsistency(signature)(question="?")
    assert p.field_confidence == dict.fromkeys(paths, 0.8)


def test_summaries_with_the_same_number_are_free_text():
    texts = ["Charged twice for order 1234", "Order 1234 was billed double", "Two charges on 1234"]
    p = run_recorded_vote(*({"urgent": True, "summary": text} for text in texts * 3), stop="lead")
    assert (p.confidence, p.stopped) == (0.8, "settled")


def test_shared_reason_does_not_select_the_order_number():
    orders = [(1, "asked"), (2, "asked"), (3, "asked"), (7, "late"), (7, "lost")]
    p = run_recorded_vote(
        *(make_refund_call(*arguments) for arguments in orders), repeat_tools=True
    )
    assert p.calls.tool_calls[0].args["order"] == 7


def test_code_beside_a_label_is_not_free_text():
    queries = [f"select name from users order by {column} desc" for column in ("age", "id", "name")]
    p = run_recorded_vote(*({"safe": True, "query": query} for query in queries))
    assert p.confidence == p.field_confidence["query"] == 0.4


def test_equal_list_items_are_matched_without_comparing_all_pairs(monkeypatch):
    comparisons = []
    monkeypatch.setattr(
        record_merge, "_compute_similarity", lambda a, b: comparisons.append(a) or 0
    )
    items = [{"sku": f"pen {number}", "count": number} for number in range(300)]
    extra = [{"sku": name, "count": 1} for name in ("ink", "pad")]
    assert vote_on_answers(items, [*items, extra[0]], [*items, extra[1]]).answer == items
    assert len(comparisons) < len(items)


def test_fields_option_may_be_an_iterator():
    outputs = [{"page": page, "ok": True} for page in range(3)]
    assert run_recorded_vote(*outputs, fields=iter(["page"])).confidence == 0.4
