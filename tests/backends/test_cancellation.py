"""Deadlines, Ctrl-C and cancelled tasks. A delay of 60 s simulates an unresponsive server."""

import asyncio
import signal
import subprocess
import sys

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, call_with_lm
from tests.scripted_server import Failure, Reply, wait_until

FAST_REPLY, SLOW_REPLY = Reply("The answer is 18."), Reply("The answer is 18.", delay=60)


class RetryingModule(dspy.Module):
    """A user's synchronous module, which retries after any exception."""

    def __init__(self):
        super().__init__()
        self.step = dspy.Predict(NUMBER)

    def forward(self, question):
        try:
            return self.step(question=question)
        except Exception:
            return self.step(question=f"Again: {question}")


def make_vote_with_deadline(seconds, solver=NUMBER):
    return tt.SelfConsistency(solver, budget=tt.Budget(seconds=seconds))


@pytest.mark.parametrize(
    "settings", [{}, {"model": "deepseek/m"}, {"model": "groq/m"}, {"engine": "litellm"}]
)
def test_deadline_returns_best_answer_so_far(server, settings):
    lm = server.lm(**settings, cache=False)
    call_with_lm(lm)  # which imports what the route needs
    server.script = lambda request: FAST_REPLY if request.number == 1 else SLOW_REPLY
    prediction = call_with_lm(lm, make_vote_with_deadline(1))
    assert (prediction.votes, prediction.stopped, prediction.lost) == ({18: 1}, "budget", 0)
    assert (prediction.spent.cancelled, prediction.spent.estimated) == (2, True)
    wait_until(lambda: server.hung_up == 2)


def test_usage_includes_tokens_of_cancelled_stream(server):
    server.script, server.token_delay = "word " * 1000, 0.02
    with pytest.raises(tt.NoAnswerError) as raised:
        make_vote_with_deadline(1)(question=QUESTION)
    wait_until(lambda: not server.in_flight)
    spent = raised.value.spent
    assert 0 < spent.completion_tokens <= server.completion_tokens
    assert spent.prompt_tokens > 0 and spent.estimated


def test_usage_of_finished_call_is_not_estimated(server):
    spent = make_vote_with_deadline(60)(question=QUESTION).spent
    assert (spent.cancelled, spent.estimated) == (0, False)
    assert spent.completion_tokens == server.completion_tokens


def test_deadline_takes_precedence_over_retry_after(server):
    server.script = Failure(429, "Slow down.", 200)
    with pytest.raises(tt.NoAnswerError):
        call_with_lm(server.lm(num_retries=3), make_vote_with_deadline(0.5))
    assert len(server.requests) <= 3


def test_excessive_retry_after_raises_before_deadline(server):
    server.script = Failure(429, "Slow down.", 3600)
    with pytest.raises(dspy.LMRateLimitError):
        call_with_lm(server.lm(num_retries=3), tt.ZeroShotCoT(NUMBER, budget=tt.Budget(seconds=30)))
    assert len(server.requests) == 1


def test_queued_requests_do_not_start_after_deadline(server):
    server.delay = 60
    with pytest.raises(tt.NoAnswerError):
        call_with_lm(
            tt.load_lm("m", api_base=server.url, max_concurrent=1), make_vote_with_deadline(1.5)
        )
    wait_until(lambda: server.hung_up == 1)
    server.delay = 0
    assert call_with_lm(tt.load_lm("m", api_base=server.url, max_concurrent=1)).answer == 18
    assert len(server.requests) == 2


@pytest.mark.parametrize("solver", [NUMBER, dspy.ChainOfThought(NUMBER), RetryingModule()])
def test_cancelling_votes_closes_connections_and_starts_no_request(server, solver):
    async def cancel_votes():
        vote = tt.SelfConsistency(solver)
        tasks = [asyncio.create_task(vote.acall(question=f"{n}?")) for n in range(10)]
        await asyncio.to_thread(wait_until, lambda: server.in_flight == 8)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        await asyncio.sleep(0.5)  # for a request that should not start

    server.delay = 60
    with dspy.context(lm=tt.load_lm("m", api_base=server.url, max_concurrent=8)):
        asyncio.run(cancel_votes())
    wait_until(lambda: server.hung_up == 8)
    assert len(server.requests) == 8


def test_ctrl_c_closes_connections_while_process_continues(server):
    program = f"""
import dspy, thinktwice as tt
dspy.configure(lm=tt.load_lm("m", api_base={server.url!r}))
try:
    tt.SelfConsistency({NUMBER!r})(question="?")
except KeyboardInterrupt:
    input()
"""
    server.delay = 60
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE) as process:
        wait_until(lambda: server.in_flight == 3, 60)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: server.hung_up == 3)
        process.communicate(b"\n")
    assert (process.returncode, len(server.requests)) == (0, 3)
