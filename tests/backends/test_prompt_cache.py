"""The provider's prompt cache, checked against the scripted provider's usage and bill."""

import asyncio
import json

import dspy
import openai
import pytest
from dspy import lm15

import thinktwice as tt
from tests.helpers import (
    NUMBER,
    QUESTION,
    block_until_request_count,
    call_with_lm,
    reply_with_correct_answer,
)
from tests.scripted_server import Failure, Reply, wait_until
from thinktwice.backends import prompt_cache
from thinktwice.core.process_state import reset_server_state
from thinktwice.serving.server import run_server

DOCUMENT_TOKENS = 5000
DOCUMENT = " word" * DOCUMENT_TOKENS + "\n"
ANSWER = "The answer is 18."
CLAUDE = "anthropic/claude-sonnet-4-6"
ROUTES = [(CLAUDE, "auto"), ("openai/gpt-5.6", "responses"), ("openai/gpt-5.6", "chat")]


@pytest.fixture
def provider(server, monkeypatch):
    server.simulates_provider, server.time_to_first_token = True, 0.05
    monkeypatch.setattr(prompt_cache, "MAX_SIBLING_WAIT_SECONDS", 60)  # for a busy machine
    return server


@pytest.fixture(params=ROUTES, ids=["messages", "responses", "chat"])
def lm(request, provider):
    model, model_type = request.param
    return provider.lm(model, model_type=model_type)


def run_vote(lm, solver=NUMBER, samples=8, question=DOCUMENT, **options):
    vote = tt.SelfConsistency(solver, samples, stop="never", **options)
    return call_with_lm(lm, vote, question=question)


def list_cache_uses(server, min_tokens=DOCUMENT_TOKENS - 200):
    """Return what each billed request did with a prefix of `min_tokens`, in order of arrival."""

    def classify_usage(usage):
        if usage.cache_write_tokens >= min_tokens:
            return "write"
        return "read" if usage.cache_read_tokens >= min_tokens else "uncached"

    return [classify_usage(r.usage) for r in server.requests if r.usage.input_tokens]


def count_written_tokens(server):
    return sum(request.usage.cache_write_tokens for request in server.requests)


def list_marked_blocks(request):
    messages = request.body.get("input") or request.body["messages"]
    blocks = (b for m in messages if isinstance(m["content"], list) for b in m["content"])
    return [b for b in blocks if b.keys() & {"cache_control", "prompt_cache_breakpoint"}]


def has_cache_fields(request):
    return any(name in json.dumps(request.body) for name in ("cache_control", "prompt_cache"))


def test_vote_writes_document_once(provider, lm):
    prediction = run_vote(lm)
    assert list_cache_uses(provider) == ["write"] + ["read"] * 7
    assert prediction.votes == {18: 8}
    assert prediction.spent.cost == pytest.approx(provider.cost)
    assert all(request.question.startswith(DOCUMENT) for request in provider.requests)


def test_stock_solver_writes_document_once(provider, lm):
    provider.script = Reply("<answer>\n18\n</answer>", thinking="Add.")
    assert run_vote(lm, dspy.ChainOfThought(NUMBER)).votes == {18: 8}
    assert list_cache_uses(provider) == ["write"] + ["read"] * 7


@pytest.mark.parametrize("model", ["gemini/gemini-2.5-flash", "openai/gpt-5.4-mini"])
def test_samples_wait_for_automatic_cache(provider, model):
    run_vote(provider.lm(model))
    assert list_cache_uses(provider) == ["uncached"] + ["read"] * 7
    assert not any(map(has_cache_fields, provider.requests))


def test_mathprompter_writes_each_of_its_prompts_once(provider):
    provider.script = reply_with_correct_answer
    module = tt.MathPrompter(NUMBER, rounds=3, stop="never")
    call_with_lm(provider.lm(CLAUDE), module, question=f"{DOCUMENT}{QUESTION}")
    assert sorted(list_cache_uses(provider)) == ["read"] * 4 + ["write"] * 2


def test_rstar_steps_read_document(provider):
    provider.script = reply_with_correct_answer
    call_with_lm(provider.lm(CLAUDE), tt.RStar(NUMBER, 2, stop="lead"), question=DOCUMENT)
    provider.requests[:] = [
        r for r in provider.requests if "numbered steps" in r.text and DOCUMENT in r.text
    ]
    first_use, *later_uses = list_cache_uses(provider)
    assert (first_use, set(later_uses)) == ("write", {"read"})


