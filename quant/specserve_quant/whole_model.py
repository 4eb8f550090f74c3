"""Runs all of a model's layers, the ones that the server runs, on whatever weights it is given, with gradients.

A layer's weights are asked for when its turn comes, each gradient is handed over as soon as it is known, and the
backward pass recomputes each layer. So only one layer is in memory at a time.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from specserve.distributed.tp_group import TPGroup
from specserve.models.layers.gated_delta import GatedDeltaConfig, LayerState
from specserve.models.layers.mixer import LayerCache
from specserve.models.projection import Projection
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.cpu.library import has_fast_bf16, instruction_set
from specserve_kernels.ops import KvCache, Weight
from specserve_kernels.quantized import Matrix, QuantizedMatrix
from specserve_kernels.reference.autograd import AutogradBackend, Documents
from specserve_kernels.reference.backend import DensePart, DenseWeight
from specserve_kernels.reference.recurrent_windows import WindowBatch
from specserve_quant.layer_weights import GivenWeightsLoader
from specserve_quant.source_model import SourceModel

_LOGIT_ROWS = 256
_BATCH_TOKENS = 4096
_BACKWARD_TOKENS = {"cpu": 1024, "cuda": 4096}

# From a layer's number to its tensors as a checkpoint stores them, by their names within it.
LayerWeights = Callable[[int], Mapping[str, Matrix]]
# Takes a layer's number, the name of one of its matrices, and the gradients at its outputs, as [tokens, outputs].
TakeOutputs = Callable[[int, str, torch.Tensor], None]


class _Watched(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, _: torch.Tensor, tensor: torch.Tensor, take: Callable[..., None]) -> torch.Tensor:
        context.take = take
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[None, None, None]:
        context.take(gradients[0].float())
        return None, None, None


def watched(tensor: torch.Tensor, take_gradient: Callable[[torch.Tensor], None]) -> torch.Tensor:
    """The same values. Unlike a leaf of the graph, neither they nor their gradient stay in memory."""
    result: torch.Tensor = _Watched.apply(torch.empty(0, requires_grad=True), tensor, take_gradient)
    return result


@dataclass(frozen=True)
class _WatchedPart(DensePart):
    take: Callable[[torch.Tensor], None] = field(kw_only=True)

    def times(self, x: torch.Tensor) -> torch.Tensor:
        outputs = super().times(x)
        if outputs.requires_grad:
            outputs.register_hook(self.take)
        return outputs


class _WatchingLoader(GivenWeightsLoader):
    take_outputs: Callable[[str, torch.Tensor], None] | None = None

    def pack(self, shards: Mapping[str, Projection], gated: bool = False) -> Weight:
        weight = super().pack(shards, gated)
        assert isinstance(weight, DenseWeight)
        if self.take_outputs is None:
            return weight
        parts = [
            _WatchedPart(part.matrix, take=partial(self.take_outputs, name)) if self._is_whole(name, part) else part
            for name, part in zip(shards, weight.parts, strict=True)
        ]
        return replace(weight, parts=parts)

    def _is_whole(self, name: str, part: DensePart) -> bool:
        """A mixer may have reordered or split the matrix, and then these are not its outputs."""
        stored = self.copies.get(f"{name}.weight")
        return stored is not None and (stored.data_ptr(), stored.shape) == (part.matrix.data_ptr(), part.matrix.shape)


def dense(matrix: Matrix) -> torch.Tensor:
    return matrix.dequantize() if isinstance(matrix, QuantizedMatrix) else matrix


def product_type(device: torch.device) -> torch.dtype:
    """For gradients, which need no more."""
    return torch.bfloat16 if device.type == "cuda" or has_fast_bf16(instruction_set()) else torch.float32


def in_slices(rows: int) -> list[slice]:
    """The logits of a whole batch would take gigabytes."""
    return [slice(first, first + _LOGIT_ROWS) for first in range(0, rows, _LOGIT_ROWS)]


def summed_kl(
    source: SourceModel, wanted: torch.Tensor, wanted_head: torch.Tensor, actual: torch.Tensor, head: torch.Tensor
) -> float:
    """Between two models, each given by its head and the inputs of that."""
    total = 0.0
    for rows in in_slices(len(wanted)):
        logprobs = source.head_logprobs(actual[rows], head), source.head_logprobs(wanted[rows], wanted_head)
        total += float(functional.kl_div(*logprobs, reduction="sum", log_target=True))
    return total


class WholeModel:
    def __init__(
        self,
        source: SourceModel,
        weights: LayerWeights,
        dtype: torch.dtype = torch.float32,
        take_outputs: TakeOutputs | None = None,
    ) -> None:
        """`dtype` is that of the matmuls."""
        self._source, self._weights, self._dtype, self._take_outputs = source, weights, dtype, take_outputs
        self._device = source.ops.device
        self._ops = AutogradBackend(self._device)

    def head_inputs(self, tokens: torch.Tensor) -> torch.Tensor:
        """From [windows, positions] to [tokens, width]."""
        source, lent = self._source, dict[int, KvCache | None]()
        stream = source.embed(tokens).flatten(0, 1).to(self._device).requires_grad_(self._take_outputs is not None)
        for index in range(len(source.config.layers)):
            own = source.per_layer_inputs(index, tokens).flatten(0, 1) if source.config.per_layer_size else None
            arguments = index, tokens.shape, stream, own, lent.get(source.kv_lenders.get(index, -1))
            if torch.is_grad_enabled():
                stream, cache = checkpoint(self._run_layer, *arguments, use_reentrant=False)
            else:
                stream, cache = self._run_layer(*arguments)
            if index in source.kv_lenders.values():
                lent[index] = cache
        return source.head_inputs(stream).to(self._dtype)

    def backward_on_own_samples(
        self, windows: torch.Tensor, seed: int, take_head: Callable[[torch.Tensor], None] | None = None
    ) -> Iterator[int]:
        """Hands over the gradients of the loss on labels that the model samples. Yields each batch's size."""
        generator = torch.Generator(self._device).manual_seed(seed)
        head = self._source.head.to(self._device, self._dtype).detach().requires_grad_(take_head is not None)
        for batch in in_batches(windows, _BACKWARD_TOKENS[self._device.type]):
            with torch.enable_grad():
                ends = self.head_inputs(batch)
                inputs = ends.detach().requires_grad_()
                for rows in in_slices(len(inputs)):
                    torch.autograd.backward(_loss_on_samples(self._source.head_logprobs(inputs[rows], head), generator))
                torch.autograd.backward(ends, inputs.grad)
            if take_head and head.grad is not None:
                take_head(head.grad.float())
                head.grad = None
            yield len(batch)

    def _run_layer(
        self,
        index: int,
        shape: torch.Size,
        stream: torch.Tensor,
        per_layer_inputs: torch.Tensor | None,
        borrowed: KvCache | None,
    ) -> tuple[torch.Tensor, KvCache | None]:
        """The stream after it, and the cache that it attended to."""
        source, ops = self._source, self._ops
        loader = _WatchingLoader(source.tensors, source.config, source.naming, index, ops, self._copies(index))
        loader.take_outputs = partial(self._take_outputs, index) if self._take_outputs else None
        layer = loader.load()
        space = Workspace(ops, ops.index_of(torch.arange(len(stream))), TPGroup(), torch.float32)
        x, cache = Activations(stream, space.index), self._cache(index, shape, borrowed)
        inputs = None if per_layer_inputs is None else Activations(per_layer_inputs, space.index)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            layer.finish(space, layer.mixer.mix(space, x, cache), x, inputs)
        return x.data, cache.cache if isinstance(cache, LayerCache) else None

    def _copies(self, index: int) -> dict[str, torch.Tensor]:
        config, copies = self._source.config, {}
        shape = config.layers[index]
        for name, stored in self._weights(index).items():
            module = name.removesuffix(".weight")
            copy = dense(stored).to(self._device, self._dtype if module in shape.matrices else torch.float32)
            copies[name] = copy + config.norm_offset if module in shape.norms else copy
        return copies

    def _cache(self, index: int, shape: torch.Size, borrowed: KvCache | None) -> LayerCache | LayerState:
        (windows, length), source = shape, self._source
        if isinstance(mixer := source.config.layers[index].mixer, GatedDeltaConfig):
            nothing = self._ops.recurrent_ops.state_cache(mixer.spec, torch.float32, 0, 1, 1)
            return LayerState(nothing, 0, WindowBatch(length))
        spec = source.cache_specs[index]
        documents = Documents([length] * windows, torch.arange(length, device=self._device).repeat(windows))
        cache = replace(borrowed, spec=spec) if borrowed else self._ops.kv_cache(spec)
        return LayerCache(cache, documents, source.rope_tables[index])


