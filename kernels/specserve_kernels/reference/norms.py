"""The RMS norm in plain torch."""

import torch

from specserve_kernels.ops import Norm


def normalize(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    if norm is None:
        return x
    x = x.unflatten(-1, (-1, len(norm.weight)))
    return (x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight).flatten(-2)
