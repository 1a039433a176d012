"""Decide whether answers agree: by value, by a judge model, or by the user's function."""

import logging
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any, Literal

import dspy

from thinktwice.backends import format_error, is_fatal, load_lm_if_named
from thinktwice.core.budget import BudgetExceededError, run_blocking
from thinktwice.core.chain import Chain
from thinktwice.core.context import open_sample_context
from thinktwice.core.event_loop import gather_or_cancel
from thinktwice.core.values import format_answer
from thinktwice.metrics import same_answer
from thinktwice.reasoning import BoundPredictor, request_answer
from thinktwice.serialization.config import Construction
from thinktwice.signatures.annotations import get_choices
from thinktwice.signatures.task import Task
from thinktwice.voting.text import is_same_text_answer
from thinktwice.voting.verification import have_equal_keys

logger = logging.getLogger(__name__)

JUDGE_INSTRUCTIONS = (
    "Give the number of the earlier answer that means the same as the new answer, or 0 if none "
    "does. Wording does not matter. Another number, name or verdict is another answer."
)
_NONBLOCKING_TYPES = {type(None), bool, int, float, Fraction, Decimal, str}
_PROGRAMMING_ERRORS = (TypeError, AttributeError, NameError)


class Judge:
    """For `same=`: a model compares each new answer with all earlier ones, in one short call.

    Args:
        lm: The judge model, or its name. By default, the model of the vote.

    Example:
        ```python
        SelfConsistency("question -> answer", same=Judge("my-profile"))
        ```
    """

    def __init__(self, lm: dspy.BaseLM | str | None = None) -> None:
        self.lm = load_lm_if_named(lm)
        self._construction = Construction((self.lm,), {})

    async def compare_answers(
        self, question: str, earlier_answers: Sequence[Any], new_answer: Any
    ) -> list[bool]:
        """Return whether each of `earlier_answers` to `question` means the same as `new_answer`."""
        numbered = dict(enumerate(map(format_answer, earlier_answers), start=1))
        signature = dspy.Signature(
            "question, earlier_answers, new_answer -> answer", JUDGE_INSTRUCTIONS
        )
        task = Task(signature.with_updated_fields("answer", Literal[(0, *numbered)]))
        inputs = {
            "question": question,
            "earlier_answers": "".join(f"\n{number}. {text}" for number, text in numbered.items()),
            "new_answer": format_answer(new_answer),
        }
        chain = Chain()
        with open_sample_context("judge", 0):
            predictor = BoundPredictor(task.make_predictor("reasoning"), inputs, lm=self.lm)
            await request_answer(task, predictor, chain)
        return [chain.answer == number for number in numbered]


Same = Callable[[Any, Any], bool] | Judge


