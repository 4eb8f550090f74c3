"""Any OpenAI-compatible server, through its streamed routes."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from specserve.bench.measurements import BenchError, Run, Speculation, Timing
from specserve.bench.prompt_file import Messages
from specserve.bench.workloads import Workload
from specserve.errors import ConfigError

_SILENCE_LIMIT_SECONDS = 1800
_ACCEPTED = re.compile(r"^\w+:spec_decode_num_accepted_tokens_total(?:\{.*\})? (\S+)$", re.MULTILINE)
_BY_DRAFTER = r'(?m)^specserve:%s_tokens_total\{drafter="(\w+)",.*,position="(\d+)"\} (\S+)$'
_SECONDS = r"(?m)^specserve:%s_seconds_total\{.*\} (\S+)$"


class RefusedError(BenchError):
    """The server is too busy, and has said so."""


class HttpTarget:
    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        if not url.lower().startswith(("http://", "https://")):
            raise ConfigError(f"the URL must start with http:// or https://, got {url!r}")
        self._root = url.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self._headers = {"Content-Type": "application/json"} | (
            {"Authorization": f"Bearer {api_key}"} if api_key else {}
        )
        if model is None:
            with self._open("/v1/models") as response:
                model = json.load(response)["data"][0]["id"]
        self._model = model
        self.name = f"{model} at {self._root}"

    def run(self, workload: Workload) -> Run:
        before = self._metrics()
        pool = ThreadPoolExecutor(workload.concurrency)
        try:
            timings = list(pool.map(lambda messages: self._chat(messages, workload), workload.prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        after = self._metrics()
        accepted = round(_total(_ACCEPTED, after) - _total(_ACCEPTED, before)) if _ACCEPTED.search(after) else None
        return Run(timings, accepted, _speculation(after).since(_speculation(before)))

    def forget_prefixes(self) -> bool:
        try:
            with self._open("/reset_prefix_cache", {}):
                return True
        except BenchError:
            return False

    def context(self) -> int | None:
        """The model's longest prompt plus reply, if the server tells."""
        with self._open("/v1/models") as response:
            lengths = {card["id"]: card.get("max_model_len") for card in json.load(response)["data"]}
        return lengths.get(self._model)

    def _metrics(self) -> str:
        try:
            with self._open("/metrics") as response:
                return response.read().decode()
        except BenchError:
            return ""

    def _chat(self, messages: Messages, workload: Workload) -> Timing:
        body = {
            "messages": messages,
            "max_tokens": workload.max_tokens,
            "temperature": workload.temperature,
        } | ({"ignore_eos": True} if workload.ignore_eos else {})
        if workload.max_spec_tokens is not None:
            body["max_spec_tokens"] = workload.max_spec_tokens
        return self.stream("/v1/chat/completions", body, Timing(time.perf_counter()))

    def stream(self, path: str, body: dict[str, Any], timing: Timing) -> Timing:
        streamed, usage = {"model": self._model, "stream": True, "stream_options": {"include_usage": True}}, None
        with self._open(path, body | streamed) as response:
            for line in response:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                chunk = json.loads(line[5:])
                if "error" in chunk:
                    raise BenchError(f"{self._root} failed in mid-stream: {chunk['error']}")
                if not timing.first_token and any(map(_has_output, chunk.get("choices") or ())):
                    timing.first_token = time.perf_counter()
                usage = chunk.get("usage") or usage
            timing.finished = time.perf_counter()
            if usage is None:
                raise BenchError(f"{self._root} ended a stream without usage, so its tokens cannot be counted")
            timing.prompt_tokens, timing.output_tokens = usage["prompt_tokens"], usage["completion_tokens"]
            timing.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        timing.first_token = timing.first_token or timing.finished
        return timing

    @contextmanager
    def _open(self, path: str, body: dict[str, Any] | None = None) -> Iterator[HTTPResponse]:
        url = self._root + path
        try:
            request = Request(url, None if body is None else json.dumps(body).encode(), self._headers)
            with urlopen(request, timeout=_SILENCE_LIMIT_SECONDS) as response:
                yield response
        except HTTPError as error:
            kind = RefusedError if error.code in (429, 503) else BenchError
            raise kind(f"{url} answered {error.code}: {error.read(500).decode(errors='replace')}") from error
        except (OSError, HTTPException) as error:
            raise BenchError(f"cannot talk to {url}: {error}") from error
        except (ValueError, LookupError, TypeError) as error:
            raise BenchError(f"{url} did not answer as OpenAI's API does: {error!r}") from error


def _total(pattern: str | re.Pattern[str], metrics: str) -> float:
    return sum(map(float, re.findall(pattern, metrics)))


def _speculation(metrics: str) -> Speculation:
    drafted, accepted = (
        Counter({(name, int(depth)): round(float(n)) for name, depth, n in re.findall(_BY_DRAFTER % kind, metrics)})
        for kind in ("drafted", "accepted")
    )
    return Speculation(drafted, accepted, *(_total(_SECONDS % kind, metrics) for kind in ("decode", "plain_decode")))


def _has_output(choice: dict[str, Any]) -> bool:
    """Many servers send the role at once, long before the first token."""
    return bool(choice.get("text")) or any(value for key, value in (choice.get("delta") or {}).items() if key != "role")
