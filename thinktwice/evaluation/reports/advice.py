"""The table, the notes and the recommendation that the terminal and the HTML report share."""

import math
from collections.abc import Iterator

from thinktwice.evaluation.records import MethodEntry, SavedProgramEntry, get_held_out_ids
from thinktwice.evaluation.reports.summary import Comparison, Summary
from thinktwice.evaluation.totals import Total
from thinktwice.metrics.statistics import estimate_additional_questions

_NOT_MEASURED = "–"
_MAX_ACCURACY_LOSS = 0.05
_LISTED_SAMPLE_COUNTS = (1, 3, 5, 10, 20, 40, 80)


def describe_total(total: Total, heading: str = "Total") -> str:
    """Return a sentence with the cost and the tokens in `total`."""
    amounts = []
    if total.cost is not None:
        amounts.append(f"${total.cost:,.2f}" if total.cost >= 1 else f"${total.cost:.5f}")
    if total.tokens is not None:
        amounts.append(f"{total.tokens:,} tokens")
    amount = "about " * total.estimated + " and ".join(amounts) if amounts else "no reported usage"
    text = f"{heading}: {amount} for {total.rows:,} result(s)."
    if total.unpriced_rows and total.cost is not None:
        text += f" The cost omits {total.unpriced_rows:,} with no known price."
    return text


def describe_caveats(summaries: list[Summary]) -> Iterator[str]:
    """Yield the sentences that explain the table of `summaries`."""
    yield "Accuracy has its 95% interval. Tokens read and generated, cost and seconds are means."
    if any(summary.f1 is not None for summary in summaries):
        yield "Accuracy counts answers that are entirely correct, and F1 gives partial credit."
    if failed := sum(summary.failed for summary in summaries):
        yield f"Failed, and counted as not correct: {failed:,}. Run again to retry them."
    if pending := sum(summary.pending for summary in summaries):
        yield f"Not yet run: {pending:,}. Run again, raising any spending limit that was reached."
    if len({summary.attempted_count for summary in summaries}) > 1:
        yield "The methods ran different questions; differences use only the shared ones."
    if any(summary.cost is None and summary.tokens for summary in summaries):
        yield "No cost is shown where the model has no known price; price= sets one."
    if any(summary.tokens is None and summary.examples for summary in summaries):
        yield "No tokens are shown where the server reported none."
    if any(summary.cached for summary in summaries):
        timed_counts = (
            f"{summary.label} {summary.timed:,} of {summary.examples:,}"
            for summary in summaries
            if summary.cached
        )
        yield (
            "Cached replies count as fresh in tokens and cost. Seconds are from the questions that "
            f"used none: {'; '.join(timed_counts)}."
        )
    for summary in summaries:
        if summary.cut_off_chains:
            yield f"{summary.label}: {summary.cut_off_chains:,} chain(s) reached max_tokens."
        if summary.lost_chains:
            yield f"{summary.label}: {summary.lost_chains:,} chain(s) were lost to failures."


def describe_held_out(entries: list[MethodEntry]) -> Iterator[str]:
    """Yield a sentence on the questions that are demos, if any of `entries` has demos."""
    if held_out_count := len(get_held_out_ids(entries)):
        demo_count = max(len(entry.get("demos", ())) for entry in entries)
        duplicate_count = held_out_count - demo_count
        duplicates = f" and {duplicate_count:,} duplicate(s) of them" if duplicate_count else ""
        yield f"No method is scored or calibrated on the {demo_count:,} demo(s){duplicates}."


