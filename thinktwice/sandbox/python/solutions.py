"""The entry points of a Python worker: run a program, and extract its answer.

The imported `parse_function`, `parse_tests` and `run_tests` are entry points too.
"""

import ast
from collections.abc import Iterable
from contextlib import suppress
from fractions import Fraction
from typing import Any

from thinktwice.sandbox.python import exact
from thinktwice.sandbox.python.extraction import parse_function, parse_tests  # noqa: F401
from thinktwice.sandbox.python.names import get_loaded_names, get_stored_names
from thinktwice.sandbox.python.restricted import Program, parse_program
from thinktwice.sandbox.python.testing import run_tests  # noqa: F401
from thinktwice.sandbox.wire import SandboxError

ANSWER_NAMES = ("answer", "ans", "result", "Answer")
_DEFINITIONS = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom


def evaluate_expression(source: str, expression: str, max_output: int) -> Any:
    """Implement `api.run_python`."""
    program = Program(max_output)
    program.run_statements(*parse_program(source))
    return program.evaluate_expression(ast.parse(expression.strip(), "<expression>", "eval").body)


def run_solution(source: str, max_output: int) -> Any:
    """Implement `api.run_solution`."""
    return _run_script(Program(max_output), parse_program(source))


def evaluate_function(
    source: str, values: dict[str, Fraction], true_division: bool, max_output: int
) -> Fraction:
    """Implement `api.evaluate_function`."""
    numbers = {
        name: int(value) if value == int(value) else exact.convert_to_exact(value)
        for name, value in values.items()
    }
    variables = {name.swapcase(): number for name, number in numbers.items()} | numbers
    statements = _remove_example_values(parse_program(source), values)
    function = _find_solver_function(statements, variables)
    rewrite = exact.ExactArithmetic(true_division).visit
    statements = [rewrite(statement) for statement in statements]

    program = Program(max_output)
    program.builtins |= exact.BUILTINS
    program.namespace |= variables
    if function is None:
        return exact.convert_to_fraction(_run_script(program, statements))
    _run_definitions(program, statements)
    return exact.convert_to_fraction(_call_function(program, function, variables))


def _run_script(program: Program, statements: list[ast.stmt]) -> Any:
    match statements:
        case [*body, ast.Expr(last)] if not _is_docstring(last):
            program.run_statements(*body)
            final_value = program.evaluate_expression(last)
        case _:
            program.run_statements(*statements)
            final_value = None
    for answer in (
        *map(program.namespace.get, ANSWER_NAMES),
        final_value,
        _get_printed_value(program),
    ):
        if answer is not None and not callable(answer):
            return answer
    for function in reversed(_list_functions(statements)):
        if not _list_required_parameters(function):
            return _call_function(program, function, {})
    match statements:
        case [
            *_,
            ast.Assign([ast.Name(name)])
            | ast.AnnAssign(ast.Name(name))
            | ast.AugAssign(ast.Name(name)),
        ] if name in program.namespace:
            return program.namespace[name]
    raise SandboxError("the program has no answer: it sets no variable and prints nothing")


def _call_function(program: Program, function: ast.FunctionDef, variables: dict[str, Any]) -> Any:
    positional_names = [argument.arg for argument in function.args.posonlyargs]
    accepted_names = variables if function.args.kwarg else _list_parameters(function)
    kwargs = {name: variables[name] for name in accepted_names if name in variables}
    args = [kwargs.pop(name) for name in positional_names if name in kwargs]
    return_value = program.namespace[function.name](*args, **kwargs)
    answer = _get_printed_value(program) if return_value is None else return_value
    if answer is None:
        raise SandboxError(f"the program has no answer: {function.name} returns None")
    return answer


def _get_printed_value(program: Program) -> Any:
    """Return the only non-string in the last `print`, as in `print("Sum:", n)`, or its text."""
    values = [value for value in program.last_printed if not isinstance(value, str)]
    return values[0] if len(values) == 1 else " ".join(map(str, program.last_printed)) or None


def _remove_example_values(statements: list[ast.stmt], names: Iterable[str]) -> list[ast.stmt]:
    """Drop `A = 5` and `a = int(input())`, so that the variables keep their real values."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    counters = get_stored_names(*(node for node in nodes if isinstance(node, ast.AugAssign)))
    variables = {*names} | ({name.swapcase() for name in names} - counters)
    return [
        statement
        for statement in statements
        if not isinstance(statement, ast.Assign | ast.AnnAssign)
        or not get_stored_names(statement) & variables
        or get_loaded_names(statement) - {"int", "float", "input", "Fraction"}
    ]


def _find_solver_function(
    statements: list[ast.stmt], variables: dict[str, Any]
) -> ast.FunctionDef | None:
    """Return the last function that is neither a helper nor an example, or None for a script."""
    functions = _list_functions(statements)
    parameterized_functions = {
        function.name for function in functions if _list_parameters(function)
    }

    def is_example(function: ast.FunctionDef) -> bool:
        free_names = get_loaded_names(function) - get_stored_names(function)
        has_input = _list_parameters(function) or free_names & variables.keys()
        return function.name.startswith("test") or bool(
            free_names & parameterized_functions and not has_input
        )

    solvers = [function for function in functions if not is_example(function)]
    helpers = {
        name for function in solvers for name in get_loaded_names(function) - {function.name}
    }
    candidates = [function for function in solvers if function.name not in helpers]
    for function in reversed(candidates):
        if set(_list_required_parameters(function)) <= variables.keys():
            return function
    script = [statement for statement in statements if not isinstance(statement, _DEFINITIONS)]
    if candidates and not get_loaded_names(*script) & variables.keys():  # only example calls
        unknown = [
            name for name in _list_required_parameters(candidates[-1]) if name not in variables
        ]
        raise SandboxError(f"the function needs unknown arguments: {', '.join(unknown)}")
    return None


def _run_definitions(program: Program, statements: list[ast.stmt]) -> None:
    """Run the imports, functions and constants, and none of the examples."""
    functions = {function.name for function in _list_functions(statements)}
    for statement in statements:
        if isinstance(statement, _DEFINITIONS):
            program.run_statements(statement)
        elif isinstance(statement, ast.Assign | ast.AnnAssign):
            if functions & (get_loaded_names(statement) | get_stored_names(statement)):
                continue
            with suppress(Exception):  # if the function needs this name, its call fails
                program.run_statements(statement)


def _list_functions(statements: list[ast.stmt]) -> list[ast.FunctionDef]:
    return [statement for statement in statements if isinstance(statement, ast.FunctionDef)]


def _list_parameters(function: ast.FunctionDef) -> list[str]:
    arguments = function.args
    return [
        argument.arg
        for argument in (*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs)
    ]


def _list_required_parameters(function: ast.FunctionDef) -> list[str]:
    arguments = function.args
    required_count = len(arguments.posonlyargs) + len(arguments.args) - len(arguments.defaults)
    defaults = [None] * required_count + arguments.defaults + arguments.kw_defaults
    return [
        name
        for name, default in zip(_list_parameters(function), defaults, strict=True)
        if not default
    ]


def _is_docstring(node: ast.expr) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)
