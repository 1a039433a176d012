"""Client libraries with their default settings, and only the base URL changed."""

import asyncio
import json

import agents
import openai
import pydantic
import pydantic_ai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from llama_index.core.agent.workflow import FunctionAgent
from llama_index.core.prompts import PromptTemplate
from llama_index.llms.openai_like import OpenAILike

from tests.helpers import QUESTION
from tests.scripted_server import Reply
from thinktwice.serving.server import run_server

TEXT = "Six bags of three. The answer is 18."
TOOL_TEXT = "The tool returned 18 pears."
MODEL = "auto"


class Order(pydantic.BaseModel):
    """An order of fruit."""

    item: str
    count: int


ORDER = Order(item="pear", count=18)


def count_pears(bags: int) -> str:
    """Count the pears in some bags."""
    return f"{bags * 3} pears"


def generate_reply(request):
    last_message = request.messages[-1]
    if last_message["role"] == "tool":
        return f"The tool returned {last_message['content']}."
    if tools := request.body.get("tools"):
        name = tools[0]["function"]["name"]
        arguments = {"bags": 6} if name == "count_pears" else ORDER.model_dump()
        return Reply("Let me check.", tool_calls=[(name, arguments)])
    return ORDER.model_dump_json() if request.schema else TEXT


@pytest.fixture(autouse=True)
def base_url(server, monkeypatch):
    """Point every client at the endpoint, with no trace export."""
    server.script = generate_reply
    agents.set_tracing_disabled(True)
    for name in ("LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(name, "false")
    with run_server(server.lm()) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        monkeypatch.setenv("OPENAI_API_KEY", "k")
        yield url


def test_openai_chat_helpers_return_messages_that_are_accepted_as_history():
    messages = [{"role": "user", "content": QUESTION}]
    function = {"name": "count_pears", "strict": True, "parameters": {"type": "object"}}
    tools = [{"type": "function", "function": function}]
    with openai.OpenAI() as client:
        completions = client.chat.completions

        def stream_completion(**options):
            with completions.stream(**options) as stream:
                return stream.get_final_completion()

        for send in (completions.parse, stream_completion):
            order = send(model=MODEL, messages=messages, response_format=Order).choices[0].message
            call = send(model=MODEL, messages=messages, tools=tools).choices[0].message
            result = {"role": "tool", "tool_call_id": call.tool_calls[0].id, "content": "18 pears"}
            assert order.parsed == ORDER
            dumps = [message.model_dump(warnings=False) for message in (order, call)]
            for first, second in ([order, call], dumps):
                history = [*messages, first, *messages, second, result]
                reply = send(model=MODEL, messages=history, tools=tools)
                assert reply.choices[0].message.content == TOOL_TEXT


def test_openai_response_helpers_return_items_that_are_accepted_as_input():
    messages = [{"role": "user", "content": QUESTION}]
    tools = [{"type": "function", "name": "count_pears", "strict": True, "parameters": {}}]
    with openai.OpenAI() as client:

        def stream_response(**options):
            with client.responses.stream(**options) as stream:
                return stream.get_final_response()

        for send in (client.responses.parse, stream_response):
            assert send(model=MODEL, input=QUESTION).output_text == TEXT
            order = send(model=MODEL, input=QUESTION, text_format=Order)
            assert order.output_parsed == ORDER
            items = send(model=MODEL, input=QUESTION, tools=tools).output
            assert json.loads(items[-1].arguments) == {"bags": 6}
            result = {"type": "function_call_output", "call_id": items[-1].call_id}
            history = [*messages, *order.output, *messages, *items, result | {"output": "18 pears"}]
            assert send(model=MODEL, input=history, tools=tools).output_text == TOOL_TEXT


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, TEXT),
        ({"tools": [agents.function_tool(count_pears)]}, TOOL_TEXT),
        ({"output_type": Order}, ORDER),
    ],
    ids=["text", "tools", "structured"],
)
def test_openai_agents(options, expected):
    async def run_agent():
        agent = agents.Agent("grocer", instructions="Be brief.", model=MODEL, **options)
        result = await agents.Runner.run(agent, QUESTION)
        history = [*result.to_input_list(), {"role": "user", "content": QUESTION}]
        streamed_result = agents.Runner.run_streamed(agent, history)
        async for _ in streamed_result.stream_events():
            pass
        return result.final_output, streamed_result.final_output

    assert asyncio.run(run_agent()) == (expected, expected)


@pytest.mark.parametrize("provider", ["openai", "openai-chat"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, TEXT),
        ({"tools": [count_pears]}, TOOL_TEXT),
        ({"output_type": Order}, ORDER),
        ({"output_type": pydantic_ai.NativeOutput(Order)}, ORDER),
    ],
    ids=["text", "tools", "output_tool", "native_output"],
)
def test_pydantic_ai(provider, options, expected):
    async def run_agent():
        agent = pydantic_ai.Agent(f"{provider}:{MODEL}", instructions="Be brief.", **options)
        result = await agent.run(QUESTION)
        history = result.all_messages()
        async with agent.run_stream_events(QUESTION, message_history=history) as stream:
            events = [event async for event in stream]
        return result.output, events[-1].result.output

    assert asyncio.run(run_agent()) == (expected, expected)


@pytest.mark.parametrize("use_responses_api", [None, True])
def test_langchain(use_responses_api):
    model = ChatOpenAI(model=MODEL, use_responses_api=use_responses_api)
    assert model.invoke(QUESTION).text == TEXT
    assert "".join(chunk.text for chunk in model.stream(QUESTION)) == TEXT
    assert model.with_structured_output(Order).invoke(QUESTION) == ORDER
    pear_tool = tool(count_pears)
    model = model.bind_tools([pear_tool])
    first_chunk, *chunks = model.stream(QUESTION)
    for message in (model.invoke(QUESTION), sum(chunks, first_chunk)):
        history = [HumanMessage(QUESTION), message, *map(pear_tool.invoke, message.tool_calls)]
        assert model.invoke(history).text == TOOL_TEXT


def test_llama_index(server, base_url):
    llm = OpenAILike(
        model=MODEL, api_base=base_url, is_chat_model=True, is_function_calling_model=True
    )
    assert llm.complete(QUESTION).text == TEXT
    assert "".join(chunk.delta for chunk in llm.stream_complete(QUESTION)) == TEXT
    assert llm.structured_predict(Order, PromptTemplate(QUESTION)) == ORDER

    async def run_agent():
        return await FunctionAgent(llm=llm, tools=[count_pears]).run(QUESTION)

    assert str(asyncio.run(run_agent())) == TOOL_TEXT


def test_clients_assemble_a_reply_from_token_deltas():
    model = "zero-shot-cot"

    async def run_agents():
        result = agents.Runner.run_streamed(agents.Agent("grocer", model=model), QUESTION)
        async for _ in result.stream_events():
            pass
        async with pydantic_ai.Agent(f"openai:{model}").run_stream(QUESTION) as stream:
            return result.final_output, await stream.get_output()

    assert asyncio.run(run_agents()) == (TEXT, TEXT)
    texts = [chunk.text for chunk in ChatOpenAI(model=model).stream(QUESTION) if chunk.text]
    assert "".join(texts) == TEXT and len(texts) > 1
