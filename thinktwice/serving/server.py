"""Start the endpoint, and shut it down gracefully."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import dspy
from aiohttp import web

from thinktwice.backends import validate_price
from thinktwice.core.budget import Budget
from thinktwice.core.errors import ConfigError
from thinktwice.core.event_loop import run_on_background_loop
from thinktwice.serving.endpoint import API_KEY_VARIABLE, Endpoint, is_loopback
from thinktwice.serving.monitoring import add_monitoring
from thinktwice.serving.programs import load_programs
from thinktwice.serving.request_log import http_logger

SHUTDOWN_TIMEOUT_SECONDS = 600
HEADER_TIMEOUT_SECONDS = 75
"""From a connection's start, or its last response. It exceeds a load balancer's usual 60 s."""


@contextmanager
def run_server(
    lm: dspy.BaseLM,
    program_files: Iterable[Path] = (),
    *,
    signature: str | None = None,
    host: str = "127.0.0.1",
    port: int = 0,
    budget: Budget | None = None,
    max_requests: int = 1000,
) -> Iterator[str]:
    """Serve on the background event loop until the block exits. Disables DSPy's cache.

    Args:
        lm: The model that every method and program runs on.
        program_files: Saved programs, or `FILE.py:NAME`, to serve beside the methods.
        signature: The inputs and outputs of each program that has its own `forward`.
        host: The address to bind. A non-loopback one requires `THINKTWICE_SERVE_KEY`.
        port: The port to bind; 0 lets the system choose.
        budget: The limits of each request.
        max_requests: The maximum number of concurrent requests.

    Yields:
        The base URL, which ends in `/v1`.
    """
    api_key = os.getenv(API_KEY_VARIABLE, "").strip() or None
    if not (api_key or is_loopback(host)):
        raise ConfigError(
            f"host={host!r} is not a loopback address. Set {API_KEY_VARIABLE} to the API key "
            "that clients must send."
        )
    if budget and budget.cost:
        run_on_background_loop(validate_price(lm))
    programs = load_programs(program_files, lm, signature)  # A user's file may enable the cache.
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=False)
    endpoint = Endpoint(lm, programs, budget, api_key, max_requests)

    async def start_runner() -> web.AppRunner:
        app = endpoint.create_application()
        add_monitoring(app)
        # Without `handler_cancellation`, a handler keeps running after a disconnect.
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            access_log=None,
            logger=http_logger,
            keepalive_timeout=HEADER_TIMEOUT_SECONDS,
            shutdown_timeout=SHUTDOWN_TIMEOUT_SECONDS,
        )
        await runner.setup()
        await web.TCPSite(runner, host, port, backlog=1024).start()
        return runner

    runner = run_on_background_loop(start_runner())
    try:
        yield f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}/v1"
    finally:
        run_on_background_loop(runner.cleanup())
