"""The server under test: the one that --model and --api-base name, or else the embedded one."""

from dataclasses import dataclass

import dspy
import pytest

import thinktwice as tt
from thinktwice.backends import (
    compute_token_cost,
    get_capabilities,
    is_thinking_model,
    track_usage,
    validate_price,
)
from thinktwice.core.event_loop import run_on_background_loop

SMALL_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Spending:
    remaining_cost: float
    cost: float = 0


SPENDING_KEY = pytest.StashKey[Spending]()


def pytest_configure(config):
    config.addinivalue_line("markers", "self_hosted_only(reason): skipped on a hosted model")


def pytest_terminal_summary(terminalreporter, config):
    if spending := config.stash.get(SPENDING_KEY, None):
        max_cost = config.getoption("--max-cost")
        terminalreporter.write_line(f"Spent ${spending.cost:.4f} of --max-cost={max_cost:g}.")


@pytest.fixture
def load_model(request, monkeypatch, environment):
    """Return a loader for the model, with the developer's keys and config restored."""
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    options = ("--model", "--api-base", "--model-type")
    model, api_base, model_type = map(request.config.getoption, options)
    return lambda **settings: tt.load_lm(
        model or SMALL_MODEL, api_base=api_base, model_type=model_type, cache=False, **settings
    )


@pytest.fixture
def is_hosted(load_model):
    """Whether requests cost money: a provider runs the model, or its profile has a `price`."""
    lm = load_model()
    cost = run_on_background_loop(compute_token_cost(lm, 1, 1))  # It also loads the model data.
    capabilities = get_capabilities(lm)
    return bool(cost) or capabilities.gateway or not capabilities.run_by_user


@pytest.fixture(autouse=True)
def skip_if_hosted(request, is_hosted):
    if is_hosted and (marker := request.node.get_closest_marker("self_hosted_only")):
        pytest.skip(*marker.args)


@pytest.fixture(autouse=True)
def enforce_max_cost(request, load_model, is_hosted):
    """Hold all tests on a hosted model to one budget, and end the run when it denies a request."""
    if not is_hosted:
        yield
        return
    max_cost = request.config.getoption("--max-cost")
    spending = request.config.stash.setdefault(SPENDING_KEY, Spending(max_cost))
    try:
        run_on_background_loop(validate_price(load_model()))
        budget = tt.Budget(cost=spending.remaining_cost)
    except tt.ConfigError as error:
        pytest.exit(f"--max-cost={max_cost:g} cannot be enforced. {error}")
    with track_usage(budget) as tracker:
        yield
    charged_cost = spending.remaining_cost - tracker.remaining_cost
    spending.cost += charged_cost if tracker.spent.cost is None else tracker.spent.cost
    spending.remaining_cost = tracker.remaining_cost
    if "cost" in tracker.reached_limits:
        request.session.shouldfail = (
            f"{request.node.name} reached --max-cost={max_cost:g}, so the run is incomplete. "
            "Raise --max-cost, or use a cheaper model."
        )


@pytest.fixture
def lm(load_model, is_hosted):
    """The model, with a low `max_tokens` unless it thinks or --max-cost limits it."""
    loaded_lm = load_model()
    if not is_hosted and not run_on_background_loop(is_thinking_model(loaded_lm)):
        loaded_lm = load_model(max_tokens=120)
    with dspy.context(lm=loaded_lm):
        yield loaded_lm
