"""Send a random sample and the doubtful inputs to the oracle. See `metrics/disagreement.py`."""

from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING, NamedTuple, TypedDict

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.batch.oracle_bound import Bound
from thinktwice.evaluation.batch.records import Answer
from thinktwice.metrics import grade_answers
from thinktwice.metrics.disagreement import Rank, draw_input, get_rank, plan_sample
from thinktwice.signatures.records import list_voted_fields

if TYPE_CHECKING:
    from thinktwice.evaluation.batch.job import Job

_STATE_NAME = "oracle_sample"
_INPUTS_WITH_ANSWERS = """inputs
    LEFT JOIN answers AS program ON program.role = 'program' AND program.key = inputs.key
    LEFT JOIN answers AS oracle ON oracle.role = 'oracle' AND oracle.key = inputs.key"""


class SampleState(TypedDict):
    """What a directory has revealed of its draw, which later runs must account for.

    Args:
        seed: The seed of the draw.
        max_errors: Each value that has been tested, in order.
        disagreements: The draw and the confidence of each sampled disagreement, by key. One still
            counts after its rows are removed, since removing it must not move the cutoff.
    """

    seed: int
    max_errors: list[float]
    disagreements: dict[str, tuple[float, float | None]]


class SampledInput(NamedTuple):
    key: str
    row_count: int
    confidence: float | None
    draw: float


def load_sample_state(job: Job, seed: int) -> SampleState:
    """Return the stored state, or a new one if the oracle has answered nothing yet."""
    state: SampleState | None = job.read_state(_STATE_NAME)
    if state is None or not job.get_total("oracle").rows:
        return SampleState(seed=seed, max_errors=[], disagreements={})
    if state["seed"] != seed:
        raise ConfigError(
            f"The sample in {job.directory} was drawn with seed={state['seed']}, and a second draw "
            f"with seed={seed} would invalidate the bound. Use seed={state['seed']}."
        )
    return state


def apply_oracle(job: Job, max_error: float, seed: int) -> Bound:
    """Run the oracle's two rounds on `job`, whose program has run, unless the job is stopped."""
    cutoff, mean_cost = (None, None) if job.stopped else _run_sample(job, max_error, seed)
    if cutoff is not None:
        job.answer_inputs("oracle", _iterate_doubtful_keys(job, cutoff))
    return summarize_bound(job, max_error, cutoff, mean_cost)


def summarize_bound(
    job: Job, max_error: float, cutoff: Rank | None = None, mean_cost: float | None = None
) -> Bound:
    """Return the bound for the answers that `job` has now."""
    oracle_row_count, failed_row_count = job.database.execute(
        f"""SELECT TOTAL(row_count) FILTER (WHERE oracle.status != 'failed'),
            TOTAL(row_count) FILTER (WHERE oracle.status = 'failed') FROM {_INPUTS_WITH_ANSWERS}"""
    ).fetchone()
    return Bound(
        max_error=max_error,
        row_count=job.row_count - job.invalid_row_count,
        oracle_row_count=int(oracle_row_count),
        failed_row_count=int(failed_row_count),
        stopped=job.stopped,
        cutoff=cutoff,
        cost=job.cost,
        oracle_only_cost=mean_cost * job.distinct_count if mean_cost else None,
    )


def _run_sample(job: Job, max_error: float, seed: int) -> tuple[Rank | None, float | None]:
    """Return the cutoff and the oracle's mean cost per input. Both need the whole sample."""
    state = load_sample_state(job, seed)
    if max_error not in state["max_errors"]:
        state["max_errors"].append(max_error)
    job.write_state(_STATE_NAME, state)
    row_count = job.row_count - job.invalid_row_count
    plan = plan_sample(row_count, max_error, state["max_errors"].index(max_error))
    sample = _list_sampled_inputs(job, seed, plan.rate)
    is_complete = job.answer_inputs("oracle", (item.key for item in sample))

    disagreements, failures, costs = state["disagreements"], [], []
    for item in sample:
        answer = job.get_answer("oracle", item.key)
        if answer is None or answer.status == "failed":
            failures.append(get_rank(item.confidence, item.key))
            continue
        previous_draw, _ = disagreements.pop(item.key, (1.0, None))  # A person may correct it.
        if not _is_agreement(job, item.key, answer):
            disagreements[item.key] = (min(item.draw, previous_draw), item.confidence)
        costs.append((answer.spent.cost, 1 / (1 - (1 - plan.rate) ** item.row_count)))
    job.write_state(_STATE_NAME, state)
    if not is_complete:
        return None, None
    ranks = [
        get_rank(confidence, key)
        for key, (draw, confidence) in disagreements.items()
        if draw < plan.rate
    ]
    return plan.find_cutoff([*ranks, *failures]), _compute_mean_cost(costs)


def _list_sampled_inputs(job: Job, seed: int, rate: float) -> list[SampledInput]:
    """Sample the inputs that the program answered. The others all go to the oracle later."""
    rows = job.database.execute(
        f"""SELECT inputs.key, row_count, program.confidence FROM {_INPUTS_WITH_ANSWERS}
            WHERE program.status = 'answered'"""
    )
    return [
        SampledInput(key, row_count, confidence, draw)
        for key, row_count, confidence in rows
        if (draw := draw_input(seed, key, row_count)) < rate
    ]


def _is_agreement(job: Job, key: str, oracle_answer: Answer) -> bool:
    """Grade the program's answer as `evaluate` would, with the oracle's as the gold."""
    program_answer = job.get_answer("program", key)
    if program_answer is None or oracle_answer.status != "answered":
        return False
    golds = {
        name: [oracle_answer.outputs.get(name)] for name in list_voted_fields(job.output_types)
    }
    return grade_answers(program_answer.outputs, golds, job.output_types).exact


def _iterate_doubtful_keys(job: Job, cutoff: Rank) -> Iterator[str]:
    """Yield the least confident first, so that a limited budget corrects the most errors."""
    rows = job.database.execute(
        f"""SELECT inputs.key, program.confidence,
            program.status IS NOT 'answered' OR oracle.status IS 'failed' AS has_failure
            FROM {_INPUTS_WITH_ANSWERS} ORDER BY has_failure DESC, program.confidence"""
    )
    for key, confidence, has_failure in rows:
        if has_failure or get_rank(confidence, key) >= cutoff:
            yield key


def _compute_mean_cost(costs: list[tuple[float | None, float]]) -> float | None:
    """Average (cost, inverse sampling probability) pairs. None if a cost is unknown."""
    values = [cost for cost, _ in costs if cost is not None]
    if not costs or len(values) < len(costs):
        return None
    return fmean(values, [weight for _, weight in costs])
