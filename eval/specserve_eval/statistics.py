"""Tests and intervals for paired right-or-wrong items. Margins and differences are fractions of the items."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from statistics import NormalDist
from typing import Self

import numpy as np
from scipy.optimize import brentq
from scipy.special import betaincinv

# A wrong verdict has the chance 5%: 1% at any of the looks, and 4% after the last item.
EARLY_ALPHA, FINAL_ALPHA = 0.01, 0.04
POWER = 0.8
_BETS = (np.arange(20) + 0.5) / 20  # as shares of the largest bet that cannot lose everything


def critical_z(alpha: float) -> float:
    return NormalDist().inv_cdf(1 - alpha)


@dataclass(frozen=True)
class Tally:
    items: int = 0
    gained: int = 0  # the candidate is right and the baseline is wrong
    lost: int = 0

    @classmethod
    def of(cls, differences: Iterable[int]) -> Self:
        listed = list(differences)
        return cls(len(listed), listed.count(1), listed.count(-1))

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.items + other.items, self.gained + other.gained, self.lost + other.lost)

    @property
    def difference(self) -> float:
        return (self.gained - self.lost) / max(1, self.items)

    @property
    def flip_rate(self) -> float:
        return (self.gained + self.lost) / max(1, self.items)


def log_evidence(tally: Tally, margin: float) -> tuple[float, float]:
    """The logarithms of two e-values: that the loss is below the margin, and that it is above.

    Each is the mean wealth of gamblers who bet on every item against a loss of exactly the margin. If they are wrong,
    it ever reaches 1 / alpha with a chance of at most alpha (Ville's inequality), however often one looks.
    """
    counts = np.array([tally.gained, tally.items - tally.gained - tally.lost, tally.lost])
    below, above = (float(np.logaddexp.reduce(gains @ counts)) - math.log(len(_BETS)) for gains in _log_gains(margin))
    return below, above


@lru_cache
def _log_gains(margin: float) -> list[np.ndarray]:
    """For each side, of each bet on an item that is gained, unchanged or lost."""
    returns = np.array([1, 0, -1]) + margin
    return [np.log1p(np.outer(_BETS * largest, returns)) for largest in (1 / (1 - margin), -1 / (1 + margin))]


def score_z(tally: Tally, difference: float) -> float:
    """Tango's score statistic (Statistics in Medicine 17, 1998) against this true difference."""
    items, gained, lost = tally.items, tally.gained, tally.lost
    linear = (2 * items - gained + lost) * difference - gained - lost
    root = math.sqrt(max(0.0, linear**2 + 8 * items * lost * difference * (1 - difference)))
    likeliest_loss_rate = (root - linear) / (4 * items)
    variance = items * (2 * likeliest_loss_rate + difference * (1 - difference))
    return (gained - lost - items * difference) / math.sqrt(max(variance, 1e-18))


def difference_interval(tally: Tally) -> tuple[float, float]:
    """The differences that the final test rejects in neither direction."""

    def bound(end: int) -> float:
        if tally.difference == end:
            return end
        critical = -end * critical_z(FINAL_ALPHA)
        return float(brentq(lambda difference: score_z(tally, difference) - critical, tally.difference, end))

    return bound(-1), bound(1)


def accuracy_interval(right: int, items: int, alpha: float = FINAL_ALPHA) -> tuple[float, float]:
    """Clopper and Pearson's, with `alpha` on each side."""
    low = betaincinv(right, items - right + 1, alpha) if right else 0
    high = betaincinv(right + 1, items - right, 1 - alpha) if right < items else 1
    return float(low), float(high)


def fewest_items(margin: float) -> int:
    """Below this many, even two models that agree on every item do not pass."""
    return math.ceil(critical_z(FINAL_ALPHA) ** 2 * (1 - margin) / margin)


def fewest_prompts(max_changed: float) -> int:
    """The same without labels, where the final test is exact."""
    return math.ceil(math.log(FINAL_ALPHA) / math.log1p(-max_changed))


def resolving_power() -> float:
    """A gap between the true loss and the margin is likely to be shown by this * variance / gap**2 items."""
    return (critical_z(FINAL_ALPHA) + critical_z(1 - POWER)) ** 2


def items_to_decide(tally: Tally, margin: float) -> int | None:
    """How many would probably give a verdict, if they are like those so far. None if the loss is the margin."""
    gap = abs(tally.difference + margin)
    if gap < 1e-9:
        return None
    variance = max(tally.flip_rate, margin) - min(tally.difference**2, margin**2)
    return max(math.ceil(resolving_power() * variance / gap**2), tally.items + 1)