def describe_sample_curves(summaries: list[Summary]) -> Iterator[str]:
    """Yield some points of each `sample_curve`, or how to obtain one for self-consistency."""
    has_curve = any(summary.sample_curve for summary in summaries)
    for summary in summaries:
        if curve := summary.sample_curve:
            points = (
                f"{point.accuracy:.1%}{'' if point.f1 is None else f' (F1 {point.f1:.1%})'} "
                f"at {point.samples}"
                for point in curve
                if point.samples in (*_LISTED_SAMPLE_COUNTS, len(curve))
            )
            yield f"{summary.label}, by number of samples: {', '.join(points)}."
        elif not (summary.correct or summary.wrong):
            continue
        elif "stop=never" in summary.method:
            yield (
                f"{summary.label}: no accuracy by number of samples. It needs rows from this "
                "release, and a metric that calls no model."
            )
        elif summary.method.startswith("self-consistency") and not has_curve:
            yield f"{summary.label}: for accuracy by number of samples, run it with stop=never."


def describe_field_accuracy(summaries: list[Summary]) -> Iterator[str]:
    """Yield a sentence for each of `summaries` whose answers are records."""
    for summary in summaries:
        if accuracies := [f"{path} {value:.0%}" for path, value in summary.fields.items()]:
            yield f"{summary.label}, by field: {', '.join(accuracies)}."


def describe_thresholds(summaries: list[Summary], target: float) -> Iterator[str]:
    """Yield a sentence on the answers of each summary that can be accepted at accuracy `target`."""
    target_text = f"{round(target * 100, 6):g}% accuracy"
    for summary in summaries:
        if summary.accepted_of:
            yield _describe_accepted_answers(summary)
        elif point := summary.threshold:
            cost = _format_cost_per_answer(summary, point.coverage)
            yield (
                f"{summary.label}: confidence >= {format_threshold(point.threshold)} keeps "
                f"{point.coverage:.0%} of the questions at {target_text} or better, with 90% "
                f"certainty ({point.accuracy.value:.1%} here){cost}."
            )
        elif summary.failed and summary.calibration:
            yield (
                f"{summary.label}: no threshold is shown to reach {target_text}, with its "
                f"{summary.failed:,} failed question(s) counted as wrong. Run again to retry them."
            )
        elif summary.labels_needed:
            yield (
                f"{summary.label}: too few questions to show that a threshold reaches "
                f"{target_text}. It would take about {summary.labels_needed:,}."
            )
        elif summary.calibration:
            yield f"{summary.label}: no confidence threshold reaches {target_text}."


def _describe_accepted_answers(summary: Summary) -> str:
    coverage = summary.accepted / summary.attempted_count
    text = f"{summary.label}: accepted {summary.accepted:,} of {summary.attempted_count:,}"
    text += f" ({coverage:.0%})"
    if summary.accepted and summary.accuracy is not None:
        error_rate = summary.accepted_wrong / summary.accepted
        text += f", of which {summary.accepted_wrong:,} wrong ({error_rate:.1%})"
    return f"{text}{_format_cost_per_answer(summary, coverage)}."


def format_share(count: int, total: int) -> str:
    """Return `count / total` as a percentage, which is 0% or 100% only if that is exact."""
    if 0 < count < total:
        return f"{min(max(count / total, 0.001), 0.999):.1%}"
    return f"{bool(count):.1%}"


def format_threshold(threshold: float) -> str:
    """Round down to three digits of `1 - threshold`, so that it accepts the same answers."""
    digits = 3 + min(12, int(-math.log10(1 - threshold))) if threshold < 1 else 0
    return f"{math.floor(threshold * 10**digits + 1e-9) / 10**digits:.15g}"


def _format_cost_per_answer(summary: Summary, coverage: float | None) -> str:
    if not coverage or not (summary.cost or summary.tokens):
        return ""
    if summary.cost:
        return f", for ${summary.cost / coverage:.5f} an accepted answer"
    return f", for {(summary.tokens or 0) / coverage:,.0f} tokens an accepted answer"


def describe_saved_program(
    saved: SavedProgramEntry | None, summaries: list[Summary]
) -> Iterator[str]:
    """Yield a description of the saved program, if there is one."""
    if not saved:
        return
    text = f"Saved {saved['label']} as {saved['file']}. {saved['calibration'] or ''}".strip()
    coverage = None if "by_field" in saved else saved["coverage"]  # That counts fields.
    for summary in summaries:
        if summary.label == saved["label"] and (cost := _format_cost_per_answer(summary, coverage)):
            text += f" It costs {cost.removeprefix(', for ')}."
    yield text


