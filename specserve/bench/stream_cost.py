"""The CPU time that a streamed token costs each server process: `python -m specserve.bench.stream_cost`.

Each run starts a server with a tiny random model, and reads many streams from it over loopback. Give `--server` more
than once to compare builds, which then take turns.
"""

import argparse
import json
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection
from importlib import resources
from selectors import EVENT_READ, DefaultSelector
from statistics import median
from typing import Any, NamedTuple

import psutil

# With a real vocabulary, the output head would take most of the time. Without a tokenizer, tokens are bytes.
_TINY_VOCABULARY = '{"vocab_size": 320}'
_ROUTES = {"chat": "/v1/chat/completions", "completions": "/v1/completions"}
_STREAM_END = b"data: [DONE]\n\n\r\n0\r\n\r\n"
_WARM_UP_TOKENS = 16
_SECONDS_OF_SILENCE = 120
_SECONDS_BETWEEN_READS = 0.1


class Server(NamedTuple):
    port: int
    process: psutil.Process


class Cost(NamedTuple):
    """CPU microseconds for each token, in user and kernel mode together."""

    api: float
    engine: float  # every process but the API process
    total: float
    tokens_per_second: float
    tokens_per_chunk: float  # above 1 if tokens were drafted or had no text, or the API process fell behind


def _is_healthy(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


@contextmanager
def running_server(executable: str, arguments: list[str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*shlex.split(executable), "serve", *arguments, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
        try:
            while not _is_healthy(port):
                if process.poll() is not None:
                    raise SystemExit(f"the server did not start: {shlex.join(command)}")
                time.sleep(0.2)
            yield Server(port, psutil.Process(process.pid))
        finally:
            process.terminate()


def _request(route: str, number: int, tokens: int) -> bytes:
    text = f"Tell story number {number}."
    body: dict[str, Any] = {"messages": [{"role": "user", "content": text}]} if route == "chat" else {"prompt": text}
    content = json.dumps(body | {"max_tokens": tokens, "ignore_eos": True, "temperature": 0, "stream": True})
    head = f"POST {_ROUTES[route]} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n{content}".encode()


def _read_streams(port: int, requests: list[bytes]) -> list[bytearray]:
    """It reads in rounds, and parses nothing while the streams run.

    A client that waited on its sockets would be woken on the server's core by every write. The server would pay for
    that switch, which a client on another machine does not cause.
    """
    replies = [bytearray() for _ in requests]
    with DefaultSelector() as selector, ExitStack() as connections:
        for request, reply in zip(requests, replies, strict=True):
            connection = connections.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(request)
            selector.register(connection, EVENT_READ, (connection, reply))
        while selector.get_map():
            time.sleep(_SECONDS_BETWEEN_READS)
            ready = selector.select(_SECONDS_OF_SILENCE)
            if not ready:
                raise SystemExit(f"the server sent nothing for {_SECONDS_OF_SILENCE} seconds")
            for key, _ in ready:
                connection, reply = key.data
                if data := connection.recv(1 << 18):
                    reply += data
                else:
                    selector.unregister(connection)
    for reply in replies:
        if not (reply.endswith(_STREAM_END) and b'"finish_reason":"length"' in reply):
            raise SystemExit(f"a stream did not run to its length: {bytes(reply[-300:])!r}")
    return replies


def _cpu_seconds(server: Server) -> dict[int, float]:
    seconds = {}
    for process in (server.process, *server.process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            seconds[process.pid] = times.user + times.system
    return seconds


def measure(server: Server, route: str, streams: int, tokens: int) -> Cost:
    """All that the requests cost is counted, from accepting the connections to closing them."""
    _read_streams(server.port, [_request(route, number, min(tokens, _WARM_UP_TOKENS)) for number in range(streams)])
    requests = [_request(route, streams + number, tokens) for number in range(streams)]
    before, began = _cpu_seconds(server), time.perf_counter()
    replies = _read_streams(server.port, requests)
    seconds, after = time.perf_counter() - began, _cpu_seconds(server)
    num_tokens, num_chunks = streams * tokens, sum(reply.count(b"\ndata: {") for reply in replies)
    micros = {pid: (used - before.get(pid, 0.0)) * 1e6 / num_tokens for pid, used in after.items()}
    api, total = micros[server.process.pid], sum(micros.values())
    return Cost(api, total - api, total, num_tokens / seconds, num_tokens / num_chunks)


def _row(executable: str, route: str, run: str, cost: Cost) -> str:
    figures = f"{cost.api:.1f} | {cost.engine:.1f} | {cost.total:.1f} | {cost.tokens_per_second:.0f}"
    return f"| {executable} | {route} | {run} | {figures} | {cost.tokens_per_chunk:.2f} |"


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed to `specserve serve`.")
    parser.add_argument("--server", action="append", help="a `specserve` executable; by default, this build")
    parser.add_argument("--routes", nargs="+", choices=_ROUTES, default=list(_ROUTES))
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512, help="in each stream")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--model", default=str(resources.files("specserve") / "configs/shapes/tiny"))
    parser.add_argument("--hf-overrides", default=_TINY_VOCABULARY)
    given, others = parser.parse_known_args(arguments)
    executables = given.server or [shlex.join([sys.executable, "-P", "-m", "specserve"])]
    # A random model repeats itself, so lookup would put many tokens into each chunk.
    flags = [given.model, "--load-format", "dummy", "--hf-overrides", given.hf_overrides, "--spec-method", "none"]
    flags += ["--max-num-seqs", str(given.streams), *others]

    print("| Server | Route | Run | API, us | Engine, us | Total, us | Tokens/s | Tokens a chunk |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    costs: dict[tuple[str, str], list[Cost]] = {}
    for run in range(given.runs):
        for executable in executables:
            with running_server(executable, flags) as server:
                for route in given.routes:
                    cost = measure(server, route, given.streams, given.tokens)
                    costs.setdefault((executable, route), []).append(cost)
                    print(_row(executable, route, str(run + 1), cost), flush=True)
    for (executable, route), runs in costs.items():
        print(_row(executable, route, "median", Cost(*map(median, zip(*runs, strict=True)))))


if __name__ == "__main__":
    main()
