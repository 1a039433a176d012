"""An output that holds a query is returned bare."""

import json

import pytest

import thinktwice as tt

QUERY = "SELECT `name`, a * b * c\n  FROM items\n\nWHERE note = 'The answer is x.';"
FENCED = f"```sql\n{QUERY}\n```"
LONG_LINE = "SELECT name FROM items WHERE name = 'fig'"


@pytest.mark.parametrize("method", [tt.Direct, tt.ZeroShotCoT])
@pytest.mark.parametrize(
    ("reply", "expected_query"),
    [
        (QUERY, QUERY),
        (FENCED, QUERY),
        (f"```\n{QUERY}\n```", QUERY),
        (f"```SQLite\n{QUERY}```", QUERY),
        (f"```sql\n{QUERY}", QUERY),
        (f"Filter the items.\n\n{FENCED}\n\nThis lists their names.", QUERY),
        (f"Filter the items.\nThe answer is:\n{FENCED}", QUERY),
        (f"{FENCED}\nIt returns:\n```\nfig\n```", QUERY),
        (f"{FENCED}\nSo the query is:\n{FENCED}", QUERY),
        (f"`{LONG_LINE}`.", LONG_LINE),
        (f"The answer is {LONG_LINE}.", LONG_LINE),
        (f"The answer is {LONG_LINE};.", f"{LONG_LINE};"),
        (f"SQL: {LONG_LINE}", LONG_LINE),
        (f"{LONG_LINE} AND 1 < a / 2.", f"{LONG_LINE} AND 1 < a / 2."),
        (f"{FENCED}\nThe answer is fig.", QUERY),
        ("SELECT * FROM `items`", "SELECT * FROM `items`"),
    ],
)
def test_query_is_bare_and_intact(server, method, reply, expected_query):
    server.script = reply
    assert method("question -> sql")(question="Which items?").sql == expected_query


def test_query_is_bare_beside_other_outputs(server):
    server.script = json.dumps({"sql_query": FENCED, "explanation": FENCED})
    prediction = tt.Direct("question -> sql_query, explanation")(question="Which items?")
    assert (prediction.sql_query, prediction.explanation) == (QUERY, FENCED)


@pytest.mark.parametrize(
    ("field_name", "reply"),
    [
        ("answer", f"Use this:\n{FENCED}"),
        ("query", "Why does this fail?\n```\nmake\n```"),
        ("sql", "SELECT '```sql\nSELECT 1\n```'"),
        ("sql", f"{FENCED}\nThen:\n```sql\nSELECT 1;\n```"),
    ],
)
def test_other_outputs_and_several_queries_are_unchanged(server, field_name, reply):
    server.script = reply
    assert tt.Direct(f"question -> {field_name}")(question="Which items?")[field_name] == reply
