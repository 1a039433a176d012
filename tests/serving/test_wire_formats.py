"""The requests and responses of both APIs. OpenAI's client validates each against its types."""

import json
import threading
from contextlib import ExitStack

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION
from tests.scripted_apis.gemini import THOUGHT_SIGNATURE
from tests.scripted_server import Failure, Reply, wait_until
from thinktwice.serving import endpoint
from thinktwice.serving.errors import convert_to_api_error
from thinktwice.serving.identifiers import create_id, decode_id
from thinktwice.serving.responses_input import parse_responses_request
from thinktwice.serving.server import run_server

TEXT = "Six bags of three. The answer is 18."
MESSAGE = {"role": "user", "content": QUESTION}
FUNCTION = {"name": "count", "parameters": {"type": "object"}}
TOOL = {"type": "function", **FUNCTION, "strict": False}
CHAT_TOOL = {"type": "function", "function": FUNCTION}
CALL = {"type": "function_call", "call_id": "a", "name": "count", "arguments": "{}"}
CALL_OUTPUT = {"type": "function_call_output", "call_id": "a", "output": "18"}
FILE_IMAGE = {"type": "input_image", "image_url": "file:///pears.png"}


@pytest.fixture
def start_server(server):
    server.script = TEXT
    with ExitStack() as stack:

        def start_server(*programs, lm=None, **options):
            url = stack.enter_context(run_server(lm or server.lm(), programs, **options))
            client = openai.OpenAI(
                base_url=url, api_key="k", max_retries=0, _strict_response_validation=True
            )
            return stack.enter_context(client)

        yield start_server


@pytest.fixture
def client(start_server):
    return start_server()


def create_response(client, **options):
    return client.responses.create(**{"model": "direct", "input": QUESTION, **options})


def create_completion(client, **options):
    return client.chat.completions.create(**{"model": "direct", "messages": [MESSAGE], **options})


@pytest.mark.parametrize("model", ["anthropic/claude-sonnet-5-5", "openai/gpt-5.4-mini"])
def test_response_usage_has_the_details_that_the_model_reported(server, start_server, model):
    server.simulates_provider, server.script = True, Reply(TEXT, hidden_tokens=40)
    client = start_server(lm=server.lm(model))
    options = {"model": "self-consistency", "instructions": "Be kind. " * 2000}
    create_response(client, **options)  # It fills the prompt cache.
    server.requests.clear()
    usage = create_response(client, **options).usage
    usages = [request.usage for request in server.requests]
    assert usage.input_tokens_details.cached_tokens == sum(u.cache_read_tokens for u in usages) > 0
    reasoning_tokens = usage.output_tokens_details.reasoning_tokens
    assert reasoning_tokens == sum(u.reasoning_tokens for u in usages) > 0


def test_response_has_the_vote_and_total_usage(server, client):
    response = create_response(client, model="self-consistency", metadata={"shop": "7"})
    assert (response.output_text, response.status, response.store) == (TEXT, "completed", False)
    assert (response.thinktwice["votes"], response.metadata) == ({"18": 3}, {"shop": "7"})
    assert response.usage.input_tokens == server.prompt_tokens
    assert response.usage.output_tokens == server.completion_tokens


def test_response_request_equals_the_chat_request(server, client):
    url, schema = "data:image/png;base64,AAAA", {"type": "object"}
    server.script = Reply(tool_calls=[("count", {})])
    shared = {"temperature": 0.5, "top_p": 0.9, "parallel_tool_calls": False}
    create_response(
        client,
        instructions="Be kind.",
        input=[
            {"role": "user", "content": [{"type": "input_image", "image_url": url}]},
            {"type": "reasoning", "id": "rs_1", "summary": []},
            {"role": "assistant", "content": [{"type": "output_text", "text": "Counting."}]},
            *(CALL | {"call_id": call_id} for call_id in "ab"),
            *(CALL_OUTPUT | {"call_id": call_id} for call_id in "ab"),
        ],
        tools=[TOOL],
        tool_choice={"type": "function", "name": "count"},
        text={"format": {"type": "json_schema", "name": "order", "schema": schema}},
        reasoning={"effort": "low", "summary": "auto"},
        max_output_tokens=50,
        **shared,
    )
    function = {"name": "count", "arguments": "{}"}
    calls = [{"id": call_id, "type": "function", "function": function} for call_id in "ab"]
    create_completion(
        client,
        messages=[
            {"role": "system", "content": "Be kind."},
            {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]},
            {"role": "assistant", "content": "Counting.", "tool_calls": calls},
            *({"role": "tool", "tool_call_id": call_id, "content": "18"} for call_id in "ab"),
        ],
        tools=[CHAT_TOOL],
        tool_choice={"type": "function", "function": {"name": "count"}},
        response_format={"type": "json_schema", "json_schema": {"name": "order", "schema": schema}},
        reasoning_effort="low",
        max_tokens=50,
        **shared,
    )
    first, second = server.requests
    assert first.body == second.body


