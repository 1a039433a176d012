"""`thinktwice report`: write a stored run or batch job as a page."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from thinktwice.cli import display, options
from thinktwice.core.errors import ConfigError


def write_report(
    directory: Annotated[Path, typer.Argument(help="An output directory of `eval` or `run`.")],
    out: Annotated[
        Path | None, Option(help="The HTML file. Default: DIRECTORY/report.html.")
    ] = None,
    csv: Annotated[Path | None, Option(help="Also write every answer to this file.")] = None,
    plot: Annotated[
        Path | None, Option(help="Also plot accuracy against tokens: .png, .svg or .pdf.")
    ] = None,
    limit: Annotated[int, Option(min=0, help="Maximum questions to list.")] = 1000,
    target: options.TargetAccuracy = 0.95,
    as_json: options.Json = False,
) -> None:
    """Write a stored run or batch job as one HTML page, with its figures and evidence."""
    from thinktwice.evaluation import Run
    from thinktwice.evaluation.batch.store import JobStore

    page_path = out or directory / "report.html"
    if JobStore(directory).has_settings:
        if csv or plot:
            raise ConfigError(
                f"--csv and --plot need a directory of `eval`, and {directory} is a batch job. "
                "Omit them; `thinktwice run` writes the job's answers."
            )
        _write_job_report(directory, page_path, as_json)
        return
    run = Run(directory, target)
    run.save_html(page_path, limit)
    if csv:
        run.save_csv(csv)
    if plot:
        run.save_plot(plot)
    typer.echo(f"Wrote {', '.join(str(path) for path in (page_path, csv, plot) if path)}", err=True)
    display.print_run(run, as_json)


def _write_job_report(directory: Path, page_path: Path, as_json: bool) -> None:
    from thinktwice.evaluation.reports.job_summary import describe_acceptance, read_job_summary
    from thinktwice.evaluation.reports.page import write_job_page

    summary = read_job_summary(directory)
    write_job_page(page_path, summary)
    typer.echo(f"Wrote {page_path}", err=True)
    typer.echo(json.dumps(summary) if as_json else describe_acceptance(summary))
