"""Answer a chat request with a registered method, built as `solve` and `eval` build it."""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache
from typing import Any

import dspy
from dspy import lm15

from thinktwice.backends import (
    get_capabilities,
    override_lm,
    resolve_lm,
    unwrap_lm,
    wait_until_ready,
)
from thinktwice.core.chain import Chain
from thinktwice.core.errors import NoAnswerError, UnsupportedBackendError
from thinktwice.core.result import MethodResult, get_result
from thinktwice.core.values import format_answer
from thinktwice.modules import Direct, ZeroShotCoT
from thinktwice.programs import METHODS, build_method, infer_answer_type
from thinktwice.programs.chat import (
    DEFAULT_MAX_TOKENS,
    ChatVote,
    find_truncated_majority,
    get_question,
)
from thinktwice.reasoning import call_module, convert_to_chain, find_last_mention
from thinktwice.reasoning.streaming import get_new_suffix
from thinktwice.serving.chat import (
    TextChat,
    find_native_feature,
    get_explicit_settings,
    has_media,
    make_unsupported_error,
)
from thinktwice.serving.protocol import remove_nulls
from thinktwice.signatures.prompts import STEP_BY_STEP

CHAT_METHODS = ("auto", "self-consistency", "zero-shot-cot", "direct")
"""The methods that also take images, and through `ChatVote` tools and `response_format`."""
MIN_VOTE_TEMPERATURE = 0.7
"""Below it the samples are near copies, whose agreement would overstate the confidence."""
MAX_CACHED_INSTRUCTION_LENGTH = 50_000
_PREFILL = re.compile(rf"\A(?:\s*(?:{re.escape(STEP_BY_STEP)}|Answer:))?(?:\s*\n| (?! ))?")
"""A method's prefill and the whitespace after it, except the indentation of the first line."""


async def reply_with_method(
    name: str, chat: lm15.Request, on_text: Callable[[str], None] | None = None
) -> dspy.Prediction:
    """Run the method `name` on `chat`.

    Args:
        name: A key of `METHODS`.
        chat: The request.
        on_text: Receives each chunk of the reply, if the method has a single chain.

    Returns:
        A prediction with `reply`, `truncated`, `temperature` and `evidence`.
    """
    feature = "`response_format`" if chat.config.response_format else find_native_feature(chat)
    if name not in CHAT_METHODS and (feature or has_media(chat)):
        raise make_unsupported_error(name, feature or "`images`")
    if chat.config.stop and name in CHAT_METHODS and METHODS[name] is not Direct:
        feature = "`stop`"  # A second stage would continue the reply past the stop string.
    is_single_chain = METHODS[name] in (Direct, ZeroShotCoT)
    settings = get_explicit_settings(chat)
    temperature = None if is_single_chain else settings.pop("temperature", None)
    if temperature and temperature < MIN_VOTE_TEMPERATURE:
        temperature = None
    text_chat = TextChat("", [], "") if feature else TextChat.from_request(chat)
    server_lm = unwrap_lm(resolve_lm(None))
    lm = _apply_settings(server_lm, settings)
    await _validate_capabilities(lm, chat, needs_chat=bool(feature))
    is_long = len(text_chat.system) > MAX_CACHED_INSTRUCTION_LENGTH
    method = (_build_method.__wrapped__ if is_long else _build_method)(
        name,
        infer_answer_type(name, get_question(chat)),
        text_chat.system,
        bool(text_chat.history),
        temperature,
        _get_default_max_tokens(lm) if name in CHAT_METHODS else None,
    )
    inputs: dict[str, Any] = {"question": text_chat.question}
    if text_chat.history:
        inputs["history"] = dspy.History(messages=text_chat.history)
    stream = _DeltaStream(on_text) if on_text and is_single_chain and not feature else None
    with nullcontext() if lm is server_lm else override_lm(lm):
        if feature:
            call = ChatVote(method).acall(chat=chat)
        elif stream:
            call = method.stream_reply(stream.send_text, **inputs)
        else:
            call = call_module(method, inputs)
        try:
            prediction = await call
            result = get_result(prediction) or MethodResult.from_chain(
                convert_to_chain(prediction, {})
            )
        except NoAnswerError as error:
            result = MethodResult(None, error.chains)
            # A text such as "That cannot be known" is a reply, although it has no number.
            has_text = name in CHAT_METHODS and not feature and any(map(_get_text, error.chains))
            if not (has_text or find_truncated_majority(result)):
                raise
    reply = await _make_reply(result, is_native=bool(feature), is_streamed=stream is not None)
    if stream:
        stream.validate_reply(reply.reply)
    reply["temperature"] = _get_temperature(method, lm, temperature)
    return reply


@lru_cache(maxsize=256)
def _build_method(
    name: str,
    answer_type: type,
    instructions: str,
    has_history: bool,
    temperature: float | None,
    max_tokens: int | None,
) -> dspy.Module:
    instructions = instructions.encode(errors="replace").decode()  # `__doc__` must be valid UTF-8.
    signature = dspy.Signature("question -> answer", instructions or None)
    if has_history:
        signature = signature.prepend("history", dspy.InputField(), dspy.History)
    settings = remove_nulls({"temperature": temperature, "max_tokens": max_tokens})
    return build_method(name, signature.with_updated_fields("answer", answer_type), **settings)


def _get_default_max_tokens(lm: dspy.BaseLM) -> int | None:
    """A chain is the chat's reply, which a method's own default limit would truncate."""
    has_limit = lm.kwargs.get("max_tokens") or lm.kwargs.get("max_completion_tokens")
    return DEFAULT_MAX_TOKENS if get_capabilities(lm).can_limit_reply and not has_limit else None


