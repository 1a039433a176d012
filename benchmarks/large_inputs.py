"""How long a large prompt or reply delays other calls, and how much of it stays in memory.

python -m benchmarks.large_inputs [PART_OF_A_SCENARIO_NAME]

Each large call is a vote of 8 samples (3 through `serve`), beside a loop of small calls. "loop
pause" is the most CPU time that the process used between two ticks of the shared event loop, which
other processes on the machine do not inflate. DSPy's history and trace are off, as they keep
10,000 prompts. Linux only, as it reads /proc.
"""

import asyncio
import gc
import json
import random
import sys
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any
from urllib.request import ProxyHandler, build_opener

import dspy

import thinktwice as tt
from benchmarks.harness import run_scripted_server
from tests.scripted_server import Events, Request
from thinktwice.core.event_loop import submit_to_background_loop
from thinktwice.serving.server import run_server

SAMPLE_COUNT = 8
WARMUP_COUNT, PROMPT_COUNT = 50, 1000
SMALL_QUESTION = "How many pears are in 6 bags of 3?"
LARGE_REPLY_QUESTION = "Explain at length. How many pears are in 6 bags of 3?"
SELF_HOSTED = "hosted_vllm/m"
PYTHON_ROUTES: dict[str, tuple[str, str, dict[str, Any]]] = {
    "number": (SELF_HOSTED, "int", {}),
    "text": (SELF_HOSTED, "str", {}),
    "hosted stream": ("deepseek/m", "int", {}),
    "logprobs, 1 sample": (SELF_HOSTED, "int", {"samples": 1, "weight": "delta"}),
}
SCENARIOS = ("10 MB prompt", "1 MB reply", "1,000 prompts of 21 kB")
OPENER = build_opener(ProxyHandler({}))
WORDS = ("the", "pears", "in", "each", "crate", "were", "counted", "and", "then", "packed.\n")

type Call = Callable[[str], object]


