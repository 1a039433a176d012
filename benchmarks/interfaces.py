"""The time of every method through `forward`, `acall`, the endpoint and the command line.

python -m benchmarks.interfaces [METHOD ...]

The model is a scripted server in another process, with no delay, so only overhead is measured.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import dspy
import openai

import thinktwice as tt
from benchmarks import NUMERIC_METHODS, SIGNATURE
from benchmarks.harness import measure_median_seconds, run_scripted_server, start_process
from tests.helpers import QUESTION, reply_with_correct_answer
from thinktwice.programs import build_method

FILLER_SENTENCE = "The orchard lies behind the old mill, and its pears ripen late in the year. "
QUESTIONS = {"short": QUESTION, "long": FILLER_SENTENCE * 1300 + QUESTION}  # 100,000 characters
CLI_COMMAND = (sys.executable, "-m", "thinktwice")


def run_solve_command(method, question, model_options):
    command = [*CLI_COMMAND, "solve", "--type=float", f"--method={method}", *model_options]
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {**os.environ, "DSPY_CACHEDIR": cache_directory}
        subprocess.run(
            command, input=question.encode(), env=environment, capture_output=True, check=True
        )


def measure_interfaces(method, question, model_options, client, loop):
    program = build_method(method, SIGNATURE)
    messages = [{"role": "user", "content": question}]
    return [
        measure_median_seconds(lambda: program(question=question), 9),
        measure_median_seconds(lambda: loop.run(program.acall(question=question)), 9),
        measure_median_seconds(
            lambda: client.chat.completions.create(model=method, messages=messages), 9
        ),
        measure_median_seconds(lambda: run_solve_command(method, question, model_options), 3),
    ]


def main(*methods):
    with (
        run_scripted_server(reply_with_correct_answer) as address,
        ExitStack() as stack,
        asyncio.Runner() as loop,
    ):
        model_options = ["--model=hosted_vllm/m", f"--api-base={address}"]
        dspy.configure(lm=tt.load_lm("hosted_vllm/m", api_base=address, cache=False))
        endpoint = start_process(
            stack, *CLI_COMMAND, "serve", "--port=0", *model_options, stdout=subprocess.PIPE
        )
        client = openai.OpenAI(base_url=endpoint.stdout.readline().split()[-1], api_key="none")
        print("| Method | Input | `forward`, ms | `acall` | Endpoint | Command line |")
        for method in methods or NUMERIC_METHODS:
            for size, question in QUESTIONS.items():
                durations = measure_interfaces(method, question, model_options, client, loop)
                cells = " | ".join(f"{1000 * duration:,.0f}" for duration in durations)
                print(f"| `{method}` | {size} | {cells} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
