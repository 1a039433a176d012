"""Parse one record into the inputs that the model receives, its options and its gold cells."""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from textwrap import dedent
from typing import Any, get_origin

from thinktwice.core.errors import ConfigError
from thinktwice.core.values import convert_to_json, get_mapping
from thinktwice.evaluation.datasets.cells import (
    Conversation,
    decode_json_cell,
    ends_with_reply,
    find_text_path,
    format_cell,
    get_cell,
    is_blank,
    is_conversation,
    validate_cell,
)
from thinktwice.evaluation.datasets.columns import Layout
from thinktwice.evaluation.datasets.options import Options, format_options, parse_options
from thinktwice.parsing import extract_answer, normalize_field_name, strip_thousands_commas
from thinktwice.signatures import Math
from thinktwice.signatures.annotations import unwrap_type

_MAX_DIGITS = 4000
_INTEGER_LIMIT = 10**_MAX_DIGITS
_OVERLONG_NUMBER = re.compile(rf"\d{{{_MAX_DIGITS + 1}}}")
_PROMPT_ROLES = ("system", "developer", "user", "human", "tool")


@dataclass(frozen=True)
class ParsedRecord:
    """A record as JSON values by field name. A gold is None, a string, number, list or dict."""

    inputs: dict[str, Any]
    golds: dict[str, Any]
    options: Options


def parse_record(
    record: Mapping[str, Any],
    layout: Layout,
    input_types: Mapping[str, Any],
    output_types: Mapping[str, Any],
) -> ParsedRecord:
    """Read the columns of `layout` from a flattened record. The types are by field name."""

    def read_cell(column: str | None) -> Any:
        if not column:
            return None
        validate_cell(value := get_cell(record, column), column)
        return value

    def read_gold(column: str, annotation: Any) -> Any:
        value = decode_json_cell(read_cell(column))
        is_reply = ends_with_reply(value) and get_origin(unwrap_type(annotation)) is not list
        if is_reply or (column == layout.question_column and is_conversation(value)):
            value = decode_json_cell(_get_reply(value))
        validate_cell(value, column)
        return _parse_gold(value)

    golds = {name: read_gold(column, output_types[name]) for name, column in layout.outputs.items()}
    inputs = {
        name: _parse_input(read_cell(column), input_types.get(name, str))
        for name, column in layout.inputs.items()
    }
    question_cell = read_cell(layout.question_column)
    if is_blank(question_cell):
        raise ConfigError(f"{layout.question_column!r} is empty. Fill it in or delete the row.")
    options = parse_options(read_cell(layout.options) or [*map(read_cell, layout.option_columns)])
    options_input = layout.options_input
    if options_input and isinstance(inputs[options_input], str):
        inputs[options_input] = format_options(options)
    is_text_question = input_types.get(layout.primary_input, str) is str
    messages = decode_json_cell(question_cell) if is_text_question else None
    _validate_gold_is_not_sent(layout, golds, messages if is_conversation(messages) else None)
    if is_text_question:
        question = _format_question(question_cell, layout)
        if not is_blank(context := read_cell(layout.context)):
            question = f"{format_cell(context)} {question}"
        if options and not options_input:
            question += f"\nAnswer Choices: {format_options(options)}"
        inputs[layout.primary_input] = question
    return ParsedRecord(inputs, golds, options)


def extract_final_answer(value: Any) -> str | float | None:
    """Return a scalar gold without the worked solution that GSM8K and MATH put before it."""
    if abs(value) >= _INTEGER_LIMIT if type(value) is int else _OVERLONG_NUMBER.search(str(value)):
        raise ConfigError(f"the answer has over {_MAX_DIGITS:,} digits. Delete the row.")
    if is_blank(value):
        return None
    if type(value) in (int, float):
        return value
    text = format_cell(dedent(value) if isinstance(value, str) else value)
    if match := re.search(r"(?:^|\s)#### *(\S.*)$", text):
        return strip_thousands_commas(match[1])
    return str(extract_answer(text, Math) or text) if "\\boxed" in text else text


