import subprocess
import sys
from datetime import date
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field

from thinktwice.metrics import extract_answer, find_answer, find_first, find_mentions
from thinktwice.signatures import Math

Letter = Literal["A", "B", "C", "D"]
Tone = Literal["positive", "very positive", "negative", "neutral"]


class Status(Enum):
    OPEN = "open"
    BUSY = "in_progress"


class Item(BaseModel):
    name: str
    price: int


NUMBER_CASES = [
    ("The bill comes to $1,250.00.", 1250),
    (r"\[ \boxed{\frac{3}{4}} \]", Fraction(3, 4)),
    (r"\boxed{-\dfrac12}", Fraction(-1, 2)),
    (r"\boxed{\$12{,}500 \text{ per year}}", 12500),
    (r"\boxed{10,\!000}", 10000),
    (r"\boxed{x = 5}", 5),
    (r"\boxed{12 \text{ cm}^2}", 12),
    (r"\boxed{90^\circ}", 90),
    (r"\boxed{2\frac{1}{2}}", Fraction(5, 2)),
    (r"\boxed{2.5 \times 10^{-3}}", Fraction(1, 400)),
    ("Check: 10 + 2*17 = 44.\nFinal Answer: **58**", 58),
    ("The answer is 58. Check: 10 + 2*17 = 44.", 58),
    ("The answer is eight.", 8),
    ("The answer is two hundred and forty-five.", 245),
    ("The answer is three quarters.", Fraction(3, 4)),
    ("The answer is 2.5 million people.", 2_500_000),
    ("The answer is 2 1/2 cups.", Fraction(5, 2)),
    ("The answer is 1½.", Fraction(3, 2)),
    ("The answer is −7.", -7),
    ("The answer is -$7.", -7),
    ("The answer is negative seven.", -7),
    ("The answer is 25%.", 25),
    ("The answer is 3 + 4 = 7.", 7),
    ("The answer is 3 hats + 4 hats = 7 hats.", 7),
    ("So the answer is 9, since 9 * 2 = 18.", 9),
    ("The answer is 9 (half of 18).", 9),
    ("So the answer is 7 (3 + 4).", 7),
    ("So the answer is 18 in 2 days. So there.", 18),
    ("The answer is not 5, it is 6.", 6),
    ("The answer is 5. Wait, I missed one. The answer is 6.", 6),
    ("The answer is 12 for Monday. Then 12 + 5 = 17. So she has 17.", 17),
    ("The answer is 18. I hope this answer is helpful!", 18),
    ("The answer is 18.\nShe sells 16 - 7 = 9 eggs at $2.", 18),
    ("정답은 18개입니다", 18),
    ("정답은 3만 5천원입니다", 35000),
    ("<answer>42</answer>", 42),
    ("#### 1. Add up\n3 + 4 = 7\n#### 7", 7),
    ("The answer is 11.\nQ: Bo has 3 hats and buys 2.\nA: The answer is 5.", 11),
    ("Let me restate.\nQuestion: what is 3 + 4?\nIt is 7.", 7),
    ("<think>The answer is 3.</think>It is 4.", 4),
    ("So she makes **$18** in 2 days.", 18),
    ("So she makes $18 in 2 days.", 18),
    ("After 3 hours the tank holds 40 litres.", 40),
    ("10-4 = 6, so 6 are left for each one.", 6),
    ("1. She has 5.\n2. She doubles them to 10.\n3. Done.", 10),
    ("Gate B-12", 12),
    ("The flat costs $1.2M.", 1_200_000),
    ("The answer is $5k.", 5000),
    ("The answer is half a dozen.", 6),
    ("The answer is 1 250 000.", 1_250_000),
    ("The answer is 40 000 km.", 40_000),
    ("The answer is 2 100 dollar bills.", 2),
    ("The answer is \u20115.", -5),
    (r"\boxed{-\$ 1\ 200}", -1200),
    ("<thinking>The answer is 3.</thinking>It is 4.", 4),
    ('{"answer": 7, "working": "3 + 4, in 2 steps"}', 7),
    ("The answer is 42.\n\nLet me know if it helps, and then I can do one more!", 42),
    ("So she has 42 plums. I hope these 3 steps help!", 42),
    ("So she has 42 plums.\n\n**Confidence:** 95%", 42),
    ("So she has 42 plums.\n\nNote: a month is taken as 30 days.", 42),
    ("Note: she has 42 plums.", 42),
    ("The area is 12.5 (rounded to 1 decimal place).", Fraction(25, 2)),
    ("Therefore, Tom needs 5 boxes to pack 60 eggs.", 5),
    ("So he pays $45 if he buys 3 shirts.", 45),
    ("He has 8 left because he ate 2.", 8),
    ("He had 5, and when he buys 3 he has 8.", 8),
    ("We add 5 and 3 to get 8.", 8),
    ("That leaves 11 - 3, or 8 plums.", 8),
    ("That leaves (11 - 3) or 8 plums.", 8),
]
REPLIES_WITHOUT_NUMBER = [
    "",
    r"Put your answer in \boxed{}.",
    "She has 5 + 3 = 8. Then 8 *",
    "She has 5 + 3 = 8. Then 8 + 4",
    "She has 5 + 3 = 8. Then 8 + 4 =",
    r"She has 8, so \boxed{1",
    r"With 2 sides, \boxed{2\sqrt{3}}",
    "She has 8. The answer is unknown.",
    "The answer is 5 or 6.",
    "The answer is 10-12.",
    "The answer is either 5 or 6.",
    "She has 5 or 6 plums.",
    "Die Antwort ist 3,5.",
    "Die Antwort ist 45.000 Euro.",
    "Es kostet 45'000 Franken.",
    r"\boxed{2{,}5}",
    r"\boxed{(3, 5)}",
    r"\boxed{0.\overline{3}}",
    r"\boxed{\binom{5}{2}}",
    r"\boxed{\sqrt[3]{2}}",
    r"\boxed{\log 2}",
    r"\boxed{5!}",
    r"\boxed{2x}",
    r"\boxed{101_2}",
    "The answer is 2^10.",
    "The answer is 1/0.",
    "The answer is 1e999999999.",
    "<think>So far 3 + 4 = 7.",
]
TYPED_CASES = [
    ("It takes 5 trips. The answer is 2.5.", int, None),
    ("The answer is 18.0.", int, 18),
    ("The answer is 12345678901234567890123.", int, 12345678901234567890123),
    ("The answer is $0.10.", Decimal, Decimal("0.10")),
    ("The answer is 1e400.", float, None),
    ("The answer is 11.", Annotated[int, Field(ge=1, le=10)], None),
    ("The answer is 7.", Annotated[int, Field(ge=1, le=10)] | None, 7),
    ("The answer is (B) A dog.", Letter, "B"),
    ("B) is right. A train is slower.", Letter, "B"),
    ("The answer is A because C is too big.", Letter, "A"),
    ("The answer is b.", Letter, "B"),
    (r"\boxed{\text{(C)}}", Letter, "C"),
    ("So it is B. Option D is wrong.", Letter, "B"),
    ("A train leaves at a quarter to nine.", Letter, None),
    ("B looks close. The answer is F.", Letter, None),
    ("The answer is A or B.", Letter, None),
    ("The tone is negative, not positive.", Tone, "negative"),
    ("It is not positive.", Tone, None),
    ("The answer is A and C.", Letter, None),
    ("So it is (A) or (C).", Letter, None),
    ("The answer is B.\n- C) Rome is in Italy, so no.\n- D) Bonn is German.", Letter, "B"),
    ("The answer is B. Wait, that is too small, so it is C.", Letter, "C"),
    ("**B**\n\nThe others, such as C, lie further south.", Letter, "B"),
    ("The tone is positive. It has a few negative remarks.", Tone, "positive"),
    ("The answer is Prof. Ada King Jr. Hall.", str, "Prof. Ada King Jr. Hall"),
    ("The answer is:\n```text\nParis\n```", str, "```text\nParis\n```"),
    ("The answer is:\n\n> Paris", str, "Paris"),
    ("The answer is $5$, when $x = 2$.", Math, Math("5")),
    ("The answer is Very Positive.", Tone, "very positive"),
    ("The answer is C++.", Literal["C", "C++"], "C++"),
    ("The answer is 10.", Literal[1, 2, 10], 10),
    ("The ticket is in progress.", Status, Status.BUSY),
    ("The answer is correct.", Literal["correct", "incorrect"], "correct"),
    ("So, no, it would sink.", bool, False),
    ("Yes, although the rumour was false.", bool, True),
    ("The claim is not true.", bool, False),
    ("There is no evidence either way.", bool, None),
    ("The answer is Paris. It lies on the Seine.", str, "Paris. It lies on the Seine."),
    ("**Final answer: John F. Kennedy**", str, "John F. Kennedy"),
    ('So the final answer is "St. Louis".', str, "St. Louis"),
    ("The answer is **Paris** and **Lyon**.", str, "Paris and Lyon"),
    ('The answer is "Blue Tide" magazine.', str, '"Blue Tide" magazine'),
    ("The answer is March 9, 2031.", date, date(2031, 3, 9)),
    ("The answer is 19/03/2031.", date, date(2031, 3, 19)),
    ("The answer is 2031-03-09.", date, date(2031, 3, 9)),
    ("The answer is 03/04/2031.", date, None),
    ("The answer is March 2031.", date, None),
    (r"So $x = 2$ and \boxed{\frac{\sqrt{3}}{2}}.", Math, Math(r"\frac{\sqrt{3}}{2}")),
    (r"The answer is $2\pi$ metres.", Math, Math(r"2\pi")),
    ("The answer is:\n\\[\nx^2 + 1\n\\]", Math, Math("x^2 + 1")),
    (r"From \(x = 1\) we reach \((1, 2]\).", Math, Math("(1, 2]")),
    ("x^2 + 1", Math, Math("x^2 + 1")),
    ("The answer is 2, 3 and 5.", list[int], [2, 3, 5]),
    ("The primes are 2, 3, and 5.", list[int], [2, 3, 5]),
    ("The answer is $1,250, $3 and $40.", list[int], [1250, 3, 40]),
    ("The answer is:\n- red\n- **dark blue**", list[str], ["red", "dark blue"]),
    ("First [1, 2], then:\n```json\n[3, 4,]\n```", list[int], [3, 4]),
    ("The answer is [].", list[int], []),
    ("The answer is [1, 2.5].", list[int], None),
    ("The answer is [1, 2, 3", list[int], None),
    ("Here: {'a': '1,200'}", dict[str, int], {"a": 1200}),
    ('So {"name": "pen}", "price": "$1,250"} it is.', Item, Item(name="pen}", price=1250)),
    ("**Name:** pen\n**Price:** $3", Item, Item(name="pen", price=3)),
    ('[{"name": "pen", "price": 3}, {"name": "ink", "pri', list[Item], None),
]


