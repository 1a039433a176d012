import csv
import json
import zipfile
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation.batch import writers
from thinktwice.evaluation.batch.writers import Column, Table, make_unique_names, write_table

TEXTS = [
    "007",
    "1" * 20,
    "1/2",
    " 東京 ",
    "a\r\nb",
    "\x00\x1b[2J",
    "مرحبا\u2067",
    "-5",
]
FORMULAS = ["=1+1", "@SUM(A1)", "+44 20", "-x", "\t=1", "{=1}", "<r>x</r>", "_x0041_"]


def write_column(path, values, arrow_type=None, name="value"):
    return write_table(Table([Column(name, arrow_type)], lambda: zip(values)), path)


def read_sheet(path, name="Rows"):
    return list(openpyxl.load_workbook(path)[name].rows)


def read_csv_column(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [cell for [cell] in csv.reader(file)]


def test_csv_keeps_text_and_starts_with_a_byte_order_mark(tmp_path):
    notes = write_column(path := tmp_path / "a.csv", [*TEXTS, "-1,200.50", Decimal("2.00"), None])
    assert read_csv_column(path) == ["value", *TEXTS, "-1,200.50", "2.00", ""]
    assert path.read_bytes().startswith(b"\xef\xbb\xbf")
    assert len(notes) == 1 and notes[0].startswith("2 cell(s) of 'value' have leading zeros")


def test_csv_escapes_and_reports_formulas_in_cells_and_headings(tmp_path):
    notes = write_column(path := tmp_path / "a.csv", FORMULAS[:5], name="=A1")
    assert read_csv_column(path) == [f"'{text}" for text in ["=A1", *FORMULAS[:5]]]
    assert notes[0].startswith("6 cell(s) of '=A1' got a leading apostrophe")


def test_json_lines_round_trips_any_text(tmp_path):
    values = [*TEXTS, *FORMULAS, "a\u2028b\x85", "\ud83d", {"a": [1, None]}, 2**70]
    path = tmp_path / "a.jsonl"
    assert write_column(path, [*values, float("nan")]) == []
    lines = path.read_text("utf-8").splitlines()
    assert [json.loads(line)["value"] for line in lines] == [*values, "NaN"]


def test_json_lines_writes_every_decimal_as_a_string(tmp_path):
    write_column(path := tmp_path / "a.jsonl", [Decimal("3.00"), {"items": [Decimal("2.0")]}])
    values = [json.loads(line)["value"] for line in path.read_text().splitlines()]
    assert values == ["3.00", {"items": ["2.0"]}]


def test_xlsx_stores_all_text_as_text(tmp_path):
    path = tmp_path / "a.xlsx"
    assert write_column(path, [*TEXTS, *FORMULAS]) == []
    cells = [(cell.data_type, unescape(cell.value)) for [cell] in read_sheet(path)[1:]]
    assert cells == [("s", text) for text in [*TEXTS, *FORMULAS]]
    assert b"<f>" not in zipfile.ZipFile(path).read("xl/worksheets/sheet1.xml")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (True, True),
        (0.25, 0.25),
        (10**15 - 1, 10**15 - 1),
        (10**15 + 1, "1000000000000001"),
        (Decimal("1.50"), 1.5),
        (Decimal("0.12345678901234567"), "0.12345678901234567"),
        (float("inf"), "Infinity"),
        (date(2026, 1, 2), datetime(2026, 1, 2)),
        (date(1850, 1, 2), "1850-01-02"),
        (datetime(2026, 1, 2, tzinfo=UTC), "2026-01-02T00:00:00Z"),
        (datetime(2026, 1, 2, 3, 4, 5, 6000), datetime(2026, 1, 2, 3, 4, 5, 6000)),
        (datetime(2026, 1, 2, 3, 4, 5, 6), "2026-01-02T03:04:05.000006"),
        (time(3, 4), time(3, 4)),
        (time(0, 0), time(0, 0)),
        (timedelta(hours=30), timedelta(hours=30)),
        (timedelta(days=100), timedelta(days=100)),
        (timedelta(hours=-1), "-PT1H"),
        (["é"], '["é"]'),
    ],
)
def test_xlsx_uses_text_for_values_that_excel_would_change(tmp_path, value, expected):
    write_column(path := tmp_path / "a.xlsx", [value])
    assert read_sheet(path)[1][0].value == expected


