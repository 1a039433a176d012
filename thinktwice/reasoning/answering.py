"""Request a chain's typed answer: after a trigger phrase, as free text, or as JSON."""

import logging
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Concatenate, NamedTuple

import dspy
from dspy.lm15 import TokenLogprob

from thinktwice.backends import (
    Completion,
    CompletionOptions,
    format_error,
    get_capabilities,
    is_fatal,
    run_in_thread_if_large,
    wait_until_ready,
)
from thinktwice.core.budget import BudgetExceededError, get_budget_tracker
from thinktwice.core.chain import Chain, format_paragraph
from thinktwice.core.context import get_sample_context
from thinktwice.core.values import format_answer
from thinktwice.parsing import (
    FieldError,
    Found,
    find_answer,
    find_first,
    find_mentions,
    get_task_answer_type,
    has_ambiguous_separator,
    has_misnamed_keys,
    is_scalar_task,
    make_json_request,
    parse_fields,
    unwrap_query,
)
from thinktwice.reasoning.confidence import follows_reasoning
from thinktwice.reasoning.label_probabilities import (
    LabelDetails,
    compute_label_probabilities,
    find_missed_options,
)
from thinktwice.reasoning.prompting import BoundPredictor
from thinktwice.signatures.annotations import allows_none
from thinktwice.signatures.prompts import make_json_schema, make_text_request
from thinktwice.signatures.task import Task

logger = logging.getLogger(__name__)

MAX_SCALAR_JSON_TOKENS = 128
LABEL_TOP_LOGPROBS = 20
MAX_ANSWER_OFFSET = 12
"""A reply that continues "the answer is" reaches its answer within this many characters."""
PARSE_COST_FACTOR = 27
"""Parsing is slow for its size, so a reply of about 10,000 characters already counts as large."""
INVALID_JSON = "It is not valid JSON. Escape each backslash and quote in a string."
_FINAL_ANSWER_LINE = re.compile(r"(?i)\**(?:\w+,? )?(?:the (?:\w+ )?answer is|final answer\**:)")
_EMPTY_OR_BACK_REFERENCE = re.compile(r"\s*|.{0,80}\babove\b.{0,80}")


async def request_answer(
    task: Task,
    predictor: BoundPredictor,
    chain: Chain,
    *,
    with_logprobs: bool = False,
    on_text: Callable[[str], None] | None = None,
) -> None:
    """Request the answer that follows from the chain's text, and record it in the chain.

    A scalar is requested as prose first, and again as JSON if that reply is ambiguous.

    Args:
        task: The outputs to request.
        predictor: The predictor and the inputs to prompt with.
        chain: The chain to update. With no text, the model answers without reasoning.
        with_logprobs: Also request the answer's logprobs, if the server supports them.
        on_text: Receives a free-text answer as it streams, like that of `CompletionOptions`.
    """
    answer_type = get_task_answer_type(task)
    if is_scalar_task(task):
        if answer_type.is_free_text:
            await _request_text(task, predictor, chain, with_logprobs, on_text)
            return
        if await _request_after_trigger(task, predictor, chain, with_logprobs):
            return
    record_outputs(task, chain, await _request_json(task, predictor, chain, with_logprobs))


def record_outputs(task: Task, chain: Chain, outputs: dict[str, Any]) -> None:
    """Set the chain's `outputs`, and its answer from the voted ones. Empty means no answer."""
    chain.outputs = {name: unwrap_query(name, value) for name, value in outputs.items()}
    chain.set_answer(get_voted_answer(chain.outputs, task.voted), allow_none=bool(outputs))
    chain.is_label = get_task_answer_type(task).is_label


def record_answer(task: Task, chain: Chain, match: Found | None) -> None:
    """Set the chain's answer, outputs, span and Δ from a value in its text.

    Args:
        task: The task whose answer field receives the value.
        chain: The chain to update.
        match: The value and its span in `chain.text`. None leaves the chain unchanged.
    """
    if match:
        value = unwrap_query(task.answer_field, match.value, chain.text)
        chain.set_answer(value, allow_none=True)
        chain.outputs = {task.answer_field: value}
        chain.locate_answer(match.span)
        chain.is_label = get_task_answer_type(task).is_label


