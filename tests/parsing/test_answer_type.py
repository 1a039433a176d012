from ipaddress import IPv4Address
from typing import Annotated, Literal

import dspy
import pytest
from pydantic import Field

from thinktwice import ConfigError
from thinktwice.metrics import extract_answer, read_fields, same_answer
from thinktwice.parsing import (
    AnswerType,
    answer_type,
    get_answer_type,
    get_task_answer_type,
    is_scalar_task,
    make_json_request,
    validate_answer_type,
)
from thinktwice.parsing.answer_types.text import TextExtractor
from thinktwice.signatures import Math
from thinktwice.signatures.task import Task


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (Annotated[int, Field(ge=0)] | None, "number"),
        (int | float, "number"),
        (bool, "boolean"),
        (Literal[1, 2], "choice"),
        (Math, "math"),
        (str | None, "text"),
        (int | str, "structured"),
        (list[int], "structured"),
    ],
)
def test_get_answer_type_ignores_constraints_and_none(annotation, expected):
    assert get_answer_type(annotation).name == expected


@pytest.mark.parametrize(
    ("outputs", "name", "is_scalar"),
    [
        ("answer: int", "number", True),
        ("answer: int, explanation", "number", False),
        ("total: int, count: int", "structured", False),
    ],
)
def test_task_answer_type_depends_on_voted_outputs(outputs, name, is_scalar):
    task = Task(f"question -> {outputs}")
    assert (get_task_answer_type(task).name, is_scalar_task(task)) == (name, is_scalar)


def test_validate_answer_type_error_names_method_field_and_type():
    task = Task("question -> city")
    validate_answer_type(task, "RStar")
    with pytest.raises(ConfigError, match=r"MathPrompter .* type number; .* is text \(city\)"):
        validate_answer_type(task, "MathPrompter", numeric=True)


def test_registered_answer_type_is_used_for_prompts_and_parsing(monkeypatch):
    monkeypatch.setattr(answer_type, "_REGISTRY", list(answer_type._REGISTRY))

    @answer_type.register_answer_type
    class AddressType(AnswerType):
        name = "address"
        classes = (IPv4Address,)
        description = "an IPv4 address"

        def make_extractor(self, reply):
            return TextExtractor(reply, self.annotation)

        def convert_scalar(self, value):
            return IPv4Address(str(value).removesuffix("/32"))

        def compare_values(self, a, b):
            return self.convert_scalar(a) == self.convert_scalar(b)

    fields, expected = {"host": IPv4Address}, IPv4Address("192.0.2.1")
    assert is_scalar_task(
        Task(dspy.Signature("question -> host").with_updated_fields("host", IPv4Address))
    )
    assert '"host": an IPv4 address' in make_json_request(fields)
    assert extract_answer("The answer is 192.0.2.1/32.", IPv4Address) == expected
    assert read_fields('{"host": "192.0.2.1/32"}', fields) == {"host": expected}
    assert same_answer("192.0.2.1/32", expected, IPv4Address)
