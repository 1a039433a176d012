"""Exact arithmetic for ordinary Python: 0.1 is exactly 1/10, and 1/3 is a fraction."""

import ast
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

from thinktwice.sandbox.wire import SandboxError

SIGNIFICANT_DIGITS = 12  # irrational results are rounded, so that equivalent formulas agree


class ExactNumber(Fraction):
    """A `Fraction` that also supports the indexing and formatting of `int` and `float`."""

    __slots__ = ()

    def __index__(self) -> int:
        if not self.is_integer():
            raise TypeError(f"{self} is not a whole number")
        return self.numerator

    def __format__(self, spec: str, /) -> str:
        return format(int(self) if self.is_integer() else float(self), spec)

    def __rpow__(self, base: Any, modulo: Any = None) -> Any:
        """`Fraction.__rpow__` would recurse infinitely."""
        if modulo is not None:
            return NotImplemented
        return (
            ExactNumber(base) ** self if isinstance(base, int | Fraction) else base ** float(self)
        )


def convert_to_exact(value: Any) -> Any:
    """Convert a fraction or a short decimal to `ExactNumber`; return other values unchanged."""
    if isinstance(value, float) and math.isfinite(value) and float(_round_float(value)) == value:
        return ExactNumber(repr(value))
    return ExactNumber(value) if isinstance(value, Fraction | Decimal) else value


def convert_to_fraction(result: Any) -> Fraction:
    """Return a solution's `result` as a `Fraction`, or raise `SandboxError` if it is no number."""
    if isinstance(result, float) and math.isfinite(result):
        result = _round_float(result)
    if isinstance(result, bool) or not isinstance(result, int | Fraction | Decimal):
        raise SandboxError(f"the result is not a number: {result!r}")
    return Fraction(result)


def _round_float(value: float) -> Decimal:
    return Decimal(f"{value:.{SIGNIFICANT_DIGITS}g}")


def _wrap_exact_operator(method: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: convert_to_exact(method(*operands))


_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "mod")
for _operator in ("neg", "pow", *_BINARY_OPERATORS, *(f"r{name}" for name in _BINARY_OPERATORS)):
    setattr(
        ExactNumber, f"__{_operator}__", _wrap_exact_operator(getattr(Fraction, f"__{_operator}__"))
    )

# The functions that rewritten code calls. Angle brackets avoid collisions with a program's names.
BUILTINS: dict[str, Any] = {
    "<exact>": convert_to_exact,
    "<literal>": lambda value: ExactNumber(repr(value)),
    "<operand>": lambda value: (
        ExactNumber(value) if isinstance(value, int) else convert_to_exact(value)
    ),
    "<float>": lambda value: convert_to_exact(float(value) if isinstance(value, str) else value),
    "<pow>": lambda base, exponent: base ** BUILTINS["<operand>"](exponent),
    "isinstance": lambda value, classes: (
        isinstance(value, classes)
        or (isinstance(value, ExactNumber) and issubclass(float, classes))
    ),
}


class ExactArithmetic(ast.NodeTransformer):
    """Rewrites each expression that could produce a float. The result needs `BUILTINS` to run."""

    def __init__(self, true_division: bool) -> None:
        self.true_division = true_division

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if not isinstance(node.value, float) or math.isinf(node.value):
            return node
        return _make_call("<literal>", node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.BinOp:
        self.generic_visit(node)
        node.op, node.right = self._rewrite_operation(node.op, node.right)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AugAssign:
        self.generic_visit(node)
        node.op, node.value = self._rewrite_operation(node.op, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        match node.func, node.args:
            case ast.Name("float"), [value]:
                return _make_call("<float>", value)
            case ast.Name("pow") | ast.Attribute(ast.Name("math"), "pow"), [base, exponent]:
                return _make_call("<pow>", base, exponent)
        return _make_call("<exact>", node)

    def _rewrite_operation(
        self, operator: ast.operator, operand: ast.expr
    ) -> tuple[ast.operator, ast.expr]:
        if self.true_division and isinstance(operator, ast.FloorDiv):
            operator = ast.Div()
        # One exact operand is enough to keep a quotient or a power exact.
        is_inexact = isinstance(operator, ast.Div | ast.Pow)
        return operator, _make_call("<operand>", operand) if is_inexact else operand


def _make_call(name: str, *arguments: ast.expr) -> ast.expr:
    call = ast.Call(ast.Name(name, ast.Load()), list(arguments), [])
    return ast.fix_missing_locations(ast.copy_location(call, arguments[0]))
