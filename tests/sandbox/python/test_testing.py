import pytest

from thinktwice.sandbox import SandboxError, run_tests

IMPORTS = "import collections, itertools, math\n"


def get_digest(expression):
    [(_, digest, error)] = run_tests(f"{IMPORTS}def f(): return {expression}", "f", ["candidate()"])
    assert digest and not error
    return digest


@pytest.mark.parametrize(
    ("first", "second", "are_equal"),
    [
        ("{0, 8}", "frozenset([8, 0])", True),
        ("{'a': 1, 'b': 2}", "collections.Counter('bba')", True),
        ("[0.1 + 0.2]", "[0.3]", True),
        ("[2, 0]", "[2.0, -0.0]", True),
        ("math.nan", "float('nan')", True),
        ("(n for n in (1, 2))", "map(abs, [1, 2])", True),
        ("itertools.count()", "iter(range(10**9))", True),
        ("[object()]", "[object()]", True),
        ("10**20", "10**20 + 1", False),
        ("1e-12", "2e-12", False),
        ("[1]", "(1,)", False),
        ("1", "'1'", False),
        ("[[1], 2]", "[[1, 2]]", False),
        ("iter([1])", "iter([2])", False),
    ],
)
def test_digest_compares_outputs_by_value(first, second, are_equal):
    assert (get_digest(first) == get_digest(second)) is are_equal


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("while True: pass", "time limit"),
        ("try: all(1 for _ in itertools.count())\n        except: pass", "time limit"),
        ("raise ValueError('zero')", "ValueError: zero"),
        ("assert n", "AssertionError"),
        ("f(0)", "RecursionError"),
        ("[0] * 10**12", "MemoryError"),
    ],
)
def test_failure_on_one_input_does_not_affect_other_tests(statement, message):
    source = f"{IMPORTS}def f(n):\n    if n == 0:\n        {statement}\n    return n"
    tests = ["assert candidate(0) == 0", "assert candidate(1) == 1", "assert candidate(1) == 2"]
    failed, correct, incorrect = run_tests(source, "f", tests)
    assert failed[:2] == (False, None) and message in failed[2]
    assert (correct, incorrect) == ((True, correct[1], None), (False, correct[1], None))


def test_tests_share_no_state_with_each_other_or_the_function():
    source = "step = 1\ndef f(seen=[]):\n    seen.append(step)\n    return sum(seen)"
    tests = ["assert candidate() == 1", "step = 5\nassert candidate() == 1"]
    assert [passed for passed, _, _ in run_tests(source, "f", tests)] == [True, True]


def test_mutating_function_is_compared_by_its_arguments():
    test = "a = [2, 3, 1]\ncandidate(a)"
    bodies = ("a.sort()", "a[:] = sorted(a)", "a.reverse()")
    digests = [run_tests(f"def f(a): {body}", "f", [test])[0][1] for body in bodies]
    assert digests[0] == digests[1] != digests[2]


def test_test_receives_every_item_of_a_generator():
    source = "def f(n):\n    yield from range(n)"
    assert run_tests(source, "f", ["assert len(list(candidate(500))) == 500"])[0][0]


def test_rejected_program_raises():
    with pytest.raises(SandboxError, match="importing numpy is not allowed"):
        run_tests("import numpy\ndef f(): return 1", "f", ["assert candidate()"])


def test_function_needs_its_imports_but_a_test_does_not():
    source, tests = "def f(n): return math.sqrt(n)", ["assert math.isclose(candidate(4), 2)"]
    assert run_tests(source, "f", tests) == [(False, None, "NameError: name 'math' is not defined")]
    assert run_tests("def f(n): return n ** 0.5", "f", tests)[0][0]


@pytest.mark.parametrize(
    "arguments", ["0.3", "0.31", "0.31, abs=0.02", "0.31, rel=0.1", "0.3000001, abs=1e-9"]
)
def test_approx_matches_pytest(arguments):
    comparison = f"0.1 + 0.2 == pytest.approx({arguments})"
    test = f"assert candidate() and {comparison}"
    assert run_tests("def f(): return 1", "f", [test])[0][0] is eval(comparison)


def test_approx_compares_list_items():
    tests = [f"assert candidate() == approx([{number}])" for number in (0.3, 0.4)]
    results = run_tests("def f(): return [0.1 + 0.2]", "f", tests)
    assert [passed for passed, _, _ in results] == [True, False]