def test_xlsx_continues_a_long_cell_on_the_overflow_sheet(tmp_path):
    text = "😀" * 40_000
    [note] = write_column(path := tmp_path / "a.xlsx", ["short", text])
    [(address, *parts)] = [[cell.value for cell in row] for row in read_sheet(path, "Overflow")]
    assert (address, read_sheet(path)[2][0].value + "".join(parts)) == ("A3", text)
    assert note.startswith("1 cell(s) of 'value' exceed 32,767")


@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
def test_unpaired_surrogate_is_reported(tmp_path, suffix):
    [note] = write_column(tmp_path / f"a{suffix}", ["\ud83d"])
    assert "unpaired surrogate" in note


@pytest.mark.parametrize(
    ("values", "declared_type", "expected_type", "expected_values"),
    [
        ([None, 1, 2], None, pa.int64(), [None, 1, 2]),
        ([1, None, 2.5], None, pa.float64(), [1, None, 2.5]),
        ([2**60 + 1, 0.5], None, pa.string(), [str(2**60 + 1), "0.5"]),
        ([1, "007"], None, pa.string(), ["1", "007"]),
        ([True, 1.0], None, pa.string(), ["true", "1.0"]),
        ([{"a": 1}, {"b": "x"}], None, pa.string(), ['{"a": 1}', '{"b": "x"}']),
        ([None, None], None, pa.string(), [None, None]),
        ([None, None], pa.int64(), pa.int64(), [None, None]),
        ([1, 2**70], pa.int64(), pa.string(), ["1", str(2**70)]),
        ([[], ["a"]], pa.list_(pa.string()), pa.list_(pa.string()), [[], ["a"]]),
        ([{"b": 1}], pa.struct({"a": pa.int64()}), pa.string(), ['{"b": 1}']),
        ([datetime(2026, 1, 2, tzinfo=UTC)], None, pa.string(), ["2026-01-02T00:00:00Z"]),
    ],
)
@pytest.mark.parametrize("step", [1, -1])
def test_parquet_type_fits_all_rows_in_any_order(
    tmp_path, monkeypatch, values, declared_type, expected_type, expected_values, step
):
    monkeypatch.setattr(writers, "_PARQUET_BATCH_ROWS", 1)
    write_column(path := tmp_path / "a.parquet", values[::step], declared_type)
    column = pq.read_table(path)["value"]
    assert (column.type, column.to_pylist()) == (expected_type, expected_values[::step])


def test_parquet_keeps_a_float_column_with_nan(tmp_path):
    write_column(path := tmp_path / "a.parquet", [float("nan"), 1.0])
    assert pq.read_schema(path).types == [pa.float64()]


def test_only_xlsx_has_a_row_limit(tmp_path):
    writers.validate_table_size(tmp_path / "a.csv", 2**20, 3)
    writers.validate_table_size(tmp_path / "a.xlsx", 2**20 - 1, 3)
    with pytest.raises(ConfigError, match="1,048,576 rows"):
        writers.validate_table_size(tmp_path / "a.XLSX", 2**20, 3)


@settings(derandomize=True, max_examples=100)
@given(*[st.lists(st.sampled_from(["a", "A", "a_2", "a_3", "", "b"]), max_size=5)] * 2)
def test_unique_names_are_distinct_and_keep_each_available_name(names, reserved_names):
    unique_names = make_unique_names(names, reserved_names)
    used_names = {name.lower() for name in reserved_names}
    for name, unique_name in zip(names, unique_names, strict=True):
        assert unique_name.lower() not in used_names
        assert unique_name == name or name.lower() in used_names
        used_names.add(unique_name.lower())
