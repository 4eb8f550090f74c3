"""The config of a decoder, whatever its family: a list of layers between an embedding and a head."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from specserve.models.layer_shape import LayerShape, MoEConfig
from specserve.models.layers.attention import KvMixerConfig
from specserve.models.layers.gated_delta import GatedDeltaConfig
from specserve.models.naming import Naming
from specserve.models.rope import RopeSpec
from specserve_kernels.ops import CacheSpec
from specserve_kernels.recurrent_ops import StateSpec


@dataclass(frozen=True)
class ModelConfig:
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerShape, ...]
    norm_eps: float
    tied_head: bool
    rope: RopeSpec  # of the layers that have none of their own; its length is the model's
    dtype: torch.dtype | None  # as the config states it
    norm_offset: float = 0.0  # a norm multiplies by this plus its stored weight
    embedding_scale: float = 1.0
    logit_cap: float | None = None  # logits become cap * tanh(logits / cap)
    per_layer_size: int = 0  # of the embedding that each layer has for a token
    non_causal_layers: frozenset[int] = frozenset()
    namings: tuple[Naming, ...] = (Naming(),)  # that its files may follow

    @cached_property
    def attention_layers(self) -> dict[int, KvMixerConfig]:
        """The mixers that attend to a KV cache, by the numbers of their layers."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {number: mixer for number, mixer in mixers if isinstance(mixer, KvMixerConfig)}

    @cached_property
    def recurrent_layers(self) -> dict[int, GatedDeltaConfig]:
        """The mixers that keep a state instead. All have the same sizes."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {number: mixer for number, mixer in mixers if isinstance(mixer, GatedDeltaConfig)}

    def state_spec(self, ranks: int = 1) -> StateSpec | None:
        """Of each recurrent layer, on each of so many ranks."""
        return next((mixer.state_spec(ranks) for mixer in self.recurrent_layers.values()), None)

    @cached_property
    def windows(self) -> tuple[int | None, ...]:
        """For each layer, its sliding window."""
        windows = {number: mixer.window for number, mixer in self.attention_layers.items()}
        return tuple(windows.get(number) for number in range(len(self.layers)))

    @property
    def experts(self) -> MoEConfig | None:
        """Of the layers that have any."""
        return next((layer.experts for layer in self.layers if layer.experts), None)

    @cached_property
    def layer_parameters(self) -> int:
        """Of the matrices of all layers; norms, biases and routers are negligible."""
        return sum(matrix.inputs * matrix.outputs for layer in self.layers for matrix in layer.matrices.values())

    @property
    def active_parameters(self) -> int:
        """Those that one token multiplies, the head's among them."""
        return self.active_layer_parameters + self.vocab_size * self.hidden_size

    @property
    def active_layer_parameters(self) -> int:
        idle = sum((one.count - one.top_k) * 3 * one.size for layer in self.layers if (one := layer.experts))
        return self.layer_parameters - idle * self.hidden_size

    @property
    def vocab_parameters(self) -> int:
        return (2 - self.tied_head) * self.vocab_size * self.hidden_size + self.per_layer_parameters

    @property
    def per_layer_parameters(self) -> int:
        """Of the per-layer embeddings: their table and their projection."""
        return (self.vocab_size + self.hidden_size) * len(self.layers) * self.per_layer_size

    @property
    def input_widths(self) -> list[int]:
        """Of the layers' matrices."""
        return sorted({matrix.inputs for layer in self.layers for matrix in layer.matrices.values()})

    @property
    def parallel_sizes(self) -> list[int]:
        """The numbers of ranks that can share it."""
        sizes = (size for size in range(1, self.hidden_size + 1) if self.hidden_size % size == 0)
        return [size for size in sizes if all(layer.can_shard(size) for layer in self.layers)]

    def for_context(self, length: int | None) -> "ModelConfig":
        """The model that serves a context of this length, which the user has stated or not."""
        if length and length > self.rope.max_positions and self.rope.longer:
            return replace(self, rope=self.rope.longer)
        return self

    def rope_tables(self, positions: int, device: torch.device | str) -> list[torch.Tensor]:
        """For each of `attention_layers`. Those with the same rope share one."""
        ropes = [mixer.rope or self.rope for mixer in self.attention_layers.values()]
        tables = {rope: rope.table(positions).to(device) for rope in set(ropes)}
        return [tables[rope] for rope in ropes]

    def cache_specs(self, dtype: torch.dtype, ranks: int = 1) -> list[CacheSpec]:
        """For each of `attention_layers`, on each of so many ranks."""
        return [
            replace(mixer.cache_spec(dtype, ranks), is_causal=number not in self.non_causal_layers)
            for number, mixer in self.attention_layers.items()
        ]
