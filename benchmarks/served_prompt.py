"""The latency of a vote on a long prompt through the endpoint, on the embedded model.

python -m benchmarks.served_prompt [MODEL]
"""

import subprocess
import sys
import time
from contextlib import ExitStack

import openai

from benchmarks.harness import start_process

DOCUMENT = "A crate holds 14 pears, and a basket holds 9 plums. " * 20
MAX_TOKENS = 4  # so that prompt processing dominates the time


def main(model="local"):
    command = [sys.executable, "-m", "thinktwice", "serve", "--port=0", f"--model={model}"]
    with ExitStack() as stack:
        endpoint = start_process(stack, *command, stdout=subprocess.PIPE)
        client = openai.OpenAI(base_url=endpoint.stdout.readline().split()[-1], api_key="none")
        for method, text in (
            ("direct", "Hello."),
            ("direct", f"First. {DOCUMENT}"),
            ("auto", DOCUMENT),
        ):
            start, messages = time.perf_counter(), [{"role": "user", "content": text}]
            reply = client.chat.completions.create(
                model=method, messages=messages, max_tokens=MAX_TOKENS
            )
            elapsed = time.perf_counter() - start
            sample_count, prompt_tokens = (
                reply.thinktwice["spent"]["samples"],
                reply.usage.prompt_tokens,
            )
            tokens_per_sample = prompt_tokens // sample_count
            print(f"{sample_count} sample(s) of {tokens_per_sample} tokens: {elapsed:.1f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
