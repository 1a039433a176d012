"""Validate that a vote returns only tool calls that a majority of its samples made.

Arguments are compared exactly, except for free text. The value alone does not identify free text
("drop all users" may be a search or a command), so the tool's definition must also indicate it.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import dspy
from dspy import lm15

from thinktwice.backends.dspy_internals import is_react_submit_tool
from thinktwice.core.chain import Chain
from thinktwice.core.errors import NoMajorityError
from thinktwice.core.result import MethodResult
from thinktwice.core.values import get_mapping
from thinktwice.parsing import is_code
from thinktwice.voting.text import MIN_SENTENCE_WORDS
from thinktwice.voting.verification import is_rejected

MAX_LISTED_ALTERNATIVES = 10

_REASON_NAMES = re.compile("reason|reasoning|rationale|justification|explanation|thought")
_MESSAGE_NAMES = re.compile("message|msg|body|text")
_DETAIL_NAMES = re.compile("summary|description|comment|notes?|feedback|question|prompt")
_HEADING_NAMES = re.compile("subject|title")
_QUERY_NAMES = re.compile("q|query|queries|keywords?|terms?|topic|search")
_SEARCH_TOOL = re.compile(
    r"(?!\S*(?:delete|remove|update|replace|cancel))"
    r"(?:(?:\S*[_-])?(?:search|look_?up|find|retrieve|browse|wiki|google)|\S+ search\b)",
    re.IGNORECASE,
)
"""Applies to the tool's name, a space and its description."""
_LAST_WORD = re.compile(r"([A-Z]?[a-z]+|[A-Z]+)$")
_DECLARED_FREE_TEXT = re.compile("free[ -]text", re.IGNORECASE)
_SCHEMA_CONSTRAINT = re.compile(r'"(enum|const|pattern|format|\$ref)":')

_PATH = re.compile(r"(~|\.{1,2})?/")
_IDENTIFIER = re.compile(r"[@/]|^(?=[!-~]+$).*([\d_]|\w[.:-]\w|[a-z][A-Z])")
"""Applies to a value without whitespace."""


