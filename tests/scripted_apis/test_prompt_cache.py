"""The simulated providers: their prompt caches, bills and refusals."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest

from tests.scripted_apis.billing import compute_cost
from tests.scripted_apis.script import Usage
from tests.scripted_apis.test_apis import post_json
from tests.scripted_server import Reply, wait_until

DOCUMENT = " word" * 2000
CLAUDE = ("/v1/messages", {"model": "claude-sonnet-4-6", "max_tokens": 100})
GPT = ("/v1/chat/completions", {"model": "gpt-5.6"})
EARLIER_GPT = ("/v1/chat/completions", {"model": "gpt-4.1"})
EXPLICIT = {"prompt_cache_options": {"mode": "explicit"}}
ANTHROPIC_MARK = {"cache_control": {"type": "ephemeral"}}
OPENAI_MARK = {"prompt_cache_breakpoint": {"mode": "explicit"}}


@pytest.fixture(autouse=True)
def simulate_provider(server):
    server.simulates_provider = True


def make_body(route, blocks, **settings):
    """A block is a text, or a pair of a text and its breakpoint."""
    pairs = [(block, {}) if isinstance(block, str) else block for block in blocks]
    content = [{"type": "text", "text": text, **mark} for text, mark in pairs]
    return {**route[1], "messages": [{"role": "user", "content": content}], **settings}


def send_prompt(server, route, *blocks, **settings):
    """Return the numbers of tokens that were read from and written to the cache."""
    post_json(server, route[0], make_body(route, blocks, **settings))
    usage = server.requests[-1].usage
    return usage.cache_read_tokens, usage.cache_write_tokens


def test_anthropic_caches_only_at_a_breakpoint_above_the_minimum(server):
    prompts = [DOCUMENT, ("Short", ANTHROPIC_MARK), (DOCUMENT, ANTHROPIC_MARK)]
    counts = [send_prompt(server, CLAUDE, block, "A?") for block in prompts for _ in range(2)]
    assert counts == [*[(0, 0)] * 4, (0, 2000), (2000, 0)]
    assert send_prompt(server, CLAUDE, DOCUMENT, "B?") == (0, 0)
    assert send_prompt(server, CLAUDE, DOCUMENT, "B?", **ANTHROPIC_MARK) == (2000, 2)
    thinking = {"type": "adaptive"}
    assert send_prompt(server, CLAUDE, prompts[2], thinking=thinking) == (0, 2000)


@pytest.mark.parametrize(("block_count", "expected"), [(19, (2000, 19)), (20, (0, 2020))])
def test_anthropic_lookback_is_twenty_blocks(server, block_count, expected):
    send_prompt(server, CLAUDE, (DOCUMENT, ANTHROPIC_MARK))
    blocks = [DOCUMENT, *["a"] * block_count]
    assert send_prompt(server, CLAUDE, *blocks, **ANTHROPIC_MARK) == expected


def test_openai_implicit_breakpoint_is_at_the_end_of_the_prompt(server):
    counts = [send_prompt(server, GPT, DOCUMENT, question) for question in ("A?", "B?", "B?")]
    assert counts == [(0, 2002), (0, 2002), (2002, 0)]


def test_openai_explicit_mode_writes_only_at_a_breakpoint(server):
    assert send_prompt(server, GPT, DOCUMENT, **EXPLICIT) == (0, 0)
    marked = (DOCUMENT, OPENAI_MARK)
    assert send_prompt(server, GPT, marked, "A?", **EXPLICIT) == (0, 2000)
    assert send_prompt(server, GPT, marked, "B?", **EXPLICIT) == (2000, 0)
    assert send_prompt(server, GPT, marked, prompt_cache_key="other") == (0, 2000)


def test_earlier_openai_model_caches_any_prefix_for_free(server):
    counts = [send_prompt(server, EARLIER_GPT, DOCUMENT + question) for question in (" A", " B")]
    assert counts == [(0, 0), (1920, 0)]


def test_entry_is_unreadable_before_its_response_begins(server):
    server.time_to_first_token = 60
    body = make_body(GPT, [DOCUMENT])
    with ThreadPoolExecutor() as executor:
        for _ in range(2):
            executor.submit(post_json, server, GPT[0], body)
        wait_until(lambda: server.prompt_tokens == 4000)
        server.close()
    assert [request.usage.cache_write_tokens for request in server.requests] == [2000, 2000]


def test_cancelled_request_is_billed_and_its_entry_stays(server):
    server.script, server.token_delay = [Reply("No", hidden_tokens=5000), "Yes"], 0.01
    with closing(HTTPConnection(urlsplit(server.url).netloc)) as connection:
        connection.request("POST", GPT[0], json.dumps(make_body(GPT, [DOCUMENT])))
        wait_until(lambda: server.completion_tokens)
    wait_until(lambda: server.hung_up)
    assert server.cost == pytest.approx(2000 * 6.25e-6 + server.completion_tokens * 30e-6)
    assert send_prompt(server, GPT, DOCUMENT) == (2000, 0)


def test_each_kind_of_token_has_its_own_price():
    entry = {
        "litellm_provider": "anthropic",
        "input_cost_per_token": 1,
        "cache_read_input_token_cost": 10,
        "cache_creation_input_token_cost": 100,
        "cache_creation_input_token_cost_above_1hr": 1000,
        "output_cost_per_token": 20000,
        "output_cost_per_token_flex": 10000,
    }
    usage = Usage(10, 2, cache_write_tokens=7, long_cache_write_tokens=4, output_tokens=5)
    assert compute_cost(usage, entry, "flex") == 54321


@pytest.mark.parametrize(
    ("route", "settings", "expected"),
    [
        (GPT, {"n": 1}, "'n' is not supported"),
        (GPT, {"temperature": 0.7}, "'temperature' is not supported"),
        (GPT, {"model": "unknown"}, "does not exist"),
        (EARLIER_GPT, EXPLICIT, "'prompt_cache_options' is not supported"),
        (CLAUDE, {"model": "claude-sonnet-5-5", "temperature": 0.7}, "`temperature`"),
    ],
)
def test_refused_request_is_not_billed(server, route, settings, expected):
    response = post_json(server, route[0], make_body(route, ["Hello"], **settings))
    assert expected in json.loads(response)["error"]["message"]
    assert server.cost == 0
