"""Terminal output. Text from users and models is never interpreted as markup or control codes."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import typer

from thinktwice.core.terminal_text import sanitize_terminal_text

if TYPE_CHECKING:
    from rich.tree import Tree

    from thinktwice.cli.diagnosis import Diagnosis
    from thinktwice.core.budget import BudgetTracker
    from thinktwice.core.result import MethodResult
    from thinktwice.core.usage import Usage
    from thinktwice.evaluation import Data, Run


def _format_usage(usage: Usage) -> str:
    parts = [f"{usage.samples} sample{'s' * (usage.samples != 1)}"]
    if usage.cached:
        parts[0] += f" ({usage.cached} cached)"
    if usage.cancelled:
        parts.append(f"{usage.cancelled} cancelled")
    qualifier = "about " * usage.estimated
    if usage.completion_tokens is not None and usage.prompt_tokens is not None:
        parts.append(
            f"{qualifier}{usage.prompt_tokens:,} tokens read, {usage.completion_tokens:,} generated"
        )
    if usage.cost:
        parts.append(f"{qualifier}${usage.cost:.4f}")
    return ", ".join([*parts, f"{usage.seconds:.1f} s"])


def format_preview(data: Data) -> str:
    """Return the first question of `data` as the methods receive it, with its gold answers."""
    from thinktwice.core.values import format_answer
    from thinktwice.reasoning import format_question
    from thinktwice.signatures.task import get_own_instructions

    question, signature = next(data.sample_questions(1)), data.signature
    lines = []
    if instructions := get_own_instructions(signature):
        lines += ["Instructions:", instructions, ""]
    lines += [
        f"First question (id {question.id}):",
        format_question(signature, question.inputs),
        "",
    ]
    for name, type_name in data.output_type_names.items():
        golds = [format_answer(gold) for gold in question.golds.get(name, [])]
        if len(golds) > 1:
            golds = [f"any of {json.dumps(golds, ensure_ascii=False)}"]
        lines.append(f"Gold {name} ({type_name}): {golds[0] if golds else 'not given'}")
    return sanitize_terminal_text("\n".join(lines))


@contextmanager
def show_usage_progress(tracker: BudgetTracker) -> Iterator[None]:
    """Show `tracker`'s usage live on standard error, if that is a terminal."""
    from rich.console import Console
    from rich.live import Live
    from rich.spinner import Spinner

    spinner = Spinner("dots")

    def render_spinner() -> Spinner:
        spinner.update(text=f"Thinking: {_format_usage(tracker.spent)}")
        return spinner

    console = Console(stderr=True)
    with (
        Live(get_renderable=render_spinner, console=console, transient=True)
        if console.is_terminal
        else nullcontext()
    ):
        yield


def print_result(result: MethodResult, answer: Any) -> None:
    """Print `answer` with the reasoning, confidence, votes and usage in `result`."""
    from rich.console import Console

    from thinktwice.core.values import format_answer

    console = Console(markup=False, highlight=False, emoji=False)
    if result.tree is not None:
        console.print(_build_tree(result.tree), end="\n\n")
    if result.reasoning:
        console.print(
            sanitize_terminal_text(result.reasoning), style="dim", end="\n\n", soft_wrap=True
        )
    votes = (f"{format_answer(key)} ({round(count, 2):g})" for key, count in result.votes.items())
    confidence = "not measured" if result.confidence is None else f"{result.confidence:.2f}"
    fields = result.get_prediction_fields()
    if fields.get("checked") is False or fields.get("verified") is False:
        confidence += " (no solution passed its check)"
    if fields.get("score"):
        confidence += f", reward {fields['reward']:.2f}"
    if fields.get("k", 0) < fields.get("k_asked", 0):
        confidence += f" (the server gives only {fields['k']} first tokens)"
    console.print(
        f"Answer:     {sanitize_terminal_text(format_answer(answer))}", style="bold", soft_wrap=True
    )
    console.print(f"Confidence: {confidence}")
    console.print(
        f"Votes:      {sanitize_terminal_text(', '.join(votes)) or 'none'}; "
        f"stopped: {result.stopped}"
    )
    if result.lost:
        errors = [chain.error for chain in result.chains if chain.failure]
        cause = f": {sanitize_terminal_text(errors[0])}" if errors else ""
        console.print(f"Lost:       {result.lost} chain(s){cause}", soft_wrap=True)
    console.print(f"Cost:       {_format_usage(result.spent)}")


