"""Scalar answers: free text, None, and the second request after an ambiguous reply."""

import json
from datetime import date
from typing import Annotated, Literal

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, call_with_lm, make_signature
from tests.scripted_server import Failure, Reply
from thinktwice.metrics import same_answer
from thinktwice.signatures import Math

Letter = Literal[tuple("ABCDEFGHIJ")]
TEXTS = [
    "1. Open Settings\n2. Click Regenerate",
    "```sql\nSELECT name\nFROM users\nWHERE active\n```",
    "Jan. 5, 2020",
    "Yes. But only with a receipt.",
    "You can't claim a monitor because IT provides one",
    "Dear Ann, thanks for asking. Sadly the answer is no.",
    "Here is the quiz.\nQ1: What is 2+2?\nAnswer: 4",
    *("git add .", "__init__", "**kwargs", "Acme Inc.", "U.S."),
    "Q: Is it free?\nAnswer: Yes or no, by plan.\nQ: Who pays?\nAnswer: You do.",
]


@pytest.mark.parametrize("method", [tt.ZeroShotCoT, tt.Direct, tt.programs.Auto])
@pytest.mark.parametrize("prefix", ["", "The answer is "])
@pytest.mark.parametrize("text", TEXTS)
def test_text_answer_is_returned_in_full(server, method, prefix, text):
    server.script = prefix + text
    assert method("question -> answer")(question="?").answer == text


def test_text_field_of_record_is_returned_in_full(server):
    server.script = json.dumps({"title": TEXTS[3], "body": TEXTS[-1]})
    prediction = tt.ZeroShotCoT("question -> title, body")(question="?")
    assert (prediction.title, prediction.body) == (TEXTS[3], TEXTS[-1])


def test_code_output_is_parsed_and_missing_output_uses_default(server):
    class Fix(dspy.Signature):
        bug: str = dspy.InputField()
        patch: dspy.Code = dspy.OutputField()
        tags: list[str] = dspy.OutputField(default=[])

    server.script = json.dumps({"patch": "def f():\n    return 1"})
    prediction = tt.SelfConsistency(Fix)(bug="?")
    assert (prediction.patch.code, prediction.tags) == ("def f():\n    return 1", [])


def test_short_text_answer_excludes_explanation(server):
    server.script = [" The answer is Paris. It lies on the Seine.", " **Paris**."]
    assert tt.ZeroShotCoT("question -> answer")(question="?").answer == "Paris"


def test_text_answer_that_refers_to_reasoning_is_requested_again(server):
    server.script = [TEXTS[0], " Follow the steps above.", TEXTS[0]]
    assert tt.ZeroShotCoT("question -> answer")(question="?").answer == TEXTS[0]


def test_text_answer_is_truncated_only_by_explicit_max_tokens(server):
    long_text = " ".join(f"Line {number} is {number**3}." for number in range(400))
    server.script = long_text
    assert tt.Direct("question -> answer")(question="?").answer == long_text
    with pytest.raises(tt.NoAnswerError, match="Raise max_tokens"):
        tt.Direct("question -> answer", max_tokens=50)(question="?")


def test_repetitive_truncated_text_is_not_retried(server):
    server.script = "And again. " * 1000
    with pytest.raises(tt.NoAnswerError, match="token limit"):
        tt.Direct("question -> answer")(question="?")
    assert len(server.requests) == 1


@pytest.mark.parametrize("answer_type", [int, str, bool, Letter, date, list[int]])
@pytest.mark.parametrize("method", [tt.ZeroShotCoT, tt.SelfConsistency, tt.programs.Auto])
def test_none_is_an_answer_for_optional_type(server, method, answer_type):
    server.script = " The answer is None."
    assert method(make_signature(answer_type | None))(question="?").answer is None
    assert len(server.requests) <= 6


@pytest.mark.parametrize("is_dspy_predictor", [False, True])
def test_none_majority_outvotes_single_number(server, is_dspy_predictor):
    signature = make_signature(int | None)
    server.script = lambda request: f"<answer>{'null' if request.number else 40}</answer>"
    vote = tt.SelfConsistency(
        dspy.Predict(signature) if is_dspy_predictor else signature, 10, stop="never"
    )
    assert vote(question="?").votes == {None: 9, 40: 1}


