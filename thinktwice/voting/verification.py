"""Run a vote's `verifier` and `key` on its chains, and record the results on each chain."""

import asyncio
import inspect
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any

import dspy
import numpy as np
from pydantic import Field

from thinktwice.backends import format_error, is_fatal
from thinktwice.core.budget import GRACE_SECONDS, BudgetExceededError, get_budget_tracker
from thinktwice.core.chain import Chain, ChainStatus, Details, DetailsContainer
from thinktwice.core.context import get_run_context, update_run_context
from thinktwice.core.errors import ConfigError, VerifierError
from thinktwice.core.result import MethodResult
from thinktwice.core.threads import await_on_callers_loop, run_in_new_thread
from thinktwice.reasoning import Method, call_module, convert_to_chain, get_own_signature
from thinktwice.sandbox import SandboxError
from thinktwice.signatures.task import list_required_inputs

logger = logging.getLogger(__name__)

Check = Callable[[dict[str, Any], dspy.Prediction], Any]
"""A `verifier` or a `key`: a sync or async function of the inputs and one sample's prediction."""
Timeout = Annotated[float, Field(strict=True, gt=0)]

DEFAULT_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class VerdictDetails(Details):
    """Whether the answer passed `verifier`. `verifier_score` is None if it gave no verdict."""

    verified: bool
    verifier_score: float | None


@dataclass(frozen=True)
class CheckOutcome(Details):
    """The private results of `verifier` and `key` for one answer. They appear in no JSON."""

    score: float | None = None
    key: Any = None
    error: str | None = None
    cause: BaseException | None = None

    def to_dict(self) -> dict[str, Any]:
        return {}


@dataclass
class _CacheEntry:
    values: dict[str, Any]
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    outcome: CheckOutcome | None = None


class ChainChecker:
    """Runs `verifier`, and then `key` if that passes, once for each distinct answer of a call.

    Args:
        inputs: The inputs of the call.
        verifier: Returns a verdict or a score from 0 to 1, or None to pass every answer.
        key: Returns the value by which answers are compared, or None for no keys.
        timeout: The seconds allowed for each run. By default, 60 for a function and no limit
            for a DSPy module, whose requests have their own timeouts.
        checked_chains: Chains that an earlier checker of the same call has checked.
    """

    def __init__(
        self,
        inputs: dict[str, Any],
        verifier: Check | None,
        key: Check | None,
        timeout: float | None = None,
        checked_chains: Iterable[Chain] = (),
    ) -> None:
        self._inputs, self._verifier, self._key, self._timeout = inputs, verifier, key, timeout
        self._vote_sample = get_run_context().sample
        self._reads_reasoning = any(map(_reads_reasoning, (verifier, key)))
        self._entries: dict[str, list[_CacheEntry]] = {}
        for chain in checked_chains:
            if outcome := chain.get_details(CheckOutcome):
                self._get_entry(chain).outcome = outcome

    async def check_chain(self, chain: Chain) -> Chain:
        """Record the verdict and the key on `chain`, and return it."""
        if not chain.answered or (self._verifier is None and self._key is None):
            return chain
        entry = self._get_entry(chain)
        async with entry.lock:
            entry.outcome = outcome = entry.outcome or await self._compute_outcome(chain)
        chain.set_details(outcome)
        if self._verifier is not None:
            is_verified = outcome.score == 1 and not outcome.error
            chain.set_details(VerdictDetails(is_verified, outcome.score))
        if outcome.error:
            chain.error = outcome.error
            if outcome.score is None:
                chain.status, chain.failure = ChainStatus.FAILED, VerifierError(outcome.error)
                chain.failure.__cause__ = outcome.cause
            elif outcome.score == 1:  # A missing key, as for a failed query, is the model's error.
                chain.set_answer(None)
        return chain

    def _get_entry(self, chain: Chain) -> _CacheEntry:
        """Both tests are required: `1 == True`, and a `repr` may omit values."""
        values = {"reasoning": chain.reasoning, **chain.outputs}
        if not (self._reads_reasoning or "reasoning" in chain.voted):
            del values["reasoning"]
        entries = self._entries.setdefault(repr(values), [])
        for entry in entries:
            with suppress(ValueError):  # The comparison of arrays has no truth value.
                if entry.values == values:
                    return entry
        entries.append(_CacheEntry(values))
        return entries[-1]

    async def _compute_outcome(self, chain: Chain) -> CheckOutcome:
        """If the budget does not allow a step, the outcome has neither its value nor an error."""
        name, key, cause = "verifier", None, None
        score = 1.0 if self._verifier is None else None
        try:
            if self._verifier is not None:
                score = _parse_verdict(await self._run_check(self._verifier, chain))
            if self._key is not None and score == 1:
                name = "key"
                key = _validate_key(await self._run_check(self._key, chain))
            return CheckOutcome(score, key)
        except BudgetExceededError:
            return CheckOutcome(score)
        except _NoResultError as error:
            message = f"{name} {error}"
        except (Exception, SystemExit) as error:
            if is_fatal(error):
                raise
            message, cause = f"{name} raised {type(error).__name__}: {format_error(error)}", error
            if score is None and isinstance(error, SandboxError):  # The answer's own code failed.
                score = 0.0
        logger.log(logging.WARNING if score is None else logging.INFO, "%s", message)
        return CheckOutcome(score, None, message, cause)

    async def _run_check(self, check: Any, chain: Chain) -> Any:
        default_seconds = math.inf if isinstance(check, dspy.Module) else DEFAULT_TIMEOUT_SECONDS
        seconds = self._timeout or default_seconds
        outputs = MethodResult.from_chain(chain).get_outputs()
        prediction = dspy.Prediction(**{"reasoning": chain.reasoning, **outputs})
        timeout = asyncio.timeout(seconds)
        # A model request must not have the temperature or cache key of the sample that came first.
        with dspy.context(trace=None), update_run_context(sample=self._vote_sample):
            try:
                async with get_budget_tracker().enforce_deadline(GRACE_SECONDS), timeout:
                    return await _call_check(check, dict(self._inputs), prediction, seconds)
            except TimeoutError:
                if not timeout.expired():
                    raise
        raise _NoResultError(f"did not return within verifier_timeout={seconds:g} seconds.")


