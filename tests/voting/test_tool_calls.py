"""A vote returns a tool call only if most of its samples made it."""

import asyncio
import json
from typing import Literal

import dspy
import pytest

import thinktwice as tt
from tests.helpers import Recorded
from tests.scripted_server import Failure
from thinktwice.programs import Auto, Cascade


def make_call(tool_name, /, **arguments):
    return {"name": tool_name, "args": arguments}


def run_vote(*samples, tools=(), **options):
    """Each sample is a call, a list of calls, or an exception."""
    outputs = [
        sample
        if isinstance(sample, Exception)
        else {"calls": dspy.ToolCalls(tool_calls=sample if isinstance(sample, list) else [sample])}
        for sample in samples
    ]
    vote = tt.SelfConsistency(Recorded(*outputs), len(outputs), stop="never", **options)
    return vote(request="?", tools=list(tools)).calls.tool_calls


@pytest.fixture
def agent(agent):
    with dspy.context(adapter=dspy.JSONAdapter(use_native_function_calling=False)):
        yield agent


def make_agent_script(get_order):
    def reply_to_request(request):
        call = make_call("refund", order=get_order(request))
        if "Paid back." in request.text:
            call = make_call("submit", outcome=f"Refund {request.number}")
        return json.dumps({"next_thought": "Go on.", "tool_calls": {"tool_calls": [call]}})

    return reply_to_request


STEP_FACTORIES = {
    "SelfConsistency": tt.SelfConsistency,
    "MultiChainVote": lambda step: tt.MultiChainVote(step, step.deepcopy()),
    "Auto": lambda step: Auto(step.signature),
    "weighted": lambda step: tt.SelfConsistency(step, weight=lambda chain: 1.0),
    "judged": lambda step: tt.SelfConsistency(step, same=lambda a, b: True),
    "nested": lambda step: tt.SelfConsistency(tt.SelfConsistency(step, 3), 3),
    "cascade": lambda step: Cascade(tt.SelfConsistency(step, 2), tt.SelfConsistency(step)),
    "cascade after one sample": lambda step: Cascade(step, tt.SelfConsistency(step)),
}


@pytest.mark.parametrize("name", STEP_FACTORIES)
def test_split_vote_runs_no_tool_and_raises_to_the_caller(server, agent, refunds, name):
    server.script = make_agent_script(lambda request: request.number)
    agent.react = STEP_FACTORIES[name](agent.react)
    with pytest.raises(tt.NoMajorityError, match=r"1 × refund\(order=\d+\); 1 × "):
        agent(request="Refund my order.")
    assert refunds == []


@pytest.mark.parametrize("name", STEP_FACTORIES)
def test_majority_call_runs_once_and_a_split_outcome_is_returned(server, agent, refunds, name):
    server.script = make_agent_script(lambda request: 7)
    agent.react = STEP_FACTORIES[name](agent.react)
    assert asyncio.run(agent.acall(request="Refund order 7.")).outcome.startswith("Refund ")
    assert refunds == [7]


def test_repeat_tools_runs_the_winner_of_a_split_vote(server, agent, refunds):
    server.script = make_agent_script(lambda request: request.number)
    agent.react = tt.SelfConsistency(agent.react, repeat_tools=True)
    agent(request="Refund my order.")
    assert len(refunds) == 1


@pytest.mark.parametrize("name", ["SelfConsistency", "nested", "cascade after one sample"])
def test_single_sample_within_budget_is_not_a_majority(server, agent, refunds, name):
    server.script = make_agent_script(lambda request: 7)
    agent.react = STEP_FACTORIES[name](agent.react)
    agent.react.budget = tt.Budget(samples=1)
    with pytest.raises(tt.NoMajorityError, match="1 of 1 samples did, and 2 are required"):
        agent(request="Refund order 7.")
    assert refunds == []


def test_cascade_does_not_fall_back_to_an_escalated_call(server, other_server, agent, refunds):
    server.script, other_server.script = make_agent_script(lambda request: 7), Failure(500)
    agent.react = Cascade(agent.react, other_server.lm())
    with pytest.raises(tt.NoMajorityError, match="failed requests"):
        agent(request="Refund order 7.")
    assert refunds == []