def test_unparsable_reply_raises_instead_of_returning_none(server):
    server.script = " It is hard to say."
    with pytest.raises(tt.NoAnswerError):
        tt.ZeroShotCoT(make_signature(int | None))(question="?")


@pytest.mark.parametrize(
    ("reply", "answer_type", "expected"),
    [
        ("Die Antwort ist 3,5.", float, 3.5),
        ("Die Antwort ist 45.000 Euro.", float, 45000),
        ("Die Antwort ist 2 Millionen.", float, 2e6),
        ("Wir rechnen so weiter. Die Antwort ist 2.400 Euro.", float, 2400),
        ("Wir teilen neun durch acht. Die Antwort ist 1,125.", float, 1.125),
        ("Die Miete ist 1.000 Euro im Monat.\nThe answer is 2.000.", int, 2000),
        ("Wir teilen neun durch acht.\nThe answer is 1,125.", float, 1.125),
        ("The answer is 12 EUR in Mio.", float, 12e6),
        ("The answer is 3 hours of sleep and thirty minutes.", float, 3.5),
        ("The answer is != 5.", int, 6),
        ("The answer is ($1,250.00).", float, -1250),
        ("The answer is 0,125.", float, 0.125),
        ("The answer is 1.250.000.", int, 1_250_000),
        (r"\boxed{1.5 \text{ million}}", float, 1.5e6),
        (r"It costs \(\boxed{3}\) juta.", float, 3e6),
        ("The answer is 3 tysiące.", float, 3000),
        ("The answer is 3 (in thousands).", float, 3000),
        ("The answer is 3 dollars in thousands.", float, 3000),
        ("The answer is 5 squared.", float, 25),
        ("The answer is > 5.", int, 6),
        ("Final answer: a loss of 5.", int, -5),
        ("The answer is 5/5.", int, 5),
        ("The answer is 4/5.", float, 4),
        ("A resposta é 7 mil.", float, 7000),
        ("答えは1万2000円です。", float, 12000),
        (r"\boxed{2{,}5}", float, 2.5),
        ("The answer is 3.2 × 10⁻⁴ mol.", float, 0.00032),
        ("The answer is **2.5** million.", float, 2.5e6),
        ("The answer is 3 dollars and 50 cents.", float, 3.5),
        ("The answer is 2 hours 30 minutes.", float, 2.5),
        ("The answer is 3 dollars and fifty cents.", float, 3.5),
        ("The answer is 2 and a half.", float, 2.5),
        ("The answer is 5 below zero.", float, -5),
        ("The answer is 1.5M.", float, 1.5e6),
        ("Die Summe ist also klar.\nAnswer: 1.250 €", float, 1250),
        ("The answer is 1 in 4.", float, 0.25),
        ("The answer is (B).\n\\[ \\boxed{2.5\\ \\text{A}} \\]", Letter, "B"),
        (r"\boxed{2.5\ \text{A}}", Letter, "B"),
        ("The answer is B. A common mistake is to choose C.", Letter, "B"),
        ("Réponse : C\nLe choix A est faux.", Letter, "C"),
        ("I cannot tell. I would need the diagram.", Letter, "C"),
        ("The answer is (C).\n\nQuestion 2: Which gas?\nThe answer is (A).", Letter, "C"),
        ('I must write "answer": "A". Copper conducts.\n\n`answer`: "D"', Letter, "D"),
        ("I would give it 4 out of 5.", Literal[1, 2, 3, 4, 5], 4),
        ("The answer is 03/04/2031.", date, "2031-04-03"),
        ("[THINK]The final answer is 9. Recount.[/THINK]There are 12 cups.", int, 12),
        (r"<mm:think>Draft: \boxed{9}.</mm:think>There are 12 cups.", int, 12),
        ("analysisFirst guess, the answer is 9. Recount.assistantfinal12", int, 12),
        ("<think>\n3 * 4 = 12.\n\n\\boxed{12}", int, 12),
        (r"\boxed{35 percent}", Math, r"35\%"),
        (r"\boxed{\frac{30,000}{\pi}}", Math, r"\frac{30000}{\pi}"),
        (r"\boxed{9^{\mathrm{th}} \text{ grade}}", Math, "9"),
    ],
)
def test_reply_is_parsed_correctly_or_requested_as_json(server, reply, answer_type, expected):
    """The model repeats its reply, unless the request is for JSON."""
    server.script = lambda request: (
        json.dumps({"answer": expected}) if "JSON" in request.question else reply
    )
    assert same_answer(
        tt.ZeroShotCoT(make_signature(answer_type))(question="?").answer, expected, answer_type
    )


