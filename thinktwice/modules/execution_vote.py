"""CodeT: Chen et al., "CodeT: Code Generation with Generated Tests" (2207.10397).

1. Sample a Python function that solves the task.
2. Sample assertions for it, from the task and the function's `def` line but not its body.
3. Run every function on the tests of all samples, and group the functions that behave alike.
4. Return a function from the group with the highest score: the tests that it passes, times the
   square root of its size.

| Paper                              | Here                                                       |
|------------------------------------|------------------------------------------------------------|
| 100 functions, 100 sets of tests   | At most 8 of each; stops when the best group has a lead    |
| Groups pass the same tests         | Groups return the same outputs too                         |
| A signature with a docstring       | Any task; the tests are renamed to fit each function       |
| Zero-shot completion               | Instructions and one demo                                  |
| Python's `exec`                    | The sandbox                                                |
| No confidence                      | (votes + 1) / (samples + 2); passing no test gives no vote |
"""

import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, NamedTuple, Unpack

import dspy
from pydantic import Field

from thinktwice.backends import is_fatal
from thinktwice.core.budget import Budget, BudgetExceededError, get_budget_tracker
from thinktwice.core.errors import ConfigError
from thinktwice.core.event_loop import gather_or_cancel
from thinktwice.core.result import StopReason
from thinktwice.modules.program_of_thought import format_code_block
from thinktwice.reasoning import (
    BoundPredictor,
    Chain,
    CompletionOptions,
    Details,
    MethodResult,
    NonNegativeFloat,
    PositiveInt,
    SettingsWithSeed,
    TaskMethod,
    register_method,
    run_blocking,
)
from thinktwice.sandbox import SandboxError, parse_function, parse_tests, run_tests
from thinktwice.signatures.annotations import unwrap_type
from thinktwice.signatures.task import SignatureLike
from thinktwice.voting import (
    Stop,
    VoteCounts,
    compute_laplace_confidence,
    resolve_stopping_rule,
    run_vote,
)
from thinktwice.voting.aggregator import RankingAggregator
from thinktwice.voting.weights import GroupScorer

TESTS_PER_SAMPLE = 5
MAX_SAMPLES_IF_NONE_LOADS = 3

_DEMO_TASK = "Count the words in a text that are longer than a given length."
_DEMO_HEADER = "def count_long_words(text: str, length: int) -> int:"

FUNCTION_INSTRUCTIONS = (
    "Write one top-level Python function that solves the task, with its imports and any helpers. "
    "Write no tests and no example calls."
)
FUNCTION_DEMOS = (
    (
        _DEMO_TASK,
        format_code_block(
            f"{_DEMO_HEADER}\n    return sum(len(word) > length for word in text.split())"
        ),
    ),
)
FUNCTION_OPTIONS = CompletionOptions(
    prefill_text="```python", prefill_stop="\n```", retry_if_truncated=True
)

TEST_INSTRUCTIONS = (
    f"Write {TESTS_PER_SAMPLE} Python assert statements that test the function on different "
    "inputs, one per line. Do not implement the function."
)
TEST_DEMOS = (
    (
        f"Task: {_DEMO_TASK}\nFunction header: {_DEMO_HEADER}",
        format_code_block(
            'assert count_long_words("a big house", 2) == 2\n'
            'assert count_long_words("a big house", 3) == 1\n'
            'assert count_long_words("to be", 5) == 0\n'
            'assert count_long_words("one", 0) == 1\n'
            'assert count_long_words("", 1) == 0'
        ),
    ),
)
TEST_OPTIONS = CompletionOptions(prefill_text="```python\nassert", prefill_stop="\n```")