def test_instructions_and_developer_message_become_one_system_message(server, client):
    developer_message = {"role": "developer", "content": "Be brief."}
    create_response(
        client, instructions="Be kind.", input=[developer_message, MESSAGE], tools=[TOOL]
    )
    system_message, user_message = server.requests[0].messages
    assert (system_message["content"], user_message) == ("Be kind.\nBe brief.", MESSAGE)


def test_response_stream_has_the_events_of_each_item_in_order(server, client):
    server.script = Reply("Counting.", tool_calls=[("count", {"bags": 6})])
    events = list(create_response(client, tools=[TOOL], stream=True))
    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        *("output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    output = events[-1].response.output
    assert output == [events[7].item, events[11].item]
    assert [item.id for item in output] == [events[2].item.id, events[8].item.id]


def test_streams_forward_each_token_once(client):
    options = {"model": "zero-shot-cot", "stream": True}
    events = list(create_response(client, **options))
    response_deltas = [event.delta for event in events if event.type.endswith("text.delta")]
    assert [event.type for event in events].count("response.output_item.added") == 1
    assert events[-1].response.output_text == TEXT
    deltas = [chunk.choices[0].delta for chunk in create_completion(client, **options)]
    assert [delta.role for delta in deltas if delta.role] == ["assistant"]
    for texts in (response_deltas, [delta.content for delta in deltas if delta.content]):
        assert "".join(texts) == TEXT and len(texts) > 1


def test_truncated_response_is_incomplete(client):
    *_, event = create_response(client, max_output_tokens=2, stream=True)
    assert event.type == "response.incomplete"
    for response in (event.response, create_response(client, max_output_tokens=2)):
        assert (response.output_text, response.status) == ("Six bags", "incomplete")
        assert response.incomplete_details.reason == "max_output_tokens"


@pytest.mark.parametrize("create", [create_response, create_completion])
def test_error_after_the_headers_raises_in_the_client(server, client, monkeypatch, create):
    has_headers = threading.Event()
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.01)
    server.script = lambda request: has_headers.wait(30) and Failure(401, "Wrong key: test-key")
    stream = create(client, stream=True)
    has_headers.set()
    with pytest.raises(openai.APIError, match="The model failed") as raised:
        list(stream)
    assert "test-key" not in json.dumps(raised.value.body)


SHARED_DEFAULTS = {
    "temperature": 1,
    "top_p": 1,
    "top_logprobs": 0,
    "service_tier": "auto",
    "store": True,
    "tools": [],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "prompt_cache_retention": "in_memory",
}
CHAT_DEFAULTS = SHARED_DEFAULTS | {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0.0,
    "logprobs": False,
    "logit_bias": {},
    "stop": [],
    "modalities": ["text"],
    "verbosity": "medium",
    "tool_choice": "none",
    "response_format": {"type": "text"},
}
RESPONSE_DEFAULTS = SHARED_DEFAULTS | {
    "background": False,
    "include": ["reasoning.encrypted_content"],
    "previous_response_id": None,
    "reasoning": {"effort": None, "summary": "auto"},
    "text": {"format": {"type": "text"}, "verbosity": "medium"},
    "truncation": "disabled",
}


@pytest.mark.parametrize("model", ["auto", "direct", "rstar", "pears"])
def test_default_values_are_accepted(start_server, tmp_path, model):
    tt.Direct(NUMBER).save(tmp_path / "pears.json")
    client = start_server(tmp_path / "pears.json")
    assert "18" in create_response(client, model=model, **RESPONSE_DEFAULTS).output_text
    completion = create_completion(client, model=model, **CHAT_DEFAULTS)
    assert "18" in completion.choices[0].message.content