def test_json_schema_matches_answer_type_and_is_omitted_after_rejection(server):
    def make_reply(request):
        if "response_format" in request.body:
            return Failure(400, "This response_format type is unavailable now")
        return '{"answer": 3.5}' if "JSON" in request.question else Reply("Die Antwort ist 3,5.")

    server.script = make_reply
    assert call_with_lm(server.lm()).answer == 3.5
    schema = server.requests[-2].body["response_format"]["json_schema"]["schema"]
    assert schema["properties"]["answer"]["type"] == "number"
    server.requests.clear()
    assert tt.ZeroShotCoT(NUMBER)(question=f"Again: {QUESTION}").answer == 3.5
    assert not any("response_format" in request.body for request in server.requests)


@pytest.mark.parametrize("reply", ["5/5", "The answer is 5/5.", '{"answer": "5/5"}'])
@pytest.mark.parametrize("number_type", [int, float])
def test_score_out_of_the_declared_maximum_is_its_numerator(server, reply, number_type):
    server.script = reply
    rating = Annotated[number_type, pydantic.Field(ge=1, le=5)]
    assert tt.Direct(make_signature(rating))(question="?").answer == 5


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("    x = 1\n    return x", "    x = 1\n    return x"),
        ("The answer is:\n\n    x = 1\n    return x\n", "    x = 1\n    return x"),
        ("<think>Indent it.</think>\n    x = 1\n    return x", "    x = 1\n    return x"),
        (" Dear Ann,\nthanks.", "Dear Ann,\nthanks."),
        ('"Loading..."', "Loading..."),
        ("`__init__`", "__init__"),
        ('"*.py"', "*.py"),
        ("src/**", "src/**"),
        (r"\d+.", r"\d+."),
        (r"\[a-z\]", r"\[a-z\]"),
        ("The answer is 3.1.", "3.1"),
        ("The answer is 3.10.", "3.10"),
        ("France has one capital.\nThe answer is Paris", "Paris"),
        ("x = 1\n# The answer is x", "x = 1\n# The answer is x"),
    ],
)
def test_text_answer_loses_only_prefix_and_markup(server, reply, expected):
    server.script = reply
    lm = server.lm("openai/scripted", model_type="chat")
    assert tt.Direct("question -> answer")(question="?", lm=lm).answer == expected


def test_separator_in_short_reply_is_parsed_in_language_of_chain(server):
    def make_script(reasoning):
        def make_reply(request):
            if "JSON" in request.question:
                return '{"answer": 1.125}'
            return " 1,125." if "numerals" in request.text else reasoning

        return make_reply

    server.script = make_script(" Wir teilen neun durch acht.")
    assert call_with_lm(server.lm(), question="Was ist neun Achtel?").answer == 1.125
    server.script = make_script(" She adds the two amounts.")
    assert call_with_lm(server.lm()).answer == 1125


@pytest.mark.parametrize(
    ("reasoning", "answer_type"),
    [
        (" So she pays 3 dollars and 50 cents.", float),
        (" Jadi harganya adalah 3 juta.", float),
        (" France has one capital, and it lies on the Seine.", str),
    ],
)
def test_failed_second_request_does_not_fall_back_to_an_ambiguous_value(
    server, reasoning, answer_type
):
    server.script = lambda request: Failure(500) if request.number else reasoning
    with pytest.raises(dspy.LMError):
        tt.ZeroShotCoT(make_signature(answer_type))(question="?")


def test_document_that_ends_with_an_answer_is_returned_in_full(server):
    server.script = quiz = "What is 2+2?\nA) 3\nB) 4\nThe answer is B."
    assert tt.Direct("topic -> quiz")(topic="Sums").quiz == quiz