@cache
def make_text(length: int) -> str:
    return " ".join(random.Random(0).choices(WORDS, k=length // 4))[:length]


@cache
def make_large_reply(is_streamed: bool, has_logprobs: bool) -> dict[str, Any] | Events:
    tokens = [f" {word}" for word in f"{make_text(10**6)}\nThe answer is 18.".split(" ")]
    if is_streamed:
        chunks = [{"choices": [{"index": 0, "delta": {"content": token}}]} for token in tokens]
        last_chunk = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
        events = "\n\ndata: ".join(map(json.dumps, [*chunks, last_chunk]))
        return Events([events, "[DONE]"])  # in one write, so that the client is the bottleneck
    choice = {"message": {"content": "".join(tokens)}, "finish_reason": "stop"}
    if has_logprobs:
        runner_up = {"token": "?", "logprob": -3.0}
        pairs = [[{"token": token, "logprob": -0.1}, runner_up] for token in tokens]
        choice["logprobs"] = {"content": [{**pair[0], "top_logprobs": pair} for pair in pairs]}
    return {"model": "m", "choices": [choice]}


def make_reply(request: Request) -> Any:
    if not request.question.startswith(LARGE_REPLY_QUESTION):
        request.body["messages"] = [{"role": "user", "content": ""}]
        return "The answer is 18."  # the prompt is dropped, as counting its tokens is slow
    return make_large_reply(bool(request.body.get("stream")), bool(request.body.get("logprobs")))


def call_python(lm: dspy.LM, answer_type: str, question: str, **options: Any) -> None:
    options = {"samples": SAMPLE_COUNT, "stop": "never", **options}
    with dspy.context(lm=lm, disable_history=True, trace=None):
        tt.SelfConsistency(f"question -> answer: {answer_type}", **options)(question=question)


def call_endpoint(url: str, question: str) -> None:
    messages = [{"role": "user", "content": question}]
    body = json.dumps({"model": "self-consistency", "messages": messages}).encode()
    with OPENER.open(f"{url}/chat/completions", body) as response:
        response.read()


@contextmanager
def record_loop_pauses() -> Iterator[list[float]]:
    pauses = [0.0]

    async def record_ticks() -> None:
        while True:
            start = time.process_time()
            await asyncio.sleep(0.001)
            pauses.append(time.process_time() - start)

    ticker = submit_to_background_loop(record_ticks())
    yield pauses
    ticker.cancel()


def measure_delay(name: str, large_call: Call, question: str, small_call: Call) -> None:
    for call in (large_call, small_call):  # warm-up, for lazy imports
        call(SMALL_QUESTION)
    durations = []
    with record_loop_pauses() as pauses, ThreadPoolExecutor(1) as pool:
        start, future = time.perf_counter(), pool.submit(large_call, question)
        while not future.done():
            small_start = time.perf_counter()
            small_call(SMALL_QUESTION)
            durations.append(time.perf_counter() - small_start)
            time.sleep(0.01)
        future.result()
    print(
        f"{name:46} large call {time.perf_counter() - start:5.1f} s, "
        f"slowest small call {max(durations):5.2f} s, loop pause {max(pauses):5.2f} s"
    )


def get_rss_megabytes() -> float:
    gc.collect()
    return int(Path("/proc/self/status").read_text().split("VmRSS:")[1].split()[0]) / 1024


def measure_growth(name: str, call: Call) -> None:
    rss_megabytes = []
    for indexes in (range(WARMUP_COUNT), range(WARMUP_COUNT, WARMUP_COUNT + PROMPT_COUNT)):
        for index in indexes:
            call(f"{index} {make_text(21_000)}")
        rss_megabytes.append(get_rss_megabytes())
    print(f"{name:46} RSS {rss_megabytes[0]:.0f} MB before, {rss_megabytes[1]:.0f} MB after")


def measure_retention(name: str, call: Call) -> None:
    text = make_text(10**7)
    tracemalloc.start()
    call(f"Once more. {text}")
    gc.collect()
    print(f"{name:46} {tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB still allocated")
    tracemalloc.stop()


def run_scenario(route: str, scenario: str, model_url: str, small_model_url: str) -> None:
    with ExitStack() as stack:
        dspy.configure_cache(disk_cache_dir=stack.enter_context(tempfile.TemporaryDirectory()))
        load_lm = partial(dspy.LM, api_base=model_url, api_key="-", max_tokens=10**6)
        small_lm = load_lm("hosted_vllm/m", api_base=small_model_url, cache=False)
        small_call = partial(call_python, small_lm, "int", samples=1)
        if route == "serve":
            call: Call = partial(
                call_endpoint, stack.enter_context(run_server(load_lm(SELF_HOSTED)))
            )
            small_call = partial(call_endpoint, stack.enter_context(run_server(small_lm)))
        else:
            model, answer_type, options = PYTHON_ROUTES[route]
            call = partial(call_python, load_lm(model), answer_type, **options)
        name = f"{route}: {scenario}"
        if scenario == "10 MB prompt":
            measure_delay(name, call, f"{make_text(10**7)}\n{SMALL_QUESTION}", small_call)
            measure_retention(name, call)
        elif scenario == "1 MB reply":
            measure_delay(name, call, LARGE_REPLY_QUESTION, small_call)
        else:
            measure_growth(name, call)


def main(name_filter: str = "") -> None:
    with (
        run_scripted_server(make_reply) as model_url,
        run_scripted_server(make_reply) as small_model_url,
    ):
        for route, scenario in product([*PYTHON_ROUTES, "serve"], SCENARIOS):
            if name_filter in f"{route}: {scenario}":
                # A new process, since freed memory would hide the growth of a later scenario.
                with ProcessPoolExecutor(1) as pool:
                    pool.submit(run_scenario, route, scenario, model_url, small_model_url).result()


if __name__ == "__main__":
    main(*sys.argv[1:])
