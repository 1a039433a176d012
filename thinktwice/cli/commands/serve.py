"""`thinktwice serve`: serve the methods at an OpenAI-compatible address."""

import gc
import signal
import threading
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from thinktwice.cli import display, options
from thinktwice.core.errors import ConfigError


def serve_methods(
    model: options.Model = None,
    api_base: options.ApiBase = None,
    model_setting: options.ModelSettings = None,
    program: Annotated[
        list[Path] | None,
        Option(help="A saved program, or FILE.py:NAME, served under its name. Repeat for more."),
    ] = None,
    signature: Annotated[
        str | None,
        Option(help='For a --program with its own forward, such as "question -> answer".'),
    ] = None,
    imports: options.Imports = None,
    host: Annotated[
        str, Option(help="A non-loopback address requires THINKTWICE_SERVE_KEY.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, help="0 lets the system choose.")] = 8000,
    samples: Annotated[int | None, Option(min=1, help="Maximum samples per request.")] = None,
    tokens: Annotated[
        int | None, Option(min=1, help="Maximum completion tokens per request.")
    ] = None,
    seconds: Annotated[float | None, Option(help="Time limit per request.")] = None,
    cost: Annotated[float | None, Option(help="Maximum US dollars per request.")] = None,
    max_requests: Annotated[
        int, Option(min=1, help="Maximum concurrent requests; further ones get HTTP 429.")
    ] = 1000,
    request_log: Annotated[bool, Option(help="Log each request to stderr, as JSON.")] = True,
) -> None:
    """Serve the methods at an OpenAI-compatible address. A request's model names the method."""
    if not all(map(find_spec, ("jsonschema", "prometheus_client", "referencing"))):
        raise ConfigError(
            "Serving needs the 'serve' extra: in a clone of thinktwice, run pip install '.[serve]'."
        )

    from thinktwice.backends import get_model_identity, load_lm
    from thinktwice.core.budget import Budget
    from thinktwice.serving.request_log import enable_request_log
    from thinktwice.serving.server import run_server

    display.configure_logging()
    if request_log:
        enable_request_log()
    options.import_files(imports)
    lm = load_lm(model, **options.parse_model_settings(model_setting, api_base))
    get_model_identity(lm)  # downloads the embedded model first
    limits = Budget(samples=samples, tokens=tokens, seconds=seconds, cost=cost)
    budget = None if limits == Budget() else limits
    stop_event = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_event.set())
    with run_server(
        lm,
        program or (),
        signature=signature,
        host=host,
        port=port,
        budget=budget,
        max_requests=max_requests,
    ) as address:
        gc.freeze()  # Full collections then skip the imported modules.
        gc.set_threshold(50_000)  # The default scans the objects of active requests many times.
        typer.echo(f"Serving {lm.model} at {address}")
        stop_event.wait()
