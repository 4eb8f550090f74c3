"""Running estimates of what a step costs and of how often a guess is right."""

import math
from dataclasses import dataclass
from typing import Self

# Between max() and a sum: memory and arithmetic overlap, but not fully where they take about equally long.
_OVERLAP = 3.0
_LEARNING_RATE = 0.1
_OUTLIER_RATIO = 1.5


@dataclass
class StepCost:
    """A step is bound by reading the weights up to some number of rows, and by arithmetic beyond."""

    floor: float  # seconds to read the weights
    per_row: float  # seconds of arithmetic for a row

    @classmethod
    def from_timings(cls, one_row: float, rows: int, many_rows: float) -> Self:
        excess = max(many_rows**_OVERLAP - one_row**_OVERLAP, (0.1 * one_row) ** _OVERLAP)
        return cls(one_row, excess ** (1 / _OVERLAP) / rows)

    def seconds(self, rows: int) -> float:
        return math.pow(self.floor**_OVERLAP + (rows * self.per_row) ** _OVERLAP, 1 / _OVERLAP)

    def observe(self, rows: int, seconds: float) -> None:
        """Moves both terms towards a measurement, each by its share in the prediction."""
        predicted = self.seconds(rows)
        ratio = min(max(seconds / predicted, 1 / _OUTLIER_RATIO), _OUTLIER_RATIO)
        floor_share = (self.floor / predicted) ** _OVERLAP
        self.floor *= ratio ** (_LEARNING_RATE * floor_share)
        self.per_row *= ratio ** (_LEARNING_RATE * (1 - floor_share))


class HitRate:
    """How often a kind of guess is right. Evidence fades, so a guesser that was given up is tried again."""

    _PRIOR_WEIGHT = 4.0
    _FADE_PER_STEP = 0.997

    def __init__(self, prior: float) -> None:
        self._prior = prior
        self._hits = self._trials = 0.0

    @property
    def value(self) -> float:
        return (self._hits + self._prior * self._PRIOR_WEIGHT) / (self._trials + self._PRIOR_WEIGHT)

    def record(self, hit: bool) -> None:
        self._hits += hit
        self._trials += 1

    def fade(self) -> None:
        self._hits *= self._FADE_PER_STEP
        self._trials *= self._FADE_PER_STEP
