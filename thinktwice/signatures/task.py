"""A validated DSPy signature: its question, its voted outputs and its predictors."""

import copy
import re
from collections.abc import Callable, Iterable
from decimal import Decimal  # noqa: F401  (DSPy finds a string's type names in calling frames)
from fractions import Fraction  # noqa: F401
from functools import partial
from itertools import islice
from typing import Any

import dspy

from thinktwice.core.errors import ConfigError, validate_count, validate_number
from thinktwice.signatures.annotations import allows_none
from thinktwice.signatures.answer_types import Math  # noqa: F401
from thinktwice.signatures.decisions import get_decision_outputs, replace_decision_outputs
from thinktwice.signatures.records import list_voted_fields

SignatureLike = str | type[dspy.Signature]

_DEFAULT_INSTRUCTIONS = re.compile(r"Given the fields [`\w, ]*, produce the fields [`\w, ]*\.")
GENERATION_SETTINGS: dict[str, Callable[[str, Any], None]] = {
    "temperature": validate_number,
    "top_p": validate_number,
    "max_tokens": validate_count,
    "top_k": validate_count,
    "seed": partial(validate_count, minimum=0),
}
"""The validator of each standard generation setting."""
RESERVED_INPUTS = ("config", "demos", "lm", "signature")
MAX_SENTENCE_LENGTH = 1000  # `_ASKS_FOR_AMOUNT` takes quadratic time.
_ASKS_FOR_AMOUNT = re.compile(r"\bhow (?:many|much|old|far)\b[^.?!]*[.?!]?\Z", re.IGNORECASE)
_BARE_ARITHMETIC = re.compile(
    r"(?i)(?:what is|what's|calculate|times|plus|minus|divided by|of|[\W\dx])+"
)
_ANSWER_NAMES = re.compile(
    r"(?i)(?:final )?(?:answer|result|antwort|r[eé]ponse|respuesta|r[ei]sposta"
    r"|ответ|答案|回答|答え|정답)"
)


def is_generic_answer_name(name: str) -> bool:
    """Return whether the output `name` is a word such as "answer", which describes no task."""
    return bool(_ANSWER_NAMES.fullmatch(name.replace("_", " ")))


def get_question(inputs: dict[str, Any], declared: Iterable[str]) -> str:
    """Return the input named `question`, or else the last text input in `declared` order."""
    return str(inputs.get(_find_question_field([*sorted(inputs), *declared], inputs) or "", ""))


def asks_for_number(question: str) -> bool:
    """Check whether an untyped question expects a number. False if uncertain: text can hold one."""
    suffix = question[-MAX_SENTENCE_LENGTH:]
    is_numeric = _ASKS_FOR_AMOUNT.search(suffix) or (
        suffix == question and _BARE_ARITHMETIC.fullmatch(question)
    )
    return bool(is_numeric) and any(islice(re.finditer(r"\d[\d,.]*", question), 1, 2))


def list_required_inputs(signature: type[dspy.Signature]) -> list[str]:
    fields = signature.input_fields.items()
    return [
        name for name, field in fields if field.is_required() and not allows_none(field.annotation)
    ]


def _find_question_field(names: Iterable[str], inputs: dict[str, Any]) -> str | None:
    text_names = [name for name in names if isinstance(inputs.get(name), str)]
    return "question" if "question" in text_names else next(reversed(text_names), None)


class Task:
    """A user's signature, with the outputs that a method must produce and vote on.

    `thinktwice.parsing.get_task_answer_type` returns its `AnswerType`.

    Args:
        signature: A `dspy.Signature`, or a string such as "question -> answer: int".
    """

    def __init__(self, signature: SignatureLike) -> None:
        try:
            self.signature = dspy.ensure_signature(signature)
            outputs = replace_decision_outputs(self.signature).output_fields
        except (ValueError, AttributeError, SyntaxError) as error:
            raise ConfigError(
                f"signature={signature!r} is invalid; use the form 'question -> answer: int'. "
                f"{error}"
            ) from None
        if reserved := [name for name in self.signature.input_fields if name in RESERVED_INPUTS]:
            raise ConfigError(f"DSPy reserves the input name '{reserved[0]}'. Rename that field.")
        if not outputs or not self.signature.input_fields:
            raise ConfigError(
                f"signature={signature!r} needs at least one input field and one output field."
            )
        self.outputs: dict[str, Any] = {
            name: field.rebuild_annotation() for name, field in outputs.items()
        }
        if len(outputs) > 1 and self.outputs.get("reasoning") in (str, dspy.Reasoning):
            del self.outputs["reasoning"]  # The chain's text supplies this output.
        self.voted = list_voted_fields(self.outputs)

    @property
    def answer_field(self) -> str:
        """The name of the first voted output."""
        return self.voted[0]

    @property
    def answer_annotation(self) -> Any:
        """The annotation of `answer_field`."""
        return self.outputs[self.answer_field]

    @property
    def decisions(self) -> dict[str, Any]:
        """The class of each `Choice`, `Score` or `Noul` output. `outputs` has its plain type."""
        return get_decision_outputs(self.signature)

    @property
    def own_instructions(self) -> str:
        """The user's instructions, or "" if the signature has DSPy's default."""
        return get_own_instructions(self.signature)

    def get_question_field(self, inputs: dict[str, Any]) -> str | None:
        """Return the key of the question in `inputs`, or None if no input is text."""
        return _find_question_field(self.signature.input_fields, inputs)

    def get_question(self, inputs: dict[str, Any]) -> str:
        """Return the question in `inputs`, or "" if no input is text."""
        return get_question(inputs, self.signature.input_fields)

    def copy_without_commentary(self) -> Task:
        """Return a copy of the task that has only the voted outputs."""
        task = copy.copy(self)
        task.outputs = {name: self.outputs[name] for name in self.voted}
        return task

    def validate_inputs(self, inputs: dict[str, Any]) -> None:
        """Raise `ConfigError` if `inputs` lacks a required field."""
        fields = self.signature.input_fields
        if missing := [name for name in list_required_inputs(self.signature) if name not in inputs]:
            raise ConfigError(f"Missing input '{missing[0]}'. Pass {', '.join(fields)} by name.")

    def make_predictor(
        self, output_name: str, instructions: str = "", **config: Any
    ) -> dspy.Predict:
        """Create a predictor that generates one free-text field from the user's inputs.

        Args:
            output_name: The name of that field. It gets a suffix if the signature uses the name.
            instructions: Text to append to the user's instructions.
            config: Generation settings, such as `temperature`.

        Returns:
            The predictor. The user's outputs follow the new field, so that labelled examples are
            valid demos.
        """
        for name in config.keys() & GENERATION_SETTINGS.keys():
            if config[name] is not None:
                GENERATION_SETTINGS[name](name, config[name])
        signature = replace_decision_outputs(self.signature)
        if output_name in signature.output_fields and output_name not in self.outputs:
            signature = signature.delete(output_name)
        while output_name in signature.fields:
            output_name += "_text"
        signature = signature.prepend(output_name, dspy.OutputField(), str)
        if combined := "\n".join(filter(None, [self.own_instructions, instructions])):
            signature = signature.with_instructions(combined)
        return dspy.Predict(signature, **config)


def get_own_instructions(signature: type[dspy.Signature]) -> str:
    """Return the instructions, or "" if they are the default that DSPy generates."""
    instructions: str = signature.instructions
    return "" if _DEFAULT_INSTRUCTIONS.fullmatch(instructions) else instructions
