"""The time that the embedded model takes for ten samples of one prompt.

python -m benchmarks.shared_prompt
"""

import time

import thinktwice as tt
from benchmarks import SMOLLM2
from thinktwice.backends.engines.embedded.engine import Server
from thinktwice.core.event_loop import gather_or_cancel, run_on_background_loop

SAMPLE_COUNT = 10
FILLER_SENTENCE = "A crate holds 14 pears, and a basket holds 9 plums. "


def measure_embedded_time():
    server = Server(tt.load_lm(SMOLLM2).engine.weights.path)

    def post_request(body):
        return server.client.send_json("v1/chat/completions", body)

    strategies = {
        "ten plain requests": lambda body: gather_or_cancel(
            map(post_request, [body] * SAMPLE_COUNT)
        ),
        "one request with n": lambda body: post_request({**body, "n": SAMPLE_COUNT}),
        "thinktwice, by snapshot": lambda body: gather_or_cancel(
            map(server.slots.run_completion, [body] * SAMPLE_COUNT)
        ),
    }
    run_on_background_loop(
        post_request({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1})
    )
    for name, send_requests in strategies.items():
        # Each strategy has a distinct prompt, so that none hits the prefix cache.
        messages = [
            {"role": "system", "content": name},
            {"role": "user", "content": FILLER_SENTENCE * 5},
        ]
        start = time.perf_counter()
        run_on_background_loop(
            send_requests(
                {"messages": messages, "max_tokens": 48, "ignore_eos": True, "temperature": 0.7}
            )
        )
        print(f"{name}: {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    measure_embedded_time()
