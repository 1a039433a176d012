import json
from datetime import datetime
from typing import Literal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation import load_data
from thinktwice.signatures import Math

ROWS = [("Half of 5?", 2.5), ("Déjà vu: 3 less 7?", -4), ("12 hundreds?", 1200)]
RECORDS = [{"question": question, "answer": answer} for question, answer in ROWS]


@pytest.fixture
def load_file(tmp_path):
    def load_file(content, name="quiz.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_data(path, **options)

    return load_file


def list_rows(data):
    return [(question.text, question.gold) for question in data]


def make_records(*golds):
    return [{"question": f"Question {n}?", "answer": gold} for n, gold in enumerate(golds)]


def write_workbook(path, **sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return workbook


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "question,answer\nHalf of 5?,2.5\nDéjà vu: 3 less 7?,-4\n12 hundreds?,1200\n"),
        (
            "a.CSV",
            "\ufeffMaths quiz, week 3;;\r\n;;\r\n Question ;Correct Answer;\r\nHalf of 5?;2,5;\r\n"
            "\r\nDéjà vu: 3 less 7?;−4;\r\n12 hundreds?;1.200;",
        ),
        ("a.tsv", "gold\tprompt\n$2.50\tHalf of 5?\n-4\tDéjà vu: 3 less 7?\n1,200\t12 hundreds?"),
        ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
        ("a.json", "\n".join(map(json.dumps, RECORDS))),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.csv", "Half of 5?;2.5\nDéjà vu: 3 less 7?;-4\n12 hundreds?;1200"),
        ("a.txt", "".join(f"{q}\t{a}\r\n" for q, a in [("q", "a"), *ROWS]).encode("utf-16")),
        ("a.json", json.dumps({"name": "quiz", "examples": RECORDS})),
        ("a.json", json.dumps({"task": "quiz", "examples": RECORDS})),
        ("a.json", json.dumps({"questions": RECORDS})),
    ],
)
def test_every_file_format_gives_the_same_rows_and_fingerprint(load_file, name, content):
    data = load_file(content, name)
    assert (data.answer_type, list_rows(data)) == (float, ROWS)
    assert data.fingerprint == load_data(RECORDS).fingerprint


def test_parquet_file_is_read(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS), tmp_path / "a.parquet")
    assert list_rows(load_data(tmp_path / "a.parquet")) == ROWS


def test_workbook_sheet_and_header_are_detected(tmp_path):
    path, table = tmp_path / "a.xlsx", [["Quiz"], [], ["Question", "Answer"], *ROWS]
    write_workbook(path, Notes=[["Read me"]], Week1=table)
    data = load_data(path)
    assert list_rows(data) == ROWS
    assert "'Week1'" in data.notes[0] and "row 3" in data.notes[1]

    write_workbook(path, Week1=table, Week2=table[:-1])
    with pytest.raises(ConfigError, match="--sheet: Week1, Week2"):
        load_data(path)
    assert list_rows(load_data(path, sheet="Week2")) == ROWS[:-1]


def test_workbook_cells_are_read_as_displayed(tmp_path):
    rows = [["question", "answer"], ["Agent?", 7], ["When?", datetime(2024, 2, 1)], ["Odds?", 0.25]]
    workbook = write_workbook(tmp_path / "a.xlsx", Quiz=rows)
    workbook["Quiz"]["B2"].number_format, workbook["Quiz"]["B4"].number_format = "000", "0%"
    workbook.save(tmp_path / "a.xlsx")
    assert [question.gold for question in load_data(tmp_path / "a.xlsx")] == [
        "007",
        "2024-02-01",
        "25%",
    ]


@pytest.mark.parametrize(
    ("value", "pattern", "gold"),
    [(25, '0"%"', 25), (25, "0\\%", 25), (0.075, "00.0%", 7.5), (1, "00%", 100), (7, "00.00", 7)],
)
def test_workbook_number_format_preserves_the_value(tmp_path, value, pattern, gold):
    workbook = write_workbook(
        tmp_path / "a.xlsx", Quiz=[["question", "answer"], ["How much?", value]]
    )
    workbook["Quiz"]["B2"].number_format = pattern
    workbook.save(tmp_path / "a.xlsx")
    assert list_rows(load_data(tmp_path / "a.xlsx")) == [("How much?", gold)]


