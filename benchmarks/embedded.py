"""A model's speed on this machine: prompt processing, and single and batched generation.

python -m benchmarks.embedded [MODEL [API_BASE]]
"""

import asyncio
import sys
import time

import thinktwice as tt

BATCH_SIZE, MAX_TOKENS = 16, 64
FILLER_SENTENCE = "A crate holds 14 pears, and a basket holds 9 plums. "


async def measure_batch(lm, name, prompts, max_tokens):
    start = time.perf_counter()
    await asyncio.gather(*(lm.acall(prompt, max_tokens=max_tokens) for prompt in prompts))
    elapsed = time.perf_counter() - start
    usages = [entry["usage"] for entry in lm.history[-len(prompts) :]]
    prompt_tokens, completion_tokens = (
        sum(usage[key] for usage in usages) for key in ("prompt_tokens", "completion_tokens")
    )
    print(f"| {name} | {prompt_tokens} | {completion_tokens} | {elapsed:.1f} |", flush=True)


async def main(model="local", api_base=None):
    lm = tt.load_lm(model, api_base=api_base, cache=False, temperature=0)
    await lm.acall("Hello", max_tokens=1)
    prompts = [f"Write a long story about {index + 2} pears." for index in range(BATCH_SIZE)]
    print("| Load | Prompt tokens | Completion tokens | Seconds |")
    await measure_batch(lm, "A long prompt", [FILLER_SENTENCE * 12], 1)
    await measure_batch(lm, "One reply", ["Tell a long tale of a plum."], MAX_TOKENS)
    await measure_batch(lm, f"{BATCH_SIZE} replies", prompts, MAX_TOKENS)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
