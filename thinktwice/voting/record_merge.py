"""Merge records: each field and each list item takes the value that has the most votes."""

import re
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property
from operator import eq
from statistics import fmean
from typing import Any, Literal, NamedTuple

import dspy

from thinktwice.core.chain import Chain
from thinktwice.core.values import format_answer, get_mapping
from thinktwice.metrics.comparison import get_value_key
from thinktwice.parsing import get_answer_type, is_code
from thinktwice.reasoning import contains_value, normalize_text
from thinktwice.signatures.annotations import get_type_at
from thinktwice.signatures.records import get_field_defaults, is_path_within, rebuild_record
from thinktwice.voting.agreement import is_same_value, is_text
from thinktwice.voting.text import are_sentences, estimate_word_count
from thinktwice.voting.weights import GroupScorer

ValueByChain = Mapping[Chain, Any]
FieldKind = Literal["label", "value", "item", "free text"]
_COLLECTION_TYPES = (list, set, frozenset)

ListByChain = Mapping[Chain, list[Any]]
IndexByChain = dict[Chain, int]
"""One item, as its index in the list of each chain that includes it."""


class _Missing(Enum):
    KEY = "the record does not have this key"


@dataclass(frozen=True)
class FieldVote:
    """One decision within a record: a field's value, or whether a list includes an item."""

    path: str
    ranking: list[list[Chain]]
    """The chains that support each option, the selected option first."""
    kind: FieldKind = "value"

    def get_rank(self, chain: Chain) -> int | None:
        """Return the index in `ranking` of the option that `chain` supports, if any."""
        return next((rank for rank, group in enumerate(self.ranking) if chain in group), None)

    def rank_first(self, chain: Chain) -> FieldVote:
        """Return a copy in which the option that `chain` supports is selected."""
        return replace(self, ranking=sorted(self.ranking, key=lambda group: chain not in group))


def is_record(value: Any) -> bool:
    """Return whether `value` has fields or items that can be voted on separately."""
    return _get_shape(value) not in ("scalar", None)