@register_method("execution-vote")
class ExecutionVote(TaskMethod):
    """Sample Python functions and tests, run them in the sandbox, and vote by their outputs.

    A call returns a prediction whose output is bare code, with `function_name`, `passed_tests`,
    `failed_tests` and `checked`. If no function passes a test, one is still returned, with
    `checked=False` and a low confidence.

    - The code has the function and its dependencies, with missing imports and helpers added. If the
        task is a stub, the code defines its name. For `class Solution`, `function_name` is an added
        function that calls the method. Tests call the function `candidate`.
    - Outputs are compared without the order of sets and dicts, floats to nine digits, NaN as equal
        to NaN, and generators by their first 200 items. If a function returns None, its arguments
        are compared.
    - `votes` has each group's score, by its code. `confidence` is (the group's size + 1) / (samples
        + 2). A function that passes no test has no vote, and its chain's `error` has the cause.
    - An exception or a timeout fails only its test. If the sandbox rejects every function, sampling
        stops after three.

    Args:
        signature: The task, with one `str` output for the code.
        samples: The maximum number of samples, each of which is a function and a set of tests.
        stop: The stopping rule, as in `MultiChainVote`.
        temperature: The sampling temperature.
        test_seconds: The CPU time limit of each test.
        budget: The limits for each call.
        config: Model settings, such as `max_tokens`.

    Example:
        ```python
        ExecutionVote("task -> code")(task="Reverse the words of a sentence.").code
        ```
    """

    def __init__(
        self,
        signature: SignatureLike,
        samples: PositiveInt = 8,
        *,
        stop: Stop = "lead",
        temperature: NonNegativeFloat = 0.8,
        test_seconds: Annotated[NonNegativeFloat, Field(gt=0, le=3600)] = 0.1,
        budget: Budget | None = None,
        **config: Unpack[SettingsWithSeed],
    ) -> None:
        super().__init__(signature, budget)
        self.samples, self.rule = samples, resolve_stopping_rule(stop)
        self.temperature, self.test_seconds = temperature, test_seconds
        self.function = self.task.make_predictor("function", FUNCTION_INSTRUCTIONS, **config)
        self.tests = self.task.make_predictor("tests", TEST_INSTRUCTIONS, **config)
        if len(self.task.voted) > 1 or unwrap_type(self.task.answer_annotation) is not str:
            outputs = {name: self.task.outputs[name] for name in self.task.voted}
            raise ConfigError(
                "ExecutionVote needs one output of type str for the code, as in 'task -> code'; "
                f"this signature has {outputs}. To compute a number, use ProgramOfThought."
            )
        test_signature = self.tests.signature
        for name in list(test_signature.output_fields)[1:]:  # The prompt must not request code.
            test_signature = test_signature.delete(name)
        header_field = "function_header"
        while header_field in test_signature.fields:
            header_field += "_text"
        self.tests.signature = test_signature.append(header_field, dspy.InputField(), str)

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        task_text = self.task.get_question(inputs)
        return await run_vote(
            partial(self._generate_sample, inputs, task_text),
            samples=self.samples,
            stop=self.rule,
            temperature=self.temperature,
            aggregator=_ExecutionAggregator(self.test_seconds, task_text),
        )

    async def _generate_sample(self, inputs: dict[str, Any], task_text: str, _index: int) -> Chain:
        """Steps 1 and 2. A function without tests of its own is still run on those of others."""
        predictor = BoundPredictor(self.function, inputs, FUNCTION_DEMOS)
        completion = await predictor.complete(FUNCTION_OPTIONS)
        chain = Chain(completion.text, thinking=completion.thinking)
        if completion.truncated:
            chain.truncated, chain.error = True, "The function was truncated at max_tokens."
            return chain
        try:
            code, name, header = await run_blocking(parse_function, completion.text, task_text)
        except SandboxError as error:
            chain.error = str(error)
            return chain
        chain.text = chain.reasoning = format_code_block(code)
        chain.set_answer(code)
        chain.outputs = {self.task.answer_field: code}
        chain.trace = predictor.make_trace(chain.text)
        tests: list[str] = []
        try:
            tests = await self._generate_tests(chain, inputs, name, header)
        except BudgetExceededError, SandboxError:
            pass
        except dspy.LMError as error:
            if is_fatal(error):
                raise
            get_budget_tracker().record_failure(error)
        chain.set_details(FunctionDetails(name, tests))
        return chain

    async def _generate_tests(
        self, chain: Chain, inputs: dict[str, Any], function_name: str, header: str
    ) -> list[str]:
        """Step 2: return the tests, and add their request to the trace of `chain`."""
        *_, header_field = self.tests.signature.input_fields
        predictor = BoundPredictor(self.tests, {**inputs, header_field: header}, TEST_DEMOS)
        completion = await predictor.complete(TEST_OPTIONS)
        text = completion.text.strip()
        if completion.prefilled and not text.startswith(("assert ", "```")):
            text = f"assert {text}"
        if completion.truncated:  # `== 12` may be the start of `== 125`.
            text = text.rpartition("\n")[0]
        tests = (await run_blocking(parse_tests, text, function_name))[:TESTS_PER_SAMPLE]
        demo_text = "\n".join(tests).replace("candidate(", f"{function_name}(")
        chain.trace += predictor.make_trace(format_code_block(demo_text))
        return tests


@dataclass(frozen=True)
class FunctionDetails(Details):
    """A sample's function and its results. In a test, `candidate` is the function.

    `generated_tests` are the sample's own, and the other two lists cover those of all samples.
    `checked` is whether the function returned a value in a test that it passed.
    """

    function_name: str
    generated_tests: list[str]
    passed_tests: tuple[str, ...] = ()
    failed_tests: tuple[str, ...] = ()
    checked: bool = False


