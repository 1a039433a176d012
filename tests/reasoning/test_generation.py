"""The second stage of a chain is skipped only if the reasoning already ends with the answer."""

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, make_signature
from tests.scripted_server import Reply


class Order(pydantic.BaseModel):
    item: str | None = None
    count: int | None = None


PEARS = '{"item": "pear", "count": 3}'


@pytest.mark.parametrize(
    "reasoning",
    [
        f"Three pears were ordered.\n{PEARS}",
        f"Three pears were ordered.\n```json\n{PEARS}\n```\n",
        f"Three pears were ordered. The answer is {PEARS}.",
        f'Es sind drei Birnen: {{"answer": {PEARS}}}',
        f"A draft: {PEARS}\nThat is right, so:\n{PEARS}",
    ],
)
def test_reasoning_that_ends_with_valid_record_takes_one_request(server, reasoning):
    server.script = reasoning
    prediction = tt.ZeroShotCoT(make_signature(Order))(question="?")
    assert prediction.answer == Order(item="pear", count=3)
    assert len(server.requests) == 1


def test_reasoning_that_ends_with_all_outputs_takes_one_request(server):
    server.script = 'It is on page 2.\n{"city": "Paris", "page": 2}'
    prediction = tt.ZeroShotCoT("question -> city, page: int")(question="?")
    assert (prediction.city, prediction.page, len(server.requests)) == ("Paris", 2, 1)


def test_outputs_are_requested_if_final_json_omits_optional_one(server):
    server.script = ['Page 2.\n{"city": "Oslo"}', '"city": "Oslo", "page": 2}']
    assert tt.ZeroShotCoT("question -> city, page: int | None")(question="?").page == 2


@pytest.mark.parametrize(
    "reasoning",
    [
        f"{PEARS}\nWait, they changed it to five plums.",
        'The item:\n{"item": "pear"}\nThe count:\n{"count": 3}',
        'So:\n{"fruit": "pear", "count": 3}',
        'So:\n{"item": "pear", "count": "several"}',
        "The form is:\n{}",
        f"It is not {PEARS}",
        Reply(f"A first attempt:\n{PEARS}", truncated=True),
    ],
)
def test_record_is_requested_if_reasoning_does_not_end_with_it(server, reasoning):
    server.script = [reasoning, '"answer": {"item": "plum", "count": 5}}']
    prediction = tt.ZeroShotCoT(make_signature(Order))(question="?")
    assert prediction.answer == Order(item="plum", count=5)


@pytest.mark.parametrize("ending", ["See [1].", "Source: [1]", "Discarded:\n[4]"])
def test_final_list_is_read_only_if_it_is_called_the_answer(server, ending):
    server.script = [f"The primes are 2 and 3. {ending}", '"answer": [2, 3]}']
    assert tt.ZeroShotCoT(make_signature(list[int]))(question="?").answer == [2, 3]


def test_no_answer_error_names_enclosing_budget_that_was_exhausted(server):
    server.script = "Let me think about this for a long time"
    inner = tt.ZeroShotCoT(NUMBER, budget=tt.Budget(tokens=20_000))
    errors = []

    class Outer(dspy.Module):
        def forward(self, question):
            with pytest.raises(tt.NoAnswerError) as error:
                inner(question=question)
            errors.append(str(error.value))
            return dspy.Prediction(answer=0)

    tt.Cascade(Outer(), budget=tt.Budget(samples=1))(question=QUESTION)
    assert errors[0].startswith("An enclosing budget (samples) was exhausted")
