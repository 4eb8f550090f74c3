"""Where the marks of the report's charts lie. The template draws them."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple, Self

from specserve_eval.results import Comparison, Estimate, GateResult

_LABEL_CHARACTERS, _CHARACTER_WIDTH, _LINE_HEIGHT = 22, 7.0, 15
_ROW_HEIGHT = 34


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
    leader_x: float  # where the line from the mark meets the label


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

    x: Axis  # in percent of the page's width
    bands: list[TaskBand]


def scatter(comparison: Comparison, workload: int) -> Scatter | None:
    """Quality is the accuracy on all judged items. None if there are none."""
    judged = [(name, gate, [task for task in gate.tasks if task.difference]) for name, gate in _gates(comparison)]
    if not judged[0][2]:
        return None
    margin = judged[0][1].plan["margin"]
    labels = _labels(comparison)
    marks = [(comparison.baseline.name, "baseline", Estimate(0, 0, 0))]
    marks += [(name, gate.verdict, found) for name, gate, tasks in judged if (found := tasks[-1].difference)]
    speeds = [model.speeds[workload].tokens_per_second for model in (comparison.baseline, *comparison.variants)]
    x = Axis.covering([0, 1.15 * max(speeds)], 52, 384)
    y = Axis.covering([-1.2 * margin, margin / 2, *(end for *_, own in marks for end in (own.low, own.high))], 270, 14)

    points: list[Point] = []
    centres = [(x.at(speed), y.at(difference.value)) for (*_, difference), speed in zip(marks, speeds, strict=True)]
    taken = [_Box(across - 6, down - 6, across + 6, down + 6) for across, down in centres]
    for (name, verdict, difference), speed, centre in zip(marks, speeds, centres, strict=True):
        box = _label_place(*centre, labels[name], x, y, taken)
        taken.append(box)
        leader = min(max(centre[0], box.left - 2), box.right)
        points.append(Point(name, labels[name], verdict, speed, difference, box.left, box.bottom - 4, leader))
    return Scatter(comparison.baseline.speeds[workload].workload, x, y, margin, points)


def forest(comparison: Comparison) -> Forest | None:
    gates, labels, bands, top = _gates(comparison), _labels(comparison), [], 4.0
    for results in zip(*(gate.tasks for _, gate in gates), strict=True):
        bars = [
            Bar(name, labels[name], str(task.verdict), task.difference, top + _ROW_HEIGHT * (row + 1.4))
            for row, ((name, _), task) in enumerate(zip(gates, results, strict=True))
            if task.difference
        ]
        if bars:
            first, bottom = results[0], top + _ROW_HEIGHT * (len(bars) + 0.7)
            bands.append(
                TaskBand(
                    first.name, _shortened(first.name, 2 * _LABEL_CHARACTERS), first.margin or 0, top, bottom, bars
                )
            )
            top = bottom + 8
    if not bands:
        return None
    ends = [end for band in bands for bar in band.bars for end in (bar.difference.low, bar.difference.high)]
    return Forest(Axis.covering([0, *ends, *(-1.2 * band.margin for band in bands)], 4, 96), bands)


def _gates(comparison: Comparison) -> list[tuple[str, GateResult]]:
    return [(variant.name, variant.gate) for variant in comparison.variants if variant.gate]


def _labels(comparison: Comparison) -> dict[str, str]:
    """Shortened names can be alike, so a variant also has its number in the list at the top of the page."""
    variants = enumerate((variant.name for variant in comparison.variants), 1)
    labels = {name: f"{number}. {_shortened(name, _LABEL_CHARACTERS)}" for number, name in variants}
    return labels | {comparison.baseline.name: _shortened(comparison.baseline.name, _LABEL_CHARACTERS)}


def _shortened(name: str, length: int) -> str:
    """Variants of one model differ at the start or at the end of their names."""
    start = length // 2 - 1
    return name if len(name) <= length else f"{name[:start]}\N{HORIZONTAL ELLIPSIS}{name[start + 1 - length :]}"


class _Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "_Box") -> bool:
        return (
            self.left < other.right and other.left < self.right and self.top < other.bottom and other.top < self.bottom
        )


def _label_place(across: float, down: float, label: str, x: Axis, y: Axis, taken: list[_Box]) -> _Box:
    """The nearest spot beside a mark that lies within the chart, and on no mark or other label."""
    width = _CHARACTER_WIDTH * len(label)
    lefts = [min(across + 12, x.end + 12 - width), max(across - 12 - width, x.start)]
    tops = range(round(y.end), round(y.start) - _LINE_HEIGHT)
    spots = [_Box(left, top, left + width, top + _LINE_HEIGHT) for top in tops for left in lefts]
    return min(spots, key=lambda box: (sum(map(box.overlaps, taken)), abs(box.top + _LINE_HEIGHT / 2 - down)))
