import re
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinktwice.modules.mathprompter import make_template


@pytest.mark.parametrize(
    ("question", "text", "values"),
    [
        ("It costs $1,250.50.", "It costs $A.", ["1250.5"]),
        ("Take 15% off .5 of 2e3.", "Take A% off B of C.", [15, "1/2", 2000]),
        ("Use 3/4, 2 1/2 or 1½ cups.", "Use A, B or C cups.", ["3/4", "5/2", "3/2"]),
        ("On the 2nd, at 3:30, 4 left.", "On the 2nd, at 3:30, A left.", [4]),
        ("The ratio is 3:10, or 6:5.", "The ratio is A:B, or C:D.", [3, 10, 6, 5]),
        ("On 3/4/2021 seat B12 cost 9.", "On 3/4/2021 seat B12 cost A.", [9]),
        ("Add 7 and 7.", "Add A and B.", [7, 7]),
        ("Add 1, 2, 30.", "Add A, B, C.", [1, 2, 30]),
        ("What is 1,250 + 1,000,000?", "What is A + B?", [1250, 10**6]),
        ("Take 0.125 of 1250.375 or 2^3.", "Take A of B or C^D.", ["1/8", "1250.375", 2, 3]),
        ("It is -4 on a 10-day trip.", "It is -A on a B-day trip.", [4, 10]),
        ("Pay Rs20 for 5kg of 2x4.", "Pay Rs A for B kg of C x D.", [20, 5, 2, 4]),
        ("A box holds 6.", "A box holds B.", [6]),
        ("Team A has 6, team B's 2.", "Team A has C, team B's D.", [6, 2]),
        ("What is 1/0?", "What is A/B?", [1, 0]),
        ("Twice three is what?", "Twice three is what?", []),
    ],
)
def test_make_template_replaces_quantities_with_variables(question, text, values):
    template = make_template(question)
    assert template.text == text
    assert list(template.mapping.values()) == [Fraction(value) for value in values]


@pytest.mark.parametrize(
    "text",
    [
        *("2.400", "1,250", "0,125", "2,5", "1.250,50", "1,00,000", "1'250", "1,2,30"),
        *("10 000", "1\u202f250,5", "1e+20", "2E5", "0x1F", "0.333..."),
        *("10-4/2", "x^3/4", "8/2**x", "x / 6/2", "√9/4", "10/2!", "8/2²"),
    ],
)
def test_ambiguous_number_is_not_replaced(text):
    template = make_template(f"Nimm {text} mal 7.")
    assert (template.text, template.mapping) == (f"Nimm {text} mal A.", {"A": 7})


def test_long_number_is_replaced_only_up_to_max_length():
    assert make_template(f"Halve {10**150}.").mapping == {"A": 10**150}
    assert make_template(f"Halve {'9' * 20_000}.").mapping == {}


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 10**7), min_size=27, max_size=60))
def test_mapping_restores_question_with_more_numbers_than_letters(numbers):
    question = "A list I made of the prices: " + ", ".join(f"{number:,}" for number in numbers)
    template = make_template(question)

    def restore_number(name):
        return f"{int(template.mapping[name[0]]):,}" if name[0] in template.mapping else name[0]

    assert list(template.mapping.values()) == numbers
    assert re.sub(r"\w+", restore_number, template.text) == question


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.text("0123.,/:-% ½ABex"))
def test_every_variable_occurs_exactly_once(question):
    template = make_template(question)
    words = re.findall(r"[A-Za-z0-9]+", template.text)
    assert [word for word in words if word in template.mapping] == list(template.mapping)
