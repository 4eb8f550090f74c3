"""What a token mixer or an MLP loads itself with: its matrices, sharded for this rank, and its norms."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypedDict

import torch

from specserve.checkpoint.formats.base import read_scales
from specserve.checkpoint.formats.kv_scales import read_kv_scales
from specserve.checkpoint.peft import bare_name
from specserve.distributed.tp_group import TPGroup
from specserve.errors import CheckpointError
from specserve.models.decoder import DecoderLayer
from specserve.models.layer_shape import (
    ATTENTION_NORM,
    ATTENTION_OUTPUT_NORM,
    DENSE,
    EXPERTS,
    LAYER_SCALAR,
    LayerShape,
    MoEConfig,
)
from specserve.models.layers import per_layer_inputs
from specserve.models.layers.mlp import DenseMLP, MoE, load_mlps, load_moe
from specserve.models.layers.normed_moe import NormedMoEConfig, load_normed_moe
from specserve.models.lora import LoraBank
from specserve.models.matrix_loader import MatrixLoader
from specserve.models.projection import Origin, Projection
from specserve.models.sharding import can_shard_inputs, shard_inputs
from specserve.models.stacked_experts import StackedExperts
from specserve_kernels.ops import ExpertWeights, Norm, Weight


class MixerEnds(TypedDict):
    norm: Norm
    output: Weight
    output_norm: Norm | None


class LayerLoader(MatrixLoader):
    """All names are those within the layer."""

    def __init__(self, model: MatrixLoader, prefix: str, shape: LayerShape, lora: LoraBank | None = None) -> None:
        super().__init__(*model.sources)
        self.prefix, self.shape, self._lora = prefix, shape, lora
        self._adaptable = shape.adaptable if lora else []
        self._stacked = StackedExperts(self._tensors, self._layout, self._naming(f"{prefix}.{EXPERTS}"), shape)

    @property
    def tp_group(self) -> TPGroup:
        return self._tp_group

    @property
    def device(self) -> torch.device:
        return self._backend.device

    @cached_property
    def norms(self) -> dict[str, Norm]:
        return {name: self._norm(f"{self.prefix}.{name}", *norm) for name, norm in self.shape.norms.items()}

    def load(self) -> DecoderLayer:
        shape = self.shape
        return DecoderLayer(
            shape.mixer.load(self),
            self._load_feed_forward(),
            per_layer_inputs.PerLayerInput.load(self) if per_layer_inputs.GATE in shape.matrices else None,
            float(self.tensor(LAYER_SCALAR)) if LAYER_SCALAR in shape.tensors else 1.0,
        )

    def mixer_ends(self) -> MixerEnds:
        """What every `TokenMixer` has."""
        (output,) = self.row_parallel([self.shape.mixer.output])
        return MixerEnds(
            norm=self.norms[ATTENTION_NORM], output=output, output_norm=self.norms.get(ATTENTION_OUTPUT_NORM)
        )

    def kv_scales(self, kv_heads: int) -> torch.Tensor | None:
        scales = read_kv_scales(self._tensors, self._naming(f"{self.prefix}.self_attn"), kv_heads)
        return None if scales is None else scales[:, self._tp_group.share(kv_heads)]

    def tensor(self, name: str) -> torch.Tensor:
        """One of the shape's `tensors`, whole, in FP32 on the device."""
        stored = read_scales(self._tensors, self._naming(f"{self.prefix}.{name}"), *self.shape.tensors[name])
        return stored.to(self.device).contiguous()

    def projection(self, name: str) -> Projection:
        """One of the shape's `matrices` or `routers`, whole and as it is stored."""
        if name in self._stacked:
            return self._stacked.projection(name)
        inputs, _, has_bias = self.shape.matrix(name)
        holder, outputs, own = self._naming.holder(self.shape, name)
        matrix = self._matrix(f"{self.prefix}.{holder}", outputs, inputs)
        module = self._naming(f"{self.prefix}.{holder}")
        bias = f"{module}.bias"
        if bias in self._tensors.unread and not self._tensors.view(bias).any():  # auto-gptq gives every matrix one
            self._tensors.unread.discard(bias)
        origin = Origin(bare_name(module), torch.arange(outputs)) if name in self._adaptable else None
        return Projection(matrix, self._tensors.read(bias, outputs) if has_bias else None, origin).rows(own)

    def own_outputs(self, name: str) -> Projection:
        return self.projection(name).rows(self.shape.own_outputs(self._tp_group, name))

    def column_parallel(self, names: Sequence[str], gated: bool = False) -> Weight:
        """This rank's outputs of each matrix, stacked."""
        return self.pack({name: self.own_outputs(name) for name in names}, gated)

    def row_parallel(self, names: Sequence[str]) -> Iterator[Weight]:
        """Matrices whose results are added up. Unless all can be sharded by inputs, all are sharded by outputs."""
        wholes: Iterable[Projection] = map(self.projection, names)
        ranks, by_inputs = self._tp_group.size, False
        if ranks > 1:
            wholes = list(wholes)
            by_inputs = all(can_shard_inputs(whole.matrix, self._precision.layers, ranks) for whole in wholes)
        for name, whole in zip(names, wholes, strict=True):
            shard = self._own_inputs(whole) if by_inputs else whole.rows(self._tp_group.share(whole.matrix.shape[0]))
            yield self.pack({name: shard})

    def router(self, name: str) -> Weight:
        """Whole on every rank. A near tie picks another expert, so it is as exact as the device is fast at."""
        matrix, bias, _ = self.projection(name)
        dtype = torch.float32 if self._backend.has_fast_fp32 else self._precision.dtype
        return self._backend.pack([matrix], dtype, bias, round_activations=False)

    def pack(self, shards: Mapping[str, Projection], gated: bool = False) -> Weight:
        """Stacks them, and rounds those that are plain if the model is quantized at load."""
        biases = [shard.bias for shard in shards.values() if shard.bias is not None]
        matrices = {self._naming(f"{self.prefix}.{name}"): shard.matrix for name, shard in shards.items()}
        routers = [self._naming(f"{self.prefix}.{name}") for name in self.shape.routers]
        bias, origins = torch.cat(biases) if biases else None, [one.origin for one in shards.values() if one.origin]
        if self._lora and origins:
            return self._lora.adapt(self._pack(matrices, self._precision.layers, bias, False, routers), origins, gated)
        return self._pack(matrices, self._precision.layers, bias, gated, routers)

    def pack_unrounded(self, matrix: torch.Tensor) -> Weight:
        return self._pack({self.prefix: matrix}, None)

    def stack(self, weights: Sequence[Weight]) -> ExpertWeights:
        try:
            return self._backend.stack(weights)
        except ValueError as error:
            name = self._naming(self.prefix)
            raise CheckpointError(f"cannot use {name} in {self._tensors.folder}: {error}") from error

    def _load_feed_forward(self) -> DenseMLP | MoE:
        match config := self.shape.feed_forward:
            case NormedMoEConfig():
                return load_normed_moe(self, config)
            case MoEConfig():
                return load_moe(self, config)
            case _:
                return load_mlps(self, {DENSE: config})[0]

    def _own_inputs(self, whole: Projection) -> Projection:
        """The ranks' results are summed, so only the first has the bias."""
        own = self._tp_group.share(whole.matrix.shape[1])
        matrix = shard_inputs(whole.matrix, self._precision.layers, own, self.device)
        origin = whole.origin and whole.origin._replace(inputs=own)
        return Projection(matrix, whole.bias if self._tp_group.rank == 0 else None, origin)
