import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinktwice.sandbox import SandboxError, parse_function, parse_tests

DOUBLE = "def double(n):\n    # Twice n.\n    return 2 * n"
STUB = 'import math\n\ndef half(n):\n    return n / 2\n\ndef root(n):\n    """Root of half."""\n'
EXAMPLES = [
    "print(double(2))",
    "assert double(1) == 2",
    "n = 3\nresult = double(n)\nprint(result)",
    "n = int(input())",
    "# Example:\ndouble(4)",
    "for n in range(3):\n    print(double(n))",
    "if __name__ == '__main__':\n    import doctest\n    doctest.testmod()",
    "def main():\n    print(double(2))\n\nmain()",
    "import pytest\n\ndef test_double():\n    assert double(0) == 0",
    "@pytest.mark.parametrize('n', [0])\ndef test_zero(n):\n    assert double(n) == 0",
    "def main() -> int:\n    print(double(2))\n    return 0",
]
PROSE = [
    "",
    "Here's the function:",
    "Voici la fonction (simple) :",
    "函数如下：",
    "Done",
    "1. Double it.",
]


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(st.sampled_from(EXAMPLES), max_size=3),
    st.sampled_from(PROSE),
    st.sampled_from(PROSE),
    st.sampled_from([("", ""), ("```python", "```"), ("```", ""), ("", "```")]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_function_is_independent_of_its_surroundings(examples, before, after, fences, newline):
    reply = "\n".join([before, fences[0], DOUBLE, *examples, fences[1], after])
    assert parse_function(reply.replace("\n", newline)) == (DOUBLE, "double", "def double(n):")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(
        st.sampled_from(
            [*DOUBLE.split("\n"), *PROSE, "```", '"""', "(", "assert double(1) ==", "assert f(2)"]
        ),
        max_size=8,
    ),
    st.sampled_from(["", STUB]),
)
def test_any_reply_gives_valid_code_or_the_documented_error(lines, task):
    reply = "\n".join(lines)
    for test in parse_tests(reply, "double"):
        compile(test, "<test>", "exec")
    try:
        code, name, _ = parse_function(reply, task)
    except SandboxError as error:
        assert "no syntactically valid top-level function" in str(error)
    else:
        assert name in compile(code, "<function>", "exec").co_names


@pytest.mark.parametrize(
    "code",
    [
        "def f(n):\n    return g(n)\n\ndef g(n):\n    return n",
        "import heapq as h\nLIMIT = 2\n\ndef f(n):\n    return h.nlargest(LIMIT, n)",
        "T = {}\nfor i in range(3):\n    T[i] = i\n\ndef f(n):\n    return T[n]",
        "T = []\n\ndef fill():\n    T.append(1)\n\nfill()\n\ndef f(n):\n    return T[n]",
        "import functools\n\n@functools.cache\ndef f(n):\n    return f(n - 1) if n else 0",
        "class Box:\n    size = 1\n\ndef f(n):\n    print(n)\n    return Box.size",
        "import sys\nsys.setrecursionlimit(9999)\n\ndef f(n):\n    return '```' + n",
        "try:\n    import a\nexcept ImportError:\n    a = None\n\ndef f(n):\n    return a",
    ],
)
def test_dependencies_of_function_are_retained(code):
    assert parse_function(f"{code}\n\nprint(f(1))")[:2] == (code, "f")


def test_missing_imports_are_added_after_future_import():
    function = "def f(a: List[int]):\n    string = Counter(a)\n    return math.prod(string)"
    imports = "import math\nfrom collections import Counter\nfrom typing import List"
    future = "from __future__ import annotations"
    assert parse_function(function)[0] == f"{imports}\n\n\n{function}"
    assert parse_function(f"{future}\n{function}")[0].startswith(f"{future}\nimport math\n")


@pytest.mark.parametrize(
    "task", [STUB, f"Complete this:\n```python\n{STUB}    pass\n```", f"Complète ceci.\n{STUB}"]
)
@pytest.mark.parametrize(
    "reply",
    [
        "\n    return math.sqrt(half(n))",
        "```python\n  return math.sqrt(half(n))\n```",
        "def root(n):\n    return math.sqrt(half(n))\n\ndef wrapper(n):\n    return -root(n)",
        "def square_root(n):\n    return math.sqrt(half(n))",
    ],
)
def test_stub_supplies_name_imports_and_helpers(task, reply):
    code, name, header = parse_function(reply, task)
    exec(code, namespace := {})
    assert (name, header, namespace["root"](18)) == ("root", "def root(n):", 3)


