"""List the fields of an answer, and grade each against the gold answer."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Sized
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from thinktwice.core.values import format_answer, get_mapping
from thinktwice.metrics.grading import COLLECTION_TYPES, get_item_key, is_correct_answer
from thinktwice.parsing import convert_answer


class Field(NamedTuple):
    """A value with no members. `pattern` is its dotted `path` with `*` for each index of a list."""

    path: str
    pattern: str
    value: Any


def iterate_fields(value: Any, path: str = "", pattern: str = "") -> Iterator[Field]:
    """Yield the innermost values of `value`. An empty list or dict is one, and so is None."""
    if not (members := _get_members(value)):
        yield Field(path, pattern, value)
    for key, member in members.items():
        segment = "*" if isinstance(value, list | set | frozenset) else key
        yield from iterate_fields(member, _join_path(path, key), _join_path(pattern, segment))


def is_empty_value(value: Any) -> bool:
    """Return whether `value` is None, or an empty string or collection."""
    return value is None or (isinstance(value, Sized) and not len(value))


def grade_fields(
    outputs: Mapping[str, Any], golds: Mapping[str, Sequence[Any]], types: Mapping[str, Any]
) -> dict[str, bool]:
    """Return whether each field of `outputs` is correct, by dotted path.

    Args:
        outputs: The predicted value of each output.
        golds: The accepted answers of each output to grade. The closest one is used.
        types: The annotation of each output for which it is known.
    """
    grades: dict[str, bool] = {}
    for name in outputs.keys() & golds.keys():
        candidates = [_grade_output(outputs[name], g, types.get(name), name) for g in golds[name]]
        grades |= max(candidates, key=lambda candidate: sum(candidate.values()))
    return grades


def _grade_output(actual: Any, gold: Any, annotation: Any, name: str) -> dict[str, bool]:
    if not (_get_members(actual) or is_empty_value(actual)):
        return {name: is_correct_answer(actual, gold, annotation)}
    # A gold record may be JSON text, or a dict with aliases or without the defaults.
    converted = convert_answer(gold, annotation or type(actual)) if actual is not None else None
    return _grade_value(actual, gold if converted is None else converted, name)


def _grade_value(actual: Any, gold: Any, path: str) -> dict[str, bool]:
    if is_empty_value(actual):
        return {path: is_empty_value(gold)}
    if not (members := _get_members(actual)):
        return {path: is_correct_answer(actual, gold)}
    gold_members = _get_members(gold)
    is_list = isinstance(actual, COLLECTION_TYPES)
    if is_list and not isinstance(gold, COLLECTION_TYPES):
        gold_members = {}
    elif is_list and not _is_positional(actual, gold):
        gold_members = _match_items(members, list(gold_members.values()))
    grades: dict[str, bool] = {}
    for key, member in members.items():
        member_grades = _grade_value(member, gold_members.get(key), _join_path(path, key))
        is_spurious = is_list and key not in gold_members
        grades |= dict.fromkeys(member_grades, False) if is_spurious else member_grades
    return grades


def _is_positional(actual: Any, gold: Any) -> bool:
    """Detect a tuple, a vector, a matrix or a sequence of tags, whose indexes are significant."""
    if not isinstance(actual, list):
        return isinstance(actual, tuple)
    if any(get_mapping(item) is not None for item in actual):
        return False
    has_repeats = len(set(map(get_item_key, gold))) < len(gold) == len(actual)
    return has_repeats or all(isinstance(field.value, Number) for field in iterate_fields(actual))


def _match_items(items: dict[str, Any], golds: list[Any]) -> dict[str, Any]:
    """Pair each item with at most one of `golds`, so that the most filled fields are correct."""
    from scipy.optimize import linear_sum_assignment

    golds_by_key = defaultdict(list)
    for gold in golds:
        golds_by_key[get_item_key(gold)].append(gold)
    matches = {
        key: equal_golds.pop()
        for key, item in items.items()
        if (equal_golds := golds_by_key[get_item_key(item)])
    }
    keys = [key for key in items if key not in matches]
    golds = [gold for group in golds_by_key.values() for gold in group]
    if keys and golds:
        counts = np.array([[_count_correct(items[key], gold) for gold in golds] for key in keys])
        pairs = zip(*linear_sum_assignment(counts, maximize=True), strict=True)
        matches |= {keys[row]: golds[column] for row, column in pairs if counts[row, column]}
    return matches


def _count_correct(actual: Any, gold: Any) -> int:
    grades = _grade_value(actual, gold, "")
    return sum(grades[f.path] for f in iterate_fields(actual) if not is_empty_value(f.value))


def _get_members(value: Any) -> dict[str, Any]:
    members = dict(enumerate(value)) if isinstance(value, COLLECTION_TYPES) else get_mapping(value)
    return {format_answer(key): member for key, member in (members or {}).items()}


def _join_path(path: str, key: str) -> str:
    return f"{path}.{key}" if path else key
