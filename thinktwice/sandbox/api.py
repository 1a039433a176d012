"""The sandbox's public functions. Each runs in a worker process and returns plain data."""

import hashlib
import math
import os
from collections.abc import Iterable, Mapping
from fractions import Fraction
from numbers import Real
from pathlib import Path
from typing import Any

from thinktwice.core.errors import ConfigError, validate_count, validate_option, validate_type
from thinktwice.core.limits import MAX_DIGITS
from thinktwice.sandbox.pool import DEFAULT_MAX_OUTPUT, WorkerConfig, call_in_worker
from thinktwice.sandbox.sql.result import QueryResult
from thinktwice.sandbox.wire import SandboxError

DEFAULT_CPU_SECONDS = 1.0
DEFAULT_MEMORY_MB = 512
SYMBOLIC_CPU_SECONDS = 2.0
MAX_ANSWER_BYTES = MAX_DIGITS  # a string may contain a number too
MAX_CACHED_COMPARISONS = 16_384

_MAX_CPU_SECONDS = 100_000  # the system's timers overflow on a limit such as 1e9
_SYMBOLIC_WORKER = WorkerConfig("thinktwice.sandbox.math.symbolic", memory_mb=1024, may_import=True)
_equivalence_by_digest: dict[bytes, bool] = {}


def run_python(
    source: str,
    expression: str,
    *,
    seconds: float = DEFAULT_CPU_SECONDS,
    memory_mb: int = DEFAULT_MEMORY_MB,
    max_output: int = DEFAULT_MAX_OUTPUT,
) -> Any:
    """Run untrusted Python in a worker process, and evaluate an expression in its namespace.

    The result may hold None, booleans, numbers, `Fraction`, `Decimal`, text, bytes, and lists,
    tuples, sets and dicts of them. It is limited to 100 levels of nesting, and a number to 4,000
    digits.

    `super()`, `eval`, `input`, `hasattr`, `async`, type parameters, keyword patterns in `match` and
    attributes that start with an underscore are rejected. The allowed modules are predefined, so
    `math.pi` needs no import. `thinktwice.sandbox.python.library` lists their names. `random` has
    the same seed in every program, and `functools.wraps` and `sys.setrecursionlimit` do nothing.

    Workers are reused, and replaced if they exit. They work from threads, notebooks and scripts
    with no `__main__` guard.

    Args:
        source: The program.
        expression: The expression to evaluate after `source` has run.
        seconds: The CPU time limit. Starting or waiting for a worker is not counted.
        memory_mb: The memory limit of the worker, of which Python itself uses about 30.
        max_output: The limit on printed characters, and on the result's size in bytes.

    Returns:
        The value of `expression`, as plain data.

    Raises:
        SandboxError: The program was rejected, raised an exception or exceeded a limit.

    Example:
        ```python
        run_python("x = 6 * 7", "x")
        ```
    """
    _validate_limits(seconds=seconds, memory_mb=memory_mb, max_output=max_output)
    return _call_python_worker(
        "evaluate_expression",
        source,
        expression,
        seconds=min(seconds, _MAX_CPU_SECONDS),
        memory_mb=memory_mb,
        max_output=int(max_output),
    )


def run_solution(source: str) -> Any:
    """Run a program that solves a question, and return its answer.

    Args:
        source: The program.

    Returns:
        The first of these that exists: the variable `answer`, `ans` or `result`; the final
        expression statement; the last printed value; the result of the last function with no
        required parameters; the last assigned variable.

    Raises:
        SandboxError: The program failed, or its answer is missing or exceeds `MAX_ANSWER_BYTES`.
    """
    return _call_python_worker("run_solution", source, max_result_bytes=MAX_ANSWER_BYTES)


