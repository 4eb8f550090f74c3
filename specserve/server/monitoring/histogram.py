"""Gives our own histograms the samples that Prometheus's client library would."""

from prometheus_client.core import Metric

from specserve.engine.vllm_metrics import BucketCounts


def histogram_family(name: str, text: str, labels: dict[str, str], counts: BucketCounts, created: float) -> Metric:
    family = Metric(name, text, "histogram")
    for bound, count in counts.cumulative().items():
        family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
    for suffix, value in (("count", counts.count), ("sum", counts.sum), ("created", created)):
        family.add_sample(f"{name}_{suffix}", labels, value)
    return family
