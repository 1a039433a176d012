"""The values that a batch job produces."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum
from typing import TYPE_CHECKING, Any, Final, Literal, NamedTuple, Protocol, runtime_checkable

from thinktwice.core.usage import Usage

if TYPE_CHECKING:
    from thinktwice.evaluation.batch.job import Job

type Role = Literal["program", "oracle"]
type Status = Literal["answered", "no_answer", "failed", "invalid", "pending"]
type StopReason = Literal["max_cost", "review", "error"]


class _Missing(Enum):
    MISSING = "missing"


MISSING: Final = _Missing.MISSING
"""The cell of a column that a row does not have. None is an explicit null."""


@dataclass(frozen=True, slots=True)
class Answer:
    """The result for one input.

    Args:
        status: "answered"; "no_answer" if no reply had a valid answer; "failed" after an exception,
            which the next run retries; "invalid" for a bad input row; "pending" if it has not run.
        outputs: The typed outputs, if `status` is "answered".
        confidence: From 0 to 1, or None if the program does not measure it.
        accepted: Whether the answer is within an error bound, or None if there is no bound.
        model: The name of the model that answered.
        error: The cause of any other `status`.
        details: Further fields of the prediction as JSON data, such as `field_confidence`.
        spent: The usage of the call, which all rows with equal inputs share.
    """

    status: Status
    outputs: dict[str, Any] = field(default_factory=dict)
    confidence: float | None = None
    accepted: bool | None = None
    model: str | None = None
    error: str | None = None
    details: dict[str, Any] = field(default_factory=dict)
    spent: Usage = field(default_factory=Usage)


class DistinctInput(NamedTuple):
    """The rows that have equal inputs. `key` is a hash of those inputs."""

    key: str
    row_count: int
    first_row_index: int


class OutputRow(NamedTuple):
    """An input row with its answer.

    Args:
        index: The index of the row, from 0.
        cells: One for each of the input columns, unchanged.
        answer: The answer, whose `status` also marks an invalid or a pending row.
        role: Who answered, or None if nobody did.
        key: The key of its `DistinctInput`, or None if the row is invalid.
    """

    index: int  # type: ignore[assignment]
    cells: list[Any]
    answer: Answer
    role: Role | None
    key: str | None


@dataclass(frozen=True)
class Progress:
    """The progress of one phase of a job.

    Args:
        role: Who is answering.
        finished_count: The distinct inputs of this phase that are finished, in any run.
        total_count: All distinct inputs of this phase.
        failed_count: Those of `finished_count` that failed.
        cost: The US dollars of the whole job, including earlier runs, or None if it is unknown.
        token_count: The prompt and completion tokens that servers reported for the whole job.
        remaining_seconds: An estimate for this phase, or None before its first uncached result.
    """

    role: Role
    finished_count: int
    total_count: int
    failed_count: int
    cost: float | None
    token_count: int
    remaining_seconds: float | None


@runtime_checkable
class ExternalOracle(Protocol):
    """An oracle that is not a program, such as a person who fills in a file."""

    def answer_inputs(self, job: Job, keys: Iterable[str]) -> bool:
        """Call `job.add_answer` for each of `keys` that has an answer. Return whether all do."""
