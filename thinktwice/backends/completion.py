"""Turn a plain-text conversation into a completion, for chat and base models."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import dspy
from dspy.adapters import Prompt
from dspy.lm15 import Message, Response, TextPart, ThinkingPart, TokenLogprob

from thinktwice.backends import logprobs
from thinktwice.backends.capabilities import (
    apply_thinking_settings,
    get_capabilities,
    update_capabilities,
)
from thinktwice.backends.client import sample_response, select_call_options, wait_until_ready
from thinktwice.backends.dspy_internals import build_request
from thinktwice.backends.errors import (
    NoPrefillError,
    is_overflow,
    is_repetitive,
    make_logprobs_error,
)
from thinktwice.backends.fairness import OBJECT_SIZE, run_in_thread_if_large
from thinktwice.backends.media import parse_user_message
from thinktwice.backends.providers import Capabilities, matches_error
from thinktwice.backends.request_adapter import OPTIONAL_SCHEMA_NAME
from thinktwice.backends.tracking import SampledLM, wrap_lm
from thinktwice.core.chain import Token, join_prefill
from thinktwice.core.context import get_sample_context, update_run_context
from thinktwice.core.errors import UnsupportedBackendError
from thinktwice.core.thinking import may_open_thinking, mentions_tag, split_thinking

DEFAULT_MAX_TOKENS = 1024
MAX_STOP_SEQUENCES = 4  # vLLM's and OpenAI's limit
NEXT_QUESTION_MARKER = "\nQ:"
_REJECTION_ERRORS = (dspy.LMInvalidRequestError, dspy.LMUnsupportedFeatureError)


@dataclass(frozen=True)
class Conversation:
    """A prompt, independent of the model's format.

    Args:
        question: The last user message.
        instructions: The system prompt.
        turns: Demos and history, as (question, reply). The first question of a history may be "".
        inputs: The values that were formatted. Only their `dspy.Type`s may attach a local file.
    """

    question: str
    instructions: str = ""
    turns: tuple[tuple[str, str], ...] = ()
    inputs: Any = None


@dataclass(frozen=True)
class CompletionOptions:
    """How a reply begins, where it stops, and what is returned with it.

    Args:
        previous_text: The text that the model has generated so far, which the reply continues.
        prefill_text: Text to append to `previous_text` for the model to continue.
        request: The user message that replaces `prefill_text` if the server has no prefill. None
            makes prefill mandatory.
        prefill_stop: A stop string for a prefilled reply only, such as a closing code fence.
        forced_tokens: Text to append to the prefill verbatim.
        prefill: Whether to use prefill if the server supports it.
        start_new_turn: Send `request` even with prefill. `prefill_text` then begins its reply.
        stop: Stop strings.
        raw_stop: Additional stop strings for a base model.
        max_tokens: A limit for this step, if it needs fewer tokens than a whole chain.
        top_logprobs: The number of top logprobs to return for each token.
        optional_logprobs: Omit `top_logprobs`, instead of raising, if the server has none.
        schema: A JSON schema that constrains the reply, if the server supports it.
        retry_if_truncated: If the reply is truncated at the default `max_tokens`, retry with no
            limit.
        on_text: Receives the reply so far, with its prefill and without thinking, if the server
            streams. After a retry the text starts again.
    """

    previous_text: str = ""
    prefill_text: str = ""
    request: str | None = ""
    prefill_stop: str = ""
    forced_tokens: str = ""
    prefill: bool = True
    start_new_turn: bool = False
    stop: tuple[str, ...] = ()
    raw_stop: tuple[str, ...] = ()
    max_tokens: int | None = None
    top_logprobs: int | None = None
    optional_logprobs: bool = False
    schema: dict[str, Any] | None = None
    retry_if_truncated: bool = False
    on_text: Callable[[str], None] | None = None


@dataclass(frozen=True)
class Completion:
    """A parsed reply.

    Args:
        text: The generated text, without the prefill, the thinking or anything after a stop string.
        thinking: The thinking that preceded `text`.
        prefilled: Whether `text` continues a prefill.
        truncated: Whether the reply reached `max_tokens`.
        tokens: The tokens of `text`, with their offsets and logprobs, if those were returned.
        token_logprobs: The logprobs as the server sent them.
    """

    text: str
    thinking: str = ""
    prefilled: bool = False
    truncated: bool = False
    tokens: list[Token] = field(default_factory=list)
    token_logprobs: tuple[TokenLogprob, ...] = ()

    def split_logprobs(self, index: int) -> tuple[Sequence[TokenLogprob], Sequence[TokenLogprob]]:
        """Split `token_logprobs` before the token that covers `text[index]`, if that is known."""
        positions = [position for position, token in enumerate(self.tokens) if token.end > index]
        # Tokens of empty thinking tags may precede those of `text`.
        is_aligned = all(
            token.logprob == sent.logprob
            for token, sent in zip(self.tokens, self.token_logprobs, strict=False)
        )
        if not (positions and is_aligned):
            return (), ()
        return self.token_logprobs[: positions[0]], self.token_logprobs[positions[0] :]

    def get_top_tokens(self, position: int) -> list[tuple[str, float]]:
        """Return the top tokens at `position` with their probabilities, most probable first."""
        top_logprobs = logprobs.rank_top_logprobs(self.token_logprobs[position])
        return [(logprobs.decode_token(top), math.exp(top.logprob)) for top in top_logprobs]


async def request_completion(
    lm: dspy.BaseLM,
    conversation: Conversation,
    options: CompletionOptions,
    lm_settings: dict[str, Any],
) -> Completion:
    """Request one completion.

    Args:
        lm: The model.
        conversation: The prompt.
        options: How the reply begins and ends.
        lm_settings: Settings that override those of `lm`, such as `temperature`.

    Returns:
        The parsed reply.

    Raises:
        UnsupportedBackendError: `options` requires prefill or logprobs, and the server lacks them.
    """
    lm = apply_thinking_settings(lm, lm_settings)
    await wait_until_ready(lm)
    if not options.optional_logprobs:
        return await _complete_with_fallbacks(lm, conversation, options, lm_settings)
    capabilities = get_capabilities(lm)
    if capabilities.top_logprobs != 0 and not capabilities.thinks:
        try:
            return await _complete_with_fallbacks(lm, conversation, options, lm_settings)
        except UnsupportedBackendError:
            pass
        except dspy.LMError as error:
            if isinstance(error, _REJECTION_ERRORS):
                if is_overflow(error):
                    raise
            elif matches_error("logprobs", str(error).replace(lm.model, "").lower()):
                # OpenAI rejects them with status 403 for some models.
                update_capabilities(lm, "the server rejected logprobs", top_logprobs=0)
            else:
                raise
    return await _complete_with_fallbacks(
        lm, conversation, replace(options, top_logprobs=None), lm_settings
    )


async def _complete_with_fallbacks(
    lm: dspy.BaseLM,
    conversation: Conversation,
    options: CompletionOptions,
    lm_settings: dict[str, Any],
) -> Completion:
    """Try a prefill first, and repeat the request if the server or our limits broke the reply."""
    send = partial(_send_prompt, wrap_lm(lm), conversation, options, lm_settings)
    if options.on_text and options.retry_if_truncated and not _get_user_max_tokens(lm, lm_settings):
        # Streamed text cannot be taken back, so the first request has no default limit.
        send, options = (
            partial(send, limit_tokens=False),
            replace(options, retry_if_truncated=False),
        )
    capabilities = get_capabilities(lm)
    if options.request is None or not capabilities.chat:
        return await send(prefill=True)
    completion = None
    if options.prefill and capabilities.prefill and not capabilities.thinks:
        with suppress(NoPrefillError):
            completion = await send(prefill=True)
    # A server that ignores the prefill stops where the model opens its own block.
    if completion is None or (options.prefill_stop and completion.text.strip()[-1:] in ("", ":")):
        completion = await send(prefill=False)
    is_unfinished = (
        completion.truncated or not completion.text or bool(options.stop and completion.thinking)
    )
    if is_unfinished and capabilities.can_limit_reply and get_capabilities(lm).thinks:
        # Our `max_tokens` or `stop` interrupted the thinking. The retry sends neither.
        return await send(prefill=False)
    reached_default_limit = (
        completion.truncated
        and capabilities.can_limit_reply
        and _get_user_max_tokens(lm, lm_settings) is None
    )
    if options.retry_if_truncated and reached_default_limit and not is_repetitive(completion.text):
        return await send(prefill=completion.prefilled, limit_tokens=False)
    return completion


async def _send_prompt(
    lm: SampledLM,
    conversation: Conversation,
    options: CompletionOptions,
    lm_settings: dict[str, Any],
    *,
    prefill: bool,
    limit_tokens: bool = True,
) -> Completion:
    capabilities = get_capabilities(lm)
    if options.start_new_turn or not prefill:
        conversation, options = (
            _append_request(conversation, options),
            replace(options, previous_text=""),
        )
    prefill_text = (
        options.previous_text + options.prefill_text + options.forced_tokens if prefill else ""
    )
    prompt = (
        _build_chat_prompt(conversation, prefill_text)
        if capabilities.chat
        else _build_raw_prompt(conversation, options)
    )
    stop = (*options.stop, options.prefill_stop if prefill else "")
    stop += () if capabilities.chat else (NEXT_QUESTION_MARKER, *options.raw_stop)
    stop = tuple(filter(None, stop))
    settings = _build_settings(lm, options, stop, lm_settings, capabilities)
    if not limit_tokens:
        settings["max_tokens"] = None
    if options.schema and capabilities.can_constrain_reply and not prefill:
        schema = {"name": OPTIONAL_SCHEMA_NAME, "schema": options.schema}
        settings["response_format"] = {"type": "json_schema", "json_schema": schema}
    request = build_request(lm, prompt, settings)
    stop += () if capabilities.can_limit_reply else _get_user_stop(lm, lm_settings)
    with (
        update_run_context(on_text=partial(_send_text, options, prefill_text, stop, capabilities))
        if options.on_text
        else nullcontext()
    ):
        response = await sample_response(lm.wrapped, request, **select_call_options(lm_settings))

    requires_logprobs = options.top_logprobs is not None and not options.optional_logprobs
    echo = prefill_text if capabilities.chat else ""
    completion = await run_in_thread_if_large(
        OBJECT_SIZE * len(response.logprobs or ()),
        parse_completion,
        lm.model,
        response,
        echo,
        stop,
        require_logprobs=requires_logprobs or get_sample_context().logprobs,
        thinks=capabilities.thinks,
    )
    if options.optional_logprobs and not logprobs.has_alternatives(completion.token_logprobs):
        completion = replace(completion, tokens=[])
    return replace(completion, prefilled=prefill)


def _send_text(
    options: CompletionOptions,
    prefill: str,
    stop: tuple[str, ...],
    capabilities: Capabilities,
    text: str,
    has_separate_thinking: bool,
) -> None:
    """Pass to `options.on_text` the part of the streamed `text` that `parse_completion` keeps."""
    may_think_inline = capabilities.thinks and capabilities.run_by_user
    if (may_think_inline and not has_separate_thinking) or prefill.startswith(text):
        return
    text = text.removeprefix(prefill)  # llama.cpp echoes it, and other servers do not.
    if may_open_thinking(text):
        return
    if stop:  # The last characters may be the start of a stop string.
        stop_indexes = [text.index(marker) for marker in stop if marker in text]
        text = text[: min([*stop_indexes, max(len(text) - max(map(len, stop)) + 1, 0)])]
    assert options.on_text
    options.on_text(join_prefill(prefill, text))


def _append_request(conversation: Conversation, options: CompletionOptions) -> Conversation:
    if previous_text := options.previous_text.strip():
        turns = (*conversation.turns, (conversation.question, previous_text))
        return replace(conversation, turns=turns, question=options.request or "Go on.")
    # Leading whitespace stays, so that the prompt is a prefix of the next stage's.
    question = "\n\n".join(filter(None, [conversation.question, options.request]))
    return replace(conversation, question=question.rstrip())


def _build_chat_prompt(conversation: Conversation, prefill_text: str) -> Prompt:
    messages = []
    for question, reply in conversation.turns:
        if question:
            messages.append(Message.user(parse_user_message(question, conversation.inputs)))
        messages.append(Message.assistant(reply))
    messages.append(Message.user(parse_user_message(conversation.question, conversation.inputs)))
    if prefill_text:
        messages.append(Message.assistant(prefill_text))
    return Prompt(messages, system=conversation.instructions or None)


def _build_raw_prompt(conversation: Conversation, options: CompletionOptions) -> Prompt:
    prefill_text = (options.previous_text + options.prefill_text).lstrip(" ")
    separator = " " if prefill_text else ""
    blocks = [
        conversation.instructions,
        *(f"Q: {question}\nA: {reply}" for question, reply in conversation.turns),
        f"Q: {conversation.question}\nA:{separator}{prefill_text}{options.forced_tokens}",
    ]
    return Prompt([Message.user("\n\n".join(filter(None, blocks)))])


def _build_settings(
    lm: dspy.BaseLM,
    options: CompletionOptions,
    stop: tuple[str, ...],
    lm_settings: dict[str, Any],
    capabilities: Capabilities,
) -> dict[str, Any]:
    temperature = {**lm.kwargs, **lm_settings}.get("temperature")
    if temperature is None and not capabilities.thinks:
        temperature = 0
    max_tokens = _get_user_max_tokens(lm, lm_settings)
    settings = {**lm_settings, "temperature": temperature}
    user_stop = _get_user_stop(lm, lm_settings)
    if capabilities.can_limit_reply:
        step_limit = max(options.max_tokens or math.inf, capabilities.min_max_tokens)
        max_tokens = min(max_tokens or DEFAULT_MAX_TOKENS, step_limit)
        if stop:
            # `parse_completion` applies the stop strings that exceed the server's limit.
            settings["stop"] = [*user_stop, *stop[: max(0, MAX_STOP_SEQUENCES - len(user_stop))]]
    elif user_stop:
        settings["stop"] = None  # It could match in the thinking; `parse_completion` applies it.
    if options.top_logprobs is not None:
        settings.update(logprobs=True, top_logprobs=options.top_logprobs)
    return {**settings, "max_tokens": max_tokens}


def _get_user_stop(lm: dspy.BaseLM, lm_settings: dict[str, Any]) -> tuple[str, ...]:
    stop = {**lm.kwargs, **lm_settings}.get("stop") or ()
    return (stop,) if isinstance(stop, str) else tuple(stop)


def _get_user_max_tokens(lm: dspy.BaseLM, lm_settings: dict[str, Any]) -> Any:
    user_settings = {**lm.kwargs, **lm_settings}
    names = ("max_completion_tokens", "max_tokens")
    return lm_settings.get("max_tokens") or next(filter(None, map(user_settings.get, names)), None)


def parse_completion(
    model: str,
    response: Response,
    prefill: str = "",
    stop: tuple[str, ...] = (),
    *,
    require_logprobs: bool,
    thinks: bool = False,
) -> Completion:
    """Separate a response's text from its prefill and thinking, and align its logprobs.

    Args:
        model: The model name, for error messages.
        response: The server's response.
        prefill: The prefill that was sent, which the server may have echoed.
        stop: Stop strings, at the first of which the text ends.
        require_logprobs: Whether to raise `UnsupportedBackendError` if there are no logprobs.
        thinks: Whether the model is known to generate thinking.

    Returns:
        The parsed reply.
    """
    parts, token_logprobs = response.message.parts, response.logprobs or ()
    text = "".join(part.text for part in parts if isinstance(part, TextPart))
    thinking = "".join(part.text for part in parts if isinstance(part, ThinkingPart))
    # llama.cpp repeats the prefill in its text, while its logprobs start after it.
    echo = next(filter(text.startswith, (prefill, prefill.strip())), "")
    if echo and not (token_logprobs and logprobs.align_tokens_exactly(token_logprobs, text)):
        text = text.removeprefix(echo)
    if prefill and token_logprobs and not text[:1].isspace():
        first_token = logprobs.decode_token(token_logprobs[0])
        if first_token.strip() and text.startswith(
            first_token.lstrip()
        ):  # the server trimmed its space
            text = first_token + text.removeprefix(first_token.lstrip())
    raw_text = text
    inline_thinking, text = split_thinking(text, thinks=thinks and not thinking.strip())
    thinking = inline_thinking or thinking
    truncated = response.finish_reason == "length"
    if thinks and truncated and not thinking and not mentions_tag(raw_text):
        thinking, text = text, ""  # the template had opened the thinking, which never closed
    if thinking and not text.strip() and not truncated and (thinks or not stop):
        thinking, text = "", thinking  # the model finished without closing its thinking
    if thinking:
        text = re.sub(r"\A\s*\n|\A\s+", "", text, count=1)  # keeps the indentation of code
    for marker in stop:
        text, separator, _ = text.partition(marker)
        truncated = truncated and not separator
    if not (require_logprobs and text) and not token_logprobs:
        return Completion(text, thinking, truncated=truncated)
    if not token_logprobs:
        raise make_logprobs_error(model, "sent no logprobs")
    if require_logprobs and not logprobs.has_alternatives(token_logprobs):
        raise make_logprobs_error(model, "sent placeholders instead of logprobs")
    tokens = logprobs.align_tokens(token_logprobs, text)
    if tokens is None and stop:
        # llama.cpp omits the token that holds the stop string, such as `."`, but keeps its start.
        tokens = logprobs.align_tokens(token_logprobs, text.rstrip(".,;:!?)。、"))
    return Completion(
        text, thinking, truncated=truncated, tokens=tokens or [], token_logprobs=token_logprobs
    )
