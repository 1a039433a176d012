"""The endpoint, through OpenAI's own client."""

import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import dspy
import openai
import pydantic
import pytest
from dspy.experimental import Score

import thinktwice as tt
from tests.helpers import (
    NUMBER,
    QUESTION,
    cycle_answers,
    make_reply,
    make_signature,
    reply_with_correct_answer,
)
from tests.programs.test_auto import ROUTE, make_label_reply, reply_to_solvers
from tests.scripted_server import Failure, Reply, wait_until
from thinktwice.programs import METHODS
from thinktwice.sandbox.pool import WorkerStartError
from thinktwice.serving import endpoint
from thinktwice.serving.errors import convert_to_api_error
from thinktwice.serving.server import run_server

MESSAGES = [{"role": "user", "content": QUESTION}]
REPLY_WITH_REASONING = "Six bags of three.\n\nThe answer is **18**."
TOOL = {"type": "function", "function": {"name": "count", "parameters": {"type": "object"}}}


@pytest.fixture
def start_server(server):
    with ExitStack() as stack:

        def start_server(*programs, **options):
            address = stack.enter_context(run_server(server.lm(), programs, **options))
            return stack.enter_context(openai.OpenAI(base_url=address, api_key="k", max_retries=0))

        yield start_server


@pytest.fixture
def client(start_server):
    return start_server()


def send_chat(client, model="self-consistency", messages=MESSAGES, **options):
    return client.chat.completions.create(model=model, messages=messages, **options)


def test_chat_returns_full_winning_reply_with_total_usage(server, client):
    server.script = ["6 + 3, so the answer is 9.", *[REPLY_WITH_REASONING, "The answer is 18."] * 9]
    reply = send_chat(client)
    assert reply.choices[0].message.content in (REPLY_WITH_REASONING, "The answer is 18.")
    assert reply.thinktwice["votes"] == {"18": 4, "9": 1}
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        server.prompt_tokens,
        server.completion_tokens,
    )
    assert send_chat(client).thinktwice["spent"]["cached"] == 0 and len(server.requests) == 8


@pytest.mark.parametrize("name", METHODS)
def test_every_listed_method_answers(server, client, name):
    server.script = reply_with_correct_answer
    assert name in [model.id for model in client.models.list()]
    assert "18" in send_chat(client, name).choices[0].message.content


def test_execution_vote_replies_with_one_code_block(server, client):
    server.script = reply_with_correct_answer
    content = send_chat(client, "execution-vote").choices[0].message.content
    assert content == "```python\ndef solve():\n    return 18\n```"


def test_chat_forwards_system_message_history_and_images(server, client):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    history = [("system", "Be kind."), ("user", "Hello."), ("assistant", "Hi."), ("user", [image])]
    messages = [{"role": role, "content": content} for role, content in history]
    send_chat(client, "direct", messages)
    *earlier_messages, question, _ = server.requests[0].messages
    assert (earlier_messages, question["content"][0]) == (messages[:-1], image)


def test_response_format_is_voted_by_field(server, client):
    class Order(pydantic.BaseModel):
        item: str
        count: int

    orders = [("plum", 18), ("pear", 7), ("pear", "many"), *[("pear", 18)] * 9]
    server.script = [json.dumps({"item": item, "count": count}) for item, count in orders]
    reply = client.chat.completions.parse(model="auto", messages=MESSAGES, response_format=Order)
    assert reply.choices[0].message.parsed == Order(item="pear", count=18)
    assert reply.thinktwice["field_confidence"].keys() == {"answer.item", "answer.count"}


def test_program_calibrated_by_field_returns_fields_to_review(server, start_server, tmp_path):
    server.script = make_reply('"cities": ["Oslo"]}')
    example = dspy.Example(question=QUESTION, cities=["Oslo"]).with_inputs("question")
    program = tt.Direct("question -> cities: list[str]")
    with dspy.context(lm=server.lm()):
        fitted = tt.Calibrate(max_error=0.1, per_field=True).compile(program, trainset=[example])
        fitted.save(tmp_path / "trips.json")
    reply = send_chat(start_server(tmp_path / "trips.json"), "trips")
    assert reply.thinktwice["fields_to_review"] == ["cities.0"]