@pytest.mark.parametrize(("text", "expected"), NUMBER_CASES)
def test_extract_answer_parses_number_notations(text, expected):
    assert extract_answer(text, Fraction) == expected


@pytest.mark.parametrize("text", REPLIES_WITHOUT_NUMBER)
def test_find_answer_returns_none_for_missing_or_ambiguous_number(text):
    assert find_answer(text, float) is None


@pytest.mark.parametrize(("text", "answer_type", "expected"), TYPED_CASES)
def test_extract_answer_returns_value_of_requested_type(text, answer_type, expected):
    answer = extract_answer(text, answer_type)
    assert (answer, type(answer)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("text", "answer_type", "expected"),
    [
        ("3 + 4 = 7\n#### 7\nThat took 2 steps.", int, 7),
        ("### Final Answer\n\n7 hats and 2 caps", int, 7),
        ("Yes\nThe rumour was false.", bool, True),
        ("The answer is:\n- red\n\n- blue", list[str], ["red", "blue"]),
        ("name: pen\nprice: 3\n\nThat makes 2 fields.", Item, Item(name="pen", price=3)),
    ],
)
@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_extract_answer_accepts_lf_and_crlf(text, answer_type, expected, line_ending):
    assert extract_answer(text.replace("\n", line_ending), answer_type) == expected


