"""A callback that blocks delays only its own call, and keeps its order and its context."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import ContextVar, copy_context

import dspy
import pytest
from dspy.utils.callback import ACTIVE_CALL_ID, BaseCallback

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION
from tests.scripted_server import wait_until
from thinktwice.core import event_loop

TIMEOUT_SECONDS = 30
HOOKS = [
    f"on_{subject}_{event}"
    for subject in ("module", "adapter_format", "lm", "adapter_parse")
    for event in ("start", "end")
]
blocks_callback = ContextVar("blocks_callback", default=False)


def make_callback(**hooks):
    return type("Callback", (BaseCallback,), {k: staticmethod(v) for k, v in hooks.items()})()


def assert_other_call_completes(hook, call, attach_callback):
    """Block `hook` in one of our threads for one `call`, while another runs to its end."""
    is_blocked, may_continue = threading.Event(), threading.Event()

    def block_callback(**arguments):
        if blocks_callback.get() and threading.current_thread().name.startswith("thinktwice"):
            is_blocked.set()
            may_continue.wait()

    def run_call(blocks):
        blocks_callback.set(blocks)
        return call()

    with ThreadPoolExecutor() as executor, ExitStack() as stack:
        stack.callback(may_continue.set)
        attach_callback(make_callback(**{hook: block_callback}), stack)
        blocked_call = executor.submit(copy_context().run, run_call, True)
        wait_until(is_blocked.is_set)
        other_call = executor.submit(copy_context().run, run_call, False)
        assert other_call.result(TIMEOUT_SECONDS).answer == 18
        assert not blocked_call.done()
        may_continue.set()
        assert blocked_call.result(TIMEOUT_SECONDS).answer == 18


def attach_to_context(callback, stack):
    stack.enter_context(dspy.context(callbacks=[callback]))


@pytest.mark.parametrize("hook", HOOKS)
@pytest.mark.parametrize("solver", [NUMBER, dspy.Predict(NUMBER)], ids=["method", "predict"])
def test_blocked_callback_does_not_delay_another_call(server, solver, hook):
    server.script = "The answer is 18." if solver == NUMBER else "<answer>18</answer>"
    vote = tt.SelfConsistency(solver, 2)
    assert_other_call_completes(hook, lambda: vote(question=QUESTION), attach_to_context)


@pytest.mark.parametrize("owner", ["process", "lm", "solver", "predictor"])
def test_blocked_callback_of_any_owner_does_not_delay_an_async_call(server, owner):
    solver = tt.ZeroShotCoT(NUMBER)
    vote = tt.SelfConsistency(solver, 2)

    def attach_callback(callback, stack):
        if owner == "process":
            dspy.utils.register_callback(callback)
            stack.callback(dspy.utils.unregister_callback, callback)
        else:
            owners = {"lm": dspy.settings.lm, "solver": solver, "predictor": vote.predictors()[0]}
            owners[owner].callbacks.append(callback)

    hook = "on_lm_start" if owner == "lm" else "on_module_start"
    assert_other_call_completes(
        hook, lambda: asyncio.run(vote.acall(question=QUESTION)), attach_callback
    )


def test_blocked_callback_of_a_loaded_lm_does_not_delay_a_stock_predictor(server):
    server.script = "<answer>18</answer>"
    lm, predict = tt.load_lm("hosted_vllm/m", api_base=server.url), dspy.Predict(NUMBER)
    assert_other_call_completes(
        "on_lm_start",
        lambda: asyncio.run(predict.acall(question=QUESTION, lm=lm)),
        attach_to_context,
    )


def test_callbacks_keep_their_order_nesting_and_context_variables(server):
    path = ContextVar("path", default=())
    open_calls, events = {}, []

    def start_call(call_id, instance, inputs):
        parent_id = ACTIVE_CALL_ID.get()
        parent_path = open_calls[parent_id][0] if parent_id else ()
        own_path = (*path.get(), type(instance).__name__)
        events.append(("start", own_path, parent_path == path.get()))
        open_calls[call_id] = own_path, path.set(own_path)

    def end_call(call_id, outputs, exception):
        own_path, token = open_calls.pop(call_id)
        is_current = path.get() == own_path
        path.reset(token)  # It raises in any other context than that of `start_call`.
        events.append(("end", own_path, is_current))

    hooks = {hook: start_call if hook.endswith("start") else end_call for hook in HOOKS}
    with dspy.context(callbacks=[make_callback(**hooks)]):
        tt.SelfConsistency(NUMBER, 1)(question=QUESTION)
    predict = ("SelfConsistency", "ZeroShotCoT", "Predict")
    assert events == [
        *(("start", predict[:depth], True) for depth in (1, 2, 3)),
        *(
            (event, (*predict, name), True)
            for name in ("_PlainTextAdapter", "LM", "_PlainTextAdapter")
            for event in ("start", "end")
        ),
        *(("end", predict[:depth], True) for depth in (3, 2, 1)),
    ]


def test_blocking_model_call_in_a_callback_raises_instead_of_deadlocking(server):
    errors = []

    def call_model(**arguments):
        try:
            tt.ZeroShotCoT(NUMBER)(question=QUESTION)
        except tt.ConfigError as error:
            errors.append(str(error))

    with dspy.context(callbacks=[make_callback(on_lm_end=call_model)]):
        assert tt.ZeroShotCoT(NUMBER)(question=QUESTION).answer == 18
    assert len(errors) == 1 and "blocking call" in errors[0]


def test_batch_window_lasts_until_the_callbacks_of_its_call_return():
    is_blocked, may_continue = threading.Event(), threading.Event()

    async def block_callback():
        is_blocked.set()
        may_continue.wait(TIMEOUT_SECONDS)

    async def is_window_extended():
        with event_loop.reserve_callback_thread():
            callback = asyncio.create_task(event_loop.await_on_callback_loop(block_callback()))
            await asyncio.to_thread(is_blocked.wait)
            window = asyncio.create_task(event_loop.sleep_past_callbacks(0))
            for _ in range(10):
                await asyncio.sleep(0)
            is_extended = not window.done()
            may_continue.set()
            await asyncio.gather(callback, window)
            return is_extended

    assert event_loop.run_on_background_loop(is_window_extended())
