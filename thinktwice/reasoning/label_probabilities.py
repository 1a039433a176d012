"""The probability of each option of a label, from the top logprobs of one reply.

The reply is one path through a tree of tokens. Each alternative that leaves the path is credited to
the options that it could begin, and the totals are normalized over the options. So an alternative
that begins none, such as a quote, takes nothing away, and neither does one in another case.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dspy.lm15 import TokenLogprob, TopLogprob

from thinktwice.backends.logprobs import (
    REPLACEMENT_CHARACTER,
    iterate_token_bytes,
    rank_top_logprobs,
)
from thinktwice.core.chain import Details

_MARKUP_CHARACTERS = """"'“„«「*`(["""
_WORD_SEPARATOR = re.compile(r"(?<=\w)[\s_-]")
_LABEL_END = re.compile(rb"[^\w\x80-\xff+#]")


@dataclass(frozen=True)
class LabelDetails(Details):
    """The probability of each option of a choice or a boolean, highest first."""

    probabilities: dict[Any, float]


def compute_label_probabilities(
    preamble: Sequence[TokenLogprob],
    tokens: Sequence[TokenLogprob],
    options: Mapping[str, Any],
    answer: Any,
) -> dict[Any, float] | None:
    """Return the probability of each option, highest first.

    Args:
        preamble: The reply's tokens before its label, such as those of "The answer is".
        tokens: The reply's tokens, from the first one of its label.
        options: Each accepted name, with its value. Several names may have one value.
        answer: The value that the reply names.

    Returns:
        The probabilities by value, or None if `tokens` do not spell a name of `answer`.
    """
    tree = _OptionTree(options)
    totals: defaultdict[Any, float] = defaultdict(float)
    path, path_probability, candidates = b"", 1.0, tree.values

    def add_branches(branches: Mapping[tuple[Any, ...], float]) -> None:
        for values, probability in branches.items():
            for value in values:
                totals[value] += path_probability * probability / len(values)

    for token in preamble[:1]:  # Its alternatives are replies that start with the label.
        for top in rank_top_logprobs(token):
            values = tree.match_options(tree.append_token(path, top))
            if top.token != token.token and values != tree.values:
                add_branches({values: math.exp(top.logprob)})
        path_probability = max(0, 1 - sum(totals.values()))
    for token in tokens:
        next_path = tree.append_token(path, token)
        if answer not in (next_candidates := tree.match_options(next_path)):
            return None
        branches = _list_branches(tree, path, token, candidates)
        # Variants of the generated token are assumed to continue as the reply does.
        step_probability = branches.pop(next_candidates)
        add_branches(branches)
        path, candidates = next_path, next_candidates
        path_probability *= step_probability
        if len(candidates) == 1:
            break
    # Without the end-of-reply token's logprobs, "card lost" may be as probable as "card".
    longer_options = tree.match_options(path + b" ") if len(candidates) > 1 else ()
    add_branches({tuple(dict.fromkeys([answer, *longer_options])): 1})
    if not (total := sum(totals.values())):
        return None
    ranking = sorted(tree.values, key=lambda value: (-totals[value], value != answer))
    return {value: totals[value] / total for value in ranking}


def find_missed_options(token: TokenLogprob, options: Mapping[str, Any]) -> list[Any]:
    """Return the options that greedy decoding missed because they have several spellings.

    Only whole names count, since "The" need not be the start of "theft".

    Args:
        token: The first token of the reply's label.
        options: Each accepted name, with its value.
    """
    tree, ranking = _OptionTree(options), rank_top_logprobs(token)
    if not ranking or token.logprob < ranking[0].logprob:
        return []  # It was sampled.
    totals: defaultdict[Any, float] = defaultdict(float)
    for top in ranking:
        for value in tree.match_whole_name(tree.append_token(b"", top)):
            totals[value] += math.exp(top.logprob)
    return [value for value, total in totals.items() if total > math.exp(token.logprob)]


