"""Rounds keys to FP8 so that their errors cancel in the scores.

Rounding keys causes most of an FP8 cache's loss. But a key matters only through its products with queries, and a head's
queries resemble each other. So the queries of the key's own token stand in for the later ones, and a few elements are
rounded to their farther neighbour, where that lowers

    the sum over those queries of (query . error)^2 + the mean square of the query's elements * |error|^2.

The second term is what a query in a random direction would lose. The result depends on the token's own row alone, so
it is batch-invariant.
"""

import torch

from specserve_kernels.ops import KEY_MOVES


def round_keys(keys: torch.Tensor, queries: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`keys` is [rows, KV heads, width], within the range of `dtype`, and `queries` [rows, KV heads, group, width]."""
    nearest = keys.to(dtype)
    away = (keys.abs() - nearest.float().abs()).sign().to(torch.int8)
    farther = (nearest.view(torch.int8) + away).view(dtype).float()
    rounded, mean_square = nearest.float(), queries.square().sum(dim=2).mean(dim=2, keepdim=True)
    for _ in range(KEY_MOVES):
        errors, steps = rounded - keys, farther - rounded
        scores = (queries * errors[:, :, None]).sum(dim=3, keepdim=True)
        moved_scores = scores + queries * steps[:, :, None]
        costs = (moved_scores**2 - scores**2).sum(dim=2) + mean_square * ((errors + steps) ** 2 - errors**2)
        least, best = costs.min(dim=2, keepdim=True)
        rounded = torch.where((torch.arange(keys.shape[2], device=keys.device) == best) & (least < 0), farther, rounded)
    return rounded
