"""The real embedded server, with the smallest model. No test asserts on generated text."""

import os
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from contextlib import suppress

import dspy
import pytest

import thinktwice as tt
from tests.helpers import NUMBER, QUESTION
from thinktwice.backends.identity import get_model_identity

pytestmark = pytest.mark.real_model

SMALL_MODEL = "local/HuggingFaceTB/SmolLM2-135M-Instruct"
CHILD_PROGRAM = f"""
import thinktwice as tt
lm = tt.load_lm({SMALL_MODEL!r}, cache=False)
lm("Hello", max_tokens=2)
from thinktwice.backends.engines.embedded.engine import _get_launcher
print(_get_launcher(lm.engine.weights.path).start_server().address, flush=True)
input()
"""


@pytest.fixture
def lm():
    small_lm = tt.load_lm(SMALL_MODEL, max_tokens=120, seed=1)
    with dspy.context(lm=small_lm):
        yield small_lm


def test_model_identity_is_hash_of_weights(lm, tmp_path):
    weights, copy_path = lm.engine.weights.path, tmp_path / "changed.gguf"
    shutil.copy(weights, copy_path)
    assert (
        get_model_identity(tt.load_lm(f"local/{copy_path}"))["server"]
        == get_model_identity(lm)["server"]
    )
    with copy_path.open("ab") as file:
        file.write(b"\0")
    assert (
        get_model_identity(tt.load_lm(f"local/{copy_path}"))["server"]
        != get_model_identity(lm)["server"]
    )


def test_concurrent_first_runs_download_once_and_servers_exit_with_parents(tmp_path):
    (tmp_path / "HuggingFaceTB--SmolLM2-135M-Instruct.gguf.unfinished").write_text("half")
    environment = {**os.environ, "THINKTWICE_CACHE": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    processes = [
        subprocess.Popen([sys.executable, "-c", CHILD_PROGRAM], env=environment, text=True, **pipes)
        for _ in range(2)
    ]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for process in processes:
        address = process.stdout.readline().strip()
        assert address.startswith("http://127.0.0.1:")
        with pytest.raises(urllib.error.HTTPError, match="401"):
            opener.open(f"{address}/v1/completions", b"{}")
        process.kill()
        with pytest.raises((urllib.error.URLError, ConnectionError)):
            for _ in range(300):
                with suppress(urllib.error.HTTPError):
                    opener.open(f"{address}/health")
                time.sleep(0.1)
    assert sum(process.stderr.read().count("GB), once") for process in processes) == 1


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "No file"), (b"hello", "not a complete GGUF")]
)
def test_invalid_weights_file_raises_config_error(tmp_path, content, cause):
    path = tmp_path / "model.gguf"
    if content:
        path.write_bytes(content)
    with dspy.context(lm=tt.load_lm(f"local/{path}")), pytest.raises(tt.ConfigError, match=cause):
        tt.SelfConsistency(NUMBER)(question=QUESTION)