def test_tool_loop_is_voted_by_call(server, client):
    def generate_reply(request):
        if request.messages[-1]["role"] == "tool":
            return "There are 18."
        function = {"name": "count", "arguments": json.dumps({"bags": 6 if request.number else 5})}
        calls = [{"id": f"call_{request.number}", "type": "function", "function": function}]
        message = {"role": "assistant", "content": None, "tool_calls": calls}
        return {"model": "m", "choices": [{"message": message, "finish_reason": "tool_calls"}]}

    server.script = generate_reply
    choice = send_chat(client, tools=[TOOL]).choices[0]
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.arguments) == ("tool_calls", '{"bags": 6}')
    result = {"role": "tool", "tool_call_id": call.id, "content": "18"}
    reply = send_chat(client, messages=[*MESSAGES, choice.message, result], tools=[TOOL])
    assert reply.choices[0].message.content == "There are 18."


def test_stream_sends_keep_alives_before_reply(server, client, monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.02)
    server.script = Reply(REPLY_WITH_REASONING, delay=0.2)
    *parts, last = send_chat(client, stream=True, stream_options={"include_usage": True})
    assert "".join(part.choices[0].delta.content or "" for part in parts) == REPLY_WITH_REASONING
    assert (parts[-1].thinktwice["confidence"], last.usage.completion_tokens) == (
        0.8,
        server.completion_tokens,
    )
    create = client.chat.completions.with_streaming_response.create
    with create(model="auto", messages=MESSAGES, stream=True) as raw_response:
        assert next(raw_response.iter_lines()) == ": thinking"


def test_max_tokens_truncates_reply(client):
    [choice] = send_chat(client, "auto", max_tokens=2).choices
    assert (choice.message.content, choice.finish_reason) == ("The answer", "length")


@pytest.mark.parametrize(
    ("options", "status", "expected_message"),
    [
        ({"n": 2}, 400, "`n`"),
        ({"extra_body": {"thinktwice": {"seconds": True}}}, 400, "seconds"),
        ({"extra_body": {"thinktwice": {"second": 1}}}, 400, "`thinktwice.second`"),
        ({"tool_choice": "required"}, 400, "`tool_choice` requires `tools`"),
        ({"extra_body": {"api_base": "elsewhere"}}, 400, "`api_base`"),
        ({"model": "openai/gpt-4.1"}, 404, "must be one of"),
        ({"model": "rstar", "tools": [TOOL]}, 400, "`tools`"),
        ({"messages": [{"role": "elf"}]}, 400, "cannot be parsed"),
        ({"tools": [TOOL] * 9000}, 400, "bytes"),
        ({"messages": [{"role": "user", "content": "x" * 21 * 2**20}]}, 413, "bytes"),
        ({"extra_headers": {"Host": "shop.example"}}, 403, "Host"),
        ({"extra_headers": {"Origin": "https://shop.example"}}, 403, "Origin"),
    ],
)
def test_invalid_request_is_rejected_by_name_without_model_calls(
    server, client, options, status, expected_message
):
    with pytest.raises(openai.APIStatusError, match=expected_message) as raised:
        send_chat(client, **options)
    assert (raised.value.status_code, raised.value.type, server.requests) == (
        status,
        "invalid_request_error",
        [],
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("status", "expected_error"), [(401, openai.InternalServerError), (400, openai.BadRequestError)]
)
def test_model_error_response_omits_api_key(server, client, stream, status, expected_error):
    server.script = Failure(status, "Incorrect key: test-key")
    with pytest.raises(expected_error) as raised:
        send_chat(client, stream=stream)
    assert "test-key" not in raised.value.response.text


