import csv
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Literal

import dspy
import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest
import xlsxwriter

import thinktwice as tt
from tests.programs.test_calibrate_fields import (
    Extract,
    calibrate_fields,
    make_text,
    reply_with_order,
)
from thinktwice.evaluation.batch import writers

ADDED_COLUMNS = ["confidence", "accepted", "model", "error"]


class Echo(dspy.Module):
    def __init__(self, **outputs):
        self.outputs = outputs or {"queue": "billing"}

    def forward(self, ticket):
        return dspy.Prediction(**self.outputs)


@pytest.fixture
def source(tmp_path, server):
    path = tmp_path / "tickets.csv"
    path.write_text("id,ticket\n007,Charged twice\n008,\n", encoding="utf-8")
    return path


def run_job(source, directory=None, program=None, signature="ticket -> queue"):
    return tt.run_batch(program or Echo(), source, output_directory=directory, signature=signature)


def read_rows(path):
    if path.suffix == ".csv":
        with path.open(encoding="utf-8-sig", newline="") as file:
            return list(csv.reader(file))
    if path.suffix == ".xlsx":
        return list(map(list, openpyxl.load_workbook(path).active.values))
    if path.suffix == ".parquet":
        records = pq.read_table(path).to_pylist()
    else:
        records = list(map(json.loads, path.read_text("utf-8").splitlines()))
    return [list(records[0]), *(list(record.values()) for record in records)]


@pytest.mark.parametrize("suffix", writers.WRITERS)
def test_output_has_input_columns_then_answers_and_marks_an_invalid_row(source, suffix):
    path = source.with_name(f"answers{suffix}")
    run_job(source).save(path)
    header, answered, invalid = read_rows(path)
    assert header == ["id", "ticket", "queue", *ADDED_COLUMNS]
    assert answered[:3] == ["007", "Charged twice", "billing"] and not answered[-1]
    assert invalid[0] == "008" and not invalid[2] and "ticket" in invalid[-1]


@pytest.mark.parametrize("suffix", writers.WRITERS)
def test_colliding_column_names_lose_no_cell(source, suffix):
    source.write_text("ticket,Queue,error,error_2,note,note\nHello,a,b,c,d,e\n")
    path = source.with_name(f"answers{suffix}")
    notes = run_job(source).save(path)
    header, row = read_rows(path)
    assert header[:7] == ["ticket", "Queue", "error", "error_2", "note", "note_2", "queue_2"]
    assert (header[-1], row[:7]) == ("error_3", ["Hello", *"abcde", "billing"])
    assert "The added column 'queue' is 'queue_2', as its name is in use." in notes


def test_parquet_keeps_the_input_schema_and_declared_output_types(source):
    class Item(pydantic.BaseModel):
        name: str
        price: float | None = None

    class Invoice(dspy.Signature):
        ticket: str = dspy.InputField()
        items: list[Item] = dspy.OutputField()
        stars: Literal[1, 2] = dspy.OutputField()
        count: int | None = dspy.OutputField()
        due: date = dspy.OutputField()

    table = pa.table(
        {
            "ticket": ["Hello"],
            "empty": pa.array([None], pa.int16()),
            "total": [Decimal("1.50")],
            "sent": [datetime(2026, 1, 2, tzinfo=UTC)],
            "tags": pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int8())),
        }
    )
    pq.write_table(table, source := source.with_suffix(".parquet"))
    program = Echo(items=[Item(name="pear")], stars=2, count=None, due=date(2026, 1, 2))
    run_job(source, program=program, signature=Invoice).save(path := source.with_stem("answers"))
    output = pq.read_table(path)
    assert output.select(table.column_names).equals(table)
    item_type = pa.struct({"name": pa.string(), "price": pa.float64()})
    assert output.schema.types[5:9] == [pa.list_(item_type), pa.int64(), pa.int64(), pa.date32()]
    assert output["items"].to_pylist() == [[{"name": "pear", "price": None}]]


@pytest.mark.parametrize(("time_zone", "offset"), [(None, ""), ("UTC", "Z")])
def test_parquet_timestamps_keep_their_nanoseconds(source, time_zone, offset):
    sent = pa.array([1_500_000_001, 10**9, None], pa.timestamp("ns", time_zone))
    table = pa.table({"ticket": [*"abc"], "sent": sent})
    pq.write_table(table, source := source.with_suffix(".parquet"))
    result = run_job(source)
    result.save(path := source.with_stem("answers"))
    assert pq.read_table(path).select(table.column_names).equals(table)
    result.save(path := path.with_suffix(".jsonl"))
    assert [row[1] for row in read_rows(path)[1:]] == [
        f"1970-01-01T00:00:01.500000001{offset}",
        f"1970-01-01T00:00:01{offset}",
        None,
    ]


