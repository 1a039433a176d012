"""Load the programs to serve, and answer a chat request with any DSPy module."""

import json
import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from itertools import batched
from pathlib import Path
from typing import Any

import dspy
from dspy import lm15

from thinktwice.backends import resolve_lm
from thinktwice.backends.engines.base import CHARACTERS_PER_TOKEN
from thinktwice.backends.identity import get_api_key
from thinktwice.core.errors import ConfigError
from thinktwice.core.event_loop import callers_loop, get_program_loop
from thinktwice.core.module_tree import list_predictors
from thinktwice.core.redaction import redact_exception
from thinktwice.core.result import MethodResult, get_result
from thinktwice.core.values import convert_to_json, format_answer
from thinktwice.metrics.json_schemas import find_matching_json
from thinktwice.parsing import convert_answer, is_scalar_task
from thinktwice.programs import (
    METHODS,
    Calibrated,
    NeedsCodeError,
    get_signature,
    load,
    load_from_file,
    map_input_names,
    parse_confidence,
)
from thinktwice.programs.program_fields import get_forward_types
from thinktwice.reasoning import call_module, convert_to_chain
from thinktwice.serving.chat import (
    TextChat,
    find_native_feature,
    get_explicit_settings,
    get_response_schema,
    has_media,
    has_media_marker,
    make_unsupported_error,
)
from thinktwice.signatures.annotations import unwrap_decision, unwrap_type
from thinktwice.signatures.task import Task, list_required_inputs

SYSTEM_INPUT, HISTORY_INPUT = "system_prompt", "history"


def load_programs(
    files: Iterable[Path], lm: dspy.BaseLM, signature: str | None = None
) -> dict[str, ServedProgram]:
    """Return the programs in `files` by name. `signature` applies to those that have none."""
    programs: dict[str, ServedProgram] = {}
    for file in files:
        name, module = _load_module(file)
        if name in (*METHODS, *programs):
            raise ConfigError(f"The model name {name!r} is already in use. Rename {file}.")
        programs[name] = ServedProgram(name, module, signature)
        if isinstance(module, Calibrated):
            with dspy.context(lm=lm):
                module.validate_unchanged()
    if signature and all(get_signature(program.module) for program in programs.values()):
        raise ConfigError(
            f"--signature {signature!r} applies only to a --program with a `forward`. Omit it."
        )
    return programs


def _load_module(path: Path) -> tuple[str, dspy.Module]:
    """Return the name and the module for `path`, a saved file or `FILE.py:NAME`."""
    file, separator, name = str(path).partition(".py:")
    if separator or path.suffix == ".py":
        source = Path(f"{file}.py")
        if not (name and source.is_file()):
            raise ConfigError(f"--program must be FILE.py:NAME of an existing file, not {path}.")
        if not isinstance(module := load_from_file(source, name), dspy.Module):
            raise ConfigError(
                f"{source} must define {name} as an instance of dspy.Module, not {module!r:.80}."
            )
        return name, module
    try:
        return path.stem, load(path)
    except NeedsCodeError as error:
        raise ConfigError(f"{error} Load it in a Python file, and serve FILE.py:NAME.") from None