@pytest.mark.parametrize(
    ("text", "stated"),
    [
        ("So the answer is 7.", True),
        ("**Answer:** 7 hours", True),
        ("**Answer:** 7 hats", False),
        ("### Final Answer\n\nShe has 7 hats.", False),
        (r"She has \(\boxed{7}\) dollars in the bank.", True),
        (r"She has \(\boxed{7}\) hats.", False),
        ("#### 7", True),
        (" **$7**. ", True),
        ("She has 7 hats.", False),
        ("One way to find the answer is to count all 7 hats.", False),
        ("If the answer is 7, it fits.", False),
        ("The answer is 3 for the first box. Next, 3 + 4 = 7.", False),
        ("Final answer: 6. Wait, I missed a hat, so she has 7.", False),
    ],
)
def test_find_answer_sets_stated_only_for_explicit_final_answer(text, stated):
    match = find_answer(text, int)
    assert (match.value, match.stated) == (7, stated)


@pytest.mark.parametrize(
    ("text", "answer_type", "expected"),
    [
        ("<think>9?</think> The answer is **$1,250.50**.", float, "1,250.50"),
        ("It falls to -3.", int, "-3"),
        (r"\boxed{\frac{3}{4}}", Fraction, r"\frac{3}{4}"),
        ("The answer is (B).", Letter, "B"),
        ('The answer is "nose".', str, "nose"),
        (r"\boxed{ x + 1 }", Math, "x + 1"),
    ],
)
def test_find_answer_span_excludes_markup(text, answer_type, expected):
    assert text[slice(*find_answer(text, answer_type).span)] == expected