def run_sql(
    database_path: str | os.PathLike[str],
    query: str,
    *,
    ordered: bool | None = None,
    seconds: float = 5.0,
    memory_mb: int = DEFAULT_MEMORY_MB,
    max_rows: int = 10_000,
    max_output: int = 10_000_000,
) -> QueryResult:
    """Run one untrusted, read-only SQLite query in a worker process.

    CTEs, window functions, JSON, full-text search and schema pragmas such as `table_info` work.
    Writes, `ATTACH`, `VACUUM`, other pragmas and extensions are rejected. The directory may be
    read-only, and committed rows in a write-ahead log are read too. The call blocks, so use
    `asyncio.to_thread` in a coroutine.

    Args:
        database_path: The database file. The query can read all of its tables.
        query: One SQL statement.
        ordered: Whether row order counts when results are compared. By default it does if the
            outermost query has an `ORDER BY` clause.
        seconds: The CPU time limit, and the timeout for a locked database.
        memory_mb: The memory limit of the worker. Sorts and temporary tables count towards it.
        max_rows: The limit on the number of rows.
        max_output: The limit on the result's size in bytes.

    Returns:
        The complete result, never a truncated one.

    Raises:
        SandboxError: The query was rejected, failed or exceeded a limit.
        ConfigError: `database_path` is not a readable file, or another argument is invalid.

    Example:
        ```python
        run_sql("shop.db", "SELECT count(*) FROM orders").rows
        ```
    """
    validate_type("database_path", database_path, str | os.PathLike, "the path of a SQLite file")
    validate_type("query", query, str, "a string")
    validate_option("ordered", ordered, (None, True, False))
    validate_count("max_rows", max_rows)
    _validate_limits(seconds=seconds, memory_mb=memory_mb, max_output=max_output)
    path = Path(database_path).resolve()  # A reused worker may have another working directory.
    if not (path.is_file() and os.access(path, os.R_OK)):
        raise ConfigError(f"database_path must be a readable SQLite file, not {str(path)!r}.")
    config = WorkerConfig("thinktwice.sandbox.sql.query", int(memory_mb), may_read_database=True)
    cpu_seconds = float(min(seconds, _MAX_CPU_SECONDS))
    try:
        columns, rows, has_order_by = call_in_worker(
            config,
            "run_query",
            *(str(path), query, max_rows, cpu_seconds),
            seconds=cpu_seconds,
            max_output=int(max_output),
        )
    except SandboxError as error:
        for prefix, setting in {
            "the time limit": f"{seconds=}",
            "the memory limit": f"{memory_mb=}",
            "the output limit": f"{max_output=}",
        }.items():
            if str(error).startswith(prefix):
                raise SandboxError(f"{error}; raise {setting}, or narrow the query") from None
        raise
    return QueryResult(columns, rows, has_order_by if ordered is None else ordered)


def parse_function(reply: str, task: str = "") -> tuple[str, str, str]:
    """Extract a Python function from a model's reply, without running it.

    Args:
        reply: Code, which may have fences, prose and example calls around it.
        task: The request. If it is code that ends with a stub, that supplies the function's name.

    Returns:
        The code of the function and its dependencies, the function's name, and its `def` line.

    Raises:
        SandboxError: `reply` defines no function.
    """
    return _call_python_worker("parse_function", reply, task)


def parse_tests(reply: str, function_name: str) -> list[str]:
    """Extract the assertions on a function from a model's reply, without running them.

    It also reads pytest's test functions and classes, `parametrize` and `approx`, but not `raises`
    or `unittest`'s assertion methods.

    Args:
        reply: Code, which may have fences and prose around it.
        function_name: The function under test. The results call it `candidate`.

    Returns:
        Each assertion, preceded by the statements that it depends on.
    """
    return _call_python_worker("parse_tests", reply, function_name)


def run_tests(
    source: str, function_name: str, tests: Iterable[str], *, seconds: float = 0.1
) -> list[tuple[bool, str | None, str | None]]:
    """Run each test on a fresh copy of a program, in one request to a worker.

    The allowed modules are predefined for `tests`, but not for `source`. A test cannot be
    interrupted if it catches its timeout or hangs inside one built-in call, or on Windows.

    Args:
        source: The program.
        function_name: The function in `source` that the tests call as `candidate`.
        tests: Python source, such as `assert candidate(2) == 4`.
        seconds: The CPU time limit of each test.

    Returns:
        For each test: whether it passed, a digest of the function's outputs or None if it returned
        none, and the error message if it raised an exception or exceeded a limit.

    Raises:
        SandboxError: `source` was rejected or failed to load, or a test could not be interrupted.
    """
    tests = list(tests)
    total_seconds = min(DEFAULT_CPU_SECONDS + 2 * seconds * len(tests), _MAX_CPU_SECONDS)
    return _call_python_worker(
        "run_tests", source, function_name, tests, seconds, seconds=total_seconds
    )


