"""The report's plots. On the page, legends are HTML so that any writing system renders."""

import textwrap
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import astuple, dataclass, field
from functools import cache
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from unicodedata import east_asian_width
from warnings import catch_warnings, filterwarnings

from thinktwice.core.errors import ConfigError, validate_option
from thinktwice.evaluation.reports.advice import format_threshold
from thinktwice.evaluation.reports.summary import Summary
from thinktwice.metrics.statistics import Coverage

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type UsageMeasure = Literal["tokens", "completion_tokens", "cost", "seconds"]

_USAGE_AXIS_LABELS: dict[UsageMeasure, str] = {
    "tokens": "Tokens per question, read and generated",
    "completion_tokens": "Generated tokens per question",
    "cost": "US dollars per question",
    "seconds": "Seconds per question",
}
_MARKERS = "osD^vP<>"
_LABEL_LINE_WIDTH = 56


class Series(NamedTuple):
    """A legend entry. `method_index` selects its colour and marker."""

    method_index: int
    label: str
    note: str = ""


@dataclass
class Plot:
    """A drawn figure, with its legend entries and a caption."""

    axes: Axes
    series: list[Series] = field(default_factory=list)
    note: str = ""


def plot_accuracy(summaries: list[Summary], against: UsageMeasure = "tokens") -> Plot:
    """Plot each summary's accuracy against the usage measure `against`."""
    validate_option("against", against, _USAGE_AXIS_LABELS)
    axes, x_values = _create_axes(_USAGE_AXIS_LABELS[against], "Accuracy, with 95% interval"), []
    plot = Plot(axes)
    for index, summary in enumerate(summaries):
        usage = getattr(summary, against)
        if usage is not None and summary.accuracy is not None:
            error_bars = _compute_error_bars(summary.accuracy, summary.low, summary.high)
            axes.errorbar(
                [usage], [summary.accuracy], error_bars, ls="", elinewidth=1, **_get_style(index)
            )
            plot.series.append(Series(index, summary.label))
            x_values.append(usage)
    if x_values and max(x_values) > 10 * min(x_values) > 0:
        axes.set_xscale("log")
        axes.locator_params("x", subs=(1, 3))
        axes.xaxis.set_major_formatter("{x:,g}")
        axes.minorticks_off()
    else:
        axes.set_xlim(0, max(x_values, default=0) * 1.1 or 1)
    return plot


def plot_sample_curves(summaries: list[Summary]) -> Plot:
    """Plot accuracy, and any F1, against the number of samples in each `sample_curve`."""
    axes = _create_axes("Samples per question", "Accuracy, with 95% interval")
    plot = Plot(axes, note="Each point is the vote among the first samples of every question.")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    for index, summary in enumerate(summaries):
        if curve := summary.sample_curve:
            samples, accuracy, low, high, f1 = zip(*map(astuple, curve), strict=True)
            style, has_f1 = _get_style(index), None not in f1
            axes.plot(samples, accuracy, markevery=len(curve) // 20 + 1, **style)
            axes.fill_between(samples, low, high, color=style["color"], alpha=0.12, linewidth=0)
            if has_f1:
                axes.plot(samples, f1, color=style["color"], linestyle="--")
            plot.series.append(Series(index, summary.label, "Dashed: F1." * has_f1))
    return plot


def plot_calibration(summaries: list[Summary]) -> Plot:
    """Plot accuracy against confidence, for the summaries that have a confidence."""
    axes = _create_axes("Confidence", "Accuracy, with 95% interval")
    plot = Plot(axes, note="On the dashed line, confidence equals accuracy.")
    axes.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1)
    for index, summary in enumerate(summaries):
        if summary.calibration:
            points = [
                (item.confidence, item.accuracy.value, item.accuracy.low, item.accuracy.high)
                for item in summary.calibration.bins
            ]
            confidence, value, low, high = zip(*points, strict=True)
            axes.errorbar(
                confidence,
                value,
                _compute_error_bars(value, low, high),
                elinewidth=1,
                **_get_style(index),
            )
            plot.series.append(Series(index, summary.label))
    return plot