def _loss_on_samples(logprobs: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    cumulative = logprobs.detach().exp().cumsum(dim=1)
    draws = torch.rand(len(logprobs), 1, generator=generator, device=logprobs.device) * cumulative[:, -1:]
    return -logprobs.gather(1, torch.searchsorted(cumulative, draws)).sum()


def in_batches(windows: torch.Tensor, tokens: int) -> tuple[torch.Tensor, ...]:
    """Of so many tokens each, or of one window."""
    return tuple(windows.split(max(1, tokens // windows.shape[1])))


class Divergence:
    """The mean KL of quantized models from their source on some windows, in nats a token."""

    def __init__(self, source: SourceModel, windows: torch.Tensor) -> None:
        self._source, self._batches = source, in_batches(windows, _BATCH_TOKENS)
        self._wanted = self._head_inputs(source.layer_weights)

    def of(self, weights: LayerWeights, head: Matrix) -> tuple[float, float]:
        """The mean over the windows, and its standard error."""
        source, matrix, length = self._source, dense(head), self._batches[0].shape[1]
        pairs = zip(self._wanted.split(length), self._head_inputs(weights).split(length), strict=True)
        means = torch.tensor(
            [summed_kl(source, wanted, source.head, actual, matrix) / length for wanted, actual in pairs]
        )
        return float(means.mean()), float(means.std() / len(means) ** 0.5) if len(means) > 1 else 0.0

    def _head_inputs(self, weights: LayerWeights) -> torch.Tensor:
        return torch.cat([*map(WholeModel(self._source, weights).head_inputs, self._batches)])
