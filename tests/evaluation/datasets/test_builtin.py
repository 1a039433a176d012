"""Benchmarks load through `datasets` from local directories with the hub's names and formats."""

import json
import re

import datasets
import dspy
import pytest

from thinktwice.core.errors import ConfigError
from thinktwice.evaluation import BENCHMARKS, GENERATORS, load_data

CONTEXT, QUESTION, CHOICE_QUESTION = (
    "Mia has 3 figs.",
    "How many?",
    "Sky?\nAnswer Choices: (A) red (B) blue",
)
FULL_QUESTION = f"{CONTEXT} {QUESTION}"
ARC = {"question": "Sky?", "choices": {"text": ["red", "blue"], "label": ["1", "2"]}}
BENCHMARK_CASES = {
    "gsm8k": ({"question": FULL_QUESTION, "answer": "<<1+2=3>>3\n#### 3,000"}, FULL_QUESTION, 3000),
    "svamp": (
        {"Body": CONTEXT, "Question": QUESTION, "Answer": "3", "question_concat": FULL_QUESTION},
        FULL_QUESTION,
        3,
    ),
    "multiarith": ({"question": f" {FULL_QUESTION} ", "final_ans": "3"}, FULL_QUESTION, 3),
    "asdiv": (
        {"body": CONTEXT, "question": QUESTION, "answer": "3 (figs)", "formula": "3"},
        FULL_QUESTION,
        3,
    ),
    "gsm-hard": ({"input": FULL_QUESTION, "code": "print(-3)", "target": -3.0}, FULL_QUESTION, -3),
    "math-500": (
        {"problem": FULL_QUESTION, "solution": "\\boxed{1}", "answer": "\\pi"},
        FULL_QUESTION,
        "\\pi",
    ),
    "aqua": (
        {"question": "Sky?", "options": ["A)A)red", "B)blue"], "correct": "B"},
        CHOICE_QUESTION,
        "B",
    ),
    "commonsenseqa": (
        {**ARC, "choices": {"label": ["A", "B"], "text": ["red", "blue"]}, "answerKey": "B"},
        CHOICE_QUESTION,
        "B",
    ),
    "strategyqa": ({"question": "Red?", "facts": "It is blue.", "answer": False}, "Red?", False),
    "arc-challenge": ({**ARC, "answerKey": "2"}, CHOICE_QUESTION, "B"),
    "arc-easy": ({**ARC, "answerKey": "1"}, CHOICE_QUESTION, "A"),
    "bbh-web-of-lies": ({"input": "Red?", "target": "No"}, "Red?", False),
    "bbh-arithmetic": ({"input": "(2 - 5) =", "target": "-3"}, "(2 - 5) =", -3),
    "bbh-sports": ({"input": "Blue?", "target": "yes"}, "Blue?", True),
    "bbh-counting": ({"input": FULL_QUESTION, "target": "3"}, FULL_QUESTION, 3),
    "bbh-dates": (
        {"input": "Sky?\nOptions:\n(A) red\n(B) blue", "target": "(B)"},
        CHOICE_QUESTION,
        "B",
    ),
}


@pytest.fixture
def write_benchmark(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def write_benchmark(name, *rows):
        benchmark = BENCHMARKS[name]
        directory = tmp_path / benchmark.repository
        directory.mkdir(parents=True)
        (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
        files = [{"split": benchmark.split, "path": "rows.jsonl"}]
        card = {"configs": [{"config_name": benchmark.config, "data_files": files}]}
        (directory / "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")

    return write_benchmark


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_row_is_loaded_as_question_and_gold(write_benchmark, name):
    row, expected_text, expected_gold = BENCHMARK_CASES[name]
    write_benchmark(name, row)
    assert [(question.text, question.gold) for question in load_data(name)] == [
        (expected_text, expected_gold)
    ]


def test_notes_count_skipped_benchmark_rows(write_benchmark):
    row = BENCHMARK_CASES["asdiv"][0]
    write_benchmark(
        "asdiv", row, {**row, "answer": "Mia"}, {**row, "answer": "3 (figs); 4 (pears)"}
    )
    data = load_data("asdiv")
    assert len(data) == 1
    assert "Skipped 2 rows" in " ".join(data.notes)


def test_unknown_split_or_name_is_rejected(write_benchmark):
    write_benchmark("gsm8k", BENCHMARK_CASES["gsm8k"][0])
    with pytest.raises(ConfigError, match="'dev' of openai/gsm8k could not be loaded"):
        load_data("gsm8k", split="dev")
    with pytest.raises(ConfigError, match="neither a file nor one of: gsm8k"):
        load_data("gsm9k")


@pytest.mark.parametrize("name", GENERATORS)
def test_generator_is_deterministic_for_a_seed(name):
    first, repeated, other = (load_data(name, seed=seed).fingerprint for seed in (1, 1, 2))
    assert first == repeated != other


def test_generated_golds_are_correct():
    for question in load_data("last-letters"):
        assert question.gold == "".join(re.findall(r"(\w)\b", question.text.split('"')[1]))
    for question in load_data("coin-flip"):
        assert question.gold is (question.text.count("flips") % 2 == 0)
    parities = {question.text: question.gold for question in load_data("year-parity")}
    assert parities["Was Alan Turing born in an even or odd year?"] == "even"


def test_larger_sample_starts_with_the_smaller_sample():
    data = load_data("coin-flip")
    small_sample, large_sample = (
        [question.id for question in data.sample_questions(size)] for size in (3, 5000)
    )
    assert small_sample == large_sample[:3] == [845, 759, 422]
    assert sorted(large_sample) == list(range(1, 1001))


def test_examples_exclude_the_gold_from_inputs():
    examples = load_data("last-letters").examples(4)
    assert [example.inputs().keys() for example in examples] == [["question"]] * 4
    assert isinstance(examples[0], dspy.Example)
    assert [question.gold for question in load_data(examples)] == [
        example.answer for example in examples
    ]
