"""`run_batch`: validate the arguments, and run the phases of a job."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from thinktwice.backends import validate_price
from thinktwice.core.errors import ConfigError, validate_count, validate_number, validate_type
from thinktwice.core.event_loop import run_on_background_loop
from thinktwice.evaluation.batch.inputs import ReadOptions
from thinktwice.evaluation.batch.job import Job
from thinktwice.evaluation.batch.oracle import apply_oracle, load_sample_state, summarize_bound
from thinktwice.evaluation.batch.programs import JobProgram, build_job_program, build_oracle
from thinktwice.evaluation.batch.records import ExternalOracle, Progress, Role
from thinktwice.evaluation.batch.result import BatchResult
from thinktwice.evaluation.batch.summary import write_job_summary
from thinktwice.evaluation.configurations import MethodLike, ModelLike
from thinktwice.evaluation.datasets.loading import Source
from thinktwice.evaluation.reports.job_summary import SUMMARY_FILE_NAME
from thinktwice.parsing import DecimalMark
from thinktwice.programs import validate_max_error
from thinktwice.signatures.task import SignatureLike


def run_batch(
    program: MethodLike,
    inputs: Source,
    oracle: Any = None,
    max_error: float | None = None,
    seed: int = 0,
    output_directory: str | Path | None = None,
    *,
    model: ModelLike | None = None,
    signature: SignatureLike | None = None,
    answer_type: Any = None,
    instructions: str | None = None,
    max_cost: float | None = None,
    concurrency: int | None = None,
    question_column: str | None = None,
    context_column: str | None = None,
    options_column: str | None = None,
    decimal: DecimalMark | None = None,
    sheet: str | None = None,
    encoding: str = "utf-8-sig",
    on_start: Callable[[BatchResult], None] | None = None,
    on_progress: Callable[[Progress], None] | None = None,
) -> BatchResult:
    """Answer every row of `inputs`. Equal inputs are answered once, and a bad row is marked.

    An invalid key, an outage or Ctrl-C stops the job. That exception is then raised, with the
    answers so far as `error.result`.

    10 consecutive server errors, or 100 failures before any answer, count as an outage.

    **The oracle.** If it is a model, `program` runs on it, without its calibration and in place of
    any model from `set_lm`; for a `Cascade`, the last stage does. A module that contains an LM, a
    calibrated part or a `Cascade` with its own models is refused, so pass a module as the oracle. A
    model that `forward` creates and calls directly cannot be detected.

    - The oracle answers the rows on which `program` fails or has no answer.
    - If the oracle has no answer, neither has the row. If its call fails, the row keeps the
      program's answer, and is not accepted. In the sample, both count as disagreements.
    - Tied or missing confidences send more rows to the oracle, and keep the bound valid.
    - Another `max_error` reuses the stored answers, with a stricter test for each further value, so
      that the bound holds for whichever you keep.
    - Another `seed` is refused once the oracle has answered, because choosing between samples would
      invalidate the bound.

    **Resuming.** A program is identified by its public attributes, its code, and the functions,
    classes and constants that the code names, including those from your other files. Plain data in
    that code's globals and class attributes counts too, unless it changes during a run. Give an
    attribute that changes during a run, such as a counter, a leading underscore.

    Args:
        program: A DSPy module or a function, or a name such as `"self-consistency:samples=8"`,
            `"file.py:name"` or `"saved.json"`.
        inputs: An iterable of dicts, which is read once, or the path of a CSV, TSV, JSON, JSON
            Lines, Parquet or xlsx file.
        oracle: A module, or an LM or a model's name on which to run `program`. It answers a random
            sample and the doubtful rows.
        max_error: The maximum fraction of rows that may differ from the oracle's answers.
        seed: The seed of the oracle's sample.
        output_directory: Where answers are stored as they arrive. A later call resumes from it,
            and retries failed rows. With None, nothing is stored.
        model: The LM of `program`. Defaults to DSPy's configured LM, or else to `load_lm()`.
        signature: Its inputs are matched to columns by name. Defaults to that of `program`, or for
            a method's name to `question -> answer`.
        answer_type: The type of the only output.
        instructions: A description of the task, for a method that is given by name.
        max_cost: The limit in US dollars, which includes earlier runs in `output_directory`. A call
            starts only if the costs so far suggest that it fits.
        concurrency: The maximum number of calls in flight. The default fills the server's
            `max_concurrent`.
        question_column: The column of the main input, if it has another name.
        context_column: The column of text that precedes the question.
        options_column: The column of multiple-choice options.
        decimal: The decimal mark of numeric cells: "point" or "comma". Inferred by default.
        sheet: The worksheet of an xlsx file.
        encoding: The encoding of a text file.
        on_start: Called with the result so far, after reading and before the first request.
        on_progress: Called at the start of each phase, and after each call.

    Returns:
        The rows with their answers. `stopped` is set if the job is incomplete.

    Raises:
        ConfigError: An argument is invalid, the file cannot be read, or `output_directory` is in
            use or has answers of another program or model.
    """
    validate_max_error(max_error)
    validate_type("seed", seed, int, "an integer")
    if max_cost is not None:
        validate_number("max_cost", max_cost)
    if concurrency is not None:
        validate_count("concurrency", concurrency)
    if max_error is not None and oracle is None:
        raise ConfigError(f"max_error={max_error} needs an oracle. Pass one, or remove max_error.")
    if oracle is not None and max_error is None:
        raise ConfigError("oracle needs max_error, such as 0.05; got None.")
    job_program, fields = build_job_program(program, model, signature, answer_type, instructions)
    programs: dict[Role, JobProgram] = {"program": job_program}
    external_oracle = oracle if isinstance(oracle, ExternalOracle) else None
    if external_oracle and output_directory is None:
        raise ConfigError(
            "A review file needs output_directory, such as 'answers.job'; got None. Without it, "
            "each round of review would run the program on every row again."
        )
    if oracle is not None and not external_oracle:
        programs["oracle"] = build_oracle(oracle, job_program, fields)
    if max_cost is not None:
        for lm in (lm for item in programs.values() for lm in item.lms):
            run_on_background_loop(validate_price(lm))
    read_options = ReadOptions(
        {"question": question_column, "context": context_column, "options": options_column},
        decimal,
        sheet,
        encoding,
    )
    job = Job(
        inputs,
        fields,
        read_options,
        programs,
        external_oracle=external_oracle,
        directory=output_directory,
        max_cost=max_cost,
        concurrency=concurrency,
        on_progress=on_progress,
    )
    with job.open_directory():
        if max_error:
            load_sample_state(job, seed)  # Refuse a changed seed before any request.
        if on_start:
            on_start(BatchResult(job))
        if job.directory:  # An interrupted run must not leave the previous run's summary.
            (job.directory / SUMMARY_FILE_NAME).unlink(missing_ok=True)
        try:
            job.answer_inputs("program")
            bound = apply_oracle(job, max_error, seed) if max_error else None
        except (Exception, KeyboardInterrupt) as error:
            job.stopped = "error"
            bound = summarize_bound(job, max_error) if max_error else None
            error.result = BatchResult(job, bound)  # type: ignore[union-attr]
            raise
        result = BatchResult(job, bound)
        if job.directory:
            write_job_summary(job.directory, job, result, job_program.module)
    return result
