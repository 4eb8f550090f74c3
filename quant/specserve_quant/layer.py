"""Runs a `DecoderLayer`, the one that the server runs, on calibration windows and one stage at a time."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch

from specserve.checkpoint.tensors import TensorReader
from specserve.distributed.tp_group import TPGroup
from specserve.models.config import ModelConfig
from specserve.models.layer_shape import SHARED, MlpNames
from specserve.models.layers.attention import KvMixer
from specserve.models.layers.mixer import LayerCache
from specserve.models.layers.mla import MLA
from specserve.models.layers.mlp import DenseMLP, MoE, load_mlps
from specserve.models.naming import Naming
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Norm
from specserve_kernels.reference.backend import normalize
from specserve_kernels.reference.windows import WholeWindows, WindowBackend
from specserve_quant.layer_weights import WorkingCopyLoader


class Attended(NamedTuple):
    output_inputs: torch.Tensor  # what the output projection multiplies
    keys: torch.Tensor  # as they are cached: [windows, KV heads, positions, width]
    values: torch.Tensor


class CalibrationLayer:
    """Activations are FP32 and [windows, positions, width]; outside attention, [tokens, width] will also do.

    Each stage takes the residual stream before its norm, and changes none of its arguments.
    """

    def __init__(
        self, tensors: TensorReader, model: ModelConfig, naming: Naming, index: int, rope_table: torch.Tensor
    ) -> None:
        """It works on the device of `rope_table`."""
        self.shape, self.device = model.layers[index], rope_table.device
        self._cache_spec, self._rope_table = model.cache_specs(torch.float32)[index], rope_table
        self._ops = WindowBackend(self.device)
        self._loader = WorkingCopyLoader(tensors, model, naming, index, self._ops)
        self.stored = self._loader.stored
        self._layer, self.norm_offset = self._loader.load(), model.norm_offset

    def weight(self, name: str) -> torch.Tensor:
        return self._loader.copies[f"{name}.weight"]

    def bias(self, name: str) -> torch.Tensor:
        return self._loader.copies[f"{name}.bias"]

    def set_weight(self, name: str, weight: torch.Tensor) -> None:
        self.weight(name).copy_(weight)
        if not name.startswith("mlp."):  # a mixer may hold a rearranged copy of it
            self._layer = replace(self._layer, mixer=self.shape.mixer.load(self._loader))

    def normalize(self, norm: str, x: torch.Tensor) -> torch.Tensor:
        """What the matrices behind that norm multiply. The ops fuse the two, so no stage returns it."""
        return normalize(x, Norm(self.weight(norm), self.shape.norms[norm].eps))

    def low_query(self, stream: torch.Tensor) -> torch.Tensor:
        """The input of MLA's query up-projection."""
        mixer = self._layer.mixer
        assert isinstance(mixer, MLA)
        return normalize(self._run(lambda space, x: mixer.low_query(space, x, mixer.norm), stream), mixer.query_norm)

    def latent(self, stream: torch.Tensor) -> torch.Tensor:
        """The input of MLA's key and value up-projection, which is what it caches as values."""
        mixer, cache = self._layer.mixer, self._cache(stream)
        assert isinstance(mixer, KvMixer)
        self._run(lambda space, x: mixer.project_and_cache(space, x, mixer.norm, cache), stream)
        return self._ops.kv_views(cache.cache)[1][:, 0].contiguous()

    def attend(self, stream: torch.Tensor) -> Attended:
        mixer, cache = self._layer.mixer, self._cache(stream)
        output_inputs = self._run(lambda space, x: mixer.output_inputs(space, mixer.mix(space, x, cache)), stream)
        return Attended(output_inputs, *self._ops.kv_views(cache.cache))

    def add_attention_output(self, output_inputs: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        return self._add(self._layer.mixer.add_output, output_inputs, stream)

    def after_attention(self, stream: torch.Tensor) -> torch.Tensor:
        return self.add_attention_output(self.attend(stream).output_inputs, stream)

    def router_logits(self, stream: torch.Tensor) -> torch.Tensor:
        assert isinstance(self._layer.mlp, MoE)
        return self._run(self._layer.mlp.router_logits, stream)

    def activate(self, names: MlpNames, stream: torch.Tensor) -> torch.Tensor:
        """The input of the down-projection of the dense MLP, or of one expert."""
        mlp = self._layer.mlp
        if isinstance(mlp, MoE):
            config = mlp.config.shared if names == SHARED and mlp.config.shared else mlp.config.expert
            (mlp,) = load_mlps(self._loader, {names: config})
        return self._run(mlp.activate, stream)

    def add_mlp_output(self, activated: torch.Tensor, stream: torch.Tensor) -> torch.Tensor:
        assert isinstance(self._layer.mlp, DenseMLP)
        return self._add(self._layer.mlp.add_output, activated, stream)

    def after_mlp(self, stream: torch.Tensor) -> torch.Tensor:
        return self._add(self._layer.mlp.forward, stream)

    def _cache(self, stream: torch.Tensor) -> LayerCache:
        windows, length, _ = stream.shape
        return LayerCache(self._ops.kv_cache(self._cache_spec, windows, length), WholeWindows(length), self._rope_table)

    def _workspace(self, x: torch.Tensor) -> Workspace:
        """A new one for each stage, so that the caller owns the result and no buffer outlives its use."""
        num_tokens = x.shape[:-1].numel()
        index = self._ops.index(num_tokens)
        index.set(range(num_tokens))
        return Workspace(self._ops, index, TPGroup(), torch.float32)

    def _run(self, stage: Callable[[Workspace, Activations], Activations], x: torch.Tensor) -> torch.Tensor:
        space = self._workspace(x)
        return stage(space, Activations(x.flatten(0, -2), space.index)).data.view(*x.shape[:-1], -1)

    def _add(self, stage: Callable[..., None], *arguments: torch.Tensor) -> torch.Tensor:
        """Runs a stage that adds to the stream, its last argument, on a copy of that."""
        *inputs, stream = arguments
        space, stream = self._workspace(stream), stream.clone(memory_format=torch.contiguous_format)
        stage(space, *(Activations(x.flatten(0, -2), space.index) for x in (*inputs, stream)))
        return stream
