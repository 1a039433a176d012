"""`thinktwice run`: answer every row of a file."""

import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from thinktwice.cli import batch_display, display, options
from thinktwice.cli.exit_status import ExitStatus
from thinktwice.core.errors import ConfigError

if TYPE_CHECKING:
    from thinktwice.evaluation.batch.result import BatchResult


def run_job(
    source: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A CSV, TSV, JSON, JSON Lines, Parquet or xlsx file."),
    ],
    out: Annotated[Path, Option(help="The output file: .csv, .jsonl, .parquet or .xlsx.")],
    signature: options.Signature = None,
    type_name: options.AnswerType = None,
    choices: options.Choices = None,
    instructions: options.Instructions = "",
    method: Annotated[
        str,
        Option(
            help=f"A saved FILE.json, FILE.py:NAME, {options.METHOD_NAMES_HELP} "
            f"{options.METHOD_SETTINGS_HELP}"
        ),
    ] = "auto",
    imports: options.Imports = None,
    model: options.Model = None,
    api_base: options.ApiBase = None,
    model_setting: options.ModelSettings = None,
    oracle: Annotated[
        str | None,
        Option(
            help="What answers a random sample and the doubtful rows: a model, a saved FILE.json, "
            "FILE.py:NAME, or a new FILE.xlsx or FILE.csv for a person to fill in."
        ),
    ] = None,
    oracle_setting: Annotated[
        list[str] | None, Option(help="key=value for the oracle's model, such as api_base=URL.")
    ] = None,
    max_error: Annotated[
        float | None,
        Option(help="The fraction of rows that may differ from the oracle's, such as 0.05."),
    ] = None,
    seed: Annotated[int, Option(help="The seed of the oracle's sample.")] = 0,
    max_cost: options.MaxCost = None,
    concurrency: Annotated[
        int | None, Option(min=1, help="Maximum concurrent rows. Default: the server's limit.")
    ] = None,
    job_directory: Annotated[
        Path | None,
        Option(help="Where answers are stored for resuming. Default: answers.job for answers.csv."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace an output file that this job did not write.")
    ] = False,
    as_json: options.Json = False,
    question_column: options.QuestionColumn = None,
    context_column: options.ContextColumn = None,
    options_column: options.OptionsColumn = None,
    decimal: options.DecimalMark = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = "utf-8-sig",
) -> None:
    """Answer every row of a file. Run the same command again to resume.

    Exit status: 3 at --max-cost, 4 if some rows failed, 5 if rows await a person's answers.
    """
    answer_type = options.parse_answer_type(type_name, choices)
    if (oracle is None) != (max_error is None):
        raise ConfigError("--oracle and --max-error need each other. Pass both, or neither.")

    from thinktwice import load_lm, run_batch
    from thinktwice.evaluation.batch.output_file import validate_output_path, validate_output_size
    from thinktwice.evaluation.batch.review_file import ReviewFile

    display.configure_logging()
    directory = job_directory or out.parent / f"{out.stem}.job"
    validate_output_path(out, source, directory, overwrite=overwrite)
    options.import_files(imports)
    lm = None  # The default model is downloaded only if the program has a predictor that needs it.
    if model or api_base or model_setting or os.getenv("THINKTWICE_MODEL"):
        lm = load_lm(model, **options.parse_model_settings(model_setting, api_base))
    resolved_oracle = _resolve_oracle(oracle, oracle_setting, model, api_base)
    review_file = resolved_oracle if isinstance(resolved_oracle, ReviewFile) else None
    if review_file and any(map(review_file.is_round_path, (source, out))):
        raise ConfigError(
            f"--oracle {oracle} conflicts with the name of {source} or {out}. Use another name."
        )

    def validate_job(result: BatchResult) -> None:
        validate_output_size(out, result)
        if review_file:
            review_file.read_answers(result.output_types)
        batch_display.print_job_start(result)

    try:
        # Keep the output of a user's program out of the JSON on standard output.
        with redirect_stdout(sys.stderr), batch_display.show_job_progress() as on_progress:
            result = run_batch(
                method,
                source,
                resolved_oracle,
                max_error,
                seed,
                directory,
                model=lm,
                signature=signature,
                answer_type=answer_type,
                instructions=instructions or None,
                max_cost=max_cost,
                concurrency=concurrency,
                question_column=question_column,
                context_column=context_column,
                options_column=options_column,
                decimal=decimal,
                sheet=sheet,
                encoding=encoding,
                on_start=validate_job,
                on_progress=on_progress,
            )
    except BaseException as error:
        if hasattr(error, "result"):
            display.print_status(f"Stopped. Answers are stored in {directory}; rerun to resume.")
        raise
    # The output would show a person the answers that theirs must be independent of.
    output_path = None if review_file and result.stopped else out
    notes = result.save(output_path, overwrite=overwrite) if output_path else []
    open_row_counts = review_file.open_row_counts if review_file else {}
    batch_display.print_job_summary(result, output_path, notes, open_row_counts, as_json=as_json)
    raise typer.Exit(_get_exit_status(result))


def _resolve_oracle(
    oracle: str | None, settings: list[str] | None, model: str | None, api_base: str | None
) -> Any:
    """Return the `oracle` argument of `run_batch`: a review file, an LM or a program's path."""
    from thinktwice import load_lm
    from thinktwice.evaluation.batch.review_file import REVIEW_SUFFIXES, ReviewFile

    suffix = Path(oracle or "").suffix.lower()
    is_file = suffix in (*REVIEW_SUFFIXES, ".json", ".py") or ".py:" in (oracle or "")
    if oracle is not None and not is_file:
        shared_api_base = options.get_shared_api_base(oracle, model, api_base)
        return load_lm(oracle, **options.parse_model_settings(settings, shared_api_base))
    if settings:
        raise ConfigError("--oracle-setting needs --oracle MODEL. Pass a model, or omit it.")
    return ReviewFile(oracle) if oracle and suffix in REVIEW_SUFFIXES else oracle


def _get_exit_status(result: BatchResult) -> ExitStatus:
    if result.stopped == "max_cost":
        return ExitStatus.SPENDING_LIMIT
    if result.stopped == "review":
        return ExitStatus.AWAITING_REVIEW
    has_failed_rows = result.status_counts.get("answered", 0) < result.row_count
    if has_failed_rows or (result.bound and result.bound.failed_row_count):
        return ExitStatus.FAILED_ROWS
    return ExitStatus.SUCCESS
