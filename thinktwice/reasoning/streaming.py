"""Stream a single chain's text, or a vote's progress, to `dspy.streamify` or to a callback."""

import asyncio
from collections.abc import Callable, Coroutine
from queue import SimpleQueue
from typing import Any

import dspy

from thinktwice.backends.dspy_internals import send_to_stream
from thinktwice.core.context import get_run_context
from thinktwice.core.event_loop import await_on_background_loop, submit_to_background_loop
from thinktwice.core.module_tree import list_submodules
from thinktwice.core.values import format_answer

type StreamedCall[T] = Callable[[Stream], Coroutine[Any, Any, T]]


class Stream:
    """Queues messages on the background loop, for the caller's thread to send to DSPy."""

    on_reply: Callable[[str], None] | None = None
    """Receives the text so far of a reply that is not the prediction's `reasoning`."""

    def __init__(self, module: dspy.Module, put: Callable[[Any], object]) -> None:
        self._put = put
        module_ids = set(map(id, list_submodules(module)))
        listeners = dspy.settings.stream_listeners or ()
        self._listeners = [listener for listener in listeners if id(listener.predict) in module_ids]
        self._sent_reasoning = ""

    def send_status(self, message: str) -> None:
        """Send `message` as a progress report."""
        self._put(dspy.streaming.StatusMessage(message))

    def send_reasoning(self, text: str) -> None:
        """Send what `text`, the `reasoning` field so far, adds to the chunks already sent."""
        text = text.strip()
        if chunk := get_new_suffix(self._sent_reasoning, text):
            self._sent_reasoning = text
            self._send_chunk("reasoning", chunk, is_last=False)

    def send_prediction(self, prediction: dspy.Prediction) -> None:
        """Send the part of each field of `prediction` that its listener has not received."""
        for name in {listener.signature_field_name for listener in self._listeners}:
            text = format_answer(prediction.get(name, ""))
            if name == "reasoning":
                text = get_new_suffix(self._sent_reasoning, text)
            self._send_chunk(name, text, is_last=True)

    def _send_chunk(self, name: str, text: str, *, is_last: bool) -> None:
        for listener in self._listeners:
            if listener.signature_field_name == name:
                listener.stream_start, listener.stream_end = True, is_last
                response = dspy.streaming.StreamResponse(listener.predict_name, name, text, is_last)
                self._put(response)


class ReplyStream(Stream):
    """Passes a single chain's text so far to `on_reply`, and discards every other message."""

    on_reply: Callable[[str], None]

    def __init__(self, module: dspy.Module, on_reply: Callable[[str], None]) -> None:
        super().__init__(module, lambda message: None)
        self.on_reply = on_reply

    def send_reasoning(self, text: str) -> None:
        self.on_reply(text)


def get_new_suffix(sent_text: str, text: str) -> str:
    """Return the part of `text` after `sent_text`, or "" if a retry has not reproduced that."""
    return text[len(sent_text) :] if text.startswith(sent_text) else ""


def get_stream() -> Stream | None:
    """Return the running method's stream, if it is the outermost method and its caller streams."""
    return get_run_context().stream


def run_streamed[T](module: dspy.Module, predict: StreamedCall[T]) -> T:
    """Run `predict` on the background loop, and send its messages from the calling thread."""
    messages: SimpleQueue[Any] = SimpleQueue()
    future = submit_to_background_loop(predict(Stream(module, messages.put)))
    future.add_done_callback(lambda _: messages.put(None))
    try:
        for message in iter(messages.get, None):
            send_to_stream(dspy.settings.send_stream, message)
        return future.result()
    finally:
        future.cancel()


async def await_streamed[T](module: dspy.Module, predict: StreamedCall[T]) -> T:
    """Run `predict` on the background loop, and send its messages from the caller's loop."""
    messages: asyncio.Queue[Any] = asyncio.Queue()
    loop = asyncio.get_running_loop()
    stream = Stream(module, lambda message: loop.call_soon_threadsafe(messages.put_nowait, message))
    task = asyncio.create_task(await_on_background_loop(predict(stream)))
    task.add_done_callback(lambda _: messages.put_nowait(None))
    try:
        while (message := await messages.get()) is not None:
            await dspy.settings.send_stream.send(message)
        return await task
    finally:
        task.cancel()
