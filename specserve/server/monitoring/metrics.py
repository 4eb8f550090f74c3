"""Prometheus metrics, under vLLM's names so that existing dashboards and autoscalers keep working."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from prometheus_client import Counter
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specserve.engine import vllm_metrics
from specserve.engine.messages import EngineInfo, Stats, Update
from specserve.server.engine_client.request_state import ChoiceState, RequestState
from specserve.server.monitoring.drafter_history import DrafterHistory
from specserve.server.monitoring.histogram import histogram_family

_LABELS = ["model_name", "engine"]

# name: (family, field of Stats, help)
_OWN = {
    "kv_cache_fill": (GaugeMetricFamily, "kv_fill", "Share of the KV slots in use that hold a token."),
    "busy_seconds": (CounterMetricFamily, "busy_seconds", "Spent in steps."),
    "swapped_in_tokens": (CounterMetricFamily, "swapped_in_tokens", "Restored from the swap space."),
    "decode_seconds": (CounterMetricFamily, "decode_seconds", "Spent on drafting and verifying."),
    "plain_decode_seconds": (CounterMetricFamily, "plain_decode_seconds", "The same tokens, undrafted."),
    "speculation_gain": (GaugeMetricFamily, "gain", "Estimated speed over plain decoding, since the start."),
}


@dataclass(frozen=True)
class GateStatus:
    """On what grounds the model serves. Neither is set if the gate was not asked."""

    passed_plan: str | None = None
    override_reason: str | None = None


class Metrics(Collector):
    """Of one model. `engine` tells apart those of the same name."""

    def __init__(self, model_name: str, gate: GateStatus, engine: str = "0") -> None:
        self._labels, self.gate = [model_name, engine], gate
        self.stats, self.drafters = Stats(), DrafterHistory()
        self.request_states: Iterable[RequestState] = ()  # of the calls that are open
        self._info: EngineInfo | None = None
        self._finished = Counter(
            "vllm:request_success", "Choices finished.", [*_LABELS, "finished_reason"], registry=None
        )
        self._restarts = Counter("specserve:engine_restarts", "Engines that replaced another.", _LABELS, registry=None)
        self._http = Counter(
            "http_requests",
            "Requests. A stream counts by its ending.",
            [*_LABELS, "handler", "method", "status"],
            registry=None,
        )
        self._errors = Counter("specserve:errors", "Requests refused or failed.", [*_LABELS, "code"], registry=None)
        self._histograms, self._created = vllm_metrics.Histograms(), time.time()
        # A counter that first appears at 1 shows no rate.
        self._restarts.labels(*self._labels)
        for reason in ("stop", "length"):
            self._finished.labels(*self._labels, reason)
        for route in ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"):
            for status in ("2xx", "4xx", "5xx"):
                self._http.labels(*self._labels, route, "POST", status)

    def describe_engine(self, info: EngineInfo) -> None:
        self._info, self.stats.max_draft_tokens = info, info.max_draft_tokens

    def record_stats(self, stats: Stats) -> None:
        self._histograms.record_steps(self.stats, stats)
        self.stats = stats

    def drafter_report(self) -> dict[str, Any]:
        model, variant = self._labels
        return {"model": model, "variant": variant, "drafters": self.drafters.figures(self.stats)}

    def count_restart(self) -> None:
        self._restarts.labels(*self._labels).inc()

    def count_request(self, route: str, method: str, status: int, code: str | None) -> None:
        self._http.labels(*self._labels, route, method, f"{status // 100}xx").inc()
        if status >= 400:
            self._errors.labels(*self._labels, code or str(status)).inc()

    def record_update(self, state: RequestState, choice: ChoiceState, update: Update, now: float) -> None:
        self._histograms.record_tokens(state.arrived, choice.last_update, now)
        if update.finish_reason:
            self._finished.labels(*self._labels, update.finish_reason).inc()
            times = vllm_metrics.Times(state.arrived, state.queued, state.started, choice.first_update, now)
            self._histograms.record_choice(times, choice.prompt_length, len(choice.tokens))
            if not state.open_choices:
                for request in state.requests:
                    lengths = [len(state.choices[request.id, index].tokens) for index in request.choices]
                    self._histograms.record_request(request, lengths)

    def collect(self) -> Iterator[Metric]:
        for collector in (self._finished, self._restarts, self._http, self._errors):
            yield from collector.collect()
        labels = dict(zip(_LABELS, self._labels, strict=True))
        for name, counts in self._histograms.by_name.items():
            yield histogram_family(f"vllm:{name}", vllm_metrics.HISTOGRAMS[name], labels, counts, self._created)
        for family_type, table in (
            (GaugeMetricFamily, vllm_metrics.GAUGES),
            (CounterMetricFamily, vllm_metrics.COUNTERS),
        ):
            for name, (field, text) in table.items():
                family = family_type(f"vllm:{name}", text, labels=_LABELS)
                family.add_metric(self._labels, getattr(self.stats, field))
                yield family
        for name, (field, text) in vllm_metrics.COUNTERS_BY_POSITION.items():
            by_position = CounterMetricFamily(f"vllm:{name}", text, labels=[*_LABELS, "position"])
            for position, count in enumerate(getattr(self.stats, field)):
                by_position.add_metric([*self._labels, str(position)], count)
            yield by_position
        yield from self._own()
        yield self._lora_requests()
        for name, label, value, text in (
            ("passed", "plan", self.gate.passed_plan, "1 if the model serves on a PASS of the gate."),
            ("overridden", "reason", self.gate.override_reason, "1 if it serves by --override-gate, without one."),
        ):
            gauge = GaugeMetricFamily(f"specserve:gate_{name}", text, labels=[*_LABELS, label])
            gauge.add_metric([*self._labels, value or ""], value is not None)
            yield gauge
        if self._info:
            limits, names = self._info.limits, ["block_size", "num_gpu_blocks", "enable_prefix_caching"]
            cache = GaugeMetricFamily("vllm:cache_config_info", "The KV cache's shape.", labels=[*_LABELS, *names])
            cache.add_metric(
                [*self._labels, *map(str, (limits.block_size, limits.num_blocks, self._info.prefix_caching))], 1
            )
            yield cache

    def _lora_requests(self) -> Metric:
        """As in vLLM, the labels hold the facts, and the value is the time."""
        names = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        gauge = GaugeMetricFamily("vllm:lora_requests_info", "The adapters in use.", labels=[*_LABELS, *names])
        in_use = {(state.requests[0].lora or "", bool(state.started)) for state in self.request_states}
        running, waiting = (
            ",".join(sorted(lora for lora, has_started in in_use if lora and has_started == wanted))
            for wanted in (True, False)
        )
        gauge.add_metric(
            [*self._labels, str(len(self._info.loras) if self._info else 0), running, waiting], time.time()
        )
        return gauge

    def _own(self) -> Iterator[Metric]:
        stats = self.stats
        for name, counts in (("drafted", stats.drafted), ("accepted", stats.accepted)):
            text = f"Tokens {name}, by drafter and by depth in the draft."
            family = CounterMetricFamily(f"specserve:{name}_tokens", text, labels=[*_LABELS, "drafter", "position"])
            for drafter, position in stats.drafted:
                family.add_metric([*self._labels, drafter, str(position)], counts[drafter, position])
            yield family
        if current := self.drafters.current:
            text = "When the drafter with weights began to run, in Unix time."
            since = GaugeMetricFamily(
                "specserve:drafter_start_time_seconds", text, labels=[*_LABELS, "drafter", "name"]
            )
            since.add_metric([*self._labels, current.drafter.kind or "", current.drafter.name], current.since)
            yield since
        for name, (kind, field, text) in _OWN.items():
            single = kind(f"specserve:{name}", text, labels=_LABELS)
            single.add_metric(self._labels, getattr(stats, field))
            yield single
