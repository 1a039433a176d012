from decimal import Decimal
from fractions import Fraction
from typing import Literal

from hypothesis import given, settings
from hypothesis import strategies as st

from thinktwice.metrics import (
    extract_answer,
    find_answer,
    find_first,
    find_mentions,
    format_answer,
    same_answer,
)
from thinktwice.signatures import Math

deterministic = settings(max_examples=150, derandomize=True, deadline=None, database=None)

Letter = Literal["A", "B", "I"]
TYPED_VALUES = st.one_of(
    st.tuples(st.just(answer_type), values)
    for answer_type, values in [
        (int, st.integers()),
        (float, st.floats(allow_nan=False, allow_infinity=False)),
        (Fraction, st.fractions()),
        (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
        (bool, st.booleans()),
        (Letter, st.sampled_from(["A", "B", "I"])),
        (str, st.from_regex(r"[A-Za-z0-9]{1,8}( [A-Za-z0-9]{1,8}){0,2}", fullmatch=True)),
        (list[int], st.lists(st.integers(), max_size=4)),
    ]
)
FRAGMENTS = [
    *"{}[]()$-+=/.,:\"'\n 07AeQ½",
    *["The answer is ", r"\boxed{", r"\frac", "**", "<think>", "</think>", "```", "no", "one"],
]
REPLIES = st.lists(st.sampled_from(FRAGMENTS) | st.characters(), max_size=25).map("".join)
TYPES = st.sampled_from([int, float, Decimal, bool, Letter, str, Math, list[int], dict[str, int]])


@deterministic
@given(TYPED_VALUES)
def test_extract_answer_round_trips_formatted_value(typed_value):
    answer_type, value = typed_value
    assert extract_answer(f"The answer is {format_answer(value)}.", answer_type) == value
    assert same_answer(format_answer(value), value, answer_type)


@deterministic
@given(st.integers(), st.sampled_from(["${:,}.00", "**{}**", r"\(\boxed{{{:,}}}\)", "{} km"]))
def test_extract_answer_ignores_markup_around_number(number, template):
    assert extract_answer(f"3 + 4 = 7.\nFinal answer: {template.format(number)}", int) == number


@deterministic
@given(REPLIES, TYPES)
def test_match_spans_are_within_bounds_for_any_reply(text, answer_type):
    mentions = find_mentions(text, answer_type)
    matches = [find_answer(text, answer_type), find_first(text, answer_type), *mentions]
    assert all(0 <= match.span[0] < match.span[1] <= len(text) for match in matches if match)
    assert mentions == sorted(mentions, key=lambda match: match.span)
