"""Sends a trace's requests at their times, whether or not the server keeps up."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from specserve.bench.http_target import HttpTarget, RefusedError
from specserve.bench.measurements import BenchError, Timing
from specserve.bench.traces import Arrival

MAX_OPEN_REQUESTS = 4096


@dataclass(frozen=True)
class _Outcome:
    kind: str
    timing: Timing
    is_refused: bool = False
    fault: str | None = None


@dataclass(frozen=True)
class KindResult:
    """Times are of the answered requests, and None if there were none."""

    kind: str
    answered: int  # in full
    refused: int  # with 429 or 503, before any token
    failed: int
    ttft_p50: float | None
    ttft_p99: float | None
    latency_p50: float | None
    latency_p99: float | None
    slowest_refusal: float | None


@dataclass(frozen=True)
class TraceResult:
    trace: str
    requests: int
    shortened: int  # to fit the server's context
    seconds: float
    requests_per_second: float  # answered
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    tokens_per_second: float
    kinds: list[KindResult]
    first_fault: str | None


def replay(target: HttpTarget, name: str, trace: list[Arrival], temperature: float) -> TraceResult:
    context = target.context() or 2**25
    target.forget_prefixes()

    def send(number: int, arrival: Arrival, due: float) -> _Outcome:
        wanted, timing = min(arrival.output_tokens, context // 2), Timing(due)
        body = {"prompt": arrival.prompt(number)[: context - wanted], "max_tokens": wanted, "ignore_eos": True}
        body |= {"temperature": temperature, "seed": number} | (
            {"priority": arrival.priority} if arrival.priority else {}
        )
        try:
            target.stream("/v1/completions", body, timing)
        except RefusedError:
            timing.finished = time.perf_counter()
            return _Outcome(arrival.kind, timing, is_refused=True)
        except BenchError as error:
            return _Outcome(arrival.kind, timing, fault=str(error))
        is_whole = timing.output_tokens == wanted
        return _Outcome(
            arrival.kind, timing, fault=None if is_whole else f"{timing.output_tokens} of {wanted} tokens came"
        )

    pool, started, futures = ThreadPoolExecutor(MAX_OPEN_REQUESTS), time.perf_counter(), []
    try:
        for number, arrival in enumerate(trace):
            time.sleep(max(0.0, started + arrival.seconds - time.perf_counter()))
            futures.append(pool.submit(send, number, arrival, started + arrival.seconds))
        outcomes = [future.result() for future in futures]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    seconds, answered = time.perf_counter() - started, _answered(outcomes)
    tokens = sum(timing.output_tokens for timing in answered)
    return TraceResult(
        trace=name,
        requests=len(trace),
        shortened=sum(
            one.prompt_tokens + one.output_tokens > context or one.output_tokens > context // 2 for one in trace
        ),
        seconds=seconds,
        requests_per_second=len(answered) / seconds,
        prompt_tokens=sum(timing.prompt_tokens for timing in answered),
        cached_tokens=sum(timing.cached_tokens for timing in answered),
        output_tokens=tokens,
        tokens_per_second=tokens / seconds,
        kinds=[
            _of_kind([one for one in outcomes if one.kind == kind]) for kind in sorted({one.kind for one in outcomes})
        ],
        first_fault=next((outcome.fault for outcome in outcomes if outcome.fault), None),
    )


def _answered(outcomes: list[_Outcome]) -> list[Timing]:
    return [outcome.timing for outcome in outcomes if not (outcome.is_refused or outcome.fault)]


def _of_kind(outcomes: list[_Outcome]) -> KindResult:
    def percentile(values: list[float], which: int) -> float | None:
        return float(np.percentile(values, which)) if values else None

    answered = _answered(outcomes)
    ttft, latency = [one.first_token - one.sent for one in answered], [one.finished - one.sent for one in answered]
    refusals = [one.timing.finished - one.timing.sent for one in outcomes if one.is_refused]
    return KindResult(
        kind=outcomes[0].kind,
        answered=len(answered),
        refused=len(refusals),
        failed=len(outcomes) - len(answered) - len(refusals),
        ttft_p50=percentile(ttft, 50),
        ttft_p99=percentile(ttft, 99),
        latency_p50=percentile(latency, 50),
        latency_p99=percentile(latency, 99),
        slowest_refusal=max(refusals, default=None),
    )
