"""`thinktwice eval`: compare methods and models on a dataset."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from thinktwice.cli import display, options
from thinktwice.cli.exit_status import ExitStatus

if TYPE_CHECKING:
    from thinktwice.evaluation import Run


def evaluate_methods(
    source: Annotated[
        str,
        typer.Argument(
            metavar="DATA",
            help="A CSV, TSV, JSON, JSON Lines, Parquet or xlsx file; a benchmark such as gsm8k; "
            "or last-letters, coin-flip or year-parity, which work offline.",
        ),
    ],
    method: Annotated[
        list[str] | None,
        Option(
            help="NAME, NAME:key=value,key=value, FILE.py:NAME or a saved FILE.json. Repeat to "
            f"compare. Default: auto. NAME is {options.METHOD_NAMES_HELP} "
            "The stock baselines are predict and chain-of-thought. "
            "direct:demos=8 adds eight rows as demos. self-consistency:samples=16,stop=never also "
            "reports accuracy by number of samples."
        ),
    ] = None,
    imports: options.Imports = None,
    model: Annotated[
        list[str] | None,
        Option("--model", "-m", help="A profile or provider/model. Repeat to compare."),
    ] = None,
    api_base: options.ApiBase = None,
    model_setting: options.ModelSettings = None,
    signature: options.Signature = None,
    metric: Annotated[str | None, Option(help="Your own DSPy metric, as FILE.py:NAME.")] = None,
    max_error: Annotated[
        float | None, Option(help="The maximum error rate of accepted answers, such as 0.05.")
    ] = None,
    guarantee: Annotated[
        Literal["probability", "expectation"],
        Option(help="How --max-error holds for --save: 90% certain, or only on average (weaker)."),
    ] = "probability",
    per_field: Annotated[
        bool, Option("--per-field", help="Calibrate each field of a record, for --save.")
    ] = False,
    save: Annotated[
        Path | None, Option(help="Write the recommended program to this .json file.")
    ] = None,
    out: Annotated[
        Path | None, Option(help="The output directory. Default: one under runs/.")
    ] = None,
    seed: Annotated[int, Option(help="The seed for sampling and generating questions.")] = 0,
    target: options.TargetAccuracy = 0.95,
    as_json: options.Json = False,
    limit: Annotated[int | None, Option(min=1, help="Use a seeded sample of this size.")] = None,
    concurrency: Annotated[int, Option(min=1, help="Maximum concurrent questions.")] = 8,
    max_cost: options.MaxCost = None,
    max_total_tokens: Annotated[
        int | None, Option(min=0, help="Stop at this many prompt and completion tokens.")
    ] = None,
    dry_run: Annotated[
        bool,
        Option("--dry-run", help="Run five questions, and estimate the total cost from them."),
    ] = False,
    type_name: options.AnswerType = None,
    choices: options.Choices = None,
    instructions: options.Instructions = "",
    question_column: options.QuestionColumn = None,
    answer_column: Annotated[str | None, Option(help="The column of gold answers.")] = None,
    context_column: options.ContextColumn = None,
    options_column: options.OptionsColumn = None,
    decimal: options.DecimalMark = None,
    gold_numbers: Annotated[
        Literal["from-0", "from-1", "text"] | None,
        Option(help="Whether a numeric gold answer is an option's index or its text."),
    ] = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = "utf-8-sig",
    split: Annotated[
        str | None, Option(help="Another split of a benchmark, such as train.")
    ] = None,
) -> None:
    """Compare methods and models on your questions. Run the same command again to resume."""
    from thinktwice import evaluation, load_lm
    from thinktwice.evaluation.configurations import list_prebuilt_programs
    from thinktwice.evaluation.runner import get_default_directory
    from thinktwice.programs import DEFAULT_METHOD, infer_signature

    display.configure_logging()
    options.import_files(imports)
    methods = method or DEFAULT_METHOD
    data = evaluation.load_data(
        source,
        signature=signature or infer_signature(list_prebuilt_programs(methods), None),
        answer_type=options.parse_answer_type(type_name, choices),
        seed=seed,
        split=split,
        question_column=question_column,
        answer_column=answer_column,
        context_column=context_column,
        options_column=options_column,
        decimal=decimal,
        gold_numbers=gold_numbers,
        sheet=sheet,
        encoding=encoding,
    )
    data.instructions = instructions
    output_directory = out or get_default_directory(data)
    display.print_status(str(data), *data.notes, "", display.format_preview(data), "")
    display.print_status(f"Results go to {output_directory}")

    overrides = options.parse_model_settings(model_setting, api_base)
    lms = {name: load_lm(name, **overrides) for name in model or ()}

    def print_results(run: Run) -> None:
        run.target = 1 - max_error if max_error else target
        if not (data.labelled or metric):
            run.save_csv(output_directory / "answers.csv")
            display.print_status(f"Wrote {output_directory / 'answers.csv'}")
        display.print_run(run, as_json)

    try:
        # Keep the output of a user's program out of the JSON on standard output.
        with redirect_stdout(sys.stderr), display.show_run_progress() as on_progress:
            run = evaluation.evaluate(
                data,
                methods,
                lms or load_lm(**overrides),
                metric=options.load_metric(metric) if metric else None,
                max_error=max_error,
                guarantee=guarantee,
                per_field=per_field,
                save=save,
                out=output_directory,
                limit=limit,
                concurrency=concurrency,
                max_cost=max_cost,
                max_total_tokens=max_total_tokens,
                dry_run=dry_run,
                on_progress=on_progress,
            )
    except KeyboardInterrupt:
        display.print_status("Interrupted. Results are saved; rerun the command to resume.")
        raise
    except Exception as error:
        if hasattr(error, "run") and any(summary.examples for summary in error.run.summaries):
            print_results(evaluation.Run(output_directory))
        raise
    print_results(run)
    _exit_on_failures(run)
    if run.reached_limit:
        raise typer.Exit(ExitStatus.SPENDING_LIMIT)


def _exit_on_failures(run: Run) -> None:
    if any(summary.failed for summary in run.summaries):
        row = next(row for row in run.rows() if row["outcome"] == "failed")
        display.print_status(f"{row['method']} failed on question {row['id']}: {row['error']}")
        raise typer.Exit(ExitStatus.ERROR)
