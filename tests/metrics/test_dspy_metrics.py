import re

import dspy
import pytest

import thinktwice as tt
from tests.helpers import needs_gepa
from thinktwice.metrics import AnswerMatch, answer_match

SIGNATURE = "question -> answer: float"
EXAMPLES = [
    dspy.Example(question=f"Double {n}.", answer=f"{2 * n:,}").with_inputs("question")
    for n in range(1000, 1004)
]


def make_doubling_script(is_correct):
    """Reply with twice the number if `is_correct(request, number)`, and otherwise add 1."""

    def reply_to_request(request):
        number = int(re.findall(r"Double (\d+)", request.text)[-1])
        return f"Twice it. The answer is {2 * number + (not is_correct(request, number))}."

    return reply_to_request


def evaluate_program(program):
    return dspy.Evaluate(devset=EXAMPLES, metric=answer_match, num_threads=2)(program).score


def test_answer_match_compares_every_labelled_output_by_value():
    gold = dspy.Example(question="?", total="$1,250.00", paid="yes", reasoning="Add them.")
    metric = AnswerMatch("question -> total: float, paid: bool, note")
    assert metric(gold, dspy.Prediction(total=1250, paid=True, note="", reasoning="Hm.")) == 1
    assert metric(gold, dspy.Prediction(total=-1250, paid=True)) == 0
    assert metric(gold, dspy.Prediction(total=1250)) == 0


def test_answer_match_raises_without_a_gold_answer():
    with pytest.raises(tt.ConfigError, match="labels none of the outputs"):
        answer_match(dspy.Example(question="?", label=3), dspy.Prediction(answer=3))


def test_answer_match_grades_an_output_named_plan():
    metric, gold = AnswerMatch("question -> plan, price: int"), dspy.Example(plan="Gold", price=3)
    assert metric(gold, dspy.Prediction(plan="gold", price=3)) == 1
    assert metric(gold, dspy.Prediction(plan="silver", price=3)) == 0


def test_answer_match_scores_an_empty_prediction_zero():
    assert answer_match(EXAMPLES[0], dspy.Prediction()) == 0


def test_evaluate_with_answer_match_returns_the_accuracy(server):
    server.script = make_doubling_script(lambda request, number: number != 1000)
    assert evaluate_program(tt.SelfConsistency(SIGNATURE, samples=3)) == 75


def test_bootstrap_with_answer_match_keeps_only_correct_demos(server):
    server.script = make_doubling_script(lambda request, number: number % 2)
    optimizer = dspy.BootstrapFewShot(metric=answer_match, max_labeled_demos=0)
    tuned = optimizer.compile(tt.SelfConsistency(SIGNATURE, samples=3), trainset=EXAMPLES)
    questions = {demo.question for predictor in tuned.predictors() for demo in predictor.demos}
    assert questions == {"Double 1001.", "Double 1003."}


def test_mipro_with_answer_match_selects_the_better_instruction(server, other_server):
    pytest.importorskip("optuna")
    server.script = make_doubling_script(lambda request, number: "Multiply by two" in request.text)
    other_server.script = "<proposed_instruction>Multiply by two.</proposed_instruction>"
    optimizer = dspy.MIPROv2(
        answer_match, prompt_model=other_server.lm(), auto=None, num_candidates=2
    )
    tuned = optimizer.compile(
        tt.ZeroShotCoT(SIGNATURE),
        trainset=EXAMPLES,
        valset=EXAMPLES,
        num_trials=4,
        minibatch=False,
        max_bootstrapped_demos=0,
        max_labeled_demos=0,
        program_aware_proposer=False,
        data_aware_proposer=False,
    )
    assert (evaluate_program(tt.ZeroShotCoT(SIGNATURE)), evaluate_program(tuned)) == (0, 100)


@needs_gepa
def test_gepa_receives_feedback_from_answer_match(server, other_server):
    server.script = make_doubling_script(lambda request, number: "Multiply by two" in request.text)
    other_server.script = '{"new_instruction": "Multiply by two."}'
    optimizer = dspy.GEPA(answer_match, reflection_lm=other_server.lm(), max_metric_calls=14)
    tuned = optimizer.compile(tt.ZeroShotCoT(SIGNATURE), trainset=EXAMPLES)
    assert re.search(r"answer was 200\d, but it should be 2,00\d", other_server.requests[0].text)
    assert evaluate_program(tuned) == 100


@pytest.mark.parametrize("inputs", [("claim", "evidence"), ("claim",)])
def test_answer_match_ignores_a_column_named_like_an_added_field(server, inputs):
    example = dspy.Example(claim="Six threes?", evidence="None.", answer=18).with_inputs(*inputs)
    assert answer_match(example, tt.ZeroShotCoT("claim -> answer: int")(claim="?")) == 1


def test_answer_match_ignores_commentary_fields():
    example = dspy.Example(label="spam", explanation="It sells pills.")
    assert answer_match(example, dspy.Prediction(label="spam", explanation="An advert.")) == 1
    assert answer_match(example, dspy.Prediction(label="ham", explanation="It sells pills.")) == 0