@dataclass
class RecordMerger:
    """Merges the chains' values, and appends each decision to `votes`."""

    scorer: GroupScorer
    question: str = ""
    required_paths: Collection[str] = ()
    """Paths on which the chains must agree, even if their values look like free text."""
    medoid: Chain | None = None
    """The chain that breaks ties and supplies free text."""
    label_votes: Sequence[FieldVote] = ()
    """The labels from an earlier pass. Other fields are kept consistent with them."""
    votes: list[FieldVote] = field(default_factory=list)
    is_valid: bool = True
    """False once a merged record has failed its model's validation."""

    def merge_values(self, values: ValueByChain, annotation: Any, path: str) -> Any:
        """Return the merge of the `values` at `path`, whose type is `annotation` if known."""
        shapes = {_get_shape(value) for value in values.values()}
        if shapes <= {"scalar", None}:
            return self._merge_scalars(values, annotation, path)
        if shapes <= {"list", dict, None}:
            values = self._filter_by_winning_labels(values, path)
            shapes = {_get_shape(value) for value in values.values()}
        if shapes == {None}:
            return self._merge_scalars(values, annotation, path)
        if shapes <= {"list", None}:
            return self._merge_lists(values, annotation, path)
        if len(shapes) > 1:
            winners = self._record_vote(path, _group_by_key(values, _get_shape), "label")
            return self.merge_values({chain: values[chain] for chain in winners}, annotation, path)
        template = values[self._select_chain(list(values))]
        if isinstance(template, dspy.ToolCalls):
            return self._merge_tool_calls(values, path)
        if isinstance(template, tuple):
            merged = self._merge_by_position(values, annotation, path)
            return getattr(type(template), "_make", tuple)(merged)
        return self._merge_fields(values, template, annotation, path)

    def _merge_scalars(self, values: ValueByChain, annotation: Any, path: str) -> Any:
        def is_same(a: Any, b: Any) -> bool:
            if _Missing.KEY in (a, b):
                return a is b
            return is_same_value(a, b, annotation, self.question)

        groups = _group_chains(values, is_same)
        if _is_label(values, annotation) and not any(map(str.isdecimal, path.split("."))):
            return values[self._select_chain(self._record_vote(path, groups, "label"))]
        # A majority includes at least one chain with the winning labels, so it needs no filter.
        majority = [group for group in groups if 2 * len(group) > len(values)]
        if path not in self.required_paths and _is_free_text(values, annotation, groups):
            winners = (majority or [group for group in groups if self.medoid in group] or groups)[0]
            self.votes.append(FieldVote(path, [winners], "free text"))
            return values[self._select_chain(winners)]
        if not majority:
            groups = _group_chains(self._filter_by_winning_labels(values, path), is_same)
        # In a tie, the alternative to a copied text was usually omitted or invented.
        copied = [group for group in groups if not majority and self._is_copied(values[group[0]])]
        return values[self._select_chain(self._record_vote(path, groups, preferred=copied))]

    def _is_copied(self, value: Any) -> bool:
        return isinstance(value, str) and contains_value(self._normalized_question, value)

    @cached_property
    def _normalized_question(self) -> str:
        return normalize_text(self.question)

    def _merge_tool_calls(self, values: ValueByChain, path: str) -> Any:
        """Select the calls of one chain, because arguments depend on each other.

        Each argument is voted on by the chains that won the previous ones. Numbers and identifiers
        go first, in order of agreement, so the wording of a reason never selects an order number.
        """
        candidates = {chain: _flatten_arguments(calls) for chain, calls in values.items()}
        pending_keys = list(dict.fromkeys(key for args in candidates.values() for key in args))
        while pending_keys:
            groups = {key: _group_chains(_get_column(candidates, key), eq) for key in pending_keys}
            exact_keys = [
                key
                for key in pending_keys
                if not any(_is_text_without_digits(args.get(key)) for args in candidates.values())
            ]
            key = max(
                exact_keys or pending_keys,
                key=lambda key: max(map(self.scorer.compute_score, groups[key])),
            )
            candidates = {c: candidates[c] for c in self._record_vote(path, groups[key])}
            pending_keys.remove(key)
        return values[self._select_chain(self._record_vote(path, [list(candidates)]))]

    def _filter_by_winning_labels(self, values: ValueByChain, path: str) -> ValueByChain:
        """Keep the chains that have every winning label, if at least two do."""
        if not path or any(is_path_within(vote.path, path) for vote in self.label_votes):
            return values
        groups = [g for vote in self.label_votes for g in vote.ranking if self.medoid in g]
        filtered = {c: value for c, value in values.items() if all(c in group for group in groups)}
        return filtered if len(filtered) > 1 else values

    def _merge_fields(self, values: ValueByChain, template: Any, annotation: Any, path: str) -> Any:
        records = {chain: get_mapping(value) or {} for chain, value in values.items()}
        annotation = annotation if isinstance(template, Mapping) else type(template)
        merged = {}
        for key in dict.fromkeys(key for record in records.values() for key in record):
            segment = format_answer(key)
            field_type, field_path = get_type_at(annotation, segment), f"{path}.{segment}"
            value = self.merge_values(_get_column(records, key), field_type, field_path.lstrip("."))
            if value is not _Missing.KEY:
                merged[key] = value
        if path and _is_lossy_merge(2 * len(merged), records):
            return values[self._select_chain([chain for chain in records if records[chain]])]
        try:
            return rebuild_record(template, merged)
        except ValueError, TypeError, AssertionError:
            self.is_valid = False
            return template

    def _merge_by_position(self, values: ValueByChain, annotation: Any, path: str) -> list[Any]:
        item_type = get_type_at(annotation, "0")
        return [
            self.merge_values(dict(zip(values, column, strict=True)), item_type, f"{path}.{index}")
            for index, column in enumerate(zip(*values.values(), strict=True))
        ]

    def _merge_lists(self, values: ValueByChain, annotation: Any, path: str) -> Any:
        lists = {chain: _list_items(value) for chain, value in values.items()}
        container = next(type(v) for v in values.values() if isinstance(v, _COLLECTION_TYPES))
        items = match_items(lists)
        if items and container is list and is_positional(lists, items):
            return self._merge_by_position(lists, annotation, path)

        included = []
        for item in items:
            ranking = [[chain for chain in lists if chain not in item], list(item)]
            if self.scorer.compute_score(ranking[1]) > self.scorer.compute_score(ranking[0]):
                ranking.reverse()
                included.append(item)
            self.votes.append(FieldVote(path, ranking, "item"))
        if _is_lossy_merge(len(included), lists):
            return container(lists[self._select_chain([chain for chain in lists if lists[chain]])])
        if not included:  # Return an empty list, None or a missing key, whichever is most frequent.
            empty_values = {chain: value for chain, value in values.items() if not lists[chain]}
            self.votes.append(FieldVote(path, [list(empty_values)], "item"))
            return values[max(_group_by_key(empty_values, type), key=len)[0]]

        included = sort_items(included, lists)
        first_list = lists[next(iter(included[0]))]
        if container is list and all(isinstance(value, int | float) for value in first_list):
            self._record_vote(path, _group_chains(get_item_orders(included), eq) or [[]])
        item_type = get_type_at(annotation, "0")
        columns = ({chain: lists[chain][i] for chain, i in item.items()} for item in included)
        return container(
            self.merge_values(column, item_type, f"{path}.{index}")
            for index, column in enumerate(columns)
        )

    def _record_vote(
        self,
        path: str,
        groups: list[list[Chain]],
        kind: FieldKind = "value",
        preferred: Sequence[list[Chain]] = (),
    ) -> list[Chain]:
        """Rank `groups`, append the decision to `votes`, and return the winning group.

        A tie goes to a group in `preferred`, and then to the medoid's.
        """
        ranking = sorted(
            groups,
            key=lambda g: (self.scorer.compute_score(g), g in preferred, self.medoid in g),
            reverse=True,
        )
        self.votes.append(FieldVote(path, ranking, kind))
        return ranking[0]

    def _select_chain(self, chains: list[Chain]) -> Chain:
        return self.medoid if self.medoid and self.medoid in chains else chains[0]


