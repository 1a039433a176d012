"""Grade a prediction against its gold answers: by exact match, by F1, and field by field."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import regex

from thinktwice.core.errors import ConfigError
from thinktwice.core.values import format_answer, get_mapping
from thinktwice.metrics.comparison import get_value_key, same_answer
from thinktwice.parsing import fold_case, get_answer_type, is_code, strip_article, strip_fence
from thinktwice.signatures.annotations import get_field_types, unwrap_decision

# In a script without spaces, each character is a word. Signs and symbols are significant.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = rf"{_UNSPACED}\p{{M}}*|(?<!\w)-?\d+(?:[.,]\d+)*(?!\w)|(?:(?!{_UNSPACED})\w)+|\p{{S}}"
_CODE_TOKEN = r"(?m)^[ \t]*\S|\w+|\S"
COLLECTION_TYPES = (list, tuple, set, frozenset)


@dataclass(frozen=True)
class Grade:
    """The result of `grade_answers`.

    Attributes:
        exact: Whether every output is correct.
        f1: The partial credit, or None if the answer's type has none.
        fields: Whether each field is correct, by dotted path. Empty for a single value.
    """

    exact: bool
    f1: float | None
    fields: dict[str, bool]


def grade_answers(
    outputs: Mapping[str, Any], golds: Mapping[str, Sequence[Any]], types: Mapping[str, Any]
) -> Grade:
    """Grade each output against the closest of its accepted answers.

    Args:
        outputs: The predicted value of each output.
        golds: The accepted answers for each output to grade.
        types: The annotation of each output for which it is known.

    Returns:
        The grade of all outputs together.
    """
    grades = [
        max(
            (_grade_value(outputs.get(name), gold, types.get(name), name) for gold in accepted),
            key=lambda result: (result.exact, result.f1 or 0),
        )
        for name, accepted in golds.items()
    ]
    fields = {path: value for result in grades for path, value in result.fields.items()}
    if len(grades) == 1:
        return Grade(grades[0].exact, grades[0].f1, fields if len(fields) > 1 else {})
    f1 = fmean(result.exact if result.f1 is None else result.f1 for result in grades)
    return Grade(all(result.exact for result in grades), f1, fields)


def is_correct_answer(actual: Any, gold: Any, annotation: Any = None) -> bool:
    """Return whether `actual` matches `gold` as `annotation`, ignoring a leading article."""
    actual, gold = unwrap_decision(actual), unwrap_decision(gold)
    if actual is None or gold is None:
        return actual is gold
    if _is_text(gold, annotation) and isinstance(actual, str):
        return same_answer(actual, gold) or same_answer(strip_article(actual), strip_article(gold))
    return same_answer(actual, gold, annotation)


def parse_score(metric_result: Any) -> float:
    """Return `metric_result`, the return value of a DSPy metric, as a number from 0 to 1."""
    score = getattr(metric_result, "score", metric_result)
    if not hasattr(score, "__float__") or not 0 <= float(score) <= 1:
        raise ConfigError(f"The metric must return True, False or 0 to 1, not {metric_result!r}.")
    return float(score)


def _is_text(gold: Any, annotation: Any) -> bool:
    return type(gold) is str and (annotation is None or get_answer_type(annotation).is_free_text)


def _grade_value(actual: Any, gold: Any, annotation: Any, path: str) -> Grade:
    actual, gold = unwrap_decision(actual), unwrap_decision(gold)
    if get_mapping(gold) is not None or get_field_types(annotation):
        return _grade_record(actual, gold, path)
    exact, f1 = is_correct_answer(actual, gold, annotation), None
    if isinstance(gold, COLLECTION_TYPES):
        items = list(actual) if isinstance(actual, COLLECTION_TYPES) else []
        f1 = _compute_f1(_count_shared_items(items, list(gold)), len(items), len(gold))
    elif annotation is not None and get_answer_type(annotation).is_free_text:
        text = "" if actual is None else format_answer(actual)
        f1 = 1.0 if exact else _compute_text_f1(text, format_answer(gold))
    return Grade(exact, f1, {path: exact})


def _grade_record(actual: Any, gold: Any, path: str) -> Grade:
    """Compute F1 over the values that are not None, as in slot filling."""
    actual_leaves = dict(_iterate_leaves(actual, path))
    gold_leaves = dict(_iterate_leaves(gold, path))
    fields, shared_count, actual_count, gold_count = {}, 0, 0, 0
    for name in gold_leaves | actual_leaves:
        actual_leaf, gold_leaf = actual_leaves.get(name), gold_leaves.get(name)
        fields[name] = is_correct_answer(actual_leaf, gold_leaf)
        actual_values, gold_values = _list_values(actual_leaf), _list_values(gold_leaf)
        shared_count += _count_shared_items(actual_values, gold_values)
        actual_count += len(actual_values)
        gold_count += len(gold_values)
    return Grade(all(fields.values()), _compute_f1(shared_count, actual_count, gold_count), fields)


def _iterate_leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if (fields := get_mapping(value)) is None:
        yield path, value
        return
    for name, member in fields.items():
        yield from _iterate_leaves(member, f"{path}.{name}")


def _list_values(leaf: Any) -> list[Any]:
    return list(leaf) if isinstance(leaf, COLLECTION_TYPES) else [leaf] * (leaf is not None)


def _count_shared_items(actual: list[Any], expected: list[Any]) -> int:
    """Count the pairs of matching items. Texts and equal items are paired in linear time."""
    by_key = defaultdict(list)
    for item in actual:
        by_key[get_item_key(item)].append(item)
    missing = []
    for gold in expected:
        candidates = by_key[get_item_key(gold)]
        if candidates and is_correct_answer(candidates[-1], gold):
            candidates.pop()
        else:
            missing.append(gold)
    unmatched = [item for items in by_key.values() for item in items]
    if not all(isinstance(item, str) for item in (*unmatched, *missing)):
        for gold in missing:
            index = next(
                (i for i, item in enumerate(unmatched) if is_correct_answer(item, gold)), None
            )
            if index is not None:
                del unmatched[index]
    return len(actual) - len(unmatched)


def get_item_key(item: Any) -> Hashable:
    """Return a key that is equal for most items that match."""
    return get_value_key(strip_article(item) if isinstance(item, str) else item)


def count_words(text: str) -> Counter[str]:
    """Count the words, numbers and symbols in `text`, except for English articles."""
    return Counter(word for word in regex.findall(_WORD, text) if word not in ("a", "an", "the"))


def _compute_text_f1(actual: str, expected: str) -> float:
    """Compare words, or for code its tokens as written, with their indentation."""
    texts = [strip_fence(text) for text in (actual, expected)]
    if is_code(expected):
        a, b = (Counter(regex.findall(_CODE_TOKEN, text)) for text in texts)
    else:
        a, b = (count_words(fold_case(strip_article(regex.sub(r'["“”*]', "", t)))) for t in texts)
    return _compute_f1((a & b).total(), a.total(), b.total() or 1)


def _compute_f1(shared_count: int, actual_count: int, gold_count: int) -> float:
    total = actual_count + gold_count
    return 2 * shared_count / total if total else 1.0