async def fill_in_outputs(
    task: Task, inputs: dict[str, Any], winner: Chain, lm: dspy.BaseLM | None
) -> None:
    """Request the outputs that `winner` lacks, such as `explanation`. On failure they are None."""
    field_inputs = {name: inputs[name] for name in inputs if name in task.signature.input_fields}
    predictor = BoundPredictor(task.make_predictor("reasoning"), field_inputs, lm=lm)
    chain = Chain(f"{winner.reasoning}\nThe answer is {format_answer(winner.answer)}.")
    outputs: dict[str, Any] = {}
    try:
        with dspy.context(trace=None):  # The predictor does not belong to the module.
            outputs = await _request_json(task, predictor, chain)
    except (BudgetExceededError, dspy.LMError) as error:
        if is_fatal(error):
            raise
        chain.error = format_error(error)
        if not isinstance(error, BudgetExceededError):
            get_budget_tracker().record_failure(error)
    if not outputs:
        missing_names = ", ".join(name for name in task.outputs if name not in winner.outputs)
        cause = chain.error or "The reply was not a JSON object."
        winner.error = f"The request for {missing_names} failed, so the value is None. {cause}"
        logger.warning("%s", winner.error)
    winner.outputs = {**dict.fromkeys(task.outputs), **outputs, **winner.outputs}


def get_voted_answer(outputs: dict[str, Any], voted_names: list[str]) -> Any:
    """Return the one voted output, a dict of several, or None if all of them are None."""
    values = {name: outputs.get(name) for name in voted_names}
    if all(value is None for value in values.values()):
        return None
    return values if len(values) > 1 else values[voted_names[0]]


def discard_if_truncated(match: Found | None, text: str, is_truncated: bool) -> Found | None:
    """Return None for a match at the end of a truncated text, where 12 may be the start of 125."""
    return None if match and is_truncated and not text[match.span[1] :].strip() else match


