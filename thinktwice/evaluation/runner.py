"""`evaluate`: run the unfinished questions concurrently, within the spending limits."""

import inspect
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

import dspy

from thinktwice.backends import load_lm
from thinktwice.core.errors import ConfigError, ThinkTwiceError, validate_count, validate_type
from thinktwice.evaluation.calls import MAX_CONSECUTIVE_FAILURES, run_concurrently
from thinktwice.evaluation.configurations import (
    Configuration,
    MethodLike,
    ModelLike,
    OneOrMany,
    build_configurations,
    list_prebuilt_programs,
    restore_model_labels,
)
from thinktwice.evaluation.cost_estimate import estimate_total, fill_in_cost
from thinktwice.evaluation.datasets.loading import Data, Question, Source, load_data
from thinktwice.evaluation.demos import add_demos
from thinktwice.evaluation.program_export import save_recommended_program
from thinktwice.evaluation.records import (
    ConfigurationKey,
    DataEntry,
    Row,
    format_configuration_key,
    get_configuration_key,
    get_held_out_ids,
    is_incomplete,
)
from thinktwice.evaluation.run import DEFAULT_TARGET, Run
from thinktwice.evaluation.scoring import RowGrader
from thinktwice.evaluation.store import RunStore
from thinktwice.evaluation.totals import count_tokens
from thinktwice.metrics.thresholds import DEFAULT_GUARANTEE, Guarantee
from thinktwice.programs import DEFAULT_METHOD, Calibrated, infer_signature, validate_max_error
from thinktwice.serialization.identity import compute_digest
from thinktwice.signatures.task import SignatureLike

logger = logging.getLogger(__name__)

DRY_RUN_QUESTIONS = 5
_NEW, _FAILED, _FINISHED = range(3)  # the status of one question for one configuration


