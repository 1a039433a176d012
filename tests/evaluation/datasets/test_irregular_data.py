"""Corrupt and ambiguous data is read correctly, or rejected with its cause."""

import json
import re
import zipfile

import numpy as np
import openpyxl
import pytest

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation import load_data

RECORD = {"question": "Sky?", "answer": "blue"}
USER_TURN = {"role": "user", "content": "Sky?"}
ASSISTANT_TURN = {"role": "assistant", "content": "blue"}


@pytest.fixture
def load_file(tmp_path):
    def load_file(name, content, **options):
        (tmp_path / name).write_text(content, encoding="utf-8")
        return load_data(tmp_path / name, **options)

    return load_file


def list_rows(data):
    return [(question.text, question.gold) for question in data]


def make_nested_json(depth):
    return '{"a": ' * depth + "1" + "}" * depth


@pytest.mark.parametrize("depth", [40, 2000, 200_000])
@pytest.mark.parametrize("column", ["question", "answer", "options"])
def test_deep_nesting_is_rejected(load_file, column, depth):
    line = json.dumps({**RECORD, column: "NESTED"}).replace('"NESTED"', make_nested_json(depth))
    with pytest.raises(ConfigError, match=r"line 1.* nested .*Flatten it"):
        load_file("a.jsonl", line)


def test_unused_columns_are_not_validated(load_file):
    line = json.dumps({**RECORD, "note": "\ud83d", "tree": "NESTED"})
    data = load_file("a.jsonl", line.replace('"NESTED"', make_nested_json(2000)))
    assert list_rows(data) == [("Sky?", "blue")]


@pytest.mark.parametrize(
    "cells",
    [
        {"question": "Sky \ud83d?"},
        {"answer": ["blue \ud83d"]},
        {"answer": '{"colour": "\\ud83d"}'},
        {"options": ["blue", "\ud83d"]},
    ],
)
def test_unpaired_surrogate_is_rejected(load_file, cells):
    with pytest.raises(ConfigError, match=rf"line 1: '{next(iter(cells))}' contains '\\ud83d'"):
        load_file("a.jsonl", json.dumps(RECORD | cells))


@pytest.mark.parametrize("member", ["xl/worksheets/sheet1.xml", "xl/workbook.xml", "xl/styles.xml"])
def test_corrupt_workbook_is_rejected(tmp_path, member):
    book = openpyxl.Workbook()
    book.active.append(["question", "answer"])
    book.save(tmp_path / "intact.xlsx")
    with (
        zipfile.ZipFile(tmp_path / "intact.xlsx") as intact,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w") as corrupt,
    ):
        for name in intact.namelist():
            corrupt.writestr(name, intact.read(name)[: -20 if name == member else None])
    with pytest.raises(ConfigError, match=r"cannot be read as \.xlsx \(.*Error: .*export it again"):
        load_data(tmp_path / "a.xlsx")


@pytest.mark.parametrize(("document", "indent"), [([RECORD], None), ([RECORD], 2), (RECORD, 2)])
def test_json_document_in_jsonl_is_read_after_renaming(load_file, document, indent):
    content = json.dumps(document, indent=indent)
    with pytest.raises(ConfigError, match=r"rename it to \.json"):
        load_file("a.jsonl", content)
    assert list_rows(load_file("a.json", content)) == [("Sky?", "blue")]


