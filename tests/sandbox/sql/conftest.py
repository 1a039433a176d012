import sqlite3
from contextlib import closing

import pytest


@pytest.fixture
def database_path(tmp_path):
    path = tmp_path / "data" / "shop.db"
    path.parent.mkdir()
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("""
            CREATE TABLE items (name TEXT, price INTEGER);
            INSERT INTO items VALUES ('pear', 3), ('fig', 5), ('plum', 3);
            CREATE VIEW cheap_items AS SELECT name FROM items WHERE price < 4;
            CREATE VIRTUAL TABLE notes USING fts5(body);
            INSERT INTO notes VALUES ('ripe pear'), ('dry fig');
            CREATE VIRTUAL TABLE old_notes USING fts4(body);
            INSERT INTO old_notes VALUES ('ripe plum'), ('dry fig');
            CREATE VIRTUAL TABLE shelves USING rtree(id, low, high);
            INSERT INTO shelves VALUES (1, 0, 10);
        """)
    return path


@pytest.fixture
def read_files(database_path):
    """A function that returns the content of each file in the database's directory."""
    return lambda: {path.name: path.read_bytes() for path in database_path.parent.iterdir()}