def _build_tree(node: Any) -> Tree:
    from rich.text import Text
    from rich.tree import Tree

    statistics = f" {node.visits}× {node.reward:.2f} "
    text = " ".join(sanitize_terminal_text(node.text).split())
    tree = Tree(Text.assemble((node.action, "cyan"), (statistics, "dim"), text))
    tree.children = [_build_tree(child) for child in node.children]
    return tree


def print_run(run: Run, as_json: bool) -> None:
    """Print the summary table and the recommendation of `run`, or its JSON if `as_json`."""
    if as_json:
        typer.echo(json.dumps(run.to_json(), indent=2))
        return

    from rich.console import Console
    from rich.table import Table

    from thinktwice.evaluation.reports import advice

    rows = advice.format_table(run.summaries)
    table = Table(box=None, pad_edge=False)
    table.add_column("Method", overflow="fold")
    for heading in list(rows[0])[1:]:
        table.add_column(heading, justify="right", overflow="fold", min_width=len(heading))
    for row in rows:
        table.add_row(*map(sanitize_terminal_text, row.values()))

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    best = max(run.summaries, key=lambda summary: summary.accuracy or 0)
    for paragraph in (
        advice.describe_caveats(run.summaries),
        advice.describe_held_out(run.settings["methods"]),
        [advice.describe_total(run.total)],
        advice.describe_differences(
            [comparison for comparison in run.comparisons if comparison.first == best.label]
        ),
        advice.describe_sample_curves(run.summaries),
        advice.describe_field_accuracy(run.summaries),
        advice.describe_thresholds(run.summaries, run.target),
        [run.recommendation],
        advice.describe_saved_program(run.settings.get("saved"), run.summaries),
        [advice.describe_total(run.estimate, "Estimate for the whole run")] if run.estimate else [],
    ):
        if text := "\n".join(paragraph):
            console.print(sanitize_terminal_text(f"\n{text}"), soft_wrap=not console.is_terminal)


def print_diagnosis(diagnosis: Diagnosis, as_json: bool) -> None:
    """Print `diagnosis` as text, or as JSON if `as_json`."""
    if as_json:
        print(json.dumps(asdict(diagnosis)))
        return
    print(f"Model: {sanitize_terminal_text(diagnosis.model)}\n")
    for feature, status in diagnosis.features.items():
        print(f"  {feature:<18}{status}")
    print("\nCapabilities, which a profile can set:")
    for name, capability in diagnosis.capabilities.items():
        value = "unknown" if capability["value"] is None else json.dumps(capability["value"])
        print(f"  {name:<18}{value} ({capability['source']})")
    print("\nMethods:")
    for method, problem in diagnosis.methods.items():
        status = f"will not run: {sanitize_terminal_text(problem)}" if problem else "runs"
        print(f"  {method:<18}{status}")


def print_status(*lines: str) -> None:
    """Print `lines` to standard error."""
    typer.echo(sanitize_terminal_text("\n".join(lines)), err=True)


@contextmanager
def show_run_progress() -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that updates a progress bar, or logs every 10% if there is no terminal."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    if not console.is_terminal:

        def log_progress(completed: int, total: int) -> None:
            if completed * 10 // total != (completed - 1) * 10 // total:
                print_status(f"{completed:,} of {total:,} done")

        yield log_progress
        return
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("Solving", total=None)
        yield lambda completed, total: bar.update(task, completed=completed, total=total)


def configure_logging() -> None:
    """Log only thinktwice's warnings, since DSPy warns about every truncated reply."""
    import dspy  # noqa: F401  (importing it resets its log level)

    for name in ("dspy", "LiteLLM", "thinktwice.reasoning.method"):  # results show lost chains
        logging.getLogger(name).setLevel(logging.ERROR)
    if logging.lastResort:
        logging.lastResort.setFormatter(_SanitizingFormatter())


class _SanitizingFormatter(logging.Formatter):
    """Removes control codes, since a warning may quote a server's response."""

    def format(self, record: logging.LogRecord) -> str:
        return sanitize_terminal_text(super().format(record))
