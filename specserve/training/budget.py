"""Divides the time between generating and training, and keeps count of it across a kill."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from specserve.models.config import ModelConfig

_SAMPLED_OUTPUTS = 3072  # about as many logits as a training step computes for a token
# Instructions for BF16 speed up nearly all of the engine's work, but not the trainer's optimizer and FP32 activations.
_MIXED_PRECISION_COST = 2.0
_LEAST_SHARE, _MOST_SHARE = 0.3, 0.85
_MOST_STARTING_SHARE = 0.15  # a GPU's first start compiles, and later ones are far shorter
_TIMING_SHARE, _LONGEST_TIMING = 0.04, 120.0


def generating_share(
    target: ModelConfig, drafter: ModelConfig, rows_per_root: float, epochs: float, is_mixed_precision: bool
) -> float:
    """An estimate from the arithmetic of generating and of training."""
    training = rows_per_root * (6 * drafter.active_layer_parameters + 4 * _SAMPLED_OUTPUTS * drafter.hidden_size)
    training *= _MIXED_PRECISION_COST if is_mixed_precision else 1
    generating = 2 * target.active_parameters
    return min(_MOST_SHARE, max(_LEAST_SHARE, generating / (generating + epochs * training)))


@dataclass
class Spent:
    """In seconds, by all runs of the command up to their last saves."""

    total: float = 0.0
    by_phase: dict[str, float] = field(default_factory=lambda: {"generating": 0.0, "training": 0.0})
    engine_start: float = 0.0  # the latest


class Budget:
    """Where the replies do not all fit on the disk, generating and training take turns, in rounds."""

    def __init__(self, seconds: float, share: float, spent: Spent, started: float) -> None:
        """`share` is generating's. This run has `started` at that time of the monotonic clock."""
        self.seconds, self._share, self._spent, self._counted_until = seconds, share, spent, started
        self._phase: str | None = None

    def spent(self) -> Spent:
        now, spent = time.monotonic(), self._spent
        spent.total += now - self._counted_until
        if self._phase:
            spent.by_phase[self._phase] += now - self._counted_until
        self._counted_until = now
        return spent

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        self.spent()
        self._phase = name
        try:
            yield
        finally:
            self.spent()
            self._phase = None

    @property
    def timing_seconds(self) -> float:
        """For the measurement at the end."""
        return min(_LONGEST_TIMING, _TIMING_SHARE * self.seconds)

    @property
    def generating_left(self) -> float:
        generated, trained = self.spent().by_phase.values()
        return max(0.0, self._share * (generated + trained + self._left) - generated)

    @property
    def training_left(self) -> float:
        return max(0.0, self._left - self.generating_left)

    @property
    def training_owed(self) -> float:
        """For what has been generated so far."""
        generated, trained = self.spent().by_phase.values()
        return min(self.training_left, generated * (1 - self._share) / self._share - trained)

    @property
    def training_progress(self) -> float:
        trained = self.spent().by_phase["training"]
        return trained / max(1e-9, trained + self.training_left)

    @property
    def _left(self) -> float:
        """The measurement starts two engines, which load the weights once."""
        spent = self.spent()
        starts = min(2 * spent.engine_start, _MOST_STARTING_SHARE * self.seconds)
        return max(0.0, self.seconds - spent.total - self.timing_seconds - starts)