def test_non_loopback_host_requires_api_key(start_server, monkeypatch):
    with pytest.raises(tt.ConfigError, match="THINKTWICE_SERVE_KEY"):
        start_server(host="0.0.0.0")
    monkeypatch.setenv("THINKTWICE_SERVE_KEY", "open-sesame")
    client = start_server()
    with pytest.raises(openai.AuthenticationError):
        send_chat(client)
    assert send_chat(client.with_options(api_key="open-sesame")).choices


@pytest.mark.parametrize(("requested_samples", "expected_samples"), [(1, 1), (30, 2)])
def test_client_can_only_lower_budget(server, start_server, requested_samples, expected_samples):
    send_chat(
        start_server(budget=tt.Budget(samples=2)),
        extra_body={"thinktwice": {"samples": requested_samples}},
    )
    assert len(server.requests) == expected_samples


@pytest.mark.parametrize("stream", [False, True])
def test_full_queue_is_429_until_client_disconnects(server, start_server, stream):
    server.script, client = Reply("Soon.", delay=60), start_server(max_requests=1)
    with ThreadPoolExecutor() as pool:
        disconnecting_request = pool.submit(send_chat, client, timeout=1.5, stream=stream)
        wait_until(lambda: server.in_flight == 3)
        with pytest.raises(openai.RateLimitError):
            send_chat(client)
        assert isinstance(disconnecting_request.exception(), openai.APITimeoutError)
    wait_until(lambda: server.hung_up == 3)
    server.script = REPLY_WITH_REASONING
    assert send_chat(client).choices


def test_calibrated_program_reports_accepted(server, start_server, tmp_path):
    rows = [dspy.Example(question=f"{n}?", answer=18).with_inputs("question") for n in range(5)]
    calibrated = tt.Calibrate(max_error=0.5).compile(tt.SelfConsistency(NUMBER), trainset=rows)
    calibrated.save(tmp_path / "pears.json")
    client = start_server(tmp_path / "pears.json")
    reply = send_chat(client, "pears")
    assert (reply.choices[0].message.content, reply.thinktwice["accepted"]) == ("18", True)
    assert send_chat(client, "pears", temperature=1).thinktwice["accepted"] is True
    with pytest.raises(openai.BadRequestError, match="`top_p`"):
        send_chat(client, "pears", top_p=0.5)


def test_served_score_reports_its_mean_and_interval(server, start_server, tmp_path):
    server.script = cycle_answers(1, 2)
    signature = make_signature(Score["poor", "fair", "good"])
    tt.SelfConsistency(signature, 2, aggregate="mean", stop="never").save(tmp_path / "judge.json")
    reply = send_chat(start_server(tmp_path / "judge.json"), "judge")
    assert reply.choices[0].message.content == "1.5"
    assert (reply.thinktwice["mean"], reply.thinktwice["interval"]) == (1.5, [0, 2])
    assert reply.thinktwice["verified"] is None


def test_calibrated_program_does_not_accept_under_lowered_budget(server, start_server, tmp_path):
    rows = [dspy.Example(question=f"{n}?", answer=18).with_inputs("question") for n in range(5)]
    calibrated = tt.Calibrate(max_error=0.5).compile(tt.SelfConsistency(NUMBER), trainset=rows)
    # A threshold that two samples pass, so that only the budget can reject them.
    calibrated.calibration = replace(calibrated.calibration, threshold=0.5)
    calibrated.save(tmp_path / "pears.json")
    client = start_server(tmp_path / "pears.json")
    for samples, expected in ((2, False), (20, True)):
        reply = send_chat(client, "pears", extra_body={"thinktwice": {"samples": samples}})
        assert reply.thinktwice["accepted"] is expected


