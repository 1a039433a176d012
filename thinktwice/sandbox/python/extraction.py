"""Extract a function, or the assertions on one, from a model's reply. Nothing is executed."""

import ast
import builtins
import re
import symtable
import textwrap
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress

from thinktwice.sandbox.python.library import ALLOWED_MODULES
from thinktwice.sandbox.python.names import get_loaded_names, get_stored_names
from thinktwice.sandbox.wire import SandboxError

CANDIDATE_NAME = "candidate"
MAX_SKIPPED_LINES = 100

_FENCE = re.compile(r"^ {0,3}```.*$", re.MULTILINE)
_CODE_LINE = re.compile(r"\s|(?:def|class|import|from|return|async)\b|[@)\]}]|\w+ *=")
_INDENTED_START = re.compile(r"(?:[ \t]*\n)*(?:  |\t)[ \t]*\S")
_TEST_PREFIXES = ("test", "Test", "check", "main")
_IMPORTS = ast.Import | ast.ImportFrom
_DEFINITIONS = ast.FunctionDef | ast.ClassDef

ast.unparse(ast.Constant(""))  # Its first call imports modules, which a confined worker cannot do.


def parse_function(reply: str, task: str, _max_output: int) -> tuple[str, str, str]:
    """Implement `api.parse_function`."""
    stub_source, stub = _find_stub(task)
    # The task's other definitions stay even if unused, since tests and callers may need them.
    definitions = (node for node in ast.parse(stub_source).body if isinstance(node, _DEFINITIONS))
    task_names = {node.name for node in definitions if stub and node.name != stub.name}
    blocks = list(_parse_code_blocks(reply, stub))
    task_words = set(re.findall(r"\w+", task, re.ASCII))
    if not (function := _select_function([nodes for _, nodes in blocks], task_words, stub)):
        raise SandboxError("the reply has no syntactically valid top-level function")
    source, statements = next(block for block in blocks if function in block[1])
    code = _remove_examples(source, statements, {function.name, *task_names})
    for other_source, other_statements in [*blocks, *reversed(blocks)]:  # Either order is possible.
        missing_names = _get_undefined_names(code).difference(dir(builtins), ALLOWED_MODULES)
        if any(_get_defined_names(statement) & missing_names for statement in other_statements):
            code = _add_dependencies(code, other_source, set())
    if stub:
        code = _add_dependencies(code, stub_source, task_names)
        if stub.name != function.name:
            code += f"\n\n\n{stub.name} = {function.name}"
    name = (stub or function).name
    return _add_missing_imports(code), name, _format_header(name, function)


def parse_tests(reply: str, function_name: str, _max_output: int) -> list[str]:
    """Implement `api.parse_tests`."""
    statements: list[ast.stmt] = []
    for block in _split_blocks(reply):
        with suppress(SyntaxError):
            statements += _flatten_tests(_parse_skipping_prose(block, skip_code=True)[1])
    _rename_tested_function(statements, function_name)
    tests = []
    setup: list[ast.stmt] = []
    for statement in statements:
        if not any(isinstance(node, ast.Assert) for node in ast.walk(statement)):
            setup.append(statement)
            continue
        test = [*_select_setup(setup, statement), statement]
        if CANDIDATE_NAME in get_loaded_names(*test):
            tests.append("\n".join(map(ast.unparse, test)))
    return tests


def _split_blocks(reply: str) -> list[str]:
    """Split at every fence, since a prefill hides the opening one."""
    return _FENCE.split(re.sub(r"\r\n?", "\n", reply))


def _parse_skipping_prose(text: str, *, skip_code: bool = False) -> tuple[str, list[ast.stmt]]:
    """Remove invalid lines of prose, and with `skip_code` those of code, until `text` parses."""
    lines = textwrap.dedent(text).split("\n")
    for _ in range(MAX_SKIPPED_LINES):
        source = "\n".join(lines)
        try:
            return source, ast.parse(source).body
        except SyntaxError as error:
            index = min(error.lineno or 1, len(lines)) - 1
            if not lines[index:] or (_CODE_LINE.match(lines[index]) and not skip_code):
                raise
            del lines[index]
    raise SyntaxError(f"more than {MAX_SKIPPED_LINES} lines are invalid")


# Functions


