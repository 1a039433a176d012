"""The aggregator that takes the mean or the median of ratings and estimates."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from enum import Enum
from typing import Any, Literal

from thinktwice.core.chain import Chain, Details
from thinktwice.core.errors import ConfigError
from thinktwice.core.result import MethodResult, StopReason, get_vote_key
from thinktwice.core.values import get_mapping
from thinktwice.metrics.comparison import get_value_key
from thinktwice.reasoning import FieldDetails, get_own_signature
from thinktwice.reasoning.answering import get_voted_answer
from thinktwice.signatures.annotations import get_choices, get_field_types, get_type_at, is_subtype
from thinktwice.signatures.numbers import is_numeric_type
from thinktwice.signatures.records import get_value_at, list_voted_fields, replace_value_at
from thinktwice.signatures.task import Task
from thinktwice.voting.aggregator import compute_laplace_confidence
from thinktwice.voting.rating_statistics import NumericSummary, Statistic, parse_sample
from thinktwice.voting.stopping import VoteCounts

Aggregate = Literal["vote", "mean", "median"]


@dataclass(frozen=True)
class RatingDetails(Details):
    """The statistics of the samples. For several numbers, each is a dict by dotted path."""

    mean: Any
    median: Any
    interval: Any


def validate_aggregate(
    aggregate: Aggregate,
    interval_width: float | None,
    solvers: Sequence[Any],
    conflicts: Mapping[str, bool],
) -> None:
    """Raise `ConfigError` unless `aggregate` suits the solvers' outputs and the other options.

    Args:
        aggregate: The vote's option of that name.
        interval_width: The vote's option of that name.
        solvers: The modules to sample from.
        conflicts: Whether each option that only a vote can apply was passed, by name.
    """
    if aggregate == "vote":
        if interval_width is not None:
            raise ConfigError(
                f"interval_width={interval_width} requires aggregate='mean' or 'median'."
            )
        return
    for name in filter(conflicts.get, conflicts):
        raise ConfigError(
            f"aggregate={aggregate!r} does not count votes, so {name}= would have no effect. "
            f"Remove {name}=, or pass aggregate='vote'."
        )
    for task in map(Task, filter(None, map(get_own_signature, solvers))):
        if not any(
            is_numeric_type(output) or get_field_types(output) or is_subtype(output, Mapping)
            for output in task.outputs.values()
        ):
            raise _make_no_number_error(aggregate, task.voted)


def _make_no_number_error(aggregate: str, paths: Sequence[str]) -> ConfigError:
    return ConfigError(
        f"aggregate={aggregate!r} requires a numeric output, but got {', '.join(paths)}. Annotate "
        "one, as in 'score: float' or 'score: Literal[1, 2, 3, 4, 5]'."
    )


class RatingAggregator:
    """Takes the mean or the median of each voted number, and a vote on the labels.

    The winner is the chain that has the winning labels and the nearest numbers. It supplies the
    reasoning and the other outputs.

    Args:
        statistic: "mean" or "median".
        output_types: The annotation of each output for which it is known.
        max_width: The interval width at which sampling may stop; see `NumericSummary`.
        fields: The paths that the user chose to vote on. A text among them counts as a label.
        require_sample: Whether the winner keeps its own numbers, which a verifier has checked.
    """

    prefers_batches = True  # A sample can widen the interval, so completion order would matter.

    def __init__(
        self,
        statistic: Statistic,
        output_types: dict[str, Any],
        max_width: float | None = None,
        fields: Sequence[str] = (),
        require_sample: bool = False,
    ) -> None:
        self._statistic, self._output_types, self._max_width = statistic, output_types, max_width
        self._required_paths, self._require_sample = {"answer", *fields}, require_sample
        self._indexes: dict[Chain, int] = {}
        self.chains: list[Chain] = []
        self._leaves: dict[Chain, dict[str, Any]] = {}
        self._numeric_paths: list[str] = []
        self._summaries: dict[str, NumericSummary] = {}
        self._label_paths: list[str] = []
        self._ranking: list[list[Chain]] = []
        """The groups of chains that have equal labels and the same null numbers, largest first."""

    async def add_chains(self, indexes: Mapping[Chain, int]) -> None:
        """Add the chains in `indexes`, which maps each to its sample index."""
        self._indexes |= indexes
        self.chains = sorted(self._indexes, key=self._indexes.__getitem__)
        answers = {chain: _get_leaves(chain) for chain in self.chains if chain.answered}
        self._leaves = {
            c: v for c, v in answers.items() if not any(map(_is_non_finite, v.values()))
        }
        values_by_path = defaultdict(list)
        for leaves in self._leaves.values():
            for path, value in leaves.items():
                values_by_path[path].append(value)
        self._summaries, self._numeric_paths, self._label_paths = {}, [], []
        for path, values in values_by_path.items():
            annotation = get_type_at(self._output_types, path)
            if numbers := [value for value in values if parse_sample(value) is not None]:
                self._summaries[path] = NumericSummary(
                    numbers, annotation, self._statistic, self._max_width
                )
            if numbers or is_numeric_type(annotation):
                self._numeric_paths.append(path)
            elif path in self._required_paths or _is_label(annotation, values):
                self._label_paths.append(path)
        has_values = any(v is not None for values in values_by_path.values() for v in values)
        if has_values and not self._numeric_paths:
            raise _make_no_number_error(self._statistic, list(values_by_path))
        groups = defaultdict(list)
        for chain, leaves in self._leaves.items():
            groups[self._get_group_key(leaves)].append(chain)
        # In a tie, numbers outrank None.
        keys = sorted(groups, key=lambda key: (len(groups[key]), len(key[0])), reverse=True)
        self._ranking = [groups[key] for key in keys]

    def get_counts(self) -> list[VoteCounts]:
        """Return the counts of the vote on the labels, and of each number's interval."""
        leader, runner_up, *_ = *map(len, self._ranking), 0, 0
        missing_counts = [s.count_missing_samples() for s in self._get_winning_summaries().values()]
        counts = VoteCounts(leader, runner_up, self._count_samples())
        return [counts._replace(missing_samples=max(missing_counts, default=0))]

    def get_result(self, stopped: StopReason = "ceiling") -> MethodResult:
        """Return the winner, the votes and the confidence, with `stopped` as the stop reason."""
        if not self._ranking:
            return MethodResult(None, self.chains, stopped=stopped)
        summaries = self._get_winning_summaries()
        agreement = {
            path: sum(1 - summary.compute_distance(v.get(path)) for v in self._leaves.values())
            for path, summary in summaries.items()
        }
        paths = [*self._numeric_paths, *self._label_paths]
        counts = dict.fromkeys(paths, len(self._ranking[0])) | agreement
        confidences = {path: self._compute_confidence(count) for path, count in counts.items()}
        votes = Counter(self._get_vote_key(leaves, paths) for leaves in self._leaves.values())
        confidence = self._compute_confidence(min([len(self._ranking[0]), *counts.values()]))
        winner = self._make_winner(summaries)
        result = MethodResult(winner, self.chains, dict(votes.most_common()), confidence, stopped)
        result.set_details(self._make_details(summaries))
        if len(paths) > 1:
            result.set_details(FieldDetails(confidences))
        return result

    def _get_group_key(self, leaves: dict[str, Any]) -> tuple[tuple[Any, ...], ...]:
        return (
            tuple(p for p in self._numeric_paths if parse_sample(leaves.get(p)) is not None),
            tuple(get_value_key(leaves.get(path)) for path in self._label_paths),
        )

    def _get_vote_key(self, leaves: dict[str, Any], paths: list[str]) -> Hashable:
        return get_vote_key(get_voted_answer(leaves, paths))

    def _get_winning_summaries(self) -> dict[str, NumericSummary]:
        """Exclude the numbers for which None has won."""
        leaves = self._leaves[self._ranking[0][0]] if self._ranking else {}
        return {p: s for p, s in self._summaries.items() if parse_sample(leaves.get(p)) is not None}

    def _count_samples(self) -> int:
        return sum(not chain.is_interrupted for chain in self.chains)

    def _compute_confidence(self, agreeing: Any) -> float | None:
        count = self._count_samples()
        return compute_laplace_confidence(float(agreeing), count) if count > 1 else None

    def _make_winner(self, summaries: dict[str, NumericSummary]) -> Chain:
        def list_errors(chain: Chain) -> list[Any]:
            leaves = self._leaves[chain]
            return [abs(s.estimate - (parse_sample(leaves[p]) or 0)) for p, s in summaries.items()]

        nearest = min(self._ranking[0], key=lambda chain: sum(list_errors(chain)))
        if self._require_sample:
            return nearest
        outputs = nearest.outputs
        try:
            for path, summary in summaries.items():
                outputs = replace_value_at(outputs, path, summary.get_output())
        except ValueError, TypeError:  # A record's validator relates its fields to each other.
            outputs = nearest.outputs
        # If its reasoning argues for a different number, its trace must not become a demo.
        errors = zip(list_errors(nearest), summaries.values(), strict=True)
        is_near = all(2 * error <= summary.max_width for error, summary in errors)
        winner = replace(nearest, outputs=outputs, trace=nearest.trace if is_near else [])
        voted_values = {path: get_value_at(outputs, path) for path in winner.voted}
        winner.set_answer(get_voted_answer(voted_values, list(winner.voted)), allow_none=True)
        return winner

    def _make_details(self, summaries: dict[str, NumericSummary]) -> RatingDetails:
        means, medians, intervals = (dict.fromkeys(self._numeric_paths) for _ in range(3))
        for path, summary in summaries.items():
            means[path], medians[path] = map(summary.convert_number, (summary.mean, summary.median))
            if summary.interval:
                intervals[path] = tuple(map(summary.convert_number, summary.interval))
        if len(self._numeric_paths) > 1:
            return RatingDetails(means, medians, intervals)
        return RatingDetails(*(next(iter(x.values()), None) for x in (means, medians, intervals)))


def _is_non_finite(value: Any) -> bool:
    return isinstance(value, float | Decimal) and parse_sample(value) is None


def _is_label(annotation: Any, values: list[Any]) -> bool:
    return bool(get_choices(annotation)) or any(isinstance(v, bool | Enum) for v in values)


def _get_leaves(chain: Chain) -> dict[str, Any]:
    """Return the voted values of `chain` by dotted path, with those inside its records."""

    def iterate_leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        fields = get_mapping(value)
        if fields and all(isinstance(name, str) and "." not in name for name in fields):
            for name in list_voted_fields(fields):
                yield from iterate_leaves(f"{path}.{name}", fields[name])
        else:
            yield path, value

    values = {path: get_value_at(chain.outputs, path) for path in chain.voted}
    return dict(leaf for item in values.items() for leaf in iterate_leaves(*item))
