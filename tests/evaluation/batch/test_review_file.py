import csv
from typing import Literal

import dspy
import openpyxl
import pytest

import thinktwice as tt

QUEUE = Literal["billing", "shipping", "café"]


class Guess(dspy.Module):
    def __init__(self, answer):
        self.answer = answer

    def forward(self, ticket):
        return dspy.Prediction(queue=self.answer, confidence=0.625)


@pytest.fixture
def run_job(tmp_path, server):
    def run_with_review(name="review.csv", row_count=3, answer_type=QUEUE, guess="shipping"):
        return tt.run_batch(
            Guess(guess),
            [{"ticket": f"Ticket {index}"} for index in range(row_count)],
            tt.evaluation.ReviewFile(tmp_path / name),
            max_error=0.05,
            output_directory=tmp_path / "job",
            signature="ticket -> queue",
            answer_type=answer_type,
        )

    return run_with_review


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def write_csv(path, rows, encoding="utf-8", delimiter=","):
    with path.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows(rows)


def fill_csv(path, answers, **dialect):
    """Sort the rows by ticket, and answer the first ones."""
    header, *rows = read_csv(path)
    rows.sort(key=lambda row: row[1])
    for row, answer in zip(rows, answers, strict=False):
        row[2] = answer
    write_csv(path, [header, *rows], **dialect)


def list_answers(result):
    return [prediction.queue for prediction in result.predictions]


def test_review_file_has_the_inputs_and_no_model_answer(run_job, tmp_path):
    result = run_job()
    header, *rows = read_csv(tmp_path / "review.csv")
    assert (result.stopped, result.bound.is_claimed) == ("review", False)
    assert header == ["review_id", "ticket", "queue"]
    assert sorted(row[1:] for row in rows) == [[f"Ticket {index}", ""] for index in range(3)]


@pytest.mark.parametrize(
    ("encoding", "delimiter"), [("utf-8-sig", ","), ("cp1252", ";"), ("utf-16", "\t")]
)
def test_sorted_file_is_read_in_each_dialect_of_excel(run_job, tmp_path, encoding, delimiter):
    run_job()
    answers = [" Billing ", "café", "shipping"]
    fill_csv(tmp_path / "review.csv", answers, encoding=encoding, delimiter=delimiter)
    result = run_job()
    assert list_answers(result) == ["billing", "café", "shipping"]
    assert result.bound.is_claimed and result.predictions[0].model == "person"


def test_review_file_has_the_instructions_and_field_descriptions(server, tmp_path):
    class Route(dspy.Signature):
        """Send refunds to billing."""

        ticket: str = dspy.InputField()
        queue: QUEUE = dspy.OutputField(desc="The team that replies")

    path, rows = tmp_path / "review.csv", [{"ticket": "Refund me."}]
    arguments = Guess("shipping"), rows, tt.evaluation.ReviewFile(path), 0.05
    options = {"output_directory": tmp_path / "job", "signature": Route}
    tt.run_batch(*arguments, **options)
    header, row = read_csv(path)
    assert header == ["review_id", "ticket", "queue", "instructions"]
    assert row[3] == "Send refunds to billing.\nqueue: The team that replies"
    fill_csv(path, ["billing"])
    assert list_answers(tt.run_batch(*arguments, **options)) == ["billing"]


def test_partly_filled_file_is_not_modified(run_job, tmp_path):
    run_job()
    fill_csv(path := tmp_path / "review.csv", ["billing"])
    content = path.read_bytes()
    assert run_job().stopped == "review"
    assert (list(tmp_path.glob("review*")), path.read_bytes()) == ([path], content)


def test_deleted_row_is_requested_again_in_a_new_file(run_job, tmp_path):
    run_job()
    fill_csv(path := tmp_path / "review.csv", ["billing"] * 3)
    write_csv(path, read_csv(path)[:-1])
    assert run_job().stopped == "review"
    assert [row[1] for row in read_csv(tmp_path / "review-2.csv")] == ["ticket", "Ticket 2"]


