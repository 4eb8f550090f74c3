"""Activation-aware scaling (AWQ, arXiv 2306.00978): a weight column times s, its input divided by s.

A group's rounding step follows its largest weight, so the expected loss is

    sum over groups of  (sum over outputs of step^2) * (sum over the group's inputs of importance / s^2)

With a p-norm for the largest weight this is convex in log s, and every scale is searched by itself.
"""

import torch

from specserve.checkpoint.scheme import Scheme, row_chunks

_NORM_ORDER = 8
_ITERATIONS = 12
# The scales are folded into tensors that other runtimes hold in FP16.
_LARGEST_SCALE = 32


def search_scales(
    weight: torch.Tensor, importance: torch.Tensor, scheme: Scheme, sources: torch.Tensor
) -> torch.Tensor:
    """A scale for each source. `sources` names that of each input; grouped heads share their values' rows."""
    count = int(sources.max()) + 1
    scales = torch.ones(count, device=weight.device)
    weight = weight / weight.square().mean().sqrt().clamp(min=1e-30)
    importance = importance / importance.max()

    def by_source(grouped: torch.Tensor) -> torch.Tensor:
        return torch.zeros_like(scales).index_add_(0, sources, grouped.flatten()[: len(sources)])

    for _ in range(_ITERATIONS):
        costs = scheme.grouped(importance / scales[sources].square())
        steps, shares = _squared_steps(weight, scales[sources], scheme)
        gain, loss = by_source(costs * steps), by_source(shares * costs.sum(dim=1, keepdim=True))
        scales *= ((gain + 1e-30) / (loss + 1e-30)).pow(1.5 / (_NORM_ORDER + 2)).clamp(0.5, 2)
        scales = (scales / scales.log().mean().exp()).clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)
    return scales


def _squared_steps(weight: torch.Tensor, scales: torch.Tensor, scheme: Scheme) -> tuple[torch.Tensor, torch.Tensor]:
    """Summed over the outputs: each group's squared step [groups, 1], and each input's share of it [groups, size]."""
    shares = torch.zeros_like(scheme.grouped(scales))
    for rows in row_chunks(weight):
        powers = scheme.grouped(rows * scales).square_().clamp_(1e-8, 1e8).square_().square_()
        shares += powers.mul_(powers.sum(dim=-1, keepdim=True).pow(2 / _NORM_ORDER - 1)).sum(dim=0)
    return shares.sum(dim=1, keepdim=True), shares
