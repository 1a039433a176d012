"""The overhead of thinktwice, against a scripted server in another process.

python -m benchmarks.overhead
"""

import asyncio
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from functools import partial
from statistics import median

import dspy

import thinktwice as tt
from benchmarks import SIGNATURE
from benchmarks.harness import measure_median_seconds, run_scripted_server

REASONING_STEP = "We add the pears in the next bag to those counted. "


def make_reply(step_count, request):
    if "<answer>" in request.text:
        return f"<plan>{REASONING_STEP * step_count}</plan><answer>18</answer>"
    return f" {REASONING_STEP * step_count}The answer is 18."


@contextmanager
def use_scripted_lm(delay=0.0, step_count=10):
    with run_scripted_server(partial(make_reply, step_count), delay) as address:
        lm = dspy.LM("hosted_vllm/m", api_base=address, api_key="-", cache=False, max_tokens=2000)
        with dspy.context(lm=lm, disable_history=True, trace=None):
            yield


def measure_latency():
    with use_scripted_lm(delay=0.2):
        vote = tt.SelfConsistency(SIGNATURE, 16, stop="never")
        stock = dspy.ChainOfThought(SIGNATURE, n=16)
        vote_seconds, stock_seconds = (
            measure_median_seconds(lambda module=module: module(question="?"), 3)
            for module in (vote, stock)
        )
    print(
        f"16 samples at 200 ms each: {vote_seconds:.2f} s, stock n=16 {stock_seconds:.2f} s, "
        f"{stock_seconds / vote_seconds:.1f}x faster"
    )


def measure_overhead():
    loop = asyncio.new_event_loop()
    modes = {
        "sync": lambda module: module(question="?"),
        "async": lambda module: loop.run_until_complete(module.acall(question="?")),
    }
    for logprobs in (False, True):
        options = {"logprobs": True, "top_logprobs": 2} if logprobs else {}
        weight = "delta" if logprobs else "majority"
        baseline = dspy.Predict("question -> plan, answer: float", temperature=0.7, **options)
        single_sample = tt.SelfConsistency(SIGNATURE, 1, weight=weight)
        sixteen_samples = tt.SelfConsistency(SIGNATURE, 16, stop="never", weight=weight)
        for mode, call in modes.items():
            with use_scripted_lm():
                # Interleaved, so that background load affects all three equally.
                rounds = [
                    [
                        measure_median_seconds(partial(call, module), repeat_count)
                        for module, repeat_count in (
                            (baseline, 30),
                            (single_sample, 30),
                            (sixteen_samples, 5),
                        )
                    ]
                    for _ in range(15)
                ]
            baseline_ms, single_ms, wave_ms = (
                1000 * median(times) for times in zip(*rounds, strict=True)
            )
            print(
                f"{mode}, logprobs={logprobs}: Predict {baseline_ms:.2f} ms; "
                f"one sample {single_ms:.2f} ms ({single_ms / baseline_ms:.2f}x); "
                f"in a wave of 16, {wave_ms / 16:.2f} ms ({wave_ms / 16 / baseline_ms:.2f}x)"
            )


def measure_scaling():
    for samples, step_count, question_count in (
        (40, 10, 1),
        (400, 10, 1),
        (40, 100, 1),
        (40, 10, 10),
    ):
        module = tt.SelfConsistency(SIGNATURE, samples, stop="never")

        async def run_votes(module=module, question_count=question_count):
            await asyncio.gather(*(module.acall(question="?") for _ in range(question_count)))

        with use_scripted_lm(step_count=step_count):
            elapsed = measure_median_seconds(
                lambda run_votes=run_votes: asyncio.run(run_votes()), 3
            )
            tracemalloc.start()
            asyncio.run(run_votes())
            peak_megabytes = tracemalloc.get_traced_memory()[1] / 1e6
            tracemalloc.stop()
        print(
            f"{samples} samples of {step_count * 11} tokens, {question_count} question(s): "
            f"{elapsed:.2f} s, {peak_megabytes:.1f} MB"
        )


def measure_startup():
    command = [sys.executable, "-m", "thinktwice", "--help"]
    print(f"--help: {measure_median_seconds(lambda: subprocess.check_output(command), 9):.2f} s")


if __name__ == "__main__":
    for measure in (measure_latency, measure_overhead, measure_scaling, measure_startup):
        measure()
