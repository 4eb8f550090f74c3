"""The second moments of a matrix's inputs. An error E in the weights costs trace(E H E^T) in the outputs."""

from collections.abc import Iterator
from itertools import chain

import torch

from specserve.errors import QuantizationError

_STRIP = 384
_DAMPING_STEP = 10
_LEAST_DAMPING = 1e-4
_MOST_DAMPING = 1e3


class Hessian:
    def __init__(self, width: int, device: torch.device) -> None:
        self._upper = torch.zeros(width, width, device=device)

    def add(self, inputs: torch.Tensor) -> None:
        """Sums only the strips from the diagonal on, which is little more than half the work."""
        for first in range(0, inputs.shape[1], _STRIP):
            self._upper[first : first + _STRIP, first:].addmm_(inputs[:, first : first + _STRIP].T, inputs[:, first:])

    def total(self) -> torch.Tensor:
        return self._upper.triu_().add_(self._upper.triu(1).T)


def hessian_of(batches: Iterator[torch.Tensor]) -> torch.Tensor:
    first = next(batches)
    hessian = Hessian(first.shape[1], first.device)
    for inputs in chain([first], batches):
        hessian.add(inputs)
    return hessian.total()


def importance(hessian: torch.Tensor) -> torch.Tensor:
    """The diagonal, with a floor: an input that calibration never reached may still matter."""
    diagonal = hessian.diagonal()
    typical = diagonal.median()
    return diagonal + (0.1 * typical if typical > 0 else diagonal.mean().clamp(min=1e-20))


def damped_cholesky(hessian: torch.Tensor, damping: float) -> tuple[torch.Tensor, float]:
    """The lower factor of H + damping * diag(importance), and the damping, raised as far as that needed.

    Each input is damped by its own size. By the mean, a few huge inputs would drown all the others.
    """
    ridge = importance(hessian)
    while damping <= _MOST_DAMPING:
        damped = hessian.clone()
        damped.diagonal().add_(ridge, alpha=damping)
        factor, failed = torch.linalg.cholesky_ex(damped)
        # A pivot this small is rounding noise, though the factorization let it pass.
        if not failed and (factor.diagonal().square() > 1e-5 * ridge).all():
            return factor, damping
        damping = max(damping * _DAMPING_STEP, _LEAST_DAMPING)
    raise QuantizationError("the activations are not finite")