def test_sigterm_completes_active_requests_and_writes_no_files(server, tmp_path):
    server.script = Reply(REPLY_WITH_REASONING, delay=1)
    command = [
        sys.executable,
        "-m",
        "thinktwice",
        "serve",
        "--port=0",
        "--model=m",
        f"--api-base={server.url}",
    ]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=tmp_path) as process,
        ThreadPoolExecutor() as pool,
    ):
        try:
            client = openai.OpenAI(
                base_url=process.stdout.readline().split()[-1], api_key="k", max_retries=0
            )
            reply = pool.submit(send_chat, client)
            wait_until(lambda: server.in_flight)
        finally:
            process.send_signal(signal.SIGTERM)
        assert (reply.result().choices[0].message.content, process.wait(30)) == (
            REPLY_WITH_REASONING,
            0,
        )
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == []


def make_tool_call_response(*calls, finish_reason="tool_calls"):
    tool_calls = [
        {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
        for name, arguments in calls
    ]
    message = {"role": "assistant", "content": None, "tool_calls": tool_calls}
    return {"model": "m", "choices": [{"message": message, "finish_reason": finish_reason}]}


@pytest.mark.parametrize("model", ["auto", "self-consistency"])
def test_tool_call_without_majority_is_a_422(server, client, model):
    server.script = lambda request: make_tool_call_response(
        ("count", json.dumps({"bags": request.number}))
    )
    with pytest.raises(openai.UnprocessableEntityError, match=r"No majority .* count\(bags="):
        send_chat(client, model, tools=[TOOL])
    assert send_chat(client, "direct", tools=[TOOL]).choices[0].finish_reason == "tool_calls"


def test_client_budget_cannot_reduce_a_tool_vote_to_one_sample(server, client):
    server.script = make_tool_call_response(("count", '{"bags": 6}'))
    with pytest.raises(openai.UnprocessableEntityError, match="1 of 1 samples"):
        send_chat(client, tools=[TOOL], extra_body={"thinktwice": {"samples": 1}})


def test_search_query_needs_no_majority(server, client):
    function = {"name": "web", "description": "Search the web.", "parameters": {"type": "object"}}
    server.script = lambda request: make_tool_call_response(
        ("web", f'{{"query": "pears {request.number}"}}')
    )
    reply = send_chat(client, tools=[{"type": "function", "function": function}])
    assert "pears" in reply.choices[0].message.tool_calls[0].function.arguments


def test_rstar_receives_the_earlier_messages(server, client):
    server.script = reply_with_correct_answer
    history = [{"role": "user", "content": "Hello."}, {"role": "assistant", "content": "Hi."}]
    send_chat(client, "rstar", [*history, *MESSAGES])
    assert all("Hello.\nHi." in request.text for request in server.requests)


def test_tool_vote_excludes_truncated_and_invalid_calls(server, client):
    class Count(pydantic.BaseModel):
        bags: int

    invalid_calls = [("Count", '{"bags": 1'), ("Other", "{}"), ("Count", '{"bags": "six"}')]
    tools = [openai.pydantic_function_tool(Count)]
    for invalid_reply in [*map(make_tool_call_response, invalid_calls), "No tool."]:
        server.requests.clear()
        server.script = [invalid_reply, *[make_tool_call_response(("Count", '{"bags": 6}'))] * 7]
        reply = client.chat.completions.parse(
            model="auto", messages=MESSAGES, tools=tools, tool_choice="required"
        )
        assert reply.choices[0].message.tool_calls[0].function.parsed_arguments == Count(bags=6)
        assert len(reply.thinktwice["votes"]) == 1
    server.script = make_tool_call_response(invalid_calls[0], finish_reason="length")
    assert send_chat(client, "direct", tools=tools).choices[0].finish_reason == "length"


def make_response_format(schema):
    return {
        "type": "json_schema",
        "json_schema": {"name": "a", "description": "It.", "schema": schema},
    }


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "boolean"}, "false"),
        ({"type": "string", "pattern": r"^\p{L}+$"}, '"hi"'),
        ({"multipleOf": 0.01}, "19.99"),
        ({"oneOf": [{"pattern": "a"}, {"pattern": "b"}]}, '"a"'),
        (
            {"$schema": "http://json-schema.org/draft-07/schema#", "items": [{"type": "integer"}]},
            "[1]",
        ),
    ],
)
def test_response_format_accepts_varied_schemas(server, client, schema, text):
    server.script = text
    assert (
        send_chat(client, response_format=make_response_format(schema)).choices[0].message.content
        == text
    )