def test_every_invalid_label_is_reported_with_its_line(run_job, tmp_path):
    run_job()
    fill_csv(tmp_path / "review.csv", ["biling", "shipping", "billing or shipping?"])
    with pytest.raises(tt.ConfigError, match="Correct 2 row") as error:
        run_job()
    assert "review.csv, line 2: queue is 'biling'. Did you mean 'billing'?" in str(error.value)
    assert "review.csv, line 4: queue is 'billing or shipping?'" in str(error.value)


def test_correction_replaces_a_stored_answer(run_job, tmp_path):
    run_job()
    fill_csv(tmp_path / "review.csv", ["billing"] * 3)
    run_job()
    fill_csv(tmp_path / "review.csv", ["café"])
    assert list_answers(run_job()) == ["café", "billing", "billing"]


def test_contradicting_copies_are_rejected(run_job, tmp_path):
    run_job()
    (tmp_path / "review-2.csv").write_bytes((tmp_path / "review.csv").read_bytes())
    fill_csv(tmp_path / "review.csv", ["billing"])
    fill_csv(tmp_path / "review-2.csv", ["shipping"])
    with pytest.raises(tt.ConfigError, match=r"differs from .*review-2\.csv, line 2"):
        run_job()


def test_question_mark_leaves_the_row_without_an_answer(run_job, tmp_path):
    run_job()
    fill_csv(tmp_path / "review.csv", ["?", "billing", "billing"])
    result = run_job()
    assert (result.stopped, result.predictions[0].status) == (None, "no_answer")


def test_numbers_use_the_decimal_mark_of_the_dialect(run_job, tmp_path):
    run_job(answer_type=float | None, guess=1.0)
    fill_csv(tmp_path / "review.csv", ["1,5", "None", "2"], delimiter=";")
    assert list_answers(run_job(answer_type=float | None, guess=1.0)) == [1.5, None, 2]


def test_text_in_an_unknown_encoding_is_rejected(run_job, tmp_path):
    run_job(answer_type=str)
    fill_csv(tmp_path / "review.csv", ["счёт"], encoding="cp1251")
    with pytest.raises(tt.ConfigError, match=r"line 2: .*CSV UTF-8"):
        run_job(answer_type=str)


@pytest.mark.parametrize("content", ["name,total\nAnn,3\n", "review_id,ticket\nx,y\n"])
def test_unrelated_file_is_rejected_and_not_modified(run_job, tmp_path, content):
    (path := tmp_path / "review.csv").write_text(content)
    with pytest.raises(tt.ConfigError, match=r"review\.csv"):
        run_job()
    assert path.read_text() == content


def test_workbook_lists_the_choices_and_may_come_back_as_csv(run_job, tmp_path):
    run_job("review.xlsx")
    workbook = openpyxl.load_workbook(tmp_path / "review.xlsx")
    assert list(workbook["Choices"].values) == [("billing", "shipping", "café", "?")]
    header, *rows = workbook["Rows"].values
    rows = [("my note", *row[:2], "billing") for row in rows]
    write_csv(tmp_path / "review.csv", [("note", *header), *rows])
    assert list_answers(run_job("review.xlsx")) == ["billing"] * 3


def test_doubtful_rows_follow_the_sample_in_a_second_workbook(run_job, tmp_path):
    for name in ("review.xlsx", "review-2.xlsx"):
        assert run_job("review.xlsx", row_count=400).stopped == "review"
        workbook = openpyxl.load_workbook(tmp_path / name)
        for row in list(workbook["Rows"].rows)[1:]:
            row[2].value = "billing"
        workbook.save(tmp_path / name)
    result = run_job("review.xlsx", row_count=400)
    assert result.bound.is_claimed and list_answers(result).count("billing") >= 380


def test_review_without_an_output_directory_is_refused_before_any_request(server, tmp_path):
    oracle = tt.evaluation.ReviewFile(tmp_path / "review.csv")
    with pytest.raises(tt.ConfigError, match="needs output_directory"):
        tt.run_batch("zero-shot-cot", [{"question": "How many?"}], oracle, max_error=0.05)
    assert server.requests == []