def evaluate_function(
    source: str, values: Mapping[str, Fraction], *, true_division: bool = False
) -> Fraction:
    """Evaluate the Python solution of a question template, in exact arithmetic.

    Args:
        source: The solution. Its example values and example calls are ignored.
        values: The value of each template variable. Arguments are bound by name.
        true_division: Whether to evaluate `//` as `/`.

    Returns:
        The solution's result.

    Raises:
        SandboxError: The solution failed, or its result is not a number.
    """
    return _call_python_worker("evaluate_function", source, dict(values), true_division)


def evaluate_algebra(
    text: str, values: Mapping[str, Fraction], *, true_division: bool = False
) -> Fraction:
    """Evaluate the algebraic solution of a question template, in exact arithmetic.

    Args:
        text: A model's reply, such as `Answer = A(B - C)`.
        values: The value of each template variable.
        true_division: Whether to evaluate `//` as `/`.

    Returns:
        The solution's result.

    Raises:
        SandboxError: `text` cannot be parsed, or its result is not a real number.
    """
    return _call_symbolic_worker("evaluate_algebra", text, dict(values), true_division)


def read_algebra(text: str, names: Iterable[str]) -> str:
    """Parse the expression that `evaluate_algebra` would evaluate.

    Args:
        text: A model's reply, such as `Answer = A(B - C)`.
        names: The names of the template's variables.

    Returns:
        The expression in Python syntax.

    Raises:
        SandboxError: `text` cannot be parsed.
    """
    return _call_symbolic_worker("read_algebra", text, list(names))


def same_math(a: str, b: str) -> bool:
    """Compare two mathematical answers for equivalence.

    Equal values, expressions, sets and intervals are equivalent, as are equations that are
    multiples of each other. A decimal equals the number that it rounds only if it has at least six
    digits.

    Args:
        a: An answer, in LaTeX or plain text.
        b: The other answer.

    Returns:
        True if they are shown to be equivalent within `SYMBOLIC_CPU_SECONDS`.
    """
    first, second = sorted((a.strip(), b.strip()))
    if first == second:
        return True
    # The key is a digest, so that no answer stays in memory.
    digest = hashlib.sha256(ascii((first, second)).encode()).digest()
    if (is_equivalent := _equivalence_by_digest.get(digest)) is None:
        if len(_equivalence_by_digest) >= MAX_CACHED_COMPARISONS:
            _equivalence_by_digest.clear()
        is_equivalent = _equivalence_by_digest[digest] = _check_equivalence(first, second)
    return is_equivalent


def _validate_limits(**limits: object) -> None:
    for name, limit in limits.items():
        if not (isinstance(limit, Real) and 0 < float(limit) < math.inf):
            raise ConfigError(f"{name} must be a positive number, not {limit!r}")


def _check_equivalence(a: str, b: str) -> bool:
    try:
        return _call_symbolic_worker("is_equivalent", a, b)
    except SandboxError:
        return False


def _call_symbolic_worker(function: str, *arguments: Any) -> Any:
    return call_in_worker(_SYMBOLIC_WORKER, function, *arguments, seconds=SYMBOLIC_CPU_SECONDS)


def _call_python_worker(
    function: str,
    *arguments: Any,
    seconds: float = DEFAULT_CPU_SECONDS,
    memory_mb: int = DEFAULT_MEMORY_MB,
    max_output: int = DEFAULT_MAX_OUTPUT,
    max_result_bytes: int | None = None,
) -> Any:
    config = WorkerConfig("thinktwice.sandbox.python.solutions", int(memory_mb))
    # A paused generator's `finally` could run during a later program, so do not reuse its worker.
    sources = (argument for argument in arguments if isinstance(argument, str | list))
    reuse_worker = not any("yield" in str(source) for source in sources)
    return call_in_worker(
        config,
        function,
        *arguments,
        max_output,
        seconds=seconds,
        max_output=max_result_bytes or max_output,
        reuse_worker=reuse_worker,
    )
