"""Which file of a hub repository is downloaded. The hub's client is replaced, so none is."""

import huggingface_hub
import pytest

import thinktwice as tt
from tests.helpers import call_with_lm


@pytest.fixture
def get_download_error(monkeypatch, tmp_path):
    def fail_with_url(url):
        raise OSError(f"Requested {url}.")

    def get_error(*repo_files, model="local/owner/repo"):
        monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", lambda *_: list(repo_files))
        with pytest.raises(tt.ConfigError) as error:
            call_with_lm(tt.load_lm(model))
        return str(error.value)

    monkeypatch.setenv("THINKTWICE_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", fail_with_url)
    return get_error


@pytest.mark.parametrize(
    ("expected", "others"),
    [
        ("m-Q8_0.gguf", ["m-Q4_K_M.gguf", "m-BF16.gguf", "mmproj-Q8_0.gguf"]),
        ("m-Q8_0.gguf", ["m-Q8_0-00001-of-00002.gguf"]),
        ("m-Q4_K_M.gguf", ["m-Q2_K.gguf", "m-F16-00001-of-00002.gguf"]),
        ("Qwen3-8B-Q6_K.gguf", ["Qwen3-8B-BF16.gguf", "Qwen3-8B-IQ2_M.gguf", "Qwen3-8B-Q3_K.gguf"]),
    ],
)
def test_best_quantization_is_downloaded(get_download_error, expected, others):
    assert f"/{expected}." in get_download_error(*others, expected)


def test_sharded_best_file_raises_error_that_lists_single_files(get_download_error):
    shards = [
        f"m-{name}-0000{index}-of-00002.gguf" for name in ("Q8_0", "Q4_K_M") for index in (2, 1)
    ]
    message = get_download_error("m-Q2_K.gguf", *shards)
    assert "split into shards, starting with m-Q8_0-00001-of-00002.gguf" in message
    assert "local/owner/repo/FILE: m-Q2_K.gguf" in message


@pytest.mark.parametrize(
    ("files", "suffix", "expected"),
    [
        (["m-Q8_0.gguf", "m-Q4_0.gguf"], "q4_0", "/m-Q4_0.gguf."),
        (["m-Q8_0.gguf"], "Q4_0", "has no Q4_0 file. It has m-Q8_0.gguf"),
        (["model.safetensors"], "Q2_K", "one of 'Q8_0', 'Q5_0', 'Q4_0'"),
    ],
)
def test_suffix_selects_quantization(get_download_error, files, suffix, expected):
    assert expected in get_download_error(*files, model=f"local/owner/repo:{suffix}")