@pytest.mark.parametrize(
    ("text", "answer_type", "expected"),
    [
        (" 18.\n\nShe works 2 days.", int, 18),
        (" 3/4 of 8", float, 0.75),
        (" 2.5, or about 3", int, None),
        (" eight, out of 20", int, 8),
        (" Answer: (C), not D", Letter, "C"),
        ("Therefore, among A through D, the answer is C.", Letter, "C"),
        ("The answer (Yes or No) is No.", bool, False),
        (' "nose".', str, "nose"),
        ("Therefore, the answer is Paris.", str, "Paris"),
        (r" $\sqrt{2}$.", Math, r"\sqrt{2}"),
        (" 2, 3 and 5.", list[int], [2, 3, 5]),
    ],
)
def test_find_first_returns_first_candidate_after_trigger(text, answer_type, expected):
    match = find_first(text, answer_type)
    assert (match and match.value) == expected


@pytest.mark.parametrize("answer", ['"n-o-s-e"', '"no" + "se"', "found by joining them"])
def test_find_answer_does_not_set_stated_for_unconcatenated_text(answer):
    assert not find_answer(f"So the final answer is {answer}.", str).stated


def test_find_mentions_returns_every_valid_value():
    numbers = find_mentions("Pages 10-12 take 2.5 h at -3 C", int)
    letters = find_mentions("A cat picks (B), then A.", Letter)
    assert [match.value for match in numbers] == [10, 12, -3]
    assert [match.value for match in letters] == ["B", "A"]


def test_metrics_import_does_not_load_large_dependencies():
    script = (
        "import sys, thinktwice.metrics;"
        "print(sorted({'dspy', 'sympy', 'litellm', 'datasets'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"


def test_extract_answer_treats_int_float_union_as_number():
    assert extract_answer("She has 5 apples.", int | float) == 5
    assert extract_answer("It weighs 2.5 kg.", int | float | None) == 2.5


@pytest.mark.parametrize("sign", "$€£₹¥₩")
def test_extract_answer_accepts_every_currency_sign(sign):
    assert extract_answer(f"The answer is -{sign}500.", int) == -500
    assert extract_answer(f"The answer is {sign}5k.", int) == 5000
