"""Prometheus metrics, under vLLM's names so that existing dashboards and autoscalers keep working."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from specserve.engine.messages import EngineInfo, Request, Stats, Update
from specserve.server.wire import Report

_LABELS = ["model_name", "engine"]
_SECONDS = [base * 10.0**power for power in range(-3, 4) for base in (1, 2.5, 5, 7.5)]
_TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]

# name: (field of Stats, help)
_GAUGES = {
    "num_requests_running": ("running", "Choices that hold KV blocks."),
    "num_requests_waiting": ("waiting", "Choices waiting for a slot or for blocks."),
    "kv_cache_usage_perc": ("kv_usage", "Share of the KV blocks in use, from 0 to 1."),
    "gpu_cache_usage_perc": ("kv_usage", "The older name of kv_cache_usage_perc."),
}
_COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "prompt_tokens_cached": ("cached_prompt_tokens", "Prompt tokens that came from the prefix cache."),
    "prefix_cache_queries": ("prompt_tokens", "Tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("cached_prompt_tokens", "Tokens found in the prefix cache."),
    "generation_tokens": ("generated_tokens", "Tokens generated."),
    "num_preemptions": ("preemptions", "Times that a choice lost its blocks to an older one."),
    "spec_decode_num_drafts": ("drafts", "Drafts verified."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Tokens in those drafts."),
    "spec_decode_num_verified_tokens": ("draft_tokens", "Drafted tokens that were verified: all of them."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Drafted tokens that were accepted."),
}
_COUNTERS_BY_POSITION = {
    "spec_decode_num_verified_tokens_per_pos": ("drafted_by_position", "Verified tokens by place in the draft."),
    "spec_decode_num_accepted_tokens_per_pos": ("accepted_by_position", "Accepted tokens by place in the draft."),
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between the steps that gave a choice tokens.",
    "request_time_per_output_token_seconds": "Decode time over the tokens after the first.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "In the engine's queue before the first step.",
    "request_prefill_time_seconds": "From leaving the queue to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From leaving the queue to the last token.",
    "request_prompt_tokens": "Prompt tokens of a finished choice.",
    "request_generation_tokens": "Generated tokens of a finished choice.",
    "iteration_tokens_total": "Rows in a step, drafts included.",
}


@dataclass(frozen=True)
class GateStatus:
    """On what grounds the model serves. Neither is set if the gate was not asked."""

    passed_plan: str | None = None
    override_reason: str | None = None


class Metrics(Collector):
    def __init__(self, model_name: str, gate: GateStatus) -> None:
        self._labels, self._gate = [model_name, "0"], gate
        self._stats = Stats()
        self._info: EngineInfo | None = None
        self._registry = CollectorRegistry()
        self._registry.register(self)
        self._finished = Counter(
            "vllm:request_success", "Choices finished.", [*_LABELS, "finished_reason"], registry=self._registry
        )
        self._histograms = {
            name: Histogram(
                f"vllm:{name}",
                text,
                _LABELS,
                registry=self._registry,
                buckets=_SECONDS if "seconds" in name else _TOKENS,
            ).labels(*self._labels)
            for name, text in _HISTOGRAMS.items()
        }
        for reason in ("stop", "length"):
            self._finished.labels(*self._labels, reason)

    def describe_engine(self, info: EngineInfo) -> None:
        self._info = info
        self._stats = Stats(max_draft_tokens=info.max_draft_tokens)

    def record_report(self, report: Report) -> None:
        before, self._stats = self._stats, report.stats
        if self._stats.steps > before.steps:
            self.observe(iteration_tokens_total=self._stats.rows - before.rows)

    def observe(self, **values: float) -> None:
        for name, value in values.items():
            self._histograms[name].observe(value)

    def count_finished(self, reason: str) -> None:
        self._finished.labels(*self._labels, reason).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        for family_type, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, (field, text) in table.items():
                family = family_type(f"vllm:{name}", text, labels=_LABELS)
                family.add_metric(self._labels, getattr(self._stats, field))
                yield family
        for name, (field, text) in _COUNTERS_BY_POSITION.items():
            by_position = CounterMetricFamily(f"vllm:{name}", text, labels=[*_LABELS, "position"])
            for position, count in enumerate(getattr(self._stats, field)):
                by_position.add_metric([*self._labels, str(position)], count)
            yield by_position
        yield from self._speculation()
        for name, label, value, text in (
            ("passed", "plan", self._gate.passed_plan, "1 if the model serves on a PASS of the gate."),
            ("overridden", "reason", self._gate.override_reason, "1 if it serves by --override-gate, without one."),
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

    def _speculation(self) -> Iterator[Metric]:
        stats = self._stats
        for name, counts in (("drafted", stats.drafted), ("accepted", stats.accepted)):
            text = f"Tokens {name}, by drafter and by depth in the draft."
            family = CounterMetricFamily(f"specserve:{name}_tokens", text, labels=[*_LABELS, "drafter", "position"])
            for drafter, position in stats.drafted:
                family.add_metric([*self._labels, drafter, str(position)], counts[drafter, position])
            yield family
        gain = stats.plain_decode_seconds / stats.decode_seconds if stats.decode_seconds else 1.0
        for kind, name, value, text in (
            (CounterMetricFamily, "decode_seconds", stats.decode_seconds, "Spent on drafting and verifying."),
            (CounterMetricFamily, "plain_decode_seconds", stats.plain_decode_seconds, "The same tokens, undrafted."),
            (GaugeMetricFamily, "speculation_gain", gain, "Estimated speed over plain decoding, since the start."),
        ):
            single = kind(f"specserve:{name}", text, labels=_LABELS)
            single.add_metric(self._labels, value)
            yield single


@dataclass
class _Progress:
    queued: float
    first: float
    latest: float
    tokens: int = 0


class CallTimer:
    """Feeds the histograms from the updates of one API call."""

    def __init__(self, metrics: Metrics, requests: list[Request], arrived: float) -> None:
        self._metrics, self._arrived = metrics, arrived
        self._prompt_lengths = {request.id: len(request.prompt) for request in requests}
        self._choices: dict[tuple[str, int], _Progress] = {}

    def record(self, update: Update) -> None:
        now, choice = time.monotonic(), (update.request_id, update.index)
        if progress := self._choices.get(choice):
            self._metrics.observe(inter_token_latency_seconds=now - progress.latest)
        else:
            progress = self._choices[choice] = _Progress(update.queue_seconds, now, now)
            self._metrics.observe(time_to_first_token_seconds=now - self._arrived)
        progress.latest = now
        progress.tokens += len(update.tokens)
        if update.finish_reason:
            total, decode = now - self._arrived, now - progress.first
            self._metrics.count_finished(update.finish_reason)
            self._metrics.observe(
                e2e_request_latency_seconds=total,
                request_queue_time_seconds=progress.queued,
                request_inference_time_seconds=total - progress.queued,
                request_prefill_time_seconds=total - progress.queued - decode,
                request_decode_time_seconds=decode,
                request_time_per_output_token_seconds=decode / max(1, progress.tokens - 1),
                request_prompt_tokens=self._prompt_lengths[update.request_id],
                request_generation_tokens=progress.tokens,
            )
