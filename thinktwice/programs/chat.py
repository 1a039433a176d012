"""A method's vote over a model's own chat replies, for a request that no signature expresses.

That is one with tools, a JSON schema, stop strings, or messages other than a user's and an
assistant's.
"""

import json
from dataclasses import dataclass, replace
from typing import Any

import dspy
from dspy import lm15

from thinktwice.backends import (
    adapt_response_format,
    get_capabilities,
    is_thinking_model,
    parse_completion,
    resolve_lm,
    sample_response,
    unwrap_lm,
)
from thinktwice.backends.dspy_internals import build_request
from thinktwice.backends.request import replace_config
from thinktwice.core.chain import Chain, Details
from thinktwice.core.context import get_sample_context
from thinktwice.core.errors import NoAnswerError, NoMajorityError
from thinktwice.core.result import MethodResult
from thinktwice.core.thinking import split_thinking
from thinktwice.core.threads import run_in_thread
from thinktwice.metrics.json_schemas import find_matching_json, matches_schema
from thinktwice.modules import Direct, MultiChainVote
from thinktwice.parsing import find_answer
from thinktwice.programs.methods import DEFAULT_METHOD, infer_answer_type
from thinktwice.reasoning import Method
from thinktwice.signatures.prompts import REASON_IF_NEEDED
from thinktwice.voting import AdaptiveAggregator, run_vote, validate_tool_call_majority

DEFAULT_MAX_TOKENS = 4096


@dataclass(frozen=True)
class ToolCallDetails(Details):
    """A reply's calls as the model sent them, with any thought signature."""

    tool_call_parts: tuple[lm15.ToolCallPart, ...]


class ChatVote(Method):
    """Sample replies to the input `chat`, and vote on JSON by field and on tool use by call.

    The prediction has `reply` and `answer`.

    Args:
        method: The method whose sample limit, stopping rule and temperatures apply. Unless it is
            a `MultiChainVote`, there is one sample.
    """

    def __init__(self, method: dspy.Module) -> None:
        super().__init__()
        self.method = method

    async def solve(self, inputs: dict[str, Any]) -> MethodResult:
        chat: lm15.Request = inputs["chat"]
        lm = unwrap_lm(resolve_lm(None))
        is_thinking = await is_thinking_model(lm)
        request = _prepare_request(chat, lm, request_reasoning=not isinstance(self.method, Direct))
        if isinstance(self.method, MultiChainVote):
            options = self.method._plan_vote(is_thinking)[1] | {"sample_last_solver_once": False}
        else:
            options = {"samples": 1}
            if request.config.temperature is None and not is_thinking:
                request = replace_config(request, temperature=0)

        async def sample_chain(index: int) -> Chain:
            if "temperature" not in options:
                return await _sample_reply(lm, request, chat)
            temperature = get_sample_context().temperature
            return await _sample_reply(lm, replace_config(request, temperature=temperature), chat)

        result = await run_vote(
            sample_chain,
            **options | {"thinks": is_thinking},
            cache_key=request,
            aggregator=AdaptiveAggregator(question=get_question(chat)),
        )
        if chat.tools and not find_truncated_majority(result):
            await run_in_thread(_validate_tool_calls, result, chat)  # the schemas may be large
        if result.winner:
            result.winner = _attach_reply(result.winner, result.chains, get_response_schema(chat))
        return result


def find_truncated_majority(result: MethodResult) -> Chain | None:
    """Return a chain that `max_tokens` left without an answer, if those outnumber the winner's."""
    chains = [chain for chain in result.chains if chain.truncated and not chain.answered]
    return chains[0] if len(chains) > max(result.votes.values(), default=0) else None


def _validate_tool_calls(result: MethodResult, chat: lm15.Request) -> None:
    tools = [tool for tool in chat.tools if isinstance(tool, lm15.FunctionTool)]
    try:
        validate_tool_call_majority(result, tools, "use the model 'direct'")
    except NoMajorityError as error:
        raise NoAnswerError(str(error), error.chains) from error  # HTTP 422 for the client


def _attach_reply(winner: Chain, chains: list[Chain], schema: Any) -> Chain:
    answer, reply = winner.answer, winner.text
    if schema is not None and winner.answered and not isinstance(answer, dspy.ToolCalls):
        if not matches_schema(answer, schema):  # the merged fields violate the schema
            answer = next(chain.answer for chain in chains if chain.text == winner.text)
        reply = json.dumps(answer, ensure_ascii=False)
    return replace(winner, outputs={"answer": answer, "reply": reply})


def get_question(chat: lm15.Request) -> str:
    """Return the text of the last user message in `chat`."""
    parts = next(
        (message.parts for message in reversed(chat.messages) if message.role == "user"), ()
    )
    return "\n".join(part.text for part in parts if isinstance(part, lm15.TextPart))


