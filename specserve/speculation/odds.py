"""Learns how often a drafter's guesses are right.

The log-odds of a guess are those that the drafter states, plus three learned leans: of the drafter, of that kind of
guess at that confidence, and of the request.
"""

import math
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from specserve.scheduler.sequence import Sequence

_SUREST = 0.99
_FADE_PER_IDLE_STEP = 0.995
_IDLE_STEPS_A_MEMORY = 16
_FIRST_OUTLOOK = (0.45, 0.75, 0.95)
_RECENT = 16 * len(_FIRST_OUTLOOK)


def _log_odds(chance: float) -> float:
    chance = min(max(1 - _SUREST, chance), _SUREST)
    return math.log(chance / (1 - chance))


def _chance(log_odds: float) -> float:
    return 0.5 + 0.5 * math.tanh(log_odds / 2)


@dataclass(slots=True)
class _Lean:
    variance: float
    drift: float  # the variance that each guess adds, so that it never stops learning
    mean: float = 0.0


class Estimate(NamedTuple):
    stated: float
    leans: tuple[_Lean, ...]  # of the kind first

    @property
    def chance(self) -> float:
        return _chance(self.stated + sum(lean.mean for lean in self.leans))

    def learn(self, is_right: bool) -> None:
        """A Kalman step: the least certain lean takes most of the surprise."""
        chance = self.chance
        curvature = chance * (1 - chance)
        scale = 1 + curvature * sum(lean.variance for lean in self.leans)
        for lean in self.leans:
            lean.mean += lean.variance * (is_right - chance) / scale
            lean.variance += lean.drift - lean.variance**2 * curvature / scale


class Odds:
    def __init__(self) -> None:
        self._own, self._runners_up = _Lean(0.4, 0.001), _Lean(0.4, 0.001)
        self._by_kind: dict[Hashable, _Lean] = {}
        self._by_request: WeakKeyDictionary[Sequence, _Lean] = WeakKeyDictionary()
        self._recent = deque(map(_log_odds, _FIRST_OUTLOOK * 4), _RECENT)
        self._typical: list[float] = []
        self._idle_steps, self._has_guessed = 0, False

    def estimate(self, sequence: Sequence, confidence: float, kind: Hashable, is_runner_up: bool) -> Estimate:
        stated, self._has_guessed = _log_odds(confidence), True
        key = kind, round(2 * stated)
        lean = self._by_kind.get(key) or self._by_kind.setdefault(key, _Lean(0.25, 0.0002))
        if is_runner_up:  # it does well where the first choice does badly, so it must not share that one's leans
            return Estimate(stated, (lean, self._runners_up))
        return Estimate(stated, (lean, self._own, self._of_request(sequence)))

    def note_first_choice(self, estimate: Estimate) -> None:
        self._recent.append(estimate.stated + estimate.leans[0].mean)
        self._typical = []

    def outlook(self, sequence: Sequence) -> list[float]:
        """Equally likely chances for the drafter's next first choice."""
        if not self._typical:
            ordered, parts = sorted(self._recent), len(_FIRST_OUTLOOK)
            self._typical = [ordered[(2 * part + 1) * len(ordered) // (2 * parts)] for part in range(parts)]
        lean = self._own.mean + self._of_request(sequence).mean
        return [_chance(log_odds + lean) for log_odds in self._typical]

    def end_step(self) -> None:
        """In steps without a guess bad marks fade, so a drafter that was given up is tried again."""
        had_guessed, self._has_guessed = self._has_guessed, False
        if had_guessed:
            return
        for lean in (self._own, self._runners_up, *self._by_request.values()):
            lean.mean *= _FADE_PER_IDLE_STEP if lean.mean < 0 else 1
        self._idle_steps += 1
        if self._idle_steps % _IDLE_STEPS_A_MEMORY == 0:
            self._recent.extend(map(_log_odds, _FIRST_OUTLOOK))
            self._typical = []

    def _of_request(self, sequence: Sequence) -> _Lean:
        return self._by_request.get(sequence) or self._by_request.setdefault(sequence, _Lean(0.2, 0.003))