def _parse_code_blocks(
    reply: str, stub: ast.FunctionDef | None
) -> Iterator[tuple[str, list[ast.stmt]]]:
    """Yield the source and the statements of each block that is valid Python."""
    for block in _split_blocks(reply):
        with suppress(SyntaxError):
            if stub and _INDENTED_START.match(block) and f"def {stub.name}(" not in block:
                block = _complete_stub(stub, block)
            source, statements = _parse_skipping_prose(block)
            source += _format_solution_wrapper(statements)
            symtable.symtable(source, "<program>", "exec")  # It detects more syntax errors.
            yield source, ast.parse(source).body
            if _find_entry_function(statements, set(), None):  # Later indented text is not a body.
                stub = None


def _format_solution_wrapper(statements: list[ast.stmt]) -> str:
    """Return a function that calls the entry method of LeetCode's `class Solution`, or ""."""
    for node in statements:
        if isinstance(node, ast.ClassDef) and node.name == "Solution":
            methods = [method for method in node.body if isinstance(method, ast.FunctionDef)]
            for method in methods:
                others = (item for other in methods if other != method for item in ast.walk(other))
                helper_names = {item.attr for item in others if isinstance(item, ast.Attribute)}
                if method.name.startswith("_") or method.name in helper_names or _is_stub(method):
                    continue
                header = re.sub(
                    r"\((?:self|cls)\b(?:, )?", "(", _format_header(method.name, method)
                )
                names = [arg.arg for arg in method.args.args if arg.arg not in ("self", "cls")]
                if method.name not in set().union(*map(_get_defined_names, statements)):
                    call = f"Solution().{method.name}({', '.join(names)})"
                    return f"\n\n{header}\n    return {call}"
    return ""


def _find_stub(task: str) -> tuple[str, ast.FunctionDef | None]:
    """Return the code in `task` that ends with a function without a body, and that function."""
    for block in (block for block in _split_blocks(task) if "def " in block):
        with suppress(SyntaxError):
            source, statements = _parse_skipping_prose(re.sub(r":\s*\Z", ": ...", block))
            functions = [node for node in statements if isinstance(node, ast.FunctionDef)]
            if functions and _is_stub(functions[-1]):
                return source, functions[-1]
    return "", None


def _is_stub(function: ast.FunctionDef) -> bool:
    return all(
        isinstance(node, ast.Pass)
        or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
        or ast.unparse(node).startswith("raise NotImplementedError")
        for node in function.body
    )


def _complete_stub(stub: ast.FunctionDef, body: str) -> str:
    """Return the function that has the header and docstring of `stub`, and `body`."""
    indentation = re.findall(r"(?m)^[ \t]+(?=\S)", body)[0]
    lines = [_format_header(stub.name, stub), body.lstrip("\n")]
    if ast.get_docstring(stub, clean=False):  # Cleaning imports `inspect`, which a worker cannot.
        lines.insert(1, indentation + ast.unparse(ast.Module(stub.body[:1], [])))
    return "\n".join(lines)


def _format_header(name: str, function: ast.FunctionDef) -> str:
    returns = f" -> {ast.unparse(function.returns)}" if function.returns else ""
    return f"def {name}({ast.unparse(function.args)}){returns}:"


def _select_function(
    blocks: list[list[ast.stmt]], task_words: set[str], stub: ast.FunctionDef | None
) -> ast.FunctionDef | None:
    """Of the blocks' entry functions, prefer one in `task_words`, then the overall entry."""
    overall = _find_entry_function([node for block in blocks for node in block], task_words, stub)
    return overall and max(
        filter(None, (_find_entry_function(block, task_words, stub) for block in blocks)),
        key=lambda f: (
            stub is not None and f.name == stub.name,
            f.name in task_words and f.name != "main",
            f.name == overall.name,
        ),
    )


def _find_entry_function(
    statements: list[ast.stmt], task_words: set[str], stub: ast.FunctionDef | None
) -> ast.FunctionDef | None:
    """Prefer the stub's name, then a function that is no helper, then one in `task_words`."""
    functions = [
        node for node in statements if isinstance(node, ast.FunctionDef) and not _is_stub(node)
    ]
    names = {function.name for function in functions}

    def is_example(function: ast.FunctionDef) -> bool:
        calls_another = get_loaded_names(function) & names - {function.name}
        returns_value = any(isinstance(n, ast.Return) and n.value for n in ast.walk(function))
        has_parameters = bool(ast.unparse(function.args))
        if function.name == "main" or function.name.startswith("test_"):
            return bool(calls_another) and not (returns_value and has_parameters)
        return bool(calls_another) and not (returns_value or has_parameters)

    solvers = [function for function in functions if not is_example(function)]
    helper_names = {name for f in solvers for name in get_loaded_names(f) - {f.name}}
    return max(
        reversed(solvers),
        key=lambda f: (
            stub is not None and f.name == stub.name,
            f.name not in helper_names,
            f.name in task_words,
        ),
        default=None,
    )