def _apply_settings(lm: dspy.BaseLM, settings: dict[str, Any]) -> dspy.BaseLM:
    """Return `lm` with a client's `settings`. Its `max_tokens` can only be lowered."""
    kwargs = {k: v for k, v in settings.items() if k not in ("response_format", "tool_choice")}
    if reasoning := kwargs.pop("reasoning", None):
        kwargs["reasoning_effort"] = "none" if reasoning.effort == "off" else reasoning.effort
    if max_tokens := kwargs.pop("max_tokens", None):
        key = "max_completion_tokens" if lm.kwargs.get("max_completion_tokens") else "max_tokens"
        kwargs[key] = min(max_tokens, lm.kwargs.get(key) or max_tokens)
    return lm.copy(**kwargs) if kwargs else lm


async def _validate_capabilities(lm: dspy.BaseLM, chat: lm15.Request, *, needs_chat: bool) -> None:
    await wait_until_ready(lm)
    capabilities = get_capabilities(lm)
    if needs_chat and not capabilities.chat:
        raise UnsupportedBackendError(f"{lm.model} is not a chat model. Use another model.")
    if not capabilities.media and has_media(chat):
        raise UnsupportedBackendError(f"{lm.model} does not support images. Use another model.")
    for name in capabilities.refused & {"top_p", "seed"}:
        if getattr(chat.config, name) is not None:
            raise UnsupportedBackendError(f"{lm.model} does not support `{name}`. Omit it.")


def _get_temperature(
    method: dspy.Module, lm: dspy.BaseLM, vote_temperature: float | None
) -> float | None:
    """Return the temperature of the samples, or None if the model or the method chooses it."""
    capabilities = get_capabilities(lm)
    if "temperature" in capabilities.refused:
        return None
    if type(method) not in (Direct, ZeroShotCoT):
        return getattr(method, "temperature", vote_temperature)
    temperature: float | None = lm.kwargs.get("temperature")
    return 0 if temperature is None and not capabilities.thinks else temperature


async def _make_reply(
    result: MethodResult, *, is_native: bool, is_streamed: bool
) -> dspy.Prediction:
    """With `is_streamed`, the client already has the first stage, so the reply starts with it."""
    # Without this, a low `max_tokens` would silently favour the shortest replies.
    truncated_chain, winner = find_truncated_majority(result), result.winner
    if truncated_chain or not winner:
        chain = truncated_chain or next(filter(_get_text, result.chains))
        text = chain.text if is_native else _get_text(chain)
        if not (is_native or is_streamed):  # A short plan may precede a long, truncated answer.
            second_stage = _strip_prefill(chain.text).removeprefix(text).lstrip()
            text = max(text, _strip_prefill(second_stage.removeprefix("Final answer:")), key=len)
        evidence = MethodResult(None, result.chains, stopped=result.stopped, lost=result.lost)
        return dspy.Prediction(reply=text, truncated=chain.truncated, evidence=evidence)
    if is_native:
        return dspy.Prediction(**winner.flatten_details(), **winner.outputs, evidence=result)
    if not is_streamed and _has_rewritten_answer(winner):
        return dspy.Prediction(reply=winner.answer, truncated=False, evidence=result)
    reply = await _format_winner(winner)
    return dspy.Prediction(reply=reply, truncated=winner.truncated, evidence=result)


def _has_rewritten_answer(chain: Chain) -> bool:
    """Return whether the first stage is only a plan or a draft of the answer, as for an essay."""
    answer, text = chain.answer, _get_reasoning(chain)
    return isinstance(answer, str) and 0 < len(text) <= 2 * len(answer) and answer not in text


def _get_reasoning(chain: Chain) -> str:
    return _strip_prefill(chain.reasoning.strip().removeprefix(chain.thinking.strip()))


def _get_text(chain: Chain) -> str:
    """Return what the model wrote in the chain's first stage, without its thinking."""
    return _get_reasoning(chain) or _strip_prefill(chain.text)


async def _format_winner(chain: Chain) -> str:
    """Return the chain's text, followed by its answer unless the text ends with that."""
    answer, text = format_answer(chain.answer), _get_reasoning(chain)
    if not text:  # It is a direct answer.
        return (isinstance(chain.answer, str) and _get_text(chain)) or answer
    is_passage = "\n" in answer or answer.endswith((".", "!", "?", "。", "！", "？"))
    if is_passage or text.endswith(f"\n{answer}\n```"):
        return text if answer in text else f"{text}\n\n{answer}"
    if await find_last_mention(text.rpartition("\n")[2], chain.answer):
        return text
    return f"{text}\n\nThe answer is {answer}."


def _strip_prefill(text: str) -> str:
    return _PREFILL.sub("", text).rstrip()


class _DeltaStream:
    """Converts a reply's text so far, which a retry starts again, to chunks that never repeat."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self._on_text, self._sent_text = on_text, ""

    def send_text(self, text: str) -> None:
        if STEP_BY_STEP.startswith(text) or "Answer:".startswith(text):
            return
        if chunk := get_new_suffix(self._sent_text, _strip_prefill(text)):
            self._sent_text += chunk
            self._on_text(chunk)

    def validate_reply(self, reply: str) -> None:
        if not reply.startswith(self._sent_text):
            raise dspy.LMTransportError(
                "The model's stream broke, and its retry differs from the text already sent. "
                "Send the request again."
            )
