"""Plain-text prompts from a `dspy.Predict`. DSPy's field markup lowers a small model's accuracy."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dspy
import pydantic
from dspy.lm15 import TextPart

from thinktwice.backends import (
    Completion,
    CompletionOptions,
    Conversation,
    apply_thinking_settings,
    get_capabilities,
    request_completion,
    resolve_lm,
    wait_until_ready,
)
from thinktwice.backends.dspy_internals import (
    format_field_value,
    get_refine_hint,
    parse_message_parts,
)
from thinktwice.backends.tracing import call_predictor
from thinktwice.core.chain import TraceEntry
from thinktwice.core.context import get_run_context
from thinktwice.core.errors import ConfigError, UnsupportedBackendError
from thinktwice.core.event_loop import await_on_background_loop
from thinktwice.core.values import convert_to_json, format_answer
from thinktwice.parsing import find_answer, get_answer_type
from thinktwice.signatures.annotations import (
    allows_none,
    get_choices,
    get_field_types,
    unwrap_decision,
    unwrap_type,
)
from thinktwice.signatures.numbers import get_bounds
from thinktwice.signatures.task import get_own_instructions

type Turn = tuple[str, str]
"""A user message and the reply to it. Either may be empty."""
type Demos = Sequence[Turn]
type Message = Mapping[str, Any]


@dataclass(frozen=True)
class BoundPredictor:
    """A predictor bound to the inputs of one call, which generates plain-text completions.

    Args:
        predict: A predictor from `Task.make_predictor`. It supplies the instructions, the demos
            and the generation settings. Its first output is the text to generate.
        inputs: The call's inputs by field name.
        demos: Built-in (question, reply) pairs. They are used unless `predict` has demos that
            include its first output.
        lm: The model to use instead of that of `predict` or of `dspy.settings`.
    """

    predict: dspy.Predict
    inputs: dict[str, Any]
    demos: Demos = ()
    lm: dspy.BaseLM | None = None

    @property
    def model(self) -> dspy.BaseLM:
        """The model that receives the requests, with the predictor's thinking settings."""
        settings = {**self.predict.config, **get_run_context().lm_config}
        return apply_thinking_settings(self.lm or resolve_lm(self.predict.lm), settings)

    async def complete(self, options: CompletionOptions, **config: Any) -> Completion:
        """Request one completion, and add it to the trace of the current sample.

        Args:
            options: How the reply starts, and its limits.
            config: Generation settings for this request only, such as `temperature`.

        Returns:
            The completion. Its `text` excludes the prefill and any thinking.
        """
        lm = self.model
        await wait_until_ready(lm)
        config = {**get_run_context().lm_config, **config}
        adapter = _PlainTextAdapter(options, self.demos, get_refine_hint(self.predict.signature))
        with dspy.context(adapter=adapter, trace=None):
            prediction = await call_predictor(self.predict, **self.inputs, lm=lm, config=config)
        completion: Completion = prediction.completion
        if dspy.settings.trace is not None:
            prefill_text = options.prefill_text if completion.prefilled else ""
            dspy.settings.trace.extend(self.make_trace(f"{prefill_text}{completion.text}".strip()))
        return completion

    def make_trace(self, text: str, outputs: dict[str, Any] | None = None) -> list[TraceEntry]:
        """Make the trace from which an optimizer may build a demo.

        Args:
            text: The value of the predictor's first output.
            outputs: The values of its other outputs. Unknown names are omitted.

        Returns:
            A list of one entry, whose values are JSON-compatible so that the demo can be saved.
        """
        text_field, *answer_fields = self.predict.signature.output_fields
        answers = {name: value for name, value in (outputs or {}).items() if name in answer_fields}
        prediction = dspy.Prediction(**{text_field: text}, **convert_to_json(answers))
        return [(self.predict, self.inputs, prediction)]