def _get_shape(value: Any) -> Any:
    """Return a key that is equal for values that can be merged, or None for a missing value."""
    if value is None or value is _Missing.KEY:
        return None
    if isinstance(value, dspy.ToolCalls):
        return tuple(call.name for call in value.tool_calls)
    if isinstance(value, _COLLECTION_TYPES):
        return "list"
    if isinstance(value, tuple):
        return len(value)
    if isinstance(value, dspy.Type) or get_mapping(value) is None:
        return "scalar"
    return dict if isinstance(value, Mapping) else type(value)


def _flatten_arguments(calls: dspy.ToolCalls) -> dict[tuple[int, str], Any]:
    return {
        (index, name): value
        for index, call in enumerate(calls.tool_calls)
        for name, value in call.args.items()
    }


def _get_column(records: Mapping[Chain, Mapping[Any, Any]], key: Any) -> ValueByChain:
    return {chain: record.get(key, _Missing.KEY) for chain, record in records.items()}


def _list_items(value: Any) -> list[Any]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=format_answer)
    return value if isinstance(value, list) else []


def _group_chains(values: ValueByChain, is_same: Callable[[Any, Any], bool]) -> list[list[Chain]]:
    groups: list[list[Chain]] = []
    for chain, value in values.items():
        matches = (g for g in groups if all(is_same(values[member], value) for member in g))
        if group := next(matches, None):
            group.append(chain)
        else:
            groups.append([chain])
    return groups


def _group_by_key(values: ValueByChain, get_key: Callable[[Any], Any]) -> list[list[Chain]]:
    return _group_chains({chain: get_key(value) for chain, value in values.items()}, eq)


def _is_lossy_merge(merged_size: int, collections: Mapping[Chain, Sized]) -> bool:
    """Detect a merge that is smaller than every input because their wording differs."""
    sizes = [len(collection) for collection in collections.values() if collection]
    return 4 * len(sizes) >= 3 * len(collections) and merged_size < min(sizes)


def _is_label(values: ValueByChain, annotation: Any) -> bool:
    if annotation is not None:
        return get_answer_type(annotation).is_categorical
    if all(isinstance(v, str) and v.isascii() and v.isidentifier() for v in values.values()):
        return True
    return all(isinstance(value, bool) for value in values.values())


def _is_free_text(values: ValueByChain, annotation: Any, groups: list[list[Chain]]) -> bool:
    """Distinguish prose from a name or address by two of: lower case, variety and length."""
    texts = [value for value in values.values() if is_text(value, annotation)]
    if 2 * len(texts) <= len(values) or _has_different_numbers(texts) or any(map(is_code, texts)):
        return False
    later_words = [word for text in texts for word in text.split()[1:]]
    is_lowercase = 2 * sum(word[0].isupper() for word in later_words) < len(later_words)
    are_distinct = len(groups) == len(values) > 1
    return is_lowercase + are_distinct + are_sentences(texts) >= 2


