"""Concurrent votes, a saturated server, cancellation, and memory over a long run. Linux only.

python -m benchmarks.load [SCENARIO ...]

Each scenario has its own server process, client process and cache directory. DSPy's cache and
history stay on, as they are for a user.
"""

import argparse
import asyncio
import gc
import json
import math
import os
import re
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import dspy

import thinktwice as tt
from benchmarks import SIGNATURE

EXPECTED_CHAIN_COUNT = 3  # the default stopping rule's sample count when all samples agree
MAX_OPEN_FILES = 1024
SERVER_SLOTS = 6
TICK_SECONDS = 0.005


class ServerControl:
    """Controls the load server. It connects early, in case the client runs out of descriptors."""

    def __init__(self, address):
        self.connection = HTTPConnection(address, timeout=30)
        self.connection.connect()

    def apply_settings(self, **settings):
        self.connection.request("POST", "/settings", json.dumps(settings))
        self.connection.getresponse().read()

    def get_stats(self):
        self.connection.request("GET", "/stats")
        return json.load(self.connection.getresponse())


class LoopMonitor:
    """Records the peak thread count and the event loop's maximum scheduling delay."""

    peak_thread_count, max_stall_seconds = 0, 0.0

    async def run(self):
        while True:
            due = time.perf_counter() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self.max_stall_seconds = max(self.max_stall_seconds, time.perf_counter() - due)
            self.peak_thread_count = max(self.peak_thread_count, threading.active_count())


def get_memory_megabytes(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def ask_question(module, index):
    return module.acall(question=f"Ann has 6 bags of 3 pears in shop {index}. How many pears?")


async def warm_up(module):
    """Trigger imports and first connections before the measurement."""
    await ask_question(module, "zero")


def classify_outcome(task):
    if not task.done():
        return "unfinished"
    if error := task.exception():
        return type(error).__name__
    answers = [chain.answer for chain in task.result().chains]
    return "complete" if answers == [18] * EXPECTED_CHAIN_COUNT else "with a failed chain"


async def run_concurrent_votes(module, count, options):
    """Run `count` votes concurrently. Return the elapsed seconds and a summary of the outcomes."""
    start = time.perf_counter()
    tasks = [asyncio.create_task(ask_question(module, number)) for number in range(count)]
    await asyncio.wait(tasks, timeout=options.seconds)
    elapsed, outcomes = time.perf_counter() - start, Counter(map(classify_outcome, tasks))
    complete_count = outcomes.pop("complete", 0)
    failures = ", ".join(f"{number} {name}" for name, number in outcomes.most_common())
    return elapsed, (
        f"{complete_count} of {count} with {EXPECTED_CHAIN_COUNT} correct chains, "
        f"failures: {failures or 'none'}"
    )


def format_time_against_ideal(elapsed, stats, max_concurrent, delay):
    requests = len(stats["start_times"])
    ideal = max(math.ceil(requests / max_concurrent), 1) * delay
    return (
        f"{elapsed:.1f} s, {elapsed / ideal:.2f}x the ideal {ideal:g} s "
        f"({requests} requests, limit {max_concurrent}, peak {stats['peak_in_flight']} in flight)"
    )


async def measure_concurrent_votes(server, options, stock=False):
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_OPEN_FILES, hard_limit))
    module = tt.SelfConsistency(dspy.ChainOfThought(SIGNATURE) if stock else SIGNATURE)
    await warm_up(module)
    server.apply_settings(delay=1)
    monitor, initial_megabytes = LoopMonitor(), get_memory_megabytes("VmRSS")
    monitor_task = asyncio.create_task(monitor.run())
    elapsed, outcomes = await run_concurrent_votes(module, options.votes, options)
    monitor_task.cancel()
    return (
        f"{format_time_against_ideal(elapsed, server.get_stats(), options.max_concurrent, 1)}; "
        f"peak threads {monitor.peak_thread_count}; "
        f"peak RSS {get_memory_megabytes('VmHWM'):.0f} MB, from {initial_megabytes:.0f}; "
        f"longest stall {1000 * monitor.max_stall_seconds:.0f} ms; {outcomes}"
    )


async def measure_saturated_server(server, options):
    module = tt.SelfConsistency(SIGNATURE)
    await warm_up(module)
    server.apply_settings(delay=0.5, max_in_flight=SERVER_SLOTS)
    elapsed, outcomes = await run_concurrent_votes(module, options.limited_votes, options)
    stats, max_concurrent = server.get_stats(), min(SERVER_SLOTS, options.max_concurrent)
    timing = format_time_against_ideal(elapsed, stats, max_concurrent, 0.5)
    return f"{outcomes}; {stats['rejected_count']} 429s; {timing}"


