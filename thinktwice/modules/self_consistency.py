"""Self-Consistency: Wang et al., "Self-Consistency Improves Chain of Thought Reasoning in Language
Models" (2203.11171).

1. Build a chain-of-thought prompt. The method has no prompt of its own: it uses its solver's, by
   default Zero-shot-CoT's "Let's think step by step."
2. Sample up to 40 chains independently, at temperature 0.7.
3. Extract each chain's answer.
4. Return the answer with the most votes, or with the highest weighted score (the paper's Table 1).

| Paper                          | Here                                                           |
|--------------------------------|----------------------------------------------------------------|
| Always 40 samples              | Stops at a lead of three (two in a close vote); see `stop`     |
| Few-shot prompts               | Zero-shot, unless the solver has demos                         |
| Top-k 40 on most models        | No `top_k` unless it is set                                    |
| The text after "The answer is" | A typed answer, compared by value; records field by field      |
| Confidence is votes / samples  | (votes + 1) / (samples + 2), as a vote may stop at 3 samples   |
| One prompt                     | `MultiChainVote` samples from any DSPy modules, round-robin    |
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Unpack

import dspy

from thinktwice.backends import (
    apply_thinking_settings,
    forbid_untracked_calls,
    get_model_identity,
    is_thinking_model,
    resolve_lm,
)
from thinktwice.core.budget import Budget
from thinktwice.core.chain import Chain
from thinktwice.core.context import get_sample_context
from thinktwice.core.errors import ConfigError
from thinktwice.core.module_tree import list_predictors
from thinktwice.core.result import MethodResult
from thinktwice.metrics import same_answer
from thinktwice.modules.zero_shot_cot import ZeroShotCoT
from thinktwice.reasoning import (
    Method,
    NonNegativeFloat,
    PositiveInt,
    SettingsWithSeed,
    add_logprobs,
    convert_to_chain,
    forbid_tool_use,
    get_output_types,
    get_own_signature,
    list_tools,
    register_method,
    run_solver,
    validate_modules,
    validate_no_tools,
)
from thinktwice.signatures.task import SignatureLike, get_question
from thinktwice.voting import (
    DEFAULT_SAMPLES,
    AdaptiveAggregator,
    Aggregate,
    Aggregator,
    ChainChecker,
    Check,
    RatingAggregator,
    Same,
    Stop,
    Timeout,
    VerifiedAggregator,
    Weight,
    has_passing_sample,
    is_rejected,
    resolve_scoring,
    resolve_stopping_rule,
    run_vote,
    validate_aggregate,
    validate_check,
    validate_tool_call_majority,
)


class MultiChainVote(Method):
    """Sample chains from the solvers, round-robin and concurrently, until one answer has a lead.

    A call returns a prediction with the winning outputs, `votes`, `confidence` and `chains`.

    **Votes**

    - Every `stop` except "never" also ends an unweighted vote that the remaining samples cannot
        overturn.
    - `None` is an answer if the type allows it. A chain's 33.33 agrees with a program's 100/3, but
        not with another chain's 33.3.
    - If `same` fails, the default comparison is used. With a custom `same`, records are compared
        whole.
    - Unless `stop="never"` or `key` is set, a vote on a phrase ends undecided after 10 samples, or
        8 if no two agree. The limits are 7 and 5 for sentences, 10 and 5 for a field, and 6 for a
        list item. With `verifier`, only passing samples count.

    **Records**

    - The medoid is the sample that agrees with the most winning parts. It supplies free text, and
        replaces a merged record that fails validation. A record that no sample gave has 0 in
        `votes`, and no entry in DSPy's trace.
    - If a field has no majority, only the samples with the winning choices and booleans count, and
        a tie goes to a text that occurs in the input.
    - A list keeps the items of a majority, in their most frequent order. If that is shorter than
        every sample except a few empty ones, the medoid's list is used. Order is a voted part only
        for numbers. Tuples, and lists with positional items, are voted on by index.
    - A field is free text if two of these hold: it is mostly lower case, it has five words or more,
        and no two samples agree. An output named `answer`, a path in `fields`, code, and short
        texts that differ in their numbers never are.
    - Tool calls are one sample's. The most frequent tools win, and then each argument, numbers and
        identifiers first. Any disagreement lowers `confidence`.

    **Means and medians**

    - `mean` and `median` are floats, except for `Decimal` and `Fraction` outputs and integers above
        2⁵³. For several numbers, they and `interval` are dicts by path.
    - `interval` is None for one sample. The mean's is Student's, widened for integers so that equal
        ratings have a nonzero width. The median's is the samples' range up to eight samples, and
        covers less than 95% below six.
    - For `confidence`, a sample agrees fully at the statistic, and not at all half the scale away.
    - Labels and `None` are voted on. The chain with the winning labels and the nearest numbers
        supplies the other outputs, and enters the trace if it is within half of `interval_width`.
        Its own numbers are returned with `verifier`, or if the aggregated record fails validation.

    **Verifiers and keys**

    - Each runs once per call for each distinct set of outputs, compared exactly. `reasoning` counts
        only for a `Discriminator` or a module with that input. Runs are concurrent, in threads;
        under `acall`, an async function runs on the caller's loop. A thread that times out is
        abandoned.
    - `SandboxError` rejects the sample. Any other exception, a timeout, `None` or NaN is a failure:
        `lost` counts it, `chain.error` has the cause, and `Calibrate` counts the example as failed.
    - A module with a signature receives the inputs and outputs that it names, and its verdict is
        its `score` or else its answer. Any other module is called like a function. A verifier's
        requests count in `spent` and `budget`.
    - One passing sample has a confidence of 0.75. If none of n passes, the most frequent answer
        with the highest `verifier_score`, or one that the budget left unchecked, wins at 1 / (n +
        2). A rejected tool call raises `NoMajorityError`, even with `repeat_tools`.
    - A verified record is one sample's, never a merge. A vote whose solvers all have verifiers also
        counts only verified answers. If an output is named `verified`, read `verifier_score`.
    - `key` runs after `verifier`. Keys are compared with `==`, and need not be hashable. A sample
        whose `key` raises, times out or is None has no vote and lowers `confidence`. If that holds
        for all, the call raises `NoAnswerError`.
    - Calibrations and evaluation runs identify a function by name, so repeat them when its code
        changes.

    Args:
        solvers: The DSPy modules to sample from.
        samples: The maximum number of chains. The default is 40, or 16 on a thinking model.
        stop: The stopping rule: "lead", "quick", "beta", "never", a lead in votes, or a function
            of the leader's votes, the runner-up's votes and the sample count.
        weight: An answer's score from its chains: their number ("majority"), the "sum" or "average"
            of their likelihoods, the same per token ("normalized-sum", "normalized-average"), the
            sum of their Δ ("delta"), or the sum of a function of each chain. Every name except
            "majority" requires logprobs. A chain with a weight of 0 abstains.
        same: A function that tests two answers for equivalence, or a `Judge`. By default, values
            are compared by value, texts by their words, and records field by field.
        verifier: A function of `(inputs, prediction)`, or a DSPy module, that returns a verdict or
            a score from 0 to 1. Only samples with True or 1 vote, and `verified` is set.
        key: A function of `(inputs, prediction)`. Samples agree if its results are equal.
        verifier_timeout: The seconds allowed for each run of `verifier` or `key`. The default is
            60 for a function, and no limit for a module.
        fields: The outputs or dotted paths to vote on. The default is all outputs except
            `confidence`, `explanation`, `justification`, `rationale` and `reasoning`, which come
            from the winning chain.
        aggregate: "vote", or "mean" or "median" for numeric outputs. The prediction then has
            `mean`, `median` and `interval`, and `stop` sets the minimum number of samples.
        interval_width: The width of `interval` at which sampling stops. The default is a quarter
            of the output's range, or of the samples' magnitude if it is unbounded.
        temperature: The temperature for solvers that do not set their own. At 0, each solver gives
            one sample.
        greedy_first: Sample each solver's first chain at temperature 0.
        in_flight: The number of concurrent chains. Those still running when the vote is settled
            are cancelled. On a thinking model, a value above 16 raises the default `samples`, and
            one above 8 raises the limit of 250,000 generated tokens in proportion.
        repeat_tools: Allow solvers that use tools, which then run once per sample, and allow a
            winning tool call that has no majority.
        budget: The limits for each call.

    Example:
        ```python
        MultiChainVote(ZeroShotCoT(signature), dspy.ChainOfThought(signature), samples=8)
        ```
    """

    in_flight: int | None = None
    verifier: Check | None = None
    key: Check | None = None
    verifier_timeout: float | None = None
    aggregate: Aggregate = "vote"
    interval_width: float | None = None
    _samples_given = True

    def __init__(
        self,
        *solvers: dspy.Module,
        samples: PositiveInt | None = None,
        stop: Stop = "lead",
        weight: Weight = "majority",
        same: Same = same_answer,
        verifier: Check | None = None,
        key: Check | None = None,
        verifier_timeout: Timeout | None = None,
        fields: str | Sequence[str] | set[str] | None = None,
        aggregate: Aggregate = "vote",
        interval_width: NonNegativeFloat | None = None,
        temperature: NonNegativeFloat = 0.7,
        greedy_first: bool = False,
        in_flight: PositiveInt | None = None,
        repeat_tools: bool = False,
        budget: Budget | None = None,
    ) -> None:
        super().__init__(budget)
        validate_modules(type(self).__name__, solvers)
        self._repeat_tools = repeat_tools
        if not repeat_tools:
            validate_no_tools(type(self).__name__, solvers)
        validate_check("verifier", verifier)
        validate_check("key", key)
        if key is not None and same is not same_answer:
            raise ConfigError("key and same both decide which samples agree. Pass only one.")
        for name, value in {
            "in_flight": in_flight,
            "verifier": verifier,
            "key": key,
            "verifier_timeout": verifier_timeout,
        }.items():
            if value is not None:  # An attribute is part of the digests that are stored.
                setattr(self, name, value)
        conflicts = {"weight": weight != "majority", "same": same is not same_answer}
        validate_aggregate(aggregate, interval_width, solvers, conflicts | {"key": key is not None})
        if aggregate != "vote":
            self.aggregate, self.interval_width = aggregate, interval_width
        self.solvers, self.samples = list(solvers), samples or DEFAULT_SAMPLES
        self._samples_given = samples is not None
        self.rule = resolve_stopping_rule(stop)
        if stop == 1 and verifier is not None and aggregate == "vote":
            self.rule = has_passing_sample
        self.scoring = resolve_scoring(weight)  # Optimizers overwrite an attribute named `score`.
        self.same = same
        self.needs_logprobs = isinstance(weight, str) and weight != "majority"
        self.fields: Any = [fields] if isinstance(fields, str) else fields
        self.temperature, self.greedy_first = temperature, greedy_first

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        return await self._run_vote(inputs, *self._plan_vote(await self._is_thinking()))

    async def _run_vote(
        self,
        inputs: dict[str, Any],
        solvers: list[dspy.Module],
        vote_options: dict[str, Any],
        known_chains: Mapping[int, Chain] | None = None,
    ) -> MethodResult:
        """`known_chains` has the samples that are already generated, by sample index."""
        checker = self._make_checker(inputs, (known_chains or {}).values())
        output_types = self._get_output_types()

        async def get_chain(solver: dspy.Module, index: int) -> Chain:
            if chain := (known_chains or {}).get(index):
                get_sample_context().reuses_chain = True
                return chain
            return await checker.check_chain(await self._sample_chain(solver, inputs, output_types))

        # Steps 2 and 4: `run_vote` samples until the stopping rule holds, and selects the winner.
        result = await run_vote(
            *(partial(get_chain, solver) for solver in solvers),
            **vote_options,
            cache_key=_LazyKey(partial(self._make_cache_key, inputs, solvers, vote_options)),
            aggregator=self.make_aggregator(inputs),
        )
        if not self._repeat_tools or is_rejected(result):
            validate_tool_call_majority(result, list_tools(inputs))
        return result

    def make_aggregator(self, inputs: dict[str, Any]) -> Aggregator:
        """Return an empty aggregator with this vote's options, for a call with `inputs`."""
        predictors = list_predictors(*self.solvers)
        question = get_question(inputs, predictors[0].signature.input_fields if predictors else ())
        output_types, fields = get_output_types(predictors), self.fields or ()
        has_verifier = _is_verifying_vote(self)  # A merged record or a mean is not verified.
        options: dict[str, Any] = {"fields": fields, "require_sample": has_verifier}
        make_default: Callable[[], Aggregator]
        make_default = partial(AdaptiveAggregator, len, output_types, question, **options)
        aggregator: Aggregator
        if self.aggregate == "vote":
            aggregator = AdaptiveAggregator(
                self.scoring,
                output_types,
                question,
                self.same,
                by_key=self.key is not None,
                **options,
            )
        else:
            make_default = partial(
                RatingAggregator, self.aggregate, output_types, self.interval_width, **options
            )
            aggregator = make_default()
        return VerifiedAggregator(aggregator, make_default) if has_verifier else aggregator

    def _make_checker(self, inputs: dict[str, Any], checked: Iterable[Chain] = ()) -> ChainChecker:
        return ChainChecker(inputs, self.verifier, self.key, self.verifier_timeout, checked)

    def _get_output_types(self) -> dict[str, Any]:
        return get_output_types(list_predictors(*self.solvers))

    async def _sample_chain(
        self,
        solver: dspy.Module,
        inputs: dict[str, Any],
        output_types: dict[str, Any] | None = None,
    ) -> Chain:
        """Steps 1 and 3: run `solver` once, and take the answer from its prediction."""
        class_name = type(self).__name__
        with (
            nullcontext() if isinstance(solver, Method) else forbid_untracked_calls(solver),
            nullcontext() if self._repeat_tools else forbid_tool_use(class_name, solver, inputs),
        ):
            prediction, trace = await run_solver(solver, inputs)
        chain = convert_to_chain(prediction, output_types or self._get_output_types(), self.fields)
        if self.needs_logprobs and not chain.tokens:
            await add_logprobs(chain)
        chain.trace, chain.solver = trace, type(solver).__name__
        return chain

    def _list_lms(self) -> list[dspy.BaseLM]:
        return [
            apply_thinking_settings(resolve_lm(predictor.lm), predictor.config)
            for predictor in list_predictors(*self.solvers)
        ] or [resolve_lm(None)]

    async def _is_thinking(self) -> bool:
        return any([await is_thinking_model(lm) for lm in dict.fromkeys(self._list_lms())])

    def _plan_vote(self, is_thinking: bool) -> tuple[list[dspy.Module], dict[str, Any]]:
        """Return the solvers to sample from, and the keyword arguments for `run_vote`."""
        return self.solvers, {
            "samples": self.samples if self._samples_given else None,
            "stop": self.rule,
            "temperature": self.temperature,
            "greedy_first": self.greedy_first,
            "logprobs": self.needs_logprobs,
            "in_flight": self.in_flight,
            "thinks": is_thinking,
        }

    def _make_cache_key(
        self,
        inputs: dict[str, Any],
        solvers: list[dspy.Module],
        vote_options: dict[str, Any],
    ) -> object:
        """Identify this vote across processes, so that a cancelling vote can be replayed."""
        prompts = [
            (p.signature.signature, p.signature.instructions, p.demos, p.config)
            for p in list_predictors(*self.solvers)
        ]
        models = [(get_model_identity(lm), lm.cache) for lm in self._list_lms() if lm is not None]
        callables = (self.rule, self.scoring, self.same, *map(type, solvers))
        names = [_get_stable_name(function) for function in callables]
        if self.aggregate != "vote":
            names += [self.aggregate, self.interval_width]
        if self.verifier is not None or self.key is not None:
            names.append([_get_stable_name(self.verifier), _get_stable_name(self.key)])
        return inputs, prompts, models, self.fields, names, {**vote_options, "stop": None}

    @property
    def signature(self) -> type[dspy.Signature]:
        """The first solver's signature, so that a vote can replace a predictor in `dspy.ReAct`."""
        solver = self.solvers[0]
        return get_own_signature(solver) or solver.signature