def get_response_schema(chat: lm15.Request) -> Any:
    """Return the JSON schema of `chat`'s `response_format`, or None for a text reply."""
    response_format = chat.config.response_format
    return response_format.get("schema", {"type": "object"}) if response_format else None


def _prepare_request(
    chat: lm15.Request, lm: dspy.BaseLM, *, request_reasoning: bool
) -> lm15.Request:
    """Return `chat` with `lm`'s settings, and an instruction after the last message."""
    capabilities, config = get_capabilities(lm), build_request(lm, "?", {}).config
    config = replace(
        config, response_format=chat.config.response_format, tool_choice=chat.config.tool_choice
    )
    if capabilities.can_limit_reply:
        config = replace(config, max_tokens=config.max_tokens or DEFAULT_MAX_TOKENS)
    else:  # `stop` could match in thinking, so it is applied later
        config = replace(config, stop=())
    instruction = ""
    if (schema := get_response_schema(chat)) is not None:
        instruction = f"Reply with JSON alone, which fits this schema: {json.dumps(schema)}"
        response_format = config.response_format if capabilities.can_constrain_reply else None
        if response_format:
            response_format = adapt_response_format(response_format, capabilities)
        config = replace(config, response_format=response_format)
    elif request_reasoning and not (capabilities.thinks or chat.tools):
        instruction = REASON_IF_NEEDED
    *history, last_message = chat.messages
    if instruction and last_message.role == "user":
        last_message = replace(last_message, parts=_append_text(last_message.parts, instruction))
    return replace(chat, model=lm.model, messages=(*history, last_message), config=config)


def _append_text(parts: tuple[Any, ...], text: str) -> tuple[Any, ...]:
    if isinstance(parts[-1], lm15.TextPart):
        return (*parts[:-1], replace(parts[-1], text=f"{parts[-1].text}\n\n{text}"))
    return (*parts, lm15.TextPart(text=text))


async def _sample_reply(lm: dspy.BaseLM, request: lm15.Request, chat: lm15.Request) -> Chain:
    """Send `request`, the prepared form of `chat`, and parse the response into a chain."""
    response = await sample_response(lm, request)
    reply = parse_completion(
        lm.model,
        response,
        stop=chat.config.stop,
        require_logprobs=False,
        thinks=get_capabilities(lm).thinks,
    )
    chain = Chain(reply.text, thinking=reply.thinking, reasoning=reply.thinking, voted=("answer",))
    if calls := [part for part in response.message.parts if isinstance(part, lm15.ToolCallPart)]:
        # `parse_completion` takes thinking with no text after it for the reply.
        text = "".join(p.text for p in response.message.parts if isinstance(p, lm15.TextPart))
        chain.text = split_thinking(text, thinks=get_capabilities(lm).thinks)[1].strip()
        chain.set_details(ToolCallDetails(tuple(calls)))
    choices = (response.provider_data or {}).get("choices") or [{}]
    # DSPy does not report the truncation of a tool call.
    if reply.truncated or choices[0].get("finish_reason") == "length":
        chain.truncated, chain.error = True, "The reply was truncated at `max_tokens`."
    elif calls:
        chain.set_answer(_parse_tool_calls(calls, chat))
        chain.error = None if chain.answered else "The tool call matches no schema in `tools`."
    elif chat.config.tool_choice and chat.config.tool_choice.mode == "required":
        chain.error = "The reply has no tool call, but `tool_choice` requires one."
    elif (schema := get_response_schema(chat)) is not None:
        chain.set_answer(find_matching_json(reply.text, schema))
        chain.error = None if chain.answered else "The reply does not match `response_format`."
    else:
        chain.set_answer(_extract_final_answer(reply.text, get_question(chat)))
    chain.outputs = {"answer": chain.answer}
    return chain


def _parse_tool_calls(calls: list[lm15.ToolCallPart], chat: lm15.Request) -> dspy.ToolCalls | None:
    """Return `calls` as `dspy.ToolCalls`, or None if any of them violates its tool's schema."""
    schemas = {tool.name: getattr(tool, "parameters", {}) for tool in chat.tools}
    for call in calls:
        is_invalid_json = call.input.keys() == {"partial_json"}  # DSPy's marker
        if (
            is_invalid_json
            or call.name not in schemas
            or not matches_schema(call.input, schemas[call.name])
        ):
            return None
    return dspy.ToolCalls(
        tool_calls=[{"id": call.id, "name": call.name, "args": call.input} for call in calls]
    )


def _extract_final_answer(text: str, question: str) -> Any:
    """Return the explicit answer in `text`, or the full text if it has none, as in a poem."""
    is_numeric = infer_answer_type(DEFAULT_METHOD, question) is float
    if is_numeric and (number := find_answer(text, float)):
        return number.value
    match = find_answer(text, str)
    return match.value if match and match.stated else text.strip() or None