def test_cascade_escalates_a_split_vote(server, other_server, agent, refunds):
    server.script = make_agent_script(lambda request: request.number)
    other_server.script = make_agent_script(lambda request: 7)
    agent.react = Cascade(tt.SelfConsistency(agent.react, 3), other_server.lm())
    agent(request="Refund order 7.")
    assert refunds == [7]


def test_calibrated_vote_raises_without_a_majority(server, agent):
    def make_inputs(request):
        tools, history = list(agent.tools.values()), dspy.History(messages=[])
        return {"request": request, "history": history, "tools": tools, "turn_budget": "Turn 1."}

    inputs = [make_inputs(f"Refund order 7, ticket {number}.") for number in range(4)]
    trainset = [dspy.Example(**values).with_inputs(*values) for values in inputs]
    server.script = make_agent_script(lambda request: 7)
    calibrate = tt.Calibrate(lambda example, prediction, trace=None: True)
    program = calibrate.compile(tt.SelfConsistency(agent.react), trainset=trainset)
    server.script = make_agent_script(lambda request: request.number)
    with pytest.raises(tt.NoMajorityError):
        program(**make_inputs("Refund my order."))


REFUND_7, REFUND_8, REFUND_9 = (make_call("refund", order=order) for order in (7, 8, 9))
NOTIFY = make_call("notify")


@pytest.mark.parametrize(
    "samples",
    [
        [REFUND_7, REFUND_7, REFUND_8, REFUND_9],
        [REFUND_7, make_call("cancel", order=7), NOTIFY],
        [REFUND_7, RuntimeError("HTTP 500"), RuntimeError("HTTP 500")],
        [[REFUND_7, REFUND_7]] * 2 + [[REFUND_7], [REFUND_7, NOTIFY], [NOTIFY, REFUND_7]],
        [make_call("submit", form=number) for number in range(3)],
        [make_call("pay", payment={"iban": f"DE{n}", "note": "Rent"}) for n in range(3)],
        [make_call("pay", to=to, cents=cents) for to, cents in [("a", 1), ("a", 2), ("b", 1)]],
    ],
    ids=["half", "tools", "failures", "duplicate", "user's submit", "nested", "combination"],
)
def test_call_without_majority_is_refused(samples):
    with pytest.raises(tt.NoMajorityError) as raised:
        run_vote(*samples)
    assert len(raised.value.chains) == len(samples)


@pytest.mark.parametrize(
    "samples",
    [
        [REFUND_7],
        [REFUND_7, REFUND_7, REFUND_8],
        [REFUND_7, REFUND_7, *[RuntimeError("HTTP 500")] * 3],
        [REFUND_7, REFUND_7, [REFUND_7, NOTIFY], REFUND_8, REFUND_9],
    ],
    ids=["samples=1", "two of three", "failures", "beside another call"],
)
def test_call_with_majority_is_returned(samples):
    assert [call.args for call in run_vote(*samples)] == [{"order": 7}]


def test_calls_outside_the_voted_fields_need_a_majority():
    outputs = [
        {"team": "billing", "plan": {"steps": [dspy.ToolCalls.ToolCall(**call)]}}
        for call in (REFUND_7, REFUND_8, REFUND_9)
    ]
    with pytest.raises(tt.NoMajorityError):
        tt.SelfConsistency(Recorded(*outputs), 3, fields="team")(request="?")


@pytest.mark.parametrize(
    ("tool_name", "name", "values"),
    [
        ("search", "query", ["weather paris", "Paris weather 2026", "forecast"]),
        ("web_search", "q", ["東京の天気", "2026年の東京の天気"]),
        ("lookup", "queries", [["paris weather"], ["weather in paris", "paris rain"]]),
        ("refund", "refundReason", ["late", "It came 3 days late."]),
        ("refund", "grund", ["Das Paket kam viel zu spät an.", "Es kam leider zu spät an."]),
        ("send", "email", [{"subject": "Hi", "body": "Hi."}, {"subject": "Re", "body": "Yes."}]),
    ],
)
def test_free_text_may_differ(tool_name, name, values):
    [call] = run_vote(*(make_call(tool_name, order=7, **{name: value}) for value in values))
    assert call.args["order"] == 7 and call.args[name] in values


