"""Multi-head latent attention (MLA), rewritten so that it runs on the compressed cache.

A head's key is `up @ latent`, so its score is also `(up^T @ query) . latent`, and its output is `up @` the mix of the
latents. The files rotate neighbouring dimensions, and the kernels the two halves, so both are reordered on the way.
"""

from dataclasses import dataclass

import torch

from specserve.models.layer_shape import LayerShape, MLAConfig
from specserve.models.layers.attention import LayerCache, TokenMixer
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import ExpertWeights, Norm, Rope, Weight


@dataclass(frozen=True)
class MLA(TokenMixer):
    """Keys and values are never expanded: each head takes its query into the latent space, and its output back."""

    query_down: Weight | None
    query_norm: Norm | None  # after that
    query: Weight
    into_latent: ExpertWeights  # one for each head
    latent: Weight
    latent_norm: Norm
    latent_columns: torch.Tensor  # of a row of qkv, for the outputs of `latent`
    out_of_latent: ExpertWeights

    def low_query(self, space: Workspace, x: Activations, norm: Norm | None) -> Activations:
        assert self.query_down
        return space.linear("low query", x, self.query_down, norm)

    def project_and_cache(self, space: Workspace, x: Activations, norm: Norm | None, cache: LayerCache) -> Activations:
        latent = space.linear("latent", x, self.latent, norm)
        if self.query_down:
            x, norm = self.low_query(space, x, norm), self.query_norm
        queries = space.expert_linear("latent queries", space.linear("queries", x, self.query, norm), self.into_latent)
        qkv = space.activations("qkv", queries.width + latent.width)
        space.ops.place(queries, qkv)
        space.ops.place(latent, qkv, self.latent_columns)
        space.ops.rope_and_cache(qkv, Rope(cache.rope_table, value_norm=self.latent_norm), cache.metadata, cache.cache)
        return qkv

    def output_inputs(self, space: Workspace, mixed: Activations) -> Activations:
        return super().output_inputs(space, space.expert_linear("values", mixed, self.out_of_latent))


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