@pytest.mark.parametrize(
    ("golds", "answer_type", "expected_golds"),
    [
        (["007", "12", "13", "14", "15"], str, ["007", "12", "13", "14", "15"]),
        (["NA", "None", "null"], str, ["NA", "None", "null"]),
        (["Yes", "no", "TRUE", False], bool, [True, False, True, False]),
        (["3/4", "1e3", "0"], float, [0.75, 1000, 0]),
        (["₹5", "($1,200.50)", " $ (3.00)", " $-   "], float, [5, -1200.5, -3, 0]),
        (["$(3,4)$", "(1,200)"], str, ["$(3,4)$", "(1,200)"]),
        (["9007199254740993", "1"], int, [9007199254740993, 1]),
        (["Twice 600.\n#### 1,200"], float, [1200]),
        (["So $\\boxed{\\frac{1}{2}}$.", "4"], Math, ["\\frac{1}{2}", "4"]),
        (["204", "025", "73"], float, [204, 25, 73]),
        (["02134", "90210"], str, ["02134", "90210"]),
        (["02134", "10001", "501"], str, ["02134", "10001", "501"]),
        (["3 (million)", "5 (thousand)"], str, ["3 (million)", "5 (thousand)"]),
        (["red", "[]"], str, ["red", "[]"]),
        (['["a"]', '["b", "c"]'], str, ["a", "b"]),
        (["9 (apples)", "2.5 (hours)"], float, [9, 2.5]),
    ],
)
def test_answer_type_is_inferred_from_the_gold_column(golds, answer_type, expected_golds):
    data = load_data(make_records(*golds))
    assert (data.answer_type, [question.gold for question in data]) == (answer_type, expected_golds)
    assert data.signature.output_fields["answer"].annotation == answer_type


def test_notes_report_numbers_that_are_read_as_text():
    assert "record 2 has '007'" in " ".join(load_data(make_records("12", "007")).notes)


@pytest.mark.parametrize(
    "content",
    [
        "question,A,B,C,answer\nSky?,red,blue,green,b",
        "question,Option A,Option B,Option C,answer\nSky?,red,blue,green,Blue",
        "question,options,answer\nSky?,red | blue | green,B",
        'question,choices,answer\nSky?,"[""A)red"", ""B)blue"", ""C)green""]",(B)',
    ],
)
def test_options_are_appended_to_the_question_and_the_gold_becomes_a_letter(load_file, content):
    assert list_rows(load_file(content)) == [
        ("Sky?\nAnswer Choices: (A) red (B) blue (C) green", "B")
    ]


def test_header_detection_ignores_a_data_row_of_column_aliases(load_file):
    data = load_file("question,A,B,C,answer\nSky?,red,blue,grey,B\nStdin is?,input,output,text,A")
    assert [question.gold for question in data] == ["B", "A"]


def test_header_detection_skips_a_title_line(load_file):
    assert list_rows(load_file("Questions;\nid;question\n1;Why?")) == [("Why?", None)]


def test_notes_list_unused_columns(load_file):
    assert load_file("author,input,output\nAda,Add 1 and 2,3").notes == [
        "Took the question from 'input', answer from 'output'. Not used: 'author'."
    ]


def test_notes_suggest_choices_for_repeated_labels():
    rows = make_records(*["spam", "not spam", "Spam"] * 2)
    assert load_data(rows).notes[-1].endswith("--choices 'not spam,spam'")
    data_with_choices = load_data(rows, answer_type=Literal["not spam", "spam"])
    assert [question.gold for question in data_with_choices] == ["spam", "not spam", "spam"] * 2
    assert "--choices" not in str(load_data(make_records("Paris", "Rome", "Paris")).notes)


def test_column_arguments_override_the_aliases(load_file):
    content = "Frage,Text,Lösung\nWie viele?,Zwei Äpfel.,2"
    data = load_file(
        content, question_column="frage", context_column="Text", answer_column="Lösung"
    )
    assert list_rows(data) == [("Zwei Äpfel. Wie viele?", 2)]


