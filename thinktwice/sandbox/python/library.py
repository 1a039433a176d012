"""The names that a program may import.

A name is listed only if it cannot reach `eval`, an arbitrary attribute, a frame or shared state.
That excludes `typing.get_type_hints`, `NamedTuple`, `collections.namedtuple`, `string.Formatter`,
`functools.singledispatch` and `operator.attrgetter`. Common names that could are replaced here.
"""

import bisect
import collections
import collections.abc
import decimal
import fractions
import functools
import hashlib
import heapq
import itertools
import json
import math
import operator
import random
import re
import statistics
import string
import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

from thinktwice.sandbox.wire import SandboxError

MUTABLE_CONTAINERS = (
    *(list, set, dict, bytearray),
    *(collections.Counter, collections.OrderedDict, collections.defaultdict, collections.deque),
)
_IMMUTABLE_TYPES = (int, float, complex, str, bytes, range, fractions.Fraction, decimal.Decimal)
_RANDOM_NAMES = "choice choices gauss randint random randrange sample seed shuffle uniform"
_REGEX_FLAGS = "A ASCII DOTALL I IGNORECASE M MULTILINE NOFLAG S U UNICODE VERBOSE X"


def _select_members(owner: Any, names: str) -> dict[str, Any]:
    return {name: getattr(owner, name) for name in names.split()}


def _select_public_members(module: Any) -> dict[str, Any]:
    """Decimal's predefined contexts are excluded: they are mutable, and shared by all programs."""
    return {
        name: getattr(module, name)
        for name in getattr(module, "__all__", dir(module))
        if not name.startswith("_") and not isinstance(getattr(module, name), decimal.Context)
    }


class _TypeForm:
    """Replaces a special form of `typing`, which would turn a string into a `ForwardRef`."""

    def __init__(self, *implicit_types: Any) -> None:
        self._implicit_types = implicit_types

    def __getitem__(self, arguments: Any) -> Any:
        arguments = arguments if isinstance(arguments, tuple) else (arguments,)
        types = (item if item is None or callable(item) else object for item in arguments)
        return functools.reduce(operator.or_, (*types, *self._implicit_types))


def _make_lru_cache(maxsize: Any = 128, typed: bool = False) -> Callable[..., Any]:
    """Accept only functions: the wrapper of a class would expose its `__dict__` as attributes."""

    def decorate_function(function: Any) -> Any:
        if type(function) is not FunctionType:
            raise SandboxError(f"caching a {type(function).__name__} is not allowed")
        return functools.lru_cache(maxsize, typed)(function)

    return _make_lru_cache()(maxsize) if callable(maxsize) else decorate_function


def _copy_container(value: Any) -> Any:
    """Replaces `copy.copy`, which sets any attribute that an object's `__reduce_ex__` names."""
    if type(value) in MUTABLE_CONTAINERS:
        return value.copy()
    if value is None or isinstance(value, (*_IMMUTABLE_TYPES, tuple, frozenset)):
        return value
    raise SandboxError(f"copying a {type(value).__name__} is not allowed")


def _copy_recursively(value: Any, memo: dict[int, Any] | None = None) -> Any:
    memo = {} if memo is None else memo
    if type(value) is tuple:
        return tuple(_copy_recursively(item, memo) for item in value)
    if id(value) not in memo:
        result = memo[id(value)] = _copy_container(value)
        if isinstance(value, dict | list | collections.deque):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                result[key] = _copy_recursively(item, memo)
    return memo[id(value)]


_ABSTRACT_CLASSES = _select_members(
    collections.abc,
    """Callable Collection Container Generator Hashable Iterable Iterator Mapping MutableMapping
    MutableSequence MutableSet Reversible Sequence Set Sized""",
)
ALLOWED_MODULES: dict[str, dict[str, Any]] = {
    **{
        module.__name__: _select_public_members(module)
        for module in (decimal, fractions, itertools, math)
    },
    "__future__": {"annotations": None},
    "bisect": _select_members(
        bisect, "bisect bisect_left bisect_right insort insort_left insort_right"
    ),
    "collections": _select_members(collections, "Counter OrderedDict defaultdict deque"),
    "collections.abc": _ABSTRACT_CLASSES,
    "copy": {"copy": _copy_container, "deepcopy": _copy_recursively},
    "functools": {
        **_select_members(functools, "cmp_to_key partial reduce"),
        "cache": _make_lru_cache(None),
        "lru_cache": _make_lru_cache,
        "wraps": lambda wrapped: lambda wrapper: wrapper,  # The original copies any attribute.
    },
    "hashlib": _select_members(hashlib, "md5 sha1 sha256 sha512"),
    "heapq": _select_members(
        heapq,
        """heapify heapify_max heappop heappop_max heappush heappush_max heappushpop heapreplace
        merge nlargest nsmallest""",
    ),
    "json": _select_members(json, "JSONDecodeError dumps loads"),
    "operator": _select_members(
        operator,
        """abs add and_ concat contains eq floordiv ge getitem gt invert itemgetter le lshift lt mod
        mul ne neg not_ or_ pos pow rshift sub truediv truth xor""",
    ),
    "random": {"Random": lambda seed=0: random.Random(seed)},  # `make_modules` adds the functions.
    "re": {
        **_select_members(
            re,
            """Match Pattern PatternError compile error escape findall finditer fullmatch match
            search split sub subn""",
        ),
        # The flags' class leads to `Enum`, which creates classes that bypass the policy.
        **{name: int(flag) for name, flag in _select_members(re, _REGEX_FLAGS).items()},
    },
    "statistics": _select_members(
        statistics,
        """StatisticsError fmean mean median median_high median_low mode multimode pstdev pvariance
        stdev variance""",
    ),
    "string": _select_members(
        string,
        """ascii_letters ascii_lowercase ascii_uppercase capwords digits hexdigits octdigits
        printable punctuation whitespace""",
    ),
    "sys": {"maxsize": sys.maxsize, "setrecursionlimit": lambda limit: None},
    "typing": {
        **_ABSTRACT_CLASSES,
        **{cls.__name__.title(): cls for cls in (dict, list, set, tuple)},
        **dict.fromkeys(("Any", "AnyStr", "NoReturn", "Self", "TypeAlias"), object),
        **dict.fromkeys(("Final", "Literal", "Type", "Union"), _TypeForm()),
        **_select_members(collections, "Counter OrderedDict"),
        "DefaultDict": collections.defaultdict,
        "Deque": collections.deque,
        "FrozenSet": frozenset,
        "Optional": _TypeForm(None),
        "TypeVar": lambda *_arguments, **_options: object,
        "cast": lambda _type, value: value,
    },
}


def make_modules() -> dict[str, SimpleNamespace]:
    """Return one program's modules by name, and reset the state that earlier programs changed."""
    decimal.setcontext(decimal.Context())
    re.purge()
    modules = {name: SimpleNamespace(**members) for name, members in ALLOWED_MODULES.items()}
    modules["collections"].abc = modules["collections.abc"]
    vars(modules["random"]).update(_select_members(random.Random(0), _RANDOM_NAMES))
    return modules