@pytest.mark.parametrize(
    ("tool_name", "name", "values"),
    [
        ("refund", "customer", ["Ann Lee", "Bo Chen"]),
        ("refund", "customer", ["ann", "bo"]),
        ("order", "item", ["large blue running shoes for men", "small red shoes for men"]),
        ("send", "to", ["ann@example.com", "bo@example.com"]),
        ("send", "message_id", ["abc", "abd"]),
        ("send", "text", ["ann@example.com", "bo@example.com"]),
        ("enroll", "subject", ["math", "art history"]),
        ("delete", "path", ["my old notes", "my new notes"]),
        ("find", "query", ["/home/ann/old notes", "/home/ann/new notes"]),
        ("find", "query", ["ORD-7", "ORD-8"]),
        ("search", "query", ["delete from orders", "delete from users"]),
        ("search", "query", ["select a\nfrom t", "select b\nfrom t"]),
        ("cancel_orders", "query", ["late orders", "all orders"]),
        ("shell", "command", ["kubectl delete pod web prod", "kubectl delete pod db prod"]),
        ("write", "text", ["print(1)", "print(2)"]),
        ("refund_order", "description", ["the red shoes", "the blue shoes"]),
        ("bank", "instruction", ["Please refund the order of Ann.", "Please refund Bo in full."]),
        ("notify", "message", ["Order 100 is late.", "Order 101 is late."]),
        ("find_and_delete", "query", ["Ann Lee", "Bo Chen"]),
        ("delete_research_topic", "topic", ["Ann", "Bo"]),
        ("delete_note", "note", ["Ann", "Bo"]),
    ],
)
def test_other_strings_must_be_equal(tool_name, name, values):
    with pytest.raises(tt.NoMajorityError):
        run_vote(*(make_call(tool_name, **{name: value}) for value in values))


def test_tool_definition_decides_what_is_free_text():
    def close(reason: Literal["fraud", "duplicate"] | None = None, why: str = "", notify=True):
        """Close the ticket."""

    tools = [dspy.Tool(close, arg_desc={"why": "Free text."})]
    with pytest.raises(tt.NoMajorityError):
        run_vote(*(make_call("close", reason=r) for r in ("fraud", "duplicate")), tools=tools)
    calls = [make_call("close", why="done"), make_call("close", why="solved", notify=True)]
    assert [call.name for call in run_vote(*calls, tools=tools)] == ["close"]


def test_calibrated_cascade_does_not_fall_back_to_one_sample(server, agent):
    tools, history = list(agent.tools.values()), dspy.History(messages=[])
    common_inputs = {"history": history, "tools": tools, "turn_budget": "Turn 1."}
    trainset = [
        dspy.Example(request=f"Ticket {number}.", **common_inputs).with_inputs(
            "request", *common_inputs
        )
        for number in range(12)
    ]

    def metric(example, prediction, trace=None):
        return prediction.tool_calls.tool_calls[0].args == {"order": 7}

    server.script = make_agent_script(lambda request: 7 if request.body.get("temperature") else 8)
    cascade = Cascade(agent.react, tt.SelfConsistency(agent.react.deepcopy()))
    program = tt.Calibrate(metric).compile(cascade, trainset=trainset)
    server.script = make_agent_script(lambda request: request.number)
    with pytest.raises(tt.NoMajorityError):
        program(request="Refund my order.", **common_inputs)


@pytest.mark.parametrize("repeat_tools", [False, True])
@pytest.mark.parametrize("vote_class", [tt.SelfConsistency, Auto])
def test_rejected_call_never_runs(server, agent, refunds, vote_class, repeat_tools):
    server.script = make_agent_script(lambda request: 7)
    options = {"samples": 3, "verifier": lambda inputs, p: False, "repeat_tools": repeat_tools}
    agent.react = vote_class(agent.react.signature, **options)
    with pytest.raises(tt.NoMajorityError, match=r"refund\(order=7\) did not pass the verifier"):
        agent(request="Refund order 7.")
    assert refunds == []
