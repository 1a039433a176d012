"""Parse multiple-choice options, and resolve which of them a gold answer selects."""

import json
import re
import reprlib
from itertools import combinations
from string import ascii_uppercase as LETTERS
from typing import Any, Literal

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.datasets.cells import format_cell, is_blank, validate_cell

type Options = dict[str, str]  # {the dataset's label: the option's text}
Numbering = Literal["from-0", "from-1", "text"]
"""Whether an integer gold is an option's index (from 0 or from 1), or an option's text."""

NUMBERINGS: tuple[Numbering, ...] = ("from-0", "from-1", "text")
_FORMAT_HINT = 'Write them as a list of strings, like ["red", "blue"].'
_INLINE_OPTION = re.compile(
    r"(?<!\w)\(?([A-Z])[).:]\s*(\S.*?)(?=\s+\(?[A-Z][).:]|\s*$)", re.MULTILINE
)


def make_letter_type(option_count: int) -> Any:
    """Return `Literal["A", "B", ...]` with `option_count` letters."""
    return Literal[tuple(LETTERS[:option_count])]


def parse_options(options: Any) -> Options:
    """Parse a list, a dict, labelled records, JSON, or a string delimited by `|` or newlines."""
    if isinstance(options, str):
        try:
            options = json.loads(options)
        except ValueError, RecursionError:
            options = re.split(r"\s*[|\n]\s*", options.strip())
    validate_cell(options, "options")
    if _has_label(options):
        pairs = zip(options["label"], options["text"], strict=False)
        options = [{"label": label, "text": text} for label, text in pairs]
    if isinstance(options, list) and all(map(_has_label, options)):
        labels = [str(option["label"]) for option in options]
        if len(set(labels)) < len(labels):
            raise ConfigError(f"two options have the same label, in {labels}. {_FORMAT_HINT}")
        options = {str(option["label"]): option["text"] for option in options}
    if isinstance(options, list | dict) and _may_reveal_gold(options):
        raise ConfigError(
            f"the options contain more than their texts, which may reveal the gold. {_FORMAT_HINT}"
        )
    if isinstance(options, list) and len(options) <= len(LETTERS):
        options = {
            letter: re.sub(rf"^(\(?{letter}\)\s*)+", "", format_cell(option))
            for letter, option in zip(LETTERS, options, strict=False)
            if not is_blank(option)
        }
    if not isinstance(options, dict) or len(options) == 1 or len(options) > len(LETTERS):
        raise ConfigError(
            'the options must be 2 to 26 strings, like ["red", "blue"] or red|blue, '
            f"not {reprlib.repr(options)}."
        )
    return {str(label): format_cell(text) for label, text in options.items()}


def _has_label(option: Any) -> bool:
    return isinstance(option, dict) and {"label", "text"} <= option.keys()


def _may_reveal_gold(options: list[Any] | dict[str, Any]) -> bool:
    """Detect [{"text": "red", "correct": true}], {"labels": [1, 0], ...} and {"red": 1}."""
    if isinstance(options, list):
        return any(isinstance(option, dict) for option in options)
    values = options.values()
    are_scores = all(value in (0, 1) for value in values) and any(len(key) > 1 for key in options)
    return are_scores or any(isinstance(value, list | dict) for value in values)


def parse_inline_options(question: str) -> Options:
    """Return the options that are part of `question`, as in "(A) red (B) blue"."""
    options = dict(_INLINE_OPTION.findall(question))
    return options if {"A", "B"} <= options.keys() else {}


def format_options(options: Options) -> str:
    """Format `options` as "(A) red (B) blue". The letters follow their order, not their labels."""
    pairs = zip(LETTERS, options.values(), strict=False)
    return " ".join(f"({letter}) {text}" for letter, text in pairs)


