"""What a job with an oracle can claim, and who answers each row of its output."""

from dataclasses import dataclass, replace

from thinktwice.evaluation.batch.records import Answer, Role, StopReason
from thinktwice.metrics.disagreement import Rank, get_rank
from thinktwice.metrics.thresholds import CONFIDENCE_LEVEL

_STOP_REASONS = {
    "max_cost": "the job reached max_cost. Run it again with a higher limit",
    "review": "rows are awaiting review. Fill them in, and run the job again",
    "error": "an error stopped the job. Run it again",
}


@dataclass(frozen=True)
class Bound:
    """The bound on disagreement with the oracle. `print(bound)` states it, or why there is none.

    Args:
        max_error: The fraction of rows that may differ from the oracle's answers.
        row_count: The number of rows with valid inputs.
        oracle_row_count: The number of those that the oracle answered.
        failed_row_count: The number of rows on which the oracle's call failed. They are not
            accepted, and the bound excludes them.
        stopped: Why the job did not finish, as in `BatchResult.stopped`.
        cutoff: The program's answers are accepted before this rank. None until the oracle has
            answered the whole sample.
        cost: The US dollars of the program and the oracle, or None if a call has no price.
        oracle_only_cost: The estimated US dollars of sending every distinct input to the oracle,
            or None if the sample is incomplete or has no price.
    """

    max_error: float
    row_count: int
    oracle_row_count: int
    failed_row_count: int
    stopped: StopReason | None
    cutoff: Rank | None
    cost: float | None
    oracle_only_cost: float | None

    @property
    def is_claimed(self) -> bool:
        """Whether the bound applies to the output, except for `failed_row_count` rows."""
        return not self.stopped

    def __str__(self) -> str:
        percentage = f"{self.max_error * 100:g}%"
        if self.stopped:
            reason = _STOP_REASONS[self.stopped]
            return f"The bound of {percentage} is not claimed, because {reason}."
        exclusion = ""
        if self.failed_row_count:
            exclusion = (
                f", not counting {self.failed_row_count:,} row(s) on which the oracle failed. "
                "Those are not accepted, and another run retries them"
            )
        return (
            f"With {CONFIDENCE_LEVEL:.0%} certainty, at most {percentage} of the "
            f"{self.row_count:,} valid rows differ from what the oracle would have said"
            f"{exclusion}. This bounds disagreement with the oracle, not with the truth."
        )

    def format_cost(self) -> str:
        """Return the oracle's share of the rows, and the cost beside that of the oracle alone."""
        text = f"The oracle answered {self.oracle_row_count:,} of {self.row_count:,} rows."
        if self.cost:
            text += f" The job {'has cost' if self.stopped else 'cost'} ${self.cost:,.4f}."
        if self.oracle_only_cost is not None:
            text += f" The oracle alone would cost about ${self.oracle_only_cost:,.4f}."
        return text

    def select_answer(
        self, key: str, program_answer: Answer | None, oracle_answer: Answer | None
    ) -> tuple[Role, Answer | None]:
        """Return the output for one input. It is `accepted` if the bound covers it."""
        has_program_answer = program_answer is not None and program_answer.status == "answered"
        if oracle_answer and (oracle_answer.status != "failed" or not has_program_answer):
            return "oracle", replace(oracle_answer, accepted=oracle_answer.status == "answered")
        if program_answer is None:
            return "program", None
        if oracle_answer:
            error = f"The oracle failed: {oracle_answer.error}"
            return "program", replace(program_answer, accepted=False, error=error)
        rank = get_rank(program_answer.confidence, key)
        is_accepted = has_program_answer and self.cutoff is not None and rank < self.cutoff
        return "program", replace(program_answer, accepted=is_accepted)
