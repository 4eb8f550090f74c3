"""The metrics that have vLLM's names. The server exports them to Prometheus, and `LLM.get_metrics` returns them."""

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from specserve.engine.messages import Request, Stats

_SECONDS = [base * 10.0**power for power in range(-3, 4) for base in (1, 2.5, 5, 7.5)]
_TOKENS = [base * 10**power for power in range(6) for base in (1, 2, 5)]

# name: (field of Stats, help)
GAUGES = {
    "num_requests_running": ("running", "Choices that hold KV blocks."),
    "num_requests_waiting": ("waiting", "Choices waiting for a slot or for blocks."),
    "kv_cache_usage_perc": ("kv_usage", "Share of the KV blocks in use, from 0 to 1."),
    "gpu_cache_usage_perc": ("kv_usage", "The older name of kv_cache_usage_perc."),
}
COUNTERS = {
    "prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "prompt_tokens_cached": ("cached_prompt_tokens", "Prompt tokens that came from the prefix cache."),
    "prefix_cache_queries": ("prompt_tokens", "Tokens looked up in the prefix cache."),
    "prefix_cache_hits": ("cached_prompt_tokens", "Tokens found in the prefix cache."),
    "generation_tokens": ("generated_tokens", "Tokens generated."),
    "num_preemptions": ("preemptions", "Times that a choice lost its blocks or its slot to another."),
    "spec_decode_num_drafts": ("drafts", "Drafts verified."),
    "spec_decode_num_draft_tokens": ("draft_tokens", "Tokens in those drafts."),
    "spec_decode_num_verified_tokens": ("draft_tokens", "Drafted tokens that were verified: all of them."),
    "spec_decode_num_accepted_tokens": ("accepted_tokens", "Drafted tokens that were accepted."),
}
COUNTERS_BY_POSITION = {
    "spec_decode_num_verified_tokens_per_pos": ("drafted_by_position", "Verified tokens by place in the draft."),
    "spec_decode_num_accepted_tokens_per_pos": ("accepted_by_position", "Accepted tokens by place in the draft."),
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "Between the steps that gave a choice tokens.",
    "request_time_per_output_token_seconds": "Decode time over the tokens after the first.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "In the queue before the first step.",
    "request_prefill_time_seconds": "From leaving the queue to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "From leaving the queue to the last token.",
    "request_prompt_tokens": "Prompt tokens of a finished choice.",
    "request_generation_tokens": "Generated tokens of a finished choice.",
    "request_max_num_generation_tokens": "Generated tokens of a finished request's longest choice.",
    "request_params_n": "Choices of a finished request.",
    "request_params_max_tokens": "The limit on the tokens of a finished request's choices.",
    "iteration_tokens_total": "Tokens in a step, drafts included.",
}


class BucketCounts:
    """A histogram that is cheap enough to observe for every token.

    Prometheus's client library takes locks and searches its buckets one by one. This one belongs to one thread.
    """

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = [*map(float, bounds)]
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    @property
    def count(self) -> int:
        return sum(self._counts)

    def observe(self, value: float, times: int = 1) -> None:
        self._counts[bisect_left(self._bounds, value)] += times
        self.sum += value * times

    def cumulative(self) -> dict[str, int]:
        """By upper bound, written as Prometheus's client library writes those below a million."""
        return dict(zip([*map(repr, self._bounds), "+Inf"], accumulate(self._counts), strict=True))


class Times(NamedTuple):
    """Of a finished choice."""

    arrived: float
    queued: float
    started: float
    first_token: float
    last_token: float


class Histograms:
    def __init__(self) -> None:
        self.by_name = {name: BucketCounts(_SECONDS if "seconds" in name else _TOKENS) for name in HISTOGRAMS}

    def record_steps(self, before: Stats, after: Stats) -> None:
        """One report may cover several steps. Each then counts, with their mean size."""
        if (steps := after.steps - before.steps) > 0:
            mean = (after.computed_tokens - before.computed_tokens) / steps
            self.by_name["iteration_tokens_total"].observe(mean, steps)

    def record_tokens(self, arrived: float, last_update: float, now: float) -> None:
        """A choice has gained tokens. `last_update` is 0 if they are its first."""
        if last_update:
            self.by_name["inter_token_latency_seconds"].observe(now - last_update)
        else:
            self.by_name["time_to_first_token_seconds"].observe(now - arrived)

    def record_choice(self, times: Times, prompt_length: int, num_tokens: int) -> None:
        decode_seconds = times.last_token - times.first_token
        self._observe(
            e2e_request_latency_seconds=times.last_token - times.arrived,
            request_queue_time_seconds=times.started - times.queued,
            request_inference_time_seconds=times.last_token - times.started,
            request_prefill_time_seconds=times.first_token - times.started,
            request_decode_time_seconds=decode_seconds,
            request_time_per_output_token_seconds=decode_seconds / max(1, num_tokens - 1),
            request_prompt_tokens=prompt_length,
            request_generation_tokens=num_tokens,
        )

    def record_request(self, request: Request, lengths: Sequence[int]) -> None:
        """All its choices have finished, with these numbers of tokens."""
        self._observe(
            request_max_num_generation_tokens=max(lengths),
            request_params_n=request.params.n,
            request_params_max_tokens=request.params.max_tokens or 0,
        )

    def _observe(self, **values: float) -> None:
        for name, value in values.items():
            self.by_name[name].observe(value)