def _remove_examples(source: str, statements: list[ast.stmt], names: set[str]) -> str:
    """Return `source` with only the definitions of `names` and what they depend on."""
    selected = _select_dependencies(statements, names)
    # A call such as `fill_table()` is needed if its function modifies a selected variable.
    variables = get_stored_names(*(s for s in selected if not isinstance(s, _DEFINITIONS)))
    initializers = {
        node.name
        for node in statements
        if isinstance(node, ast.FunctionDef)
        and node not in selected
        and _get_modified_names(node) & variables & _get_global_names(ast.unparse(node))
    }
    selected = _select_dependencies(statements, names | initializers)
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call(ast.Name(name))) if name in initializers:
                selected.append(statement)
    return _format_statements(source, statements, selected)


def _select_dependencies(statements: list[ast.stmt], names: set[str]) -> list[ast.stmt]:
    """Return the statements that define or modify `names`, and recursively their dependencies."""
    selected: set[ast.stmt] = set()
    while added := [s for s in statements if s not in selected and _affects_names(s, names)]:
        selected.update(added)
        names = names.union(*(_get_global_names(ast.unparse(statement)) for statement in added))
    return [statement for statement in statements if statement in selected]


def _affects_names(statement: ast.stmt, names: set[str]) -> bool:
    match statement:
        case ast.ImportFrom("__future__") | ast.ImportFrom(names=[ast.alias("*")]):
            return True
        case ast.Import() | ast.ImportFrom() | ast.FunctionDef() | ast.ClassDef():
            return bool(_get_defined_names(statement) & names)
        case ast.Expr(ast.Call(ast.Attribute(_, "setrecursionlimit"))):
            return True
    if get_loaded_names(statement) & {"__name__", "input", "print"}:
        return False
    return bool(_get_modified_names(statement) & names)


def _get_defined_names(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _IMPORTS):
        return {(alias.asname or alias.name).partition(".")[0] for alias in statement.names}
    return {statement.name} if isinstance(statement, _DEFINITIONS) else get_stored_names(statement)


def _get_modified_names(statement: ast.stmt) -> set[str]:
    """Return `x` for `x = 1`, `x[0] = 1`, `x.append(1)` and an import of `x`."""
    names = get_stored_names(statement)
    for node in ast.walk(statement):
        match node:
            case ast.Subscript(owner, _, ast.Store()) | ast.Attribute(owner, _, ast.Store()):
                names |= get_loaded_names(owner)
            case ast.Expr(ast.Call(ast.Attribute(owner))):
                names |= get_loaded_names(owner)
            case ast.Import() | ast.ImportFrom():
                names |= _get_defined_names(node)
    return names


def _get_global_names(source: str) -> set[str]:
    """Return the global names that any scope of `source` uses, including its annotations."""
    names, tables = set(), [symtable.symtable(source, "<program>", "exec")]
    for table in tables:
        tables += table.get_children()
        names |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return names


def _format_statements(source: str, statements: list[ast.stmt], selected: list[ast.stmt]) -> str:
    """Return the lines of the `selected` statements, each with the comments that precede it."""
    lines, start, parts = source.split("\n"), 0, []
    for statement in statements:
        end = statement.end_lineno or start
        if statement in selected:
            shares_line = any(other.col_offset and other.lineno == end for other in statements)
            parts += [ast.unparse(statement)] if shares_line else lines[start:end]
        start = end
    return "\n".join(parts).strip()


def _add_dependencies(code: str, source: str, required_names: set[str]) -> str:
    """Add the statements of `source` that define `required_names` or a name that `code` lacks."""
    defined_names = set().union(*map(_get_defined_names, ast.parse(code).body))
    statements = ast.parse(source).body
    candidates = [node for node in statements if not _is_redefined(node, defined_names)]
    selected = _select_dependencies(candidates, _get_undefined_names(code) | required_names)
    return _insert_preamble(code, _format_statements(source, statements, selected))