@pytest.mark.parametrize(
    ("options", "status", "expected_message"),
    [
        ({"previous_response_id": "resp_1"}, 400, "`previous_response_id` requires stored state"),
        ({"conversation": "conv_1"}, 400, "`conversation` requires stored state"),
        ({"prompt": {"id": "pmpt_1"}}, 400, "`prompt` requires stored state"),
        ({"background": True}, 400, "`background` requires stored state"),
        ({"input": [{"id": "msg_1"}]}, 400, "`item_reference` requires stored state"),
        ({"input": [MESSAGE | {"content": [{"file_id": "f"}]}]}, 400, "`file_id` requires stored"),
        ({"tools": [{"type": "web_search"}]}, 400, "`tools` does not support 'web_search'"),
        ({"input": [{"type": "mcp_call"}]}, 400, "`input` does not support 'mcp_call'"),
        ({"include": ["message.output_text.logprobs"]}, 400, "`include`"),
        ({"text": {"verbosity": "low"}}, 400, "`text.verbosity`"),
        ({"extra_body": {"api_base": "elsewhere"}}, 400, "`api_base`"),
        ({"input": []}, 400, "`input` is required"),
        ({"input": [{"role": "user"}]}, 400, "'content' is missing"),
        ({"input": [MESSAGE | {"content": [FILE_IMAGE]}]}, 400, "must be http"),
        ({"input": [MESSAGE, CALL, CALL_OUTPUT | {"output": [FILE_IMAGE]}]}, 400, "must be http"),
        ({"tools": [TOOL | {"parameters": {"type": "pear"}}]}, 400, "schema"),
        ({"tools": [TOOL] * 9000}, 400, "`tools` has"),
        ({"text": {"format": {"schema": {"title": "x" * 2**18}}}}, 400, "`text` has"),
        ({"extra_body": {"input": [MESSAGE] * 50_001}}, 413, "JSON objects"),
        ({"input": "x" * 21 * 2**20}, 413, "bytes"),
        ({"model": "gpt-4.1"}, 404, "must be one of"),
        ({"extra_headers": {"Origin": "https://shop.example"}}, 403, "Origin"),
    ],
)
def test_invalid_response_request_is_rejected_by_name(
    server, client, options, status, expected_message
):
    with pytest.raises(openai.APIStatusError, match=expected_message) as raised:
        create_response(client, **options)
    assert (raised.value.status_code, server.requests) == (status, [])


def test_responses_require_the_api_key_and_obey_the_budget(server, start_server, monkeypatch):
    monkeypatch.setenv("THINKTWICE_SERVE_KEY", "secret")
    client = start_server(budget=tt.Budget(samples=2))
    with pytest.raises(openai.AuthenticationError):
        create_response(client)
    client = client.with_options(api_key="secret")
    for samples, expected_samples in ((1, 1), (30, 2)):
        budget = {"thinktwice": {"samples": samples}}
        response = create_response(client, model="self-consistency", extra_body=budget)
        assert response.thinktwice["spent"]["samples"] == expected_samples


def test_both_apis_share_the_queue_and_a_disconnect_cancels(server, start_server, monkeypatch):
    monkeypatch.setattr(endpoint, "KEEP_ALIVE_SECONDS", 0.01)
    server.script, client = Reply("Soon.", delay=60), start_server(max_requests=1)
    with create_response(client, stream=True):
        wait_until(lambda: server.in_flight == 1)
        for create in (create_completion, create_response):
            with pytest.raises(openai.RateLimitError):
                create(client)
    wait_until(lambda: server.hung_up == 1)


@pytest.mark.parametrize(
    ("path", "status", "code", "allowed_methods"),
    [
        ("/responses/resp_1", 404, "unknown_url", None),
        ("/responses", 405, "method_not_allowed", "POST"),
    ],
)
def test_unknown_route_is_an_openai_error(client, path, status, code, allowed_methods):
    with pytest.raises(openai.APIStatusError, match=f"GET /v1{path} is not supported") as raised:
        client.get(path, cast_to=object)
    error = raised.value
    assert (error.status_code, error.code, error.type) == (status, code, "invalid_request_error")
    assert error.response.headers.get("Allow") == allowed_methods


