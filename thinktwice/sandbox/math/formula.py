"""A small recursive-descent parser from one formula to SymPy. Nothing is ever passed to `eval`."""

import re
from collections.abc import Callable, Mapping
from fractions import Fraction

import sympy

from thinktwice.sandbox.math.equations import WORD_PATTERN
from thinktwice.sandbox.wire import SandboxError

MAX_POWER_BITS = 100_000

_TOKEN = re.compile(rf"( *)((?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|{WORD_PATTERN}|//|\S)")
_QUALIFIER_WORD = re.compile(r"\b(if|than|twice|half|less|more|fewer)\b")
_HALF = sympy.Rational(1, 2)


def _compute_quotient(dividend: sympy.Expr, divisor: sympy.Expr) -> sympy.Expr:
    if divisor == 0:  # SymPy would return complex infinity
        raise ZeroDivisionError
    return dividend / divisor


def _raise_to_power(base: sympy.Expr, exponent: sympy.Expr) -> sympy.Expr:
    if base.is_Rational and exponent.is_Rational:
        if abs(exponent) * ((abs(base.p) * base.q).bit_length() - 1) > MAX_POWER_BITS:
            raise SandboxError(f"a power has too many digits: the limit is {MAX_POWER_BITS:,} bits")
        if exponent < 0:
            return _compute_quotient(1, base**-exponent)
    return base**exponent


def _round_value(value: sympy.Expr, digits: sympy.Expr = sympy.S.Zero) -> sympy.Expr:
    if value.is_Rational and digits.is_Integer:  # round half to even, as in Python
        return sympy.Rational(round(Fraction(value), int(digits)))
    scale = 10**digits
    return sympy.floor(value * scale + _HALF) / scale


_FUNCTIONS: dict[str, Callable[..., sympy.Expr]] = {
    "abs": sympy.Abs,
    "ceil": sympy.ceiling,
    "ceiling": sympy.ceiling,
    "floor": sympy.floor,
    "int": lambda value: sympy.sign(value) * sympy.floor(abs(value)),
    "max": sympy.Max,
    "min": sympy.Min,
    "round": _round_value,
    "sqrt": lambda value: sympy.sqrt(value),
}


