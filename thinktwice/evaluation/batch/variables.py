"""Detect an edit to the data that a user's program reads, such as a global dict of labels.

A variable that changes while the job runs is a cache or a log, and is not compared again.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date, time, timedelta
from enum import Enum
from numbers import Number
from typing import Any, NamedTuple

import dspy

from thinktwice.core.values import get_mapping
from thinktwice.serialization.identity import compute_digest

type Digests = dict[str, str | None]
"""The digest of each variable by name, or None for one that the program modifies."""

_MAX_DEPTH = 32
_SCALAR_TYPES = (str, bytes, Number, date, time, timedelta, Enum)


class Variable(NamedTuple):
    """A name in the live namespace of a Python module, a class or an instance."""

    namespace: Mapping[str, Any]
    name: str


def compute_variable_digests(variables: Iterable[Variable]) -> Digests:
    """Return a digest of the current values of each name."""
    values = defaultdict(list)
    for namespace, name in variables:
        values[name].append(_describe_data(namespace.get(name), {}, _MAX_DEPTH))
    return {name: compute_digest(items)[:32] for name, items in values.items()}


def _describe_data(value: Any, index_by_id: dict[int, int], remaining_depth: int) -> Any:
    """Return plain data as JSON data that is equal in every process, and other objects as None."""
    if isinstance(value, _SCALAR_TYPES):
        return hex(value) if type(value) is int else repr(value)  # repr() rejects very long ints.
    if isinstance(value, re.Pattern):
        return [repr(value.pattern), value.flags]
    if isinstance(value, type) or not remaining_depth:
        return None
    mapping = value if isinstance(value, dspy.Example) else get_mapping(value)
    if mapping is None and not isinstance(value, list | tuple | set | frozenset):
        return None
    if isinstance(mapping, Mapping) and not isinstance(mapping, dict):  # It may read from a disk.
        return None
    if not isinstance(value, tuple | frozenset):  # A graph's nodes are each described once.
        if id(value) in index_by_id:
            return index_by_id[id(value)]
        index_by_id[id(value)] = len(index_by_id)
    # Copied first, as a call in another thread may be adding items.
    items = list(value if mapping is None else dict(mapping).items())
    children = [_describe_data(item, index_by_id, remaining_depth - 1) for item in items]
    return children if isinstance(value, list | tuple) else sorted(children, key=repr)