class _PlainTextAdapter(dspy.Adapter):
    """The signature's first output is the text to generate, and any others are its answers."""

    def __init__(self, options: CompletionOptions, builtin_demos: Demos, hint: str) -> None:
        super().__init__()
        self.options, self.builtin_demos, self.hint = options, builtin_demos, hint

    async def acall(
        self,
        lm: dspy.BaseLM,
        lm_kwargs: dict[str, Any],
        signature: type[dspy.Signature],
        demos: list[Any],
        inputs: dict[str, Any],
    ) -> list[dict[str, Any]]:
        conversation = self.format(signature, demos, inputs)
        if not get_capabilities(lm).media:
            _validate_no_media(lm.model, signature, [inputs, *demos])
        completion = await await_on_background_loop(
            request_completion(lm, conversation, self.options, lm_kwargs)
        )
        return [{**self.parse(signature, completion.text), "completion": completion}]

    def format(
        self, signature: type[dspy.Signature], demos: list[Any], inputs: dict[str, Any]
    ) -> Conversation:
        if self.builtin_demos:
            text_field = next(iter(signature.output_fields))
            demos = [demo for demo in demos if demo.get(text_field)]
        demo_turns = [turn for demo in demos for turn in _format_demo(signature, demo)]
        messages = _list_history_messages(signature, inputs, include_untyped=True)
        hint = self.hint and f"Hint from an earlier attempt: {self.hint}"
        *turns, (question, reply) = _merge_turns(
            [
                *(_format_history_message(signature, message) for message in messages),
                (format_question(signature, inputs), ""),
                (hint, ""),
            ]
        )
        if reply:  # The history ends with a reply, and no other input has a value.
            turns, question = [*turns, (question, reply)], ""
        all_turns = (*(demo_turns or self.builtin_demos), *turns)
        return Conversation(question, _format_instructions(signature), all_turns, (inputs, demos))

    def parse(self, signature: type[dspy.Signature], completion: str) -> dict[str, Any]:
        return {next(iter(signature.output_fields)): completion}


def format_question(signature: type[dspy.Signature], inputs: Any) -> str:
    """Format the inputs as a user message, without any history.

    Args:
        signature: The signature that declares the input fields.
        inputs: A dict or a `dspy.Example`. None values are omitted.

    Returns:
        The value alone if the signature has one input, and otherwise a labelled line for each.
    """
    fields = _get_question_fields(signature)
    texts = {
        name: format_field_value(field, inputs[name])
        for name, field in fields.items()
        if inputs.get(name) is not None
    }
    if len(fields) == 1:
        return "".join(texts.values())
    return "\n".join(f"{_format_label(name)}: {text}" for name, text in texts.items())


def validate_demos(predictor: dspy.Predict) -> None:
    """Raise `ConfigError` if `predictor` has a demo that the prompt would omit."""
    signature = predictor.signature
    for index, demo in enumerate(predictor.demos):
        if not (isinstance(demo, Mapping | dspy.Example) and _format_demo(signature, demo)):
            raise ConfigError(
                f"demos[{index}] must be a dict or dspy.Example with an input "
                f"({', '.join(signature.input_fields)}) and an output "
                f"({', '.join(signature.output_fields)}), not {demo!r:.120}."
            )


def _validate_no_media(model: str, signature: type[dspy.Signature], examples: list[Any]) -> None:
    messages = [
        message
        for example in examples
        for message in _list_history_messages(signature, example, include_untyped=True)
    ]
    for name, field in _get_question_fields(signature).items():
        for value in (example.get(name) for example in (*examples, *messages)):
            if isinstance(value, str | dspy.History | None):
                continue
            parts = parse_message_parts(format_field_value(field, value))
            if not all(isinstance(part, TextPart) for part in parts):
                raise UnsupportedBackendError(
                    f"The input '{name}' contains an image or other media, but {model} accepts "
                    "only text. Use a chat model that accepts that media type."
                )


def _get_question_fields(signature: type[dspy.Signature]) -> dict[str, Any]:
    """Return the input fields other than histories."""
    return {name: field for name, field in signature.input_fields.items() if not _is_history(field)}


# Instructions


def _format_instructions(signature: type[dspy.Signature]) -> str:
    _, *answer_fields = signature.output_fields
    lines = [get_own_instructions(signature)]
    for name, field in signature.input_fields.items():
        if description := _get_description(name, field):
            lines.append(f"{_format_label(name)}: {description}")
    for name in answer_fields:
        field = signature.output_fields[name]
        descriptions = [_get_description(name, field)]
        # The reasoning needs the choices, a number's scale, and the record fields to look for.
        if get_choices(field.annotation) or get_field_types(field.annotation):
            descriptions.append(get_answer_type(field.annotation).describe_format())
        elif get_bounds(annotation := field.rebuild_annotation()):
            descriptions.append(get_answer_type(annotation).describe_format())
        description = "; ".join(filter(None, descriptions))
        if description or answer_fields != ["answer"]:
            suffix = f" ({description})" if description else ""
            lines.append(f"Work out the {_format_label(name).lower()}{suffix}.")
    return "\n".join(filter(None, lines))


