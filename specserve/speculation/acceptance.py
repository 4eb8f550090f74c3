"""Learns how often the drafters' guesses are right.

The log-odds of a guess are those that its drafter states, plus three learned corrections: for the drafter, for that
kind of guess at that confidence, and for the request. The device applies them, as factors on the odds.
"""

import math
from collections import deque

import numpy as np
from numpy.typing import NDArray

from specserve.kv_cache.ops import Ints
from specserve.speculation.costs import Floats
from specserve_kernels import records
from specserve_kernels.records import Records

# For each kind of correction: its variance at first, and what each guess adds to that, so that it never stops learning.
_CELL, _DRAFTER, _REQUEST = (0.25, 0.0002), (0.4, 0.001), (0.2, 0.003)
_FADE_PER_IDLE_STEP = 0.995
_IDLE_STEPS_A_MEMORY = 16
_FIRST_OUTLOOK = [math.log(chance / (1 - chance)) for chance in (0.45, 0.75, 0.95)]
_FEW_GUESSES = 12  # up to so many, plain Python is faster than the calls into NumPy
_RECENT = 16 * records.OUTLOOK


class AcceptanceEstimator:
    def __init__(self, num_drafters: int, num_rows: int) -> None:
        # All corrections are one vector: the cells, each drafter's first choices and runners-up, each request and
        # drafter, and last a dummy that stands for the request in a runner-up.
        sizes = [num_drafters * records.CELLS_PER_DRAFTER, 2 * num_drafters, num_rows * num_drafters, 1]
        self._means = np.zeros(sum(sizes))
        self._variances, self._drifts = np.repeat([_CELL, _DRAFTER, _REQUEST, (0, 0)], sizes, axis=0).T.copy()
        self._num_drafters, self._first_request = num_drafters, sizes[0] + sizes[1]
        self._cells = self._means[: sizes[0]]
        self._drafters = self._means[sizes[0] : self._first_request].reshape(num_drafters, 2)
        self._requests = self._means[self._first_request : -1].reshape(num_rows, num_drafters)
        self._calibration: NDArray[np.float32] | None = None
        cells = np.arange(sizes[0])
        self._drafter_of_cell = cells // records.CELLS_PER_DRAFTER
        self._is_runner_up = cells % records.CELLS_PER_DRAFTER >= records.CELLS_PER_RANK
        self._owner_of_cell = sizes[0] + 2 * self._drafter_of_cell + self._is_runner_up

    def begin_request(self, row: int) -> None:
        first = self._first_request + row * self._num_drafters
        self._requests[row] = 0
        self._variances[first : first + self._num_drafters] = _REQUEST[0]

    def calibration(self) -> NDArray[np.float32]:
        if self._calibration is None:
            self._calibration = np.exp(self._cells + self._means[self._owner_of_cell]).astype(np.float32)
        return self._calibration

    def request_odds(self, rows: Ints) -> Floats:
        """[rows, drafters]"""
        return np.exp(self._requests[rows])

    def correction(self, drafter: int, rows: Ints) -> Floats:
        """Of the log-odds of a first choice, apart from that of its cell."""
        correction: Floats = self._drafters[drafter, 0] + self._requests[rows, drafter]
        return correction

    def learn(self, nodes: Records, rows: Ints) -> None:
        """From guesses whose parent was right. It is a Kalman step: the least certain correction moves the most."""
        (self.learn_one_by_one if len(nodes) <= _FEW_GUESSES else self.learn_as_arrays)(nodes, rows)
        self._calibration = None

    def learn_one_by_one(self, nodes: Records, rows: Ints) -> None:
        sums: dict[int, tuple[float, float, int]] = {}  # for each correction: curvature, surprise and guesses
        columns = nodes["cell"].tolist(), nodes["estimate"].tolist(), nodes["outcome"].tolist(), rows.tolist()
        for cell, chance, outcome, row in zip(*columns, strict=True):
            touched = [cell, self._owner_of_cell.item(cell)]
            if not self._is_runner_up.item(cell):
                touched.append(self._first_request + row * self._num_drafters + cell // records.CELLS_PER_DRAFTER)
            variances = [*map(self._variances.item, touched)]
            curvature, surprise, total = chance * (1 - chance), (outcome & records.RIGHT > 0) - chance, sum(variances)
            for place, variance in zip(touched, variances, strict=True):
                # The uncertainty of the other corrections counts as noise.
                weight = 1 / (1 + curvature * (total - variance))
                curvatures, surprises, guesses = sums.get(place, (0.0, 0.0, 0))
                sums[place] = curvatures + weight * curvature, surprises + weight * surprise, guesses + 1
        for place, (curvatures, surprises, guesses) in sums.items():
            variance = self._variances.item(place) / (1 + self._variances.item(place) * curvatures)
            self._means[place] = self._means.item(place) + variance * surprises
            self._variances[place] = variance + self._drifts.item(place) * guesses

    def learn_as_arrays(self, nodes: Records, rows: Ints) -> None:
        cells, chances = nodes["cell"].astype(np.int64), nodes["estimate"].astype(np.float64)
        drafters = self._drafter_of_cell[cells]
        requests = self._first_request + rows * self._num_drafters + drafters
        requests[self._is_runner_up[cells]] = len(self._means) - 1
        touched = np.array([cells, self._owner_of_cell[cells], requests])

        variances, curvatures = self._variances[touched], chances * (1 - chances)
        weights = 1 / (1 + curvatures * (variances.sum(axis=0) - variances))
        surprises = ((nodes["outcome"] & records.RIGHT) > 0) - chances
        touched, size = touched.ravel(), len(self._means)
        self._variances /= 1 + self._variances * np.bincount(touched, (weights * curvatures).ravel(), size)
        self._means += self._variances * np.bincount(touched, (weights * surprises).ravel(), size)
        self._variances += self._drifts * np.bincount(touched, minlength=size)

    def fade(self, drafter: int) -> None:
        """For a step in which it did not guess. Bad marks fade, so that a drafter that was given up is tried again."""
        for means in (self._drafters[drafter], self._requests[:, drafter]):
            np.maximum(means, _FADE_PER_IDLE_STEP * means, out=means)
        self._calibration = None


class Outlook:
    """How sure a draft model tends to be, before it has run."""

    def __init__(self) -> None:
        self._recent = deque(_FIRST_OUTLOOK * 4, _RECENT)  # log-odds, without the corrections for drafter and request
        self._typical, self._idle_steps = np.array(_FIRST_OUTLOOK), 0

    def chances(self, corrections: Floats) -> Floats:
        """[requests, OUTLOOK]: equally likely chances that its next first choice is right."""
        chances: Floats = 1 / (1 + np.exp(-self._typical - corrections[:, None]))
        return chances

    def note(self, chances: list[float], corrections: list[float]) -> None:
        bounded = (min(max(chance, 1e-4), 1 - 1e-4) for chance in chances[-_RECENT:])
        pairs = zip(bounded, corrections[-_RECENT:], strict=True)
        self._remember([math.log(chance / (1 - chance)) - correction for chance, correction in pairs])

    def note_idle_step(self) -> None:
        self._idle_steps += 1
        if self._idle_steps % _IDLE_STEPS_A_MEMORY == 0:
            self._remember(_FIRST_OUTLOOK)

    def _remember(self, log_odds: list[float]) -> None:
        self._recent.extend(log_odds)
        ordered, parts = sorted(self._recent), 2 * records.OUTLOOK
        self._typical = np.array([ordered[middle * len(ordered) // parts] for middle in range(1, parts, 2)])
