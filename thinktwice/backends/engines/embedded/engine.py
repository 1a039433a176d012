"""The DSPy engine of the embedded model, and the server subprocess that it starts."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from functools import cached_property
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dspy import lm15

from thinktwice.backends.engines.base import Engine, StreamProgress
from thinktwice.backends.engines.embedded.slots import (
    CONTEXT_TOKENS,
    MAX_REPLY_TOKENS,
    MAX_SNAPSHOT_BYTES,
    SLOT_COUNT,
    SlotScheduler,
)
from thinktwice.backends.engines.embedded.weights import Weights, fetch_weights
from thinktwice.backends.engines.http import HttpClient
from thinktwice.backends.engines.openai_compatible import build_request_body, parse_response_body
from thinktwice.core.context import RunContext
from thinktwice.core.errors import ConfigError
from thinktwice.core.process_state import cache_per_process
from thinktwice.core.threads import run_in_thread

# Long spin waits make the threads very slow when a second model uses the same cores.
OPENMP_ENVIRONMENT = {"GOMP_SPINCOUNT": "5000"}
TIMEOUT_SECONDS = 3600  # on a small CPU, a full batch of long replies takes many minutes
SHARED_MEMORY_DIRECTORY = Path("/dev/shm")


class EmbeddedEngine(Engine):
    """Runs a GGUF model in llama.cpp, whose server starts on the first cache miss."""

    supports_response_schema = True
    supported_params = frozenset({"response_format"})

    def __init__(self, source: str, chat: bool = True) -> None:
        if not find_spec("xllamacpp"):
            raise ConfigError(
                "The embedded model needs the 'local' extra: in a clone of thinktwice, run "
                "pip install '.[local]'. Or choose another model."
            )
        self._source, self._chat = source, chat

    @cached_property
    def weights(self) -> Weights:
        return fetch_weights(self._source)

    @property
    def identity(self) -> str:
        return f"sha256:{self.weights.sha256}"

    @property
    def chat(self) -> bool:
        return self._chat and self.weights.has_chat_template

    async def load_weights(self) -> None:
        """Fetch the weights in a thread, since that can take minutes."""
        if "weights" not in vars(self):
            await run_in_thread(getattr, self, "weights")

    def can_stream(self, request: lm15.Request) -> bool:
        return not request.tools

    async def send_request(
        self, request: lm15.Request, context: RunContext, progress: StreamProgress | None
    ) -> list[lm15.Response]:
        await self.load_weights()
        launcher = _get_launcher(self.weights.path)
        server = launcher.get_running_server() or await run_in_thread(
            launcher.start_server, is_private=context.is_private
        )
        body = build_request_body(request, chat=self.chat)
        response_body = await server.slots.run_completion(
            body, progress, is_private=context.is_private
        )
        return await parse_response_body(response_body, request)

    def dump_state(self) -> dict[str, Any]:
        return {"source": self._source, "chat": self._chat}

    @classmethod
    def load_state(cls, state: dict[str, Any]) -> EmbeddedEngine:
        return cls(**state)


class _Launcher:
    """Keeps one server running for a weights file."""

    def __init__(self, weights: Path) -> None:
        self._weights_path, self._start_lock = weights, threading.Lock()
        self._server: Server | None = None

    def get_running_server(self) -> Server | None:
        return self._server if self._server and self._server.is_running else None

    def start_server(self, *, is_private: bool = False) -> Server:
        with self._start_lock:
            self._server = self.get_running_server() or Server(
                self._weights_path, is_private=is_private
            )
            return self._server


_get_launcher = cache_per_process(_Launcher)


def _has_free_space(directory: Path) -> bool:
    """A container's shared memory is small, and other programs need it too."""
    return directory.is_dir() and shutil.disk_usage(directory).free >= 2 * MAX_SNAPSHOT_BYTES


def _remove_snapshots_after_exit(
    process: subprocess.Popen[str], directory: str, owner_pid: int
) -> None:
    if os.getpid() == owner_pid and process.poll() is not None:
        shutil.rmtree(directory, ignore_errors=True)


class Server:
    """A running llama.cpp server. With `is_private`, it keeps snapshots in shared memory."""

    def __init__(self, weights_path: Path, *, is_private: bool = False) -> None:
        in_memory = is_private and _has_free_space(SHARED_MEMORY_DIRECTORY)
        api_key = secrets.token_urlsafe(32)
        snapshot_directory = tempfile.mkdtemp(
            prefix="thinktwice-", dir=SHARED_MEMORY_DIRECTORY if in_memory else None
        )
        settings = {
            "weights": str(weights_path),
            "key": api_key,
            "snapshots": snapshot_directory,
            "slots": SLOT_COUNT,
            "context": CONTEXT_TOKENS,
            "max_reply_tokens": MAX_REPLY_TOKENS,
        }
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", str(Path(__file__).with_name("process.py"))],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                env={**OPENMP_ENVIRONMENT, **os.environ},
                start_new_session=True,  # Ctrl-C in a notebook stops the call, not the server
            )
            assert process.stdin and process.stdout
            print(json.dumps(settings), file=process.stdin)
            process.stdin.flush()
            self.address = process.stdout.readline().strip()
            if not self.address:
                process.wait()
                log.seek(0)
                cause = " ".join(log.read().split())[-300:]
                raise ConfigError(
                    f"llama.cpp cannot load {weights_path}; try another model. {cause}"
                )
        # The server removes its snapshots itself, unless it is killed.
        weakref.finalize(
            self, _remove_snapshots_after_exit, process, snapshot_directory, os.getpid()
        )
        self.client = HttpClient(self.address, api_key, timeout=TIMEOUT_SECONDS, use_proxy=False)
        self.slots = SlotScheduler(self.client, Path(snapshot_directory), in_memory=in_memory)

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None
