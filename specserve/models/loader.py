"""Loads a decoder's weights into a backend, one matrix at a time. A rank keeps only its share of each."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from specserve.checkpoint.formats.base import Format
from specserve.checkpoint.formats.kv_scales import read_kv_scales
from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve.checkpoint.tensors import TensorReader
from specserve.config.limits import size_text
from specserve.distributed.tp_group import TPGroup
from specserve.errors import CheckpointError
from specserve.models import layer_shape as parts
from specserve.models.config import ModelConfig
from specserve.models.decoder import Decoder, DecoderLayer, Head
from specserve.models.layer_shape import LayerShape, MlpNames
from specserve.models.layers import mla
from specserve.models.layers.attention import Attention, TokenMixer
from specserve.models.layers.mlp import DenseMLP, MoE
from specserve.models.naming import EMBEDDING, FINAL_NORM, HEAD, Naming
from specserve.models.precision import Precision
from specserve.models.sharding import can_shard_inputs, own_outputs, shard_inputs
from specserve_kernels.ops import Backend, ExpertWeights, Norm, Weight
from specserve_kernels.quantized import Matrix, QuantizedMatrix

logger = logging.getLogger(__name__)


class Projection(NamedTuple):
    matrix: Matrix
    bias: torch.Tensor | None


class WeightLoader:
    def __init__(
        self,
        tensors: TensorReader,
        layout: Format | None,
        model_config: ModelConfig,
        backend: Backend,
        precision: Precision,
        naming: Naming | None = None,
        tp_group: TPGroup | None = None,
    ) -> None:
        self._tensors, self._layout, self._model_config = tensors, layout, model_config
        self._backend, self._precision = backend, precision
        self._naming, self._tp_group = naming or Naming(), tp_group or TPGroup()

    def load(self, label: str) -> Decoder:
        model_config, tensors, tp_group = self._model_config, self._tensors, self._tp_group
        console, description = Console(stderr=True), f"Loading {escape(label)}"
        is_shown = console.is_terminal and tp_group.rank == 0
        indexes = track(
            range(len(model_config.layers)), description, console=console, transient=True, disable=not is_shown
        )
        layers = [self.load_layer(f"model.layers.{index}", model_config.layers[index]) for index in indexes]
        weights = replace(self.load_ends(), layers=layers)
        tensors.unread.difference_update(self._naming.foreign_in(tensors))
        tensors.refuse_unread()
        where = f" on rank {tp_group.rank}" if tp_group.size > 1 else ""
        logger.info("Weights of %s%s: %s", label, where, size_text(weights.nbytes))
        return weights

    def load_ends(self) -> Decoder:
        """All but the layers."""
        model_config, tensors, scheme = self._model_config, self._tensors, self._precision.vocab
        name, head_name = self._naming(EMBEDDING), self._naming(HEAD)
        name = head_name if model_config.tied_head and f"{name}.weight" not in tensors else name
        table = self._own_tokens(tensors.read(f"{name}.weight", model_config.vocab_size, model_config.hidden_size))
        head = embedding = self._pack({name: table}, scheme)
        stored = table
        if not model_config.tied_head or any(name.startswith(f"{head_name}.") for name in tensors):
            # As in transformers, a head that the file holds and that differs from the embedding is not tied.
            stored = self._own_tokens(self._matrix(HEAD, model_config.vocab_size, model_config.hidden_size))
            if not (
                isinstance(stored, torch.Tensor) and isinstance(table, torch.Tensor) and torch.equal(stored, table)
            ):
                head = self._pack({head_name: stored}, scheme)
        short_head, short_vocab = None, torch.tensor(self._precision.short_vocab, dtype=torch.int32)
        if len(short_vocab) and isinstance(stored, torch.Tensor):
            short_head = Head(self._pack({HEAD: stored[short_vocab]}, scheme), short_vocab.to(self._backend.device))
        final_norm = self._norm(FINAL_NORM, model_config.hidden_size)
        tensors.close()
        return Decoder(embedding, [], final_norm, Head(head), self._precision.dtype, short_head)

    def _own_tokens(self, table: Matrix) -> Matrix:
        """All ranks' shares are equally long, so the last may end in rows of zeros."""
        own = self._tp_group.share(table.shape[0])

        def cut(rows: torch.Tensor) -> torch.Tensor:
            missing = own.stop - own.start - len(rows[own])
            return torch.cat([rows[own], rows.new_zeros(missing, rows.shape[1])]) if missing else rows[own]

        if isinstance(table, QuantizedMatrix):
            return replace(table, codes=cut(table.codes), scales=cut(table.scales), zeros=cut(table.zeros))
        return cut(table)

    def load_layer(self, prefix: str, shape: LayerShape) -> DecoderLayer:
        norms = {name: self._norm(f"{prefix}.{name}", *norm) for name, norm in shape.norms.items()}
        scales = read_kv_scales(self._tensors, self._naming(f"{prefix}.self_attn"), self._model_config.kv_heads)
        make_mixer = self._mla(prefix, shape, norms) if shape.latent else self._attention(prefix, shape, norms)
        (output,) = self._row_parallel(prefix, shape, [parts.OUTPUT])
        mixer = make_mixer(
            norm=norms[parts.ATTENTION_NORM],
            output=output,
            output_norm=norms.get(parts.ATTENTION_OUTPUT_NORM),
            kv_scales=None if scales is None else scales[:, self._tp_group.share(self._model_config.kv_heads)],
        )
        mlp = self._moe(prefix, shape, norms) if shape.experts else self._mlps(prefix, shape, [parts.DENSE], norms)[0]
        return DecoderLayer(mixer, mlp)

    def _attention(self, prefix: str, shape: LayerShape, norms: Mapping[str, Norm]) -> Callable[..., TokenMixer]:
        return partial(
            Attention,
            qkv=self._linear(prefix, shape, shape.attention_readers),
            query_norm=norms.get(parts.QUERY_NORM),
            key_norm=norms.get(parts.KEY_NORM),
        )

    def _mla(self, prefix: str, shape: LayerShape, norms: Mapping[str, Norm]) -> Callable[..., TokenMixer]:
        assert shape.latent
        is_low = shape.latent.query_rank is not None
        up = self._own_outputs(shape, parts.LATENT_UP, self._projection(prefix, shape, parts.LATENT_UP)).matrix
        into, out_of = (
            self._stack(prefix, [self._pack({prefix: matrix}, None) for matrix in matrices])
            for matrices in mla.absorb(up.dequantize() if isinstance(up, QuantizedMatrix) else up, shape)
        )
        return partial(
            mla.MLA,
            query_down=self._linear(prefix, shape, [parts.QUERY_DOWN]) if is_low else None,
            query_norm=norms.get(parts.LOW_QUERY_NORM),
            query=self._linear(prefix, shape, [parts.QUERY_UP if is_low else parts.QUERY]),
            into_latent=into,
            latent=self._linear(prefix, shape, [parts.LATENT_DOWN]),
            latent_norm=norms[parts.LATENT_NORM],
            latent_columns=mla.columns(shape.latent, into.count).to(self._backend.device),
            out_of_latent=out_of,
        )

    def _mlps(
        self, prefix: str, shape: LayerShape, mlps: Sequence[MlpNames], norms: Mapping[str, Norm]
    ) -> list[DenseMLP]:
        gate_ups = (self._linear(prefix, shape, names[:2], gated=True) for names in mlps)
        downs = self._row_parallel(prefix, shape, [names.down for names in mlps])
        return [
            DenseMLP(norms[parts.MLP_NORM], gate_up, down, norms.get(parts.MLP_OUTPUT_NORM), shape.gelu)
            for gate_up, down in zip(gate_ups, downs, strict=True)
        ]

    def _moe(self, prefix: str, shape: LayerShape, norms: Mapping[str, Norm]) -> MoE:
        assert shape.experts
        experts = self._mlps(prefix, shape, ([shape.mlp] if shape.mlp else []) + shape.experts.names, norms)
        shared = experts.pop(0) if shape.mlp else None
        router = self._matrix(f"{prefix}.{parts.ROUTER}", shape.experts.count, shape.hidden_size)
        self._drop_zero_bias(f"{prefix}.{parts.ROUTER}")
        # A near tie picks another expert, so the router is as exact as the device is fast at.
        dtype = torch.float32 if self._backend.has_fast_fp32 else self._precision.dtype
        return MoE(
            config=shape.experts,
            norm=norms[parts.MLP_NORM],
            router=self._backend.pack([router], dtype, round_activations=False),
            gate_up=self._stack(prefix, [expert.gate_up for expert in experts]),
            down=self._stack(prefix, [expert.down for expert in experts]),
            shared=shared,
        )

    def _stack(self, prefix: str, weights: Sequence[Weight]) -> ExpertWeights:
        try:
            return self._backend.stack(weights)
        except ValueError as error:
            raise CheckpointError(f"cannot use {self._naming(prefix)} in {self._tensors.folder}: {error}") from error

    def _norm(self, name: str, width: int, eps: float | None = None) -> Norm:
        weight = self._tensors.read(f"{self._naming(name)}.weight", width).to(self._backend.device, torch.float32)
        return Norm(weight + self._model_config.norm_offset, self._model_config.norm_eps if eps is None else eps)

    def _matrix(self, name: str, outputs: int, inputs: int) -> Matrix:
        if self._layout is None:
            return self._tensors.read(f"{self._naming(name)}.weight", outputs, inputs)
        return self._layout.matrix(self._tensors, self._naming(name), outputs, inputs)

    def _drop_zero_bias(self, name: str) -> None:
        """auto-gptq gives every matrix one."""
        if (bias := f"{self._naming(name)}.bias") in self._tensors.unread and not self._tensors.view(bias).any():
            self._tensors.unread.discard(bias)

    def _projection(self, prefix: str, shape: LayerShape, name: str) -> Projection:
        (inputs, _, has_bias), (holder, held, place) = shape.matrices[name], self._naming.holder(shape, name)
        holder = f"{prefix}.{holder}"
        matrix = self._matrix(holder, held, inputs)[place]
        self._drop_zero_bias(holder)
        return Projection(matrix, self._tensors.read(f"{self._naming(holder)}.bias", held)[place] if has_bias else None)

    def _own_outputs(self, shape: LayerShape, name: str, whole: Projection) -> Projection:
        own = own_outputs(self._tp_group, shape, name)
        return Projection(whole.matrix[own], None if whole.bias is None else whole.bias[own])

    def _own_inputs(self, whole: Projection) -> Projection:
        """The ranks' results are summed, so only the first has the bias."""
        own = self._tp_group.share(whole.matrix.shape[1])
        matrix = shard_inputs(whole.matrix, self._precision.layers, own, self._backend.device)
        return Projection(matrix, whole.bias if self._tp_group.rank == 0 else None)

    def _linear(self, prefix: str, shape: LayerShape, names: Sequence[str], gated: bool = False) -> Weight:
        """Column-parallel: this rank's outputs of each matrix, stacked."""
        shards = {name: self._own_outputs(shape, name, self._projection(prefix, shape, name)) for name in names}
        return self._pack_projections(prefix, shards, gated)

    def _row_parallel(self, prefix: str, shape: LayerShape, names: Sequence[str]) -> Iterator[Weight]:
        """Matrices whose results are added up. Unless all can be sharded by inputs, all are sharded by outputs."""
        wholes: Iterable[Projection] = (self._projection(prefix, shape, name) for name in names)
        ranks, by_inputs = self._tp_group.size, False
        if ranks > 1:
            wholes = list(wholes)
            by_inputs = all(can_shard_inputs(whole.matrix, self._precision.layers, ranks) for whole in wholes)
        for name, whole in zip(names, wholes, strict=True):
            shard = self._own_inputs(whole) if by_inputs else self._own_outputs(shape, name, whole)
            yield self._pack_projections(prefix, {name: shard})

    def _pack_projections(self, prefix: str, shards: Mapping[str, Projection], gated: bool = False) -> Weight:
        biases = [shard.bias for shard in shards.values() if shard.bias is not None]
        matrices = {self._naming(f"{prefix}.{name}"): shard.matrix for name, shard in shards.items()}
        return self._pack(matrices, self._precision.layers, torch.cat(biases) if biases else None, gated)

    def _pack(
        self, matrices: dict[str, Matrix], scheme: Scheme | None, bias: torch.Tensor | None = None, gated: bool = False
    ) -> Weight:
        dtype = self._precision.dtype
        for name, part in matrices.items():
            if not isinstance(part, torch.Tensor):
                continue
            if scheme:
                matrices[name] = round_to_nearest(part.to(self._backend.device), scheme)
            elif dtype == torch.float16 != part.dtype and part.abs().max() > torch.finfo(dtype).max:
                raise CheckpointError(f"{name} has values beyond the range of float16; use the dtype bfloat16")
        return self._backend.pack([*matrices.values()], dtype, bias, gated, self._precision.round_activations)
