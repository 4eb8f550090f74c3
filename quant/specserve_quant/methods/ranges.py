"""Range search: clipping a group's extremes buys a finer step for the rest of it."""

from collections.abc import Callable, Sequence
from itertools import product

import torch

from specserve.checkpoint.scheme import Scheme, extremes, row_chunks

# From errors [groups, rows, size], which it may overwrite, to a loss [groups, rows].
Loss = Callable[[torch.Tensor], torch.Tensor]


def independent_loss(importance: torch.Tensor, scheme: Scheme) -> Loss:
    weights = scheme.grouped(importance)[..., None]
    return lambda errors: torch.bmm(errors.square_(), weights)[..., 0]


def correlated_loss(hessian: torch.Tensor, importance: torch.Tensor, scheme: Scheme) -> Loss:
    """The error in each group's own contribution to the output."""
    weights = scheme.grouped(importance)
    size = weights.shape[1]
    blocks = hessian.new_zeros(len(weights), size, size)
    for block, first in zip(blocks, range(0, len(hessian), size), strict=True):
        own = hessian[first : first + size, first : first + size]
        block[: len(own), : len(own)] = own
    blocks.diagonal(dim1=1, dim2=2).copy_(weights)
    return lambda errors: torch.bmm(errors, blocks).mul_(errors).sum(dim=-1)


def search_grids(
    weight: torch.Tensor, scheme: Scheme, loss: Loss, shrinks: Sequence[float]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The best scales and zero points, [outputs, groups], with each end of a range times any of `shrinks`."""
    pairs = [*zip(shrinks, shrinks, strict=True)] if scheme.symmetric else [*product(shrinks, shrinks)]
    factors = torch.tensor(pairs, device=weight.device)[..., None, None]
    chosen = []
    for rows in row_chunks(weight):
        groups = scheme.grouped(rows).transpose(0, 1).contiguous()
        low, high = extremes(groups)
        scales, zeros = scheme.grid(low * factors[:, 0], high * factors[:, 1])
        losses = []
        for scale, zero in zip(scales[..., None], zeros[..., None], strict=True):
            levels = scheme.nearest_levels(groups / scale, -zero, scheme.largest_code - zero)
            losses.append(loss(levels.mul_(scale).sub_(groups)))
        best = torch.stack(losses, dim=-1).argmin(dim=-1)[None]
        chosen.append((scales.gather(0, best)[0].T, zeros.gather(0, best)[0].T))
    all_scales, all_zeros = map(torch.cat, zip(*chosen, strict=True))
    return all_scales, all_zeros
