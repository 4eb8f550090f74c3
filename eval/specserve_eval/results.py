"""What the gate and a comparison return. Their JSON has the same fields. Accuracies are in points, from 0 to 100."""

from dataclasses import asdict, dataclass, field
from enum import StrEnum
from typing import Any

FORMAT_VERSION = 1
KL_UNIT, LENGTH_UNIT, CUT_OFF_UNIT = "nats a token", "% change", "% of replies"  # of the three kinds of guard
SAME_RESULT = "same_result"  # the metric of a task without labels: the baseline has 100 by definition


class Verdict(StrEnum):
    PASS = "PASS"
    FAIL = "FAIL"
    INCONCLUSIVE = "INCONCLUSIVE"

    @property
    def exit_code(self) -> int:
        return {"PASS": 0, "FAIL": 1, "INCONCLUSIVE": 3}[self]


@dataclass(frozen=True)
class ModelIdentity:
    model: str
    fingerprint: str  # a hash of `parts`
    parts: dict[str, str]  # all that shapes the output; hashes where they are files
    backend: str  # the device, its instruction set and any tensor parallelism: what changes only the last bits


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float  # the interval is the 92% one: the gate's final test puts 4% on each side
    high: float


@dataclass(frozen=True)
class TaskResult:
    name: str
    metric: str
    items: int
    planned_items: int
    # All of lm-eval's metrics for the task, in its own units, under "candidate" and "baseline".
    metrics: dict[str, dict[str, float | None]]
    # The rest is None for a task that is not right or wrong, and all but `candidate` without a baseline.
    candidate: Estimate | None = None
    baseline: Estimate | None = None
    difference: Estimate | None = None
    recovery: float | None = None  # candidate over baseline
    gained: int | None = None
    lost: int | None = None
    margin: float | None = None
    verdict: Verdict | None = None
    items_to_decide: int | None = None
    cut_off: dict[str, int] = field(default_factory=dict)  # replies that max_tokens ended, by model as in `metrics`


@dataclass(frozen=True)
class GuardResult:
    name: str
    estimate: Estimate
    limit: float
    unit: str
    verdict: Verdict
    explanation: str = ""  # why it held or tripped


@dataclass(frozen=True)
class ChangedAnswer:
    task: str
    prompt: str
    expected: str
    baseline: str
    candidate: str
    difference: int  # 1 if it became right, -1 if it became wrong, else 0


@dataclass(frozen=True)
class EarlierVerdict:
    """Of another run in the record, on the same weights."""

    time: str
    verdict: Verdict | None  # None if the run did not finish
    summary: str


@dataclass(frozen=True)
class GateResult:
    verdict: Verdict
    reasons: list[str]
    candidate: ModelIdentity
    baseline: ModelIdentity | None
    plan: dict[str, Any]
    tasks: list[TaskResult]
    guards: list[GuardResult] = field(default_factory=list)
    perplexity: dict[str, float | None] = field(default_factory=dict)  # of each model on the guards' passages
    stopped_early: bool = False
    record: str | None = None  # where the gate record was written
    # The record keeps neither of these, so it holds none of the user's text.
    lost_items: list[ChangedAnswer] = field(default_factory=list)  # the first few
    earlier: list[EarlierVerdict] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **asdict(self)}


@dataclass(frozen=True)
class Speed:
    """On one workload. Each figure is the median of the rounds."""

    workload: str
    tokens_per_second: float
    rounds: list[float]  # tokens per second in each
    ttft_p50: float
    latency_p99: float
    draft_acceptance: float | None  # accepted over drafted tokens; None if there were none
    cost_per_million_tokens: float | None


@dataclass(frozen=True)
class VariantResult:
    name: str
    weight_bytes: int
    kv_bytes_per_token: int
    speeds: list[Speed]
    gate: GateResult | None = None  # None for the baseline
    changed: list[ChangedAnswer] = field(default_factory=list)


@dataclass(frozen=True)
class Comparison:
    baseline: VariantResult
    variants: list[VariantResult]
    fastest_passing: dict[str, str | None]  # the variant's name, by workload
    machine: str
    finished_at: str | None = None  # in ISO 8601
    command: str | None = None  # None if it was made in Python

    def to_dict(self) -> dict[str, Any]:
        return {"version": FORMAT_VERSION, **asdict(self)}