@pytest.mark.parametrize(
    ("name", "content", "expected_rows"),
    [
        ("a.tsv", 'question\tanswer\n"Hi" means?\thello', [('"Hi" means?', "hello")]),
        (
            "a.txt",
            'Quiz\nquestion\tanswer\n"Open\t"x" or y\n"Both"\tz\n',
            [('"Open', '"x" or y'), ('"Both"', "z")],
        ),
        ("a.tsv", 'question\tanswer\n"""Hi""\nmeans?"\thello', [('"Hi"\nmeans?', "hello")]),
        ("a.tsv", 'question\tanswer\nLoop?\t"for x:\n\ty"', [("Loop?", "for x:\n\ty")]),
        ("a.csv", "question,answer\nA?,x\n\ufeffquestion,answer\nB?,y", [("A?", "x"), ("B?", "y")]),
        ("a.json", f"{json.dumps(RECORD)} \n\n{json.dumps(RECORD)}", [("Sky?", "blue")] * 2),
        (
            "a.json",
            json.dumps(RECORD | {"links": [{"text": "Wiki", "label": "source"}]}),
            [("Sky?", "blue")],
        ),
    ],
)
def test_file_is_read_without_loss(load_file, name, content, expected_rows):
    assert list_rows(load_file(name, content)) == expected_rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", 'question\tanswer\n"Open\tx\nClose"\ty', "lines 2 to 3 may be one row"),
        ("a.tsv", 'question\tanswer\n"Open\tx\nSize?\t5"', "lines 2 to 3 may be one row"),
        ("a.tsv", '"question"\t"answer"\n"A "b"?"\t"x"', "line 2 has a stray quote"),
        ("a.tsv", 'question\tanswer\n"Two\nlines"\tx\n"A" b\ty', "line 4 has a stray quote"),
        ("a.csv", "Frage,Wort\nEins?,x\nZwei?,Problem\nDrei?,y", "line 3 may be the header"),
    ],
)
def test_ambiguous_file_is_rejected(load_file, name, content, message):
    with pytest.raises(ConfigError, match=message):
        load_file(name, content)


def test_advised_question_column_selects_the_header(load_file):
    data = load_file("a.csv", "Frage,Wort\nEins?,x\nZwei?,Problem", question_column="Frage")
    assert [question.text for question in data] == ["Eins?", "Zwei?"]


@pytest.mark.parametrize(
    "golds",
    [
        [["red", "blue"], {"colour": "red"}],
        [[{"colour": "red"}], {"colour": "red"}],
        ["red", {"colour": "red"}],
    ],
)
def test_golds_of_mixed_shapes_are_rejected(golds):
    rows = [{"question": "Sky?", "answer": gold} for gold in golds]
    with pytest.raises(ConfigError, match=r"not of one type: record 1 .* but record 2 .*separate"):
        load_data(rows)
    assert [len(load_data([row])) for row in rows] == [1, 1]


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        (
            {"item": RECORD},
            {"signature": "item -> answer", "answer_column": "item.answer"},
            "would see the gold answer",
        ),
        (RECORD, {"context_column": "answer", "answer_column": "answer"}, "would see the gold"),
        (
            {"input": [USER_TURN, ASSISTANT_TURN, USER_TURN]},
            {"answer_column": "input.1.content"},
            "would see the gold answer",
        ),
        ({"input": [USER_TURN, {"role": "model", "content": "blue"}]}, {}, "the role 'model'"),
        ({"input": [USER_TURN, ASSISTANT_TURN], "ideal": "B"}, {}, "may reveal it"),
        (
            {**RECORD, "answer": 0, "options": [{"text": "blue", "right": 1}, {"text": "red"}]},
            {},
            "may reveal the gold",
        ),
        ({**RECORD, "options": {"blue": 1, "red": 0}}, {}, "may reveal the gold"),
        (
            {**RECORD, "answer": 0, "options": {"texts": ["blue", "red"], "labels": [1, 0]}},
            {},
            "may reveal the gold",
        ),
    ],
)
def test_input_that_contains_the_gold_is_rejected(record, options, message):
    with pytest.raises(ConfigError, match=message):
        load_data([record], **options)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([RECORD | {"Answer %": 80}], "'answer' and 'Answer %' have the same normalized name"),
        ([RECORD | {"question": b"Sky?"}], "'question' contains bytes"),
        (
            [RECORD | {"options": {"label": [0, 1, 0], "text": ["red", "blue", "green"]}}],
            "same label",
        ),
        ([{"input": [USER_TURN, ASSISTANT_TURN]}, {"input": [USER_TURN]}], "2 has no answer"),
        (
            [{"question": "(A) red (B) blue", "answer": gold} for gold in ("A", "B", "A", "pink")],
            "record 4: the answer 'pink' is not among the options",
        ),
    ],
)
def test_ambiguous_records_are_rejected(rows, message):
    with pytest.raises(ConfigError, match=message):
        load_data(rows)


