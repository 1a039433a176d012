"""The inner layer: the subset of Python that a program may use, enforced by RestrictedPython."""

import ast
import builtins
import decimal
import re
import string
import textwrap
import unicodedata  # noqa: F401  (the parser needs it for non-ASCII names, when files are denied)
from annotationlib import ForwardRef
from functools import partial
from types import CodeType, GenericAlias
from typing import Any

from RestrictedPython import RestrictingNodeTransformer, safe_builtins
from RestrictedPython.Guards import (
    guarded_iter_unpack_sequence,
    guarded_unpack_sequence,
    safer_getattr_raise,
)

from thinktwice.sandbox.python.library import ALLOWED_MODULES, MUTABLE_CONTAINERS, make_modules
from thinktwice.sandbox.wire import SandboxError

_EXTRA_BUILTINS = re.findall(
    r"\w+",
    """all any ascii bin bytearray bytes classmethod dict enumerate filter format frozenset iter
    list map max min next object property reversed set sorted staticmethod sum tuple zip
    NotImplemented RecursionError""",
)
_ALLOWED_SPECIAL_METHODS = re.compile(
    r"__(init|repr|str|hash|len|contains|eq|ne|[lg][te]|add|sub|mul)__"
)
# The names of RestrictedPython's guards and temporaries, and Python's own special names.
_RESERVED_NAME = re.compile(r"_.*[^_]_+|_tmp\d+")
_WRITABLE_TYPES = (*MUTABLE_CONTAINERS, decimal.Context, type(decimal.Context().traps))


class Program:
    """One program's global namespace and printed output, isolated from other programs."""

    def __init__(self, max_output: int, *, predefine_modules: bool = True) -> None:
        self.last_printed: tuple[Any, ...] = ()
        self._max_output = self._remaining_characters = max_output
        self.modules = make_modules()
        overrides = {"__import__": self._import_module, "print": self._capture_output}
        self.builtins = _BUILTINS | overrides
        if predefine_modules:  # Models often omit `import math`.
            self.builtins |= self.modules
        self.namespace: dict[str, Any] = {"__name__": "__main__", "__builtins__": self.builtins}

    def run_statements(self, *statements: ast.stmt) -> None:
        """Execute `statements` in this program's namespace."""
        self.run_code(_compile_restricted(ast.Module(list(statements), []), "exec"))

    def run_code(self, code: CodeType) -> None:
        """Execute the result of `compile_program` in this program's namespace."""
        exec(code, self.namespace)

    def evaluate_expression(self, expression: ast.expr) -> Any:
        """Return the value of `expression` in this program's namespace."""
        return eval(_compile_restricted(ast.Expression(expression), "eval"), self.namespace)

    def _import_module(
        self, name: str, _globals: Any, _locals: Any, from_names: Any, level: int
    ) -> Any:
        if level or name not in self.modules:
            raise ImportError(f"importing {name} is not allowed, only {', '.join(ALLOWED_MODULES)}")
        return self.modules[name if from_names else name.partition(".")[0]]

    def _capture_output(self, *values: Any, **_options: Any) -> None:
        text = " ".join(map(str, values))
        self._remaining_characters -= len(text) + 1
        if self._remaining_characters < 0:
            raise SandboxError(f"the output limit was exceeded: {self._max_output:,} characters")
        if any(character.isalnum() for character in text):
            self.last_printed = values


def parse_program(source: str) -> list[ast.stmt]:
    """Return the top-level statements of `source`, which may be indented."""
    return ast.parse(textwrap.dedent(source), "<program>").body


def compile_program(source: str) -> CodeType:
    """Compile `source` under the policy, for any number of calls to `Program.run_code`."""
    return _compile_restricted(ast.Module(parse_program(source), []), "exec")


def _compile_restricted(tree: ast.Module | ast.Expression, mode: str) -> Any:
    policy = _Policy()
    policy.visit(tree)
    if policy.errors:
        raise SandboxError(f"the program is not allowed: {policy.errors[0]}")
    return compile(tree, "<program>", mode)


