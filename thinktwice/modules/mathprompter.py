"""MathPrompter: Imani et al., "Mathematical Reasoning using Large Language Models" (2303.05398).

1. Replace each number in the question with a variable, which gives a template.
2. Solve the template twice: as an algebraic expression, and as a Python function.
3. Evaluate both on up to five random assignments. If they always agree, their value on the
   original numbers is the round's answer.
4. Repeat steps 2 and 3 for five rounds, and return the most frequent answer.

| Paper                               | Here                                                      |
|-------------------------------------|-----------------------------------------------------------|
| Python's `eval`                     | A parser, SymPy and the sandbox, in exact arithmetic      |
| Compared on random values only      | On the original values too                                |
| Random values are used as they are  | `//` is evaluated as `/`, and an error resamples them     |
| No demos; instructions come last    | Reworded instructions, then one demo, then the template   |
| Five rounds, more without consensus | Stops at a lead of three votes; never more than `rounds`  |
| No answer without agreement         | The most frequent single result, with `checked=False`     |

The demo keeps a small model's reply short, and precedes the template so that servers cache the
prefix. The changes to random values keep correct solutions from disagreeing by accident.
"""

import random
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from itertools import count
from typing import Any, Unpack

import dspy

from thinktwice.backends import CompletionOptions
from thinktwice.backends.dspy_internals import format_field_value
from thinktwice.core.budget import Budget, run_blocking
from thinktwice.core.chain import Chain
from thinktwice.core.errors import ConfigError
from thinktwice.core.event_loop import gather_or_cancel
from thinktwice.core.result import MethodResult
from thinktwice.core.threads import run_in_thread
from thinktwice.metrics import same_answer
from thinktwice.modules.program_of_thought import CODE_OPTIONS, extract_code, format_code_block
from thinktwice.parsing import (
    MAX_NUMBER_LENGTH,
    QUANTITY,
    compute_magnitude,
    convert_answer,
    validate_answer_type,
)
from thinktwice.reasoning import (
    BoundPredictor,
    CommonSettings,
    Details,
    NonNegativeFloat,
    PositiveInt,
    TaskMethod,
    format_question,
    register_method,
)
from thinktwice.sandbox import SandboxError, evaluate_algebra, evaluate_function, read_algebra
from thinktwice.signatures.task import SignatureLike
from thinktwice.voting import (
    Stop,
    VoteAggregator,
    compute_laplace_confidence,
    resolve_stopping_rule,
    run_vote,
)

_DEMO_TEMPLATE = "A baker had A rolls. She sold B and packed the rest in bags of C. How many bags?"

ALGEBRA_INSTRUCTIONS = (
    "Write one algebraic expression that answers the question, starting with 'Answer ='."
)
ALGEBRA_DEMOS = ((_DEMO_TEMPLATE, "Answer = (A - B) / C"),)
ALGEBRA_OPTIONS = CompletionOptions(prefill_text="Answer =")

PYTHON_INSTRUCTIONS = "Write a Python function of the question's variables that returns the answer."
PYTHON_DEMOS = (
    (
        _DEMO_TEMPLATE,
        "```python\ndef solve(A, B, C):\n    rolls_left = A - B\n    return rolls_left / C\n```",
    ),
)

RANDOM_TRIAL_COUNT = 5
MAX_RESAMPLE_COUNT = 5
_INPUT_SEPARATOR = "\x1e"

VARIABLE_LETTERS = "ABCDEFGHJKLMNPQRSTUVWXYZ"  # I is also a word, and O resembles zero.

