"""`thinktwice serve` against `its-iaas`, on one scripted model, at three samples per request.

pip install '.[serve]' 'its-hub[iaas]' psutil
python -m benchmarks.endpoint [SECONDS_PER_REPLY]
"""

import asyncio
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

import aiohttp
import psutil

from benchmarks.harness import start_process

CLIENT_COUNT, REQUESTS_PER_CLIENT, SINGLE_CLIENT_REQUESTS = 200, 5, 60
MESSAGES = [{"role": "user", "content": "Ann has 6 bags of 3 pears. How many pears?"}]


async def time_request(session, address, model):
    """Return the request's latency in seconds, or None if it failed."""
    start, body = time.perf_counter(), {"model": model, "messages": MESSAGES}
    with suppress(aiohttp.ClientError):
        async with session.post(f"{address}/chat/completions", json=body) as reply:
            if reply.status == 200:
                text = (await reply.json())["choices"][0]["message"]["content"]
                return time.perf_counter() - start if "answer is 18" in text else None
    return None


async def run_client(session, address, model, request_count):
    return [await time_request(session, address, model) for _ in range(request_count)]


def get_cpu_seconds(process):
    times = psutil.Process(process.pid).cpu_times()
    return times.user + times.system


async def measure_server(session, upstream, delay, name, process, address, model):
    await session.post(f"{upstream}/settings", json={"delay": 0})
    median_latency = median(await run_client(session, address, model, SINGLE_CLIENT_REQUESTS))
    await session.post(f"{upstream}/settings", json={"delay": delay})
    start, start_cpu_seconds = time.perf_counter(), get_cpu_seconds(process)
    latencies_by_client = await asyncio.gather(
        *(run_client(session, address, model, REQUESTS_PER_CLIENT) for _ in range(CLIENT_COUNT))
    )
    request_count = CLIENT_COUNT * REQUESTS_PER_CLIENT
    rate = request_count / (time.perf_counter() - start)
    cpu_seconds = get_cpu_seconds(process) - start_cpu_seconds
    stats = await (await session.get(f"{upstream}/stats")).json()
    sample_count = len(stats["start_times"])
    failure_count = sum(latencies.count(None) for latencies in latencies_by_client)
    print(
        f"| {name} | {rate:.0f} | {failure_count} | "
        f"{sample_count / request_count:.1f} | {cpu_seconds / request_count * 1000:.1f} | "
        f"{median_latency * 1000:.1f} |"
    )


async def compare_servers(upstream, its_iaas_url, servers, delay):
    """`servers` has the name, the process, the base URL and the model name of each server."""
    settings = {"endpoint": f"{upstream}/v1", "api_key": "none", "model": "m", "budget": 3}
    settings |= {"alg": "self-consistency", "regex_patterns": [r"answer is (\d+)"]}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        for _ in range(100):  # poll until its-iaas has started
            with suppress(aiohttp.ClientConnectorError):
                (await session.post(f"{its_iaas_url}/configure", json=settings)).raise_for_status()
                break
            await asyncio.sleep(0.3)
        print(
            "| server | requests per second | failed | samples per request "
            "| CPU per request, ms | one client, ms |"
        )
        for server in servers:
            await measure_server(session, upstream, delay, *server)


def main(delay="0.2"):
    python, pipe_output = (sys.executable, "-m"), {"stdout": subprocess.PIPE}
    with ExitStack() as stack:
        model_process = start_process(stack, *python, "benchmarks.load_server", **pipe_output)
        upstream = f"http://{model_process.stdout.readline().strip()}"
        thinktwice_process = start_process(
            stack,
            *python,
            "thinktwice",
            "serve",
            "--port=0",
            "--model=m",
            f"--api-base={upstream}",
            stderr=subprocess.DEVNULL,
            **pipe_output,
        )
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        its_iaas_path = Path(sys.executable).with_name("its-iaas")
        discard_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        its_iaas_process = start_process(
            stack, its_iaas_path, "--host=127.0.0.1", f"--port={port}", **discard_output
        )
        its_iaas_url = f"http://127.0.0.1:{port}"
        address = thinktwice_process.stdout.readline().split()[-1]
        servers = [
            ("the model itself", model_process, f"{upstream}/v1", "m"),
            ("thinktwice", thinktwice_process, address, "self-consistency"),
            ("its-iaas", its_iaas_process, f"{its_iaas_url}/v1", "m"),
        ]
        asyncio.run(compare_servers(upstream, its_iaas_url, servers, float(delay)))


if __name__ == "__main__":
    main(*sys.argv[1:])
