"""A streaming server that replays recorded traces, and counts tokens until the client disconnects.

python -m benchmarks.thinking_server TOKENS_PER_SECOND

It prints its address. POST /pools sets each question's traces, as [answer, tokens] in the order in
which requests get them. GET /tokens returns the completion token count of each question.
"""

import asyncio
import json
import re
import socket
import sys
import time
from collections import Counter

from aiohttp import web

CHUNK_SECONDS = 0.05
THINKING_TOKEN = "hmm "


class Replay:
    def __init__(self, tokens_per_second):
        self.tokens_per_second, self.pools, self.tokens = tokens_per_second, {}, Counter()

    async def set_pools(self, request):
        self.pools = {name: iter(traces) for name, traces in (await request.json()).items()}
        self.tokens.clear()
        return web.json_response({})

    async def get_token_counts(self, request):
        return web.json_response(self.tokens)

    async def handle_chat(self, request):
        body = await request.json()
        question = re.search(r"#(\d+)#", json.dumps(body["messages"]))[1]
        answer, tokens = next(self.pools[question])
        text = f"The answer is \\boxed{{{answer}}}."
        # A trace with no answer reached the token limit while thinking.
        answer_message = {"role": "assistant", "content": text if answer else ""}
        final_choice = {"index": 0, "finish_reason": "stop" if answer else "length"}
        usage = {"prompt_tokens": 100, "completion_tokens": tokens, "total_tokens": 100 + tokens}
        reply = {"id": "1", "created": 1, "model": body["model"], "usage": usage}
        start_time = time.monotonic()
        try:
            if not body.get("stream"):
                await asyncio.sleep(tokens / self.tokens_per_second)
                message = {**answer_message, "reasoning_content": THINKING_TOKEN}
                return web.json_response(
                    {**reply, "choices": [{**final_choice, "message": message}]}
                )
            stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
            await stream.prepare(request)
            await self.stream_thinking(stream, tokens, start_time)
            await send_event(
                stream, {**reply, "choices": [{**final_choice, "delta": answer_message}]}
            )
            return stream
        except ConnectionResetError:
            return web.Response()
        finally:
            self.tokens[question] += min(
                tokens, int((time.monotonic() - start_time) * self.tokens_per_second)
            )

    async def stream_thinking(self, stream, tokens, start_time):
        sent_count = 0
        while sent_count < tokens:
            remaining_seconds = start_time + tokens / self.tokens_per_second - time.monotonic()
            await asyncio.sleep(max(0, min(CHUNK_SECONDS, remaining_seconds)))
            due_count = min(
                tokens, int((time.monotonic() - start_time) * self.tokens_per_second) + 1
            )
            delta = {"reasoning_content": THINKING_TOKEN * (due_count - sent_count)}
            await send_event(stream, {"choices": [{"index": 0, "delta": delta}]})
            sent_count = due_count


async def send_event(stream, event):
    await stream.write(f"data: {json.dumps(event)}\n\n".encode())


def main(tokens_per_second):
    replay, app = Replay(float(tokens_per_second)), web.Application(client_max_size=2**26)
    app.add_routes(
        [
            web.post("/pools", replay.set_pools),
            web.get("/tokens", replay.get_token_counts),
            web.post("/v1/chat/completions", replay.handle_chat),
        ]
    )
    listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    web.run_app(app, sock=listener, handler_cancellation=True, print=None)


if __name__ == "__main__":
    main(*sys.argv[1:])