class _NoResultError(Exception):
    """Its message completes a sentence whose subject is "verifier" or "key"."""


def is_rejected(item: DetailsContainer) -> bool:
    """Return whether `item`, a chain or a result, has an answer that did not pass a verifier."""
    verdict = item.get_details(VerdictDetails)
    return verdict is not None and not verdict.verified


def validate_check(name: str, check: Check | None) -> None:
    """Raise `ConfigError` if `check`, the parameter `name`, cannot take its two arguments."""
    if check is None or isinstance(check, dspy.Module):
        return
    try:
        with suppress(ValueError):  # Some built-in functions have no signature.
            inspect.signature(check).bind("inputs", "prediction")
    except TypeError:
        message = f"{name} must take two arguments, (inputs, prediction); got {name}={check!r}."
        raise ConfigError(message) from None


async def _call_check(
    check: Any, inputs: dict[str, Any], prediction: dspy.Prediction, seconds: float
) -> Any:
    if isinstance(check, dspy.Module):
        if _has_verify_method(check):
            return await check.verify(inputs, prediction)
        if signature := _get_signature(check):
            return await _call_with_signature(check, signature, inputs | dict(prediction.items()))
        if not hasattr(type(check), "forward"):
            check = check.acall
    value = await run_in_new_thread(lambda: check(inputs, prediction))
    if not inspect.isawaitable(value):
        return value
    # Cancellation does not reach a loop in another thread, so that loop has the timeout too.
    return await await_on_callers_loop(lambda: asyncio.wait_for(value, seconds), run_in_new_thread)


async def _call_with_signature(
    module: dspy.Module, signature: type[dspy.Signature], values: dict[str, Any]
) -> Any:
    """Pass `module` those of `values` that `signature` names, and return its answer."""
    if missing := [name for name in list_required_inputs(signature) if name not in values]:
        raise ConfigError(
            f"{type(module).__name__} takes the input {missing[0]!r}, which is neither an input "
            f"nor an output of the vote. Rename it to one of {', '.join(values)}."
        )
    inputs = {name: value for name, value in values.items() if name in signature.input_fields}
    fields = ["score"] if "score" in signature.output_fields else None
    return convert_to_chain(await call_module(module, inputs), {}, fields).answer


def _has_verify_method(module: dspy.Module) -> bool:
    """Only a `Method`, such as `Discriminator`, is written to run on the shared event loop."""
    return isinstance(module, Method) and hasattr(type(module), "verify")


def _get_signature(check: Any) -> type[dspy.Signature] | None:
    """A vote and a cascade have a `signature` property."""
    composed_signature = getattr(check, "signature", None) if isinstance(check, Method) else None
    return get_own_signature(check) or composed_signature


def _reads_reasoning(check: Any) -> bool:
    if not isinstance(check, dspy.Module):
        return False
    signature = _get_signature(check)
    return _has_verify_method(check) or bool(signature and "reasoning" in signature.input_fields)


def _parse_verdict(verdict: Any) -> float:
    """Return the score of `verdict`, rounded so that a sum such as ten times 0.1 passes."""
    value, score = getattr(verdict, "score", verdict), math.inf
    if value is None or hasattr(value, "__float__"):
        with suppress(TypeError, ValueError):  # An array, or a prediction without a score.
            score = math.nan if value is None else round(float(value), 9)
    if math.isnan(score):
        raise _NoResultError(f"returned {value}, and not a verdict or a score from 0 to 1.")
    if not 0 <= score <= 1:
        raise ConfigError(
            f"verifier must return True, False or a score from 0 to 1, not {verdict!r:.80}. "
            "Compare it with a threshold, or pass an unbounded score as weight=."
        )
    return score


def _validate_key(key: Any) -> Any:
    """Return `key` if it can be compared by value."""
    if key is None:
        raise _NoResultError("returned None.")
    if isinstance(key, Iterator) or not isinstance(key == key, bool | np.bool_):
        raise _make_key_error(key)
    return key


def _make_key_error(key: Any) -> ConfigError:
    return ConfigError(
        f"key must return a value for which == gives True or False, not {key!r:.80}. "
        "Convert an iterator with list(), and an array with tolist()."
    )


def have_equal_keys(a: Chain, b: Chain) -> bool:
    """Return whether `a` and `b` have equal keys, or identical outputs if either has no key."""
    first, second = a.get_details(CheckOutcome), b.get_details(CheckOutcome)
    if first is second or not (first and second and first.key is not None):
        return first is second
    try:
        return bool(first.key == second.key)
    except ValueError:  # It contains an array.
        raise _make_key_error(first.key) from None