def evaluate(
    data: Data | Source,
    methods: OneOrMany[MethodLike] = DEFAULT_METHOD,
    models: OneOrMany[ModelLike] | None = None,
    *,
    signature: SignatureLike | None = None,
    metric: Callable[..., Any] | None = None,
    max_error: float | None = None,
    guarantee: Guarantee = DEFAULT_GUARANTEE,
    per_field: bool = False,
    save: str | Path | None = None,
    out: str | Path | None = None,
    limit: int | None = None,
    concurrency: int = 8,
    max_cost: float | None = None,
    max_total_tokens: int | None = None,
    dry_run: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> Run:
    """Run each method on each model, and store every result. Calling it again resumes the run.

    A method that cannot continue (an invalid key, an outage) is stopped while the others finish.
    Its error is then raised, with the results so far as `error.run`.

    **Resuming.** A label is refused if its instructions, model server or settings, metric or
    prompts have changed, or the program's attributes, demos, file or the files beside it that it
    imports. A new credential or price is no change, and stored rows keep their cost. Data and
    settings that produced only failures can be corrected in place. Data with no golds is answered
    into answers.csv in `out`, as text unless it has a type.

    **Demos.** `demos=N` replaces the program's demos with distinct labelled rows from the end of
    the seeded order, starting with one for each option of a choice. Rows outside `limit`, and rows
    that no method has run, are used first. A smaller N is a prefix of a larger one, and resuming
    keeps the stored demos. A scored row that becomes a demo leaves every method's statistics, but
    not the total cost. It is an error for `mathprompter` and `rstar`, which need worked solutions
    from an optimizer, and for a calibrated program. In `auto`, the prompt for programs keeps its
    own demos. A class or function with a `demos` parameter receives N, and no row is held out.

    **Sample curves.** A vote with `stop=never` has a `Summary.sample_curve`; other rules draw
    further samples only for hard questions. A failed chain counts as a sample, and a vote that a
    budget ended keeps its last answer. There is no curve with a custom `same` or `weight`, a
    `Judge`, a metric that calls a DSPy model, or rows that 0.2.0 wrote. Any other metric is called
    again for each earlier leader of the vote.

    **Saving.** With `max_error`, the program that accepts the most answers is saved, and each
    further candidate makes the test stricter. Rows that a failure or a deadline affected are run
    again first.

    Args:
        data: What `load_data` returns, or any source that it accepts.
        methods: Names such as `"self-consistency:samples=8"`, `"file.py:name"` or `"saved.json"`,
            or DSPy modules. One value, a list, or a dict from label to value. The setting `demos=8`
            adds eight rows of `data` as demos, and no method is scored on those.
        models: Names or `dspy.LM`s, in the same forms. Defaults to DSPy's configured LM, or else
            to `load_lm()`.
        signature: The signature to load `data` with. Defaults to that of a module in `methods`, or
            else to `question -> answer`.
        metric: A DSPy metric that replaces the comparison with the golds. An answer is correct if
            it scores 1 or True.
        max_error: The maximum error rate among accepted answers, for thresholds and for `save`.
        guarantee: How `max_error` holds for `save`, as in `Calibrate`. "expectation" is weaker.
        per_field: Calibrate the program for `save` by field, as in `Calibrate`.
        save: The .json file for the recommended program, which `thinktwice.load` restores.
        out: The run directory. Defaults to one under `runs/` that is named after the data.
        limit: The size of the seeded sample of questions. Defaults to all of them.
        concurrency: The maximum number of questions in flight.
        max_cost: Start no more questions once the rows in `out` total this many US dollars.
        max_total_tokens: The same limit, in prompt and completion tokens.
        dry_run: Run only the first five questions, save no program, and set the result's
            `estimate` to the expected total. The full run reuses those rows.
        on_progress: Called with the number of finished results and the total, initially and after
            each result.

    Returns:
        All results in `out`, including those of earlier calls.

    Raises:
        ConfigError: An argument is invalid, or `out` has results for other data or settings.
    """
    validate_count("concurrency", concurrency)
    if limit is not None:
        validate_count("limit", limit)
    validate_max_error(max_error, guarantee)
    if guarantee != DEFAULT_GUARANTEE and save is None:
        raise ConfigError(f"guarantee={guarantee!r} applies only to a saved program. Pass save.")
    if per_field and save is None:
        raise ConfigError("per_field=True applies only to a saved program. Pass save.")
    validate_type("metric", metric, Callable | None, "a function of an example and a prediction")
    if save is not None and (Path(save).suffix != ".json" or not Path(save).parent.is_dir()):
        raise ConfigError(f"save must be a .json file in an existing directory, not {save}.")
    data = _resolve_data(data, signature, methods)
    if save is not None and not (data.labelled or metric):
        raise ConfigError(
            f"save needs scored results, but {data.name} has no gold answers. Add them, or pass "
            "a metric."
        )
    if models is None:
        models = dspy.settings.lm or load_lm()
    store = RunStore(out or get_default_directory(data))
    stored = store.read_settings() if store.has_settings else None
    stored_entries = stored["methods"] if stored else []
    configurations = build_configurations(methods, models, data.signature)
    configurations = restore_model_labels(configurations, stored_entries)
    has_same_data = stored and stored["data"]["content"] == data.fingerprint
    configurations = add_demos(configurations, data, limit, stored_entries if has_same_data else [])
    if (
        save
        and (max_error or per_field)
        and all(isinstance(item.program, Calibrated) for item in configurations)
    ):
        raise ConfigError(
            f"{f'{max_error=}' if max_error else 'per_field=True'} cannot be applied to a program "
            "that is already calibrated. For a new bound, pass the program to Calibrate.compile."
        )
    question_count = min(limit or len(data), len(data))
    if dry_run:
        question_count, save = min(question_count, DRY_RUN_QUESTIONS), None
    entries = [configuration.to_entry(question_count) for configuration in configurations]
    grader = RowGrader(data.fields.outputs, metric, per_field)
    target = DEFAULT_TARGET if max_error is None else 1 - max_error
    report_progress = on_progress or (lambda finished_count, total_count: None)

    with store.open_writer(_describe_data(data, metric), entries) as append_row:
        held_out_ids = get_held_out_ids(store.read_settings()["methods"])
        question_count = min(question_count, len(data) - len(held_out_ids))
        state = _RunState(
            data, question_count, held_out_ids, configurations, max_cost, max_total_tokens
        )
        for row in store.read_all_rows():
            # Calibration needs uninterrupted answers, so `save` also retries incomplete rows.
            needs_retry = is_incomplete(row) or (per_field and "field_observations" not in row)
            state.add_stored_row(row, retry=save is not None and needs_retry)
        total_count = question_count * len(state.configurations)
        finished_count = total_count - sum(1 for _ in state.iterate_unfinished())
        report_progress(finished_count, total_count)
        jobs = (grader.run_question(*job) for job in state.iterate_runnable())
        with closing(run_concurrently(jobs, concurrency)) as results:
            for row, fatal_error in results:
                append_row(row)
                state.add_new_row(row, fatal_error)
                finished_count += 1
                report_progress(finished_count, total_count)
        try:
            if state.fatal_errors:
                raise next(iter(state.fatal_errors.values()))
            if save is not None:
                run = Run(store.directory, target)
                saved = save_recommended_program(
                    run,
                    data,
                    configurations,
                    Path(save),
                    max_error,
                    guarantee=guarantee,
                    per_field=per_field,
                )
                store.record_saved_program(saved)
        except Exception as error:
            error.run = Run(store.directory, target)  # type: ignore[attr-defined]
            raise
    run = Run(store.directory, target)
    if dry_run:
        remaining_counts = Counter(
            item.key for item, _ in state.iterate_unfinished(limit or len(data))
        )
        lms = {item.key: item.lm for item in configurations}
        run.estimate = estimate_total(store.read_all_rows, remaining_counts, lms)
    run.reached_limit = finished_count < total_count
    if run.reached_limit:
        logger.warning(
            "Stopped after %d of %d results, at the spending limit. Raise --max-cost or "
            "--max-total-tokens to continue.",
            finished_count,
            total_count,
        )
    return run


def get_default_directory(data: Data) -> Path:
    """Return the run directory for `data` when `out` is not set."""
    return Path("runs", f"{Path(data.name).stem}-{data.fingerprint[:8]}-seed{data.seed}")


def _resolve_data(
    source: Data | Source, signature: SignatureLike | None, methods: OneOrMany[MethodLike]
) -> Data:
    if isinstance(source, Data):
        if signature is not None:
            raise ConfigError(
                f"signature cannot be applied to {source.name}, which is already loaded. Pass the "
                "signature to load_data."
            )
        return source
    first_record = None
    if not isinstance(source, str | Path):
        records = iter(source)
        first_record = next(records, None)
        source = records if first_record is None else chain([first_record], records)
    signature = signature or infer_signature(list_prebuilt_programs(methods), first_record)
    return load_data(source, signature=signature)


def _describe_data(data: Data, metric: Any) -> DataEntry:
    entry = DataEntry(
        name=data.name,
        questions=len(data),
        answer_type=data.type_name,
        seed=data.seed,
        content=data.fingerprint,
    )
    if (signature := data.signature.signature) != "question -> answer":
        entry["signature"] = signature
    if metric:
        definition, source = metric if inspect.isroutine(metric) else type(metric), ""
        with suppress(OSError, TypeError):  # A function defined in a REPL has no source.
            source = inspect.getsource(definition).strip()
        entry["metric"] = f"{definition.__name__} {compute_digest(source)[:8]}"
    return entry


class _RunState:
    """Tracks the finished questions, the remaining budget, and the stopped configurations."""

    def __init__(
        self,
        data: Data,
        limit: int,
        held_out_ids: set[int],
        configurations: Iterable[Configuration],
        max_cost: float | None,
        max_tokens: int | None,
    ) -> None:
        self.configurations = {configuration.key: configuration for configuration in configurations}
        self.fatal_errors: dict[ConfigurationKey, Exception] = {}
        self._data, self._limit, self._held_out_ids = data, limit, held_out_ids
        self._statuses = {key: bytearray(len(data)) for key in self.configurations}
        self._consecutive_failures: Counter[ConfigurationKey] = Counter()
        limits = {"cost": max_cost, "tokens": max_tokens}
        self._remaining = {name: value for name, value in limits.items() if value is not None}

    def iterate_unfinished(
        self, limit: int | None = None
    ) -> Iterator[tuple[Configuration, Question]]:
        """Yield the new jobs and those to retry, in seeded order. `limit` replaces the run's."""
        questions = (q for q in self._data.sample_questions() if q.id not in self._held_out_ids)
        for question in islice(questions, limit or self._limit):
            for key, configuration in self.configurations.items():
                if self._statuses[key][question.id - 1] != _FINISHED:
                    yield configuration, question

    def iterate_runnable(self) -> Iterator[tuple[Configuration, Question]]:
        """Yield the unfinished jobs without a fatal error, until a spending limit is reached."""
        for configuration, question in self.iterate_unfinished():
            is_over_limit = any(amount <= 0 for amount in self._remaining.values())
            if is_over_limit or len(self.fatal_errors) == len(self.configurations):
                return
            if configuration.key not in self.fatal_errors:
                yield configuration, question

    def add_stored_row(self, row: Row, *, retry: bool = False) -> None:
        """Count the row's usage, and mark its question finished unless it failed or `retry`."""
        key, usage = get_configuration_key(row), row["spent"]
        if "cost" in self._remaining and key in self.configurations:
            usage = fill_in_cost(usage, self.configurations[key].lm)
        amounts = {"cost": usage["cost"], "tokens": count_tokens(usage)}
        for name in self._remaining:
            self._remaining[name] -= amounts[name] or 0
            if amounts[name] is None and key in self.configurations and usage["samples"]:
                fix = "Use" if amounts["tokens"] is None else "Set the model's price=, or use"
                self.fatal_errors[key] = ConfigError(
                    f"The {name} spent on {row['model']} cannot be measured, so that limit cannot "
                    f"be enforced. {fix} another spending limit, or --limit."
                )
        if key in self.configurations:
            needs_retry = retry or row["outcome"] == "failed"
            self._statuses[key][row["id"] - 1] = _FAILED if needs_retry else _FINISHED

    def add_new_row(self, row: Row, fatal_error: Exception | None) -> None:
        """Add a row of this call. `fatal_error`, or too many failures, stops its configuration."""
        key = get_configuration_key(row)
        if row["outcome"] != "failed":
            self._consecutive_failures[key] = 0
        elif self._statuses[key][row["id"] - 1] == _NEW:
            # Failed retries are not counted, so that they cannot block new questions.
            self._consecutive_failures[key] += 1
        if not fatal_error and self._consecutive_failures[key] >= MAX_CONSECUTIVE_FAILURES:
            fatal_error = ThinkTwiceError(
                f"{format_configuration_key(key)} failed {MAX_CONSECUTIVE_FAILURES} consecutive "
                f"questions, last with {str(row['error']).rstrip('.')}. Fix that, then run again "
                "to resume."
            )
        if fatal_error:
            self.fatal_errors.setdefault(key, fatal_error)
        self.add_stored_row(row)
