"""Isolated worker processes for model-written code, SQL and symbolic maths.

`api`, `pool` and `sql/result` run in the caller's process, and `wire` is the message format. The
other modules run only inside a worker.
"""

from thinktwice.sandbox.api import (
    evaluate_algebra,
    evaluate_function,
    parse_function,
    parse_tests,
    read_algebra,
    run_python,
    run_solution,
    run_sql,
    run_tests,
    same_math,
)
from thinktwice.sandbox.sql.result import QueryResult
from thinktwice.sandbox.wire import SandboxError

__all__ = [
    "QueryResult",
    "SandboxError",
    "evaluate_algebra",
    "evaluate_function",
    "parse_function",
    "parse_tests",
    "read_algebra",
    "run_python",
    "run_solution",
    "run_sql",
    "run_tests",
    "same_math",
]