def _has_different_numbers(texts: list[str]) -> bool:
    """Detect mostly numeric texts that differ in their numbers, as "14 days" and "90 days" do."""
    numbers_by_text = {text: tuple(re.findall(r"\d+(?:[.,:/-]\d+)*", text)) for text in texts}
    are_numeric = all(
        numbers and 5 * len(numbers) >= estimate_word_count(text)
        for text, numbers in numbers_by_text.items()
    )
    return are_numeric and len({*numbers_by_text.values()}) > 1


def _is_text_without_digits(value: Any) -> bool:
    return isinstance(value, str) and not any(map(str.isdecimal, value))


class Feature(NamedTuple):
    """One field of a list item, or with `field=None` the whole of a scalar item."""

    field: Hashable
    value: Hashable


def match_items(lists: ListByChain) -> list[IndexByChain]:
    """Return the distinct items of `lists`. Records match if most of their fields are equal."""
    features_by_chain = {
        chain: [*map(_extract_features, values)] for chain, values in lists.items()
    }
    constant_features = _find_constant_features(features_by_chain.values())
    items: list[tuple[frozenset[Feature], IndexByChain]] = []
    for chain, item_features in features_by_chain.items():
        available: defaultdict[frozenset[Feature], deque[IndexByChain]] = defaultdict(deque)
        for features, indexes in items:
            available[features].append(indexes)
        unmatched = {}
        for index, all_features in enumerate(item_features):
            features = frozenset(all_features - constant_features or all_features)
            if available.get(features):
                available[features].popleft()[chain] = index
            else:
                unmatched[index] = features
        by_feature = defaultdict(list)
        for item in items:
            for feature in item[0] if chain not in item[1] else ():
                by_feature[feature].append(item)
        for index, features in unmatched.items():
            # An item that shares most of the features has one from their rarer half.
            rarest = sorted(features, key=lambda f: (len(by_feature[f]), str(f.field)))
            similar = (item for f in rarest[: (len(rarest) + 1) // 2] for item in by_feature[f])
            candidates = (item for item in similar if chain not in item[1])
            best = max(
                candidates, key=lambda item: _compute_similarity(item[0], features), default=None
            )
            if best and _compute_similarity(best[0], features) > 0.5:
                best[1][chain] = index
            else:
                items.append((features, {chain: index}))
    return [indexes for _, indexes in items]


def is_positional(lists: ListByChain, items: list[IndexByChain]) -> bool:
    """Return whether each index of `lists` has its own meaning, as in a vector, given `items`."""
    if len({len(values) for values in lists.values()}) > 1:
        return False
    if any(get_mapping(value) is not None for values in lists.values() for value in values):
        return False
    has_duplicates = any(
        len({*map(format_answer, values)}) < len(values) for values in lists.values()
    )
    return has_duplicates or all(len({*item.values()}) == 1 for item in items)


def get_item_orders(items: list[IndexByChain]) -> dict[Chain, tuple[int, ...]]:
    """Return the order of `items`, as their indexes, in each list that includes them all."""
    chains = [chain for chain in items[0] if all(chain in item for item in items)]
    indexes = range(len(items))
    return {chain: tuple(sorted(indexes, key=lambda i: items[i][chain])) for chain in chains}


def sort_items(items: list[IndexByChain], lists: ListByChain) -> list[IndexByChain]:
    """Sort `items` in their most frequent order in `lists`, or by mean position if none repeats."""
    for order, count in Counter(get_item_orders(items).values()).most_common(1):
        if count > 1:
            return [items[index] for index in order]
    return sorted(items, key=lambda item: fmean(i / len(lists[c]) for c, i in item.items()))


def _extract_features(value: Any) -> set[Feature]:
    fields = get_mapping(value)
    if fields is None:
        return {Feature(None, get_value_key(value))}
    defaults = get_field_defaults(value)
    return {
        Feature(name, get_value_key(member))
        for name, member in fields.items()
        if member is not None and member != defaults.get(name)
    }


def _find_constant_features(lists: Iterable[list[set[Feature]]]) -> set[Feature]:
    """Return the features, such as a currency, that do not distinguish the items of a list."""
    feature_sets = [features for items in lists if len(items) > 1 for features in items]
    return set.intersection(*feature_sets) if feature_sets else set()


def _compute_similarity(a: frozenset[Feature], b: frozenset[Feature]) -> float:
    """Return the fraction of shared features, or 0 if there are texts and none is shared."""
    has_text = any(isinstance(feature.value, str) for feature in a | b)
    if has_text and not any(isinstance(feature.value, str) for feature in a & b):
        return 0
    return len(a & b) / max(len(a), len(b)) if a or b else 1
