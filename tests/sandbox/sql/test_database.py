"""`run_sql` reads every committed row of a database in any state, and changes no file."""

import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

import thinktwice as tt
from thinktwice.sandbox import SandboxError, run_sql

INSERT = "INSERT INTO items VALUES ('lime', 1)"


def count_items(path, **limits):
    return run_sql(path, "SELECT count(*) FROM items", **limits).rows[0][0]


def run_in_process(path, code):
    setup = "import os, pathlib, sqlite3, sys; path = pathlib.Path(sys.argv[1])"
    return subprocess.run(
        [sys.executable, "-c", f"{setup}\n{code}", path], capture_output=True, text=True
    )


def write_and_crash(path, script):
    code = f"connection = sqlite3.connect(path); connection.executescript({script!r}); os._exit(0)"
    run_in_process(path, code).check_returncode()


@pytest.fixture
def writer(database_path):
    with closing(sqlite3.connect(database_path, autocommit=True)) as connection:
        yield connection


@pytest.mark.parametrize("name", ["my shop.db", "a?mode=rw#b.db", "100%20.db", "магазин.db"])
def test_relative_path_with_special_characters(database_path, tmp_path, monkeypatch, name):
    assert count_items(database_path) == 3  # The worker starts in another directory.
    shutil.copy(database_path, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    assert count_items(name) == 3


@pytest.mark.parametrize("name", ["missing.db", ":memory:", "data"])
def test_missing_file_is_a_config_error(database_path, tmp_path, name):
    with pytest.raises(tt.ConfigError, match=f"database_path must be .*{name}"):
        count_items(tmp_path / name)
    assert list(tmp_path.iterdir()) == [database_path.parent]


def test_file_of_another_format_is_named(database_path):
    database_path.write_text("name,price\n" * 100)
    with pytest.raises(SandboxError, match="not a database: database_path must"):
        count_items(database_path)


def test_private_file_in_a_read_only_directory(database_path, writer):
    writer.execute("PRAGMA journal_mode = WAL")
    writer.close()
    database_path.chmod(0o400)
    database_path.parent.chmod(0o500)
    assert count_items(database_path) == 3


@pytest.mark.parametrize("journal_mode", ["DELETE", "PERSIST", "WAL"])
def test_closed_database_gets_no_new_file(database_path, writer, read_files, journal_mode):
    writer.executescript(f"PRAGMA journal_mode = {journal_mode}; {INSERT}")
    writer.close()
    initial_files = read_files()
    assert count_items(database_path) == 4
    assert read_files() == initial_files


@pytest.mark.parametrize("has_index", [True, False])
@pytest.mark.parametrize("checkpoint", ["", "PRAGMA wal_checkpoint(TRUNCATE)"])
def test_log_of_a_crashed_writer_is_read(database_path, read_files, has_index, checkpoint):
    write_and_crash(database_path, f"PRAGMA journal_mode = WAL; {INSERT}; {checkpoint}")
    if not has_index:
        database_path.with_suffix(".db-shm").unlink()
    initial_files = read_files()
    assert "shop.db-wal" in initial_files
    assert count_items(database_path) == 4
    assert read_files() == initial_files


def test_only_committed_rows_of_a_connected_writer_are_read(database_path, writer, tmp_path):
    link_path = tmp_path / "link.db"
    link_path.symlink_to(database_path)
    writer.executescript(f"PRAGMA journal_mode = WAL; {INSERT}; BEGIN; {INSERT}")
    assert count_items(link_path) == 4
    writer.execute("COMMIT")
    assert count_items(link_path) == 5


def test_locked_database_is_reported_and_keeps_its_lock(database_path, writer):
    writer.executescript(f"BEGIN EXCLUSIVE; {INSERT}")
    for _ in range(2):
        with pytest.raises(SandboxError, match=r"locked by a writer after seconds=0\.1"):
            count_items(database_path, seconds=0.1)
    writer.execute("COMMIT")
    assert count_items(database_path) == 4


def test_failed_query_leaves_no_lock(database_path, writer):
    with pytest.raises(SandboxError, match="row limit"):
        run_sql(database_path, "SELECT * FROM items", max_rows=1)
    writer.execute(INSERT)
    assert count_items(database_path) == 4


def test_interrupted_transaction_is_not_read_or_rolled_back(database_path, read_files):
    write_and_crash(
        database_path, "PRAGMA cache_size = 1; BEGIN; UPDATE items SET name = zeroblob(99999)"
    )
    initial_files = read_files()
    with pytest.raises(SandboxError, match="interrupted transaction"):
        count_items(database_path)
    assert read_files() == initial_files


def test_lockless_read_is_discarded_if_a_writer_connects(database_path, writer):
    writer.execute("PRAGMA journal_mode = WAL")
    writer.close()
    code = f"""
from thinktwice.sandbox.sql.database import open_database
with open_database(path):
    sqlite3.connect(path).executescript({INSERT!r})
"""
    assert "a writer opened the database" in run_in_process(database_path, code).stderr