class FormulaParser:
    """Parses the formula at the start of `text`, skipping units and trailing prose.

    Args:
        text: One side of an equation.
        variables: The template's variables, as numbers or as symbols.
        resolve_name: Returns the value of an intermediate quantity, or None for an unknown name.
        true_division: Whether to evaluate `//` as `/`.
    """

    def __init__(
        self,
        text: str,
        variables: Mapping[str, sympy.Expr],
        resolve_name: Callable[[str], sympy.Expr | None],
        true_division: bool,
    ) -> None:
        self.variables, self.resolve_name, self.true_division = (
            variables,
            resolve_name,
            true_division,
        )
        self.text, self.position = text.strip(), 0
        matches = _TOKEN.findall(self.text)
        self.has_leading_space = [bool(space) for space, _ in matches] + [True] * 2
        self.tokens: list[str] = [token for _, token in matches]

    def parse_formula(self) -> sympy.Expr:
        """Return the formula's value, or raise `SandboxError` if it cannot be parsed."""
        value = self._parse_sum()
        ends_in_prose = (
            _is_word(self._peek_token(-1)) and self._peek_token(-1) not in self.variables
        )
        if self._peek_token() not in ("", "'") and not ends_in_prose:
            raise self._make_parse_error()
        return value

    def _parse_sum(self) -> sympy.Expr:
        value = self._parse_product()
        while sign := self._consume_token("+", "-"):
            value = value + self._parse_product() if sign == "+" else value - self._parse_product()
        return value

    def _parse_product(self) -> sympy.Expr:
        value = self._parse_factor()
        while True:
            had_units = self._skip_units()
            if (
                had_units
                and self._peek_token() in self.variables
                and _QUALIFIER_WORD.search(self.text)
            ):
                raise self._make_parse_error()
            operator = self._consume_token("*", "/", "//", "%")
            if not operator and (had_units or not _starts_operand(self._peek_token())):
                return value
            if not operator and _is_number(self._peek_token()) and self._peek_token(-1) != ")":
                raise self._make_parse_error()
            operand = self._parse_factor()
            if operator in ("", "*"):
                value *= operand
            elif operator == "%":
                value -= operand * sympy.floor(_compute_quotient(value, operand))
            else:
                value = _compute_quotient(value, operand)
                if operator == "//" and not self.true_division:
                    value = sympy.floor(value)

    def _parse_factor(self) -> sympy.Expr:
        if sign := self._consume_token("+", "-"):
            return self._parse_factor() if sign == "+" else -self._parse_factor()
        *factors, value = self._parse_operand()  # in AB^2, only B is squared
        if self._peek_token() == "%" and not self._is_remainder():
            self.position += 1
            value /= 100
        if self._consume_token("^"):
            value = _raise_to_power(value, self._parse_factor())
        return sympy.Mul(*factors, value)

    def _parse_operand(self) -> list[sympy.Expr]:
        token = self._peek_token()
        if token == "(":
            return [self._parse_group()]
        if _is_number(token):
            self.position += 1
            return [sympy.Rational(Fraction(token))]
        if not _is_word(token):
            raise self._make_parse_error()
        if self._peek_token(1) == "(" and token == "frac":
            self.position += 1
            return [_compute_quotient(self._parse_group(), self._parse_group())]
        if self._peek_token(1) == "(" and token.lower() in _FUNCTIONS:
            self.position += 1
            try:
                return [_FUNCTIONS[token.lower()](*self._parse_arguments())]
            except TypeError, ValueError:
                raise self._make_parse_error() from None
        return self._parse_name()

    def _parse_name(self) -> list[sympy.Expr]:
        """Parse the longest defined name, or else a product of variables such as `AB`."""
        word, length = self._peek_token(), 1
        while _is_word(self._peek_token(length)) or self._peek_token(length).isdigit():
            length += 1
        min_length = 2 if word in self.variables else 1
        for end in range(self.position + length, self.position + min_length - 1, -1):
            value = self.resolve_name(" ".join(self.tokens[self.position : end]))
            if value is not None:
                self.position = end
                return [value]
        self.position += 1
        if word in ("pi", "π"):
            return [sympy.pi]
        case_swapped_variables = {name.swapcase(): value for name, value in self.variables.items()}
        names = re.findall(r"[A-Z]\d*|.", word.replace("_", ""))
        if word in self.variables or word in case_swapped_variables:
            return [{**case_swapped_variables, **self.variables}[word]]
        factors = [
            self.variables[part] if part in self.variables else self.resolve_name(part)
            for part in names
        ]
        if word.isupper() and all(factor is not None for factor in factors):
            return factors
        raise SandboxError(f"the algebra uses an unknown name: {word}")

    def _parse_group(self) -> sympy.Expr:
        first, *others = self._parse_arguments()
        if others:
            raise self._make_parse_error()
        return first

    def _parse_arguments(self) -> list[sympy.Expr]:
        arguments: list[sympy.Expr] = []
        while self._consume_token("," if arguments else "("):
            arguments.append(self._parse_sum())
        if not arguments or not self._consume_token(")"):
            raise self._make_parse_error()
        return arguments

    def _skip_units(self) -> bool:
        """Skip `dollars`, `miles/hour` and `(in total)`, and return whether any were skipped."""
        start = self.position
        while True:
            if self._is_prose(0):
                self.position += 1
            elif self.position > start and self._peek_token() == "/" and self._is_unknown_prose(1):
                self.position += 2
            elif length := self._get_parenthetical_length():
                self.position += length
            else:
                return self.position > start

    def _get_parenthetical_length(self) -> int:
        remaining_tokens = self.tokens[self.position :]
        if (
            self._peek_token() != "("
            or not self.has_leading_space[self.position]
            or ")" not in remaining_tokens
        ):
            return 0
        inner_tokens = remaining_tokens[1 : remaining_tokens.index(")")]
        is_prose = any(self._is_prose(1 + offset) for offset in range(len(inner_tokens)))
        is_formula = {*"+-*/("} & {*inner_tokens} or self.resolve_name(
            " ".join(inner_tokens)
        ) is not None
        return len(inner_tokens) + 2 if is_prose and not is_formula else 0

    def _is_prose(self, offset: int) -> bool:
        word, next_token = self._peek_token(offset), self._peek_token(offset + 1)
        is_call = next_token == "(" and word.lower() in ("frac", *_FUNCTIONS)
        if not _is_word(word) or is_call or word in ("pi", "π") or "_" in word:
            return False
        if len(word) == 1:
            return word == "a" and _is_word(next_token)
        return word == "USD" or not word.isupper()

    def _is_unknown_prose(self, offset: int) -> bool:
        word = self._peek_token(offset)
        starts_phrase = _is_word(self._peek_token(offset + 1))
        is_lone_word = _is_word(word) and word.islower() and not starts_phrase
        return (
            is_lone_word and self._peek_token(offset + 1) != "(" and self.resolve_name(word) is None
        )

    def _is_remainder(self) -> bool:
        """`A % B` and `A%B` are remainders, while `A% B` and `A% * B` are percentages."""
        evenly_spaced = (
            self.has_leading_space[self.position] == self.has_leading_space[self.position + 1]
        )
        return evenly_spaced and _starts_operand(self._peek_token(1)) and not self._is_prose(1)

    def _peek_token(self, offset: int = 0) -> str:
        index = self.position + offset
        return self.tokens[index] if index < len(self.tokens) else ""

    def _consume_token(self, *expected: str) -> str:
        token = self._peek_token() if self._peek_token() in expected else ""
        self.position += bool(token)
        return token

    def _make_parse_error(self) -> SandboxError:
        return SandboxError(f"the algebra cannot be parsed: {self.text}")


def _is_word(token: str) -> bool:
    return bool(re.match(WORD_PATTERN, token))


def _is_number(token: str) -> bool:
    return bool(re.match(r"\.?\d", token))


def _starts_operand(token: str) -> bool:
    return token == "(" or _is_word(token) or _is_number(token)