def test_file_without_gold_column_is_unlabelled(load_file):
    data = load_file("question\nWhy?\nHow?")
    assert (data.labelled, list_rows(data)) == (False, [("Why?", None), ("How?", None)])


def test_encoding_and_decimal_arguments_resolve_an_ambiguous_file(load_file):
    content = "question;answer\nCafé?;1.234".encode("cp1252")
    assert list_rows(load_file(content, encoding="cp1252", decimal="comma")) == [("Café?", 1234)]
    assert list_rows(load_file(content, encoding="cp1252", decimal="point")) == [("Café?", 1.234)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "", "no questions"),
        ("a.csv", "question,answer\n", "no questions"),
        ("a.csv", "frage,antwort\nWas?,1", "'frage', 'antwort'.*--question-column"),
        ("a.csv", "question,answer,answer\nA?,1,2", "'answer' and 'answer' have the same normal"),
        ("a.csv", "question,Answer,Answer %\nA?,1,2", "'Answer' and 'Answer %' have the same"),
        ("a.json", '{"question": {"0": "A?"}}', "one list of records"),
        ("a.json", '{"questions": ["A?", "B?"]}', "one list of records"),
        ("a.csv", "question,answer\nA?,1\nB?,", "line 3 has no answer"),
        ("a.csv", "question,answer\nA?,1\n,2", "line 3: 'question' is empty"),
        ("a.csv", "question,answer\nA?,1\nTotal,1", "line 3: 'Total' is a row of totals"),
        ("a.csv", "question,answer\nRed, or blue?,1", "line 2 has more cells"),
        ("a.csv", 'question,answer\n"A?,1\nB?,2', "line 2 has a stray quote"),
        ("a.csv", "question,answer\nA,1\nB,2\nC,3\nD,#REF!", "line 5 has '#REF!'.*--type text"),
        ("a.csv", "question;answer\nA?;1.234", "line 2 has '1.234'.*--decimal"),
        ("a.csv", "question;answer\nA?;1.5\nB?;2,5", "one decimal mark"),
        ("a.csv", "question,A,B,answer\nSky?,red,blue,E", "'E' is not among the options"),
        ("a.csv", "question,answer\nCafé?,1".encode("cp1252"), "--encoding"),
        ("a.jsonl", '{"question": "A?"}\n{"question": ', "line 2 is not valid JSON"),
        ("a.csv", "question,answer\nSky?,B\nSea?,A", "show no options.*--options-column"),
        ("a.csv", "question,A,B,C,answer\nSum?,2,1,3,1", "--gold-numbers from-0 or"),
        ("a.csv", "text,label" + "\nHi,0\nBye,1" * 3, "contains class numbers"),
        ("a.csv", "question,answer\nA?," + "9" * 5000, "line 2: the answer has over 4,000 digits"),
        ("a.jsonl", '{"question": "A?", "answer": ' + "9" * 5000 + "}", "too many digits"),
        ("a.jsonl", '{"question": {"body": "A?"}}', "--question-column, as in question.body"),
        ("a.jsonl", '{"question": "A?", "cands": ["x", "y"], "answer": 1}\n' * 3, "column cands"),
        ("a.jsonl", '{"question": "Sort?", "answer": [1, 2]}', "one list or several"),
        ("a.csv", "What did they ask?,Team\nHelp?,tech\nHow?,tech", "--question-column"),
        ("a.json", "[1, 2]", "record 1: each record must be an object"),
        ("a.xlsx", "question,answer", "cannot be read as .xlsx"),
        ("a.parquet", "question,answer", "cannot be read as .parquet"),
        ("a.doc", "question,answer", "Save the file as one of .csv"),
    ],
)
def test_invalid_file_is_rejected_with_the_cause(load_file, name, content, message):
    with pytest.raises(ConfigError, match=f"^{name}: .*{message}"):
        load_file(content, name)


def test_gold_that_does_not_match_the_declared_type_is_rejected():
    with pytest.raises(ConfigError, match=r"record 2: the answer '2\.5' does not match"):
        load_data(make_records("1", "2.5"), answer_type=int)
