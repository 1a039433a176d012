"""CoT-decoding on a base model, compared with greedy decoding and other ways to select a path.

python -m benchmarks.base_decoding multiarith.jsonl [QUESTIONS]

An interrupted run resumes from DSPy's cache.
"""

import asyncio
import sys
from statistics import fmean

import dspy

import thinktwice as tt
from benchmarks import SIGNATURE
from benchmarks.accuracy import write_held_out_file
from thinktwice.evaluation import load_data
from thinktwice.metrics import auroc

MODEL = "local/HuggingFaceTB/SmolLM2-1.7B"
CONCURRENCY = 3


async def decode_example(example, semaphore):
    module = tt.CoTDecoding(SIGNATURE, stop_early=False, max_tokens=128)
    async with semaphore:
        try:
            prediction = await module.acall(question=example.question)
        except tt.NoAnswerError as error:
            prediction = dspy.Prediction(
                answer=None, confidence=0, chains=error.chains, spent=error.spent
            )
    print(example.answer, prediction.answer, prediction.confidence, file=sys.stderr)
    return float(example.answer), prediction


def print_report(results):
    def get_max_delta_answer(prediction):
        return max(prediction.chains, key=lambda chain: chain.delta or 0).answer

    counts = {
        "greedy": sum(prediction.chains[0].answer == gold for gold, prediction in results),
        "largest sum of Δ": sum(prediction.answer == gold for gold, prediction in results),
        "largest Δ": sum(get_max_delta_answer(prediction) == gold for gold, prediction in results),
        "any path": sum(
            any(chain.answer == gold for chain in prediction.chains) for gold, prediction in results
        ),
    }
    for name, count in counts.items():
        print(f"| {name} | {count} of {len(results)} |")
    scores = [(prediction.confidence, prediction.answer == gold) for gold, prediction in results]
    print(f"AUROC {auroc(scores):.2f}")
    mean_tokens = fmean(prediction.spent.completion_tokens for _, prediction in results)
    print(f"{mean_tokens:.0f} tokens per question")


async def main(source, question_count="40"):
    examples = load_data(write_held_out_file(source)).examples(int(question_count))
    semaphore = asyncio.Semaphore(CONCURRENCY)
    with dspy.context(lm=tt.load_lm(MODEL)):
        print_report(
            await asyncio.gather(*(decode_example(example, semaphore) for example in examples))
        )


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
