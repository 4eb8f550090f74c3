"""What one heavy request, or a flood of connections, does to others: `python -m specserve.bench.isolation_table`.

Each row starts a server of its own, with a tiny random model and at most 1,024 open files.
"""

import argparse
import asyncio
import json
import resource
import socket
import subprocess
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from importlib import resources
from itertools import pairwise
from typing import NamedTuple

import psutil

from specserve.bench.heavy_requests import HEAVY_REQUESTS, Body

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
_OPEN_FILES, _CONNECTIONS = 1024, 5000
_FLOODS = ("idle-connections", "streaming-connections")
# Every token of it has text, so each step sends a chunk.
_STREAM = {"prompt": "Hi", "max_tokens": 100_000, "logit_bias": {"260": 100}, "max_spec_tokens": 0, "stream": True}


class Server(NamedTuple):
    port: int
    process: psutil.Process

    def resident_bytes(self) -> int:
        total = 0
        for process in (self.process, *self.process.children(recursive=True)):
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total


def _request(route: str, body: Body, key: str = "heavy") -> bytes:
    content = json.dumps(body, separators=(",", ":"))
    head = f"POST {route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {key}\r\nConnection: close\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode()


async def _send(server: Server, request: bytes, arrivals: list[float] | None = None) -> int:
    """Reads the whole answer, and returns its status, or 0 if there is none."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    status = 0
    try:
        writer.write(request)
        with suppress(ConnectionError):
            while data := await reader.read(1 << 16):
                status = status or int(data.split()[1])
                if arrivals is not None:
                    arrivals.append(time.perf_counter())
        return status
    finally:
        writer.close()


@asynccontextmanager
async def running_server() -> AsyncIterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    model = resources.files("specserve") / "configs/shapes/tiny"
    command = ["sh", "-c", f'ulimit -n {_OPEN_FILES} && exec "$@"', "sh", sys.executable, "-m", "specserve", "serve"]
    command += [str(model), "--load-format", "dummy", "--tokenizer", _TOKENIZER, "--port", str(port)]
    command += ["--kv-cache-memory-bytes", "48M"]  # its pages count as added memory when they are first used
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            server, status = Server(port, psutil.Process(process.pid)), 0
            # With a grammar, since the first one builds an index of the vocabulary that all later ones use.
            warm_up = _request("/v1/completions", {"prompt": "Hi", "guided_regex": "a"})
            while status != 200:
                if process.poll() is not None:
                    raise SystemExit(f"the server did not start: {' '.join(command[4:])}")
                await asyncio.sleep(0.5)
                with suppress(ConnectionError):
                    status = await _send(server, warm_up)
            yield server
        finally:
            process.terminate()


async def beside_a_stream(server: Server, name: str, seconds: float) -> str:
    request, arrivals = _request(*HEAVY_REQUESTS[name]()), list[float]()
    stream = asyncio.create_task(_send(server, _request("/v1/completions", _STREAM, "stream"), arrivals))
    while len(arrivals) < 200:  # past the length at which the scheduler stops favouring a reply
        await asyncio.sleep(0.05)
    before = peak = server.resident_bytes()
    first, began = len(arrivals) - 1, time.perf_counter()
    heavy = asyncio.create_task(_send(server, request))
    while not heavy.done() and time.perf_counter() < began + seconds:
        peak = max(peak, server.resident_bytes())
        await asyncio.wait([heavy], timeout=0.05)
    outcome = f"{heavy.result()} in {time.perf_counter() - began:.1f} s" if heavy.done() else "hung up"
    heavy.cancel()
    await asyncio.sleep(1)  # cancelling a call and freeing its memory count too
    times = [*arrivals[first:], time.perf_counter()]
    stream.cancel()
    pause = max(later - earlier for earlier, later in pairwise(times))
    return f"| {name} | {len(request) / 1e6:.1f} | {outcome} | {pause * 1e3:.0f} | {(peak - before) / 1e6:.0f} |"


async def flood(server: Server, is_idle: bool) -> str:
    async def timed(request: bytes) -> tuple[int, float]:
        began = time.perf_counter()
        return await _send(server, request), time.perf_counter() - began

    short = _request("/v1/completions", _STREAM | {"max_tokens": 200})
    tasks = [asyncio.create_task(timed(b"" if is_idle else short)) for _ in range(_CONNECTIONS)]
    await asyncio.sleep(0)
    newcomer, newcomer_seconds = await timed(short)
    results = await asyncio.gather(*tasks)
    statuses = ", ".join(f"{count} x {status}" for status, count in sorted(Counter(s for s, _ in results).items()))
    slowest = max((seconds for status, seconds in results if status == 429), default=0)
    after, _ = await timed(short)
    kind = "idle" if is_idle else "streaming"
    return f"| {kind} | {statuses} | {slowest:.1f} | {newcomer} in {newcomer_seconds:.1f} s | {after} |"


async def _print_tables(names: list[str], seconds: float) -> None:
    print("| Request | Body, MB | Outcome | Longest pause of a stream, ms | Added memory, MB |\n|---|--:|---|--:|--:|")
    for name in [name for name in names if name in HEAVY_REQUESTS]:
        async with running_server() as server:
            print(await beside_a_stream(server, name, seconds), flush=True)
    print(f"\n| {_CONNECTIONS} connections | Statuses | Slowest 429, s | A request behind them | One afterwards |")
    print("|---|---|--:|---|---|")
    for name in [name for name in names if name in _FLOODS]:
        async with running_server() as server:
            print(await flood(server, is_idle=name == _FLOODS[0]), flush=True)


def main(arguments: list[str] | None = None) -> None:
    parser, rows = argparse.ArgumentParser(description=__doc__), [*HEAVY_REQUESTS, *_FLOODS]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--seconds", type=float, default=15, help="after which a heavy request's client hangs up")
    given = parser.parse_args(arguments)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 2 * _CONNECTIONS), most))
    asyncio.run(_print_tables(given.rows, given.seconds))


if __name__ == "__main__":
    main()
