"""`SlotScheduler`, with a fake client in place of the llama.cpp server."""

import asyncio

from thinktwice.backends.engines.embedded.slots import CONTEXT_TOKENS, SlotScheduler
from thinktwice.core.event_loop import gather_or_cancel, run_on_background_loop

PROMPT = "Q: " + "A crate holds 14 pears. " * 8 + "\nA:"
REPLY = " We count the pears." * 8


class FakeClient:
    def __init__(self):
        self.calls, self.in_flight, self.peak_in_flight = [], 0, 0

    async def send_json(self, route, body, progress=None):
        self.in_flight += 1
        self.peak_in_flight = max(self.peak_in_flight, self.in_flight)
        await asyncio.sleep(0.01)
        self.in_flight -= 1
        if route.startswith("slots/"):
            slot, action = route.removeprefix("slots/").split("?action=")
            self.calls.append((action, int(slot)))
            return {"n_written": 1000}
        self.calls.append(("read" if body["max_tokens"] == 1 else "write", body["id_slot"]))
        return {"choices": [{"text": f" In slot {body['id_slot']}:{REPLY}"}]}

    def list_slots(self, action):
        return [slot for called_action, slot in self.calls if called_action == action]


def complete_prompts(scheduler, *prompts, is_private=False):
    replies = run_on_background_loop(
        gather_or_cancel(
            scheduler.run_completion({"prompt": prompt, "max_tokens": 100}, is_private=is_private)
            for prompt in prompts
        )
    )
    return [reply["choices"][0]["text"] for reply in replies]


def test_shared_prompt_is_processed_once_and_restored_in_other_slots(tmp_path):
    client = FakeClient()
    complete_prompts(SlotScheduler(client, tmp_path), *[PROMPT] * 4)
    assert (client.list_slots("read"), client.list_slots("save")) == ([0], [0])
    assert sorted(client.list_slots("restore")) == [1, 2, 3]
    assert sorted(client.list_slots("write")) == [0, 1, 2, 3]


def test_private_prompt_is_not_saved_to_disk(tmp_path):
    client = FakeClient()
    complete_prompts(SlotScheduler(client, tmp_path), *[PROMPT] * 4, is_private=True)
    assert (client.list_slots("save"), len(client.list_slots("write"))) == ([], 4)


def test_continuation_reuses_slot_of_its_chain(tmp_path):
    client = FakeClient()
    scheduler = SlotScheduler(client, tmp_path)
    chain = next(text for text in complete_prompts(scheduler, *[PROMPT] * 4) if "slot 2" in text)
    client.calls.clear()
    complete_prompts(scheduler, f"{PROMPT}{chain} So the answer is")
    assert client.calls == [("write", 2)]


def test_new_prompt_avoids_recently_used_slots(tmp_path, monkeypatch):
    monkeypatch.setattr("thinktwice.backends.engines.embedded.slots.SLOT_RETENTION_SECONDS", 60)
    client = FakeClient()
    scheduler = SlotScheduler(client, tmp_path)
    complete_prompts(scheduler, *[PROMPT] * 2)
    complete_prompts(scheduler, "Another question?")
    assert client.list_slots("write")[-1] == 2


def test_prompts_that_exceed_context_together_run_sequentially(tmp_path):
    client = FakeClient()
    complete_prompts(
        SlotScheduler(client, tmp_path), *(letter * 2 * CONTEXT_TOKENS for letter in "abc")
    )
    assert client.peak_in_flight == 1


def test_request_without_max_tokens_completes(tmp_path):
    reply = run_on_background_loop(
        SlotScheduler(FakeClient(), tmp_path).run_completion({"prompt": PROMPT, "max_tokens": None})
    )
    assert reply["choices"][0]["text"].endswith(REPLY)


def test_private_prompt_is_shared_through_memory(tmp_path):
    client = FakeClient()
    complete_prompts(
        SlotScheduler(client, tmp_path, in_memory=True), *[PROMPT] * 4, is_private=True
    )
    assert (client.list_slots("read"), sorted(client.list_slots("restore"))) == ([0], [1, 2, 3])