_NUMBER = re.compile(
    r"""
    (?P<label>                                      # digits that are not a quantity
        (?<![0-9])(?:[01]?[0-9]|2[0-4])(?::[0-5][0-9]){1,2}(?![0-9])    # 3:30
      | [0-9]+(?P<mark>[/.-])[0-9]+(?P=mark)[0-9]{4}\b                  # 3/4/2021
      | [0-9]{4}-[01][0-9]-[0-3][0-9]\b | [0-9]+(?:\.[0-9]+){2,}        # 2021-03-04, 1.2.3
      | [0-9][0-9,]{0,30}(?:(?i:st|nd|rd|th)s?|D|(?<=0)s)\b             # 2nd, 3D, 1990s
      | (?<![^\W_])(?!(?:Rs|USD|x)[0-9])[A-Za-z_]+[0-9]\w*              # B12, mp3
      | 0[xb][0-9A-Fa-f]+\b | [0-9]+(?:\.[0-9]+)?(?:e\+|E[-+]?)[0-9]+   # 0x1F, 1e+20
      | [0-9]*\.[0-9]+(?:\.\.\.|…)                                      # 0.333...
    )
  | (?P<ambiguous>                                  # digits whose value depends on the locale
        [1-9][0-9]{0,2}\.[0-9]{3}(?![.,]?[0-9])                         # 2.400
      | [0-9]{1,3}(?:[ \u00a0\u2009\u202f][0-9]{3})++(?:[.,][0-9]++)?(?![0-9])  # 10 000
      | (?!(?:[1-9][0-9]{0,2}(?:,[0-9]{3})++|[0-9]++)(?:\.[0-9]++)?+(?![.,'’]?[0-9]))
        [0-9]++(?:[.,'’][0-9]++)++                                      # 2,5, 1.250,50, 1'250
    )
    | """
    + QUANTITY,
    re.VERBOSE,
)
_AFTER_RATIO = re.compile(r"\b(?:ratio|odds|scale)\b[^.?!]*$", re.IGNORECASE)
_ONE_COMMA = re.compile(r"[0-9]+,[0-9]+")
_ENGLISH_WORD = re.compile(r"\b(?:the|and|how|what|each|many|much)\b", re.IGNORECASE)
_HYPHENATED_FRACTION = re.compile(r"[0-9]+-")
_OPERATOR_BEFORE = re.compile(r"(?:[/^√%]|\*\*|\bmod)[ -]*\Z")
_OPERATOR_AFTER = re.compile(r" *(?:[\^!²³⁴-⁹]|\*\*)")
CONTEXT_LENGTH = 200


@register_method("mathprompter")
class MathPrompter(TaskMethod):
    """Solve a question's template in algebra and in Python, and accept the result if they agree.

    A call returns a prediction with the signature's outputs, `template`, `mapping`, `expression`,
    `code`, `checks` and `checked`. If no round's solutions agree, the answer is the most frequent
    single result, with `checked=False` and a low confidence.

    In that case `result_sources` lists the solutions that gave the result, each as an index into
    `chains` and "python" or "algebra".

    Args:
        signature: The task, with one numeric answer field.
        rounds: The maximum number of rounds.
        extra_prompts: Instructions for additional solutions, each a Python function or an
            expression. They must agree too.
        stop: The stopping rule for the vote over rounds, as in `MultiChainVote`.
        temperature: The sampling temperature.
        seed: The seed for the random assignments.
        budget: The limits for each call.
        config: Model settings, such as `max_tokens`.

    Example:
        ```python
        MathPrompter("question -> answer: float")(question="What is 6 times 3?").expression
        ```
    """

    def __init__(
        self,
        signature: SignatureLike,
        rounds: PositiveInt = 5,
        *,
        extra_prompts: Iterable[str] = (),
        stop: Stop = "lead",
        temperature: NonNegativeFloat = 0.7,
        seed: int | None = 0,
        budget: Budget | None = None,
        **config: Unpack[CommonSettings],
    ) -> None:
        super().__init__(signature, budget)
        validate_answer_type(self.task, "MathPrompter", numeric=True)
        _validate_text_inputs(self.task.signature)
        self.rounds, self.rule = rounds, resolve_stopping_rule(stop)
        self.temperature, self.seed = temperature, seed
        prompts = [extra_prompts] if isinstance(extra_prompts, str) else extra_prompts
        self.algebra = self.task.make_predictor("expression", ALGEBRA_INSTRUCTIONS, **config)
        self.python = self.task.make_predictor("function", PYTHON_INSTRUCTIONS, **config)
        self.others = [self.task.make_predictor("solution", prompt, **config) for prompt in prompts]

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        template, template_inputs = await run_in_thread(self._make_template, inputs)
        aggregator = VoteAggregator()
        result = await run_vote(  # Step 4
            partial(self._run_round, template, template_inputs),
            samples=self.rounds,
            stop=self.rule,
            temperature=self.temperature,
            aggregator=aggregator,
        )
        if result.winner is None:
            result.winner, sources = await self._select_unchecked_result(aggregator.chains)
            result.set_details(FallbackDetails(sources))
            result.confidence = compute_laplace_confidence(0, aggregator.sample_count)
        return result

    def _make_template(self, inputs: dict[str, Any]) -> tuple[Template, dict[str, str]]:
        """Step 1: return one template over all inputs, and each input's part of its text."""
        fields = self.task.signature.input_fields
        texts = {
            name: format_field_value(fields[name], value).replace(_INPUT_SEPARATOR, " ")
            for name, value in inputs.items()
            if name in fields
        }
        template = make_template(_INPUT_SEPARATOR.join(texts.values()))
        template_inputs = dict(zip(texts, template.text.split(_INPUT_SEPARATOR), strict=True))
        question = format_question(self.task.signature, template_inputs)
        return Template(question, template.mapping), template_inputs

    async def _run_round(
        self, template: Template, inputs: dict[str, str], round_index: int
    ) -> Chain:
        """Steps 2 and 3: generate the solutions, and cross-check them."""
        requests = [
            (BoundPredictor(self.algebra, inputs, ALGEBRA_DEMOS), ALGEBRA_OPTIONS),
            (BoundPredictor(self.python, inputs, PYTHON_DEMOS), CODE_OPTIONS),
            *((BoundPredictor(predict, inputs), CompletionOptions()) for predict in self.others),
        ]
        # A template is a string, even for an input that the signature declares as a number.
        with dspy.context(warn_on_type_mismatch=False):
            solutions = await gather_or_cancel(_generate_solution(*request) for request in requests)
        rng = random.Random(f"{self.seed} {round_index}")
        trials, error = await run_blocking(_cross_check_solutions, solutions, template.mapping, rng)
        text = "\n".join(solution.format_text() for solution in solutions)
        chain = Chain(text, reasoning=text, error=error)
        details = RoundDetails(
            template=template.text,
            mapping=template.mapping,
            expression=await run_blocking(_normalize_expression, solutions[0].text, template),
            code=solutions[1].text,
            checks=trials,
            checked=error is None,
        )
        chain.set_details(details)
        if any(solution.truncated for solution in solutions):
            chain.truncated, chain.error = True, "A solution reached max_tokens."
        for (predictor, _), solution in zip(requests, solutions, strict=True):
            chain.trace += predictor.make_trace(solution.format_text())
        self._set_answer(chain, None if error else trials[0].python)
        return chain

    async def _select_unchecked_result(
        self, rounds: list[Chain]
    ) -> tuple[Chain | None, list[tuple[int, str]]]:
        """Return the most frequent result, and each occurrence's round index and solution name."""
        sources: dict[Chain, tuple[int, str]] = {}
        for round_index, chain in enumerate(rounds):
            details = chain.get_details(RoundDetails)
            if details is None:  # A request failed.
                continue
            for solution_name in ("python", "algebra"):
                candidate = replace(chain, trace=[])
                candidate.set_details(replace(details, checked=False))
                self._set_answer(candidate, getattr(details.checks[0], solution_name))
                sources[candidate] = (round_index, solution_name)
        aggregator = await VoteAggregator.from_chains(sources)
        winner = aggregator.get_result().winner
        return winner, [sources[chain] for chain in aggregator.get_group(winner)] if winner else []

    def _set_answer(self, chain: Chain, value: Fraction | None) -> None:
        chain.set_answer(convert_answer(value, self.task.answer_annotation))
        chain.outputs = {self.task.answer_field: chain.answer}


