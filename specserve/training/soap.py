"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of a matrix's gradients. It needs far fewer tokens than Adam.

Only a matrix's shorter side is rotated, which keeps a step cheap beside a small batch. A vector gets plain Adam.
"""

import math
from collections.abc import Mapping

import torch

_MOMENTUM, _SQUARES, _COVARIANCE = 0.85, 0.95, 0.95
_STEPS_PER_BASIS = 25
_EARLY_BASES = (4, 10)  # the first gradients say little


class Soap:
    def __init__(self, parameters: Mapping[str, torch.Tensor], rates: Mapping[str, float]) -> None:
        """`rates` are each parameter's learning rate at its peak."""
        self._parameters, self._rates = parameters, rates
        self._states = {name: _State(parameter) for name, parameter in parameters.items()}

    @staticmethod
    def state_numbers(shape: torch.Size) -> int:
        return 2 * math.prod(shape) + (2 * min(shape) ** 2 if len(shape) == 2 else 0)

    @torch.no_grad()
    def step(self, number: int, rate: float) -> None:
        """Steps count from 1. `rate` is a share of the peak. It uses up the gradients."""
        unbiased = rate * math.sqrt(1 - _SQUARES**number) / (1 - _MOMENTUM**number)
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                parameter.sub_(self._states[name].update(parameter.grad, number), alpha=unbiased * self._rates[name])
                parameter.grad = None

    def tensors(self) -> dict[str, torch.Tensor]:
        """Its whole state. Writing to these restores one."""
        return {f"{name}:{key}": one for name, state in self._states.items() for key, one in vars(state).items()}


class _State:
    """The moments are in the rotated space, with the rotated side last."""

    def __init__(self, parameter: torch.Tensor) -> None:
        self.momentum = torch.zeros_like(_shorter_last(parameter), memory_format=torch.contiguous_format)
        self.squares = torch.zeros_like(self.momentum)
        side = min(parameter.shape) if parameter.ndim == 2 else 0
        self.covariance, self.basis = parameter.new_zeros(side, side), torch.eye(side, device=parameter.device)

    def update(self, gradient: torch.Tensor, number: int) -> torch.Tensor:
        if gradient.ndim != 2:
            return self._adam(gradient)
        own = _shorter_last(gradient)
        if number < max(_EARLY_BASES) or number % 2:
            self.covariance.addmm_(own.T, own, beta=_COVARIANCE)
        if number == 1:
            self.basis.copy_(torch.linalg.eigh(_well_scaled(self.covariance)).eigenvectors.flip(1))
        elif number in _EARLY_BASES or number % _STEPS_PER_BASIS == 0:
            self._refine_basis()
        update = self._adam(own @ self.basis)
        return update @ self.basis.T if own is gradient else self.basis @ update.T

    def _adam(self, gradient: torch.Tensor) -> torch.Tensor:
        self.momentum.lerp_(gradient, 1 - _MOMENTUM)
        self.squares.mul_(_SQUARES).addcmul_(gradient, gradient, value=1 - _SQUARES)
        return self.momentum / self.squares.sqrt().add_(1e-12)

    def _refine_basis(self) -> None:
        """One step of the power method. Each direction keeps its second moments."""
        images = _well_scaled(self.covariance) @ self.basis
        order = (self.basis * images).sum(dim=0).argsort(descending=True)
        basis = torch.linalg.qr(images[:, order]).Q
        self.momentum.copy_(self.momentum @ (self.basis.T @ basis))
        self.squares.copy_(self.squares[:, order])
        self.basis.copy_(basis)


def _shorter_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.T if tensor.ndim == 2 and tensor.shape[0] < tensor.shape[1] else tensor


def _well_scaled(covariance: torch.Tensor) -> torch.Tensor:
    """Gradients may be tiny or of low rank, and the solvers need neither."""
    scaled = covariance / covariance.diagonal().mean().clamp(min=1e-30)
    return scaled + 1e-6 * torch.eye(len(scaled), device=scaled.device)
