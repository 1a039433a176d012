"""The contract of every module. To test a new module, add it to MODULE_FACTORIES."""

import asyncio
import json
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dspy
import pytest
from dspy.utils.callback import BaseCallback

import thinktwice as tt
from tests.helpers import (
    NUMBER,
    QUESTION,
    ROOT,
    call_with_lm,
    cycle_answers,
    extract_python_blocks,
    reply_with_correct_answer,
)
from tests.scripted_server import Failure, wait_until
from thinktwice.programs import Auto, Cascade


class DiscriminatorWithCandidates(tt.Discriminator):
    def forward(self, **inputs):
        chain = "There are six bags.\nEach has three.\nThe answer is 18."
        return super().forward(candidates=[chain, chain], **inputs)


def load_recipe_class():
    """Return the method class that the example in docs/contributing.md defines."""
    example = extract_python_blocks(ROOT / "docs" / "contributing.md")[0]
    namespace = {"__name__": "recipe"}
    exec(example.replace("@register_method", "# "), namespace)
    return namespace["PlanThenSolve"]


MODULE_FACTORIES = {
    "PlanThenSolve": load_recipe_class(),
    "Direct": tt.Direct,
    "ZeroShotCoT": tt.ZeroShotCoT,
    "SelfConsistency": tt.SelfConsistency,
    "MultiChainVote": lambda signature, **options: tt.MultiChainVote(
        tt.ZeroShotCoT(signature), tt.Direct(signature), **options
    ),
    "CoTDecoding": tt.CoTDecoding,
    "ProgramOfThought": tt.ProgramOfThought,
    "MathPrompter": tt.MathPrompter,
    "Discriminator": DiscriminatorWithCandidates,
    "RStar": tt.RStar,
    "Auto": Auto,
    "Cascade": lambda signature, **options: Cascade(
        tt.ZeroShotCoT(signature), tt.SelfConsistency(signature), **options
    ),
}

# Their answer is code, so their own test files cover the parts of the contract that read it.
CODE_MODULE_FACTORIES = {
    "ExecutionVote": lambda _, **options: tt.ExecutionVote("question -> answer", **options)
}
for_any_answer_type = pytest.mark.parametrize(
    "make_module", [*MODULE_FACTORIES, *CODE_MODULE_FACTORIES], indirect=True
)
VOTING_MODULE_NAMES = ["PlanThenSolve", "SelfConsistency", "MultiChainVote", "Auto"]


@pytest.fixture(params=MODULE_FACTORIES)
def make_module(request, server):
    server.script = reply_with_correct_answer
    return (MODULE_FACTORIES | CODE_MODULE_FACTORIES)[request.param]


class WrapperModule(dspy.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, question):
        return dspy.Prediction(answer=self.inner(question=question).answer)


def get_usage(module):
    try:
        return module(question=QUESTION).spent
    except tt.NoAnswerError as error:
        return error.spent


def test_prediction_has_common_fields(make_module):
    p = make_module(NUMBER)(question=QUESTION)
    assert p.answer == 18 and isinstance(p.answer, float)
    assert isinstance(p.reasoning, str)
    assert p.confidence is None or 0 < p.confidence < 1
    assert list(p.votes) == [18]
    assert any(chain.answer == 18 for chain in p.chains)
    assert p.stopped in ("settled", "ceiling")
    assert p.evidence.spent == p.spent
    assert json.loads(json.dumps(p.evidence.to_json()))["votes"].keys() == {"18"}


def test_prediction_is_json_serializable(make_module):
    assert json.loads(json.dumps(make_module(NUMBER)(question=QUESTION).toDict()))["answer"] == 18


@for_any_answer_type
def test_optimizers_do_not_overwrite_module_attributes(make_module):
    sources = Path(dspy.__file__).parent.glob("teleprompt/**/*.py")
    pattern = re.compile(r"\b\w*(?:program|student)\.(\w+) = ")
    assigned = {name for path in sources for name in pattern.findall(path.read_text("utf-8"))}
    assert "score" in assigned
    assert not assigned & (vars(make_module(NUMBER)).keys() - vars(dspy.Module()).keys())


def test_output_field_shadows_prediction_field(make_module):
    p = make_module("question -> answer: float, confidence: float")(question=QUESTION)
    assert (p.answer, p.confidence) == (18, 0.25)
    assert p.evidence.confidence != 0.25


@for_any_answer_type
def test_spent_matches_server_counts(make_module, server):
    with dspy.context(lm=server.lm(cache=False)):
        spent = make_module(NUMBER)(question=QUESTION).spent
    assert spent.samples == spent.requests == len(server.requests)
    assert spent.cached == 0
    assert spent.prompt_tokens == server.prompt_tokens
    assert spent.completion_tokens == server.completion_tokens


@for_any_answer_type
def test_repeated_call_is_cached_and_reports_equal_usage(make_module, server):
    first = make_module(NUMBER)(question=QUESTION).spent
    request_count = len(server.requests)
    second = asyncio.run(make_module(NUMBER).acall(question=QUESTION)).spent
    assert len(server.requests) == request_count
    assert second.cached == second.samples == first.samples
    assert second.completion_tokens == first.completion_tokens


