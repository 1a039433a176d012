"""A provider's bill, at the prices in LiteLLM's model map. It shares no code with the library."""


def compute_cost(usage, entry, service_tier):
    """Return the dollars for one request. The surcharges for very long prompts are left out."""

    def get_price(name):
        return entry.get(f"{name}_{service_tier}", entry.get(name, entry["input_cost_per_token"]))

    uncached_tokens = usage.input_tokens - usage.cache_read_tokens - usage.cache_write_tokens
    short_write_tokens = usage.cache_write_tokens - usage.long_cache_write_tokens
    long_ttl = "1hr" if entry["litellm_provider"] == "anthropic" else "12hr"
    token_counts = {
        "input_cost_per_token": uncached_tokens,
        "cache_read_input_token_cost": usage.cache_read_tokens,
        "cache_creation_input_token_cost": short_write_tokens,
        f"cache_creation_input_token_cost_above_{long_ttl}": usage.long_cache_write_tokens,
        "output_cost_per_token": usage.output_tokens,
    }
    return sum(count * get_price(name) for name, count in token_counts.items())