def test_image_stays_in_marked_prompt(provider, lm):
    vote = tt.SelfConsistency("page: dspy.Image, question -> answer: int", 2, stop="never")
    call_with_lm(lm, vote, page=dspy.Image("data:image/png;base64,AAAA"), question=DOCUMENT)
    assert list_cache_uses(provider) == ["write", "read"]
    assert all("AAAA" in json.dumps(request.body) for request in provider.requests)


def test_readers_start_before_writer_finishes(provider, lm):
    provider.script = lambda request: Reply(ANSWER, delay=60 * (request.number == 0))
    vote = tt.SelfConsistency(NUMBER, 8, stop=3, in_flight=4)
    assert call_with_lm(lm, vote, question=DOCUMENT).spent.cancelled
    assert list_cache_uses(provider).count("write") == 1


def test_short_prompt_neither_waits_nor_writes(provider, lm):
    provider.script = block_until_request_count(provider, lambda request: ANSWER, until=8)
    assert run_vote(lm, question=" word" * 1200).votes == {18: 8}
    assert count_written_tokens(provider) == 0


@pytest.mark.parametrize("method", [tt.Direct, tt.ZeroShotCoT])
def test_unshared_document_is_not_written(provider, lm, method):
    for index in range(3):
        call_with_lm(lm, method(NUMBER), question=f"Document {index}:{DOCUMENT}")
    assert count_written_tokens(provider) == 0


def test_solvers_with_different_instructions_do_not_write(provider):
    provider.script = lambda request: "answer = 18" if "Python" in request.text else ANSWER
    call_with_lm(provider.lm(CLAUDE), tt.Auto(NUMBER), question=DOCUMENT)
    assert list_cache_uses(provider) == ["uncached"] * 2


def test_second_stage_of_vote_reads_document(provider, lm):
    provider.script = lambda request: "18" if "answer alone" in request.text else "I add them."
    run_vote(lm, samples=3)
    assert list_cache_uses(provider) == ["write"] + ["read"] * 5


@pytest.mark.parametrize("method", [tt.ZeroShotCoT, tt.Auto])
@pytest.mark.parametrize("outputs", ["summary", "city: str, year: int"])
def test_solvers_and_stages_share_document(provider, method, outputs):
    def reply_to_stage(request):
        if "JSON object" in request.question:
            return '{"city": "Oslo", "year": 1990}'
        return "It names one city." if "step by step" in request.question else "Oslo"

    provider.script = reply_to_stage
    call_with_lm(provider.lm(CLAUDE), method(f"question -> {outputs}"), question=DOCUMENT)
    assert list_cache_uses(provider) == ["write"] + ["read"] * (1 if method is not tt.Auto else 2)


@pytest.mark.parametrize(
    ("outputs", "reasoning"),
    [
        ("city: str, year: int", 'So:\n{"city": "Oslo", "year": 1990}'),
        ("city", "The answer is Oslo."),
    ],
)
def test_writes_stop_once_reasoning_states_the_answer(provider, outputs, reasoning):
    provider.script, module = reasoning, tt.ZeroShotCoT(f"question -> {outputs}")
    for index in range(3):
        call_with_lm(provider.lm(CLAUDE), module, question=f"Document {index}:{DOCUMENT}")
    assert list_cache_uses(provider) == ["write", "uncached", "uncached"]


def test_writes_start_once_reasoning_omits_the_answer(provider):
    provider.script = lambda request: "18" if "answer alone" in request.text else "I add them."
    module = tt.ZeroShotCoT(NUMBER)
    for index in range(2):
        call_with_lm(provider.lm(CLAUDE), module, question=f"Document {index}:{DOCUMENT}")
    assert list_cache_uses(provider) == ["uncached", "uncached", "write", "read"]


def test_breakpoint_is_on_the_right_one_of_equal_messages(provider, lm):
    solver = tt.ZeroShotCoT(
        NUMBER, demos=[{"question": text, "answer": 1} for text in ("Next.", DOCUMENT, "Next.")]
    )
    for index in range(3):
        call_with_lm(lm, solver, question=f"{index}. {QUESTION}")
    assert list_cache_uses(provider) == ["uncached", "write", "read"]
    assert "Next." in json.dumps(list_marked_blocks(provider.requests[2])[-1])


def test_second_step_of_tool_loop_reads_implicit_breakpoint(provider):
    provider.script = Reply(tool_calls=[("search", {})])
    tools = [{"type": "function", "function": {"name": "search", "parameters": {"type": "object"}}}]
    question = DOCUMENT + QUESTION
    messages = [{"role": "system", "content": "Help."}, {"role": "user", "content": question}]
    with (
        run_server(provider.lm("openai/gpt-5.6"), ()) as address,
        openai.OpenAI(base_url=address, api_key="k", max_retries=0) as client,
    ):
        for _ in range(2):
            reply = client.chat.completions.create(model="direct", messages=messages, tools=tools)
            message = reply.choices[0].message
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "None."}
            messages += [message, result]
    assert list_cache_uses(provider) == ["write", "read"]