def test_rejected_schema_does_not_disable_response_format_for_later_requests(server, client):
    server.script = lambda request: (
        Failure(400, "Invalid schema.") if request.body.get("response_format") else "{}"
    )
    for _ in range(2):
        with pytest.raises(openai.BadRequestError, match="Invalid schema"):
            send_chat(client, "direct", response_format=make_response_format({"type": "object"}))


def test_short_reply_does_not_win_over_truncated_majority(server, client):
    server.script = ["No.", *[REPLY_WITH_REASONING] * 7]
    messages = [{"role": "user", "content": "Why?"}]
    reply = send_chat(client, "auto", messages, max_tokens=4)
    assert (reply.choices[0].finish_reason, reply.thinktwice["votes"]) == ("length", {})


def test_reply_appends_answer_when_reasoning_only_contains_its_digits(server, client):
    server.script = lambda request: " 18." if "numerals" in request.text else " Take 180 over 10."
    assert send_chat(client, "rstar").choices[0].message.content.endswith("The answer is 18.")


def test_worker_start_error_is_500():
    assert convert_to_api_error(WorkerStartError("the worker did not start")).status == 500


@pytest.mark.parametrize(
    ("script", "status"), [(Reply(refusal="I cannot."), 400), (Failure(404, "Not here."), 502)]
)
def test_model_refusal_is_400_and_model_failure_is_502(server, client, script, status):
    server.script = script
    with pytest.raises(openai.APIStatusError) as raised:
        send_chat(client, "direct")
    assert raised.value.status_code == status


CUSTOM_RECORD_SOURCE = """
from __future__ import annotations
import dataclasses, datetime, dspy, thinktwice as tt

@dataclasses.dataclass
class Order:
    count: int
    due: datetime.date | None = None

reader = tt.Direct(dspy.Signature("email -> order").with_updated_fields("order", Order))
reader.save("reader.json")
"""


def test_program_with_custom_class_is_served_from_python_file(
    server, start_server, tmp_path, monkeypatch
):
    class Order(pydantic.BaseModel):
        count: int
        due: str | None

    monkeypatch.chdir(tmp_path)
    Path("orders.py").write_text(CUSTOM_RECORD_SOURCE)
    server.script = '"order": {"count": 18}}'
    client = start_server(Path("orders.py:reader"))
    reply = client.chat.completions.parse(model="reader", messages=MESSAGES, response_format=Order)
    assert reply.choices[0].message.parsed == Order(count=18, due=None)
    with pytest.raises(openai.BadRequestError, match="do not match"):
        send_chat(client, "reader", response_format=make_response_format({"type": "array"}))
    with pytest.raises(tt.ConfigError, match=r"serve FILE\.py:NAME"):
        start_server(Path("reader.json"))
    for path in ("orders.py", "absent.py:reader", "orders.py:Order"):
        with pytest.raises(tt.ConfigError, match=r"FILE\.py:NAME|dspy\.Module"):
            start_server(Path(path))


@pytest.mark.parametrize(
    ("probability", "expected", "request_count"), [(0.99, "billing", 1), (0.6, "shipping", 5)]
)
def test_served_auto_reasons_only_if_its_direct_answer_is_doubtful(
    server, start_server, tmp_path, probability, expected, request_count
):
    server.script = reply_to_solvers(make_label_reply(probability), "shipping")
    tt.Auto(ROUTE).save(tmp_path / "route.json")
    reply = send_chat(start_server(tmp_path / "route.json"), "route")
    assert (reply.choices[0].message.content, len(server.requests)) == (expected, request_count)
