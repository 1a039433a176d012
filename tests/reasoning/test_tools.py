"""Agents: no tool runs more often than it would without a vote."""

import asyncio
import contextlib
import json
import pickle

import dspy
import pytest

import thinktwice as tt


def get_next_call(request):
    if "Paid back." in json.dumps(request.body["messages"]):
        return "submit", {"outcome": "Refunded"}
    return "refund", {"order": 8 if request.number == 0 else 7}


def reply_with_json(request):
    name, args = get_next_call(request)
    calls = {"tool_calls": [{"name": name, "args": args}]}
    return json.dumps(
        {"next_thought": f"Thought {request.number}.", "plan": "Go on.", "tool_calls": calls}
    )


def reply_with_native_call(request):
    name, args = get_next_call(request)
    function = {"name": name, "arguments": json.dumps(args)}
    call = {"id": f"call_{request.number}", "type": "function", "function": function}
    message = {"role": "assistant", "content": None, "tool_calls": [call]}
    choice = {"index": 0, "finish_reason": "tool_calls", "message": message}
    return {"id": "1", "created": 1, "model": "m", "choices": [choice]}


class AgentContainer(dspy.Module):
    def __init__(self, agent):
        super().__init__()
        self.agents = {"refunds": agent}


def test_solver_with_tools_is_rejected(agent):
    for build in (
        lambda: tt.MultiChainVote(agent, fields="outcome"),
        lambda: tt.SelfConsistency(AgentContainer(agent)),
        lambda: tt.programs.Cascade(agent, dspy.LM("openai/larger")),
    ):
        with pytest.raises(tt.ConfigError, match=r"agent\.react = SelfConsistency"):
            build()


def test_repeat_tools_runs_tools_in_every_sample(server, agent, refunds):
    server.script = reply_with_json
    with dspy.context(adapter=dspy.JSONAdapter()):
        prediction = tt.SelfConsistency(agent, repeat_tools=True)(request="Refund order 7.")
    assert (prediction.votes, len(refunds)) == ({"Refunded": 3}, 3)


@pytest.mark.parametrize("is_native", [False, True])
def test_vote_on_agent_step_runs_only_winning_call(server, agent, refunds, is_native, monkeypatch):
    monkeypatch.setattr(dspy.LM, "supports_function_calling", True)
    server.script = reply_with_native_call if is_native else reply_with_json
    agent.react = tt.SelfConsistency(agent.react)
    with dspy.context(adapter=dspy.JSONAdapter(use_native_function_calling=is_native)):
        assert agent(request="Refund order 7.").outcome == "Refunded"
    assert refunds == [7]
    assert len(server.requests) == 5 + 3
    assert ("tools" in server.requests[0].body) == is_native


class FunctionModule(dspy.Module):
    """Its tools are in a closure, where a traversal of its attributes cannot find them."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, request):
        self.function(request)
        return dspy.Prediction(outcome="Refunded")


@pytest.fixture
def refund_tool(agent):
    return agent.tools["refund"]


@pytest.fixture(params=["react", "tool", "async tool", "parallel", "execute", "caught"])
def hidden_tool_user(request, server, refund_tool):
    def run_in_parallel(text):
        module = FunctionModule(lambda _: refund_tool(order=7))
        dspy.Parallel(num_threads=2, disable_progress_bar=True)([(module, {"request": text})])

    def execute_call(text):
        step = dspy.Predict("request, tools: list[dspy.Tool] -> tool_calls: dspy.ToolCalls")
        step(request=text, tools=[refund_tool]).tool_calls.tool_calls[0].execute([refund_tool])

    def catch_everything(text):
        with contextlib.suppress(BaseException):
            refund_tool(order=7)

    functions = {
        "react": lambda text: dspy.ReAct("request -> outcome", [refund_tool])(request=text),
        "tool": lambda text: refund_tool(order=7),
        "async tool": lambda text: asyncio.run(refund_tool.acall(order=7)),
        "parallel": run_in_parallel,
        "execute": execute_call,
        "caught": catch_everything,
    }
    server.script = reply_with_json
    with dspy.context(adapter=dspy.JSONAdapter(use_native_function_calling=False)):
        yield FunctionModule(functions[request.param])


@pytest.mark.parametrize(
    "compose",
    [
        tt.SelfConsistency,
        lambda module: tt.programs.Cascade(module, module),
        lambda module: tt.SelfConsistency(tt.programs.Cascade(module)),
        lambda module: tt.SelfConsistency(tt.SelfConsistency(module, repeat_tools=True)),
    ],
    ids=["vote", "cascade", "vote over last stage", "vote over permissive vote"],
)
def test_tool_use_inside_forward_is_rejected_before_it_runs(hidden_tool_user, refunds, compose):
    with pytest.raises(tt.ConfigError, match="repeat_tools=True"):
        compose(hidden_tool_user)(request="Refund order 7.")
    assert refunds == []


def test_repeat_tools_allows_tool_use_inside_forward(hidden_tool_user, refunds):
    tt.SelfConsistency(hidden_tool_user, repeat_tools=True)(request="Refund order 7.")
    assert len(refunds) == 3


def test_last_cascade_stage_runs_its_tool_once(hidden_tool_user, refunds):
    tt.programs.Cascade(FunctionModule(str), hidden_tool_user)(request="Refund order 7.")
    assert len(refunds) == 1


def test_tool_use_in_async_module_is_rejected(refund_tool, refunds):
    class AsyncModule(dspy.Module):
        async def aforward(self, request):
            async with asyncio.TaskGroup() as group:
                group.create_task(refund_tool.acall(order=7))

    with pytest.raises(tt.ConfigError, match="calls the tool 'refund'"):
        asyncio.run(tt.SelfConsistency(AsyncModule()).acall(request="Refund order 7."))
    assert refunds == []


def test_user_defined_step_may_forward_its_tools(server, agent, refunds):
    class Step(dspy.Module):
        def __init__(self, predictor):
            super().__init__()
            self.predictor, self.signature = predictor, predictor.signature

        def forward(self, **inputs):
            return self.predictor(**inputs)

    server.script = reply_with_json
    agent.react = tt.SelfConsistency(Step(agent.react))
    with dspy.context(adapter=dspy.JSONAdapter(use_native_function_calling=False)):
        agent(request="Refund order 7.")
    assert refunds == [7]


def test_default_adapter_calls_tools_natively_inside_a_vote(server, agent, refunds, monkeypatch):
    monkeypatch.setattr(dspy.LM, "supports_function_calling", True)
    server.script = reply_with_native_call
    agent.react = tt.SelfConsistency(agent.react)
    assert agent(request="Refund order 7.").outcome == "Refunded"
    assert refunds == [7]
    assert all("tools" in request.body for request in server.requests)


def call_lookup_tool(request):
    dspy.Tool(lambda: "Shipped.")()


@pytest.mark.parametrize("module_class", [tt.MultiChainVote, tt.programs.Cascade])
@pytest.mark.parametrize("repeat_tools", [False, True])
def test_pickle_from_earlier_release_keeps_repeat_tools(module_class, repeat_tools):
    module = module_class(*[FunctionModule(call_lookup_tool)] * 2, repeat_tools=repeat_tools)
    del module._repeat_tools  # 0.2.0 did not store it
    restored = pickle.loads(pickle.dumps(module))
    with contextlib.nullcontext() if repeat_tools else pytest.raises(tt.ConfigError):
        restored(request="Look up order 7.")
