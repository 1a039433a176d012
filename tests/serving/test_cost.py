"""The endpoint's limit on the cost of a request."""

import openai
import pytest

import thinktwice as tt
from tests.helpers import QUESTION
from thinktwice.serving.server import run_server


def send_chat(address, **limits):
    with openai.OpenAI(base_url=address, api_key="k", max_retries=0) as client:
        return client.chat.completions.create(
            model="self-consistency",
            messages=[{"role": "user", "content": QUESTION}],
            extra_body={"thinktwice": limits},
        )


@pytest.mark.parametrize(("requested", "expected"), [(0.0015, 0.0015), (5, 0.0025)])
def test_client_can_only_lower_the_cost_limit(server, requested, expected):
    server.script = " word" * 100 + " The answer is 18."
    lm = tt.load_lm("hosted_vllm/scripted", api_base=server.url, price={"input": 0, "output": 10})
    with run_server(lm, budget=tt.Budget(cost=0.0025)) as address:
        spent = send_chat(address, cost=requested).thinktwice["spent"]
    assert spent["cost"] == pytest.approx(server.completion_tokens * 1e-5)
    assert 0.9 * expected < spent["cost"] <= expected


def test_cost_limit_without_a_price_is_an_error(server):
    with (
        pytest.raises(tt.ConfigError, match="price="),
        run_server(server.lm(), budget=tt.Budget(cost=1)),
    ):
        pass
    with run_server(server.lm()) as address, pytest.raises(openai.BadRequestError, match="price="):
        send_chat(address, cost=1)
    assert not server.requests
