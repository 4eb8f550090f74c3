"""Attention over the KV cache: multi-head, grouped-query (GQA) or sliding-window."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from specserve.distributed.tp_group import TPGroup
from specserve.models.layer_shape import (
    KEY,
    KEY_NORM,
    OUTPUT,
    QUERY,
    QUERY_NORM,
    SINKS,
    VALUE,
    MatrixShape,
    MixerConfig,
    NormShape,
    Parts,
)
from specserve.models.layers.mixer import LayerCache, TokenMixer
from specserve.models.rope import RopeSpec
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Activation, CacheSpec, Norm, Rope, Weight

if TYPE_CHECKING:
    from specserve.models.layer_loader import LayerLoader


@dataclass(frozen=True, kw_only=True)
class KvMixerConfig(MixerConfig):
    """Of a mixer that attends to a KV cache."""

    output = OUTPUT

    heads: int
    kv_heads: int
    head_dim: int  # of a value
    window: int | None = None
    rope: RopeSpec | None = None  # if it is not the model's
    score_scale: float | None = None
    qkv_bias: bool = False
    output_bias: bool = False
    # It computes no keys or values. It attends to those of the last layer before it that does, and has its window.
    borrows_kv: bool = False

    def cache_spec(self, dtype: torch.dtype, ranks: int) -> CacheSpec:
        return CacheSpec(
            max(1, self.kv_heads // ranks),
            self.head_dim,
            dtype,
            self.window,
            stated_scale=self.score_scale,
            is_borrowed=self.borrows_kv,
        )

    def can_shard(self, ranks: int) -> bool:
        """Where KV heads are fewer than ranks, each is held by several."""
        return self.heads % ranks == 0 and max(ranks, self.kv_heads) % min(ranks, self.kv_heads) == 0

    def _output_shape(self, hidden_size: int) -> MatrixShape:
        return MatrixShape(self.heads * self.head_dim, hidden_size, self.output_bias)


@dataclass(frozen=True, kw_only=True)
class KvMixer(TokenMixer[LayerCache]):
    sinks: torch.Tensor | None = None  # [query heads]

    @abstractmethod
    def project_and_cache(self, space: Workspace, x: Activations, norm: Norm | None, cache: LayerCache) -> Activations:
        """Caches the keys and values, and returns a row of qkv with the rotated queries."""

    def mix(
        self, space: Workspace, x: Activations, cache: LayerCache, totals: torch.Tensor | None = None
    ) -> Activations:
        qkv, spec = self.project_and_cache(space, x, self.norm, cache), cache.cache.spec
        if totals is not None:
            space.ops.weigh_keys(qkv, cache.metadata, cache.cache, totals)
        attended = space.activations("attended", spec.query_heads(qkv.width) * spec.head_dim)
        space.ops.attention(qkv, cache.metadata, cache.cache, attended, self.sinks)
        return attended


class QueryScaling(NamedTuple):
    """A query is multiplied by the factor of its position // period."""

    period: int
    factors: tuple[float, ...]


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(KvMixerConfig):
    qk_norm: bool = False
    value_norm_eps: float | None = None  # if values have a norm, which has no weight
    values_are_keys: bool = False  # before the norms and the rotation
    has_gate: bool = False  # on its output; each head of the query matrix is then a query and a gate
    has_sinks: bool = False
    query_scaling: QueryScaling | None = None

    @property
    def readers(self) -> list[str]:
        if self.borrows_kv:
            return [QUERY]
        return [QUERY, KEY] if self.values_are_keys else [QUERY, KEY, VALUE]

    def parts(self, hidden_size: int, norm_eps: float) -> Parts:
        heads = {QUERY: self.heads * (2 if self.has_gate else 1), KEY: self.kv_heads, VALUE: self.kv_heads}
        matrices = {name: MatrixShape(hidden_size, heads[name] * self.head_dim, self.qkv_bias) for name in self.readers}
        norms = [QUERY_NORM] if self.borrows_kv else [QUERY_NORM, KEY_NORM]
        return Parts(
            matrices=matrices | {OUTPUT: self._output_shape(hidden_size)},
            norms=dict.fromkeys(norms, NormShape(self.head_dim, norm_eps)) if self.qk_norm else {},
            tensors={SINKS: (self.heads,)} if self.has_sinks else {},
        )

    def own_outputs(self, tp_group: TPGroup, name: str, outputs: int) -> slice:
        return tp_group.share(outputs, self.head_dim if name in (KEY, VALUE) else 1)

    def load(self, loader: "LayerLoader") -> "Attention":
        shards, gate = {name: loader.own_outputs(name) for name in self.readers}, None
        if self.has_gate:
            rows = torch.arange(shards[QUERY].matrix.shape[0]).view(-1, 2, self.head_dim)
            gate = loader.pack({QUERY: shards[QUERY].rows(rows[:, 1].flatten())})
            shards[QUERY] = shards[QUERY].rows(rows[:, 0].flatten())
        if KEY in shards and self.values_are_keys:  # a second copy is under 1% of a model, and needs no other kernel
            shards[VALUE] = shards[KEY]
        return Attention(
            **loader.mixer_ends(),
            kv_scales=loader.kv_scales(self.kv_heads),
            sinks=loader.tensor(SINKS)[loader.tp_group.share(self.heads)] if self.has_sinks else None,
            qkv=loader.pack(shards),
            rope=self._rope(loader),
            gate=gate,
        )

    def _rope(self, loader: "LayerLoader") -> Rope:
        rope = Rope(torch.empty(0), loader.norms.get(QUERY_NORM), loader.norms.get(KEY_NORM))
        if self.value_norm_eps is not None:
            rope = replace(rope, value_norm=Norm(torch.ones(self.head_dim, device=loader.device), self.value_norm_eps))
        if self.query_scaling:
            period, factors = self.query_scaling
            rope = replace(rope, query_scales=torch.tensor(factors, device=loader.device), scale_period=period)
        return replace(rope, stated_distance=self.rope.distance if self.rope else None)


@dataclass(frozen=True, kw_only=True)
class Attention(KvMixer):
    qkv: Weight
    rope: Rope  # but for its table, whose length is the runner's
    gate: Weight | None

    def project_and_cache(self, space: Workspace, x: Activations, norm: Norm | None, cache: LayerCache) -> Activations:
        qkv = space.linear("qkv", x, self.qkv, norm)
        space.ops.rope_and_cache(qkv, replace(self.rope, table=cache.rope_table), cache.metadata, cache.cache)
        return qkv

    def mix(
        self, space: Workspace, x: Activations, cache: LayerCache, totals: torch.Tensor | None = None
    ) -> Activations:
        attended = super().mix(space, x, cache, totals)
        if self.gate:
            gates = space.linear("attention gates", x, self.gate, self.norm)
            space.ops.activate(gates, Activation("sigmoid"), attended, attended)
        return attended
