"""Run many calls of a program concurrently, and interpret their predictions and their errors."""

from collections.abc import Collection, Coroutine, Generator, Iterable, Mapping
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

import dspy

from thinktwice.backends import format_error, is_fatal
from thinktwice.core.chain import Chain
from thinktwice.core.errors import ConfigError, NoAnswerError, NoMajorityError
from thinktwice.core.event_loop import submit_to_background_loop
from thinktwice.core.result import get_result
from thinktwice.core.values import convert_to_json
from thinktwice.parsing import convert_answer, get_answer_type
from thinktwice.signatures.annotations import allows_none
from thinktwice.signatures.records import list_voted_fields

MAX_CONSECUTIVE_FAILURES = 10


def run_concurrently[T](
    calls: Iterable[Coroutine[Any, Any, T] | None], concurrency: int
) -> Generator[T]:
    """Yield the results of `calls` as they finish, with at most `concurrency` in flight.

    `calls` is consumed lazily, and a None in it waits for one result. Closing the generator, as on
    Ctrl-C, cancels the calls in flight.
    """
    in_flight: set[Future[T]] = set()
    finished: SimpleQueue[Future[T]] = SimpleQueue()

    def wait_for_result() -> T:
        in_flight.remove(future := finished.get())
        return future.result()

    try:
        for call in calls:
            if call is not None:
                in_flight.add(future := submit_to_background_loop(call))
                future.add_done_callback(finished.put)
            if call is None or len(in_flight) == concurrency:
                yield wait_for_result()
            while not finished.empty():
                yield wait_for_result()
        while in_flight:
            yield wait_for_result()
    finally:
        for future in in_flight:
            future.cancel()


class CallError(NamedTuple):
    """Why a call returned no prediction.

    Args:
        outcome: "failed" if another attempt may succeed, and otherwise "no_answer".
        message: The cause and the fix.
        chains: The chains of a call that ended with no answer, or None for any other error.
        fatal_error: The exception, if it would fail every other call too.
    """

    outcome: Literal["no_answer", "failed"]
    message: str
    chains: list[Chain] | None = None
    fatal_error: Exception | None = None


def classify_error(error: Exception) -> CallError:
    """Return what `error`, which a program raised, means for its question."""
    if isinstance(error, NoAnswerError | NoMajorityError | dspy.AdapterParseError):
        chains = getattr(error, "chains", [])
        has_failure = any(chain.failure for chain in chains)  # That chain might have answered.
        return CallError("failed" if has_failure else "no_answer", str(error), chains)
    message = f"{type(error).__name__}: {format_error(error)}"
    return CallError("failed", message, fatal_error=error if is_fatal(error) else None)


def validate_prediction(prediction: Any) -> None:
    """Raise `ConfigError` unless `prediction` is a `dspy.Prediction`."""
    if not isinstance(prediction, dspy.Prediction):
        raise ConfigError(
            f"A program must return a dspy.Prediction, not {type(prediction).__name__}."
        )


def list_output_names(prediction: dspy.Prediction) -> list[str]:
    """Return the fields of `prediction`, without those that a method adds to its outputs."""
    result = get_result(prediction)
    return list(result.winner.outputs if result and result.winner else prediction.keys())


def select_outputs(prediction: dspy.Prediction, names: Collection[str]) -> dict[str, Any]:
    """Return the outputs called `names`. A single output may have any name in `prediction`."""
    if all(name in prediction for name in names):
        return {name: prediction[name] for name in names}
    actual_names = list_voted_fields(list_output_names(prediction))
    if len(actual_names) == len(names) == 1:
        return dict.fromkeys(names, prediction[actual_names[0]])
    raise ConfigError(
        f"The program returns {', '.join(actual_names) or 'nothing'}, but the data needs "
        f"{', '.join(names)}. Use the same names in both, as with --signature."
    )


def convert_outputs(
    outputs: Mapping[str, Any], types: Mapping[str, Any]
) -> tuple[dict[str, Any], str | None]:
    """Return `outputs` in their `types`, with None for an invalid one, and an error if any is."""
    converted, error = {}, None
    for name, value in outputs.items():
        # A record may be an instance of the program's own class, so it is converted via JSON.
        is_structured = not get_answer_type(types[name]).is_scalar
        plain_value = convert_to_json(value) if is_structured else value
        converted[name] = convert_answer(plain_value, types[name])
        if converted[name] is None and not (value is None and allows_none(types[name])):
            error = f"Not of the answer's type: {value!r}"
    return converted, error
