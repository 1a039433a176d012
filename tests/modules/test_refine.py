"""`dspy.Refine` sends its advice to our modules as it does to `dspy.Predict`."""

import json
import re

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION, reply_with_correct_answer
from thinktwice.programs import Auto, Cascade

MODULE_FACTORIES = {
    "Direct": tt.Direct,
    "ZeroShotCoT": tt.ZeroShotCoT,
    "SelfConsistency": tt.SelfConsistency,
    "CoTDecoding": tt.CoTDecoding,
    "ProgramOfThought": tt.ProgramOfThought,
    "MathPrompter": tt.MathPrompter,
    "RStar": tt.RStar,
    "Auto": Auto,
    "Cascade": lambda signature: Cascade(tt.ZeroShotCoT(signature), tt.SelfConsistency(signature)),
    "vote over Predict": lambda signature: tt.SelfConsistency(dspy.Predict(signature)),
}


@pytest.fixture(autouse=True)
def json_adapter():
    with dspy.context(adapter=dspy.JSONAdapter()):
        yield


def make_refine(server, module, advice):
    def make_reply(request):
        if "assign blame" in request.text:
            return json.dumps({"discussion": "The count is wrong.", "advice": advice})
        return (
            '{"answer": 18}'
            if "Your input fields" in request.text
            else reply_with_correct_answer(request)
        )

    server.script = make_reply
    return dspy.Refine(module, N=2, reward_fn=lambda inputs, prediction: 0.0, threshold=1.0)


def get_retry_prompts(server):
    prompts = [request.text for request in server.requests]
    feedback_index = next(i for i, prompt in enumerate(prompts) if "assign blame" in prompt)
    return prompts[feedback_index + 1 :]


@pytest.mark.parametrize("name", MODULE_FACTORIES)
def test_advice_reaches_every_prompt_of_the_retry(server, name):
    module = MODULE_FACTORIES[name](NUMBER)
    advice = {path: "Recount the bags." for path, _ in module.named_predictors()}
    assert make_refine(server, module, advice)(question=QUESTION).answer == 18
    assert {prompt.count("Recount the bags.") for prompt in get_retry_prompts(server)} == {1}


def test_advice_reaches_only_the_named_predictor(server):
    advice = {"solvers[0].predict": "N/A", "solvers[1].predict": "Recount the bags."}
    make_refine(server, Auto(NUMBER), advice)(question=QUESTION)
    hints = {
        ("Python function" in prompt, *re.findall("Hint.*: (.*)", prompt))
        for prompt in get_retry_prompts(server)
    }
    assert hints == {(False,), (True, "Recount the bags.")}


def test_advice_reaches_a_module_in_a_refine_inside_a_vote(server):
    refine = make_refine(server, tt.ZeroShotCoT(NUMBER), {"predict": "Recount the bags."})
    tt.SelfConsistency(refine, samples=1)(question=QUESTION)
    assert ["Recount the bags." in prompt for prompt in get_retry_prompts(server)] == [True]


def test_advice_is_requested_when_answers_are_not_json_keys(server):
    module = tt.ZeroShotCoT("question -> answer: Fraction")
    prediction = make_refine(server, module, {"predict": "Recount the bags."})(question=QUESTION)
    assert "Recount the bags." in server.requests[-1].text
    assert prediction.votes == {18: 1} and prediction.toDict()["votes"] == {"18": 1}
