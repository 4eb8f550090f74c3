"""The model that is being quantized: its checked tensors, and all that it computes before and after its layers."""

from collections.abc import Iterator
from functools import cached_property

import torch

from specserve.checkpoint.tensors import TensorReader
from specserve.models.config import ModelConfig
from specserve.models.layers import per_layer_inputs
from specserve.models.naming import EMBEDDING, FINAL_NORM, HEAD, Naming
from specserve.runner.kv_layout import owner_of
from specserve_kernels.ops import Norm
from specserve_kernels.reference.windows import WindowBackend
from specserve_quant.layer_weights import layer_prefix, read_layer
from specserve_quant.stages import run_stage

_HEAD_ROWS = 8192


class SourceModel:
    def __init__(self, tensors: TensorReader, config: ModelConfig, naming: Naming, positions: int, device: str) -> None:
        """Checks every tensor now, so that none can end the run hours in."""
        self.tensors, self.config, self.naming = tensors, config, naming
        self.ops = WindowBackend(torch.device(device))
        numbers, specs = list(config.attention_layers), config.cache_specs(torch.float32)
        self.cache_specs = dict(zip(numbers, specs, strict=True))
        self.rope_tables = dict(zip(numbers, config.rope_tables(positions, device), strict=True))
        # For each layer that borrows its keys and values, the layer that computes them.
        self.kv_lenders = {numbers[at]: numbers[owner_of(specs, at)] for at, one in enumerate(specs) if one.is_borrowed}
        embedding, head = (f"{naming(name)}.weight" for name in (EMBEDDING, HEAD))
        self._embedding = head if config.tied_head and embedding not in tensors else embedding
        self._head = head if head in tensors or not config.tied_head else embedding
        self._check()

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        """The residual stream before the first layer, on the host."""
        return self.tensors.view(self._embedding)[tokens].float() * self.config.embedding_scale

    def per_layer_inputs(self, index: int, tokens: torch.Tensor) -> torch.Tensor:
        """One layer's, on the device. Those of all layers together would be several times the residual stream."""
        ops, size = self.ops, self.config.per_layer_size
        own = slice(index * size, (index + 1) * size)
        # The stage's tokens are numbered from 0, so it gets a table with a row for each.
        table = self._weight(per_layer_inputs.TABLE)[:, own][tokens.flatten()]
        projection = self._weight(per_layer_inputs.PROJECTION)[own]
        embedding = per_layer_inputs.PerLayerEmbedding.of(
            ops.pack([table.to(ops.device)], torch.float32),
            ops.pack([projection.to(ops.device)], torch.float32),
            self._norm(per_layer_inputs.PROJECTION_NORM),
        )
        return run_stage(ops, embedding.embed, self.embed(tokens).to(ops.device))

    @property
    def head(self) -> torch.Tensor:
        return self.tensors.view(self._head)

    @cached_property
    def has_own_head(self) -> bool:
        """Otherwise the embedding is the head too."""
        return not (self.config.tied_head and torch.equal(self.head, self.tensors.view(self._embedding)))

    def head_inputs(self, stream: torch.Tensor) -> torch.Tensor:
        """From the residual stream after the last layer."""
        norm = self._norm(FINAL_NORM)
        return torch.nn.functional.rms_norm(stream.to(self.ops.device), [len(norm.weight)], norm.weight, norm.eps)

    def logprobs(self, stream: torch.Tensor) -> torch.Tensor:
        """From the residual stream after the last layer, as [tokens, width]."""
        return self.head_logprobs(self.head_inputs(stream), self.head)

    def head_logprobs(self, head_inputs: torch.Tensor, head: torch.Tensor) -> torch.Tensor:
        """The inputs are [tokens, width]. A head of another type, or on another device, is converted piece by piece."""
        x, cap = head_inputs, self.config.logit_cap
        is_ready = (head.device.type, head.dtype) == (x.device.type, x.dtype)
        pieces = [x @ rows.to(x.device, x.dtype).T for rows in ([head] if is_ready else head.split(_HEAD_ROWS))]
        logits = (pieces[0] if is_ready else torch.cat(pieces, dim=1)).float()
        return (cap * torch.tanh(logits / cap) if cap else logits).log_softmax(1)

    def layer_weights(self, index: int) -> dict[str, torch.Tensor]:
        return read_layer(self.tensors, self.config, self.naming, index)

    def layer_tensors(self, index: int) -> dict[str, torch.Tensor]:
        """As the files have them."""
        prefix = self.naming(f"{layer_prefix(index)}.")
        own = (name for name in self.tensors if name.startswith(prefix) and name not in self.tensors.unread)
        return {name: self.tensors.view(name) for name in own if not name.startswith(self.naming.foreign)}

    def tensors_before_layers(self) -> Iterator[tuple[str, torch.Tensor]]:
        yield f"{self.naming(EMBEDDING)}.weight", self.tensors.view(self._embedding)

    def tensors_after_layers(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Among them are those that we do not run as part of the model: image and audio encoders, and MTP layers."""
        yield from ((f"{self.naming(name)}.weight", self._weight(name)) for name in self._other_shapes())
        yield from ((name, self.tensors.view(name)) for name in self.naming.foreign_in(self.tensors))

    def head_tensors(self) -> dict[str, torch.Tensor]:
        return {self._head: self.head} if self.has_own_head else {}

    def _weight(self, module: str) -> torch.Tensor:
        return self.tensors.view(f"{self.naming(module)}.weight")

    def _norm(self, module: str) -> Norm:
        weight = self._weight(module).to(self.ops.device, torch.float32)
        return Norm(weight + self.config.norm_offset, self.config.norm_eps)

    def _other_shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the modules outside the layers, but for the embedding and the head."""
        config = self.config
        shapes: dict[str, tuple[int, ...]] = {FINAL_NORM: (config.hidden_size,)}
        if width := len(config.layers) * config.per_layer_size:
            shapes[per_layer_inputs.TABLE] = config.vocab_size, width
            shapes[per_layer_inputs.PROJECTION] = width, config.hidden_size
            shapes[per_layer_inputs.PROJECTION_NORM] = (config.per_layer_size,)
        return shapes

    def _check(self) -> None:
        tensors, config, naming = self.tensors, self.config, self.naming
        for index in range(len(config.layers)):
            read_layer(tensors, config, naming, index)
        for name in (self._embedding, self._head):
            tensors.read(name, config.vocab_size, config.hidden_size)
        for module, shape in self._other_shapes().items():
            tensors.read(f"{naming(module)}.weight", *shape)
        tensors.unread.difference_update(naming.foreign_in(tensors))
        tensors.refuse_unread()
        for name in tensors:
            # Gemma 4's encoders store clipping bounds, which may be infinite.
            if not name.startswith(naming.foreign) and not all(end.isfinite() for end in tensors.view(name).aminmax()):
                raise tensors.fault(name, "has values that are not finite")
