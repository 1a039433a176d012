"""Which query results are equal."""

import random

import pytest

from thinktwice.sandbox import run_sql

NAMES = "SELECT name FROM items"


@pytest.mark.parametrize(
    ("first", "second", "is_equal"),
    [
        (NAMES, "VALUES ('plum'), ('pear'), ('fig')", True),
        ("SELECT count(*) AS total FROM items", "SELECT 3.0", True),
        ("SELECT 0.1 + 0.2", "SELECT 0.3", True),
        ("VALUES (NULL), (1), ('a'), (x'00')", "VALUES (x'00'), ('a'), (1), (NULL)", True),
        ("SELECT max(price) FROM items", "SELECT price FROM items ORDER BY 1 DESC LIMIT 1", True),
        (f"{NAMES} ORDER BY name", f"{NAMES} order by 1 asc", True),
        (f"{NAMES} ORDER BY name", f"{NAMES} ORDER BY name DESC", False),
        (f"{NAMES} ORDER BY rowid", NAMES, False),
        ("SELECT price FROM items", "SELECT DISTINCT price FROM items", False),
        ("VALUES (1), (1), (2)", "VALUES (1), (2), (2)", False),
        ("SELECT 1, 2", "SELECT 2, 1", False),
        ("SELECT 1", "SELECT '1'", False),
        ("SELECT 1e-20", "SELECT 2e-20", False),
        ("SELECT 9007199254740993", "SELECT 9007199254740992", False),
        ("SELECT NULL", "SELECT 1 WHERE 0", False),
        ("SELECT CAST(x'e8' AS TEXT)", "SELECT CAST(x'e9' AS TEXT)", False),
    ],
)
def test_equality_and_hash(database_path, first, second, is_equal):
    results = [run_sql(database_path, query) for query in (first, second)]
    assert (results[0] == results[1]) == is_equal
    assert len(set(results)) == (1 if is_equal else 2)


@pytest.mark.parametrize("ordered", [True, False])
def test_ordered_argument_overrides_the_query(database_path, ordered):
    first, second = (
        run_sql(database_path, query, ordered=ordered) for query in (NAMES, f"{NAMES} ORDER BY 1")
    )
    assert (first != second) == ordered


def test_only_the_outermost_order_by_makes_a_result_ordered(database_path):
    columns = [
        "'it''s ( ORDER BY'",
        "'--'",
        '1 AS "order by )"',
        "1 AS [order ']",
        "1 AS `order (`",
        "1 AS order_id",
        "1 AS a$order",
        "1 /* ORDER BY ( ' */",
        "1 -- ORDER BY ) '\n",
        "(SELECT name FROM items ORDER BY 1)",
        "rank() OVER (ORDER BY (price))",
    ]
    generator = random.Random(0)
    for _ in range(100):
        clause = generator.choice(["", "", "ORDER BY 1", "order/**/by(1)", "Order\nBy 1;"])
        query = f"SELECT {', '.join(generator.choices(columns, k=4))} FROM items {clause}"
        assert run_sql(database_path, query).ordered == bool(clause), query