def describe_differences(comparisons: list[Comparison]) -> Iterator[str]:
    """Yield a sentence for each of `comparisons`."""
    for comparison in comparisons:
        if comparison.clear:
            verdict = "a clear difference"
        else:
            verdict = "suggestive but not clear" if comparison.low > 0 else "within chance"
        labels = f"{comparison.first} minus {comparison.second}"
        yield f"{labels}: {_format_difference(comparison)}, {verdict}."


def format_table(summaries: list[Summary]) -> list[dict[str, str]]:
    """Return the cells of each summary by heading, without the columns that are empty in all."""
    lines = [_format_cells(summary) for summary in summaries]
    headings = [
        name for name in lines[0] if any(line[name] not in (_NOT_MEASURED, "0") for line in lines)
    ]
    return [{name: line[name] for name in ("Method", "n", *headings)} for line in lines]


def _format_cells(summary: Summary) -> dict[str, str]:
    def format_value(value: float | None, pattern: str) -> str:
        return _NOT_MEASURED if value is None else pattern.format(value)

    return {
        "Method": summary.label,
        "n": f"{summary.attempted_count:,}",
        "Accuracy": _format_accuracy(summary),
        "F1": format_value(summary.f1, "{:.1%}"),
        "Score": format_value(summary.score, "{:.3f}"),
        "Wrong": _NOT_MEASURED if summary.accuracy is None else f"{summary.wrong:,}",
        "Unanswered": f"{summary.no_answer:,}",
        "Failed": f"{summary.failed:,}",
        "Read": format_value(summary.prompt_tokens, "{:,.0f}"),
        "Generated": format_value(summary.completion_tokens, "{:,.0f}"),
        "Cost": format_value(summary.cost, "${:.5f}"),
        "Seconds": format_value(summary.seconds, "{:.2f}"),
    }


def _format_accuracy(summary: Summary) -> str:
    """Format the accuracy with its interval, as in "75.0% (46.8–91.1)"."""
    if summary.accuracy is None or summary.low is None or summary.high is None:
        return _NOT_MEASURED
    return f"{summary.accuracy:.1%} ({summary.low * 100:.1f}–{summary.high * 100:.1f})"


def _format_difference(comparison: Comparison) -> str:
    """Format the difference in percentage points, with its interval and sample size."""
    return (
        f"{comparison.value * 100:.1f} points (95% interval {comparison.low * 100:.1f} to "
        f"{comparison.high * 100:.1f}, n = {comparison.examples:,})"
    )


def select_recommended(summaries: list[Summary], comparisons: list[Comparison]) -> Summary | None:
    """Return the cheapest of those that are shown to be within `_MAX_ACCURACY_LOSS` of the best."""
    if not (ranking := _rank_summaries(summaries)):
        return None
    leader, *others = ranking
    contenders = [
        summary
        for summary in others
        if _compute_max_loss(leader, summary, comparisons) <= _MAX_ACCURACY_LOSS
    ]
    costs = _get_costs(ranking)
    return min([leader, *contenders], key=lambda summary: costs.get(summary.label, 0))


def format_recommendation(summaries: list[Summary], comparisons: list[Comparison]) -> str:
    """Return a few sentences on which configuration to use, and on what limits that conclusion."""
    if (recommended := select_recommended(summaries, comparisons)) is None:
        return "Nothing was scored, so no method can be recommended."
    ranking = _rank_summaries(summaries)
    text = _explain_recommendation(recommended, ranking, comparisons)
    if unranked_labels := [
        summary.label
        for summary in summaries
        if summary.accuracy is not None and summary not in ranking
    ]:
        text += f" Too few results to judge: {', '.join(unranked_labels)}."
    if failures := [
        f"{summary.label} {summary.failed:,} of {summary.attempted_count:,}"
        for summary in summaries
        if summary.failed
    ]:
        text += f" Failed questions count as not correct until retried: {'; '.join(failures)}."
    return text


