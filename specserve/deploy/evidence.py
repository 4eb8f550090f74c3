"""What a variant's requests have been like, and how its shadowed replies compare."""

import time
from collections import deque
from collections.abc import Iterable
from statistics import fmean

from specserve.deploy.judge import Sample
from specserve.server.engine_client.request_state import RequestState
from specserve.server.monitoring.history import percentile

_KEPT = 20_000
_SHOWN_SECONDS = 300


def sample_of(request_state: RequestState, has_failed: bool = False) -> Sample:
    is_whole = not (request_state.open_choices or request_state.error)
    end = request_state.last_token if is_whole else time.monotonic()
    tokens = request_state.generated_tokens if is_whole else None
    return Sample(
        (request_state.first_token or end) - request_state.arrived, end - request_state.arrived, tokens, has_failed
    )


class Evidence:
    def __init__(self) -> None:
        self._samples = deque[tuple[float, Sample]](maxlen=_KEPT)
        self._agreements = deque[float](maxlen=_KEPT)

    def add(self, sample: Sample) -> None:
        self._samples.append((time.monotonic(), sample))

    def since(self, start: float, live: Iterable[RequestState] = ()) -> list[Sample]:
        """Requests that hang are the worst evidence of all, so those still open count too."""
        return [*(sample for at, sample in self._samples if at >= start), *map(sample_of, live)]

    def compare(self, shadow: list[int], answer: list[int]) -> None:
        """Both were sampled with the same noise, so they part only where the variants disagree."""
        pairs = enumerate(zip(shadow, answer, strict=False))
        same = next((place for place, (one, other) in pairs if one != other), min(len(shadow), len(answer)))
        self._agreements.append(1.0 if shadow == answer else same / max(len(shadow), len(answer)))

    def figures(self) -> dict[str, float | None]:
        samples, agreements = self.since(time.monotonic() - _SHOWN_SECONDS), self._agreements
        whole = [sample for sample in samples if sample.tokens is not None]
        return {
            "requests": len(samples),
            "error_rate": fmean(sample.has_failed for sample in samples) if samples else None,
            "ttft_p50": percentile([sample.ttft for sample in whole], 0.5),
            "ttft_p99": percentile([sample.ttft for sample in whole], 0.99),
            "latency_p99": percentile([sample.latency for sample in whole], 0.99),
            "reply_tokens": fmean(sample.tokens or 0 for sample in whole) if whole else None,
            "shadowed": len(agreements),
            "identical": fmean(share == 1 for share in agreements) if agreements else None,
            "common_start": fmean(agreements) if agreements else None,
        }
