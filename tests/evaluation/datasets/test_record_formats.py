"""Records in the formats of published datasets, and columns that a signature selects."""

import json
from typing import Literal

import pytest

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation import load_data

CHOICE_QUESTION = "Sky?\nAnswer Choices: (A) red (B) blue (C) green"
COLOURS = ["red", "blue", "green"]
LABELLED_OPTIONS = [{"label": c, "text": text} for c, text in zip("ABC", COLOURS, strict=True)]
CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Sky?"}]


@pytest.mark.parametrize(
    ("record", "text", "golds"),
    [
        ({"question": "Sky?", "choices": COLOURS, "answer": 0}, CHOICE_QUESTION, ["A"]),
        ({"question": "Sky?", "choices": COLOURS, "answer": 3}, CHOICE_QUESTION, ["C"]),
        (
            {"question": "Sky?", **{f"choice{n}": c for n, c in enumerate(COLOURS)}, "answer": 0},
            CHOICE_QUESTION,
            ["A"],
        ),
        (
            {"question": {"stem": "Sky?", "choices": LABELLED_OPTIONS}, "answerKey": "B"},
            CHOICE_QUESTION,
            ["B"],
        ),
        (
            {"question": "Sky?", "options": COLOURS, "answer": None, "label": "B"},
            CHOICE_QUESTION,
            ["B"],
        ),
        (
            {"question": "Sky?", "options": COLOURS, "answer": ["C", "A"]},
            CHOICE_QUESTION,
            [{"A", "C"}],
        ),
        ({"question": "Sky?", "options": COLOURS, "answer": "AC"}, CHOICE_QUESTION, [{"A", "C"}]),
        ({"question": "Sky?", "options": COLOURS, "labels": [0, 1, 0]}, CHOICE_QUESTION, ["B"]),
        (
            {"question": "Sky?", "ans0": "red", "ans1": "blue", "ans2": "green", "label": 0},
            CHOICE_QUESTION,
            ["A"],
        ),
        ({"input": CHAT, "ideal": "blue"}, "Be brief.\n\nSky?", ["blue"]),
        ({"question": "Sky?", "answers": ["blue", "azure"]}, "Sky?", ["blue", "azure"]),
        (
            {"question": "Sky?", "answers": {"text": ["blue"], "answer_start": [4]}},
            "Sky?",
            ["blue"],
        ),
        ({"question": "Sky?", "category": "weather"}, "Sky?", None),
    ],
)
def test_published_record_format_gives_expected_text_and_golds(record, text, golds):
    [question] = load_data([record])
    assert (question.text, question.golds.get("answer")) == (text, golds)


def test_index_gold_is_not_matched_to_option_text_by_default():
    rows = [{"question": "Sum?", "choices": ["2", "4", "1"], "answer": n} for n in (0, 1, 2)]
    assert [question.gold for question in load_data(rows)] == ["A", "B", "C"]
    assert [question.gold for question in load_data(rows[1:], gold_numbers="text")] == ["C", "A"]


def test_inline_options_accept_letters_after_j_and_irregular_golds():
    text = "Which?\nOptions:\n" + "\n".join(f"({c}) item {c * 2}" for c in "ABCDEFGHIJKL")
    golds = ["(K)", "(B)"] * 4 + ["item CC", "d."]
    data = load_data([{"input": text, "target": gold} for gold in golds])
    assert [question.gold for question in data] == ["K", "B"] * 4 + ["C", "D"]
    assert data.answer_type == Literal[tuple("ABCDEFGHIJKL")]


def test_class_column_is_inferred_as_literal():
    data = load_data([{"text": "Hi", "category": name} for name in ["lost_card", "refund"] * 3])
    assert data.answer_type == Literal["lost_card", "refund"]


def test_squad_articles_and_headerless_csv_are_read(tmp_path):
    squad_question = {"question": "Sky?", "answers": [{"text": "blue", "answer_start": 6}]}
    article = {"paragraphs": [{"context": "It is blue.", "qas": [squad_question]}]}
    (tmp_path / "a.json").write_text(json.dumps({"version": "1", "data": [article]}))
    (tmp_path / "a.csv").write_text("Sky?,red,blue,green,B")
    rows = [(q.text, q.gold) for name in ("a.json", "a.csv") for q in load_data(tmp_path / name)]
    assert rows == [("It is blue. Sky?", "blue"), (CHOICE_QUESTION, "B")]


def test_fields_are_matched_to_columns_by_name(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Export\nSubject,Ticket Body,Seats,Urgent,Refund\nHi,Help,2,yes,5\nYo,Ok,3,no,")
    data = load_data(path, signature="subject, seats: int, ticket_body -> urgent, refund")
    assert [(question.inputs, question.gold) for question in data] == [
        ({"subject": "Hi", "seats": 2, "ticket_body": "Help"}, {"urgent": True, "refund": 5}),
        ({"subject": "Yo", "seats": 3, "ticket_body": "Ok"}, {"urgent": False, "refund": None}),
    ]
    with pytest.raises(ConfigError, match="no column 'sender'"):
        load_data(path, signature="sender, subject -> urgent")


def test_options_are_sent_with_or_without_an_options_input():
    rows = [{"prompt": "Sky?", "choices": COLOURS, "answer": 0}]
    assert [question.text for question in load_data(rows, signature="prompt -> answer")] == [
        CHOICE_QUESTION
    ]
    [question] = load_data(rows, signature="prompt, choices -> answer")
    assert (question.inputs["choices"], question.gold) == ("(A) red (B) blue (C) green", "A")
