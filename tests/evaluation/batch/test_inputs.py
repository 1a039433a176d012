"""The rows that `run_batch` reads: every cell survives, and a bad row is marked."""

import csv
import json
import random
import threading
from datetime import date

import dspy
import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

import thinktwice as tt
from thinktwice.evaluation.batch.records import MISSING


def count_characters(text):
    return dspy.Prediction(length=len(text))


def read_rows(source, program=count_characters, **options):
    result = tt.run_batch(program, source, **options)
    return result.input_columns, list(result.iterate_rows())


def write_file(directory, name, text):
    (directory / name).write_text(text, encoding="utf-8", newline="")
    return directory / name


def test_csv_columns_survive_exactly(tmp_path):
    text = 'id,note,text,note,,length,confidence,\n007, a ,abc,"x\r\ny",,9,high,z\n008,,de\n'
    columns, rows = read_rows(write_file(tmp_path, "rows.csv", text))
    assert columns == ["id", "note", "text", "note", "", "length", "confidence", ""]
    assert rows[0].cells == ["007", " a ", "abc", "x\r\ny", "", "9", "high", "z"]
    assert rows[1].cells == ["008", "", "de", *[MISSING] * 5]
    assert [row.answer.outputs for row in rows] == [{"length": 3}, {"length": 2}]


@pytest.mark.parametrize("seed", range(10))
def test_random_csv_cells_survive(tmp_path, seed):
    generator = random.Random(seed)

    def make_cell():
        return "".join(generator.choices('0a ,;"\n\té=', k=generator.randrange(5)))

    expected = [[make_cell(), f"row {index}", make_cell()] for index in range(80)]
    with (tmp_path / "rows.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([["id", "text", "note"], *expected])
    assert [row.cells for row in read_rows(tmp_path / "rows.csv")[1]] == expected


def test_bad_csv_rows_are_marked_and_later_rows_are_answered(tmp_path):
    text = 'id,text\n1,\n2,a,b\n3,"unclosed\n4,good\n,\n\n6,"c,d"\n7,"last\n8,end\n'
    columns, rows = read_rows(write_file(tmp_path, "rows.csv", text))
    assert [row.cells[0] for row in rows] == ["1", "2", "3", "4", "", "6", "7", "8"]
    assert [row.answer.outputs.get("length") for row in rows] == [*[None] * 3, 4, None, 3, None, 3]
    assert "line 2: 'text' is empty" in rows[0].answer.error
    assert "line 3 has more cells" in rows[1].answer.error
    assert "line 4 has a stray quote" in rows[2].answer.error
    assert (columns, rows[1].cells) == (["id", "text", ""], ["2", "a", "b"])


def test_row_of_column_aliases_is_not_taken_as_the_header(tmp_path):
    _, rows = read_rows(write_file(tmp_path, "rows.csv", "id,text\n1,abc\noutput,input\n"))
    assert [row.cells for row in rows] == [["1", "abc"], ["output", "input"]]


def test_json_lines_keep_late_keys_and_mark_bad_lines(tmp_path):
    lines = [json.dumps({"text": f"row {index}"}) for index in range(150)]
    lines += ['{"text": "cut', "[1]", '{"tags": {"a": [1]}, "text": "late", "id": null}']
    columns, rows = read_rows(write_file(tmp_path, "rows.jsonl", "\n".join(lines)))
    assert columns == ["text", "tags", "id"]
    assert rows[0].cells == ["row 0", MISSING, MISSING]
    assert [row.answer.status for row in rows[-3:]] == ["invalid", "invalid", "answered"]
    assert "line 151 is not valid JSON" in rows[-3].answer.error
    assert rows[-1].cells == ["late", {"a": [1]}, None]


def test_parquet_keeps_types_and_repeated_names(tmp_path):
    values = [["abc"], [date(2026, 1, 2)], [7]]
    table = pyarrow.Table.from_arrays(values, names=["text", "extra", "extra"])
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    columns, [row] = read_rows(tmp_path / "rows.parquet")
    assert (columns, row.cells) == (["text", "extra", "extra"], ["abc", date(2026, 1, 2), 7])


def test_workbook_keeps_cells_beyond_the_header(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["id", "text", "day"])
    workbook.active.append(["007", "abc", date(2026, 1, 2), "remark"])
    workbook.save(tmp_path / "rows.xlsx")
    columns, [row] = read_rows(tmp_path / "rows.xlsx")
    assert columns == ["id", "text", "day", ""]
    assert row.cells == ["007", "abc", date(2026, 1, 2), "remark"]


def test_gold_columns_are_not_sent_or_validated(tmp_path, server):
    text = "question,answer,answer,label\nHow many?,SECRET,,SECRET\n"
    _, [row] = read_rows(write_file(tmp_path, "rows.csv", text), "zero-shot-cot", answer_type=int)
    assert row.answer.outputs == {"answer": 18}
    assert not any("SECRET" in request.text for request in server.requests)


def test_input_that_contains_the_gold_is_not_sent(server):
    rows = [{"extra_info": {"answer": "SECRET", "text": "How many?"}}]
    [prediction] = tt.run_batch(tt.ZeroShotCoT("extra_info -> answer"), rows).predictions
    assert (prediction.status, server.requests) == ("invalid", [])


def test_inputs_have_their_declared_types(tmp_path):
    def double_amount(amount: float):
        return dspy.Prediction(doubled=2 * amount)

    path = write_file(tmp_path, "rows.csv", "id;amount\n1;1,250\n2;many\n3;0,5\n")
    predictions = tt.run_batch(double_amount, path).predictions
    assert [item.doubled for item in predictions] == [2.5, None, 1.0]
    assert "line 3: amount is 'many'" in predictions[1].error


def test_generator_is_read_once_and_may_have_unpicklable_cells():
    lock = threading.Lock()
    _, rows = read_rows({"text": [0] * size, "lock": lock} for size in (1, 2))
    assert [row.answer.outputs["length"] for row in rows] == [1, 2]
    assert rows[1].cells[1] is lock


def test_objects_reach_the_program_unchanged():
    def describe_value(value):
        return dspy.Prediction(name=type(value).__name__)

    values = [date(2026, 1, 2), "2026-01-02", dspy.Image("data:image/png;base64,AAAA"), object()]
    predictions = tt.run_batch(describe_value, [{"value": value} for value in values]).predictions
    assert [item.name for item in predictions] == ["date", "str", "Image", None]
    assert "no JSON form" in predictions[3].error


def test_declared_image_is_an_input():
    def get_url(image: dspy.Image):
        return dspy.Prediction(url=image.url)

    image = dspy.Image("data:image/png;base64,AAAA")
    assert tt.run_batch(get_url, [{"image": image}]).predictions[0].url == image.url


def test_missing_values_of_pandas_are_blank():
    pandas = pytest.importorskip("pandas")
    records = [{"text": text, "other": pandas.NA} for text in ("abc", pandas.NA, pandas.NaT)]
    _, rows = read_rows(records)
    assert [row.answer.status for row in rows] == ["answered", "invalid", "invalid"]
    assert rows[0].cells[1] is pandas.NA


def test_no_rows_give_no_predictions():
    assert list(tt.run_batch(count_characters, []).predictions) == []


@pytest.mark.parametrize(
    ("source", "message"),
    [(["a"], "not str"), ([{"id": 1}], "no column 'text'"), ("absent.csv", "not a file")],
)
def test_invalid_inputs_are_rejected(source, message):
    with pytest.raises(tt.ConfigError, match=message):
        tt.run_batch(count_characters, source)
