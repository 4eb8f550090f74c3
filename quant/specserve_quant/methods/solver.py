"""The methods, each a choice among the same few steps."""

from dataclasses import dataclass

import torch

from specserve.checkpoint.scheme import Scheme
from specserve_kernels.quantized import QuantizedMatrix
from specserve_quant.methods import ranges
from specserve_quant.methods.feedback import Feedback, polish
from specserve_quant.methods.hessian import damped_cholesky, importance
from specserve_quant.methods.scaling import search_scales

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.73, 0.65)
# Feedback moves the weights after their grid is fixed, so a finer search would be lost.
_SHRINKS_BEFORE_FEEDBACK = (1.0, 0.93, 0.86, 0.78)
# Times inputs over tokens: the fewer tokens a Hessian has seen, the more of its correlations are chance.
_DAMPING = 4
_DRIFT_DAMPING = 12
# An error in a value reaches the output directly; one in a query or a key only shifts the attention.
_QKV_WEIGHTS = (1, 1, 2)


@dataclass(frozen=True)
class Method:
    scales_inputs: bool = False
    compensates: bool = False
    # Aims at the original model's activations, so that each matrix makes up for the errors of those before it.
    corrects_drift: bool = False
    polishes: bool = False

    @property
    def is_calibrated(self) -> bool:
        return self.scales_inputs or self.compensates


METHODS = {
    "auto": Method(scales_inputs=True, compensates=True, corrects_drift=True, polishes=True),
    "awq": Method(scales_inputs=True),
    "gptq": Method(compensates=True),
    **dict.fromkeys(("rtn", "int8", "fp8", "none"), Method()),
}


def fitting_damping(inputs: int, tokens: int) -> float:
    return min(max(_DAMPING * inputs / tokens, 0.01), 10)


def aim_at_original(weight: torch.Tensor, hessian: torch.Tensor, drift: torch.Tensor, tokens: int) -> torch.Tensor:
    """The weights that best yield the original's outputs. `drift` is (wanted - actual outputs)^T @ inputs."""
    factor, _ = damped_cholesky(hessian, min(_DRIFT_DAMPING * len(hessian) / tokens, 100))
    return weight + torch.cholesky_solve(drift.T, factor).T


class Solver:
    """Quantizes one matrix. It takes over `hessian`."""

    def __init__(self, weight: torch.Tensor, hessian: torch.Tensor, scheme: Scheme, method: Method, damping: float):
        self._weight, self._hessian, self._scheme, self._method = weight, hessian, scheme, method
        self._feedback = Feedback(hessian, damping) if method.compensates else None
        self.raised_damping = self._feedback.damping if self._feedback and self._feedback.damping > damping else None

    def _importance(self) -> torch.Tensor:
        return self._feedback.importance if self._feedback else importance(self._hessian)

    def search_scales(self, sources: torch.Tensor, rows: list[int]) -> torch.Tensor:
        """`rows` are those of the stacked matrices, which count alike whatever the size of their weights."""
        parts = zip(self._weight.split(rows), _QKV_WEIGHTS, strict=False)
        alike = [part * (factor / part.square().mean().sqrt().clamp(min=1e-30)) for part, factor in parts]
        return search_scales(torch.cat(alike), self._importance(), self._scheme, sources)

    def rescale(self, scales: torch.Tensor) -> None:
        """For inputs that are divided by `scales`."""
        self._weight = self._weight * scales
        self._hessian.div_(scales).div_(scales[:, None])
        if self._feedback:
            self._feedback.rescale(scales)

    def solve(self) -> QuantizedMatrix:
        weight, scheme, feedback = self._weight, self._scheme, self._feedback
        inputs = weight.shape[1]
        if feedback is None:
            loss = ranges.correlated_loss(self._hessian, self._importance(), scheme)
            scales, zeros = ranges.search_grids(weight, scheme, loss, _SHRINKS)
            return scheme.matrix(
                scheme.codes(scheme.grouped(weight), scales, zeros).flatten(1)[:, :inputs], scales, zeros
            )

        loss = ranges.independent_loss(feedback.importance, scheme)
        scales, zeros = ranges.search_grids(weight, scheme, loss, _SHRINKS_BEFORE_FEEDBACK)
        levels = feedback.round(weight, scales, zeros, scheme)
        if self._method.polishes:
            levels, scales = polish(weight, levels, scales, zeros, self._hessian, feedback, scheme)
        codes = (scheme.grouped(levels) + zeros[..., None]).flatten(1)[:, :inputs]
        return scheme.matrix(codes.to(torch.uint8).contiguous(), scales, zeros)
