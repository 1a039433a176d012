"""The cost of a request in US dollars.

The sources, in order: `load_lm(price=)`, `litellm.register_model`, the cost that the server
reports, and the model data of the library that sends the request.
"""

import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import dspy
from dspy import lm15

from thinktwice.backends import dspy_internals
from thinktwice.backends.capabilities import get_capabilities, load_model_data
from thinktwice.backends.engines import select_engine
from thinktwice.backends.engines.base import Engine
from thinktwice.backends.engines.hosted import HostedEngine
from thinktwice.backends.identity import get_provider, unwrap_lm
from thinktwice.backends.request import replace_config
from thinktwice.core.errors import ConfigError
from thinktwice.core.threads import run_in_thread

TOKENS_PER_PRICE_UNIT = 1_000_000


def get_price(lm: dspy.BaseLM) -> Mapping[str, float] | None:
    """Return the `price` that `lm` was loaded with, or None."""
    return getattr(lm, "price", None)


class CostCalculator:
    """Prices the tokens of `request`, which `engine` sends to `lm`."""

    def __init__(self, lm: dspy.BaseLM, request: lm15.Request, engine: Engine) -> None:
        if request.config.service_tier == "standard_only":  # Anthropic's name for the default
            request = replace_config(request, service_tier=None)
        self._lm, self._request, self.provider = lm, request, engine.provider
        self._uses_litellm = isinstance(engine, HostedEngine) and engine.provider is None
        self.model_name = request.model.partition("/")[2] or request.model

    @classmethod
    async def create(cls, lm: dspy.BaseLM, request: lm15.Request | None = None) -> CostCalculator:
        """Return the calculator for a request that has no engine yet, with its prices loaded."""
        lm = unwrap_lm(lm)
        await load_model_data(lm)
        request = request or dspy_internals.build_request(lm, ".", {})
        calculator = cls(lm, request, select_engine(lm, request, get_capabilities(lm)))
        if calculator._uses_litellm:
            await run_in_thread(dspy_internals.load_litellm, feature="This model")
        elif calculator.provider:
            await dspy_internals.load_prices()
        return calculator

    def compute_cost(
        self, usage: lm15.Usage, response: lm15.Response | None = None
    ) -> float | None:
        """Return the cost of `usage`, or None if the price or a token count is unknown.

        Args:
            usage: The token counts.
            response: The response that reported them, which may name a cost, a model and a tier.
        """
        if price := get_price(self._lm):
            return _apply_price(price, usage)
        provider_data = (response and response.provider_data) or {}
        tier = provider_data.get("service_tier") or self._request.config.service_tier
        if _has_registered_price(self._lm):
            return _compute_litellm_cost(self._lm.model, usage, tier)
        reported_cost = (provider_data.get("usage") or {}).get("cost")  # from OpenRouter
        if isinstance(reported_cost, int | float):
            return reported_cost
        if response and (cost := self._compute_dspy_cost(response)) is not None:
            return cost
        if self._uses_litellm:
            return _compute_litellm_cost(self._lm.model, usage, tier)
        if self.provider is None:
            return None
        # The response may name a snapshot that is newer than the model data.
        response = response or lm15.Response(None, "-", lm15.Message.assistant(""), "stop", usage)
        return self._compute_dspy_cost(replace(response, model=self.model_name))

    def compute_known_cost(self, usage: lm15.Usage) -> float:
        """Return the cost of `usage`, or raise `ConfigError` if the model has no known price."""
        if (cost := self.compute_cost(usage)) is None:
            tier = self._request.config.service_tier
            raise ConfigError(
                f"A limit on cost needs the price of {self._lm.model}"
                f"{f' with service_tier={tier!r}' if tier else ''}, which is unknown. Set it in "
                'dollars per million tokens, as in load_lm(..., price={"input": 0.2, "output": '
                "0.6}), or as price= in its profile or in --model-setting."
            )
        return cost

    def _compute_dspy_cost(self, response: lm15.Response) -> float | None:
        return dspy_internals.compute_cost(self._lm, self._request, response, self.provider)


async def validate_price(lm: dspy.BaseLM) -> None:
    """Raise `ConfigError` unless the price of `lm` is known. It sends no request."""
    calculator = await CostCalculator.create(lm)
    calculator.compute_known_cost(lm15.Usage(input_tokens=1, output_tokens=1))


async def compute_token_cost(
    lm: dspy.BaseLM, prompt_tokens: int | None, completion_tokens: int | None
) -> float | None:
    """Return the cost of these tokens with no prompt caching, or None if it is unknown."""
    usage = lm15.Usage(input_tokens=prompt_tokens, output_tokens=completion_tokens)
    return (await CostCalculator.create(lm)).compute_cost(usage)


async def compute_cached_cost(
    lm: dspy.BaseLM, request: lm15.Request, response: lm15.Response
) -> float | None:
    """Return the cost of a cached `response` at the current price."""
    return (await CostCalculator.create(lm, request)).compute_cost(response.usage, response)


def has_user_price(lm: dspy.BaseLM) -> bool:
    """Return whether the user set the price of `lm`, and so may change it between two calls."""
    return bool(get_price(lm)) or _has_registered_price(lm)


def _apply_price(price: Mapping[str, float], usage: lm15.Usage) -> float | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    read_tokens, written_tokens = usage.cache_read_tokens or 0, usage.cache_write_tokens or 0
    return (
        (usage.input_tokens - read_tokens - written_tokens) * price["input"]
        + read_tokens * price.get("cache_read", price["input"])
        + written_tokens * price.get("cache_write", price["input"])
        + usage.output_tokens * price["output"]
    ) / TOKENS_PER_PRICE_UNIT


def _has_registered_price(lm: dspy.BaseLM) -> bool:
    """It does not import LiteLLM, which takes seconds, and which `register_model` already has."""
    litellm = sys.modules.get("litellm")
    if litellm is None or getattr(litellm.__spec__, "_initializing", False):
        return False
    registrations = litellm.utils.runtime_model_cost_registrations(lm.model, get_provider(lm))
    return any("cost_per_token" in name for _, fields in registrations for name in fields)


def _compute_litellm_cost(model: str, usage: lm15.Usage, tier: str | None) -> float | None:
    if usage.input_tokens is None or usage.output_tokens is None:
        return None
    with suppress(Exception):  # LiteLLM raises a bare `Exception` for an unknown model.
        costs = sys.modules["litellm"].cost_per_token(
            model,
            usage.input_tokens,
            usage.output_tokens,
            cache_read_input_tokens=usage.cache_read_tokens or 0,
            cache_creation_input_tokens=usage.cache_write_tokens or 0,
            service_tier=tier,
        )
        return float(sum(costs))
    return None
