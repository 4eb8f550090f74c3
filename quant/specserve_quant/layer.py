"""Runs a `DecoderLayer`, the one that the server runs, on calibration windows and one stage at a time."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from specserve.models import layer_shape as parts
from specserve.models.layer_shape import MlpNames
from specserve.models.layers.gated_delta import GatedDeltaConfig, LayerState
from specserve.models.layers.mixer import LayerCache
from specserve.models.layers.mla import MLA
from specserve.models.layers.mlp import DenseMLP, MoE, load_mlps
from specserve.models.layers.per_layer_inputs import PerLayerInput
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import KvCache, Norm
from specserve_kernels.reference.norms import normalize
from specserve_kernels.reference.recurrent_windows import WindowBatch
from specserve_kernels.reference.windows import WholeWindows
from specserve_quant.layer_weights import WorkingCopyLoader
from specserve_quant.scale_sources import scale_sources
from specserve_quant.source_model import SourceModel
from specserve_quant.stages import add_to_stream, run_stage

Stage = Callable[[torch.Tensor], torch.Tensor]


class Mixed(NamedTuple):
    output_inputs: torch.Tensor  # what the output projection multiplies
    cache: KvCache | None  # that was attended to; a recurrent layer has none


class CalibrationLayer:
    """Activations are FP32 and [windows, positions, width]; outside the mixer, [tokens, width] will also do.

    Each stage takes the residual stream before its norm, and changes none of its arguments.
    """

    def __init__(self, source: SourceModel, index: int) -> None:
        self.index, self.shape, self.device = index, source.config.layers[index], source.ops.device
        self.kv_lender, self.lends_kv = source.kv_lenders.get(index), index in source.kv_lenders.values()
        self.scale_sources = scale_sources(self.shape, self.lends_kv)
        self._source, self._ops = source, source.ops
        self._run, self._add = partial(run_stage, source.ops), partial(add_to_stream, source.ops)
        self._loader = WorkingCopyLoader(source.tensors, source.config, source.naming, index, source.ops)
        self.stored, self._layer = self._loader.stored, self._loader.load()

    def weight(self, name: str) -> torch.Tensor:
        return self._loader.copies[f"{name}.weight"]

    def bias(self, name: str) -> torch.Tensor:
        return self._loader.copies[f"{name}.bias"]

    def offset(self, name: str) -> float:
        """That `weight` has added to what is stored."""
        return self._source.config.norm_offset if name in self.shape.norms else 0.0

    def set_weight(self, name: str, weight: torch.Tensor) -> None:
        self.weight(name).copy_(weight)
        if not name.startswith("mlp."):  # a mixer may hold a rearranged copy of it
            self._layer = replace(self._layer, mixer=self.shape.mixer.load(self._loader))

    def normalize(self, norm: str, x: torch.Tensor) -> torch.Tensor:
        """What the matrices behind that norm multiply. The ops fuse the two, so no stage returns it."""
        return normalize(x, Norm(self.weight(norm), self.shape.norms[norm].eps))

    def inner_inputs(self) -> dict[str, Stage]:
        """For the mixer's matrices that neither read the stream nor add to it: from the stream to their inputs."""
        stages = {parts.LATENT_UP: self._latent, parts.QUERY_UP: self._low_query}
        return {name: stage for name, stage in stages.items() if name in self.shape.matrices}

    def mix(self, stream: torch.Tensor, borrowed: torch.Tensor | None = None) -> Mixed:
        """`borrowed` is the data of the cache of `kv_lender`."""
        mixer, config = self._layer.mixer, self.shape.mixer
        cache: LayerCache | LayerState
        if isinstance(config, GatedDeltaConfig):
            nothing = self._ops.recurrent_ops.state_cache(config.spec, torch.float32, 0, 1, 1)
            cache = LayerState(nothing, 0, WindowBatch(stream.shape[1]))
        else:
            cache = self._kv_cache(stream, borrowed)
        output_inputs = self._run(lambda space, x: mixer.output_inputs(space, mixer.mix(space, x, cache)), stream)
        return Mixed(output_inputs, cache.cache if isinstance(cache, LayerCache) else None)

    def kv_peaks(self, cache: KvCache) -> list[torch.Tensor]:
        """The largest magnitude in each channel of the keys, and of the values."""
        return [heads.abs().amax(dim=(0, 2)).flatten() for heads in self._ops.kv_views(cache)]

    def add_mixer_output(self, output_inputs: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        return self._add(self._layer.mixer.add_output, output_inputs, stream)

    def expert_chances(self, stream: torch.Tensor) -> torch.Tensor:
        """[tokens, experts]. A token's largest are those of its experts, and the next are its nearest misses."""
        moe = self._layer.mlp
        assert isinstance(moe, MoE)

        def chances(space: Workspace, x: Activations) -> Activations:
            logits, bias = moe.router_logits(space, x), moe.routing.rank_bias
            ranks = (logits.data if bias is None else logits.data.sigmoid() + bias).softmax(dim=1)
            if moe.routing.groups > 1:  # a good expert in a weak group is passed over
                space.ops.route(logits, routes := space.routes(moe.config), False, 1.0, moe.routing)
                ranks += torch.zeros_like(ranks).scatter_(1, routes.choices.long(), 1)
            return Activations(ranks, x.index)

        return self._run(chances, stream)

    def activate(self, names: MlpNames, stream: torch.Tensor) -> torch.Tensor:
        """The input of the down-projection of the dense MLP, or of one expert."""
        mlp = self._layer.mlp
        if isinstance(mlp, MoE) and mlp.shared and names == parts.SHARED:
            mlp = mlp.shared
        elif isinstance(mlp, MoE):
            mlp = replace(load_mlps(self._loader, {names: mlp.config.expert})[0], norm=mlp.norm)
        return self._run(mlp.activate, stream)

    def add_mlp_output(self, activated: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        assert isinstance(self._layer.mlp, DenseMLP)
        return self._add(self._layer.mlp.add_output, activated, stream)

    def after_mlp(self, stream: torch.Tensor) -> torch.Tensor:
        return self._add(self._layer.mlp.forward, stream)

    def gate_per_layer_input(self, tokens: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        """The input of the matrix that adds it to the stream."""
        own, inputs = self._layer.per_layer_input, self._source.per_layer_inputs(self.index, tokens.cpu())
        assert isinstance(own, PerLayerInput)
        return self._run(partial(own.activate, number=0), stream, inputs)

    def finish(self, tokens: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        """All that follows the MLP."""
        if self._layer.per_layer_input is None:
            return stream if self._layer.scalar == 1 else self._add(self._layer.after_mlp, stream)
        inputs = self._source.per_layer_inputs(self.index, tokens.cpu())
        return self._add(lambda space, own, x: self._layer.after_mlp(space, x, own), inputs, stream)

    def _low_query(self, stream: torch.Tensor) -> torch.Tensor:
        mixer = self._layer.mixer
        assert isinstance(mixer, MLA)
        return normalize(self._run(lambda space, x: mixer.low_query(space, x, mixer.norm), stream), mixer.query_norm)

    def _latent(self, stream: torch.Tensor) -> torch.Tensor:
        """It is what MLA caches as values."""
        mixer, cache = self._layer.mixer, self._kv_cache(stream, None)
        assert isinstance(mixer, MLA)
        self._run(lambda space, x: mixer.project_and_cache(space, x, mixer.norm, cache), stream)
        return self._ops.kv_views(cache.cache)[1][:, 0].contiguous()

    def _kv_cache(self, stream: torch.Tensor, borrowed: torch.Tensor | None) -> LayerCache:
        windows, length, _ = stream.shape
        cache = self._ops.kv_cache(self._source.cache_specs[self.index], windows, length)
        assert cache.spec.is_borrowed == (borrowed is not None)
        if borrowed is not None:
            cache = replace(cache, data=borrowed)
        return LayerCache(cache, WholeWindows(length), self._source.rope_tables[self.index])
