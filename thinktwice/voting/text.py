"""Compare text answers, and score how typical one is among the others."""

import re
from collections import Counter
from collections.abc import Iterable
from math import fsum
from statistics import median

from thinktwice.core.chain import Chain
from thinktwice.core.values import format_answer
from thinktwice.metrics.grading import count_words
from thinktwice.parsing import (
    MAX_NORMALIZED_LENGTH,
    is_code,
    is_same_text,
    strip_article,
)

MIN_SENTENCE_WORDS = 5
_ANSWER_PREFIX = re.compile(
    r"\s*+(?:(?:[Ii]t is|[Ii]t['’]s|[Tt]he answer is) (?=\S)|[Ii]n (?=\d{4}\.?\Z))"
)
_QUESTION = re.compile(r"(?i)\b(?:what|which|who) (is|are|was|were) ([^?\n]{1,200})\??\s*\Z")
_UNSPACED_WORD = re.compile("[\u3040-\u30ff\u4e00-\u9fff]{2}")  # Chinese and Japanese


def is_same_text_answer(a: str, b: str, question: str = "") -> bool:
    """Return whether `a` and `b` are the same text, ignoring any restatement of `question`."""
    return is_same_text(a, b) or is_same_text(*(_strip_boilerplate(t, question) for t in (a, b)))


def _strip_boilerplate(text: str, question: str) -> str:
    """Remove the words that only introduce an answer: "It is", or the subject of `question`."""
    if len(text) > MAX_NORMALIZED_LENGTH or "\n" in text.strip() or is_code(text):
        return text
    if prefix := _ANSWER_PREFIX.match(text):
        text = text[prefix.end() :]
    elif match := _QUESTION.search(question[-300:]):
        verb, subject = match[1], re.escape(match[2].strip())
        restatement = rf"(?i)\A\s*{subject} {verb} (?=\S)|(?<=\S) {verb} {subject}\.?\s*\Z"
        text = re.sub(restatement, "", text, count=1)
    return strip_article(text)


def estimate_word_count(text: str) -> int:
    """Count the words in `text`, taking two Chinese or Japanese characters as one word."""
    return len(text.split()) + len(_UNSPACED_WORD.findall(text))


def are_sentences(texts: Iterable[str]) -> bool:
    """Return whether the median length of `texts` is at least `MIN_SENTENCE_WORDS`."""
    word_counts = (estimate_word_count(text[:MAX_NORMALIZED_LENGTH]) for text in texts)
    return median(word_counts) >= MIN_SENTENCE_WORDS


class CentralityScorer:
    """Scores an answer by its word overlap with the others, ignoring the words of `question`."""

    def __init__(self, question: str) -> None:
        self._question = question
        self._word_counts: dict[Chain, Counter[str]] = {}
        self._overlaps: dict[tuple[Chain, Chain], float] = {}

    def compute_score(self, chain: Chain, chains: Iterable[Chain]) -> float:
        """Return the sum of the word F1 between the answer of `chain` and each of `chains`."""
        pairs = [(chain, other) for other in chains]
        for pair in set(pairs) - self._overlaps.keys():
            a, b = map(self._count_words, pair)
            self._overlaps[pair] = 2 * (a & b).total() / max(a.total() + b.total(), 1)
        return fsum(self._overlaps[pair] for pair in pairs)

    def _count_words(self, chain: Chain) -> Counter[str]:
        if chain not in self._word_counts:
            counts = count_words(format_answer(chain.answer)[: 5 * MAX_NORMALIZED_LENGTH].lower())
            if isinstance(chain.answer, str):
                for word in count_words(self._question[-MAX_NORMALIZED_LENGTH:].lower()):
                    del counts[word]
            self._word_counts[chain] = counts
        return self._word_counts[chain]