class _Policy(RestrictingNodeTransformer):
    """RestrictedPython's policy, extended to allow safe constructs that models often write."""

    def check_name(self, node: Any, name: str | None, allow_magic_methods: bool = False) -> None:
        if name and _RESERVED_NAME.fullmatch(name):
            is_method = (
                allow_magic_methods and node.col_offset and _ALLOWED_SPECIAL_METHODS.fullmatch(name)
            )
            if not is_method:
                self.error(node, f'"{name}" is a reserved name.')

    def check_import_names(self, node: Any) -> Any:
        for alias in node.names:
            self.check_name(node, alias.name)
            self.check_name(node, alias.asname)
        return node

    def visit_Name(self, node: ast.Name) -> ast.Name:
        if node.id != "__name__" or not isinstance(node.ctx, ast.Load):
            self.check_name(node, node.id)
        return node

    def _allow_node(self, node: Any) -> Any:
        return self.node_contents_visit(node)

    # Their targets still pass through the name check and the write guard.
    visit_AnnAssign = visit_AugAssign = visit_Nonlocal = _allow_node

    def _visit_pattern(self, node: Any) -> Any:
        self.check_name(node, getattr(node, "name", None) or getattr(node, "rest", None))
        if getattr(node, "kwd_attrs", None):  # `case C(name=x)` reads an attribute with no guard.
            self.error(node, "Keyword patterns are not allowed.")
        return self.node_contents_visit(node)

    visit_Match = visit_match_case = visit_MatchValue = visit_MatchSingleton = _allow_node
    visit_MatchSequence = visit_MatchOr = _allow_node
    visit_MatchAs = visit_MatchStar = visit_MatchMapping = visit_MatchClass = _visit_pattern


class _Formatter(string.Formatter):
    """`str.format` without the `{0.attribute}` lookups, which would bypass the guards."""

    def get_field(self, field_name: str, args: Any, kwargs: Any) -> Any:
        if not re.fullmatch(r"\w+", field_name):
            raise SandboxError(f"the format field {{{field_name}}} is not allowed")
        return super().get_field(field_name, args, kwargs)


def _get_guarded_attribute(owner: Any, name: str) -> Any:
    if name == "format" and isinstance(owner, str):
        return partial(_Formatter().format, owner)
    # `Fraction.register` changes `isinstance` permanently; an error's `obj` may be any object.
    # `ForwardRef.evaluate` calls `eval`, and an alias forwards lookups to its class with no guard.
    if (
        (name == "register" and isinstance(owner, type))
        or (name == "obj" and isinstance(owner, AttributeError))
        or isinstance(owner, ForwardRef | GenericAlias)
        or owner is ForwardRef
    ):
        raise SandboxError(f"the attribute {name} is not allowed")
    return safer_getattr_raise(owner, name)


def _validate_writable(target: Any) -> Any:
    """Only containers, decimal contexts and the program's own objects can be changed."""
    target_type = target if isinstance(target, type) else type(target)
    if type(target) in _WRITABLE_TYPES or target_type.__module__ == "__main__":
        return target
    raise SandboxError(f"changing a {target_type.__name__} is not allowed")


def _get_guarded_type(value: Any) -> type:
    if isinstance(value, type):  # a metaclass could create classes that bypass the policy
        raise SandboxError("the type of a type is not allowed")
    return type(value)


_BUILTINS: dict[str, Any] = {
    **{name: value for name, value in safe_builtins.items() if not name.endswith("attr")},
    **{name: getattr(builtins, name) for name in _EXTRA_BUILTINS},
    "type": _get_guarded_type,
    "__metaclass__": type,
    "_apply_": lambda function, /, *args, **kwargs: function(*args, **kwargs),
    "_getattr_": _get_guarded_attribute,
    "_getitem_": lambda container, key: container[key],
    "_getiter_": lambda iterable: iterable,
    "_iter_unpack_sequence_": guarded_iter_unpack_sequence,
    "_unpack_sequence_": guarded_unpack_sequence,
    "_write_": _validate_writable,
}