class ServedProgram:
    """Maps a chat to the inputs of a module, and its outputs to a reply.

    Args:
        name: The `model` that clients send.
        module: Any DSPy module.
        signature: Its inputs and outputs, unless it was built from a signature. By default, the
            required parameters of its `forward`, and the fields that it returns.
    """

    def __init__(self, name: str, module: dspy.Module, signature: str | None = None) -> None:
        self.name, self.module = name, module
        declared = get_signature(module) or signature
        self._task = Task(declared) if declared else None
        required_types, optional_types = get_forward_types(module)
        if self._task:
            fields = self._task.signature.input_fields
            types = {field: info.annotation for field, info in fields.items()}
            required = list_required_inputs(self._task.signature)
            if any(a != b for a, b in map_input_names(name, module, list(types)).items()):
                raise ConfigError(
                    f"--signature must name the input of {name}: {[*required_types]}."
                )
        else:  # A client cannot set an optional parameter, which could be a path or a limit.
            types = required_types or dict(list(optional_types.items())[:1])
            required = list(types)
        all_types = optional_types | required_types | types
        self._history_input = next(
            (n for n, t in all_types.items() if n == HISTORY_INPUT or _is_history(t)), None
        )
        self._history_type = all_types.get(self._history_input or "")
        self._has_system_input = SYSTEM_INPUT in all_types
        if get_signature(module) and not _is_history(self._history_type):
            self._history_input = None  # It is an ordinary field, such as a patient's history.
        self._types = {
            n: t for n, t in types.items() if n not in (self._history_input, SYSTEM_INPUT)
        }
        self._json_types = types if self._task else self._types
        self._required = [field for field in required if field in self._types]
        self._is_system_required = SYSTEM_INPUT in required
        if not self._types:
            raise ConfigError(
                f"The `forward` of {name} names no input for the user's message. "
                'Pass --signature, such as "question -> answer".'
            )

    async def create_reply(
        self, chat: lm15.Request, on_text: Callable[[str], None] | None = None
    ) -> dspy.Prediction:
        """Return a prediction whose `reply` is the only output as text, or all outputs as JSON."""
        self._validate_request(chat)
        prediction = await self._call_module(self._make_inputs(TextChat.from_request(chat)))
        chain = convert_to_chain(prediction, {})
        names = list(self._task.outputs) if self._task else chain.voted
        if not names or any(name not in prediction for name in names):
            raise RuntimeError(f"{self.name} returned the fields {prediction.keys()}, not {names}.")
        outputs = {name: unwrap_decision(prediction[name]) for name in names}
        if len(outputs) == 1:
            reply = format_answer(*outputs.values())
        else:
            reply = json.dumps(convert_to_json(outputs), ensure_ascii=False)
        schema = get_response_schema(chat)
        if schema is not None and find_matching_json(reply, schema) is None:
            raise ConfigError(
                f"The outputs of {self.name} do not match `response_format`. Omit it."
            )
        confidence = parse_confidence(prediction.get("confidence"))
        # No model counted the reply's tokens, so `max_tokens` is applied by an estimate.
        max_characters = (chat.config.max_tokens or len(reply)) * CHARACTERS_PER_TOKEN
        return dspy.Prediction(
            reply=reply[:max_characters],
            truncated=len(reply) > max_characters,
            answer=outputs.get("answer"),
            outputs=outputs if self._task else chain.outputs,
            evidence=get_result(prediction)
            or MethodResult(chain, [chain], confidence=confidence, stopped=None),
        )

    def _validate_request(self, chat: lm15.Request) -> None:
        """A program keeps its own settings, since others would invalidate a calibration."""
        allowed = {"max_tokens", "temperature"}  # Many clients always send a temperature.
        if not (self._task and is_scalar_task(self._task)):
            allowed.add("response_format")
        features = [find_native_feature(chat), "`images`" if has_media(chat) else None]
        features += [f"`{name}`" for name in get_explicit_settings(chat) if name not in allowed]
        if feature := next(filter(None, features), None):
            raise make_unsupported_error(self.name, feature)

    def _make_inputs(self, chat: TextChat) -> dict[str, Any]:
        inputs = self._parse_message(chat.question)
        context = []
        if not self._has_system_input:
            context += [f"System: {chat.system}"] if chat.system else []
        elif chat.system or (self._is_system_required and SYSTEM_INPUT not in inputs):
            inputs[SYSTEM_INPUT] = chat.system
        if self._history_input is None:
            context += _format_transcript(chat.history)
        elif chat.history or self._history_input not in inputs:
            inputs[self._history_input] = self._convert_history(chat.history)
        if context:
            is_text = list(inputs.values())[:1] == [chat.question]
            if isinstance(self.module, Calibrated) or not is_text:
                raise ConfigError(
                    f"{self.name} has no input for a system message or earlier messages, and "
                    "is calibrated or takes JSON. Send one user message in `messages`."
                )
            inputs[next(iter(inputs))] = "\n\n".join([*context, f"User: {chat.question}"])
        return inputs

    def _parse_message(self, text: str) -> dict[str, Any]:
        """`text` is a JSON object of inputs, or else the value of the only required one."""
        types = self._json_types
        values = _parse_json_object(text) if len(types) > 1 else None
        if not (values and {*self._required} <= values.keys() <= types.keys()):
            if len(self._required) > 1:
                raise ConfigError(
                    f"Send {self.name} one message that is a JSON object of {', '.join(types)}."
                )
            values = {next(iter(self._required or self._types)): text}
        if has_media_marker(json.dumps(values, default=str)):  # JSON escapes could have hidden it.
            raise make_unsupported_error(self.name, "DSPy's custom type markers in `messages`")
        inputs = {}
        for field, value in values.items():
            is_untyped = types[field] is Any or (types[field] is str and isinstance(value, str))
            inputs[field] = value if is_untyped else convert_answer(value, types[field])
            if inputs[field] is None and value is not None:
                raise ConfigError(f"The input {field}={value!r:.50} is not a valid {types[field]}.")
        return inputs

    def _convert_history(self, messages: list[dict[str, str]]) -> Any:
        if unwrap_type(self._history_type) is str:
            return "\n\n".join(_format_transcript(messages))
        if not (self._history_type is Any or _is_history(self._history_type)):
            return messages
        # DSPy's adapters read a turn by the field names of the predictor that receives it.
        input_name, output_name = next(iter(self._required or self._types)), "answer"
        for predictor in list_predictors(self.module):
            fields = predictor.signature.input_fields
            names = [name for name, field in fields.items() if not _is_history(field.annotation)]
            if 0 < len(names) < len(fields):
                input_name = input_name if input_name in names else names[-1]
                output_name = list(predictor.signature.output_fields)[-1]
                break
        texts = [""] * (len(messages) % 2) + [message["content"] for message in messages]
        turns = batched(texts, 2, strict=True)
        return dspy.History(messages=[{input_name: q, output_name: a} for q, a in turns])

    async def _call_module(self, inputs: dict[str, Any]) -> dspy.Prediction:
        token = callers_loop.set(get_program_loop())  # An async client is bound to one loop.
        try:
            value = await call_module(self.module, inputs)
        except (Exception, SystemExit) as error:
            raise self._redact_error(error) from None
        finally:
            callers_loop.reset(token)
        if isinstance(value, dspy.Prediction):
            return value
        if isinstance(value, Mapping | dspy.Example):
            return dspy.Prediction(**value)
        return dspy.Prediction(**{self._task.answer_field if self._task else "answer": value})

    def _redact_error(self, error: BaseException) -> BaseException:
        """Remove the keys of the models and those in the environment, before `error` is logged."""
        if not type(error).__module__.startswith(("thinktwice.", "dspy.")):
            # The text of another class may come from attributes that cannot be redacted.
            details = "".join(traceback.format_exception(error))
            error = RuntimeError(f"{self.name} failed:\n{details}")
        lms = [predictor.lm for predictor in list_predictors(self.module) if predictor.lm]
        for lm in [resolve_lm(None), *lms]:
            redact_exception(error, get_api_key(lm), lm.kwargs)
        redact_exception(error, None, dict(os.environ))
        return error


def _parse_json_object(text: str) -> dict[str, Any] | None:
    """Return None if `text` has prose around the object, which would be lost."""
    body = text.strip().strip("`").removeprefix("json").strip()
    return convert_answer(text, dict) if body[:1] + body[-1:] == "{}" else None


def _is_history(annotation: Any) -> bool:
    return unwrap_type(annotation) is dspy.History


def _format_transcript(messages: list[dict[str, str]]) -> list[str]:
    return [f"{message['role'].capitalize()}: {message['content']}" for message in messages]
