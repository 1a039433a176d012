"""A scripted chat server for `benchmarks.load`, light enough to hold thousands of requests.

It prints its address. POST /settings configures it, and resets the statistics at GET /stats.
"""

import asyncio
import json
import math
import resource
import time
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache

from aiohttp import web

REASONING_STEP = " We add the pears in the next bag to those counted."
FINAL_ANSWER = " The answer is 18."


@dataclass
class Settings:
    delay: float = 0.0
    tokens: int = 110
    max_in_flight: float = math.inf


@dataclass
class Stats:
    """Times are from `time.time`, which the client's process shares."""

    start_times: list[float] = field(default_factory=list)
    disconnect_times: list[float] = field(default_factory=list)
    in_flight: int = 0
    peak_in_flight: int = 0
    rejected_count: int = 0


@cache
def make_completion(token_count, choice_count, top_logprob_count, uses_tags):
    """Return a response body. It is cached, so that the server leaves the CPU to the client."""
    text = (
        REASONING_STEP
        * round((token_count - len(FINAL_ANSWER.split())) / len(REASONING_STEP.split()))
        + FINAL_ANSWER
    )
    if uses_tags:
        text = f" <plan>{text} </plan> <answer> 18 </answer>"
    tokens = [f" {word}" for word in text.split()]
    choice = {"finish_reason": "stop", "message": {"role": "assistant", "content": text}}
    if top_logprob_count is not None:
        choice["logprobs"] = {
            "content": [make_logprob_entry(token, top_logprob_count) for token in tokens]
        }
    completion_tokens = choice_count * len(tokens)
    usage = {
        "prompt_tokens": 50,
        "completion_tokens": completion_tokens,
        "total_tokens": 50 + completion_tokens,
    }
    choices = [{"index": index, **choice} for index in range(choice_count)]
    return json.dumps({"id": "1", "created": 1, "model": "m", "choices": choices, "usage": usage})


def make_logprob_entry(token, top_logprob_count):
    chosen = {"token": token, "logprob": -0.1}
    others = [{"token": f"?{rank}", "logprob": -3.0 - rank} for rank in range(1, top_logprob_count)]
    return {**chosen, "top_logprobs": [chosen, *others]}


class Server:
    def __init__(self):
        self.settings, self.stats = Settings(), Stats()

    async def apply_settings(self, request):
        self.settings, self.stats = Settings(**await request.json()), Stats()
        return web.json_response({})

    async def get_stats(self, request):
        return web.json_response(asdict(self.stats))

    async def handle_chat(self, request):
        body, settings, stats = await request.json(), self.settings, self.stats
        if stats.in_flight >= settings.max_in_flight:
            stats.rejected_count += 1
            error = {"error": {"message": "Too many requests.", "type": "rate_limit_error"}}
            return web.json_response(error, status=429, headers={"Retry-After": "1"})
        stats.start_times.append(time.time())
        stats.in_flight += 1
        stats.peak_in_flight = max(stats.peak_in_flight, stats.in_flight)
        try:
            await asyncio.sleep(settings.delay)
        except asyncio.CancelledError:
            stats.disconnect_times.append(time.time())
            raise
        finally:
            stats.in_flight -= 1
        top_logprob_count = body.get("top_logprobs", 1) if body.get("logprobs") else None
        uses_tags = any("<answer>" in str(message["content"]) for message in body["messages"])
        reply = make_completion(settings.tokens, body.get("n") or 1, top_logprob_count, uses_tags)
        return web.json_response(text=reply)


async def run_server():
    server, app = Server(), web.Application()
    app.router.add_post("/v1/chat/completions", server.handle_chat)
    app.router.add_post("/settings", server.apply_settings)
    app.router.add_get("/stats", server.get_stats)
    # Without `handler_cancellation`, a handler keeps running after a disconnect.
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    host, port = runner.addresses[0]
    print(f"{host}:{port}", flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with suppress(KeyboardInterrupt):
        asyncio.run(run_server())
