"""`Calibrate(per_field=True)` on recorded extractions, replayed through a vote. No model runs.

python -m benchmarks.field_calibration DATA_DIRECTORY

Each row of record_pools/ has `text`, `gold` and `answers`. Items are graded here, by exact equality
with a gold item. Every figure is on held-out documents, by cross-validation over distinct texts.
"""

import argparse
import json
import logging
from pathlib import Path
from random import Random
from statistics import fmean

import dspy

import thinktwice as tt
from benchmarks.pools import flatten_record
from thinktwice.core.context import get_sample_context
from thinktwice.metrics import auroc

FOLD_COUNT, MAX_ERROR = 5, 0.1
SEED_COUNTS = {"probability": 5, "expectation": 3}


class Replay(dspy.Module):
    def __init__(self, rows):
        super().__init__()
        self.get_answers = lambda index: rows[index]["answers"]

    def forward(self, text, index, seed):
        answers = self.get_answers(index)
        shuffled = Random(f"{seed} {index}").sample(answers, len(answers))
        return dspy.Prediction(answer=shuffled[get_sample_context().path[-1]])


def make_example(rows, index, seed):
    example = dspy.Example(text=rows[index]["text"], index=index, seed=seed)
    return example.copy(answer=rows[index]["gold"]).with_inputs(*example)


def list_items(prediction, example):
    """Return the dotted path of each item of the answer, and whether the gold answer has it."""
    answer, expected = prediction.answer, flatten_record(example.answer)
    if isinstance(answer, list):
        return [(f"answer.{index}", item in expected) for index, item in enumerate(answer)]
    return [
        (f"answer.{name}.{index}", (name, item) in expected)
        for name, items in answer.items()
        for index, item in enumerate(items)
    ]


def evaluate_pool(path):
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    vote = tt.MultiChainVote(Replay(rows), samples=min(len(row["answers"]) for row in rows))
    texts = sorted({row["text"] for row in rows})
    for guarantee, seed_count in SEED_COUNTS.items():
        optimizer = tt.Calibrate(max_error=MAX_ERROR, per_field=True, guarantee=guarantee)
        raw_scores, scores, accepted_by_fit = [], [], []
        for seed in range(seed_count):
            generator = Random(seed)
            shuffled_texts = generator.sample(texts, len(texts))
            # A text may have several rows. One is used, so that the documents are independent.
            indexes = [
                generator.choice([index for index, row in enumerate(rows) if row["text"] == text])
                for text in shuffled_texts
            ]
            for fold in range(FOLD_COUNT):
                held_out = indexes[fold::FOLD_COUNT]
                labelled = [index for index in indexes if index not in held_out]
                trainset = [make_example(rows, i, f"{seed} {n}") for n, i in enumerate(labelled)]
                program = optimizer.compile(vote, trainset=trainset)
                accepted_by_fit.append([])
                for example in (make_example(rows, index, seed) for index in held_out):
                    raw, prediction = vote(**example.inputs()), program(**example.inputs())
                    for item_path, is_correct in list_items(prediction, example):
                        raw_scores.append((raw.field_confidence.get(item_path, 0), is_correct))
                        scores.append((prediction.field_confidence[item_path], is_correct))
                        if item_path not in prediction.fields_to_review:
                            accepted_by_fit[-1].append(is_correct)
        accepted = [is_correct for fit in accepted_by_fit for is_correct in fit]
        errors = [1 - fmean(fit) for fit in accepted_by_fit if fit]
        pooled_error = f"{1 - fmean(accepted):.1%}" if accepted else "-"
        print(
            f"| {path.stem} | {guarantee} | {auroc(raw_scores):.3f} | {auroc(scores):.3f} | "
            f"{len(errors)} of {len(accepted_by_fit)} | {len(accepted) / len(scores):.1%} | "
            f"{pooled_error} | {sum(errors) / len(accepted_by_fit):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("directory", type=Path)
    options = parser.parse_args()
    logging.getLogger("thinktwice").setLevel(logging.ERROR)
    print("| pool | guarantee | raw AUROC | AUROC | fits | accepted | pooled error | mean error |")
    for file in sorted((options.directory / "record_pools").glob("*.jsonl")):
        evaluate_pool(file)
