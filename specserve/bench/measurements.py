"""What a run records, and the figures drawn from it."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

import numpy as np

from specserve.bench.workloads import Workload


class BenchError(RuntimeError):
    """The target failed a request. A run with a failure has no figures."""


@dataclass
class Timing:
    """One request. Times are from `time.perf_counter`."""

    sent: float
    first_token: float = 0.0
    finished: float = 0.0
    prompt_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0


class Speculation(NamedTuple):
    """An engine's counters. Tokens are by drafter and by depth in the draft."""

    drafted: Counter[tuple[str, int]]
    accepted: Counter[tuple[str, int]]
    seconds: float
    plain_seconds: float

    def since(self, before: "Speculation") -> "Speculation":
        tokens = self.drafted - before.drafted, self.accepted - before.accepted
        return Speculation(*tokens, self.seconds - before.seconds, self.plain_seconds - before.plain_seconds)


@dataclass(frozen=True)
class DrafterResult:
    name: str
    drafted: list[int]  # tokens, by depth in the draft
    accepted: list[int]


@dataclass(frozen=True)
class Run:
    timings: list[Timing]
    accepted_tokens: int | None  # drafted tokens among the output; None if the target does not tell
    speculation: Speculation | None = None


class Target(Protocol):
    name: str

    def run(self, workload: Workload) -> Run: ...

    def forget_prefixes(self) -> bool:
        """Empties the prefix cache, and says whether that was possible."""


@dataclass(frozen=True)
class Result:
    workload: str
    requests: int
    concurrency: int
    prompt_tokens: int
    output_tokens: int
    seconds: float
    tokens_per_second: float  # output tokens over wall time, prefill included
    ttft_p50: float
    ttft_p99: float
    latency_p50: float
    latency_p99: float
    tokens_per_step: float | None  # for one request, in the steps that gave it any
    cache_emptied: bool
    drafters: list[DrafterResult] = field(default_factory=list)
    estimated_gain: float | None = None  # of decoding alone, by the engine's own costs
    measured_gain: float | None = None  # of `tokens_per_second`, over a run without speculation


def measure_beside_plain(target: Target, workload: Workload) -> Result:
    plain, result = measure(target, replace(workload, max_spec_tokens=0)), measure(target, workload)
    if plain.tokens_per_step != 1:
        raise BenchError(f"{target.name} does not show that max_spec_tokens 0 turns its speculation off")
    return replace(result, measured_gain=result.tokens_per_second / plain.tokens_per_second)


def measure(target: Target, workload: Workload) -> Result:
    """One run, warm but with an empty prefix cache."""
    target.run(Workload("warm-up", [[{"role": "user", "content": "Count from one to ten."}]], 8, 1))
    cache_emptied = target.forget_prefixes()
    run = target.run(workload)
    timings, counts = run.timings, run.speculation
    tokens = sum(timing.output_tokens for timing in timings)
    seconds = max(timing.finished for timing in timings) - min(timing.sent for timing in timings)
    ttft = np.percentile([timing.first_token - timing.sent for timing in timings], [50, 99]).tolist()
    latency = np.percentile([timing.finished - timing.sent for timing in timings], [50, 99]).tolist()
    # Other clients' requests also move a server's counters, which can leave them meaningless here.
    steps = 0 if run.accepted_tokens is None else tokens - run.accepted_tokens
    return Result(
        workload=workload.name,
        requests=len(timings),
        concurrency=workload.concurrency,
        prompt_tokens=sum(timing.prompt_tokens for timing in timings),
        output_tokens=tokens,
        seconds=seconds,
        tokens_per_second=tokens / seconds,
        ttft_p50=ttft[0],
        ttft_p99=ttft[1],
        latency_p50=latency[0],
        latency_p99=latency[1],
        tokens_per_step=tokens / steps if steps > 0 else None,
        cache_emptied=cache_emptied,
        drafters=_by_drafter(counts) if counts else [],
        estimated_gain=counts.plain_seconds / counts.seconds if counts and counts.seconds > 0 else None,
    )


def _by_drafter(counts: Speculation) -> list[DrafterResult]:
    depths = {name: range(depth + 1) for name, depth in sorted(counts.drafted)}
    return [
        DrafterResult(name, *([tokens[name, depth] for depth in own] for tokens in (counts.drafted, counts.accepted)))
        for name, own in depths.items()
    ]
