"""Multi-head latent attention (MLA), rewritten so that it runs on the compressed cache.

A head's key is `up @ latent`, so its score is also `(up^T @ query) . latent`, and its output is `up @` the mix of the
latents. Most files rotate neighbouring dimensions, and the kernels the two halves, so both are reordered on the way.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from specserve.distributed.tp_group import TPGroup
from specserve.models.layer_shape import (
    LATENT_DOWN,
    LATENT_NORM,
    LATENT_UP,
    LOW_QUERY_NORM,
    OUTPUT,
    QUERY,
    QUERY_DOWN,
    QUERY_UP,
    MatrixShape,
    NormShape,
    Parts,
)
from specserve.models.layers.attention import KvMixer, KvMixerConfig
from specserve.models.layers.mixer import LayerCache
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import CacheSpec, ExpertWeights, Norm, Rope, Weight

if TYPE_CHECKING:
    from specserve.models.layer_loader import LayerLoader

_LATENT_NORM_EPS = 1e-6  # whatever the config says of the other norms


@dataclass(frozen=True, kw_only=True)
class MLAConfig(KvMixerConfig):
    """Every head's key and value follow from one vector of `rank`. The rotated part of a key is shared as it is."""

    kv_heads: int = 1
    rank: int
    rope_dim: int
    plain_dim: int  # the rest of a head's query and key
    query_rank: int | None
    rotates_neighbours: bool = True  # otherwise the files rotate the two halves, as the kernels do

    @property
    def readers(self) -> list[str]:
        return [QUERY if self.query_rank is None else QUERY_DOWN, LATENT_DOWN]

    def parts(self, hidden_size: int, norm_eps: float) -> Parts:
        queries = self.heads * (self.plain_dim + self.rope_dim)
        matrices = {
            LATENT_DOWN: MatrixShape(hidden_size, self.rank + self.rope_dim, self.qkv_bias),
            LATENT_UP: MatrixShape(self.rank, self.heads * (self.plain_dim + self.head_dim), False),
        }
        norms = {LATENT_NORM: NormShape(self.rank, _LATENT_NORM_EPS)}
        if self.query_rank is None:
            matrices[QUERY] = MatrixShape(hidden_size, queries, False)
        else:
            matrices[QUERY_DOWN] = MatrixShape(hidden_size, self.query_rank, self.qkv_bias)
            matrices[QUERY_UP] = MatrixShape(self.query_rank, queries, False)
            norms[LOW_QUERY_NORM] = NormShape(self.query_rank, _LATENT_NORM_EPS)
        return Parts(matrices=matrices | {OUTPUT: self._output_shape(hidden_size)}, norms=norms)

    def cache_spec(self, dtype: torch.dtype, ranks: int) -> CacheSpec:
        return replace(super().cache_spec(dtype, ranks), head_dim=self.rank, rope_dim=self.rope_dim)

    def own_outputs(self, tp_group: TPGroup, name: str, outputs: int) -> slice:
        return slice(0, outputs) if name in (LATENT_DOWN, QUERY_DOWN) else tp_group.share(outputs)

    def load(self, loader: "LayerLoader") -> "MLA":
        is_low, up = self.query_rank is not None, loader.own_outputs(LATENT_UP).matrix
        into, out_of = (
            loader.stack([loader.pack_unrounded(matrix) for matrix in matrices])
            for matrices in self._absorb(up if isinstance(up, torch.Tensor) else up.dequantize())
        )
        return MLA(
            **loader.mixer_ends(),
            kv_scales=loader.kv_scales(self.kv_heads),
            query_down=loader.column_parallel([QUERY_DOWN]) if is_low else None,
            query_norm=loader.norms.get(LOW_QUERY_NORM),
            query=loader.column_parallel([QUERY_UP if is_low else QUERY]),
            into_latent=into,
            latent=loader.column_parallel([LATENT_DOWN]),
            latent_norm=loader.norms[LATENT_NORM],
            latent_columns=self._columns(into.count).to(loader.device),
            out_of_latent=out_of,
        )

    def _rope_order(self) -> torch.Tensor:
        """For each rotated dimension of the kernels, that of the files."""
        order = torch.arange(self.rope_dim)
        return order.view(-1, 2).T.flatten() if self.rotates_neighbours else order

    def _absorb(self, up: torch.Tensor) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
        """For each head: the matrix from its query to the cache's, and that from a mix of latents to its output."""
        keys, values = up.unflatten(0, (-1, self.plain_dim + self.head_dim)).tensor_split([self.plain_dim], dim=1)
        into = up.new_zeros(len(keys), self.rope_dim + self.rank, self.plain_dim + self.rope_dim)
        into[:, torch.arange(self.rope_dim), self.plain_dim + self._rope_order()] = 1
        into[:, self.rope_dim :, : self.plain_dim] = keys.transpose(1, 2)
        return list(into), list(values)

    def _columns(self, heads: int) -> torch.Tensor:
        """Where a row of qkv takes the latent and then the rotated key, in the order in which they are computed."""
        own = torch.cat([self.rope_dim + torch.arange(self.rank), self._rope_order().argsort()])
        return (heads * (self.rope_dim + self.rank) + own).int()


@dataclass(frozen=True, kw_only=True)
class MLA(KvMixer):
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
