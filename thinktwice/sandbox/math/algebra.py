"""Evaluate MathPrompter's algebra: select the answer's equation and resolve its names."""

import re
from collections.abc import Mapping
from fractions import Fraction
from functools import partial

import sympy

from thinktwice.sandbox.math.equations import (
    ANSWER_LABEL,
    Equation,
    find_equations,
    normalize_label,
)
from thinktwice.sandbox.math.formula import FormulaParser
from thinktwice.sandbox.python.exact import convert_to_fraction
from thinktwice.sandbox.wire import SandboxError


def evaluate_algebra(text: str, values: dict[str, Fraction], true_division: bool) -> Fraction:
    """Implement `api.evaluate_algebra`."""
    # Substitute while parsing: with symbols, (A - B)/(A - B) would hide its division by zero.
    numbers = {name: sympy.Rational(value) for name, value in values.items()}
    result = _EquationSystem(text, numbers, true_division).resolve_answer()
    if not result.is_real:
        raise SandboxError(f"the result is not a real number: {result}")
    return convert_to_fraction(
        Fraction(result.p, result.q) if result.is_Rational else float(result)
    )


def read_algebra(text: str, names: list[str]) -> str:
    """Implement `api.read_algebra`."""
    return str(
        _EquationSystem(text, {name: sympy.Symbol(name) for name in names}, False).resolve_answer()
    )


class _EquationSystem:
    def __init__(self, text: str, variables: Mapping[str, sympy.Expr], true_division: bool) -> None:
        self.equations = [
            equation for equation in find_equations(text, variables) if equation.labels
        ]
        self.variables, self.true_division = variables, true_division

    def resolve_answer(self) -> sympy.Expr:
        """Return the quantity labelled as the answer, or else the last one defined."""
        for label in (ANSWER_LABEL, *(last.labels[0] for last in self.equations[-1:])):
            if (value := self._resolve_name(self.equations, label)) is not None:
                return value
        raise SandboxError("the algebra cannot be parsed: it has no `Answer = ...`")

    def _resolve_name(self, equations: list[Equation], words: str) -> sympy.Expr | None:
        """Return the value of `cost` from `cost = ...`, or else from `So the total cost = ...`."""
        target_label = normalize_label(words).removeprefix("the ")
        exact_matches = [equation for equation in equations if target_label in equation.labels]
        suffix_matches = [
            equation
            for equation in equations
            if any(f" {label}".endswith(f" {target_label}") for label in equation.labels)
        ]
        matches = (
            suffix_matches if target_label == ANSWER_LABEL else exact_matches or suffix_matches
        )
        return self._parse_latest_definition(matches, equations) if matches else None

    def _parse_latest_definition(
        self, matches: list[Equation], equations: list[Equation]
    ) -> sympy.Expr:
        """Return the last parsable definition, preferring algebra to numeric examples."""
        formulas = [
            (equation, formula) for equation in reversed(matches) for formula in equation.formulas
        ]
        errors = []
        for equation, formula in [pair for pair in formulas if _is_algebra(*pair)] or formulas:
            # Preceding equations go last, to take precedence in `total = total - C`.
            index = equations.index(equation)
            resolve_name = partial(self._resolve_name, equations[index + 1 :] + equations[:index])
            try:
                return FormulaParser(
                    formula, self.variables, resolve_name, self.true_division
                ).parse_formula()
            except SandboxError as error:
                errors.append(error)
        raise errors[0]


def _is_algebra(equation: Equation, formula: str) -> bool:
    """False for `5 * 3` and `15 dollars`, and for the name in `A * B = Answer`."""
    names_a_quantity = re.search(
        r"(?:^|[-+*/^(\d])\s*[A-Z]+\b|(?:^|[-+*^(])\s*(?!frac)[^\W\d]", formula
    )
    return bool(names_a_quantity) and normalize_label(formula) != equation.labels[0]