@pytest.mark.parametrize("prefix", ["", STUB.partition("def root")[0]])
def test_unused_definition_of_task_is_included_once(prefix):
    code, _, _ = parse_function(f"{prefix}def root(n):\n    return (n / 2) ** 0.5", STUB)
    assert code.count("def half(n):") == 1


def test_task_selects_among_independent_functions():
    reply = "def encode(s):\n    return s\n\ndef decode(s):\n    return s"
    assert parse_function(reply, "请写函数encode。")[1] == "encode"


@pytest.mark.parametrize(
    "reply", ["", "I cannot.", "x = 1", "def f(n):\n    pass", "def f(n):\n    return (n\n"]
)
def test_reply_without_function_raises(reply):
    with pytest.raises(SandboxError, match="no syntactically valid top-level function"):
        parse_function(reply)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("assert f(1) == 2\nassert f([1,\n 2])\nassert f(3", ["(1) == 2", "([1, 2])"]),
        ("Tests:\n```python\nfrom solution import f\ndef test_f():\n    assert f(1)\n```", ["(1)"]),
        ("def f(n):\n    return n\nassert True\nassert f('f(')", ["('f(')"]),
        ("assert other(1) == len([])", ["(1) == len([])"]),
        ("s = Solution()\nassert s.f(1)\nassert Solution().f(2)", ["(1)", "(2)"]),
        ("class TestF:\n    def test_one(self):\n        assert f(1)", ["(1)"]),
        ("No tests.", []),
    ],
)
def test_assertions_are_extracted_and_renamed(reply, expected):
    assert parse_tests(reply, "f") == [f"assert candidate{suffix}" for suffix in expected]


def test_assertion_has_only_its_own_setup():
    reply = "a = [2, 1]\nf(a)\nassert a == [1, 2]\nb = 0\na = []\nf(a)\nassert not a"
    assert parse_tests(reply, "f") == [
        "a = [2, 1]\ncandidate(a)\nassert a == [1, 2]",
        "a = []\ncandidate(a)\nassert not a",
    ]


def test_parametrized_test_gives_one_test_per_case():
    decorator = "@pytest.mark.parametrize('n, expected', [(1, 2), (2, 4)])"
    reply = f"import pytest\n{decorator}\ndef test_f(n, expected):\n    assert f(n) == expected"
    assert parse_tests(reply, "f") == [
        f"n, expected = {case}\nassert candidate(n) == expected" for case in ((1, 2), (2, 4))
    ]


def format_fences(*blocks):
    return "\n\nNext, this code:\n".join(f"```python\n{block}\n```" for block in blocks)


@pytest.mark.parametrize("task", ["", "Write double(n).", "def double(n):\n    pass"])
@pytest.mark.parametrize(
    "example", [*EXAMPLES, "from solution import *", DOUBLE.replace("2 *", "n +")]
)
def test_example_in_second_fence_is_omitted(task, example):
    assert parse_function(format_fences(DOUBLE, example), task)[:2] == (DOUBLE, "double")


@pytest.mark.parametrize("task", ["", "Write root(n).", "def root(n):\n    pass"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (0, 2, 1), (1, 2, 0)])
def test_function_may_depend_on_other_fences(task, order):
    blocks = [
        "from math import sqrt",
        "def half(n):\n    return n / 2",
        "def root(n):\n    return sqrt(half(n))",
    ]
    code, name, _ = parse_function(format_fences(*(blocks[index] for index in order)), task)
    exec(code, namespace := {})
    assert (name, namespace[name](18)) == ("root", 3)


@pytest.mark.parametrize("task", ["", "class Solution:\n    def double(self, n: int) -> int:\n"])
def test_method_of_solution_class_is_callable_as_a_function(task):
    solution = (
        "class Solution:\n    def add(self, a, b):\n        return identity(a + b)\n"
        "    def double(self, n: int) -> int:\n        return self.add(n, n)"
    )
    reply = f"def identity(n):\n    return n\n\n{solution}\n\nprint(Solution().double(1))"
    code, name, header = parse_function(reply, task)
    exec(code, namespace := {})
    assert (name, header) == ("double", "def double(n: int) -> int:")
    assert namespace["double"](3) == namespace["Solution"]().double(3) == 6
