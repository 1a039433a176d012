import json
import re
from functools import partial

import dspy
import pydantic
import pytest

import thinktwice as tt
from tests.helpers import NUMBER
from thinktwice.evaluation import Run, load_data

PROGRAMS = """
import dspy
import thinktwice as tt
from thinktwice import ZeroShotCoT

class Renamed(dspy.Module):
    def __init__(self):
        self.predict = dspy.Predict("text -> total: int")

    def forward(self, question):
        return dspy.Prediction(answer=self.predict(text=question).total)

class OwnDemos(dspy.Module):
    def __init__(self, demos=0):
        self.answer = demos

    def forward(self, question):
        return dspy.Prediction(answer=self.answer)

instance = tt.Direct("problem -> total: int")
"""


class Booking(pydantic.BaseModel):
    city: str
    nights: int | None


@pytest.fixture
def evaluate(addition_server, addition_rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "programs.py").write_text(PROGRAMS)
    lm = addition_server.lm(cache=False)
    return partial(tt.evaluation.evaluate, data=addition_rows, models=lm, out="run")


def get_demo_ids(run, method):
    return next(entry["demos"] for entry in run.settings["methods"] if entry["method"] == method)


def get_scored_ids(run, method):
    return {row["id"] for row in run.rows(method)}


def list_prompt_ids(request):
    """The ids of the `addition_rows` in a prompt: its demos, and then its question."""
    return [int(number) + 1 for number in re.findall(r"What is (\d+) plus", request.text)]


@pytest.mark.parametrize(
    "method",
    [
        "direct:demos=3",
        "zero-shot-cot:max_tokens=50,demos=3",
        "self-consistency:demos=3,samples=2",
        "auto:demos=3",
        "predict:demos=3",
        "chain-of-thought:demos=3",
        "programs.py:instance:demos=3",
        "programs.py:ZeroShotCoT:demos=3",
        "plain.json:demos=3",
    ],
)
def test_prompt_has_the_demos_and_their_answers(evaluate, server, method):
    tt.Direct(NUMBER).save("plain.json")
    if method.startswith(("predict", "chain")):
        server.script = "<reasoning>Add.</reasoning><answer>1</answer>"
    run = evaluate(methods=method, limit=1)
    demo_ids, [scored_id] = get_demo_ids(run, method), get_scored_ids(run, method)
    request = next(item for item in server.requests if len(list_prompt_ids(item)) > 1)
    assert len(demo_ids) == 3
    assert list_prompt_ids(request) == [*demo_ids, scored_id]
    replies = " ".join(item["content"] for item in request.messages if item["role"] == "assistant")
    assert re.findall(r"\b1\d\d\b", replies) == [str(demo_id + 99) for demo_id in demo_ids]


def test_no_method_is_scored_on_any_demo_and_demos_cost_no_request(evaluate, server):
    methods = ["direct", "direct:demos=2", "direct:demos=8"]
    run = evaluate(methods=methods)
    demo_ids = get_demo_ids(run, methods[2])
    assert get_demo_ids(run, methods[1]) == demo_ids[:2]
    assert run.to_json()["held_out"] == sorted(demo_ids)
    for method in methods:
        assert get_scored_ids(run, method) == set(range(1, 31)) - set(demo_ids)
    assert [(summary.examples, summary.pending) for summary in run.summaries] == [(22, 0)] * 3
    assert (len(server.requests), run.reached_limit) == (66, False)


def test_duplicates_of_a_demo_are_held_out(evaluate, addition_rows):
    copies = [{**row, "question": row["question"].replace("is", " IS")} for row in addition_rows]
    run = evaluate(data=addition_rows + copies, methods="direct:demos=4")
    numbers = {(demo_id - 1) % 30 for demo_id in get_demo_ids(run, "direct:demos=4")}
    assert len(numbers) == 4
    assert {(row["id"] - 1) % 30 for row in run.rows()} == set(range(30)) - numbers
    assert run.summaries[0].attempted_count == 52


@pytest.mark.parametrize("seed", range(4))
def test_demos_do_not_change_a_limited_sample(evaluate, addition_rows, seed):
    data = load_data(addition_rows * 2, seed=seed)
    run = evaluate(data=data, methods="direct:demos=8", limit=20)
    assert get_scored_ids(run, None) == {question.id for question in data.sample_questions(20)}


def test_demos_reduce_the_sample_only_by_the_missing_rows(evaluate):
    [summary] = evaluate(methods="direct:demos=8", limit=25).summaries
    assert (summary.examples, summary.pending) == (22, 0)


def test_resuming_keeps_the_demos_and_repeats_no_request(evaluate, server):
    method = "direct:demos=4"
    dry_run = evaluate(methods=method, dry_run=True)
    assert dry_run.estimate.rows == 26
    evaluate(methods=method, limit=10)
    run = evaluate(methods=method)
    assert get_demo_ids(run, method) == get_demo_ids(dry_run, method)
    assert len(server.requests) == 26


def test_method_added_later_is_not_scored_on_stored_demos(evaluate):
    evaluate(methods="direct:demos=4")
    run = evaluate(methods="direct")
    assert get_scored_ids(run, "direct") == get_scored_ids(run, "direct:demos=4")


