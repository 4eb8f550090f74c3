"""Rewrites latent attention so that it runs on the compressed cache.

A head's key is `up @ latent`, so its score is also `(up^T @ query) . latent`, and its output is `up @` the mix of the
latents. The files rotate neighbouring dimensions, and the kernels the two halves, so both are reordered on the way.
"""

import torch

from specserve.models.layer_shape import LayerShape, MLAConfig


def _halves_from_pairs(width: int) -> torch.Tensor:
    return torch.arange(width).view(-1, 2).T.flatten()


def absorb(up: torch.Tensor, shape: LayerShape) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """For each head: the matrix from its query to the cache's, and that from a mix of latents to its output."""
    latent = shape.latent
    assert latent
    keys, values = up.unflatten(0, (-1, latent.plain_dim + shape.head_dim)).tensor_split([latent.plain_dim], dim=1)
    into = up.new_zeros(len(keys), latent.rope_dim + latent.rank, latent.plain_dim + latent.rope_dim)
    into[:, torch.arange(latent.rope_dim), latent.plain_dim + _halves_from_pairs(latent.rope_dim)] = 1
    into[:, latent.rope_dim :, : latent.plain_dim] = keys.transpose(1, 2)
    return list(into), list(values)


def columns(latent: MLAConfig, heads: int) -> torch.Tensor:
    """Where a row of qkv takes the latent and then the rotated key, in the order in which they are computed."""
    own = torch.cat([latent.rope_dim + torch.arange(latent.rank), _halves_from_pairs(latent.rope_dim).argsort()])
    return (heads * (latent.rope_dim + latent.rank) + own).int()