def test_text_before_a_tool_call_can_be_sent_as_an_item_reference(server, client):
    server.script = [Reply("Zählen.", tool_calls=[("count", {})]), TEXT]
    message, call = create_response(client, tools=[TOOL]).output
    reference = {"type": "item_reference", "id": message.id}
    result = CALL_OUTPUT | {"call_id": call.call_id}
    create_response(client, input=[MESSAGE, reference, call, result], tools=[TOOL])
    assert server.requests[1].messages[1]["content"] == "Zählen."


def run_response_tool_loop(client, model):
    """Return the text beside the first reply's tool calls, and their IDs."""
    response = create_response(client, model=model, tools=[TOOL])
    call_ids = [item.call_id for item in response.output if item.type == "function_call"]
    results = [CALL_OUTPUT | {"call_id": call_id} for call_id in call_ids]
    create_response(client, model=model, input=[MESSAGE, *response.output, *results], tools=[TOOL])
    return response.output_text, call_ids


def run_chat_tool_loop(client, model):
    message = create_completion(client, model=model, tools=[CHAT_TOOL]).choices[0].message
    call_ids = [call.id for call in message.tool_calls]
    results = [{"role": "tool", "tool_call_id": call_id, "content": "18"} for call_id in call_ids]
    create_completion(client, model=model, messages=[MESSAGE, message, *results], tools=[CHAT_TOOL])
    return message.content or "", call_ids


@pytest.mark.parametrize("model", ["direct", "auto"])
@pytest.mark.parametrize("run_tool_loop", [run_response_tool_loop, run_chat_tool_loop])
def test_gemini_thought_signature_survives_the_round_trip(
    server, start_server, run_tool_loop, model
):
    calls = [("count", {"bags": 6}), ("count", {"bags": 7})]
    server.script = lambda request: TEXT if request.messages[1:] else Reply(tool_calls=calls)
    client = start_server(lm=server.lm("gemini/gemini-3-flash-preview"))
    call_ids = [call_id for _ in range(2) for call_id in run_tool_loop(client, model)[1]]
    assert len(set(call_ids)) == 4
    _, call_turn, result_turn = server.requests[-1].body["contents"]
    signatures = [part.get("thoughtSignature") for part in call_turn["parts"]]
    assert signatures == [THOUGHT_SIGNATURE, None]
    assert [part["functionResponse"]["name"] for part in result_turn["parts"]] == ["count"] * 2
    assert "__data__" not in json.dumps(server.requests[-1].body)


@pytest.mark.parametrize("run_tool_loop", [run_response_tool_loop, run_chat_tool_loop])
def test_thinking_before_a_tool_call_is_not_content(server, client, run_tool_loop):
    server.script = [Reply(thinking="I should count.", tool_calls=[("count", {})]), TEXT]
    assert run_tool_loop(client, "direct")[0] == ""


@settings(derandomize=True, database=None, deadline=None)
@given(st.none() | st.text())
def test_id_returns_its_data(data):
    assert decode_id(create_id("call_", data)) == data


VALID_BODY = {
    "model": "direct",
    "instructions": "Be kind.",
    "input": [MESSAGE | {"content": [{"type": "input_text", "text": "Hi."}]}, CALL, CALL_OUTPUT],
    "tools": [TOOL],
    "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [TOOL]},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": {}}},
    "reasoning": {"effort": "low"},
    "include": [],
}


def generate_mutations(value):
    """Yield `value` with each nested value in turn replaced by each JSON type."""
    yield from (None, True, 7, "x", "x__data__A", [], [7], {}, {"type": []})
    if isinstance(value, dict):
        for key, child in value.items():
            yield from (value | {key: mutation} for mutation in generate_mutations(child))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            for mutation in generate_mutations(child):
                yield [*value[:index], mutation, *value[index + 1 :]]


def test_malformed_response_request_is_never_a_server_error():
    statuses = set()
    for body in generate_mutations(VALID_BODY):
        try:
            parse_responses_request(json.dumps(body).encode())
            statuses.add(200)
        except Exception as error:
            statuses.add(convert_to_api_error(error).status)
    assert statuses == {200, 400}