def list_option_aliases(letter: str, options: Options) -> list[str]:
    """Return the strings besides `letter` that identify its option, for an output of type `str`."""
    text = list(options.values())[LETTERS.index(letter)]
    is_option_letter = text.upper() in list(LETTERS[: len(options)])
    return [f"({letter})", f"({letter}) {text}", *([] if is_option_letter else [text])]


def list_selections(gold: Any, options: Options) -> list[str]:
    """Split a gold into references to options. A list, a 0/1 mask, "A, C" and "AC" have several."""
    if isinstance(gold, list):
        if len(gold) == len(options) and all(item in (0, 1) for item in gold):
            return [label for label, is_correct in zip(options, gold, strict=True) if is_correct]
        return [str(item) for item in gold]
    text = str(int(gold) if isinstance(gold, float) and gold.is_integer() else gold)
    labels = re.findall(r"[^\s,;|()]", text)
    is_single = text.casefold() in map(str.casefold, options.values()) or text.isdecimal()
    is_label_list = len(set(labels)) == len(labels) > 1 and set(labels) <= options.keys()
    return labels if is_label_list and not is_single else [text]


def find_letter(selection: str, options: Options, numbering: Numbering) -> str | None:
    """Return the letter of the option that `selection` identifies by label, index or text."""
    labels = [label.casefold() for label in options]
    if (label := selection.strip("().").casefold()) in labels:
        return LETTERS[labels.index(label)]
    if selection.isdecimal() and numbering != "text":
        # The index counts blank options, which `options` omits.
        index = int(selection) - (numbering == "from-1")
        label = LETTERS[index : index + 1].casefold() if index >= 0 else ""
        return LETTERS[labels.index(label)] if label in labels else None
    return find_letter_by_text(selection, options)


def find_letter_by_text(text: str, options: Options) -> str | None:
    """Return the letter of the option with this text, preferring a case-sensitive match."""
    for normalize in (str, str.casefold):
        texts = [normalize(option) for option in options.values()]
        if normalize(text) in texts:
            return LETTERS[texts.index(normalize(text))]
    return None


class NumberingDetector:
    """Infers from a whole gold column whether its integers are option indexes or option texts."""

    def __init__(self) -> None:
        self.has_numbers = False
        self._all_match_texts, self._all_match_labels = True, True
        self._valid_numberings = set(NUMBERINGS)
        # For each pair of numberings, the first gold that they resolve to different options.
        self._conflicts: dict[frozenset[Numbering], str] = {}

    def add_selection(self, selection: str, options: Options, location: str) -> None:
        self.has_numbers |= selection.isdecimal() and selection not in options
        letters = {name: find_letter(selection, options, name) for name in NUMBERINGS}
        is_label = selection.strip("().").casefold() in map(str.casefold, options)
        self._all_match_labels &= is_label
        self._all_match_texts &= find_letter_by_text(selection, options) is not None
        if not selection.isdecimal() and not is_label:
            self._valid_numberings &= {"text"}
        self._valid_numberings -= {name for name, letter in letters.items() if letter is None}
        for first, second in combinations(NUMBERINGS, 2):
            if letters[first] != letters[second]:
                pair = frozenset((first, second))
                self._conflicts.setdefault(pair, f"{location} has {selection!r}")

    @property
    def are_option_texts(self) -> bool:
        """Whether a gold such as "a" is an option's text, and not the label A."""
        return self._all_match_texts and not self._all_match_labels

    def infer_numbering(self) -> Numbering:
        """Return the numbering that resolves every gold, or raise if two valid ones disagree."""
        for pair, example in self._conflicts.items():
            if pair <= self._valid_numberings:
                flags = (f"--gold-numbers {name}" for name in sorted(self._valid_numberings))
                raise ConfigError(
                    f"{example}, which may mean more than one option. Pass {' or '.join(flags)}."
                )
        # If none is valid, converting the golds reports the row that cannot be resolved.
        return next((name for name in NUMBERINGS if name in self._valid_numberings), "text")
