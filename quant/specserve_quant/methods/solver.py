"""The methods, each a choice among the same few steps."""

from dataclasses import dataclass, replace
from functools import partial

import torch

from specserve.checkpoint.scheme import Scheme
from specserve_kernels.quantized import QuantizedMatrix
from specserve_quant.methods import ranges
from specserve_quant.methods.feedback import Feedback, Polish
from specserve_quant.methods.hessian import damped_cholesky, importance
from specserve_quant.methods.output_feedback import solve_by_outputs
from specserve_quant.methods.scaling import search_scales

_SHRINKS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.73, 0.65)
# Feedback moves the weights after their grid is fixed, so a finer search would be lost.
_SHRINKS_BEFORE_FEEDBACK = (1.0, 0.93, 0.86, 0.78)
# FP4's levels are uneven and its scales coarse, so a wider range than the weights' own may fit them better.
_FP4_SHRINKS = (1.0, 1.5, 1.35, 1.2, 1.1, 0.93, 0.86)
# Times inputs over tokens: the fewer tokens a Hessian has seen, the more of its correlations are chance.
_DAMPING = 4
_DRIFT_DAMPING = 12
_HIGH_EFFORT_POLISH = 3
# Solving holds seven copies of its rows, so an output head is solved in pieces.
_MOST_ROWS, _PIECE_ROWS = 1 << 16, 1 << 13
# An error in a value reaches the output directly; one in a query or a key only shifts the attention.
_QKV_WEIGHTS = (1, 1, 2)


@dataclass(frozen=True)
class Method:
    scales_inputs: bool = False
    compensates: bool = False
    # Aims at the original model's activations, so that each matrix makes up for the errors of those before it.
    corrects_drift: bool = False
    polish_rounds: int = 0

    @property
    def is_calibrated(self) -> bool:
        return self.scales_inputs or self.compensates

    def at_high_effort(self) -> "Method":
        return replace(self, polish_rounds=_HIGH_EFFORT_POLISH if self.compensates else 0)


_EVERY_STEP = Method(scales_inputs=True, compensates=True, corrects_drift=True, polish_rounds=1)
METHODS = {
    **dict.fromkeys(("auto", "nvfp4", "mxfp4"), _EVERY_STEP),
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

    def solve(self, fisher: torch.Tensor | None = None) -> QuantizedMatrix:
        """With the Fisher information of the outputs, they too make up for each other's errors."""
        polish = Polish(self._hessian, self._feedback) if self._feedback and self._method.polish_rounds else None
        solve_rows = partial(self._solve_rows, self._scheme.fitted_to(self._weight), polish)
        if fisher is not None:
            return solve_by_outputs(self._weight, fisher, solve_rows)
        pieces = self._weight.split(_PIECE_ROWS) if len(self._weight) > _MOST_ROWS else [self._weight]
        return QuantizedMatrix.stacked([*map(solve_rows, pieces)])

    def _solve_rows(self, scheme: Scheme, polish: Polish | None, weight: torch.Tensor) -> QuantizedMatrix:
        feedback, inputs = self._feedback, weight.shape[1]
        if feedback is None:
            loss = ranges.correlated_loss(self._hessian, self._importance(), scheme)
            scales, zeros = ranges.search_grids(weight, scheme, loss, _SHRINKS)
            return scheme.matrix(
                scheme.codes(scheme.grouped(weight), scales, zeros).flatten(1)[:, :inputs], scales, zeros
            )

        loss = ranges.independent_loss(feedback.importance, scheme)
        shrinks = _FP4_SHRINKS if scheme.is_fp4 else _SHRINKS_BEFORE_FEEDBACK
        scales, zeros = ranges.search_grids(weight, scheme, loss, shrinks)
        levels = feedback.round(weight, scales, zeros, scheme)
        for _ in range(self._method.polish_rounds):
            assert polish
            levels, scales = polish.improve(weight, levels, scales, zeros, scheme)
        return scheme.matrix_of_levels(levels, scales, zeros)