@dataclass(frozen=True)
class Solution:
    """An algebraic expression or a Python function over the template's variables."""

    text: str
    is_code: bool
    truncated: bool = False

    def compute_value(self, values: dict[str, Fraction], *, true_division: bool) -> Fraction:
        evaluate = evaluate_function if self.is_code else evaluate_algebra
        return evaluate(self.text, values, true_division=true_division)

    def format_text(self) -> str:
        return format_code_block(self.text) if self.is_code else self.text


@dataclass(frozen=True)
class Trial:
    """The solutions' results for one assignment of `values`. None means an evaluation error."""

    values: dict[str, Fraction]
    algebra: Fraction | None
    python: Fraction | None
    others: list[Fraction | None]
    agree: bool


@dataclass(frozen=True)
class RoundDetails(Details):
    """One round's template and solutions. `checked` is whether they agree in all `checks`."""

    template: str
    mapping: dict[str, Fraction]
    expression: str
    code: str
    checks: list[Trial]
    checked: bool


@dataclass(frozen=True)
class FallbackDetails(Details):
    """The round index and name of each solution that computed an unchecked answer."""

    result_sources: list[tuple[int, str]]


async def _generate_solution(predictor: BoundPredictor, options: CompletionOptions) -> Solution:
    completion = await predictor.complete(options)
    if completion.truncated:
        return Solution("", is_code=options is CODE_OPTIONS, truncated=True)
    if options is CODE_OPTIONS or (options is not ALGEBRA_OPTIONS and "def " in completion.text):
        return Solution(extract_code(completion.text), is_code=True)
    text = completion.text.strip()
    omits_prefill = completion.prefilled and options.prefill_text not in text
    return Solution(f"{options.prefill_text} {text}" if omits_prefill else text, is_code=False)