async def measure_cancellation(server, options):
    module, delay = tt.SelfConsistency(SIGNATURE), options.slow_reply
    await warm_up(module)
    server.apply_settings(delay=delay)
    tasks = [
        asyncio.create_task(ask_question(module, number))
        for number in range(options.cancelled_votes)
    ]
    # Cancel once no more requests arrive, and well before the first reply.
    in_flight, deadline = 0, time.time() + delay / 2
    while time.time() < deadline:
        await asyncio.sleep(0.5)
        previous_in_flight, in_flight = in_flight, server.get_stats()["in_flight"]
        if in_flight == previous_in_flight > 0:
            break
    cancel_time = time.time()
    for task in tasks:
        task.cancel()
    while server.get_stats()["in_flight"] and time.time() < cancel_time + delay + 1:
        await asyncio.sleep(0.1)
    await asyncio.sleep(2)  # for retries and queued requests to arrive
    stats = server.get_stats()
    late_count, disconnect_times = (
        sum(start > cancel_time for start in stats["start_times"]),
        stats["disconnect_times"],
    )
    if open_count := len(stats["start_times"]) - len(disconnect_times):
        disconnect_summary = f"{open_count} left open for their {delay:g} s replies"
    else:
        close_seconds = max(disconnect_times, default=cancel_time) - cancel_time
        disconnect_summary = f"all closed after {close_seconds:.3f} s"
    return (
        f"{len(tasks)} votes with {in_flight} requests in flight; {disconnect_summary}; "
        f"{late_count} started after the cancel"
    )


async def measure_memory_growth(server, options):
    module = tt.SelfConsistency(SIGNATURE, weight="delta")
    await warm_up(module)
    server.apply_settings(tokens=300)
    first, last, rss_by_call = options.calls // 4, options.calls, {}
    async with asyncio.timeout(options.seconds):
        for index in range(1, last + 1):
            await ask_question(module, index)
            if index in (first, last):
                gc.collect()
                rss_by_call[index] = get_memory_megabytes("VmRSS")
    growth = rss_by_call[last] - rss_by_call[first]
    return (
        f"RSS grew {growth:.1f} MB between calls {first} and {last} "
        f"({1024 * growth / (last - first):.0f} kB per call), to {rss_by_call[last]:.0f} MB"
    )


SCENARIOS = {
    "crowd": measure_concurrent_votes,
    "crowd-stock": partial(measure_concurrent_votes, stock=True),
    "full-server": measure_saturated_server,
    "cancel": measure_cancellation,
    "memory": measure_memory_growth,
}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add_argument = parser.add_argument
    add_argument("scenarios", nargs="*", help=f"of {', '.join(SCENARIOS)}; all by default")
    add_argument("--max-concurrent", type=int, default=256, help="the client's concurrency limit")
    add_argument("--votes", type=int, default=1000, help="in crowd and crowd-stock")
    add_argument("--limited-votes", type=int, default=40, help="in full-server")
    add_argument("--cancelled-votes", type=int, default=100, help="in cancel")
    add_argument("--slow-reply", type=float, default=30, help="seconds per reply in cancel")
    add_argument(
        "--calls", type=int, default=400, help="in memory, which measures the last three quarters"
    )
    add_argument("--seconds", type=float, default=300, help="the time limit of each scenario")
    add_argument("--client", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.scenarios) - SCENARIOS.keys():
        parser.error(f"unknown scenario: {', '.join(sorted(unknown))}")
    if options.calls < 4:
        parser.error("--calls must be at least 4")
    return options


async def run_client(name, address, options):
    url = f"http://{address}/v1"
    lm = tt.load_lm("hosted_vllm/m", api_base=url, max_concurrent=options.max_concurrent)
    with dspy.context(lm=lm):
        print(f"{name}: {await SCENARIOS[name](ServerControl(address), options)}", flush=True)


def run_scenario(name, options):
    """Run the scenario `name` in new processes, and return whether its client succeeded."""
    server_command = [sys.executable, "-m", "benchmarks.load_server"]
    with (
        tempfile.TemporaryDirectory() as cache_directory,
        subprocess.Popen(server_command, stdout=subprocess.PIPE, text=True) as server,
    ):
        try:
            address = server.stdout.readline().strip()
            if not address:
                sys.exit("The server did not start.")
            client_command = [sys.executable, "-m", "benchmarks.load", *sys.argv[1:]]
            subprocess.run(
                [*client_command, "--client", name, address],
                env={
                    **os.environ,
                    "DSPY_CACHEDIR": cache_directory,
                    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
                },
                timeout=options.seconds + 60,  # with time to start and to stop
                check=True,
            )
        except subprocess.SubprocessError as error:
            print(f"{name}: the client failed ({type(error).__name__})", flush=True)
            return False
        finally:
            server.kill()
    return True


def main():
    options = parse_options()
    if options.client:
        asyncio.run(run_client(*options.client, options))
        return
    print("Each scenario makes one warm-up call first, which is not measured.", flush=True)
    successes = [run_scenario(name, options) for name in options.scenarios or SCENARIOS]
    sys.exit(not all(successes))


if __name__ == "__main__":
    main()
