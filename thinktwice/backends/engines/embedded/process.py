"""The script of the server's subprocess.

It exits when its standard input closes, which happens even if the parent receives SIGKILL.
"""

import json
import os
import shutil
import sys

import xllamacpp

MAX_THREADS = 16


def run_server() -> None:
    settings = json.loads(sys.stdin.readline())  # Other users could read command arguments.
    parent_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    params = xllamacpp.CommonParams()
    params.model.path = settings["weights"]
    params.hostnames, params.port, params.api_keys = ["127.0.0.1"], 0, [settings["key"]]
    params.n_parallel, params.n_ctx, params.kv_unified = (
        settings["slots"],
        settings["context"],
        True,
    )
    params.n_threads_http = settings["slots"] + 4
    params.n_predict = settings["max_reply_tokens"]
    if hasattr(os, "sched_getaffinity"):  # in a container, llama.cpp would count the host's cores
        params.cpuparams.n_threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
        params.cpuparams_batch.n_threads = params.cpuparams.n_threads
    params.slot_save_path = settings["snapshots"] + os.sep
    params.cache_ram_mib, params.cache_idle_slots = 0, False  # the parent decides what to keep
    params.ui, params.verbosity = False, 1
    try:
        server = xllamacpp.Server(params)
        print(server.listening_address, file=parent_pipe, flush=True)
        sys.stdin.read()
    finally:
        shutil.rmtree(settings["snapshots"], ignore_errors=True)
    os._exit(0)  # A normal exit would wait for the requests in flight.


if __name__ == "__main__":
    run_server()
