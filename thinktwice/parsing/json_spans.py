"""Locate each value of a record in the JSON that it was parsed from."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydantic import BaseModel

from thinktwice.core.values import format_answer, get_mapping
from thinktwice.parsing.prose import Span
from thinktwice.parsing.structures import find_json_values, match_fields
from thinktwice.signatures.annotations import get_field_types

_LEXEME = re.compile(r""""(?:[^"\\]++|\\.)*+"|'[^'\n]*+'|[\[\]{}]|[^\s,:\[\]{}]++""", re.DOTALL)


@dataclass
class _Node:
    span: Span
    members: dict[str, _Node] = field(default_factory=dict)
    """An object's values by key, or an array's by index."""


class JsonSpan(NamedTuple):
    """A value that has no members, with its dotted `path`.

    `span` includes the value's key, and is None if the JSON omits the value.
    """

    path: str
    value: Any
    span: Span | None


def locate_json_members(text: str, outputs: Mapping[str, Any]) -> list[JsonSpan]:
    """Return each innermost value of `outputs`, which were parsed from JSON in `text`."""
    root, matches = None, find_json_values(text)
    records = [
        match
        for match in matches
        if isinstance(match.value, dict) and match_fields(match.value, outputs).keys() & outputs
    ]
    for match in (records or matches)[-1:]:
        lexemes = _LEXEME.finditer(text, *match.span)
        with suppress(StopIteration, RecursionError):
            root = _parse_node(next(lexemes), lexemes)
    if root and len(outputs) == 1 and not match_fields(root.members, outputs).keys() & outputs:
        root = _Node(root.span, dict.fromkeys(outputs, root))  # no output's name
    return list(_pair_values("", outputs, root))


def list_leaf_values(outputs: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Return each innermost value of `outputs`, with its dotted path."""
    return [(member.path, member.value) for member in _pair_values("", outputs, None)]


def _parse_node(first: re.Match[str], lexemes: Iterator[re.Match[str]]) -> _Node:
    if first[0] not in ("{", "["):
        return _Node(first.span())
    members: dict[str, _Node] = {}
    while (lexeme := next(lexemes))[0] not in ("}", "]"):
        if first[0] == "{":
            member = members[_parse_key(lexeme[0])] = _parse_node(next(lexemes), lexemes)
            member.span = lexeme.start(), member.span[1]
        else:
            members[str(len(members))] = _parse_node(lexeme, lexemes)
    return _Node((first.start(), lexeme.end()), members)


def _parse_key(lexeme: str) -> str:
    with suppress(ValueError):
        if lexeme.startswith('"'):
            return str(json.loads(lexeme))
    return lexeme.strip("\"'")


def _pair_values(path: str, value: Any, node: _Node | None) -> Iterator[JsonSpan]:
    fields = dict(enumerate(value)) if isinstance(value, list | tuple) else get_mapping(value)
    if not fields:
        yield JsonSpan(path, value, node.span if node else None)
        return
    members = {format_answer(key): member for key, member in fields.items()}
    nodes = match_fields(node.members, members) if node else {}
    if isinstance(value, BaseModel):
        aliases = list(get_field_types(type(value)))
        by_alias = match_fields(node.members, aliases) if node else {}
        names = zip(type(value).model_fields, aliases, strict=False)
        nodes |= {name: by_alias[alias] for name, alias in names if alias in by_alias}
    # A validator may have renamed a key, and then only the enclosing value can be located.
    located_count = len(nodes.keys() & members)
    is_complete = not node or 0 < len(node.members) <= located_count
    fallback = None if is_complete or not node else _Node(node.span)
    for key, member in members.items():
        member_node = nodes.get(key) or (None if member is None else fallback)
        yield from _pair_values(f"{path}.{key}".lstrip("."), member, member_node)
