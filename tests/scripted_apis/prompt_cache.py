"""The providers' prompt caches, simulated from their documentation, and not from observation.

Anthropic (its prompt caching guide; the `anthropic` SDK for the top-level `cache_control`):
    Only a block with `cache_control` writes an entry. A breakpoint reads an entry that ends at its
    own block or within a lookback of 20 blocks. A change of `thinking`, of the effort or of
    `tool_choice` invalidates the messages.
OpenAI's models with `supports_prompt_cache_breakpoint` in LiteLLM's model map, that is, GPT-5.6 and
later (`PromptCacheOptions` in the `openai` SDK):
    A request writes its latest four breakpoints. Unless `mode` is "explicit", one of them is
    implicit. DSPy's OpenAI provider documents that it is at the end of the last message. The
    lookback has no limit. In "explicit" mode, a request with no breakpoint does not use the cache.
OpenAI's earlier models, and Gemini (OpenAI's prompt caching guide; Gemini's implicit caching):
    Every prefix is cached in steps of 128 tokens, and a write is free. Gemini documents no step.

For all of them, the tools and the output schema precede the messages, and the minimum length is
the model map's `prompt_cache_min_tokens`, or 1,024. An entry is readable once the response that
writes it has begun: Anthropic documents that, and it is assumed of the others. Also assumed:
requests with different values of `prompt_cache_key` share nothing, a lookup never misses an entry
because of routing, and no entry expires.
"""

import json
from hashlib import sha256
from itertools import accumulate

from tests.scripted_apis.script import split_tokens

LOOKBACK_BLOCKS = 20
MAX_BREAKPOINTS = 4
STEP_TOKENS = 128
LONG_TTLS = ("1h", "12h")


class PromptCache:
    def __init__(self):
        self._keys = set()

    def read_prompt(self, api, entry, usage):
        """Set the input tokens of `usage`, and return the keys for `add_entries`."""
        blocks = api.list_blocks()
        tokens_by_block = [_label_tokens(api, block) for block in blocks]
        tokens = [token for block_tokens in tokens_by_block for token in block_tokens]
        ends = list(accumulate(map(len, tokens_by_block)))
        if api.provider == "anthropic":
            ttls, readable = _select_anthropic_offsets(blocks, ends)
        elif entry.get("supports_prompt_cache_breakpoint"):
            ttls, readable = _select_openai_offsets(blocks, ends, api.cache_options)
        else:
            readable = range(STEP_TOKENS, len(tokens) + 1, STEP_TOKENS)
            ttls = dict.fromkeys(readable)
        minimum = entry.get("prompt_cache_min_tokens", 1024)
        ttls = {offset: ttl for offset, ttl in ttls.items() if offset >= minimum}
        keys = _hash_prefixes(api, tokens, {*ttls, *readable})
        read = max((offset for offset in readable if keys[offset] in self._keys), default=0)
        usage.input_tokens, usage.cache_read_tokens = len(tokens), read
        usage.cache_write_tokens = max([read, *(o for o, ttl in ttls.items() if ttl)]) - read
        long_offsets = (offset for offset, ttl in ttls.items() if ttl in LONG_TTLS)
        usage.long_cache_write_tokens = max([read, *long_offsets]) - read
        return [keys[offset] for offset in ttls]

    def add_entries(self, keys):
        self._keys.update(keys)


def _select_anthropic_offsets(blocks, ends):
    """Return the TTL of each offset that is written, and the offsets that can be read."""
    indexes = [index for index, block in enumerate(blocks) if block.ttl]
    readable = [end for i in indexes for end in ends[max(0, i + 1 - LOOKBACK_BLOCKS) : i + 1]]
    return {ends[index]: blocks[index].ttl for index in indexes}, readable


def _select_openai_offsets(blocks, ends, options):
    ttls = {end: block.ttl for block, end in zip(blocks, ends, strict=True) if block.ttl}
    if options.get("mode") != "explicit":
        ttls.setdefault(ends[-1], options.get("ttl", "30m"))
    readable = [end for end in ends if end <= max(ttls, default=-1)]
    return dict(list(ttls.items())[-MAX_BREAKPOINTS:]), readable


def _label_tokens(api, block):
    """Return the tokens of `block`, each with the settings that its cache key depends on."""
    label = block.role
    if api.provider == "anthropic" and block.role != "system":
        effort = (api.body.get("output_config") or {}).get("effort")
        label += json.dumps([api.body.get("thinking"), effort, api.body.get("tool_choice")])
    return [label + token for token in split_tokens(block.text)]


def _hash_prefixes(api, tokens, offsets):
    digest = sha256(json.dumps([api.model, api.body.get("prompt_cache_key")]).encode())
    keys, start = {}, 0
    for offset in sorted(offsets):
        digest.update("".join(tokens[start:offset]).encode(errors="surrogatepass"))
        keys[offset], start = digest.digest(), offset
    return keys
