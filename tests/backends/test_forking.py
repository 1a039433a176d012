"""Forking after the first call. The program runs in a subprocess, because pytest has threads."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import json, multiprocessing, sys
import dspy, thinktwice as tt

settings, method = json.loads(sys.argv[1]), sys.argv[2]
dspy.configure(lm=(dspy.LM if settings.pop("plain", False) else tt.load_lm)(**settings))
solve = eval(method)("question -> answer: int")

def get_answer(number):
    return solve(question=f"#{number}#").answer

assert get_answer(1000) == 1000
with multiprocessing.get_context("fork").Pool(4) as pool:
    print(pool.map(get_answer, range(24), chunksize=1) + [get_answer(24)])
"""


def reply_with_question_number(request):
    number = request.question.split("#")[1]
    if "<answer>" in request.text:
        return f"<answer>{number}</answer>"
    return f"\nanswer = {number}\n" if "python" in request.prefill else f"The answer is {number}."


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({"name": "hosted_vllm/m"}, "tt.SelfConsistency"),
        ({"name": "hosted_vllm/m"}, "tt.ProgramOfThought"),
        ({"name": "hosted_vllm/m"}, "dspy.Predict"),
        ({"name": "together_ai/m"}, "tt.SelfConsistency"),
        ({"name": "hosted_vllm/m", "replicas": 2}, "tt.ZeroShotCoT"),
        ({"model": "groq/m", "plain": True, "api_key": "k"}, "tt.ZeroShotCoT"),
        ({"name": "hosted_vllm/m", "engine": "litellm"}, "tt.ZeroShotCoT"),
    ],
    ids=["self-hosted", "sandbox", "stock", "n", "replicas", "hosted", "litellm"],
)
def test_forked_children_receive_their_own_replies(server, other_server, settings, method):
    for scripted in (server, other_server):
        scripted.script, scripted.delay = reply_with_question_number, 0.01
    lm_settings = {name: value for name, value in settings.items() if name != "replicas"}
    lm_settings["api_base"] = (
        [server.url, other_server.url] if "replicas" in settings else server.url
    )
    command = [sys.executable, "-c", PROGRAM, json.dumps(lm_settings), method]
    assert json.loads(subprocess.check_output(command, timeout=120)) == list(range(25))