def plot_coverage(
    summaries: list[Summary], curves: Mapping[str, list[Coverage]], target: float
) -> Plot:
    """Plot accuracy against coverage from `curves`, by label, with a line at `target`."""
    axes = _create_axes("Coverage, most confident first", "Accuracy of the accepted answers")
    plot = Plot(axes, note=f"The dashed line is the target accuracy, {target * 100:g}%.")
    axes.set_xlim(0, 1.03)
    axes.xaxis.set_major_formatter("{x:.0%}")
    axes.axhline(target, color="0.4", linestyle="--", linewidth=1)
    for index, summary in enumerate(summaries):
        if curve := curves[summary.label]:
            coverages = [point.coverage for point in curve]
            accuracies = [point.accuracy.value for point in curve]
            axes.plot(coverages, accuracies, markevery=len(curve) // 20 + 1, **_get_style(index))
            plot.series.append(Series(index, summary.label, _draw_threshold(axes, index, summary)))
    min_accuracy = min(
        [target, *(point.accuracy.value for curve in curves.values() for point in curve)]
    )
    padding = max(1 - min_accuracy, 0.1) / 10
    axes.set_ylim(min_accuracy - padding, 1 + padding)
    axes.locator_params("y", steps=(1, 2, 5), nbins=6)
    return plot


def plot_histograms(histograms: Mapping[str, list[int]]) -> Plot:
    """Stack the row counts of each label, whose bins divide the confidences from 0 to 1 equally."""
    import numpy as np

    axes = _create_axes("Confidence of the program", "Rows")
    plot, counts = Plot(axes), np.array(list(histograms.values()))
    width, tops = 1 / counts.shape[1], counts.cumsum(axis=0)
    centers = (np.arange(counts.shape[1]) + 0.5) * width
    for index, label in enumerate(histograms):
        bottom, color = tops[index] - counts[index], _get_style(index)["color"]
        axes.bar(centers, counts[index], 0.9 * width, bottom, color=color)
        plot.series.append(Series(index, label))
    axes.set(xlim=(0, 1), ylim=(0, 1.05 * tops.max()), axisbelow=True)
    axes.locator_params("y", integer=True)
    axes.yaxis.set_major_formatter("{x:,.0f}")
    return plot


def _draw_threshold(axes: Axes, index: int, summary: Summary) -> str:
    """Circle the answers that are accepted, and return their counts for the legend."""
    if summary.accepted_of:
        rule = "its calibration accepts"
        total, accepted, wrong = summary.attempted_count, summary.accepted, summary.accepted_wrong
    elif summary.threshold and (counts := summary.threshold_counts):
        rule = f"confidence ≥ {format_threshold(summary.threshold.threshold)} keeps"
        total, accepted, wrong = counts.question_count, counts.accepted_count, counts.wrong_count
    else:
        return "No threshold."
    if not accepted:
        return "Its calibration accepts no answers."
    x, y, color = accepted / total, 1 - wrong / accepted, _get_style(index)["color"]
    axes.plot(x, y, "o", color=color, fillstyle="none", markersize=16, mew=2, clip_on=False)
    axes.vlines(x, 0, y, color=color, linestyle=":")
    return f"Circled: {rule} {accepted:,} of {total:,} questions, {wrong:,} of them wrong."


def save_plot(plot: Plot, path: str | Path) -> None:
    """Write an image file that includes its legend."""
    from matplotlib import rc_context
    from matplotlib.lines import Line2D

    is_svg = Path(path).suffix.lower() == ".svg"  # Its viewer renders the text.
    handles = [Line2D([], [], ls="", **_get_style(series.method_index)) for series in plot.series]
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}), catch_warnings():
        filterwarnings("ignore", "Glyph .* missing from font")  # as an SVG's text is measured
        legend = plot.axes.legend(
            handles, [""] * len(handles), loc="upper left", bbox_to_anchor=(0, -0.16), frameon=False
        )
        for text, (index, label, _) in zip(legend.get_texts(), plot.series, strict=True):
            if families := _find_font_families(label):
                text.set_fontfamily(families)
            elif not is_svg:
                label = f"Method {index + 1} in the table: {label!a}"
            text.set_text(_wrap_label(label))
        try:
            plot.axes.figure.savefig(path, bbox_inches="tight", dpi=160)  # type: ignore[union-attr]
        except ValueError as error:
            raise ConfigError(f"Cannot draw {path}: {error}") from error


def make_data_url(axes: Axes) -> str:
    """Return the figure of `axes` as an SVG data URL."""
    axes.figure.savefig(image := BytesIO(), bbox_inches="tight", format="svg")  # type: ignore[union-attr]
    return "data:image/svg+xml;base64," + b64encode(image.getvalue()).decode()


@cache
def make_marker_url(method_index: int) -> str:
    """Return the legend marker of a series as an SVG data URL."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(0.1, 0.1)).subplots()
    axes.plot(0, 0, markersize=10, clip_on=False, **_get_style(method_index))
    axes.set_axis_off()
    return make_data_url(axes)


def _create_axes(x_label: str, y_label: str) -> Axes:
    from matplotlib.figure import Figure

    axes = Figure(figsize=(5.2, 3.6)).subplots()
    axes.set(xlabel=x_label, ylabel=y_label, ylim=(-0.02, 1.03))
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    return axes


def _compute_error_bars(value: Any, low: Any, high: Any) -> Any:
    import numpy as np

    return np.abs(np.vstack([low, high]) - value)


def _get_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)]}


def _wrap_label(label: str) -> str:
    """Wrap a legend label for an image file, where no browser wraps it."""
    has_wide_characters = any(east_asian_width(character) in "WF" for character in label)
    return textwrap.fill(
        label, _LABEL_LINE_WIDTH // 2 if has_wide_characters else _LABEL_LINE_WIDTH
    )


def _find_font_families(label: str) -> list[str] | None:
    """Return installed fonts that together have every character of `label`, or None."""
    from matplotlib.font_manager import FontProperties, findfont, fontManager, get_font

    families, missing_codes = [], {ord(character) for character in label if not character.isspace()}
    regular_families = {
        entry.name
        for entry in fontManager.ttflist
        if (entry.weight, entry.style) == (400, "normal")
    }
    # The Last Resort font has a placeholder box for every character.
    installed_families = sorted(name for name in regular_families if "Last Resort" not in name)
    for family in ("DejaVu Sans", *installed_families):
        font = get_font(findfont(FontProperties(family=[family])))
        if available_codes := {code for code in missing_codes if font.get_char_index(code)}:
            families.append(family)
            missing_codes -= available_codes
        if not missing_codes:
            return families
    return None