def test_late_column_is_read_once_its_record_is_moved_to_the_top():
    last_row = RECORD | {"context": "It is noon."}
    with pytest.raises(ConfigError, match=r"record 101: .*'context'.*Move this record to the top"):
        load_data([RECORD] * 100 + [last_row])
    assert load_data([last_row] + [RECORD] * 100).get_question(1).text == "It is noon. Sky?"


@pytest.mark.parametrize(
    ("cells", "expected_gold"),
    [
        ({"answer": np.array(["blue", "azure"])}, "blue"),
        ({"answer": "    if x:\n        y()\n    z()\n"}, "if x:\n    y()\nz()"),
        ({"answer": "πόλη"}, "πόλη"),
    ],
)
def test_text_gold_is_read_as_text(cells, expected_gold):
    data = load_data([RECORD | cells])
    assert (data.answer_type, list_rows(data)) == (str, [("Sky?", expected_gold)])


def test_composed_and_decomposed_accents_are_one_class():
    labels = ["caf\u00e9", "cafe\u0301", "bar"] * 3
    data = load_data([{"text": "Where?", "label": label} for label in labels])
    assert [question.gold for question in data] == ["caf\u00e9", "caf\u00e9", "bar"] * 3
    assert data.type_name == "choice of bar, caf\u00e9"


def test_fields_of_a_gold_record_are_not_options():
    [question] = load_data([{"question": "Solve.", "answer": {"a": 1, "b": 2}}])
    assert (question.text, dict(question.gold)) == ("Solve.", {"a": 1, "b": 2})


def test_column_path_accepts_list_indexes():
    results = [{"value": {"choices": ["spam"]}}, {"value": {"choices": ["ham"]}}]
    rows = [{"data": {"text": "Win!"}, "annotations": [{"result": results}]}]
    path = "annotations.0.result.1.value.choices"
    for column, expected_gold in [(path, ["ham"]), (f"{path}.0", "ham")]:
        data = load_data(rows, question_column="data.text", answer_column=column)
        assert list_rows(data) == [("Win!", expected_gold)]
    with pytest.raises(ConfigError, match=r"no column 'annotations\.1'"):
        load_data(rows, question_column="data.text", answer_column="annotations.1")


def test_numeric_input_follows_the_decimal_mark(load_file):
    content, signature = (
        "price;question;answer\n1.234;Cheap?;no",
        "price: float, question -> answer",
    )
    with pytest.raises(ConfigError, match="--decimal comma"):
        load_file("a.csv", content, signature=signature)
    [question] = load_file("a.csv", content, signature=signature, decimal="comma")
    assert question.inputs["price"] == 1234


@pytest.mark.parametrize(
    ("golds", "expected_last_gold"),
    [(["1", "2", "3", "x9"], "x9"), (["yes", "no"] * 2 + ["?"], "?")],
)
def test_advised_declaration_works_with_several_outputs(golds, expected_last_gold):
    rows = [{"question": "Code?", "code": gold, "team": "tech"} for gold in golds]
    with pytest.raises(ConfigError) as error:
        load_data(rows, signature="question -> code, team")
    declaration = re.search(r'declare "(.*)" in --signature', str(error.value))[1]
    *_, question = load_data(rows, signature=f"question -> {declaration}, team")
    assert question.gold["code"] == expected_last_gold


@pytest.mark.parametrize(
    "extra_cells",
    [
        lambda index: {"reference": f"https://example.com/{index}"},
        lambda index: {"gold": 4.0},
        lambda index: {"article": f"KB-{index}"},
        lambda index: {"explanation": f"Two and two, version {index}."},
    ],
)
def test_unused_column_that_is_neither_input_nor_gold_is_ignored(load_file, extra_cells):
    rows = [{"question": "2 + 2?", "answer": 4, **extra_cells(index)} for index in range(4)]
    data = load_file("rows.jsonl", "\n".join(map(json.dumps, rows)))
    assert [dict(example) for example in data.examples(1)] == [{"question": "2 + 2?", "answer": 4}]


def test_advised_path_is_not_a_role(load_file):
    row = {"conversations": [{"from": "human", "value": "2+2"}], "answer": 4}
    with pytest.raises(ConfigError, match=r"conversations\.0\.value"):
        load_file("rows.jsonl", json.dumps(row), question_column="conversations")