class _TestResult(NamedTuple):
    passed: bool
    output_digest: str | None
    error: str | None


class _ExecutionAggregator(RankingAggregator):
    """Steps 3 and 4. Each distinct function runs each distinct test once."""

    prefers_batches = True  # A batch costs one request to a worker for each function.

    def __init__(self, test_seconds: float, task_text: str) -> None:
        super().__init__(GroupScorer(len), task_text)
        self._test_seconds, self._task_text = test_seconds, task_text
        self._results: defaultdict[str, dict[str, _TestResult]] = defaultdict(dict)
        self._load_errors: dict[str, str] = {}
        self._tests: list[str] = []
        """Has a test once for each sample that generated it."""

    def get_result(self, stopped: StopReason = "ceiling") -> MethodResult:
        if not self.ranking:
            return MethodResult(None, self.chains, stopped=stopped)
        representatives = [max(group, key=self._has_requested_name) for group in self.ranking]
        votes = {
            chain.answer: self._compute_score(group)
            for chain, group in zip(representatives, self.ranking, strict=True)
        }
        confidence = compute_laplace_confidence(self.get_counts()[0].leader, self.sample_count)
        return MethodResult(representatives[0], self.chains, votes, confidence, stopped)

    async def _update_ranking(self) -> list[VoteCounts]:
        chains = self.answered_chains
        tests = [test for chain in chains for test in chain.generated_tests]
        names = {chain.answer: chain.function_name for chain in chains}
        with suppress(BudgetExceededError):  # After the deadline, the earlier tests decide.
            await gather_or_cancel(self._run_new_tests(*item, tests) for item in names.items())
            self._tests = tests
        groups = defaultdict(list)
        for chain in chains:
            results = self._record_results(chain)
            behavior = tuple((result.passed, result.output_digest) for result in results)
            has_output = any(result.output_digest for result in results)
            groups[behavior if has_output else chain.answer].append(chain)
        self.ranking = sorted(groups.values(), key=self._get_sort_key, reverse=True)
        leader, *others = [len(group) * group[0].checked for group in self.ranking] or [0]
        none_loads = names and names.keys() <= self._load_errors.keys()
        sample_limit = MAX_SAMPLES_IF_NONE_LOADS if none_loads else None
        runner_up = max(others, default=0)
        return [VoteCounts(leader, runner_up, self.sample_count, sample_limit, is_weighted=True)]

    async def _run_new_tests(self, code: str, function_name: str, tests: list[str]) -> None:
        results = self._results[code]
        new_tests = [test for test in dict.fromkeys(tests) if test not in results]
        if not new_tests or code in self._load_errors:
            return
        try:
            rows = await run_blocking(
                run_tests, code, function_name, new_tests, seconds=self._test_seconds
            )
        except SandboxError as error:
            self._load_errors[code] = str(error)
            results.clear()  # The outcome must not depend on how the tests were batched.
        else:
            results.update(zip(new_tests, map(_TestResult._make, rows), strict=True))

    def _record_results(self, chain: Chain) -> list[_TestResult]:
        """Return the function's result for each distinct test, and update the chain's details."""
        missing = _TestResult(False, None, self._load_errors.get(chain.answer))
        results = {test: self._results[chain.answer].get(test, missing) for test in self._tests}
        details = FunctionDetails(
            chain.function_name,
            chain.generated_tests,
            passed_tests=tuple(test for test, result in results.items() if result.passed),
            failed_tests=tuple(test for test, result in results.items() if not result.passed),
            checked=any(result.passed and result.output_digest for result in results.values()),
        )
        chain.set_details(details)
        first_error = next(filter(None, (result.error for result in results.values())), None)
        chain.error = None if details.checked else first_error or "The function passed no test."
        return list(results.values())

    def _compute_score(self, group: list[Chain]) -> float:
        passed_count = sum(test in group[0].passed_tests for test in self._tests)
        return passed_count * math.sqrt(len(group)) * group[0].checked

    def _get_sort_key(self, group: list[Chain]) -> tuple[float, bool, int]:
        results = self._results[group[0].answer].values()
        has_output = any(result.output_digest for result in results)
        # A function that the sandbox rejects may be correct; one that always raises is not.
        is_plausible = has_output or group[0].answer in self._load_errors
        return self._compute_score(group), is_plausible, len(group)

    def _has_requested_name(self, chain: Chain) -> bool:
        return chain.function_name in self._task_text
