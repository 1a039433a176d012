"""HTTP 200 responses that are empty, refused, filtered or aborted."""

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, call_with_lm
from tests.scripted_server import Reply
from thinktwice.evaluation import evaluate

NO_CHOICES = {"id": "1", "created": 1, "model": "m", "choices": []}
INVALID_RESPONSES = [
    (NO_CHOICES, "no choices"),
    (Reply(None), "empty"),
    (Reply(None, refusal="I cannot help with that."), "refused: I cannot help"),
    (Reply("The answer is 12", finish_reason="content_filter"), "content filter"),
    (Reply("The answer is 12", finish_reason="abort"), "aborted the reply"),
    (Reply("The answer is 12", finish_reason="error"), "aborted the reply"),
]


@pytest.mark.parametrize("model", ["hosted_vllm/m", "groq/m"])
@pytest.mark.parametrize(("reply", "cause"), INVALID_RESPONSES)
def test_invalid_response_raises_early_and_is_not_cached(server, model, reply, cause):
    server.script, vote = reply, tt.SelfConsistency(NUMBER)
    with pytest.raises(dspy.LMError, match=cause):
        call_with_lm(server.lm(model), vote)
    assert len(server.requests) <= 12
    server.script = "The answer is 18."
    assert call_with_lm(server.lm(model), vote).votes == {18: 3}


@pytest.mark.parametrize(("reply", "cause"), INVALID_RESPONSES[2:])
def test_invalid_streamed_response_raises(server, reply, cause):
    server.script = reply
    with pytest.raises(dspy.LMError, match=cause):
        tt.SelfConsistency(NUMBER, budget=tt.Budget(seconds=60))(question=QUESTION)
    assert server.requests[0].body["stream"]


def test_resumed_run_retries_invalid_response(server, tmp_path):
    data = [dspy.Example(question=QUESTION, answer=18).with_inputs("question")]
    for server.script in (NO_CHOICES, "The answer is 18."):
        run = evaluate(data, ["self-consistency"], server.lm(), out=tmp_path / "run")
    assert [row["outcome"] for row in run.rows()] == ["correct"]
