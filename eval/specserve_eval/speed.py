"""Times several models in turns, so that a machine that slows down or heats up treats them alike."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

from specserve.bench.engine_target import EngineTarget
from specserve.bench.measurements import Result, measure
from specserve.bench.workloads import Workload
from specserve.process.logs import without_start_up_log
from specserve_eval.results import Speed
from specserve_eval.subject import Subject

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Turn:
    weight_bytes: int
    results: list[Result]  # by workload
    drafts: list[tuple[int, int]]  # tokens accepted and drafted, likewise


def time_in_turns(
    subjects: Sequence[Subject], workloads: Sequence[Workload], rounds: int, hourly_price: float | None
) -> list[tuple[int, list[Speed]]]:
    """For each model, the bytes of its weights in memory and its speed on each workload."""
    turns: dict[Subject, list[_Turn]] = {subject: [] for subject in subjects}
    for number in range(rounds):
        for subject in subjects[:: -1 if number % 2 else 1]:
            logger.info("Timing %s, round %d of %d", subject.name, number + 1, rounds)
            turns[subject].append(_take_turn(subject, workloads))
            gc.collect()
    return [
        (own[0].weight_bytes, [_speed(own, index, hourly_price) for index in range(len(workloads))])
        for own in turns.values()
    ]


def _take_turn(subject: Subject, workloads: Sequence[Workload]) -> _Turn:
    with without_start_up_log():
        target = EngineTarget(subject.config)
    results, drafts = [], []
    for workload in workloads:
        before = target.engine.stats()
        results.append(measure(target, workload))
        after = target.engine.stats()
        drafts.append((after.accepted_tokens - before.accepted_tokens, after.draft_tokens - before.draft_tokens))
    runner = target.engine.runner
    return _Turn(runner.model_runner.weight_bytes * runner.tp_group.size, results, drafts)


def _speed(turns: list[_Turn], index: int, hourly_price: float | None) -> Speed:
    results = [turn.results[index] for turn in turns]
    accepted, drafted = map(sum, zip(*(turn.drafts[index] for turn in turns), strict=True))
    rates = [result.tokens_per_second for result in results]
    return Speed(
        workload=results[0].workload,
        tokens_per_second=median(rates),
        rounds=rates,
        ttft_p50=median(result.ttft_p50 for result in results),
        latency_p99=median(result.latency_p99 for result in results),
        draft_acceptance=accepted / drafted if drafted else None,
        cost_per_million_tokens=None if hourly_price is None else hourly_price * 1e6 / (3600 * median(rates)),
    )