def _cross_check_solutions(
    solutions: list[Solution], mapping: dict[str, Fraction], rng: random.Random
) -> tuple[list[Trial], str | None]:
    """Step 3: return the trials, the one on `mapping` first, and an error message if they fail."""
    trial, error = _run_trial(solutions, mapping)
    trials = [trial]
    if not trial.agree:
        return trials, error or "The solutions disagree on the real values."
    if not mapping:
        return trials, None
    for _ in range(RANDOM_TRIAL_COUNT + MAX_RESAMPLE_COUNT):
        integers = rng.sample(range(2, 101 + len(mapping)), len(mapping))
        values = dict(zip(mapping, map(Fraction, integers), strict=True))
        # Random values rarely divide evenly, so `//` would differ from `/` in a correct solution.
        trial, error = _run_trial(solutions, values, true_division=True)
        if error:
            continue
        trials.append(trial)
        if not trial.agree:
            return trials, "The solutions disagree on random values."
        if len(trials) > RANDOM_TRIAL_COUNT:
            break
    return trials, None if len(trials) > 1 else error


def _run_trial(
    solutions: list[Solution], values: dict[str, Fraction], *, true_division: bool = False
) -> tuple[Trial, str | None]:
    """Evaluate each solution on `values`. Return the trial and the last evaluation error."""
    results: list[Fraction | None] = []
    last_error = None
    for solution in solutions:
        try:
            results.append(solution.compute_value(values, true_division=true_division))
        except SandboxError as error:
            results.append(None)
            last_error = str(error)
    agree = all(same_answer(results[0], result) for result in results)
    return Trial(values, results[0], results[1], results[2:], agree), last_error


def _normalize_expression(text: str, template: Template) -> str:
    """Return the expression that `text` parses to, or `text` itself if it does not parse."""
    with suppress(SandboxError):
        return read_algebra(text, template.mapping)
    return text


def _validate_text_inputs(signature: type[dspy.Signature]) -> None:
    for name, field in signature.input_fields.items():
        is_history = field.annotation is dspy.History
        if is_history or dspy.Type.extract_custom_type_from_annotation(field.annotation):
            raise ConfigError(
                f"MathPrompter cannot make a template of the input '{name}', whose type is "
                f"{field.annotation!r}. Use Auto."
            )


@dataclass(frozen=True)
class Template:
    """A question whose quantities are variables, and the value of each variable."""

    text: str
    mapping: dict[str, Fraction]


def make_template(question: str) -> Template:
    """Return the template of `question`, with a distinct variable for each quantity.

    Signs and units stay in the text: `$1,250.50` becomes `$A`, and `15%` becomes `B%` with B = 15.
    A fraction is one quantity. Ordinals, clock times, dates and number words are not replaced.
    Neither is an ambiguous number: the model cannot correct a misparsed value that a variable
    hides, so all solutions would agree on a wrong result.
    """
    is_english = bool(_ENGLISH_WORD.search(question))
    names = _generate_variable_names(question)
    mapping: dict[str, Fraction] = {}

    def add_variable(value: Fraction) -> str:
        name = next(names)
        mapping[name] = value
        return name

    def replace_number(match: re.Match[str]) -> str:
        start, end = match.span()
        before = question[max(0, start - CONTEXT_LENGTH) : start]
        after = question[end : end + CONTEXT_LENGTH]
        if match["ambiguous"] or (_ONE_COMMA.fullmatch(match[0]) and not is_english):
            return match[0]
        if not match["label"] and len(match[0]) <= MAX_NUMBER_LENGTH:
            if _is_partial_expression(match[0], before, after):
                return match[0]
            name = add_variable(Fraction(compute_magnitude(match)))
            # Spaces keep `5kg` from becoming the word `Akg`.
            return " " * before[-1:].isalnum() + name + " " * after[:1].isalnum()
        if ":" in match[0] and _AFTER_RATIO.search(before):  # A ratio, not a clock time.
            return ":".join(add_variable(Fraction(term)) for term in match[0].split(":"))
        return match[0]

    return Template(_NUMBER.sub(replace_number, question), mapping)


def _is_partial_expression(quantity: str, before: str, after: str) -> bool:
    """Whether parsing `quantity` as one fraction could change precedence: 10-4/2, 2^3/4, 8/2^2."""
    is_operand = _OPERATOR_BEFORE.search(before) or _OPERATOR_AFTER.match(after)
    return bool(_HYPHENATED_FRACTION.match(quantity) or ("/" in quantity and is_operand))


def _generate_variable_names(question: str) -> Iterator[str]:
    """Yield A, B, C, ..., A1, B1, C1, ..., except the names that occur in `question`."""
    used_names = {*re.findall(r"[A-Za-z]+", question), *re.findall(r"[A-Z][0-9]+", question)}
    names = (f"{letter}{suffix or ''}" for suffix in count() for letter in VARIABLE_LETTERS)
    return (name for name in names if name not in used_names)