def test_call_works_inside_running_event_loop(make_module):
    async def call_sync_and_async():
        module = make_module(NUMBER)
        return module(question=QUESTION).answer, (await module.acall(question=QUESTION)).answer

    assert asyncio.run(call_sync_and_async()) == (18, 18)


def test_threads_share_module_with_separate_usage(make_module, server):
    module, lm = make_module(NUMBER), server.lm(cache=False)
    with ThreadPoolExecutor(6) as pool:
        predictions = list(pool.map(lambda _: call_with_lm(lm, module), range(6)))
    assert {p.answer for p in predictions} == {18}
    assert sum(p.spent.requests for p in predictions) == len(server.requests)


def test_set_lm_overrides_context_and_survives_deepcopy(make_module, server, other_server):
    other_server.script = reply_with_correct_answer
    program = WrapperModule(make_module(NUMBER))
    program.set_lm(other_server.lm())
    assert program.deepcopy()(question=QUESTION).answer == 18
    assert other_server.requests and not server.requests


@for_any_answer_type
def test_callbacks_history_and_usage_record_every_request(make_module, server):
    calls, lm = [], server.lm(cache=False)

    class RecordingCallback(BaseCallback):
        def on_lm_end(self, call_id, outputs, exception=None):
            calls.append(outputs)

    with dspy.context(lm=lm, callbacks=[RecordingCallback()], track_usage=True):
        usage = WrapperModule(make_module(NUMBER))(question=QUESTION).get_lm_usage()
    assert len(calls) == len(lm.history) == len(server.requests)
    assert usage[lm.model]["completion_tokens"] == server.completion_tokens


def test_bootstrapped_demos_are_saved_loaded_and_used(make_module, server, tmp_path):
    demo_question = "Bo has 6 tins of 3 nails. How many nails?"
    example = dspy.Example(question=demo_question, answer=18).with_inputs("question")
    optimizer = dspy.BootstrapFewShot(lambda gold, p, trace=None: p.answer == gold.answer)
    optimizer.compile(WrapperModule(make_module(NUMBER)), trainset=[example]).save(
        tmp_path / "program.json"
    )
    loaded = WrapperModule(make_module(NUMBER))
    loaded.load(tmp_path / "program.json")
    assert any(demo.get("augmented") for p in loaded.predictors() for demo in p.demos)
    server.requests.clear()
    assert loaded(question=QUESTION).answer == 18
    assert any("tins of" in request.text for request in server.requests)


def test_pickled_program_round_trips(make_module, tmp_path):
    make_module(NUMBER).save(tmp_path / "program", save_program=True)
    assert dspy.load(tmp_path / "program", allow_pickle=True)(question=QUESTION).answer == 18


@pytest.mark.parametrize("limit", [{"samples": 1}, {"samples": 3}, {"tokens": 9}, {"tokens": 45}])
@for_any_answer_type
def test_budget_limits_are_not_exceeded(make_module, server, limit):
    spent = get_usage(make_module(NUMBER, budget=tt.Budget(**limit)))
    assert spent.requests == len(server.requests) <= limit.get("samples", 99)
    assert server.completion_tokens <= limit.get("tokens", 999)


def test_prompt_includes_instructions_and_descriptions(make_module, server):
    class Count(dspy.Signature):
        """Mind the fruit."""

        question: str = dspy.InputField(desc="from a grocer")
        answer: float = dspy.OutputField(desc="in whole pears")

    make_module(Count)(question=QUESTION)
    for expected_text in ("Mind the fruit.", "from a grocer", "in whole pears"):
        assert all(expected_text in request.text for request in server.requests)


@pytest.mark.parametrize("model", ["openai/gpt-4o-mini", "hosted_vllm/base"])
def test_call_works_without_prefill_and_on_base_model(make_module, server, model):
    def reject_prefill(request):
        rejection = Failure(400, "The conversation must end with a user message.")
        return rejection if request.prefill else reply_with_correct_answer(request)

    server.script = reject_prefill
    lm = server.lm(model, model_type="text" if "base" in model else "chat")
    with dspy.context(lm=lm):
        if make_module is tt.CoTDecoding and "base" not in model:
            with pytest.raises(tt.UnsupportedBackendError, match="SelfConsistency"):
                make_module(NUMBER)(question=QUESTION)
        else:
            assert make_module(NUMBER)(question=QUESTION).answer == 18


@for_any_answer_type
def test_invalid_api_key_raises_auth_error(make_module, server):
    server.key = "another"
    with pytest.raises(dspy.LMAuthError):
        make_module(NUMBER)(question=QUESTION)
    assert len(server.requests) <= 6


@for_any_answer_type
def test_missing_input_error_names_field(make_module):
    with pytest.raises(tt.ConfigError, match="'question'"):
        make_module(NUMBER)(query=QUESTION)


