"""Render the HTML report: one file with no scripts and no external resources."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from thinktwice.core.values import format_answer
from thinktwice.evaluation.records import (
    ConfigurationKey,
    Row,
    RunSettings,
    StoredChain,
    StoredEvidence,
    get_configuration_key,
)
from thinktwice.evaluation.reports import advice, plots
from thinktwice.evaluation.reports.job_summary import JobSummary, describe_acceptance
from thinktwice.evaluation.reports.summary import Comparison, Summary
from thinktwice.metrics.statistics import Coverage

_FILTER_LABELS = {
    "all": "All",
    "has-wrong": "Wrong or no answer",
    "methods-disagree": "Methods disagree",
    "chains-disagree": "Chains disagree",
    "has-failed": "Failed",
}
_ANY_METHOD_ID = "any-method"
_LONG_FLOAT = re.compile(r"-?\d{1,9}\.\d{11,}")
_STOP_REASONS = {
    "settled": "the stopping rule was met, so no more samples were needed",
    "ceiling": "the method used all the samples, rollouts or stages that its settings allow",
    "undecided": "too few answers agreed for more samples to decide the vote",
    "budget": "the budget ended sampling early",
    "failures": "consecutive failed requests ended sampling early",
}
_VERIFIED_SELECTIONS = {
    "score": "The chosen chain has the best score of those that passed the check.",
    "vote": "Its answer has the most votes among the chains that passed the check.",
}
_UNVERIFIED_SELECTIONS = {
    "vote": "It won a vote among the checker's completions and the generator's chains.",
    "fallback": "The top-ranked candidate was selected, as the checker gave no answer or no answer "
    "had two votes.",
}
_VOTE_RULE = "Chains that failed a check or were outvoted share one vote for each answer."


def write_page(
    path: Path,
    *,
    settings: RunSettings,
    summaries: list[Summary],
    comparisons: list[Comparison],
    curves: Mapping[str, list[Coverage]],
    target: float,
    read_rows_by_question: Callable[[], Iterable[list[Row]]],
    limit: int,
) -> None:
    """Stream the report to `path`, with the rows of the first `limit` questions.

    `read_rows_by_question` is called twice, so that the rows are never all in memory.
    """
    plots_by_title = {}
    if any(summary.accuracy is not None and summary.tokens is not None for summary in summaries):
        plots_by_title["Accuracy against tokens"] = plots.plot_accuracy(summaries)
    if any(summary.sample_curve for summary in summaries):
        plots_by_title["Accuracy against samples"] = plots.plot_sample_curves(summaries)
    if any(summary.calibration for summary in summaries):
        plots_by_title["Calibration"] = plots.plot_calibration(summaries)
        plots_by_title["Accuracy against coverage"] = plots.plot_coverage(summaries, curves, target)

    labels = {summary.key: summary.label for summary in summaries}
    filters = _CssFilters(labels)
    _write_template(
        path,
        "report.html",
        name=settings["data"]["name"],
        settings=settings,
        summaries=summaries,
        comparisons=comparisons,
        recommendation=advice.format_recommendation(summaries, comparisons),
        target=target,
        plots_by_title=plots_by_title,
        labels=labels,
        rows_by_question=islice(read_rows_by_question(), limit),
        limit=limit,
        filters=filters,
        filter_labels=_FILTER_LABELS,
        filter_rules="\n".join(filters.generate_rules(islice(read_rows_by_question(), limit))),
    )


def write_job_page(path: Path, summary: JobSummary) -> None:
    """Write the report of a batch job to `path`."""
    histograms = summary["confidence_histograms"]
    _write_template(
        path,
        "job.html",
        name=summary["name"],
        summary=summary,
        description=describe_acceptance(summary),
        plots_by_title={"Rows by confidence": plots.plot_histograms(histograms)}
        if histograms
        else {},
    )


def _write_template(path: Path, template_name: str, **variables: Any) -> None:
    from jinja2 import Environment, PackageLoader

    environment = Environment(
        loader=PackageLoader("thinktwice.evaluation.reports"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        advice=advice,
        plots=plots,
        STOP_REASONS=_STOP_REASONS,
        is_unverified=_is_unverified,
        has_placeholder_scores=_has_placeholder_scores,
        describe_origin=_describe_origin,
        explain_selection=_explain_selection,
        flatten_settings=_flatten_settings,
        format_value=_format_value,
        get_configuration_key=get_configuration_key,
        split_answer_tokens=_split_answer_tokens,
    )
    with path.open("w", encoding="utf-8", errors="replace") as file:
        file.writelines(environment.get_template(template_name).generate(variables))


class _CssFilters:
    """Filters without scripts: each pair of a filter and a method has a CSS class and rules."""

    def __init__(self, labels: dict[ConfigurationKey, str]) -> None:
        self._ids = {key: f"method-{index}" for index, key in enumerate(labels)}
        self.method_labels = {_ANY_METHOD_ID: "Every method"}
        self.method_labels |= {self._ids[key]: label for key, label in labels.items()}

    def list_row_classes(self, row: Row, question_rows: list[Row]) -> list[str]:
        """Return the classes of the pairs that show `row`, which is one of `question_rows`."""
        finished_rows = [other for other in question_rows if other["outcome"] != "failed"]
        # Two correct answers agree, even if their texts differ.
        answers = {other["outcome"] == "correct" or other["answer"] for other in finished_rows}
        matches = {
            "all": True,
            "has-wrong": row["outcome"] in ("wrong", "no_answer"),
            "methods-disagree": len(answers) > 1,
            "chains-disagree": len(row["evidence"].get("votes", ())) > 1,
            "has-failed": row["outcome"] == "failed",
        }
        return [
            f"{filter_id}_{method_id}"
            for filter_id in _FILTER_LABELS
            if matches[filter_id]
            # A disagreement shows the other methods' rows beside the selected method's.
            for method_id in self._list_method_ids(
                finished_rows if filter_id == "methods-disagree" else [row]
            )
        ]

    def list_question_classes(self, rows: list[Row]) -> list[str]:
        """Return the classes of the pairs that show any of one question's `rows`."""
        return sorted({name for row in rows for name in self.list_row_classes(row, rows)})

    def generate_rules(self, rows_by_question: Iterable[list[Row]]) -> Iterator[str]:
        """Yield the rules that hide what a pair does not match, and show its count."""
        counts = Counter(
            name for rows in rows_by_question for name in self.list_question_classes(rows)
        )
        for method_id in self.method_labels:
            for filter_id in _FILTER_LABELS:
                class_name = f"{filter_id}_{method_id}"
                pair_selector = f"#{method_id}:checked ~ #{filter_id}:checked ~"
                label_selector = f"#{method_id}:checked ~ [for={filter_id}]"
                yield f"{pair_selector} main .filtered:not(.{class_name}) {{ display: none; }}"
                yield f"{label_selector}::after {{ content: ' ({counts[class_name]:,})'; }}"
                if not counts[class_name]:
                    yield f"{pair_selector} .no-matches {{ display: block; }}"

    def _list_method_ids(self, rows: list[Row]) -> list[str]:
        return [_ANY_METHOD_ID, *(self._ids[get_configuration_key(row)] for row in rows)]


