"""Remove the Markdown around the value of an output that holds a query."""

import re
from typing import Any

from thinktwice.parsing.answer_types.text import strip_fence

_QUERY_FIELD = re.compile(r"(?:\w+_)?(?:sql|query)", re.IGNORECASE)
_FENCED_BLOCK = re.compile(
    r"(?<![^\s:])(`{3,}+)([\w-]*+)[ \t]*+\r?\n(.*?)(?:^[ \t]*+\1|\1[ \t]*+$|\Z)",
    re.DOTALL | re.MULTILINE,
)
_SQL_KEYWORD = re.compile(r"\b(?:select|values|insert|update|delete|create|alter|drop)\b", re.I)
# A label before a query, and its sentence's full stop. In `a / 2.`, the point makes a float.
_QUERY_IN_SENTENCE = re.compile(
    r"(?:sql:\s*)?((?:select|with)\s.*?(?:[*/] ?\d+\.)?)\.?", re.IGNORECASE | re.DOTALL
)


def unwrap_query(field_name: str, value: Any, reply: str = "") -> Any:
    """Return the bare query in `value` if `field_name` is, or ends in, `sql` or `query`.

    A text with several different queries is returned unchanged, since selecting one could lose part
    of a script. If `value` is not SQL, as in "The answer is 3", the query in `reply` is returned.
    """
    if not (type(value) is str and _QUERY_FIELD.fullmatch(field_name)):
        return value
    blocks = [block for block in _FENCED_BLOCK.finditer(value) if block[3].strip()]
    sql_blocks = [block for block in blocks if "sql" in block[2].lower()]
    if not sql_blocks and "sql" not in field_name.lower():  # A search query may quote code.
        return strip_fence(value)
    queries = {block[3].strip() for block in sql_blocks or blocks}
    if len(queries) == 1:
        return queries.pop()
    if not blocks and (match := _QUERY_IN_SENTENCE.fullmatch(value)):
        return match[1]
    if not _SQL_KEYWORD.search(value):
        reply_blocks = _FENCED_BLOCK.finditer(reply)
        queries = {block[3].strip() for block in reply_blocks if "sql" in block[2].lower()}
        if len(queries) == 1:
            return queries.pop()
    return strip_fence(value.removesuffix(".")) if re.fullmatch(r"`[^`]+`\.?", value) else value
