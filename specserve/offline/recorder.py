"""Keeps the metrics of an `LLM`, which has no server to do that."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from specserve.engine import vllm_metrics
from specserve.engine.messages import Request, Stats, Update
from specserve.offline.metrics import Counter, Gauge, Histogram, Metric, Vector


@dataclass(slots=True)
class _Choice:
    first_update: float = 0.0
    last_update: float = 0.0
    num_tokens: int = 0


@dataclass(slots=True)
class _Progress:
    request: Request
    choices: list[_Choice]
    started: float = 0.0
    finished_lengths: list[int] = field(default_factory=list)


class MetricsRecorder:
    def __init__(self, model_name: str) -> None:
        self._labels = {"model_name": model_name, "engine": "0"}
        self._histograms = vllm_metrics.Histograms()
        self._finished = dict.fromkeys(("stop", "length"), 0)
        self._stats = Stats()
        self._arrived = 0.0
        self._progress: dict[str, _Progress] = {}

    def begin_call(self, requests: Sequence[Request]) -> None:
        self._arrived = time.monotonic()
        self._progress = {one.id: _Progress(one, [_Choice() for _ in range(one.params.n)]) for one in requests}

    def record_starts(self, request_ids: Collection[str]) -> None:
        for request_id in request_ids:
            self._progress[request_id].started = time.monotonic()

    def record_step(self, updates: Sequence[Update], stats: Stats) -> None:
        now = time.monotonic()
        self._histograms.record_steps(self._stats, stats)
        self._stats = stats
        for update in updates:
            progress = self._progress[update.request_id]
            choice = progress.choices[update.index]
            self._histograms.record_tokens(self._arrived, choice.last_update, now)
            choice.first_update, choice.last_update = choice.first_update or now, now
            choice.num_tokens += len(update.tokens)
            if update.finish_reason:
                self._finished[update.finish_reason] = self._finished.get(update.finish_reason, 0) + 1
                times = vllm_metrics.Times(self._arrived, self._arrived, progress.started, choice.first_update, now)
                self._histograms.record_choice(times, len(progress.request.prompt), choice.num_tokens)
                progress.finished_lengths.append(choice.num_tokens)
                if len(progress.finished_lengths) == len(progress.choices):
                    self._histograms.record_request(progress.request, progress.finished_lengths)
                    del self._progress[update.request_id]

    def snapshot(self, stats: Stats) -> list[Metric]:
        metrics: list[Metric] = [
            kind(f"vllm:{name}", dict(self._labels), getattr(stats, field_name))
            for kind, table in (
                (Gauge, vllm_metrics.GAUGES),
                (Counter, vllm_metrics.COUNTERS),
                (Vector, vllm_metrics.COUNTERS_BY_POSITION),
            )
            for name, (field_name, _) in table.items()
        ]
        for reason, count in self._finished.items():
            metrics.append(Counter("vllm:request_success", self._labels | {"finished_reason": reason}, count))
        for name, one in self._histograms.by_name.items():
            metrics.append(Histogram(f"vllm:{name}", dict(self._labels), one.count, one.sum, one.cumulative()))
        return metrics