def _get_description(name: str, field: Any) -> str:
    """Return the field's `desc`, unless it is DSPy's placeholder."""
    description = field.json_schema_extra.get("desc") or ""
    return "" if description == f"${{{name}}}" else description


def _format_label(name: str) -> str:
    return name.replace("_", " ").capitalize()


# Demos and history


def _format_demo(signature: type[dspy.Signature], demo: Any) -> list[Turn]:
    """Return the demo's history and then its own turn, or nothing if it lacks input or output."""
    question, reply = format_question(signature, demo), _format_reply(signature, demo)
    messages = _list_history_messages(signature, demo)
    history = [_format_history_message(signature, message) for message in messages]
    return _merge_turns([*history, (question, reply)]) if reply and (question or history) else []


def _format_reply(signature: type[dspy.Signature], example: Any) -> str:
    """Return the example's text, followed by its answers unless the text states them."""
    fields = signature.output_fields
    text_field, *answer_fields = fields
    text = str(example.get(text_field) or "").strip()
    answers = {
        name: unwrap_decision(example[name])
        for name in answer_fields
        if name in example and (example[name] is not None or allows_none(fields[name].annotation))
    }
    if len(answers) == len(answer_fields) == 1:
        match = find_answer(text, fields[answer_fields[0]].annotation)
        answer = format_answer(answers[answer_fields[0]])
        period = "" if "\n" in answer or answer.endswith((".", "!", "?")) else "."
        suffix = "" if match and match.stated else f"The answer is {answer}{period}"
    else:
        suffix = format_answer(answers) if answers else ""
    return f"{text}\n{suffix}".strip()


def _is_history(field: Any) -> bool:
    return unwrap_type(field.annotation) is dspy.History


def _list_history_messages(
    signature: type[dspy.Signature], example: Any, *, include_untyped: bool = False
) -> list[Message]:
    """Return the messages in the history fields of a demo, or of a call's inputs.

    With `include_untyped`, any `dspy.History` value counts, whatever its field's type.
    """
    names = [name for name, field in signature.input_fields.items() if _is_history(field)]
    return [
        message
        for name, value in example.items()
        if name in names or (include_untyped and isinstance(value, dspy.History))
        for message in _parse_history(name, value)
    ]


def _parse_history(name: str, value: Any) -> list[Message]:
    """Accept a `dspy.History`, a list of messages, or the dict of a demo loaded from JSON."""
    if not value:
        return []
    try:
        return dspy.History.model_validate(
            {"messages": value} if isinstance(value, list) else value
        ).messages
    except pydantic.ValidationError:
        raise ConfigError(
            f"The input '{name}' must be dspy.History(messages=[{{...}}]), not {value!r:.80}."
        ) from None


def _format_history_message(signature: type[dspy.Signature], message: Message) -> Turn:
    """Convert `message` to a turn, or raise `ConfigError`, so that no message is dropped."""
    question, reply = format_question(signature, message), _format_reply(signature, message)
    other_values = {name: value for name, value in message.items() if name not in signature.fields}
    if (question and reply) or not other_values:
        return question, reply
    if "role" in other_values:
        match message:
            case {"role": "user", "content": str(content)}:
                return content, ""
            case {"role": "assistant", "content": str(content)}:
                return "", content.strip()
    elif question:  # The reply is under the output names of another signature.
        return question, format_answer(other_values)
    raise ConfigError(
        f"The history message {message!r:.120} cannot be sent. Give it the signature's input "
        f"fields ({', '.join(_get_question_fields(signature))}), or 'role' as 'user' or "
        "'assistant' with 'content' as a string. A system message belongs in the signature's "
        "instructions."
    )


def _merge_turns(turns: Iterable[Turn]) -> list[Turn]:
    """Join consecutive messages of one role, as many chat templates require roles to alternate."""
    merged: list[Turn] = []
    for question, reply in turns:
        if merged and not (question and merged[-1][1]):
            previous_question, previous_reply = merged.pop()
            question = "\n\n".join(filter(None, [previous_question, question]))
            reply = "\n\n".join(filter(None, [previous_reply, reply]))
        merged.append((question, reply))
    return merged
