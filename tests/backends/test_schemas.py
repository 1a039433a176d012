"""Each provider's structured output, for types that it can and cannot enforce."""

import json
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import jsonschema
import pytest
from pydantic import BaseModel, Field, TypeAdapter

import thinktwice as tt
from tests.helpers import call_with_lm, make_signature
from thinktwice.backends import capabilities


class Cat(BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"]
    owner: str | None = None


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    guard: Dog = Field(description="At the gate.")


class Node(BaseModel):
    children: list[Node]


class Invoice(BaseModel):
    code: str = Field(min_length=3, pattern="^[A-Z]+$")
    count: int = Field(ge=1, le=5)
    total: Decimal
    due: date


class Tagged(BaseModel):
    name: str
    tags: list[str] = Field(default_factory=lambda: ["new"])


class Partial(TypedDict):
    name: str
    age: NotRequired[int]


class Loose(BaseModel):
    value: Any


DOG = {"kind": "dog", "owner": None}
# The annotation, a reply's value, and whether OpenAI and Anthropic can enforce the type.
CASES = {
    "defaults and unions": (Home, {"pet": {"kind": "cat", "lives": 9}, "guard": DOG}, True, True),
    "constraints": (
        Invoice,
        {"code": "ABC", "count": 5, "total": "1.10", "due": "2027-01-09"},
        True,
        True,
    ),
    "recursion": (Node, {"children": [{"children": []}]}, True, False),
    "default factory": (Tagged, {"name": "a"}, False, True),
    "optional key": (Partial, {"name": "a"}, False, True),
    "dict": (dict[str, int], {"a": 1}, False, False),
    "tuple": (list[tuple[str, int]], [["a", 1]], False, False),
    "any": (Loose, {"value": {"a": [1]}}, False, False),
}


@pytest.fixture(autouse=True)
def simulate_provider(server, monkeypatch):
    monkeypatch.setattr(capabilities, "get_base_url", lambda lm: None)
    server.simulates_provider = True


def request_value(server, lm, annotation, value):
    """Assert that `value` round-trips in one request, and return that request."""
    server.script = json.dumps({"answer": value})
    prediction = call_with_lm(lm, tt.Direct(make_signature(annotation)))
    assert prediction.answer == TypeAdapter(annotation).validate_python(value)
    (request,) = server.requests
    if request.schema:
        jsonschema.validate({"answer": value}, request.schema)
    return request


@pytest.mark.parametrize("model_type", ["chat", "responses"])
@pytest.mark.parametrize("case", CASES)
def test_openai_schema_is_strict_if_that_preserves_the_type(server, case, model_type):
    annotation, value, is_strict, _ = CASES[case]
    lm = server.lm("openai/gpt-5.4-mini", model_type=model_type)
    request = request_value(server, lm, annotation, value)
    assert request.schema and ('"strict": true' in json.dumps(request.body)) == is_strict
    if is_strict:
        assert not any(f'"{name}":' in json.dumps(request.schema) for name in ("oneOf", "default"))


@pytest.mark.parametrize("case", CASES)
def test_anthropic_schema_is_sent_if_that_preserves_the_type(server, case):
    annotation, value, _, is_sent = CASES[case]
    request = request_value(server, server.lm("anthropic/claude-sonnet-5-5"), annotation, value)
    assert bool(request.schema) == is_sent
    assert not any(f'"{name}":' in json.dumps(request.schema) for name in ("minimum", "minLength"))


@pytest.mark.parametrize("case", CASES)
def test_gemini_receives_every_schema(server, case):
    annotation, value, *_ = CASES[case]
    assert request_value(server, server.lm("gemini/gemini-3.5-flash"), annotation, value).schema


def test_constraint_outside_the_dialect_is_described_and_enforced(server):
    invoice = CASES["constraints"][1]
    server.script = [json.dumps({"answer": {**invoice, "count": count}}) for count in (6, 5)]
    lm = server.lm("anthropic/claude-sonnet-5-5")
    assert call_with_lm(lm, tt.Direct(make_signature(Invoice))).answer.count == 5
    count_schema = server.requests[0].schema["$defs"]["Invoice"]["properties"]["count"]
    assert count_schema["description"] == "(maximum: 5, minimum: 1)"


def test_model_without_structured_output_receives_no_schema(server):
    request = request_value(server, server.lm("openai/gpt-4-turbo"), Dog, DOG)
    assert request.schema is None
