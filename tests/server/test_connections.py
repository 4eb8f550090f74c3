"""More connections than the process may have files, and connections that send no request."""

import asyncio
import json
import socket
import subprocess
import sys
import time
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

from specserve.deploy import replica_listener
from specserve.server import service
from specserve.server.http.connections import MAX_HEAD_BYTES, MAX_OPEN_FILES, MAX_PIPELINED, raise_open_files_limit
from tests.support.engines import Rig
from tests.support.local_service import LocalService
from tests.support.servers import running_server, wait_until

OPEN_FILES, CONNECTIONS = 1024, 1100
HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"


def completion(**fields):
    body = json.dumps({"prompt": [5], "ignore_eos": True, "stream": True} | fields)
    return f"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


@pytest.fixture(scope="module")
def limited(endless):
    raise_open_files_limit()
    launcher = ["sh", "-c", f'ulimit -n {OPEN_FILES} && exec "$@"', "sh"]
    with running_server(
        endless, "--max-model-len", 8192, "--client-timeout", 3, launcher=launcher, is_forked=False
    ) as server:
        yield server
        assert "Traceback" not in server.log()


def connect(server, sent=b""):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=30)
    connection.sendall(sent)
    return connection


def read_to_the_end(connection):
    with connection, connection.makefile("rb") as answer:
        return answer.read()


def test_the_soft_limit_on_open_files_is_raised():
    code = (
        "from resource import *; from specserve.server.http.connections import raise_open_files_limit;"
        "setrlimit(RLIMIT_NOFILE, (256, 2000)); print(raise_open_files_limit(), *getrlimit(RLIMIT_NOFILE))"
    )
    assert MAX_OPEN_FILES > 2000
    assert subprocess.check_output([sys.executable, "-c", code]).split() == [b"2000"] * 3


def test_idle_connections_make_room_for_a_request_and_all_hear_why_they_are_closed(limited):
    idle = [connect(limited, b"GET /hea" * (number % 2)) for number in range(CONNECTIONS)]
    # On a new connection: one that a client has kept alive is the oldest idle one, and the first to be closed.
    with connect(limited, completion(max_tokens=1)) as fresh:
        assert fresh.recv(1000).startswith(b"HTTP/1.1 200")
    statuses = Counter(read_to_the_end(connection).split()[1] for connection in idle)
    assert statuses.keys() == {b"408", b"429"}
    assert statuses[b"429"] >= CONNECTIONS - OPEN_FILES


def test_streams_beyond_the_limit_are_refused_and_probes_are_answered(limited):
    streams = [connect(limited, completion(max_tokens=8000)) for _ in range(CONNECTIONS)]
    refusal = read_to_the_end(streams.pop())
    assert refusal.startswith(b"HTTP/1.1 429") and b"too_many_connections" in refusal
    assert limited.health() == 200
    assert limited.metric("specserve:memory_bytes") > 0
    for connection in streams:
        connection.close()
    wait_until(limited.is_idle, 30)


def test_a_head_that_trickles_in_does_not_put_off_the_deadline(limited):
    connection, began = connect(limited, HEALTH), time.monotonic()
    assert connection.recv(1000).startswith(b"HTTP/1.1 200")
    connection.sendall(b"GET /health HTTP/1.1\r\nHost: ")
    with connection, pytest.raises(ConnectionError):
        while time.monotonic() < began + 20:
            connection.sendall(b"x")
            time.sleep(0.2)


def test_a_head_has_a_limit(limited):
    answer = read_to_the_end(connect(limited, b"GET /health HTTP/1.1\r\nX: " + b"x" * MAX_HEAD_BYTES))
    assert answer.startswith(b"HTTP/1.1 431")


def test_pipelined_requests_are_answered_up_to_a_limit(limited):
    last = HEALTH.replace(b"Host: x", b"Host: x\r\nConnection: close")
    assert read_to_the_end(connect(limited, HEALTH * (MAX_PIPELINED - 1) + last)).count(b" 200 ") == MAX_PIPELINED
    assert read_to_the_end(connect(limited, HEALTH * (MAX_PIPELINED + 1))).startswith(b"HTTP/1.1 400")


def test_hanging_up_cancels_a_stream_that_has_another_request_behind_it(limited):
    finished = limited.metric("request_success_total")
    with connect(limited, completion(max_tokens=8000, n=8) + HEALTH) as connection:
        assert connection.recv(1000).startswith(b"HTTP/1.1 200")
    wait_until(limited.is_idle, 30)
    assert limited.metric("request_success_total") == finished


def test_monitoring_goes_on_after_a_sample_fails(tiny, monkeypatch):
    def out_of_files(*_):
        raise OSError(24, "Too many open files")

    async def tick(seconds):
        if len(local.history.points) == 2:
            raise asyncio.CancelledError
        local.history.sample = next(samplers)

    local = LocalService(Rig(tiny))
    samplers = iter([out_of_files, local.history.sample, local.history.sample])
    monkeypatch.setattr(psutil, "Process", out_of_files)
    monkeypatch.setattr(service, "asyncio", SimpleNamespace(sleep=tick))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(local.keep_history())
    assert b"specserve:memory_bytes" in local.render_metrics()


def test_the_listener_for_replicas_waits_when_it_is_out_of_files(monkeypatch):
    def accept():
        calls.append("accept")
        raise OSError(24, "Too many open files") if len(calls) < 4 else KeyboardInterrupt

    calls = []
    monkeypatch.setattr(replica_listener, "time", SimpleNamespace(sleep=lambda seconds: calls.append("sleep")))
    with pytest.raises(KeyboardInterrupt):
        replica_listener.ReplicaListener._accept(SimpleNamespace(_listener=SimpleNamespace(accept=accept), _greet=None))
    assert calls == ["accept", "sleep", "accept", "sleep", "accept"]
