"""A chat server on OpenVINO GenAI, for long accuracy runs on a CPU with AVX-512.

pip install aiohttp openvino-genai optimum-intel        # in a separate environment
optimum-cli export openvino -m HuggingFaceTB/SmolLM2-1.7B-Instruct --weight-format int8 DIRECTORY
python benchmarks/openvino_server.py DIRECTORY          # prints its address

Use it as `--model hosted_vllm/NAME --api-base ADDRESS`. It has prefill, stop strings, JSON schemas
and streaming, and no logprobs.
"""

import asyncio
import json
import random
import sys
from itertools import count

import openvino_genai as genai
from aiohttp import web
from transformers import AutoTokenizer

CACHE_GIGABYTES = 6
MAX_RUNNING_REQUESTS = 64
DEFAULT_MAX_TOKENS = 2048
QUANTIZATION_PROPERTIES = {
    "INFERENCE_PRECISION_HINT": "f32",
    "DYNAMIC_QUANTIZATION_GROUP_SIZE": 128,
}
EMBEDDED_SAMPLING = {"top_k": 40, "top_p": 0.95}


class Generation:
    """One request and its generated tokens."""

    def __init__(self, body, tokenizer):
        self._tokenizer = tokenizer
        prefilled = body["messages"][-1]["role"] == "assistant"
        self.prompt = tokenizer.apply_chat_template(
            body["messages"],
            tokenize=False,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            **body.get("chat_template_kwargs", {}),
        )
        self.prompt_tokens = len(tokenizer.encode(self.prompt, add_special_tokens=False))
        self.stops = body.get("stop") or []
        self.config = self._make_config(body)
        self.tokens, self.text, self.finish_reason = [], "", None
        self.changed = asyncio.Event()

    def _make_config(self, body):
        config = genai.GenerationConfig(
            max_new_tokens=body.get("max_tokens") or DEFAULT_MAX_TOKENS,
            stop_token_ids={self._tokenizer.eos_token_id},
            apply_chat_template=False,
        )
        if temperature := body.get("temperature"):
            seed = body.get("seed", random.randrange(2**31))
            config.update_generation_config(
                do_sample=True, temperature=temperature, rng_seed=seed, **EMBEDDED_SAMPLING
            )
        if schema := body.get("response_format", {}).get("json_schema"):
            config.structured_output_config = genai.StructuredOutputConfig(
                json_schema=json.dumps(schema["schema"])
            )
        return config

    def append_tokens(self, tokens, is_finished):
        self.tokens += tokens
        self.text = self._tokenizer.decode(self.tokens, skip_special_tokens=True)
        if stop_indexes := [self.text.index(stop) for stop in self.stops if stop in self.text]:
            self.text, self.finish_reason = self.text[: min(stop_indexes)], "stop"
        elif is_finished:
            at_limit = len(self.tokens) >= self.config.max_new_tokens
            self.finish_reason = "length" if at_limit else "stop"
        self.changed.set()

    def get_stable_text(self):
        """Return the text without a suffix that may be a partial stop string or character."""
        if self.finish_reason:
            return self.text
        return self.text[: -max(map(len, self.stops), default=1)]

    def make_response(self, message_key, content):
        choice = {"index": 0, "finish_reason": self.finish_reason}
        choice[message_key] = {"role": "assistant", "content": content}
        usage = {"prompt_tokens": self.prompt_tokens, "completion_tokens": len(self.tokens)}
        return {"id": "reply", "model": "openvino", "choices": [choice], "usage": usage}


class Batch:
    def __init__(self, model_directory):
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size, scheduler.enable_prefix_caching = CACHE_GIGABYTES, True
        self._pipeline = genai.ContinuousBatchingPipeline(
            model_directory, scheduler, "CPU", QUANTIZATION_PROPERTIES
        )
        self._request_ids, self._processed_prompts, self._running = count(), set(), {}
        self.waiting = []

    def _admit_requests(self):
        """Admit one new prompt at a time, so that later ones hit the prefix cache."""
        self.waiting = [other for other in self.waiting if not other.finish_reason]
        for generation in list(self.waiting):
            is_processing_prompt = any(
                other.prompt not in self._processed_prompts for other in self._running
            )
            must_wait = is_processing_prompt and generation.prompt not in self._processed_prompts
            if len(self._running) < MAX_RUNNING_REQUESTS and not must_wait:
                self.waiting.remove(generation)
                encoded = self._pipeline.get_tokenizer().encode(
                    generation.prompt, add_special_tokens=False
                )
                self._running[generation] = self._pipeline.add_request(
                    next(self._request_ids), encoded.input_ids, generation.config
                )

    def _collect_tokens(self):
        for generation, handle in list(self._running.items()):
            tokens = []
            while handle.can_read():
                tokens += handle.read()[0].generated_ids
                self._processed_prompts.add(generation.prompt)
            if not generation.finish_reason:
                generation.append_tokens(
                    tokens, handle.get_status() != genai.GenerationStatus.RUNNING
                )
            if generation.finish_reason:
                handle.cancel()
                del self._running[generation]

    async def run(self):
        while True:
            self._admit_requests()
            if self._running:
                await asyncio.to_thread(self._pipeline.step)
                self._collect_tokens()
            else:
                await asyncio.sleep(0.02)


async def stream_response(request, generation):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    sent_length, is_finished = 0, False
    while not is_finished:
        await generation.changed.wait()
        generation.changed.clear()
        new_text, is_finished = generation.get_stable_text()[sent_length:], generation.finish_reason
        sent_length += len(new_text)
        await response.write(
            f"data: {json.dumps(generation.make_response('delta', new_text))}\n\n".encode()
        )
    await response.write(b"data: [DONE]\n\n")
    return response


async def main(model_directory):
    batch, tokenizer = Batch(model_directory), AutoTokenizer.from_pretrained(model_directory)

    async def handle_chat(request):
        body = await request.json()
        generation = Generation(body, tokenizer)
        batch.waiting.append(generation)
        try:
            if body.get("stream"):
                return await stream_response(request, generation)
            while not generation.finish_reason:
                await generation.changed.wait()
                generation.changed.clear()
            return web.json_response(generation.make_response("message", generation.text))
        finally:
            generation.finish_reason = generation.finish_reason or "abort"

    app = web.Application()
    app.router.add_post("/v1/chat/completions", handle_chat)
    runner = web.AppRunner(app, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    print(f"http://127.0.0.1:{runner.addresses[0][1]}/v1", flush=True)
    await batch.run()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
