"""The "engine" stage. An engine makes one attempt at a request, and the client retries it."""

import dspy
from dspy import lm15

from thinktwice.backends.dspy_internals import copy_with_chat_api
from thinktwice.backends.engines.base import CustomEngine, Engine
from thinktwice.backends.engines.hosted import HostedEngine, create_choices_engine
from thinktwice.backends.engines.openai_compatible import create_server_engine
from thinktwice.backends.providers import Capabilities


def select_engine(lm: dspy.BaseLM, request: lm15.Request, capabilities: Capabilities) -> Engine:
    if isinstance(lm.engine, Engine):  # embedded or replicas
        return lm.engine
    if not isinstance(lm.engine, str) or overrides_call(lm):
        return CustomEngine(lm)
    engine: Engine | None = None
    if capabilities.self_hosted or not capabilities.chat:
        engine = create_server_engine(lm)
    if not engine and request.config.logprobs and capabilities.logprobs_as_count:
        # DSPy's engine supports only OpenAI's format of logprobs.
        engine = create_choices_engine(lm, request, 1, capabilities)
    if engine:
        return engine
    if capabilities.gateway and lm.model_type == "auto":
        lm = copy_with_chat_api(lm)  # DSPy would choose the Responses API, which few gateways have.
    return HostedEngine(lm, request)


def overrides_call(lm: dspy.BaseLM) -> bool:
    """Return whether `lm` is a user's subclass with a `__call__`, which must see every request."""
    return not type(lm).__call__.__module__.startswith(("dspy.", "thinktwice."))