def _format_value(value: Any) -> str:
    """Format an answer. A long float is rounded, to hide its floating-point error."""
    text = format_answer(value)
    return f"{float(text):.10g}" if _LONG_FLOAT.fullmatch(text) else text


def _flatten_settings(settings: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield the dotted path and the formatted value of each setting that is not empty."""
    if isinstance(settings, dict):
        for key, value in settings.items():
            yield from _flatten_settings(value, f"{path}.{key}".lstrip("."))
    elif settings is not None and settings != []:
        yield path, format_answer(settings)


def _split_answer_tokens(chain: StoredChain) -> Iterator[tuple[str, float | None]]:
    """Split a chain's text into answer tokens with their margins, and other text with None."""
    text, offset = chain["text"], 0
    answer_start, answer_end = chain.get("span") or (0, 0)
    for token in chain.get("tokens") or ():
        start, end = max(token["start"], offset), token["end"]
        if start < answer_end and end > max(answer_start, start) and token["margin"] is not None:
            yield text[offset:start], None
            yield text[start:end], token["margin"]
            offset = end
    yield text[offset:], None


def _is_unverified(evidence: StoredEvidence) -> bool:
    """Return whether the method has a check, and the answer did not pass it."""
    return evidence.get("verified") is False or _is_failed_round(_get_winner(evidence))


def _has_placeholder_scores(chain: StoredChain) -> bool:
    """Detect a winner that was not a candidate. A measured confidence is never 0."""
    return chain.get("confidence") == chain.get("score") == 0 and chain.get("check") is None


def _describe_origin(chain: StoredChain) -> str:
    """Name the origin of a chain that voted, but was not a candidate."""
    return "checker's completion" if chain.get("solver") == "Discriminator" else "outvoted sample"


def _explain_selection(evidence: StoredEvidence) -> Iterator[str]:
    """Yield sentences on how a method with a check selected its answer. Older rows say less."""
    winner, selected_by = _get_winner(evidence), evidence.get("selected_by", "")
    if evidence.get("verified"):
        yield _VERIFIED_SELECTIONS.get(selected_by, "The chosen chain passed the check.")
    elif "verified" in evidence:
        yield "The answer is unverified: no chain passed the check."
        if selected_by in _UNVERIFIED_SELECTIONS:
            yield from (_UNVERIFIED_SELECTIONS[selected_by], _VOTE_RULE)
        else:
            yield "This row does not record the selection rule, or any voters beyond these chains."
        if _has_placeholder_scores(winner):
            yield f"The chosen chain ({_describe_origin(winner)}) was not a candidate, so it has no"
            yield "score and is not in the search tree." if evidence.get("tree") else "score."
    elif _is_failed_round(winner):
        yield "The answer is unverified: no round passed the check."
        yield "It is the most frequent result of a single solution at the question's values."
        yield "A tie goes to the earlier round, then to Python."
        if sources := evidence.get("result_sources"):
            names = (f"round {index + 1} ({name.title()})" for index, name in sources)
            yield f"It came from {', '.join(names)}."


def _is_failed_round(chain: StoredChain) -> bool:
    return chain.get("checked") is False and chain["answer"] is None


def _get_winner(evidence: StoredEvidence) -> StoredChain:
    index = evidence.get("winner")
    return {} if index is None else evidence["chains"][index]
