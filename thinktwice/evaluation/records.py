"""The JSON records of a run directory. docs/evaluation.md documents each key.

They are `TypedDict`s, because `Run` returns them as stored, including keys that are added later.
"""

from collections.abc import Iterable
from typing import Any, Final, Literal, NotRequired, TypedDict

type ConfigurationKey = tuple[str, str]  # (method label, model label)
type Outcome = Literal["correct", "wrong", "no_answer", "failed", "answered"]
type StoredEvidence = dict[str, Any]  # `MethodResult.to_json()`, whose keys depend on the method
type StoredChain = dict[str, Any]  # `Chain.to_json()`

USAGE_AMOUNT_KEYS: Final = (
    "samples",
    "requests",
    "prompt_tokens",
    "completion_tokens",
    "cost",
    "seconds",
)


class StoredUsage(TypedDict):
    """A `Usage` as JSON."""

    samples: int
    cached: int
    requests: int
    prompt_tokens: int | None
    completion_tokens: int | None
    seconds: float
    cost: float | None
    cancelled: NotRequired[int]
    estimated: NotRequired[bool]


class GradedAnswer(TypedDict):
    """The keys of a `Row` that grading sets."""

    id: int
    method: str
    model: str
    question: str
    gold: str | None
    answer: str | None
    outcome: Outcome
    confidence: float | None
    error: str | None
    evidence: StoredEvidence
    other_golds: NotRequired[list[str]]
    score: NotRequired[float]
    f1: NotRequired[float]
    fields: NotRequired[dict[str, bool]]
    signals: NotRequired[dict[str, float]]
    field_observations: NotRequired[list[dict[str, Any]]]
    accepted: NotRequired[bool]
    interrupted: NotRequired[bool]
    correct_by_samples: NotRequired[list[bool]]
    f1_by_samples: NotRequired[list[float]]


class Row(GradedAnswer):
    """A line of results.jsonl: the result of one method on one model and one question."""

    spent: StoredUsage


class DataEntry(TypedDict):
    """The dataset and the metric of a run."""

    name: str
    questions: int
    answer_type: str
    seed: int
    content: str
    signature: NotRequired[str]
    metric: NotRequired[str]


class MethodEntry(TypedDict):
    """One method on one model. A resumed run must have the same `program` and `lm`."""

    method: str
    model: str
    asked: int
    program: dict[str, Any]
    lm: dict[str, Any]
    demos: NotRequired[list[int]]
    held_out: NotRequired[list[int]]


class StoredFieldCounts(TypedDict):
    """The values of one field. `wrong` is among `checked`, which defaults to `accepted`."""

    total: int
    accepted: int
    wrong: NotRequired[int]
    checked: NotRequired[int]


class SavedProgramEntry(TypedDict):
    """The program that `evaluate(save=...)` last wrote."""

    file: str
    label: str
    calibration: str | None
    coverage: float | None
    by_field: NotRequired[dict[str, StoredFieldCounts]]


class RunSettings(TypedDict):
    """The content of run.json."""

    format: int
    data: DataEntry
    methods: list[MethodEntry]
    saved: NotRequired[SavedProgramEntry]


def get_configuration_key(record: Row | MethodEntry) -> ConfigurationKey:
    """Return the labels of the method and the model that `record` belongs to."""
    return record["method"], record["model"]


def format_configuration_key(key: ConfigurationKey) -> str:
    """Return "METHOD on MODEL"."""
    return " on ".join(key)


def get_held_out_ids(entries: Iterable[MethodEntry]) -> set[int]:
    """Return the questions that no method is scored on: all demos, and their duplicates."""
    return {question_id for entry in entries for question_id in entry.get("held_out", ())}


def is_incomplete(row: Row) -> bool:
    """Return whether a failure or a deadline affected `row`. Rows of 0.2.0 have only `lost`."""
    return bool(row["outcome"] == "failed" or row.get("interrupted") or row["evidence"].get("lost"))