def _explain_recommendation(
    recommended: Summary, ranking: list[Summary], comparisons: list[Comparison]
) -> str:
    label = recommended.label
    if len(ranking) == 1:
        return (
            f"{label} scored {_format_accuracy(recommended)}, n = {recommended.attempted_count:,}. "
            "Add another --method to compare it with."
        )
    leader, runner_up = ranking[:2]
    if recommended is not leader:
        loss = max(0, _compute_max_loss(leader, recommended, comparisons))
        return (
            f"Use {label}. It is at most {loss * 100:.1f} points less accurate than "
            f"{leader.label}{_format_cost_ratio(recommended, leader)}."
        )
    comparison = _find_comparison(leader, runner_up, comparisons)
    cost_ratio = _format_cost_ratio(leader, runner_up)
    if not comparison or not comparison.value or comparison.first != label:
        has_higher_score = _get_partial_score(leader) > _get_partial_score(runner_up)
        reason = ", as its partial score is higher" if has_higher_score else ""
        return (
            f"The data cannot tell {label} and {runner_up.label} apart. "
            f"Use {label} for now{reason}{cost_ratio}."
        )
    margin = f"{runner_up.label} by {_format_difference(comparison)}{cost_ratio}"
    if comparison.clear:
        return f"Use {label}. It is more accurate than {margin}."
    return (
        f"Use {label} for now. It leads {margin}. That is not significant: "
        f"about {estimate_additional_questions(comparison):,} more questions would settle it."
    )


def _rank_summaries(summaries: list[Summary]) -> list[Summary]:
    """Sort the scored ones, best first. Omit those with under half as many results as another."""
    scored = [summary for summary in summaries if summary.accuracy is not None]
    max_count = max((summary.attempted_count for summary in scored), default=0)
    eligible = [summary for summary in scored if summary.attempted_count * 2 >= max_count]
    costs = _get_costs(eligible)

    def get_sort_key(summary: Summary) -> tuple[float, float, float]:
        return -(summary.accuracy or 0), -_get_partial_score(summary), costs.get(summary.label, 0)

    return sorted(eligible, key=get_sort_key)


def _get_partial_score(summary: Summary) -> float:
    return summary.score or summary.f1 or 0


def _find_comparison(
    first: Summary, second: Summary, comparisons: list[Comparison]
) -> Comparison | None:
    labels = {first.label, second.label}
    return next((item for item in comparisons if {item.first, item.second} == labels), None)


def _compute_max_loss(leader: Summary, other: Summary, comparisons: list[Comparison]) -> float:
    """Return how much worse `other` may be, by the 95% interval or by its partial score."""
    if not (comparison := _find_comparison(leader, other, comparisons)):
        return 1
    accuracy_loss = comparison.high if comparison.first == leader.label else -comparison.low
    return max(accuracy_loss, _get_partial_score(leader) - _get_partial_score(other))


def _get_costs(summaries: list[Summary]) -> dict[str, float]:
    """Return dollars by label, or else tokens. It is empty unless every summary has the measure."""
    measure = "cost" if all(summary.cost for summary in summaries) else "tokens"
    costs = {summary.label: getattr(summary, measure) for summary in summaries}
    return {} if None in costs.values() else costs


def _format_cost_ratio(summary: Summary, baseline: Summary) -> str:
    costs = _get_costs([summary, baseline])
    if not (costs and all(costs.values())):
        return ""
    ratio = costs[summary.label] / costs[baseline.label]
    factor = f"{ratio:.1f} times" if ratio >= 1 else f"{ratio:.0%} of"
    return f", for {factor} the {'cost' if summary.cost and baseline.cost else 'tokens'}"