@for_any_answer_type
def test_cancelled_call_closes_connections_and_starts_no_requests(make_module, server):
    async def cancel_call():
        task = asyncio.create_task(make_module(NUMBER).acall(question=QUESTION))
        await asyncio.to_thread(wait_until, lambda: server.in_flight)
        task.cancel()
        await asyncio.wait([task])
        return task.cancelled()

    server.delay = 60
    assert asyncio.run(cancel_call())
    wait_until(lambda: server.hung_up == len(server.requests))
    assert len(server.requests) <= 16


@for_any_answer_type
def test_seconds_budget_cancels_requests_to_unresponsive_server(make_module, server):
    server.delay = 60
    spent = get_usage(make_module(NUMBER, budget=tt.Budget(seconds=1.5)))
    wait_until(lambda: server.hung_up == len(server.requests) > 0)
    assert spent.cancelled >= len(server.requests)


@pytest.mark.parametrize("make_module", VOTING_MODULE_NAMES, indirect=True)
def test_vote_samples_are_distinct_in_cache_and_under_seed(make_module, server):
    server.script = lambda request: re.sub(
        r"18|6 \* 3", str(request.number), reply_with_correct_answer(request)
    )
    with dspy.context(lm=server.lm(seed=1)):
        first, second = (make_module(NUMBER)(question=QUESTION) for _ in range(2))
    assert len(first.votes) > 1 and second.votes == first.votes
    assert second.spent.cached == second.spent.samples
    assert len({json.dumps(request.body) for request in server.requests}) == len(server.requests)


@pytest.mark.parametrize("failing_index", [0, 1, 3])
@pytest.mark.parametrize("make_module", VOTING_MODULE_NAMES, indirect=True)
def test_failed_request_drops_one_chain_and_is_counted_in_lost(make_module, server, failing_index):
    server.script = lambda request: (
        Failure(500) if request.number == failing_index else reply_with_correct_answer(request)
    )
    p = make_module(NUMBER)(question=QUESTION)
    assert p.answer == 18 and p.stopped == "settled"
    assert p.lost == (len(server.requests) > failing_index)


@pytest.mark.parametrize("make_module", VOTING_MODULE_NAMES, indirect=True)
def test_exhausted_budget_keeps_completed_chains(make_module, server):
    server.script = lambda request: reply_with_correct_answer(request).replace(
        "18", str(request.number + 100)
    )
    p = make_module(NUMBER, budget=tt.Budget(samples=3))(question=QUESTION)
    assert p.stopped == "budget" and p.votes


def test_trace_has_both_stages_of_winner_only(server):
    with dspy.context(trace=(trace := [])):
        module = MODULE_FACTORIES["PlanThenSolve"](NUMBER)
        module(question=QUESTION)
    assert [predictor for predictor, _, _ in trace] == [module.planner, module.solver]


@pytest.mark.parametrize("model", ["hosted_vllm/chat", "openai/gpt-4o-mini", "hosted_vllm/base"])
def test_recipe_requests_plan_then_solution(server, model):
    def make_reply(request):
        if "Count the bags." in request.text and "Now follow the plan." in request.text:
            return " The answer is 18."
        return " Count the bags." if "Write a short plan" in request.text else " The answer is 0."

    server.script = make_reply
    lm = server.lm(model, model_type="text" if "base" in model else "chat")
    assert call_with_lm(lm, MODULE_FACTORIES["PlanThenSolve"](NUMBER)).votes == {18: 3}


def test_call_works_inside_streamed_program(make_module):
    *_, last = dspy.streamify(WrapperModule(make_module(NUMBER)), async_streaming=False)(
        question=QUESTION
    )
    assert last.answer == 18


def test_predictor_names_and_fields_match_saved_programs():
    """Saved files are matched by these, so a change here needs a migration."""
    layout = {
        name: {
            path: list(p.signature.output_fields) for path, p in factory(NUMBER).named_predictors()
        }
        for name, factory in MODULE_FACTORIES.items()
    }
    chain = ["reasoning", "answer"]
    for name in ("Direct", "ZeroShotCoT", "CoTDecoding", "Discriminator"):
        assert layout[name] == {"predict": chain}
    assert layout["Auto"] == {"solvers[0].predict": chain, "solvers[1].predict": ["code", "answer"]}
    assert list(layout["Cascade"]) == ["stages[0].predict", "stages[1].solvers[0].predict"]
    assert list(layout["MathPrompter"]) == ["algebra", "python"]
    actions = ["step", "finish", "subquestion", "reanswer", "rephrase"]
    assert list(layout["RStar"]) == [*(f"actions['{a}']" for a in actions), "discriminator.predict"]


@pytest.mark.parametrize("name", VOTING_MODULE_NAMES)
def test_label_containing_another_label_votes_separately(server, name):
    server.logprobs = "none"  # Otherwise `Auto` returns its first, confident label.
    # A plan casts no vote, and could otherwise consume every "good".
    reply_with_label = cycle_answers("good", "very good", "very good")
    server.script = lambda request: (
        "Weigh it up." if "no result yet" in request.question else reply_with_label(request)
    )
    p = MODULE_FACTORIES[name]("question -> answer: Literal['good', 'very good']")(
        question="How was it?"
    )
    assert p.votes == Counter(chain.answer for chain in p.chains if chain.answered)
    assert p.votes.keys() == {"good", "very good"}
