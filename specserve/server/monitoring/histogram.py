"""A Prometheus histogram that is cheap enough to observe for every token.

The client library's takes locks and searches its buckets one by one. This one belongs to the event loop's thread.
"""

import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

from prometheus_client.core import Metric
from prometheus_client.utils import floatToGoString


class Histogram:
    def __init__(self, name: str, text: str, labels: dict[str, str], bounds: Sequence[float]) -> None:
        self._name, self._text, self._labels = name, text, labels
        self._bounds = [*map(float, bounds), float("inf")]
        self._counts, self._sum = [0] * len(self._bounds), 0.0
        self._created = time.time()

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self) -> Metric:
        family = Metric(self._name, self._text, "histogram")
        for bound, count in zip(self._bounds, accumulate(self._counts), strict=True):
            family.add_sample(f"{self._name}_bucket", self._labels | {"le": floatToGoString(bound)}, count)
        for suffix, value in (("count", sum(self._counts)), ("sum", self._sum), ("created", self._created)):
            family.add_sample(f"{self._name}_{suffix}", self._labels, value)
        return family
