"""Generate a chain of thought in two stages: the reasoning, and then its answer if needed."""

import re
from dataclasses import replace
from weakref import WeakKeyDictionary

import dspy

from thinktwice.backends import CompletionOptions, format_error, get_capabilities, is_fatal
from thinktwice.core.budget import BudgetExceededError
from thinktwice.core.chain import Chain, ChainStatus, format_paragraph
from thinktwice.core.context import update_run_context
from thinktwice.core.process_state import cache_server_state
from thinktwice.parsing import (
    Found,
    find_answer,
    find_mentions,
    get_task_answer_type,
    is_english,
    is_scalar_task,
    read_final_json,
)
from thinktwice.reasoning.answering import (
    discard_if_truncated,
    record_answer,
    record_outputs,
    request_answer,
    run_parser,
)
from thinktwice.reasoning.prompting import BoundPredictor
from thinktwice.signatures.task import Task

THINKING_TRUNCATED = "Its thinking reached the token limit. Raise max_tokens, or the budget."
BREAK_EVEN_FOLLOW_UP_RATE = 0.22
"""A cache write costs 0.25 of the input price extra, and a read saves 0.9 of it."""
INITIAL_FOLLOW_UP_RATE = 0.4
"""For a text or a record, which reasoning rarely states. For a short answer it is 0."""
_CLAUSE_END = re.compile(r"[.!?]\s|[=\n]")


@cache_server_state
def _get_follow_up_rates() -> WeakKeyDictionary[dspy.Predict, float]:
    """Return each predictor's moving average of the share of chains that have a second stage."""
    return WeakKeyDictionary()


async def generate_chain(
    task: Task, predictor: BoundPredictor, options: CompletionOptions
) -> Chain:
    """Generate reasoning, and request its answer unless the reasoning states one.

    Args:
        task: The outputs to extract, usually the method's `self.task`.
        predictor: The predictor and the inputs to prompt with.
        options: How the reasoning starts, and its limits.

    Returns:
        A chain with its trace. If it has no answer, `status` and `error` give the reason.
    """
    has_short_answer = is_scalar_task(task) and not get_task_answer_type(task).is_free_text
    rates = _get_follow_up_rates()
    rate = rates.get(predictor.predict, 0 if has_short_answer else INITIAL_FOLLOW_UP_RATE)
    with update_run_context(expects_follow_up=rate > BREAK_EVEN_FOLLOW_UP_RATE):
        chain = await generate_reasoning(predictor, options)
    needs_follow_up = not await apply_explicit_answer(task, chain)
    rates[predictor.predict] = (rates.get(predictor.predict, rate) + needs_follow_up) / 2
    if needs_follow_up:
        await request_final_answer(task, predictor, chain)
    trace_chain(predictor, chain)
    return chain


async def generate_reasoning(predictor: BoundPredictor, options: CompletionOptions) -> Chain:
    """Run the first stage of `generate_chain`.

    Args:
        predictor: The predictor and the inputs to prompt with.
        options: How the reasoning starts, and its limits.

    Returns:
        A chain with text and no answer. Its `error` is set if the reply was empty.
    """
    previous_text = options.previous_text
    completion = await predictor.complete(options)
    is_empty = not (completion.text.strip() or previous_text)
    if is_empty and completion.prefilled and get_capabilities(predictor.model).chat:
        # A chat model may treat the prefill as its complete turn.
        completion = await predictor.complete(replace(options, prefill=False))
        is_empty = not completion.text.strip()
    chain = Chain(previous_text if completion.prefilled else format_paragraph(previous_text))
    chain.append_completion(options.prefill_text if completion.prefilled else "", completion)
    chain.reasoning = f"{completion.thinking}\n\n{chain.text}".strip()
    chain.truncated = completion.truncated
    if is_empty:
        is_thinking_truncated = completion.truncated and get_capabilities(predictor.model).thinks
        chain.error = THINKING_TRUNCATED if is_thinking_truncated else "The reply was empty."
    return chain


async def apply_explicit_answer(task: Task, chain: Chain) -> bool:
    """Record the answer that the chain's text states explicitly, as in "The answer is 18".

    A record counts as stated if the text ends with it as valid JSON.

    Args:
        task: The output to extract.
        chain: The chain to read and update.

    Returns:
        Whether the text states an answer.
    """
    if not (is_scalar_task(task) or chain.truncated):
        if outputs := await run_parser(read_final_json, chain.text, task.outputs):
            record_outputs(task, chain, outputs)
        return bool(outputs)
    match = await run_parser(_find_reasoning_answer, chain.text, task, chain.truncated)
    if not (match and match.stated):
        return False
    record_answer(task, chain, match)
    return True


async def request_final_answer(task: Task, predictor: BoundPredictor, chain: Chain) -> None:
    """Run the second stage of `generate_chain`, unless the chain has an error.

    If the request fails or exceeds the budget, the reasoning's conclusion is the fallback. Only a
    fatal error is raised.

    Args:
        task: The outputs to request.
        predictor: The predictor that generated the reasoning.
        chain: The chain to update.
    """
    if chain.error:
        return
    try:
        await request_answer(task, predictor, chain)
    except (BudgetExceededError, dspy.LMError) as error:
        if is_fatal(error):
            raise
        chain.error = format_error(error)
        if conclusion := await run_parser(_find_conclusion, chain.text, task, chain.truncated):
            record_answer(task, chain, conclusion)
        elif isinstance(error, BudgetExceededError):
            chain.status = ChainStatus.BUDGET_EXCEEDED
        else:
            chain.status, chain.failure = ChainStatus.FAILED, error


def trace_chain(predictor: BoundPredictor, chain: Chain) -> None:
    """Set the chain's trace to one entry with its reasoning and outputs.

    Args:
        predictor: The predictor that an optimizer would add the entry to, as a demo.
        chain: The chain to update.
    """
    reasoning = chain.reasoning
    if chain.truncated:
        reasoning = reasoning.rpartition("\n")[0] or reasoning  # A demo must not end mid-line.
    chain.trace = predictor.make_trace(reasoning, chain.outputs)


def _find_reasoning_answer(text: str, task: Task, is_truncated: bool) -> Found | None:
    if not is_scalar_task(task) or (is_truncated and get_task_answer_type(task).is_free_text):
        return None
    return discard_if_truncated(find_answer(text, task.answer_annotation), text, is_truncated)


def _find_conclusion(text: str, task: Task, is_truncated: bool) -> Found | None:
    """Find an answer that is not stated explicitly. A number must be alone in its clause."""
    answer_type = get_task_answer_type(task)
    if is_truncated or answer_type.is_free_text:
        return None
    match = _find_reasoning_answer(text, task, is_truncated)
    if match is None or not answer_type.is_numeric:
        return match
    start, end = match.span
    clause = _CLAUSE_END.split(text[:start])[-1] + text[start:end]
    clause += _CLAUSE_END.split(text[end:], maxsplit=1)[0]
    return match if len(find_mentions(clause, float)) == 1 and is_english(text) else None