def test_demos_added_to_a_finished_run_remove_their_rows_from_its_figures(evaluate):
    evaluate(methods="direct")
    evaluate(methods="direct:demos=8")
    run = Run("run")
    assert [(summary.examples, summary.pending) for summary in run.summaries] == [(22, 0)] * 2
    assert (run.comparisons[0].examples, run.total.rows) == (22, 52)


@pytest.mark.parametrize("seed", range(4))
def test_demos_cover_every_option_outside_the_stored_sample(evaluate, server, seed):
    labels = ["billing"] * 34 + ["tech", "sales"] * 3
    rows = [{"text": f"Ticket {index}", "label": label} for index, label in enumerate(labels)]
    data = load_data(rows, seed=seed)
    server.script = "The answer is billing."
    scored_ids = get_scored_ids(evaluate(data=data, methods="direct", limit=5), "direct")
    run = evaluate(data=data, methods="direct:demos=3", limit=1)
    demo_ids = get_demo_ids(run, "direct:demos=3")
    assert {labels[demo_id - 1] for demo_id in demo_ids} == {"billing", "tech", "sales"}
    assert get_scored_ids(run, "direct") == scored_ids


def test_row_without_any_gold_is_not_a_demo(evaluate, server):
    rows = [{"text": f"Stay {n}", "city": None, "nights": None} for n in range(10)]
    rows[:2] = [{"text": f"Oslo {n}", "city": "Oslo", "nights": n} for n in (1, 2)]
    server.script = '{"city": "Oslo", "nights": 1}'
    evaluate = partial(evaluate, data=rows, signature="text -> city, nights")
    assert evaluate(methods="direct:demos=2").to_json()["held_out"] == [1, 2]
    with pytest.raises(tt.ConfigError, match="at most demos=2"):
        evaluate(methods="direct:demos=3")


@pytest.mark.parametrize("name", ["direct", "auto", "predict"])
def test_saved_program_sends_the_same_record_demos(evaluate, server, name):
    rows = [
        {"text": f"Stay {n}", "booking": {"city": "Oslo", "nights": n or None}} for n in range(9)
    ]
    fields = {"text": (str, dspy.InputField()), "booking": (Booking, dspy.OutputField())}
    server.script = '{"booking": {"city": "Oslo", "nights": 1}}'
    if name == "predict":
        server.script = "<booking><city>Oslo</city><nights>1</nights></booking>"
    method = f"{name}:demos=8"
    run = evaluate(data=rows, signature=dspy.Signature(fields), methods=method, save="saved.json")
    evaluated_prompts = {request.text for request in server.requests}
    server.requests.clear()
    prediction = tt.load("saved.json", types=[Booking])(text=next(run.rows())["question"])
    assert prediction.booking == Booking(city="Oslo", nights=1)
    assert {request.text for request in server.requests} == evaluated_prompts
    assert server.requests[0].text.count("Stay ") == 9


def test_calibration_omits_the_demos_of_another_method(evaluate):
    evaluate(methods="self-consistency")
    evaluate(methods="direct:demos=8", limit=1)
    run = evaluate(methods="self-consistency", save="saved.json")
    assert re.search(r"\b22\b", run.settings["saved"]["calibration"])
    with pytest.raises(tt.ConfigError, match="would invalidate the program's calibration"):
        evaluate(methods="saved.json:demos=2")


def test_predictor_keeps_its_own_model(evaluate, server, other_server, tmp_path):
    own_lm = f"dspy.LM('hosted_vllm/own', api_base='{other_server.url}', api_key='test-key')"
    (tmp_path / "own.py").write_text(f"{PROGRAMS}\ninstance.set_lm({own_lm})")
    evaluate(methods="own.py:instance:demos=2", limit=1)
    assert (len(server.requests), len(list_prompt_ids(other_server.requests[0]))) == (0, 3)


def test_user_program_with_a_demos_parameter_receives_the_number(evaluate):
    run = evaluate(methods="programs.py:OwnDemos:demos=100")
    assert (run.summaries[0].examples, run.summaries[0].correct) == (30, 1)


def test_list_of_demos_goes_to_the_constructor(evaluate, server):
    demos = json.dumps([{"question": "What is 77 plus 100?", "answer": 177}])
    run = evaluate(methods=f"zero-shot-cot:demos={demos}", limit=1)
    assert (list_prompt_ids(server.requests[0])[0], run.to_json()["held_out"]) == (78, [])


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("direct:demos=30", "at most demos=29"),
        ("direct:demos=-1", "demos must be an integer"),
        ("direct:demos=all", "demos must be an integer"),
        ("direct:demos=true", "demos must be an integer"),
        ("mathprompter:demos=2", "needs worked solutions"),
        ("rstar:demos=2", "needs worked solutions"),
        ("programs.py:Renamed:demos=2", "would ignore its demos"),
    ],
)
def test_invalid_demos_raise_before_any_request(evaluate, server, tmp_path, method, message):
    with pytest.raises(tt.ConfigError, match=message):
        evaluate(methods=["direct", method])
    assert not server.requests
    assert not (tmp_path / "run").exists()


def test_demos_need_gold_answers(evaluate):
    with pytest.raises(tt.ConfigError, match=r"gold answers.*at most demos=0"):
        evaluate(data=[{"question": f"Why {n}?"} for n in range(5)], methods="direct:demos=2")