@register_method("self-consistency")
class SelfConsistency(MultiChainVote):
    """Sample several chains of thought from one solver, and return the most frequent answer.

    A call returns a prediction with the winning outputs, `votes`, `confidence` and `chains`.
    `MultiChainVote` documents the rules for records, means, verifiers and keys.

    Args:
        solver: A signature, which `ZeroShotCoT` solves, or any DSPy module.
        samples: The maximum number of chains. The default is 40, or 16 on a thinking model.
        stop: The stopping rule: "lead", "quick", "beta", "never", a lead in votes, or a function
            of the leader's votes, the runner-up's votes and the sample count.
        weight: "majority", the name of a logprob weighting, or a function from chain to weight.
        same: A function that tests two answers for equivalence, or a `Judge`.
        verifier: A function of `(inputs, prediction)`, or a DSPy module, that returns a verdict or
            a score from 0 to 1. Only samples with True or 1 vote, and `verified` is set.
        key: A function of `(inputs, prediction)`. Samples agree if its results are equal.
        verifier_timeout: The seconds allowed for each run of `verifier` or `key`. The default is
            60 for a function, and no limit for a module.
        fields: The outputs or dotted paths to vote on. The default is all outputs except
            commentary such as `explanation`.
        aggregate: "vote", or "mean" or "median" for numeric outputs. The prediction then has
            `mean`, `median` and `interval`, and `stop` sets the minimum number of samples.
        interval_width: The width of `interval` at which sampling stops. The default is a quarter
            of the output's range, or of the samples' magnitude if it is unbounded.
        temperature: The temperature, unless `solver` is a module that sets its own.
        greedy_first: Sample the first chain at temperature 0.
        in_flight: The number of concurrent chains. Those still running when the vote is settled
            are cancelled.
        repeat_tools: Allow a solver that uses tools, which then run once per sample, and allow a
            winning tool call that has no majority.
        budget: The limits for each call.
        config: If `solver` is a signature, model settings such as `max_tokens`.

    Example:
        ```python
        SelfConsistency("question -> answer: int")(question="What is 6 times 3?").votes
        ```
    """

    def __init__(
        self,
        solver: SignatureLike | dspy.Module,
        samples: PositiveInt | None = None,
        *,
        stop: Stop = "lead",
        weight: Weight = "majority",
        same: Same = same_answer,
        verifier: Check | None = None,
        key: Check | None = None,
        verifier_timeout: Timeout | None = None,
        fields: str | Sequence[str] | set[str] | None = None,
        aggregate: Aggregate = "vote",
        interval_width: NonNegativeFloat | None = None,
        temperature: NonNegativeFloat = 0.7,
        greedy_first: bool = False,
        in_flight: PositiveInt | None = None,
        repeat_tools: bool = False,
        budget: Budget | None = None,
        **config: Unpack[SettingsWithSeed],
    ) -> None:
        unused_settings: dict[str, Any] = {}
        if isinstance(solver, dspy.Module):
            unused_settings = dict(config)  # The base class raises `ConfigError` for any.
        else:
            solver = ZeroShotCoT(solver, **config)
        super().__init__(
            solver,
            samples=samples,
            stop=stop,
            weight=weight,
            same=same,
            verifier=verifier,
            key=key,
            verifier_timeout=verifier_timeout,
            fields=fields,
            aggregate=aggregate,
            interval_width=interval_width,
            temperature=temperature,
            greedy_first=greedy_first,
            in_flight=in_flight,
            repeat_tools=repeat_tools,
            budget=budget,
            **unused_settings,
        )


class _LazyKey:
    """Has the `repr` of `make_key()`. Only a vote that cancels samples needs it."""

    def __init__(self, make_key: Callable[[], object]) -> None:
        self._make_key = make_key

    def __repr__(self) -> str:
        return repr(self._make_key())


def _is_verifying_vote(module: dspy.Module) -> bool:
    """Return whether every chain of `module` has a verdict, from its own or a nested verifier."""
    return isinstance(module, MultiChainVote) and (
        module.verifier is not None or all(map(_is_verifying_vote, module.solvers))
    )


def _get_stable_name(function: Any) -> object:
    """Return an identifier of `function` that is equal in every process."""
    if isinstance(function, partial):
        return [_get_stable_name(argument) for argument in function.args]
    return function if isinstance(function, int) else getattr(function, "__qualname__", None)
