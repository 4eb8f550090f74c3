"""Whether a canary holds up beside the stable variant, on the requests of one step. Pure."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from scipy.stats import binom, mannwhitneyu

from specserve.config.checks import integer, number
from specserve.errors import ConfigError
from specserve.server.monitoring.history import percentile

# The evidence is weighed again every second, so one look must be very sure.
_SURE, _DOUBTFUL = 1e-4, 0.05
_SLACK_SECONDS = 0.05
_LEAST_BASELINE = 10


@dataclass
class RolloutRules:
    steps: Sequence[float] = (10, 25, 50)  # percent of the traffic
    step_seconds: float = 300
    step_requests: int = 50
    max_slowdown: float = 1.5
    max_extra_errors: float = 0.01
    max_length_change: float = 0.25
    start_timeout: float = 1800

    def __post_init__(self) -> None:
        steps = (
            [number("each of steps", step, 0.1, 90) for step in self.steps]
            if isinstance(self.steps, list | tuple)
            else []
        )
        if not steps or steps != sorted(steps):
            raise ConfigError("steps must be a rising list of percentages")
        self.steps = steps
        self.step_seconds = number("step_seconds", self.step_seconds, 0, 1e7)
        self.step_requests = integer("step_requests", self.step_requests, _LEAST_BASELINE, 2000)
        self.max_slowdown = number("max_slowdown", self.max_slowdown, 1, 1000)
        self.max_extra_errors = number("max_extra_errors", self.max_extra_errors, 0.0001, 0.5)
        self.max_length_change = number("max_length_change", self.max_length_change, 0.01, 100)
        self.start_timeout = number("start_timeout", self.start_timeout, 1, 86400)


class Sample(NamedTuple):
    """Of a request that has not ended, the times are those so far."""

    ttft: float
    latency: float
    tokens: int | None  # None unless it was answered in full
    has_failed: bool = False


class Finding(NamedTuple):
    doubt: float  # the chance of evidence this bad, from a canary that is just at its limit
    text: str


class Judgement(NamedTuple):
    breach: str | None = None
    objection: str | None = None  # to the next step; it may pass with more requests


def judge(canary: Sequence[Sample], stable: Sequence[Sample], rules: RolloutRules) -> Judgement:
    lengths, usual = ([one.tokens for one in samples if one.tokens is not None] for samples in (canary, stable))
    if not canary or len(usual) < _LEAST_BASELINE:
        return Judgement(objection="there are too few requests to compare")
    findings = [_errors(canary, stable, rules), *([_length(lengths, usual, rules)] if lengths else [])]
    for name, of in (("TTFT", lambda one: one.ttft), ("latency", lambda one: one.latency)):
        findings += [_slowness(name, of, share, canary, stable, rules) for share in (0.5, 0.99)]
    doubt, text = min(findings)
    if doubt < _SURE:
        return Judgement(breach=text)
    if (fewest := min(len(lengths), len(usual))) < rules.step_requests:
        return Judgement(objection=f"{fewest} of {rules.step_requests} requests have been answered")
    return Judgement(objection=text if doubt < _DOUBTFUL else None)


def _at_least(count: int, trials: int, chance: float) -> float:
    return float(binom.sf(count - 1, trials, min(1.0, chance)))


def _errors(canary: Sequence[Sample], stable: Sequence[Sample], rules: RolloutRules) -> Finding:
    failed, usual = sum(one.has_failed for one in canary), fmean(one.has_failed for one in stable)
    text = f"{failed} of {len(canary)} requests failed, against {usual:.1%} on the stable variant"
    return Finding(_at_least(failed, len(canary), usual + rules.max_extra_errors), text)


def _slowness(
    name: str,
    of: Callable[[Sample], float],
    share: float,
    canary: Sequence[Sample],
    stable: Sequence[Sample],
    rules: RolloutRules,
) -> Finding:
    """A percentile of a few requests is noise, so it counts those that are beyond the stable variant's."""
    usual = [of(one) for one in stable if one.tokens is not None]
    bound = rules.max_slowdown * (percentile(usual, share) or 0) + _SLACK_SECONDS
    slow, expected = sum(of(one) > bound for one in canary), 1 - share + math.sqrt(share * (1 - share) / len(usual))
    text = f"{slow} of {len(canary)} requests had a {name} over {bound:.2f} s, the limit for P{100 * share:.0f}"
    return Finding(_at_least(slow, len(canary), max(expected, 1 / len(usual))), text)


def _length(lengths: list[int], usual: list[int], rules: RolloutRules) -> Finding:
    mean, usual_mean = fmean(lengths), fmean(usual)
    is_near = abs(mean - usual_mean) <= rules.max_length_change * usual_mean
    doubt = 1.0 if is_near else float(mannwhitneyu(lengths, usual, method="asymptotic").pvalue)
    return Finding(doubt, f"replies have {mean:.0f} tokens on average, against {usual_mean:.0f}")
