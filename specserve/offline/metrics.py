"""What `LLM.get_metrics` returns, under vLLM's names."""

from dataclasses import dataclass


@dataclass
class Metric:
    name: str
    labels: dict[str, str]


@dataclass
class Counter(Metric):
    value: int


@dataclass
class Gauge(Metric):
    value: float


@dataclass
class Vector(Metric):
    values: list[int]  # a counter for each position in a draft


@dataclass
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]  # how many values were at most each bound; the last is "+Inf"
