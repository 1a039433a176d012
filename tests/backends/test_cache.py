"""A corrupt or outdated cache entry is a miss."""

import json
import zlib

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, call_with_lm
from thinktwice.backends import cache
from thinktwice.backends.identity import get_model_identity

CORRUPTIONS = {
    "truncated": lambda packed: packed[: len(packed) // 2],
    "empty": lambda packed: b"",
    "invalid JSON": lambda packed: zlib.compress(b"{"),
    "wrong shape": lambda packed: zlib.compress(b'{"counted": "all"}'),
    "wrong type": lambda packed: zlib.compress(
        zlib.decompress(packed).replace(b'"requests": ', b'"requests": "many", "other": ')
    ),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(("in_flight", "entry_count"), [(None, 3), (3, 4)])
def test_corrupt_entry_is_a_miss_and_is_replaced(
    server, tmp_path, corruption, in_flight, entry_count
):
    dspy.configure_cache(enable_disk_cache=True, disk_cache_dir=tmp_path)
    vote = tt.SelfConsistency(NUMBER, 3, stop="never", in_flight=in_flight)
    call_with_lm(server.lm(), vote)
    disk_cache = dspy.cache.disk_cache
    assert len(disk_cache) == entry_count  # with `in_flight`, the vote has an entry too
    for key in list(disk_cache):
        disk_cache[key] = CORRUPTIONS[corruption](disk_cache[key])
    assert [call_with_lm(server.lm(), vote).votes for _ in range(2)] == [{18: 3}] * 2
    assert len(server.requests) == 6


def test_cache_subclass_with_its_own_storage_is_used(server, monkeypatch):
    entries = {}

    class DictCache(dspy.clients.Cache):
        def get(self, request, **options):
            return entries.get(self.cache_key(request))

        def put(self, request, value, **options):
            entries[self.cache_key(request)] = value

    subclass_cache = DictCache(
        enable_disk_cache=False, enable_memory_cache=False, disk_cache_dir=None
    )
    monkeypatch.setattr(dspy, "cache", subclass_cache)
    assert [call_with_lm(server.lm()).spent.cached for _ in range(2)] == [0, 1]
    assert len(server.requests) == 1


def test_format_1_entries_are_not_served(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(cache, "FORMAT_VERSION", 1)
        server.script = "The answer is 1"
        assert call_with_lm(server.lm()).answer == 1
    server.script = "The answer is 18."
    assert call_with_lm(server.lm()).answer == 18


@pytest.mark.parametrize("content", ["", json.dumps({"sha256": "0"})])
def test_corrupt_weights_metadata_is_recomputed(tmp_path, monkeypatch, content):
    gguf = pytest.importorskip("gguf")
    monkeypatch.setenv("THINKTWICE_CACHE", str(tmp_path))
    writer = gguf.GGUFWriter(tmp_path / "empty.gguf", "llama")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    name = f"local/{tmp_path / 'empty.gguf'}"
    expected = get_model_identity(tt.load_lm(name))
    [metadata_file] = tmp_path.glob("*.json")
    metadata_file.write_text(content)
    assert get_model_identity(tt.load_lm(name)) == expected
