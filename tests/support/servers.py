"""`specserve serve` as a real process on a loopback port."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import openai
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.fork_server import ForkedProcess

MODEL_NAME = "served"


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.04)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    def __init__(self, arguments, log, command, launcher, is_forked):
        self.port, self._log = free_port(), log
        self.url = f"http://127.0.0.1:{self.port}"
        name = [] if "--served-model-name" in arguments else ["--served-model-name", MODEL_NAME]
        named = [*name, "--threads", 1] if command == "serve" else []
        command = [*launcher, sys.executable, "-m", "specserve", command, "--port", self.port, *named]
        start = ForkedProcess if is_forked else partial(subprocess.Popen, process_group=0)
        self.process = start([*map(str, [*command, *arguments])], stdout=log, stderr=log)
        self.http = httpx.Client(base_url=self.url, timeout=120, headers={"Authorization": "Bearer unused"})
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    def log(self):
        return Path(self._log.name).read_text()

    def health(self):
        assert self.process.poll() is None, self.log()
        try:
            return self.http.get("/health").status_code
        except httpx.TransportError:
            return None

    def processes(self, module):
        """Those that it has started, by the last part of their module's name."""
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess, ProcessLookupError):
                names = [process.name(), *(word.rpartition(".")[2] for word in process.cmdline())]
                found += [process] * (module in names and os.getpgid(process.pid) == self.process.pid)
        return found

    def engine_process(self):
        """None between one engine and the next."""
        return next(iter(self.processes("engine_process")), None)

    def samples(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name):
        values = [sample.value for sample in self.samples() if sample.name in (name, f"vllm:{name}")]
        assert values, f"no metric {name}"
        return sum(values)

    def is_idle(self):
        return not any(map(self.metric, ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")))


@contextmanager
def running_server(*arguments, wait=True, command="serve", launcher=(), is_forked=True):
    """Without `is_forked` it starts as it does for users, with its own imports and its own children."""
    with tempfile.NamedTemporaryFile() as log:
        server = Server(arguments, log, command, launcher, is_forked)
        try:
            if wait:
                wait_until(lambda: server.health() == 200)
            yield server
        finally:
            server.http.close()
            server.client.close()
            server.process.terminate()
            server.process.wait(30)


def drafted_at_4_bits(model):
    """Flags for a drafter that is mostly right, but not always."""
    return ["--speculative-config", json.dumps({"model": model, "quantization": "rtn"}), "--spec-tokens", 4]
