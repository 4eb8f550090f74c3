"""Error compensation among a matrix's outputs, on top of that among its inputs.

The whole model's KL is about trace(E^T F E H) for an error E in the weights. H is the Hessian of the inputs, and F
the Fisher information of the outputs (as in YAQA, arXiv 2505.22988). So outputs are quantized a block at a time, and
those that are left are moved to make up for the errors so far.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import cast

import torch

from specserve_kernels.quantized import QuantizedMatrix
from specserve_quant.methods.feedback import Feedback
from specserve_quant.methods.hessian import importance

_BLOCKS = 16
_DAMPING = 0.1


@dataclass(frozen=True)
class LayerGradients:
    """By the names within the layer. It lacks experts, and matrices that are rearranged before they run."""

    fishers: Mapping[str, torch.Tensor] = field(default_factory=dict)
    norms: Mapping[str, torch.Tensor] = field(default_factory=dict)  # |g| of each calibration token

    def fisher(self, names: Sequence[str]) -> torch.Tensor | None:
        """Of matrices that are solved as one. They are scaled alike, so that every block holds outputs of each."""
        if not self.fishers.keys() >= {*names}:
            return None
        parts = (self.fishers[name] / importance(self.fishers[name]).median() for name in names)
        return cast(torch.Tensor, torch.block_diag(*parts))

    def token_weights(self, names: Sequence[str]) -> torch.Tensor | None:
        if not (squares := [self.norms[name].square() for name in names if name in self.norms]):
            return None
        # The floor is for a matrix whose outputs reach nothing.
        return (torch.stack([one / one.mean().clamp(min=1e-30) for one in squares]).mean(dim=0) + 1e-4).sqrt()


def solve_by_outputs(
    weight: torch.Tensor, fisher: torch.Tensor, solve: Callable[[torch.Tensor], QuantizedMatrix]
) -> QuantizedMatrix:
    """`solve` quantizes some rows."""
    feedback = Feedback(fisher, _DAMPING)
    targets, coupling, parts = weight[feedback.order], feedback.coupling, []
    errors = torch.empty_like(targets)
    for first, end in pairwise(_borders(len(weight))):
        block = slice(first, end)
        pull = coupling[block, :first] @ errors[:first]
        move = torch.linalg.solve_triangular(coupling[block, block], pull, upper=False, unitriangular=True)
        parts.append(solve(targets[block] + move))
        errors[block] = targets[block] - parts[-1].dequantize()
    places = feedback.order.argsort()
    return QuantizedMatrix.stacked(parts).map_rows(lambda rows: rows[places])


def _borders(outputs: int) -> list[int]:
    """The blocks shrink, because few outputs are left to make up for the errors of the last ones."""
    return sorted({round(outputs * (1 - (left / _BLOCKS) ** 2)) for left in range(_BLOCKS + 1)})