def _parse_gold(value: Any) -> Any:
    if isinstance(value, list | tuple | set | frozenset | Enum) or get_mapping(value) is not None:
        value = convert_to_json(value, "example")
    if not isinstance(value, list | dict):
        return extract_final_answer(value)
    # SQuAD and TriviaQA store their accepted answers together with metadata.
    match value:
        case {"text": list(texts), "answer_start": _}:
            return texts
        case {"value": str(canonical_answer), "aliases": list(aliases)}:
            return [canonical_answer, *aliases]
        case [{"text": _, "answer_start": _}, *_]:
            return [span["text"] for span in value]
    return value


def _parse_input(value: Any, annotation: Any) -> Any:
    if annotation is str:
        return "" if is_blank(value) else format_cell(value)
    return None if is_blank(value) else convert_to_json(value, "example")


def _format_question(value: Any, layout: Layout) -> str:
    column = layout.question_column
    if is_conversation(messages := decode_json_cell(value)):
        validate_cell(messages, column)
        return _format_conversation(messages)
    # An input with any other name comes from a signature, and may be a list or a record.
    if isinstance(value, list | dict) and layout.primary_input == "question":
        example = shlex.quote(find_text_path(column, value))
        raise ConfigError(
            f"{column!r} is a {type(value).__name__}, not a string. Select a string with "
            f"--question-column, as in {example}."
        )
    question = format_cell(value)
    if len(question) < 20 and normalize_field_name(question) in ("total", "grandtotal"):
        raise ConfigError(f"{question!r} is a row of totals, not a question. Delete the row.")
    return question


def _format_conversation(messages: Conversation) -> str:
    """Join the messages into one prompt. A final assistant message is a gold, and is omitted."""
    messages = messages[:-1] if ends_with_reply(messages) else messages
    _validate_contents(messages)
    last_role = messages[-1]["role"] if messages else None
    if last_role not in _PROMPT_ROLES:
        raise ConfigError(
            f"the prompt's last turn has the role {last_role!r}, so it may contain the answer. End "
            "the conversation with a 'user' turn, and at most one 'assistant' turn after it."
        )
    is_dialogue = any(message["role"] == "assistant" or "name" in message for message in messages)
    lines = (
        f"{message.get('name', message['role'])}: {message['content']}"
        if is_dialogue
        else message["content"]
        for message in messages
    )
    return "\n\n".join(lines).strip()


def _get_reply(messages: Conversation) -> str | None:
    """Return the content of the last message, if its role is `assistant`."""
    if not ends_with_reply(messages):
        return None
    _validate_contents(messages[-1:])
    return messages[-1]["content"]


def _validate_contents(messages: Conversation) -> None:
    for message in messages:
        if not isinstance(message.get("content"), str):
            raise ConfigError(
                f"the `content` of a message with the role {message['role']!r} is not a string. "
                "Write its text there, or delete the row."
            )


def _validate_gold_is_not_sent(
    layout: Layout, golds: dict[str, Any], messages: Conversation | None
) -> None:
    """Reject an input that contains a gold. `messages` is the question, if it is a conversation."""
    column, overlaps = layout.question_column, layout.overlaps
    if messages:
        # The prompt omits a final assistant turn, so only that turn may be the gold.
        allowed_overlaps = [(column, column)]
        if has_reply := ends_with_reply(messages):
            allowed_overlaps.append((column, f"{column}.{len(messages) - 1}.content"))
        overlaps = [overlap for overlap in overlaps if overlap not in allowed_overlaps]
        if has_reply and not overlaps:
            _validate_reply_is_gold(_get_reply(messages), layout, golds)
    if overlaps:
        input_column, gold_column = overlaps[0]
        raise ConfigError(
            f"the model would see the gold answer, because the input {input_column!r} and the gold "
            f"{gold_column!r} overlap. Select columns or paths that do not contain each other."
        )


def _validate_reply_is_gold(reply: str | None, layout: Layout, golds: dict[str, Any]) -> None:
    column = layout.question_column
    if column in layout.outputs.values():
        return
    if str(extract_final_answer(reply)) in map(str, golds.values()):
        return
    quoted_column, output_names = shlex.quote(column), ", ".join(golds) or "answer"
    raise ConfigError(
        f"{column!r} ends with an assistant turn that is not the gold answer, and may reveal it. "
        f"To score one output against that turn, pass --question-column {quoted_column} "
        f"--answer-column {quoted_column}. To send it, declare the input as a list, as in "
        f'--signature "{layout.primary_input}: list[dict] -> {output_names}".'
    )
