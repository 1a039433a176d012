"""What `run_sql` runs, what it rejects, and its limits."""

import asyncio
import math
import sys

import pytest

import thinktwice as tt
from thinktwice.sandbox import SandboxError, run_sql

NUMBERS = "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT {}) "


@pytest.mark.parametrize(
    ("query", "expected_rows"),
    [
        ("SELECT count(*) FROM items;", [(3,)]),
        ("-- Count.\nSELECT count(*)\nFROM items; -- all\n/* of them */\n", [(3,)]),
        ("SELECT ';' -- no newline", [(";",)]),
        ("SELECT * FROM cheap_items", [("pear",), ("plum",)]),
        ("SELECT name FROM items WHERE price > 9", []),
        ("VALUES (NULL, 1.5, 'é', x'00ff', 1e999)", [(None, 1.5, "é", b"\0\xff", math.inf)]),
        ("SELECT -9223372036854775808", [(-(2**63),)]),
        ("SELECT CAST(x'636166e9' AS TEXT)", [(b"caf\xe9",)]),
        (NUMBERS.format(100) + "SELECT sum(n) FROM numbers", [(5050,)]),
        ("SELECT rank() OVER (ORDER BY price) FROM items", [(1,), (1,), (3,)]),
        (
            "SELECT highlight(notes, 0, '<', '>') FROM notes('ripe') ORDER BY rank",
            [("<ripe> pear",)],
        ),
        ("SELECT body FROM old_notes WHERE body MATCH 'ripe'", [("ripe plum",)]),
        ("SELECT id FROM shelves WHERE low < 5", [(1,)]),
        ("""SELECT value ->> 'a' FROM json_each('[{"a": 1}, {"a": 2}]')""", [(1,), (2,)]),
        ("SELECT date('2024-02-28', '+2 days')", [("2024-03-01",)]),
        ("SELECT name FROM pragma_table_info('items')", [("name",), ("price",)]),
        ("SELECT name FROM sqlite_schema WHERE type = 'view'", [("cheap_items",)]),
    ],
)
def test_query_returns_rows(database_path, query, expected_rows):
    assert list(run_sql(database_path, query).rows) == expected_rows


def test_result_names_its_columns(database_path):
    assert run_sql(database_path, "SELECT name, 1 AS one FROM items").columns == ("name", "one")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        *(
            (statement, "one read-only query")
            for statement in [
                "DELETE FROM items RETURNING name",
                "WITH one AS (SELECT 1) UPDATE items SET price = 0",
                "INSERT INTO notes(notes) VALUES ('rebuild')",
                "DROP TABLE items",
                "CREATE TEMP TABLE copy AS SELECT * FROM items",
                "ATTACH '{directory}/other.db' AS other",
                "VACUUM",
                "VACUUM INTO '{directory}/copy.db'",
                "ANALYZE",
                "BEGIN EXCLUSIVE",
                "PRAGMA journal_mode = WAL",
                "PRAGMA query_only = OFF",
                "PRAGMA temp_store = FILE",
                "PRAGMA page_size = 512",
                "PRAGMA hard_heap_limit = 1",
                "PRAGMA wal_checkpoint",
                "",
                "-- no statement",
            ]
        ),
        ("SELECT LOAD_EXTENSION('{directory}/missing')", "not authorized to use function"),
        ("SELECT fts3_tokenizer('simple')", "not authorized to use function"),
        ("SELECT 1; DELETE FROM items", "one statement at a time"),
        ("SELECT cost FROM items", "no such column: cost"),
        ("SELECT FROM items", 'near "FROM": syntax error'),
        ("SELECT ?", "bindings"),
        ("SELECT '\0'", "null character"),
    ],
)
def test_rejected_query_names_the_cause_and_changes_no_file(
    database_path, read_files, query, cause
):
    initial_files = read_files()
    with pytest.raises(SandboxError, match=cause):
        run_sql(database_path, query.format(directory=database_path.parent))
    assert read_files() == initial_files
    assert run_sql(database_path, "SELECT count(*) FROM items").rows == ((3,),)


@pytest.mark.parametrize(
    ("query", "limit", "cause"),
    [
        (NUMBERS.format(-1) + "SELECT max(n) FROM numbers", {"seconds": 0.1}, "time.*seconds=0.1"),
        (NUMBERS.format(-1) + "SELECT n FROM numbers", {}, "row limit.*max_rows=10000"),
        ("SELECT * FROM items", {"max_rows": 2}, "row limit.*max_rows=2"),
        ("SELECT zeroblob(1000)", {"max_output": 1000}, "output limit.*max_output=1000"),
        pytest.param(
            NUMBERS.format(-1) + "SELECT printf('%9999d', n) FROM numbers ORDER BY 1",
            {"memory_mb": 100},
            "memory limit.*memory_mb=100",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's limits"),
        ),
    ],
)
def test_exceeded_limit_is_named_and_releases_the_database(database_path, query, limit, cause):
    with pytest.raises(SandboxError, match=cause):
        run_sql(database_path, query, **limit)
    assert len(run_sql(database_path, "SELECT * FROM items", max_rows=3).rows) == 3


def test_sort_larger_than_the_page_cache_needs_no_temporary_file(database_path):
    query = "SELECT count(*) FROM (SELECT printf('%999d', n) FROM numbers GROUP BY 1)"
    assert run_sql(database_path, NUMBERS.format(20_000) + query).rows == ((20_000,),)


@pytest.mark.parametrize(
    "argument",
    [
        {"database_path": None},
        {"query": None},
        {"ordered": "yes"},
        {"seconds": 0},
        {"memory_mb": math.inf},
        {"max_rows": 0},
        {"max_output": -1},
    ],
)
def test_invalid_argument_is_named(database_path, argument):
    with pytest.raises(tt.ConfigError, match=f"{next(iter(argument))} must be"):
        run_sql(**{"database_path": database_path, "query": "SELECT 1"} | argument)


def test_concurrent_queries_get_their_own_rows(database_path):
    async def run_queries():
        return await asyncio.gather(
            *(asyncio.to_thread(run_sql, database_path, f"SELECT {index}") for index in range(12))
        )

    assert [result.rows[0][0] for result in asyncio.run(run_queries())] == list(range(12))
