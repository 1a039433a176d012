"""rStar against a vote at equal generated tokens, with one model generating and another checking.

python -m benchmarks.rstar_pair DATA_DIRECTORY [--questions N] [--help]

Each result and each reply is saved under --out as it arrives, so an interrupted run loses only the
requests in flight, and a run with more questions reuses those of a run with fewer.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean

import dspy

import thinktwice as tt
from benchmarks import SIGNATURE, SMOLLM2
from benchmarks.intervals import format_paired_difference
from benchmarks.tasks import load_task_data
from thinktwice.evaluation import load_data
from thinktwice.metrics import accuracy_interval, same_answer

MAX_CHAIN_TOKENS = 512
FIXED_SEARCH_QUESTION_COUNT = 60


def load_examples(directory, tuning):
    """Return GSM8K rows, without the sample on which the fixed search was measured."""
    data = load_data(next(directory.rglob("gsm8k_test.jsonl")))
    excluded = {example.question for example in data.examples(FIXED_SEARCH_QUESTION_COUNT)}
    examples = load_task_data(directory, "gsm8k_test", tuning=tuning).examples()
    return [example for example in examples if example.question not in excluded]


def run_question(module, lm, example):
    """Return the answer, the token counts and each chain's answer and score."""
    try:
        with dspy.context(lm=lm, disable_history=True):
            prediction = module(question=example.question)
    except tt.NoAnswerError as error:
        prediction = dspy.Prediction(answer=None, chains=[], spent=error.spent, lost=0)
    if prediction.lost:
        raise SystemExit("A request failed. Run the command again to resume.")
    return {
        "answer": prediction.answer,
        "verified": prediction.get("verified", False),
        "generated": prediction.spent.completion_tokens,
        "read": prediction.spent.prompt_tokens,
        "chains": [chain.to_json() for chain in prediction.chains],
    }


def run_stage(options, examples, name, module, lm):
    """Return a result for each of `examples`, reusing those that are saved under `name`."""
    directory = options.out / name
    directory.mkdir(exist_ok=True)

    def load_or_run(index):
        file = directory / f"{index}.json"
        if not file.exists():
            temporary_file = file.with_suffix(".tmp")
            temporary_file.write_text(json.dumps(run_question(module, lm, examples[index])))
            temporary_file.replace(file)
        return json.loads(file.read_text())

    with ThreadPoolExecutor(options.concurrency) as pool:
        return list(pool.map(load_or_run, range(len(examples))))


def sum_generated(results):
    return sum(result["generated"] for result in results)


def run_equal_vote(run, lm, token_count):
    """Add a sample to each question in turn, until the vote has generated `token_count` tokens."""
    results, sample_count = run("vote-1", tt.SelfConsistency(SIGNATURE, 1), lm), 1
    while sum_generated(results) < token_count:
        sample_count += 1  # The cache has the earlier samples.
        vote = tt.SelfConsistency(SIGNATURE, sample_count, stop="never")
        for index, result in enumerate(run(f"vote-{sample_count}", vote, lm)):
            if sum_generated(results) < token_count:
                results[index] = result
    return results


def list_solutions(result):
    """Return the generator's chains. The fallback vote's winner may be the checker's."""
    return [chain for chain in result["chains"] if chain["solver"] == "RStar"]


def select_as_paper(result):
    """Replace the fallback vote's answer with that of the top-scored solution."""
    if result["verified"] or not (solutions := list_solutions(result)):
        return result
    return result | {"answer": max(solutions, key=lambda chain: chain["score"])["answer"]}


def print_row(examples, name, results):
    """Print a row of the table, and return whether each of `results` is correct."""
    scores = [same_answer(r["answer"], e.answer) for r, e in zip(results, examples, strict=True)]
    interval = accuracy_interval(sum(scores), len(scores))
    generated, read = (fmean(result[key] for result in results) for key in ("generated", "read"))
    print(
        f"| {name} | {sum(scores)} | {100 * interval.low:.0f}–{interval.high:.0%} "
        f"| {generated:,.0f} | {read:,.0f} |",
        flush=True,
    )
    return scores


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("data", type=Path, help="a directory that contains gsm8k_test.jsonl")
    parser.add_argument("--generator", default=SMOLLM2, help="a model or a profile")
    parser.add_argument("--checker", default="local", help="a model or a profile")
    parser.add_argument("--questions", type=int, default=60)
    parser.add_argument("--budget", type=int, default=2400, help="generated tokens per question")
    parser.add_argument("--concurrency", type=int, default=8, help="questions at a time")
    parser.add_argument("--tuning", action="store_true", help="use the tuning rows")
    parser.add_argument("--out", type=Path, default=Path("runs/rstar-pair"))
    options = parser.parse_args()
    if options.questions < 2:
        parser.error(f"--questions must be at least 2 for an interval, not {options.questions}.")
    names = ("generator", "checker", "budget", "tuning")
    settings = json.dumps({name: getattr(options, name) for name in names})
    file = options.out / "run.json"
    if not file.exists():
        options.out.mkdir(parents=True, exist_ok=True)
        file.write_text(settings)
    if file.read_text() != settings:
        parser.error(f"--out {options.out} has the run {file.read_text()}. Choose another.")
    return options


def main():
    options = parse_options()
    dspy.configure_cache(disk_cache_dir=str(options.out / "cache"))
    examples = load_examples(options.data, options.tuning)[: options.questions]
    load_lm = partial(tt.load_lm, max_tokens=MAX_CHAIN_TOKENS)
    generator, checker = load_lm(options.generator), load_lm(options.checker)
    run, report = partial(run_stage, options, examples), partial(print_row, examples)

    rstar = tt.RStar(SIGNATURE, discriminator=checker, budget=tt.Budget(tokens=options.budget))
    results = run("rstar", rstar, generator)
    print(f"| Method | Correct, of {len(examples)} | Interval | Generated tokens | Tokens read |")
    paper_scores = report("rStar, with the paper's selection", [*map(select_as_paper, results)])
    scores = report("rStar, with the fallback vote", results)
    vote_results = run_equal_vote(run, generator, sum_generated(results))
    vote_scores = report("A vote on the generator", vote_results)
    report("The checker alone", run("checker", tt.ZeroShotCoT(SIGNATURE), checker))

    print(f"Paper's selection minus vote: {format_paired_difference(paper_scores, vote_scores)}")
    print(f"Fallback vote minus vote: {format_paired_difference(scores, vote_scores)}")
    verified = [score for score, result in zip(scores, results, strict=True) if result["verified"]]
    print(f"Of {len(verified)} verified answers, {sum(verified)} are correct.")
    trees = [list_solutions(result) for result in results]
    solved_count = sum(
        any(same_answer(chain["answer"], example.answer) for chain in tree)
        for tree, example in zip(trees, examples, strict=True)
    )
    print(f"{fmean(map(len, trees)):.1f} solutions per tree; {solved_count} have a correct one.")


if __name__ == "__main__":
    main()
