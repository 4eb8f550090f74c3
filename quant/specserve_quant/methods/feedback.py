"""Error-compensated rounding: each input's weights are rounded so as to make up for the errors of the others."""

import torch

from specserve.checkpoint.scheme import Scheme
from specserve_quant.methods.hessian import damped_cholesky, importance

_BLOCK = 64


class Feedback:
    """GPTQ (arXiv 2210.17323) in activation order, in the form that needs one Cholesky factor and no inverse."""

    def __init__(self, hessian: torch.Tensor, damping: float) -> None:
        self.order = hessian.diagonal().argsort(descending=True, stable=True)
        backwards = self.order.flip(0)
        factor, self.damping = damped_cholesky(hessian[backwards[:, None], backwards], damping)
        pivots = factor.diagonal().clone()
        # What an error in an input costs, once the inputs after it have made up for it.
        self.importance = pivots.flip(0).square()[self.order.argsort()]
        self.coupling = factor.div_(pivots).T.flip(0, 1)
        self.coupling.fill_diagonal_(0)

    def rescale(self, scales: torch.Tensor) -> None:
        """For inputs that are divided by `scales`."""
        ordered = scales[self.order]
        self.coupling.mul_(ordered[:, None]).div_(ordered)
        self.importance = self.importance / scales.square()

    def round(self, weight: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, scheme: Scheme) -> torch.Tensor:
        """Codes less their zero points, [outputs, inputs] in FP32."""
        return _sweep(weight, None, self.coupling, self.order, scales, zeros, scheme)


class Polish:
    """Finds better levels and scales, by coordinate descent on the same loss."""

    def __init__(self, hessian: torch.Tensor, feedback: Feedback) -> None:
        """`hessian` is damped in place."""
        hessian.diagonal().add_(importance(hessian), alpha=feedback.damping)
        order = feedback.order
        self._hessian, self._order = hessian, order
        self._coupling = hessian[order[:, None], order].div_(hessian.diagonal()[order, None]).fill_diagonal_(0)

    def improve(
        self, weight: torch.Tensor, levels: torch.Tensor, scales: torch.Tensor, zeros: torch.Tensor, scheme: Scheme
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scales, errors = _refit_scales(weight, levels, scales, self._hessian, scheme)
        return _sweep(weight, errors, self._coupling, self._order, scales, zeros, scheme), scales


def _refit_scales(
    weight: torch.Tensor, levels: torch.Tensor, scales: torch.Tensor, hessian: torch.Tensor, scheme: Scheme
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's least-squares scale in turn, and the errors that remain."""
    size, scales = scheme.group_size or weight.shape[1], scales.clone()
    errors = weight - levels * scales.repeat_interleave(size, dim=1)[:, : weight.shape[1]]
    for group, first in enumerate(range(0, weight.shape[1], size)):
        own = slice(first, first + size)
        slope = (errors @ hessian[own].T * levels[:, own]).sum(dim=1)
        curvature = (levels[:, own] @ hessian[own, own] * levels[:, own]).sum(dim=1)
        scales[:, group] = scheme.storable(scales[:, group] + slope / curvature.clamp(min=1e-30))
        errors[:, own] = weight[:, own] - levels[:, own] * scales[:, group, None]
    return scales, errors


def _sweep(
    weight: torch.Tensor,
    earlier_errors: torch.Tensor | None,
    coupling: torch.Tensor,
    order: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor,
    scheme: Scheme,
) -> torch.Tensor:
    """Rounds input i, in `order`, from its weights plus coupling[i] @ errors. Inputs are rows here."""
    targets = weight.T[order].contiguous()
    errors = torch.zeros_like(targets) if earlier_errors is None else earlier_errors.T[order].contiguous()
    levels = torch.empty_like(targets)
    grids = [*zip(*(grid.T.contiguous() for grid in (scales, -zeros, scheme.largest_code - zeros)), strict=True)]
    groups = (order // (scheme.group_size or len(order))).tolist()
    for first in range(0, len(order), _BLOCK):
        block = slice(first, first + _BLOCK)
        known = first if earlier_errors is None else len(order)
        own_errors, before = errors[block], errors[block].clone()
        wanted = torch.addmm(targets[block], coupling[block, :known], errors[:known])
        changes = own_errors.zero_().T
        rows = (wanted, coupling[block, block], levels[block], targets[block] - before, own_errors, groups[block])
        for want, weights, level, target, change, group in zip(*rows, strict=True):
            scale, lowest, highest = grids[group]
            level.copy_(scheme.nearest_levels(want.addmv_(changes, weights).div_(scale), lowest, highest))
            torch.addcmul(target, level, scale, value=-1, out=change)
        own_errors += before
    return levels[order.argsort()].T