def test_schema_is_sent_if_all_samples_have_it(provider, lm):
    provider.script = '{"city": "Oslo", "year": 1990}'
    run_vote(lm, tt.Direct("question -> city: str, year: int"), samples=3)
    assert list_cache_uses(provider) == ["write", "read", "read"]
    assert all(request.schema for request in provider.requests)


@pytest.mark.parametrize("source", ["instructions", "demos"])
def test_later_questions_read_instructions_and_demos(provider, lm, source):
    signature = dspy.Signature(NUMBER, DOCUMENT if source == "instructions" else "Count.")
    demos = [{"question": DOCUMENT, "answer": 1}] * (source == "demos")
    for index in range(4):
        call_with_lm(lm, tt.ZeroShotCoT(signature, demos=demos), question=f"{index}. {QUESTION}")
    assert list_cache_uses(provider) == ["uncached", "write", "read", "read"]


def test_vote_on_new_document_reads_instructions(provider, lm):
    solver = tt.ZeroShotCoT(dspy.Signature(NUMBER, " rule" * 3000))
    run_vote(lm, solver, samples=2)
    run_vote(lm, solver, samples=2, question=" other" * DOCUMENT_TOKENS)
    assert provider.requests[2].usage.cache_read_tokens == pytest.approx(3000, abs=20)
    assert count_written_tokens(provider) == pytest.approx(3000 + 2 * DOCUMENT_TOKENS, abs=20)


def test_another_sample_writes_after_writer_fails(provider, lm):
    provider.script = lambda request: ANSWER if request.number else Failure(500)
    assert run_vote(lm).votes == {18: 7}
    assert list_cache_uses(provider) == ["write"] + ["read"] * 6


def test_another_call_writes_after_writer_is_cancelled(provider):
    lm, module = provider.lm(CLAUDE, cache=False), tt.SelfConsistency(NUMBER, 2, stop="never")
    provider.time_to_first_token = 60

    async def cancel_first_call():
        first = asyncio.create_task(module.acall(question=DOCUMENT, lm=lm))
        await asyncio.to_thread(wait_until, lambda: count_written_tokens(provider))
        second = asyncio.create_task(module.acall(question=DOCUMENT, lm=lm))
        await asyncio.sleep(0.05)
        provider.time_to_first_token = 0
        first.cancel()
        return await second

    assert asyncio.run(cancel_first_call()).votes == {18: 2}
    assert list_cache_uses(provider)[-1] == "read"


def test_samples_do_not_write_after_wait_times_out(provider, lm, monkeypatch):
    monkeypatch.setattr(prompt_cache, "MAX_WRITER_WAIT_SECONDS", 0.01)
    provider.script = block_until_request_count(provider, lambda request: ANSWER, until=8)
    assert run_vote(lm).votes == {18: 8}
    assert sorted(list_cache_uses(provider)) == ["uncached"] * 7 + ["write"]


@pytest.mark.parametrize(("samples", "expected"), [(4, [False]), (6, [True] * 3)])
def test_samples_in_dspy_cache_are_not_readers(provider, samples, expected):
    run_vote(provider.lm(CLAUDE), samples=3)
    reset_server_state()
    provider.requests.clear()
    assert run_vote(provider.lm(CLAUDE), samples=samples).spent.cached == 3
    assert [has_cache_fields(r) for r in provider.requests] == expected


@pytest.mark.parametrize("budget", [tt.Budget(tokens=1500), tt.Budget(cost=0.12)], ids=repr)
def test_samples_that_a_budget_delays_read_document(provider, budget):
    run_vote(provider.lm(CLAUDE), samples=4, budget=budget)
    assert list_cache_uses(provider) == ["write"] + ["read"] * 3


def test_user_cache_setting_is_not_overridden(provider):
    run_vote(provider.lm(CLAUDE, prompt_cache=lm15.CacheConfig(mode="off")))
    assert not any(map(has_cache_fields, provider.requests))


def test_gateway_that_rejects_breakpoints_gets_none(provider, lm):
    provider.script = lambda r: Failure(400, "Invalid content.") if has_cache_fields(r) else ANSWER
    assert run_vote(lm).votes == {18: 8}
    provider.requests.clear()
    run_vote(lm, question=" other" * DOCUMENT_TOKENS)
    assert len(provider.requests) == 8