class AnswerComparator:
    """Compares the answers of one vote, and caches the result for each pair of chains.

    Args:
        question: The question, which a text answer may restate.
        same: A function of two answers, or a `Judge`. By default, values are compared.
    """

    def __init__(self, question: str = "", same: Same = same_answer) -> None:
        self.question, self._same = question, same
        self.uses_judge = isinstance(same, Judge)
        self._cache: dict[tuple[Chain, Chain], bool] = {}

    async def find_group(self, chain: Chain, groups: list[list[Chain]]) -> list[Chain] | None:
        """Return the first of `groups` that `chain` agrees with, or None."""
        if self._same is not same_answer:
            return await self._find_group_with_custom_test(chain, groups)
        # Equality of texts and of rounded numbers is not transitive, so every member must agree.
        is_transitive = type(chain.answer) is str and not has_text_answer(chain)
        for group in groups:
            members = {} if is_transitive else {format_answer(m.answer): m for m in group}
            for member in members.values() or group[:1]:
                if not await self.compare_chains(member, chain):
                    break
            else:
                return group
        return None

    async def compare_chains(self, a: Chain, b: Chain) -> bool:
        """Return whether the answers of `a` and `b` have the same value."""
        if (a, b) not in self._cache:
            self._cache[a, b] = await self._compare_values(a, b)
        return self._cache[a, b]

    async def _compare_values(self, a: Chain, b: Chain) -> bool:
        if a.is_label and b.is_label:
            return bool(a.answer == b.answer)
        args = (a.answer, b.answer, None, self.question)
        if {type(a.answer), type(b.answer)} <= _NONBLOCKING_TYPES:
            return is_same_value(*args) or _is_rounded(a, b) or _is_rounded(b, a)
        try:
            return await run_blocking(is_same_value, *args)  # `Math` is compared in the sandbox.
        except BudgetExceededError:
            return bool(a.answer == b.answer)

    async def _find_group_with_custom_test(
        self, chain: Chain, groups: list[list[Chain]]
    ) -> list[Chain] | None:
        for group in groups:
            if any(member.answer == chain.answer for member in group):
                return group
        if uncompared := [group[0] for group in groups if (group[0], chain) not in self._cache]:
            matches = await self._compare_with_fallback(uncompared, chain)
            for other, is_match in zip(uncompared, matches, strict=True):
                self._cache[other, chain] = is_match
        return next((group for group in groups if self._cache[group[0], chain]), None)

    async def _compare_with_fallback(self, others: list[Chain], chain: Chain) -> Sequence[bool]:
        """Call `same`. If it fails, compare by value, so that the chains are not wasted."""
        answers = [other.answer for other in others]
        try:
            with dspy.context(trace=None):
                if isinstance(self._same, Judge):
                    return await self._same.compare_answers(self.question, answers, chain.answer)
                return await gather_or_cancel(
                    run_blocking(self._same, answer, chain.answer) for answer in answers
                )
        except Exception as error:
            if is_fatal(error) or isinstance(error, _PROGRAMMING_ERRORS):
                raise
            if not isinstance(error, BudgetExceededError):
                logger.warning(
                    "same= failed, so the default test was used: %s", format_error(error)
                )
            return [await self._compare_values(other, chain) for other in others]


class KeyComparator(AnswerComparator):
    """Compares chains by the keys that a `ChainChecker` has recorded, and not by their answers."""

    async def find_group(self, chain: Chain, groups: list[list[Chain]]) -> list[Chain] | None:
        """Return the first of `groups` whose key equals that of `chain`, or None."""
        for group in groups:
            if await self.compare_chains(group[0], chain):
                return group
        return None

    async def _compare_values(self, a: Chain, b: Chain) -> bool:
        return have_equal_keys(a, b)


def is_same_value(a: Any, b: Any, annotation: Any, question: str = "") -> bool:
    """Return whether `a` and `b`, of type `annotation` if known, answer `question` identically."""
    if a is None or b is None:
        return a is b
    if type(a) is type(b) is str:
        return is_same_text_answer(a, b, question) if is_text(a, annotation) else a == b
    return bool(a == b) if isinstance(a, dspy.Type) else same_answer(a, b)


def is_text(value: Any, annotation: Any) -> bool:
    """Return whether `value` is a string and not a label. `annotation` is None if unknown."""
    return type(value) is str and not get_choices(annotation)


def has_text_answer(chain: Chain) -> bool:
    """Return whether the answer of `chain` is a string and not a label."""
    return type(chain.answer) is str and not chain.is_label


def is_computed(chain: Chain) -> bool:
    """Return whether the answer of `chain` is the output of a program."""
    return "code" in chain.flatten_details()


def _is_rounded(written: Chain, computed: Chain) -> bool:
    """Return whether `written` equals a program's result, up to float noise or rounding."""
    numbers = (written.answer, computed.answer)
    if not is_computed(computed) or {*map(type, numbers)} - {float, Decimal}:
        return False
    rounded, result = (Decimal(format_answer(number)) for number in numbers)
    error = abs(rounded - result)
    if error <= min(abs(result) / 10**9, Decimal("1e-6")):
        return True
    decimals = -int(rounded.normalize().as_tuple().exponent)
    tolerance = abs(result) * Decimal("0.02" if decimals > 1 else "0.002")
    max_error = min(Decimal(10) ** -decimals / 2, tolerance)
    return not is_computed(written) and decimals > 0 and error <= max_error
