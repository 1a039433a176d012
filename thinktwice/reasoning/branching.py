"""Decode from chosen tokens over HTTP: probe for the top tokens, then prefill each of them."""

import asyncio
import math
import re
from dataclasses import dataclass, field

from thinktwice.backends import (
    Completion,
    CompletionOptions,
    NoPrefillError,
    get_capabilities,
    make_logprobs_error,
    update_capabilities,
    validate_capabilities,
    wait_until_ready,
)
from thinktwice.core.chain import Chain, Details, Token
from thinktwice.reasoning.prompting import BoundPredictor

BASE_MODEL_STOP_SEQUENCES = ("\nB:", "\nQuestion", "\n##", "\nA:")
"""A base model reads "A:" as the first of several options, or starts a new question or heading."""
_END_TOKEN = re.compile(r"|</s>|<eos>|<end_of_turn>|<[|｜].*[|｜]>")
_COMPARED_PREFIX_LENGTH = 24


@dataclass(frozen=True)
class PathDetails(Details):
    """The token at which a path leaves the branch point."""

    first_token: str


@dataclass(frozen=True)
class BranchPoint:
    """The prefix that all paths share, and the tokens that may follow it.

    `probe_tokens` creates one.

    Args:
        predictor: The predictor and the inputs to prompt with.
        trigger: The prefill that precedes every path.
        prefix: The greedy text between `trigger` and the branch point.
        prefix_tokens: The tokens of `prefix`.
        top_tokens: The next tokens with their probabilities, most probable first.
    """

    predictor: BoundPredictor
    trigger: str
    prefix: str
    prefix_tokens: list[Token]
    top_tokens: list[tuple[str, float]]
    _path_texts: list[asyncio.Future[str | None]] = field(default_factory=list, init=False)
    """In the order in which the paths were started. None for a path that failed."""

    @classmethod
    async def probe_tokens(
        cls, predictor: BoundPredictor, trigger: str, position: int, k: int
    ) -> BranchPoint:
        """Decode greedily up to the branch point, and get the top tokens there.

        Args:
            predictor: The predictor and the inputs to prompt with.
            trigger: The prefill that precedes every path.
            position: The number of tokens before the branch point.
            k: The number of top tokens to request.

        Returns:
            The branch point, which is earlier than `position` if the reply is shorter.
        """
        if (lm := predictor.model) is not None:  # Otherwise DSPy raises its own error below.
            await wait_until_ready(lm)
            validate_capabilities(lm.model, get_capabilities(lm), logprobs=True, prefill=True)
        reply = await predictor.complete(_make_options(trigger, "", max(k, 2), position + 1))
        if reply.thinking:
            raise NoPrefillError(lm.model, thinks=True)
        if not reply.token_logprobs:
            raise make_logprobs_error(lm.model, "sent no logprobs")
        position = min(position, len(reply.token_logprobs) - 1)
        tokens = reply.tokens[:position]
        prefix = reply.text[: tokens[-1].end] if tokens else ""
        return cls(predictor, trigger, prefix, tokens, reply.get_top_tokens(position))

    def list_branches(self, k: int) -> list[tuple[str, float]]:
        """Return the top `k` tokens and their probabilities, except those that end the reply."""
        return [branch for branch in self.top_tokens[:k] if not _END_TOKEN.fullmatch(branch[0])]

    async def decode_path(self, token: str, probability: float) -> Chain:
        """Return the greedy path from `token`, which has `probability`, with all its logprobs."""
        earlier_texts, path_text = list(self._path_texts), asyncio.Future[str | None]()
        self._path_texts.append(path_text)
        path = None
        try:
            completion = await self.continue_text(self.prefix + token)
            path = self._make_path(token, probability, completion)
        finally:
            path_text.set_result(path.text.strip() if path else None)
        # A chat template that trims the prefill gives " The", "The" and "\n" the same path. Only
        # the most probable token keeps it, whichever reply arrives first.
        if path_text.result() in [await asyncio.shield(text) for text in earlier_texts]:
            path.error = "It repeats another path."
        return path

    def _make_path(self, token: str, probability: float, completion: Completion) -> Chain:
        forced_text = self.prefix + token
        first, second, *_ = [*(top_probability for _, top_probability in self.top_tokens), 0]
        path = Chain(forced_text + completion.text, details=(PathDetails(token),))
        path.tokens = [
            *self.prefix_tokens,
            Token(len(self.prefix), len(forced_text), math.log(probability), first - second),
            *(next_token.shift_offsets(len(forced_text)) for next_token in completion.tokens),
        ]
        path.reasoning = (self.trigger + path.text).strip()
        if completion.text.strip() and not completion.tokens:
            path.error = "Its logprobs do not spell its text."
        else:
            path.truncated = completion.truncated
        return path

    async def continue_text(
        self, text: str, top_logprobs: int = 2, max_tokens: int | None = None
    ) -> Completion:
        """Request the continuation of a path.

        Args:
            text: The path so far, without the trigger.
            top_logprobs: The number of alternatives for each token.
            max_tokens: The limit for this request, instead of the predictor's.

        Returns:
            The new text and its tokens.
        """
        options = _make_options(self.trigger, text, top_logprobs, max_tokens)
        return await self.predictor.complete(options)

    def validate_prefill(self, paths: list[Chain]) -> None:
        """Raise `NoPrefillError` if `paths` show that the server ignores the prefill.

        If it drops the prefill, every path repeats the greedy reply. If it closes the prefill as
        a separate turn, the paths differ, but most start with the first word of a new reply.
        """
        lm = self.predictor.model
        replies = [
            path.text[len(self.prefix + path.first_token) :] for path in paths if not path.failure
        ]
        if len(replies) < 2 or not get_capabilities(lm).chat:
            return
        reply_prefixes = {reply.strip()[:_COMPARED_PREFIX_LENGTH] for reply in replies}
        greedy_prefix = (self.prefix + self.top_tokens[0][0]).strip()[:_COMPARED_PREFIX_LENGTH]
        is_uniform = len(reply_prefixes) == 1
        if is_uniform and greedy_prefix and reply_prefixes.pop().startswith(greedy_prefix):
            update_capabilities(lm, "different prefills all got the same reply", prefill=False)
            raise NoPrefillError(lm.model)
        first_words = tuple(f"{token} " for token, _ in self.top_tokens if token[:1].isupper())
        if sum(reply.startswith(first_words) for reply in replies) > len(replies) / 2:
            raise NoPrefillError(lm.model)  # This is too uncertain to update the capabilities.


def _make_options(
    trigger: str, forced_text: str, top_logprobs: int, max_tokens: int | None
) -> CompletionOptions:
    return CompletionOptions(
        prefill_text=trigger,
        forced_tokens=forced_text,
        request=None,
        raw_stop=BASE_MODEL_STOP_SEQUENCES,
        top_logprobs=top_logprobs,
        max_tokens=max_tokens,
    )
