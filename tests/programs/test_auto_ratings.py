"""`Auto` takes the median of a bounded rating, and of nothing else."""

from typing import Annotated, Literal

import dspy
import pytest
from dspy.experimental import Score
from pydantic import Field

import thinktwice as tt
from tests.helpers import cycle_answers

STARS = Literal[1, 2, 3, 4, 5]


def make_signature(name, annotation, instructions="", **outputs):
    outputs = {name: annotation, **outputs}
    fields = {key: (value, dspy.OutputField()) for key, value in outputs.items()}
    return dspy.Signature({"text": (str, dspy.InputField()), **fields}, instructions or None)


@pytest.mark.parametrize(
    "signature",
    [
        make_signature("coherence", STARS),
        make_signature("coherence", Annotated[int, Field(ge=1, le=10)]),
        make_signature("quality_score", Annotated[float, Field(ge=0, le=100)]),
        make_signature("rating", Annotated[int, Field(ge=1, le=5)] | None),
        make_signature("answer", STARS, "Rate the summary."),
        make_signature("answer", Score["1", "2", "3", "4", "5", "6"]),
    ],
)
def test_rating_takes_the_median_with_no_program(server, signature):
    server.script = cycle_answers(1, 1, 1, 4, 4, 5, 5)
    p = tt.Auto(signature, samples=7, stop="never")(text="?")
    assert (p.median, float(p[next(iter(signature.output_fields))])) == (4, 4)
    assert {chain.solver for chain in p.chains} == {"ZeroShotCoT", "Direct"}


@pytest.mark.parametrize(
    ("signature", "expected"),
    [
        (make_signature("style", STARS, feedback=str, passed=bool, accuracy=STARS), "median"),
        (make_signature("style", STARS, year=int), "vote"),
        (make_signature("status", Literal[200, 404, 500], "Score the response."), "vote"),
        (make_signature("score", Literal[0, 1]), "vote"),
        (make_signature("answer", STARS, "Pick the correct option."), "vote"),
        (make_signature("option_index", STARS, "Pick the best score."), "vote"),
        (make_signature("month", Annotated[int, Field(ge=1, le=12)]), "vote"),
        (make_signature("score", Annotated[int, Field(ge=0)]), "vote"),
        (make_signature("score", float), "vote"),
        (make_signature("antwort", STARS, "Wähle die richtige Option."), "vote"),
        (make_signature("final_answer", STARS, "Pick the correct option."), "vote"),
        (make_signature("答案", STARS), "vote"),
        (make_signature("anzahl", Annotated[int, Field(ge=1, le=10)]), "vote"),
        (make_signature("answer", STARS, "Bewerte die Zusammenfassung."), "median"),
        (make_signature("puntuación", Annotated[int, Field(ge=0, le=100)]), "median"),
        (make_signature("answer", STARS, "请给摘要打分。"), "median"),
    ],
)
def test_aggregate_depends_on_the_signature(signature, expected):
    assert tt.Auto(signature).aggregate == expected


def test_prompt_states_the_scale(server):
    server.script = cycle_answers(4)
    tt.Auto(make_signature("coherence", Annotated[int, Field(ge=1, le=7)]))(text="?")
    assert any("a whole number from 1 to 7" in request.text for request in server.requests)


@pytest.mark.parametrize("name", ["answer", "apple_count"])
def test_bounded_count_still_gets_a_program(name):
    auto = tt.Auto(make_signature(name, Annotated[int, Field(ge=1, le=10)], "Grade school math."))
    assert (auto.aggregate, type(auto.solvers[-1])) == ("vote", tt.ProgramOfThought)


@pytest.mark.parametrize(
    "options", [{"aggregate": "vote"}, {"weight": lambda chain: 1}, {"same": lambda a, b: a == b}]
)
def test_vote_option_keeps_the_vote(server, options):
    server.script = cycle_answers(1, 1, 1, 4, 4, 5, 5)
    auto = tt.Auto(make_signature("rating", STARS), samples=7, stop="never", **options)
    assert auto(text="?").rating == 1