def validate_tool_call_majority(
    result: MethodResult,
    tools: Iterable[dspy.Tool | lm15.FunctionTool],
    override_advice: str = "give the vote repeat_tools=True",
) -> None:
    """Raise `NoMajorityError` unless more than half of the samples made each call of the winner.

    Args:
        result: The result of the vote.
        tools: The tools that the samples were offered, which identify the free-text arguments.
        override_advice: How the caller can skip this check, for the error message.
    """
    nested_errors = [c.failure for c in result.chains if isinstance(c.failure, NoMajorityError)]
    if result.winner is None:
        if nested_errors:
            raise nested_errors[-1]
        return
    if not (calls := list(_find_calls(result.winner.outputs))):
        return
    definitions = {
        tool.name: tool.as_function_tool() if isinstance(tool, dspy.Tool) else tool
        for tool in tools
    }
    # A failed request has no vote. A nested vote without a majority counts against the winner.
    chains = [chain for chain in result.chains if not is_rejected(chain)]
    samples = [c for c in chains if c.failure in nested_errors or not c.is_interrupted]
    is_incomplete = result.stopped == "budget" or len(samples) < len(chains)
    required_count = max(len(samples) // 2 + 1, 2 if is_incomplete else 1)
    keys_by_sample = [
        [_get_call_key(call, definitions) for call in _find_calls(sample.outputs)]
        for sample in samples
    ]
    keys = [_get_call_key(call, definitions) for call in calls]
    for call, key in zip(calls, keys, strict=True):
        if call.name in definitions and is_react_submit_tool(definitions[call.name]):
            continue  # it returns the agent's answer, and has no side effect
        if is_rejected(result):
            raise NoMajorityError(
                f"The call {_format_call(call)} did not pass the verifier, and neither did any "
                "other sample. Clarify the request or draw more samples.",
                result.chains,
            )
        repeat_count = keys.count(key)
        vote_count = sum(sample_keys.count(key) >= repeat_count for sample_keys in keys_by_sample)
        if vote_count < required_count:
            repeats = f" {repeat_count} times" if repeat_count > 1 else ""
            cause = " A budget or failed requests shortened the vote." if is_incomplete else ""
            if rejected_count := len(result.chains) - len(chains):
                cause += f" {rejected_count} other sample(s) did not pass the verifier."
            raise NoMajorityError(
                f"No majority for calling {_format_call(call)}{repeats}: {vote_count} of "
                f"{len(samples)} samples did, and {required_count} are required.{cause} "
                f"The samples: {_format_samples(samples)}. Clarify the request or draw more "
                "samples. If an argument's wording is irrelevant, put 'free text' in its "
                "description. If the tools are safe to run without a majority, "
                f"{override_advice}.",
                result.chains,
            )


def has_tool_calls(outputs: Mapping[str, Any]) -> bool:
    """Return whether `outputs` contain a tool call, which may run only with a majority."""
    return any(_find_calls(outputs))


def _find_calls(value: Any) -> Iterator[dspy.ToolCalls.ToolCall]:
    if isinstance(value, dspy.ToolCalls.ToolCall):
        yield value
    elif isinstance(value, dspy.ToolCalls):
        yield from value.tool_calls
    elif not isinstance(value, str | int | float | dspy.History):  # a history's calls have run
        members = value if isinstance(value, list | tuple) else (get_mapping(value) or {}).values()
        for member in members:
            yield from _find_calls(member)


def _get_call_key(
    call: dspy.ToolCalls.ToolCall, tools: Mapping[str, lm15.FunctionTool]
) -> tuple[str, Any]:
    """Return a key that is equal for calls that differ only in free text or explicit defaults."""
    tool = tools.get(call.name)
    description = f"{call.name} {tool.description if tool else ''}"
    return call.name, _strip_free_text(call.args, tool.parameters if tool else {}, description)


def _strip_free_text(arguments: Mapping[str, Any], schema: Any, description: str) -> dict[str, Any]:
    def strip_value(value: Any, name: str, value_schema: Any) -> Any:
        if isinstance(value, Mapping):
            return _strip_free_text(value, value_schema, description)
        if isinstance(value, list):
            items = (strip_value(item, name, value_schema) for item in value)
            return [item for item in items if item != frozenset()]
        key = _get_free_text_key(value, name, value_schema, arguments, description)
        return value if key is None else key

    stripped = {}
    for name, value in arguments.items():
        property_schema = schema.get("properties", {}).get(name)
        is_default = (
            isinstance(property_schema, dict) and property_schema.get("default", ...) == value
        )
        # Inside `anyOf` or `items`, the enclosing schema supplies the constraints.
        value_schema = property_schema if isinstance(property_schema, dict) else schema
        if not is_default and (key := strip_value(value, name, value_schema)) != frozenset():
            stripped[name] = key
    return stripped


def _get_free_text_key(
    value: Any, name: str, schema: Any, sibling_names: Collection[str], tool_description: str
) -> frozenset[str] | None:
    """Get the numbers in `value` that samples must agree on, or None if it is not free text.

    Args:
        value: The argument's value.
        name: The argument's name, or its key in a nested object.
        schema: The argument's JSON schema.
        sibling_names: The names of all the arguments.
        tool_description: The tool's name and description.
    """
    if not isinstance(value, str):
        return None
    if _DECLARED_FREE_TEXT.search(str(schema.get("description", ""))):
        return frozenset()
    if _is_machine_readable(value) or _SCHEMA_CONSTRAINT.search(json.dumps(schema, default=str)):
        return None
    if _has_last_word(name, _QUERY_NAMES):  # in any other tool, a query selects what to act on
        return frozenset() if _SEARCH_TOOL.match(tool_description) else None
    if _has_last_word(name, _REASON_NAMES):
        return frozenset()
    if _has_last_word(name, _HEADING_NAMES):  # without a body, it may name a book or a course
        names = (_MESSAGE_NAMES, _DETAIL_NAMES)
        is_prose = any(_has_last_word(other, n) for other in sibling_names for n in names)
    else:  # As the only argument, a description or a sentence says what to act on.
        is_detail = _is_sentence(value) or (_has_last_word(name, _DETAIL_NAMES) and " " in value)
        is_prose = _has_last_word(name, _MESSAGE_NAMES) or (is_detail and len(sibling_names) > 1)
    return frozenset(re.findall(r"\d+", value)) if is_prose else None


def _has_last_word(name: str, pattern: re.Pattern[str]) -> bool:
    match = _LAST_WORD.search(name[-64:])
    return bool(match and pattern.fullmatch(match[0].lower()))


def _is_machine_readable(text: str) -> bool:
    is_identifier = len(text.split()) == 1 and _IDENTIFIER.search(text.strip())
    return bool(is_identifier or _PATH.match(text) or is_code(text))


def _is_sentence(text: str) -> bool:
    """Detect an initial capital, mostly lowercase words and final punctuation."""
    words = text.split()
    return (
        len(words) >= MIN_SENTENCE_WORDS
        and words[0][0].isupper()
        and words[-1].endswith((".", "!", "?"))
        and 2 * sum(word.islower() for word in words) > len(words)
    )


def _format_call(call: dspy.ToolCalls.ToolCall) -> str:
    arguments = ", ".join(f"{name}={value!r:.100}" for name, value in call.args.items())
    return f"{call.name}({arguments})"


def _format_sample(sample: Chain) -> str:
    if isinstance(sample.failure, NoMajorityError):
        return "a vote without a majority"
    calls = " and ".join(map(_format_call, _find_calls(sample.outputs)))
    return calls or ("no tool call" if sample.answered else "no valid reply")


def _format_samples(samples: Iterable[Chain]) -> str:
    counts = Counter(map(_format_sample, samples))
    lines = [f"{count} × {text}" for text, count in counts.most_common(MAX_LISTED_ALTERNATIVES)]
    return "; ".join(lines) + ("; ..." if len(counts) > len(lines) else "")
