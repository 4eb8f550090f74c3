"""The config of a decoder, whatever its family."""

from dataclasses import dataclass
from functools import cached_property

import torch

from specserve.models import layer_shape as parts
from specserve.models.layer_shape import LayerShape, MatrixShape, MLAConfig, MlpNames, MoEConfig, NormShape
from specserve.models.naming import Naming
from specserve.models.rope import RopeSpec
from specserve_kernels.ops import CacheSpec

_LATENT_NORM_EPS = 1e-6  # whatever the config says of the other norms


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_dim: int  # of a value
    windows: tuple[int | None, ...]  # for each layer, its sliding window
    norm_eps: float
    tied_head: bool
    rope: RopeSpec
    dtype: torch.dtype | None  # as the config states it
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    output_norms: bool = False
    norm_offset: float = 0.0
    embedding_scale: float = 1.0
    score_scale: float | None = None
    gelu: bool = False
    window_rope: RopeSpec | None = None  # where layers with a window have their own
    latent: MLAConfig | None = None
    experts: MoEConfig | None = None
    dense_layers: frozenset[int] = frozenset()  # that have no experts all the same
    non_causal_layers: frozenset[int] = frozenset()
    namings: tuple[Naming, ...] = (Naming(),)  # that its files may follow

    @cached_property
    def layers(self) -> list[LayerShape]:
        kinds = [
            (window, None if layer in self.dense_layers else self.experts) for layer, window in enumerate(self.windows)
        ]
        shapes = {kind: self._layer(*kind) for kind in set(kinds)}
        return [shapes[kind] for kind in kinds]

    @cached_property
    def layer_parameters(self) -> int:
        """Of the matrices of all layers; norms, biases and routers are negligible."""
        return sum(matrix.inputs * matrix.outputs for layer in self.layers for matrix in layer.matrices.values())

    @property
    def active_parameters(self) -> int:
        """Those that one token multiplies, the head's among them."""
        idle = sum((one.count - one.top_k) * 3 * one.size for layer in self.layers if (one := layer.experts))
        return self.layer_parameters + (self.vocab_size - idle) * self.hidden_size

    @property
    def vocab_parameters(self) -> int:
        return (2 - self.tied_head) * self.vocab_size * self.hidden_size

    @property
    def input_widths(self) -> list[int]:
        """Of the layers' matrices."""
        return sorted({matrix.inputs for layer in self.layers for matrix in layer.matrices.values()})

    @property
    def parallel_sizes(self) -> list[int]:
        """The numbers of ranks that can share it. Where KV heads are fewer than ranks, each is held by several."""
        widths = {self.hidden_size, self.heads}
        widths |= {matrix.outputs for layer in self.layers for name, matrix in layer.matrices.items() if "mlp" in name}
        return [
            size
            for size in range(1, self.heads + 1)
            if not any(width % size for width in widths) and max(size, self.kv_heads) % min(size, self.kv_heads) == 0
        ]

    def rope_tables(self, positions: int, device: torch.device | str) -> list[torch.Tensor]:
        """For each layer. Those with the same rope share one."""
        ropes = [self.window_rope if self.window_rope and window else self.rope for window in self.windows]
        tables = {rope: rope.table(positions).to(device) for rope in set(ropes)}
        return [tables[rope] for rope in ropes]

    def cache_specs(self, dtype: torch.dtype, ranks: int = 1) -> list[CacheSpec]:
        """On each of so many ranks."""
        heads, latent = max(1, self.kv_heads // ranks), self.latent
        width, rope_dim = (latent.rank, latent.rope_dim) if latent else (self.head_dim, 0)
        return [
            CacheSpec(heads, width, dtype, window, layer not in self.non_causal_layers, rope_dim, self.score_scale)
            for layer, window in enumerate(self.windows)
        ]

    def _layer(self, window: int | None, experts: MoEConfig | None) -> LayerShape:
        matrices, norms = self._latent_attention(self.latent) if self.latent else self._attention()
        matrices[parts.OUTPUT] = MatrixShape(self.heads * self.head_dim, self.hidden_size, self.output_bias)
        if experts is None:
            matrices |= self._mlp(parts.DENSE, self.mlp_size, self.mlp_bias)
        else:
            for names in experts.names:
                matrices |= self._mlp(names, experts.size, False)
            matrices |= self._mlp(parts.SHARED, experts.shared_size, self.mlp_bias) if experts.shared_size else {}
        on_stream = [parts.ATTENTION_NORM, parts.MLP_NORM]
        on_stream += [parts.ATTENTION_OUTPUT_NORM, parts.MLP_OUTPUT_NORM] * self.output_norms
        norms |= dict.fromkeys(on_stream, NormShape(self.hidden_size, self.norm_eps))
        return LayerShape(
            matrices, norms, self.head_dim, window, self.score_scale, self.latent, experts, self.gelu, self.norm_offset
        )

    def _attention(self) -> tuple[dict[str, MatrixShape], dict[str, NormShape]]:
        heads = {parts.QUERY: self.heads, parts.KEY: self.kv_heads, parts.VALUE: self.kv_heads}
        return (
            {
                name: MatrixShape(self.hidden_size, count * self.head_dim, self.qkv_bias)
                for name, count in heads.items()
            },
            dict.fromkeys([parts.QUERY_NORM, parts.KEY_NORM] * self.qk_norm, NormShape(self.head_dim, self.norm_eps)),
        )

    def _latent_attention(self, latent: MLAConfig) -> tuple[dict[str, MatrixShape], dict[str, NormShape]]:
        hidden, queries = self.hidden_size, self.heads * (latent.plain_dim + latent.rope_dim)
        matrices = {
            parts.LATENT_DOWN: MatrixShape(hidden, latent.rank + latent.rope_dim, self.qkv_bias),
            parts.LATENT_UP: MatrixShape(latent.rank, self.heads * (latent.plain_dim + self.head_dim), False),
        }
        norms = {parts.LATENT_NORM: NormShape(latent.rank, _LATENT_NORM_EPS)}
        if latent.query_rank is None:
            matrices[parts.QUERY] = MatrixShape(hidden, queries, False)
        else:
            matrices[parts.QUERY_DOWN] = MatrixShape(hidden, latent.query_rank, self.qkv_bias)
            matrices[parts.QUERY_UP] = MatrixShape(latent.query_rank, queries, False)
            norms[parts.LOW_QUERY_NORM] = NormShape(latent.query_rank, _LATENT_NORM_EPS)
        return matrices, norms

    def _mlp(self, names: MlpNames, size: int, has_bias: bool) -> dict[str, MatrixShape]:
        rising = MatrixShape(self.hidden_size, size, has_bias)
        return {names.gate: rising, names.up: rising, names.down: MatrixShape(size, self.hidden_size, has_bias)}
