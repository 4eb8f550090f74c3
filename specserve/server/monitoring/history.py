"""The last five minutes, a point a second, for the dashboard and the log."""

import time
from collections import deque
from collections.abc import Iterable, Sequence
from heapq import nsmallest
from typing import Any, NamedTuple

from specserve.engine.messages import Stats
from specserve.server.engine_client.request_state import RequestState
from specserve.server.http.gateway import HUNG_UP, Exchange

POINTS = 300
_RATE_POINTS = 10  # that a rate is taken over
_WINDOW = 60  # seconds that percentiles and error rates are taken over
_MOST_REQUESTS, _SLOWEST = 8192, 10


class _Ended(NamedTuple):
    time: float
    summary: dict[str, Any]


def percentile(values: Sequence[float], share: float) -> float | None:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))] if values else None


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if whole else None


class History:
    def __init__(self) -> None:
        self.points = deque[dict[str, float | None]](maxlen=POINTS)
        self.open_exchanges: set[Exchange] = set()
        self._stats = deque([(time.monotonic(), Stats())], _RATE_POINTS + 1)
        # Apart, so that a flood of refusals cannot push out the requests that ran.
        self._ran, self._statuses = deque[_Ended](maxlen=_MOST_REQUESTS), deque([[0, 0, 0, 0]], _WINDOW)

    def record(self, exchange: Exchange) -> None:
        is_clients_fault = 400 <= exchange.status < 500 and exchange.status not in (429, HUNG_UP)
        for place, counts in enumerate((True, exchange.status >= 500, exchange.status == 429, is_clients_fault)):
            self._statuses[-1][place] += counts
        if exchange.request_state:
            self._ran.append(_Ended(exchange.ended, exchange.summary()))

    def sample(self, stats: Stats, live: Iterable[RequestState], memory_bytes: int) -> None:
        now, (then, before) = time.monotonic(), self._stats[0]
        self._stats.append((now, stats))
        ended = [summary for at, summary in self._ran if at > now - _WINDOW]
        answered = [one for one in ended if one["status"] == 200]
        request_states = list(live)
        queue = [one["queue_seconds"] for one in ended] + [(one.started or now) - one.queued for one in request_states]
        ttft = [one["ttft_seconds"] for one in answered]
        ttft += [one.first_token - one.arrived for one in request_states if one.first_token]
        requests, failed, refused, bad = map(sum, zip(*self._statuses, strict=True))
        self._statuses.append([0, 0, 0, 0])
        self.points.append(
            {
                "time": time.time(),
                "tokens_per_second": (stats.generated_tokens - before.generated_tokens) / (now - then),
                "prompt_tokens_per_second": (stats.prompt_tokens - before.prompt_tokens) / (now - then),
                "ttft_p50": percentile(ttft, 0.5),
                "ttft_p99": percentile(ttft, 0.99),
                "latency_p50": percentile([one["seconds"] for one in answered], 0.5),
                "latency_p99": percentile([one["seconds"] for one in answered], 0.99),
                "queue_p50": percentile(queue, 0.5),
                "queue_p99": percentile(queue, 0.99),
                "error_rate": _ratio(failed, requests),
                "refusal_rate": _ratio(refused, requests),
                "client_error_rate": _ratio(bad, requests),
                "running": stats.running,
                "waiting": stats.waiting,
                "kv_usage": stats.kv_usage,
                "busy": min(1.0, (stats.busy_seconds - before.busy_seconds) / (now - then)),
                "memory_bytes": memory_bytes,
                "acceptance": _ratio(
                    stats.accepted_tokens - before.accepted_tokens, stats.draft_tokens - before.draft_tokens
                ),
            }
        )

    def slowest(self) -> list[dict[str, Any]]:
        """Those that are still open have no status."""
        recent = [summary for at, summary in self._ran if at > time.monotonic() - POINTS]
        oldest = nsmallest(
            _SLOWEST, (one for one in self.open_exchanges if one.request_state), key=lambda one: one.arrived
        )
        recent += [one.summary() | {"status": None} for one in oldest]
        return sorted(recent, key=lambda summary: -summary["seconds"])[:_SLOWEST]
