"""Where the marks of the report's charts lie. The template draws them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from specserve_eval.results import Comparison, Estimate, GateResult

_LABEL_CHARACTERS, _CHARACTER_WIDTH, _LINE_HEIGHT = 26, 6.6, 14
_ROW_HEIGHT = 24


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    step: float
    start: float  # the coordinate of `low`
    end: float

    @classmethod
    def covering(cls, values: Iterable[float], start: float, end: float) -> Self:
        """From one round number to another."""
        listed = list(values)
        rough = (max(listed) - min(listed) or 1) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        low = math.floor(min(listed) / step)
        return cls(low * step, max(low + 1, math.ceil(max(listed) / step)) * step, step, start, end)

    def at(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        multiples = range(round(self.low / self.step), round(self.high / self.step) + 1)
        return [(self.at(multiple * self.step), f"{multiple * self.step:g}") for multiple in multiples]


@dataclass(frozen=True)
class Point:
    name: str
    label: str
    verdict: str
    speed: float
    difference: Estimate
    label_x: float
    label_y: float


@dataclass(frozen=True)
class Scatter:
    """Quality against speed."""

    workload: str
    x: Axis
    y: Axis
    margin: float
    points: list[Point]


@dataclass(frozen=True)
class Bar:
    name: str
    label: str
    verdict: str
    difference: Estimate
    y: float


@dataclass(frozen=True)
class TaskBand:
    name: str
    label: str
    margin: float
    top: float
    bottom: float
    bars: list[Bar]


@dataclass(frozen=True)
class Forest:
    """Each task's differences, with their intervals and its margin."""

    x: Axis
    bands: list[TaskBand]


def scatter(comparison: Comparison, workload: int) -> Scatter | None:
    """Quality is the accuracy on all judged items. None if there are none."""
    judged = [(name, gate, [task for task in gate.tasks if task.difference]) for name, gate in _gates(comparison)]
    if not judged[0][2]:
        return None
    margin = judged[0][1].plan["margin"]
    marks = [(comparison.baseline.name, "baseline", Estimate(0, 0, 0))]
    marks += [(name, gate.verdict, found) for name, gate, tasks in judged if (found := tasks[-1].difference)]
    speeds = [model.speeds[workload].tokens_per_second for model in (comparison.baseline, *comparison.variants)]
    x = Axis.covering([0, 1.15 * max(speeds)], 56, 524)
    y = Axis.covering([-1.2 * margin, margin / 2, *(end for *_, own in marks for end in (own.low, own.high))], 270, 14)

    points: list[Point] = []
    for (name, verdict, difference), speed in zip(marks, speeds, strict=True):
        label = _shortened(name)
        left, line = _label_place(x.at(speed), y.at(difference.value), label, x, points)
        points.append(Point(name, label, verdict, speed, difference, left, line))
    return Scatter(comparison.baseline.speeds[workload].workload, x, y, margin, points)


def forest(comparison: Comparison) -> Forest | None:
    gates, bands, top = _gates(comparison), [], 4.0
    for results in zip(*(gate.tasks for _, gate in gates), strict=True):
        bars = [
            Bar(name, _shortened(name), str(task.verdict), task.difference, top + _ROW_HEIGHT * (row + 1.5))
            for row, ((name, _), task) in enumerate(zip(gates, results, strict=True))
            if task.difference
        ]
        if bars:
            first, bottom = results[0], top + _ROW_HEIGHT * (len(bars) + 1)
            bands.append(TaskBand(first.name, _shortened(first.name), first.margin or 0, top, bottom, bars))
            top = bottom + 8
    if not bands:
        return None
    ends = [end for band in bands for bar in band.bars for end in (bar.difference.low, bar.difference.high)]
    return Forest(Axis.covering([0, *ends, *(-1.2 * band.margin for band in bands)], 210, 940), bands)


def _gates(comparison: Comparison) -> list[tuple[str, GateResult]]:
    return [(variant.name, variant.gate) for variant in comparison.variants if variant.gate]


def _shortened(name: str) -> str:
    """Variants of one model differ at the end of their names."""
    return name if len(name) <= _LABEL_CHARACTERS else f"\N{HORIZONTAL ELLIPSIS}{name[1 - _LABEL_CHARACTERS :]}"


def _label_place(x: float, y: float, label: str, axis: Axis, placed: list[Point]) -> tuple[float, float]:
    """The nearest spot beside a point that lies within the chart and on no other label."""
    width = _CHARACTER_WIDTH * len(label)
    sides = [left for left in (x + 9, x - 9 - width) if axis.start <= left <= axis.end + 12 - width] or [axis.start]
    spots = [(left, y + _LINE_HEIGHT * lines - 5) for lines in (0, 1.4, -1, 2.4, -2, 3.4, -3) for left in sides]

    def is_free(left: float, line: float) -> bool:
        return not any(
            abs(line - other.label_y) < _LINE_HEIGHT - 1
            and -width < left - other.label_x < _CHARACTER_WIDTH * len(other.label)
            for other in placed
        )

    return next((spot for spot in spots if is_free(*spot)), spots[0])
