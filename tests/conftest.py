import gc
import os
import signal
from contextlib import closing

import dspy
import pytest

from tests.scripted_server import ScriptedServer
from thinktwice.core.process_state import reset_server_state

os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
# A background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    group = parser.getgroup("thinktwice", "the server for tests/conformance")
    group.addoption("--model", help="by default, a small embedded one")
    group.addoption("--api-base")
    group.addoption("--model-type", choices=["auto", "chat", "responses", "text"])
    group.addoption("--context", type=int, default=16384, help="the server's, in tokens")
    group.addoption("--chat-template", action="append", default=[], help="a Jinja file to try")
    group.addoption(
        "--max-cost",
        type=float,
        default=0.1,
        help="the most US dollars to spend on a hosted model (default: %(default)s)",
    )
    parser.addoption(
        "--jitter",
        type=float,
        default=0.0,
        help="delay each request to a scripted server by up to this many seconds, at random",
    )


def pytest_configure(config):
    ScriptedServer.jitter = config.getoption("--jitter")


def pytest_collection_finish():
    # A full garbage collection over all that was imported can outlast a test's deadline.
    gc.freeze()


def pytest_generate_tests(metafunc):
    if "chat_template" in metafunc.fixturenames:
        metafunc.parametrize("chat_template", metafunc.config.getoption("--chat-template"))


@pytest.fixture(scope="session")
def environment():
    """The environment variables from before any test ran."""
    return dict(os.environ)


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch, environment):
    """Hide the developer's cache, config and keys, and the server state of earlier tests."""
    reset_server_state()  # Ports are reused, so a new server could inherit an old one's state.
    dspy.configure_cache(enable_disk_cache=False, enable_memory_cache=True)
    monkeypatch.setenv("DSPY_CACHEDIR", str(tmp_path / "dspy-cache"))
    for name in list(os.environ):
        if name.endswith(("_API_KEY", "_API_BASE", "_BASE_URL")) or name in (
            "THINKTWICE_MODEL",
            "THINKTWICE_CONFIG",
        ):
            monkeypatch.delenv(name)


@pytest.fixture
def server():
    """A scripted server, which is also DSPy's LM for the test."""
    with closing(ScriptedServer()) as scripted, dspy.context(lm=scripted.lm()):
        yield scripted


@pytest.fixture
def other_server():
    with closing(ScriptedServer()) as scripted:
        yield scripted


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def agent(refunds):
    def refund(order: int) -> str:
        """Refund an order."""
        refunds.append(order)
        return "Paid back."

    return dspy.ReAct("request -> outcome", tools=[refund], max_iters=3)