async def run_parser[**P, T](
    parse: Callable[Concatenate[str, P], T], text: str, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call `parse` on `text`, in a thread if `text` is long enough to stall the event loop."""
    return await run_in_thread_if_large(len(text) * PARSE_COST_FACTOR, parse, text, *args, **kwargs)


def _get_extraction_config(chain: Chain) -> dict[str, Any]:
    """Return temperature 0 if the answer is extracted from reasoning that `chain` already has."""
    return {"temperature": 0} if chain.text else {}


# A scalar as prose


async def _request_after_trigger(
    task: Task, predictor: BoundPredictor, chain: Chain, with_logprobs: bool
) -> bool:
    """Have the model continue "Therefore, the answer is". Return whether it gave an answer."""
    options = _make_trigger_options(task, chain, with_logprobs)
    config = _get_extraction_config(chain)
    label_options = get_task_answer_type(task).get_options() if with_logprobs else {}
    if label_options:
        options = _quote_label(options, label_options)
    reply = await predictor.complete(options, **config)
    match = await run_parser(_find_triggered_answer, reply.text, task, reply.truncated)
    if match is None and reply.prefilled and _ignores_prefill(reply.text, task):
        reply = await predictor.complete(replace(options, prefill=False), **config)
        match = await run_parser(_find_triggered_answer, reply.text, task, reply.truncated)
    if match and get_task_answer_type(task).is_numeric:
        # The reply alone is too short to show whether 1,125 has a decimal comma.
        context = f"{task.get_question(predictor.inputs)[-2000:]} {chain.text[-2000:]}"
        if has_ambiguous_separator(reply.text[slice(*match.span)], context):
            return False
    if match := discard_if_truncated(match, reply.text, reply.truncated):
        _append_reply(task, chain, options, reply, match)
        if label_options:
            _record_label_probabilities(task, chain, *reply.split_logprobs(match.span[0]))
    return match is not None


def _quote_label(options: CompletionOptions, labels: Mapping[str, Any]) -> CompletionOptions:
    """After an opening quote, the next tokens are the label, and the closing quote ends it."""
    # A server may omit the logprobs of a stop string, and those separate "card" from "card lost".
    names = sorted(labels, key=str.casefold)
    has_prefix = any(
        labels[a] != labels[b] and b.casefold().startswith(a.casefold()) for a, b in pairwise(names)
    )
    can_stop = not (has_prefix or any('"' in name for name in names))
    return replace(
        options,
        prefill_text=f'{options.prefill_text} "',
        prefill_stop='"' if can_stop else "",
        top_logprobs=LABEL_TOP_LOGPROBS,
    )


def _record_label_probabilities(
    task: Task, chain: Chain, preamble: Sequence[TokenLogprob], tokens: Sequence[TokenLogprob]
) -> None:
    if not tokens or follows_reasoning(task, chain.text, chain.span):
        return
    options = get_task_answer_type(task).get_options()
    probabilities = compute_label_probabilities(preamble, tokens, options, chain.answer)
    if probabilities is None:
        return
    chain.set_details(LabelDetails(probabilities))
    most_probable = next(iter(probabilities))
    if most_probable == chain.answer or get_sample_context().temperature:
        return
    if most_probable in find_missed_options(tokens[0], options):
        record_outputs(task, chain, {task.answer_field: most_probable})
        chain.locate_answer(None)


async def _request_text(
    task: Task,
    predictor: BoundPredictor,
    chain: Chain,
    with_logprobs: bool,
    on_text: Callable[[str], None] | None,
) -> None:
    options = _make_trigger_options(task, chain, with_logprobs)
    options = replace(options, retry_if_truncated=True, on_text=on_text)
    config = _get_extraction_config(chain)
    await wait_until_ready(predictor.model)
    if get_capabilities(predictor.model).chat:
        # After "the answer is", a chat model would describe a long text instead of writing it.
        name = task.answer_field.replace("_", " ")
        options = replace(
            options,
            request=make_text_request(name, task.answer_annotation),
            prefill_text=f"\n\nFinal {name}:" if chain.text else f"{name.capitalize()}:",
            start_new_turn=not chain.text,
        )
    reply = await predictor.complete(options, **config)
    if chain.text and reply.prefilled and _EMPTY_OR_BACK_REFERENCE.fullmatch(reply.text):
        reply = await predictor.complete(replace(options, prefill=False), **config)
    if reply.truncated:
        chain.error = "Its answer reached the token limit. Raise max_tokens."
        chain.truncated = True
    match = None if reply.truncated else await run_parser(_find_text_answer, reply.text, task)
    _append_reply(task, chain, options, reply, match)


def _make_trigger_options(task: Task, chain: Chain, with_logprobs: bool) -> CompletionOptions:
    answer_type = get_task_answer_type(task)
    trigger = answer_type.make_trigger(after_reasoning=bool(chain.text))
    return CompletionOptions(
        previous_text=chain.text.rstrip(),
        prefill_text=f"\n{trigger}" if chain.text else trigger,
        request=f"Reply with the answer alone. {trigger}",
        max_tokens=answer_type.max_answer_tokens,
        top_logprobs=2 if with_logprobs else None,
        optional_logprobs=with_logprobs,
    )


def _append_reply(
    task: Task, chain: Chain, options: CompletionOptions, reply: Completion, match: Found | None
) -> None:
    """Append `reply` to the chain's text, and record `match`, whose span is in `reply.text`."""
    is_continuation = reply.prefilled and not options.start_new_turn
    text = options.previous_text
    chain.text = text if is_continuation else format_paragraph(text)
    offset = chain.append_completion(options.prefill_text if reply.prefilled else "", reply)
    if match:
        record_answer(task, chain, replace(match, span=_shift_span(match.span, offset)))


def _shift_span(span: tuple[int, int], offset: int) -> tuple[int, int]:
    return span[0] + offset, span[1] + offset


def _find_triggered_answer(text: str, task: Task, is_truncated: bool) -> Found | None:
    """Find the value directly after the trigger, or else the stated one, or else the only one."""
    first, last = (
        find_first(text, task.answer_annotation),
        find_answer(text, task.answer_annotation),
    )
    is_immediate = first and first.span[0] <= MAX_ANSWER_OFFSET and not _ignores_prefill(text, task)
    if first and first.stated and is_immediate:
        return first
    if last and last.stated:
        return last
    is_only_value = first and last and first.stated and first.value == last.value
    return first if is_only_value and not is_truncated else None


def _ignores_prefill(text: str, task: Task) -> bool:
    """Return whether the reply starts a new sentence instead of continuing "the answer is"."""
    if not text[:1].isupper() or len(text) <= MAX_ANSWER_OFFSET:
        return False
    first = find_first(text, task.answer_annotation)
    return not (first and first.span[0] == 0 and get_task_answer_type(task).is_categorical)


def _find_text_answer(text: str, task: Task) -> Found | None:
    """Find the whole text, unless the model reasoned and stated its answer on the last line."""
    reasoning, _, last_line = text.strip().rpartition("\n")
    # A quiz or an email may end in such a line too, but has several lines and another field name.
    is_reasoning = task.answer_field == "answer" or "\n" not in reasoning.strip()
    if reasoning and is_reasoning and _FINAL_ANSWER_LINE.match(last_line):
        match = find_answer(text, task.answer_annotation)
        if match and match.stated:
            return match
    return find_first(text, task.answer_annotation)


# All outputs as JSON


class _JsonAttempt(NamedTuple):
    prefill_text: str
    reply: Completion
    outputs: dict[str, Any]
    error: str | None = None


async def _request_json(
    task: Task, predictor: BoundPredictor, chain: Chain, with_logprobs: bool = False
) -> dict[str, Any]:
    """Return the typed outputs, or an empty dict. The reply is appended to the chain's text."""
    is_scalar = is_scalar_task(task)
    options = CompletionOptions(
        previous_text=chain.text,
        request=make_json_request(task.outputs),
        prefill_text="{",
        start_new_turn=True,
        schema=make_json_schema(task.outputs),
        prefill=not (is_scalar and get_capabilities(predictor.model).json_schema),
        max_tokens=MAX_SCALAR_JSON_TOKENS if is_scalar else None,
        retry_if_truncated=not is_scalar,
        top_logprobs=2 if with_logprobs else None,
        optional_logprobs=with_logprobs,
    )
    config = _get_extraction_config(chain)
    chain.text = format_paragraph(chain.text)
    attempt = await _attempt_json(task, predictor, options, config)
    if not is_scalar and (reason := await _get_rejection_reason(task, attempt)):
        options = replace(
            options,
            request=f"{options.request}\nAn earlier reply was rejected. {reason}",
            # A prefill excludes a schema. It is cheaper for the server, so it was tried first.
            prefill=not get_capabilities(predictor.model).json_schema,
        )
        try:
            retry = await _attempt_json(task, predictor, options, config)
        except BudgetExceededError, dspy.LMError:
            if not attempt.outputs:
                raise
        else:
            attempt = retry if retry.outputs or not attempt.outputs else attempt

    offset = chain.append_completion(attempt.prefill_text, attempt.reply)
    chain.error = attempt.error or chain.error
    chain.truncated |= attempt.reply.truncated and not attempt.outputs
    if attempt.outputs and is_scalar:
        for match in find_mentions(attempt.reply.text, task.answer_annotation)[-1:]:
            chain.locate_answer(_shift_span(match.span, offset))
    return attempt.outputs


async def _attempt_json(
    task: Task, predictor: BoundPredictor, options: CompletionOptions, config: dict[str, Any]
) -> _JsonAttempt:
    reply = await predictor.complete(options, **config)
    prefill_text = "{" if reply.prefilled and not _starts_like_json(reply.text) else ""
    text = "" if reply.truncated else prefill_text + reply.text
    try:
        return _JsonAttempt(prefill_text, reply, await run_parser(_parse_outputs, text, task))
    except FieldError as error:
        return _JsonAttempt(prefill_text, reply, {}, str(error))


async def _get_rejection_reason(task: Task, attempt: _JsonAttempt) -> str | None:
    """Return the message for the model if the record should be requested again."""
    if attempt.reply.truncated:
        return None
    if not attempt.outputs:
        return attempt.error or INVALID_JSON
    if await run_parser(has_misnamed_keys, attempt.prefill_text + attempt.reply.text, task.outputs):
        return "It has a key that is not listed."
    return None


def _starts_like_json(text: str) -> bool:
    return text.lstrip().startswith(("{", "`"))


def _parse_outputs(text: str, task: Task) -> dict[str, Any]:
    if is_scalar_task(task) and not _starts_like_json(text):
        match = find_answer(text, task.answer_annotation)
        return {task.answer_field: match.value} if match and match.stated else {}
    # Only the voted outputs are required, so that a missing explanation keeps the answer.
    fields = task.signature.output_fields
    required_names = {name for name in task.voted if fields[name].is_required()}
    outputs = parse_fields(text, task.outputs, may_be_absent=task.outputs.keys() - required_names)
    for name, value in outputs.items():
        if value is None and not allows_none(task.outputs[name]):
            if not fields[name].is_required():
                outputs[name] = fields[name].get_default(call_default_factory=True)
            if outputs[name] is None:
                logger.warning("The reply has no %s, so its value is None.", name)
    return outputs
