"""The importable names: ordinary code runs, and the inner layer alone rejects the unsafe ones."""

import decimal

import pytest

from thinktwice.sandbox import SandboxError, run_python
from thinktwice.sandbox.python.restricted import Program, parse_program

MATCH_SOURCE = """
match [1, {"a": 2}, "b", 4]:
    case [0 | None]:
        x = None
    case [int(first), {"a": second}, *rest] if rest:
        x = first, second, rest
"""


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("from typing import *\nT = Optional[List['Node']]\nx = isinstance([], List)", True),
        ("from typing import Union\nx = isinstance(1.5, Union[int, float])", True),
        ("from __future__ import annotations\ndef f(a: Missing) -> int: return a\nx = f(1)", 1),
        ("def f(a: Missing[int]): return a\nx = f(1)", 1),
        ("from collections.abc import Sequence\nx = isinstance((), Sequence)", True),
        ("import collections.abc\nx = isinstance({}, collections.abc.Mapping)", True),
        ("c = collections.Counter('aab')\nc['b'] += 2\nx = c.most_common(1)", [("b", 3)]),
        ("d = collections.defaultdict(list)\nd[1].append(2)\nd[3] = 4\nx = d", {1: [2], 3: 4}),
        ("q = collections.deque([1, 2])\nq[0] = 5\nq.rotate()\nx = list(q)", [2, 5]),
        (r"x = re.sub(r'(?P<v>A)\d', r'\g<v>\1', 'a1', flags=re.I | re.M)", "aa"),
        ("x = re.findall('[[a]', 'a[')", ["a", "["]),
        ("x = heapq.nsmallest(2, heapq.merge([1, 4], [2]))", [1, 2]),
        ("x = bisect.bisect_left([1, 3], 3), string.digits[:2]", (1, "01")),
        (
            "@functools.cache\ndef f(n): return n if n < 2 else f(n-1) + f(n-2)\nx = f(40)",
            102334155,
        ),
        ("@functools.lru_cache\ndef f(n): return n\nx = f(1)", 1),
        ("@functools.lru_cache(maxsize=None)\ndef f(n): return n\nx = f(1)", 1),
        ("x = functools.reduce(operator.mul, [2, 3])", 6),
        ("a = [[1]] * 2\nb = copy.deepcopy(a)\nb[0][0] = 2\nx = a, b", ([[1], [1]], [[2], [2]])),
        ("x = statistics.median([1, 2]), statistics.pstdev([1, 3])", (1.5, 1.0)),
        ("x = hashlib.md5(b'').hexdigest()[:8], json.loads(json.dumps([1]))", ("d41d8cd9", [1])),
        ("x = hashlib.sha256('a'.encode()).hexdigest()[:8]", "ca978112"),
        ("x = 0.1 + 0.2, 1 / 2", (0.30000000000000004, 0.5)),
        (MATCH_SOURCE, (1, 2, ["b", 4])),
    ],
)
def test_ordinary_code_runs(source, expected):
    assert run_python(source, "x") == expected


@pytest.mark.parametrize(
    "source",
    [
        *(
            f"from {name.replace('.', ' import ')}"
            for name in (
                *("typing.get_type_hints", "typing.ForwardRef", "typing.NamedTuple"),
                *("typing.get_args", "typing.sys", "collections.namedtuple"),
                *("collections.UserString", "functools.singledispatch", "re.RegexFlag"),
                *("functools.update_wrapper", "functools.total_ordering", "string.Formatter"),
                *("operator.attrgetter", "operator.methodcaller", "operator.setitem"),
                *("sys.modules", "random.SystemRandom", "statistics.sys", "json.decoder"),
            )
        ),
        "import annotationlib",
        "import dataclasses",
        "type(int | None)['1'].evaluate()",
        "type(type(int | None)['1']).evaluate",
        "type(list[int])(str, ()).format('{0.real}', 1)",
        "collections.abc.Sequence.register(int)",
        "collections.abc.Sequence[int].register(int)",
        "collections.Counter.most_common = None",
        "functools.cache(str).format",
        "copy.copy(math)",
        "copy.deepcopy([math])",
        "def f(a: ().__class__): pass",
        "def f(a: int): pass\nf.__annotate__",
        "match 1:\n    case object(__class__=x): pass",
        "match 1:\n    case _write_: pass",
        "match []:\n    case [*_write_]: pass",
        "match {}:\n    case {**_write_}: pass",
    ],
)
def test_unsafe_source_is_rejected(source):
    with decimal.localcontext(), pytest.raises((SandboxError, ImportError)):
        Program(max_output=100).run_statements(*parse_program(source))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("typing.Union['1'] is object", True),
        ("type(re.IGNORECASE) is int", True),
        ("functools.wraps(str)(len) is len", True),
    ],
)
def test_replaced_names_expose_no_library_object(expression, expected):
    assert run_python("", expression) is expected


def test_each_program_has_the_same_random_sequence():
    first = run_python("", "random.random()")
    run_python("random.seed(5)", "0")
    assert run_python("", "random.random(), random.Random().random()") == (first, first)