def _list_branches(
    tree: _OptionTree, path: bytes, token: TokenLogprob, candidates: tuple[Any, ...]
) -> dict[tuple[Any, ...], float]:
    """Return the probability that the token after `path` narrows `candidates` to each subset."""
    listed: list[TokenLogprob | TopLogprob] = list(rank_top_logprobs(token))
    if all(top.token != token.token for top in listed):  # A sampled token may be below the top.
        listed.append(token)
    probabilities = [math.exp(top.logprob) for top in listed]
    branches: defaultdict[tuple[Any, ...], float] = defaultdict(float)
    generated = tree.match_options(tree.append_token(path, token))
    for top, probability in zip(listed, probabilities, strict=True):
        reply = tree.append_token(path, top)
        values = tree.match_options(reply)
        if values == generated:
            branches[values] += probability
        elif not values and REPLACEMENT_CHARACTER in top.token:  # The server lost its bytes.
            others = (value for value in candidates if value not in generated)
            branches[tuple(filter(tree.has_multibyte_name, others))] += probability
        elif whole_name := tree.match_whole_name(reply):
            branches[whole_name] += probability
        elif values != tree.values:  # Otherwise it is only markup.
            branches[values] += probability
    branches.setdefault(generated, math.exp(token.logprob))
    # An option that is not listed gets the most that the list leaves possible.
    missing = [value for value in candidates if not any(value in values for values in branches)]
    for value in missing:
        branches[value,] = min(*probabilities, max(0, 1 - sum(probabilities)) / len(missing))
    return branches


class _OptionTree:
    """Matches the start of a reply against the names of the options, ignoring markup and case."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.values = tuple(dict.fromkeys(options.values()))
        value_by_folded_name = {name.casefold(): value for name, value in options.items()}
        self._ignores_case = all(
            value_by_folded_name[name.casefold()] == value for name, value in options.items()
        )
        markup = set(_MARKUP_CHARACTERS)
        first_characters = {name[:1] for name in options}
        if len(first_characters) > 1 or any(markup.issuperset(name) for name in options):
            markup -= first_characters  # They tell options apart, as in "a" and "[b]".
        self._leading_markup = re.compile(rf"\A[\s{re.escape(''.join(markup))}]+")
        self._names = [
            (self._normalize_reply(name.encode()), value) for name, value in options.items()
        ]

    def append_token(self, path: bytes, token: TokenLogprob | TopLogprob) -> bytes:
        """Return `path` followed by `token`, in the encoding that matches an option, if any."""
        # The end-of-reply token has no text, so it is a NUL, which ends a label.
        replies = [path + (data or b"\0") for data in iterate_token_bytes(token)]
        return next(filter(self.match_options, replies), replies[0])

    def has_multibyte_name(self, option: Any) -> bool:
        return any(value == option and not name.isascii() for name, value in self._names)

    def match_options(self, reply: bytes) -> tuple[Any, ...]:
        """Return the options that `reply` is the start of, or else the longest that it contains."""
        text = self._normalize_reply(reply)
        matches = [value for name, value in self._names if name.startswith(text)]
        if not matches:
            complete = [
                (name, value)
                for name, value in self._names
                if text.startswith(name) and _LABEL_END.match(text, len(name))
            ]
            matches = [max(complete, key=lambda item: len(item[0]))[1]] if complete else []
        return tuple(value for value in self.values if value in matches)

    def match_whole_name(self, reply: bytes) -> tuple[Any, ...]:
        """Return the option that `reply` names in full, as "No" does although it begins "None"."""
        text = self._normalize_reply(reply)
        return tuple(value for name, value in self._names if name == text)[:1]

    def _normalize_reply(self, reply: bytes) -> bytes:
        """The result is bytes, since a token may end inside a character."""
        text = self._leading_markup.sub("", reply.decode(errors="surrogateescape"))
        text = _WORD_SEPARATOR.sub(" ", text.casefold() if self._ignores_case else text)
        return text.encode(errors="surrogateescape")