def test_pandas_timestamp_is_a_date_in_xlsx(server, tmp_path):
    inputs = [{"ticket": "Hello", "sent": pd.Timestamp("2026-01-02 03:04")}]
    run_job(inputs).save(path := tmp_path / "answers.xlsx")
    assert read_rows(path)[1][1] == datetime(2026, 1, 2, 3, 4)


@pytest.mark.parametrize("has_inline_strings", [False, True])
def test_xlsx_input_keeps_control_characters_through_a_second_job(source, has_inline_strings):
    source, text = source.with_suffix(".xlsx"), "a\r\nb\x0b First_x0020_Name"
    with xlsxwriter.Workbook(source, {"constant_memory": has_inline_strings}) as workbook:
        workbook.add_worksheet().write_column(0, 0, ["ticket", text])
    run_job(source).save(path := source.with_stem("answers"))
    run_job(path).save(path := path.with_suffix(".jsonl"))
    assert read_rows(path)[1][0] == text


@pytest.mark.parametrize(("cell", "expected_count"), [("=1+1", 1), (None, 0)])
def test_xlsx_formula_with_no_stored_value_is_reported(source, cell, expected_count):
    workbook = openpyxl.Workbook()
    for row in (["ticket", "total"], ["Hello", 1], [], ["Bye", cell]):
        workbook.active.append(row)
    workbook.active["B4"].number_format = "0.00"
    workbook.save(source := source.with_suffix(".xlsx"))
    notes = run_job(source).notes
    assert sum("no stored value, such as B4" in note for note in notes) == expected_count


def test_record_that_is_not_an_object_is_marked_with_its_line(source):
    (source := source.with_suffix(".jsonl")).write_text('{"ticket": "Hello"}\n\n[1]\n')
    assert run_job(source).predictions[1].error.startswith("line 3 must be an object")


def test_numpy_and_missing_pandas_cells_keep_their_meaning(server, tmp_path):
    inputs = [{"ticket": "Hello", "count": np.int64(3), "sent": pd.NaT}]
    run_job(inputs).save(path := tmp_path / "answers.parquet")
    assert read_rows(path)[1][:3] == ["Hello", 3, None]


def test_fields_to_review_is_the_last_column_if_the_program_has_it(server, tmp_path):
    server.script = reply_with_order
    program = calibrate_fields(tt.Direct(Extract), max_error=0.08)
    inputs = [{"text": make_text(index)} for index in (100, 102)]
    tt.run_batch(program, inputs).save(path := tmp_path / "answers.parquet")
    assert [row[-1] for row in read_rows(path)] == ["fields_to_review", [], ["order.items.1"]]


@pytest.mark.parametrize("name", ["tickets.csv", "sub/../tickets.csv", "soft.csv", "hard.csv"])
def test_save_never_replaces_the_input(source, tmp_path, name):
    (tmp_path / "sub").mkdir()
    (tmp_path / "soft.csv").symlink_to(source)
    (tmp_path / "hard.csv").hardlink_to(source)
    content = source.read_bytes()
    with pytest.raises(tt.ConfigError, match="is the input file"):
        run_job(source).save(tmp_path / name, overwrite=True)
    assert source.read_bytes() == content


def test_save_replaces_its_own_output_but_not_an_edited_one(source, tmp_path):
    path = tmp_path / "answers.csv"
    run_job(source, tmp_path / "job").save(path)
    path.chmod(0o600)
    source.write_text("id,ticket\n009,Late\n")
    result = run_job(source, tmp_path / "job")
    result.save(path)
    assert (read_rows(path)[1][0], path.stat().st_mode & 0o777) == ("009", 0o600)

    path.write_text("my notes")
    with pytest.raises(tt.ConfigError, match="--overwrite"):
        result.save(path)
    assert path.read_text() == "my notes"
    result.save(path, overwrite=True)
    assert read_rows(path)[1][0] == "009"


@pytest.mark.parametrize("suffix", writers.WRITERS)
def test_interrupted_save_leaves_the_previous_file_and_no_other(source, tmp_path, suffix):
    (directory := tmp_path / "output").mkdir()
    (path := directory / f"answers{suffix}").write_text("previous")
    result = run_job(source)
    first_row = next(result.iterate_rows())

    def interrupt_after_first_row():
        yield first_row
        raise KeyboardInterrupt

    object.__setattr__(result, "iterate_rows", interrupt_after_first_row)
    with pytest.raises(KeyboardInterrupt):
        result.save(path, overwrite=True)
    assert (list(directory.iterdir()), path.read_text()) == ([path], "previous")