def _is_redefined(statement: ast.stmt, names: set[str]) -> bool:
    return isinstance(statement, _DEFINITIONS) and statement.name in names


def _add_missing_imports(code: str) -> str:
    """Add the imports of allowed modules, which models often omit."""
    names = _get_undefined_names(code)
    lines = [f"import {name}" for name in sorted(names & ALLOWED_MODULES.keys())]
    for module in ("collections", "typing"):
        if members := names & ALLOWED_MODULES[module].keys():
            lines.append(f"from {module} import {', '.join(sorted(members))}")
            names -= members
    return _insert_preamble(code, "\n".join(lines))


def _get_undefined_names(code: str) -> set[str]:
    return _get_global_names(code).difference(*map(_get_defined_names, ast.parse(code).body))


def _insert_preamble(code: str, preamble: str) -> str:
    """Insert `preamble` at the start of `code`, but after any `__future__` import."""
    index = max((m.end() for m in re.finditer(r"(?m)^from __future__ .*\n", code)), default=0)
    return f"{code[:index]}{preamble}\n\n\n{code[index:].lstrip()}" if preamble else code


# Tests


def _flatten_tests(statements: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Inline test functions and a `__main__` block. Omit solutions and unavailable imports."""
    for statement in statements:
        match statement:
            case ast.FunctionDef(name) | ast.ClassDef(name) if name.startswith(_TEST_PREFIXES):
                for assignments in _list_parameter_assignments(statement.decorator_list):
                    yield from (*assignments, *_flatten_tests(statement.body))
            case ast.If(ast.Compare(ast.Name("__name__"))):
                yield from _flatten_tests(statement.body)
            case ast.ImportFrom(module) | ast.Import([ast.alias(module), *_]):
                if module in ALLOWED_MODULES and module != "__future__":
                    yield statement
            case ast.FunctionDef() | ast.ClassDef() | ast.Expr(ast.Call(ast.Name("print"))):
                pass
            case _:
                yield statement


def _list_parameter_assignments(decorators: list[ast.expr]) -> list[list[ast.stmt]]:
    """Return the assignment for each case of `pytest.mark.parametrize`, or one empty list."""
    match decorators:
        case [ast.Call(ast.Attribute(_, "parametrize"), [names, ast.List(cases)])]:
            target = ", ".join(re.findall(r"\w+", ast.unparse(names)))
            return [ast.parse(f"{target} = {ast.unparse(case)}").body for case in cases]
    return [[]]


def _rename_tested_function(statements: list[ast.stmt], function_name: str) -> None:
    """If `function_name` is not used, the most frequently called unknown name stands for it."""
    nodes = [node for statement in statements for node in ast.walk(statement)]
    if function_name not in get_loaded_names(*statements):
        for node in nodes:
            match node:
                case ast.Call(ast.Attribute(_, name)) if name == function_name:  # `Solution().f()`
                    node.func = ast.Name(CANDIDATE_NAME)
    if not {function_name, CANDIDATE_NAME} & get_loaded_names(*statements):
        known_names = set(dir(builtins)).union(*map(_get_defined_names, statements))
        callees = (node.func for node in nodes if isinstance(node, ast.Call))
        counts = Counter(
            f.id for f in callees if isinstance(f, ast.Name) and f.id not in known_names
        )
        function_name = max(counts, key=counts.__getitem__, default=function_name)
    for node in nodes:
        if isinstance(node, ast.Name) and node.id == function_name:
            node.id = CANDIDATE_NAME


def _select_setup(setup: list[ast.stmt], assertion: ast.stmt) -> list[ast.stmt]:
    """Return the statements of `setup` that bind or may modify a name that `assertion` needs."""
    names = get_loaded_names(assertion)
    variables = get_stored_names(*setup)
    selected: list[ast.stmt] = []
    for statement in reversed(setup):
        loaded_names = get_loaded_names(statement)
        is_call = isinstance(statement, ast.Expr) and loaded_names & names & variables
        if is_call or _get_modified_names(statement) & names:
            selected.insert(0, statement)
            if isinstance(statement, ast.Assign):
                names -= get_stored_names(statement)
            names |= loaded_names
    return selected
