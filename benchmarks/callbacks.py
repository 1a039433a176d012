"""The latency of concurrent calls with a slow callback, and the requests that it adds to a vote.

python -m benchmarks.callbacks
"""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import dspy
from dspy.utils.callback import BaseCallback

import thinktwice as tt
from benchmarks import SIGNATURE
from benchmarks.harness import measure_median_seconds
from benchmarks.overhead import make_reply, use_scripted_lm
from tests.scripted_server import ScriptedServer

THREAD_COUNT = 32
CALLBACK_SECONDS = 0.1


class SlowCallback(BaseCallback):
    def on_lm_start(self, call_id, instance, inputs):
        time.sleep(CALLBACK_SECONDS)


def call_from_threads(module, callbacks):
    lm = dspy.settings.lm

    def call_module(index):
        with dspy.context(lm=lm, callbacks=callbacks):
            return module(question=f"Question {index}?")

    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        list(executor.map(call_module, range(THREAD_COUNT)))


def measure_latency():
    modules = {
        "dspy.Predict": dspy.Predict("question -> plan, answer: float"),
        "vote of 3": tt.SelfConsistency(SIGNATURE, 3, stop="never"),
    }
    with use_scripted_lm():
        for name, module in modules.items():
            slow_seconds, baseline_seconds = (
                measure_median_seconds(partial(call_from_threads, module, callbacks), 3)
                for callbacks in ([SlowCallback()], [])
            )
            print(f"{name}: {slow_seconds:.2f} s, and {baseline_seconds:.2f} s with no callback")


def count_batched_requests():
    with closing(ScriptedServer(partial(make_reply, 1))) as server:
        lm = tt.load_lm("openai/m", api_base=server.url, api_key="-", capabilities={"n": True})
        with dspy.context(lm=lm, callbacks=[SlowCallback()]):
            tt.SelfConsistency(SIGNATURE, 8, stop="never")(question=f"{time.time()}?")
    print(f"vote of 8 with n: {len(server.requests)} request(s)")


if __name__ == "__main__":
    measure_latency()
    count_batched_requests()
