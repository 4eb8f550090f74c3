"""A model of any family: an embedding, a list of layers and a head. The server and the quantizer both run this."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import torch

from specserve.models.layers.gated_delta import LayerState
from specserve.models.layers.mixer import LayerCache, TokenMixer
from specserve.models.layers.mlp import DenseMLP, MoE
from specserve.models.layers.per_layer_inputs import PerLayerEmbedding, PerLayerInput
from specserve.models.lora import LoraBank
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Activation, Norm, Weight


@dataclass(frozen=True)
class DecoderLayer:
    mixer: TokenMixer[Any]
    mlp: DenseMLP | MoE
    per_layer_input: PerLayerInput | None = None
    scalar: float = 1.0

    def finish(
        self,
        space: Workspace,
        mixed: Activations,
        stream: Activations,
        inputs: Activations | None = None,
        number: int = 0,
    ) -> None:
        """All that follows `mixer.mix`. From here on, no token needs another. `inputs` are the per-layer ones."""
        self.mixer.add_output(space, self.mixer.output_inputs(space, mixed), stream)
        self.mlp.forward(space, stream)
        self.after_mlp(space, stream, inputs, number)

    def after_mlp(
        self, space: Workspace, stream: Activations, inputs: Activations | None = None, number: int = 0
    ) -> None:
        if self.per_layer_input:
            assert inputs
            self.per_layer_input.forward(space, stream, inputs, number)
        if self.scalar != 1:
            space.ops.activate(stream, Activation("identity", self.scalar), stream)


@dataclass(frozen=True)
class Head:
    weight: Weight
    tokens: torch.Tensor | None = None  # int32, on the device: that of each output, if it has only some


@dataclass(frozen=True)
class Decoder:
    embedding: Weight
    layers: list[DecoderLayer]
    final_norm: Norm
    head: Head
    dtype: torch.dtype  # of the activations, where a backend keeps them narrow
    short_head: Head | None = None
    per_layer_embedding: PerLayerEmbedding | None = None
    lora: LoraBank | None = None

    @property
    def nbytes(self) -> int:
        heads = (head.weight for head in (self.head, self.short_head) if head and head.weight is not self.embedding)
        return sum(map(_matrix_bytes, [self.embedding, self.per_layer_embedding, *heads, *self.layers]))

    def run_layers(
        self,
        tokens: Workspace,
        outputs: Workspace,
        caches: Sequence[LayerCache | LayerState],
        stream: Activations,
        first_input: Activations | None = None,
        before_layer: Callable[[int, Activations], None] | None = None,
        totals: Sequence[torch.Tensor | None] | None = None,
        finishes_all: bool = False,
    ) -> Activations:
        """Takes the residual stream through the layers, and returns it for the tokens that need logits.

        The first layer mixes `first_input` in place of the stream. `totals` are those of `TokenMixer.mix`.
        With `finishes_all`, every token goes through all of the last layer, and `before_layer` sees that result too.
        """
        inputs = self.per_layer_embedding.embed(tokens, stream) if self.per_layer_embedding else None
        for number, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            if before_layer:
                before_layer(number, stream)
            x = first_input if first_input and number == 0 else stream
            mixed = layer.mixer.mix(tokens, x, cache, totals[number] if totals else None)
            if finishes_all or number < len(self.layers) - 1:
                layer.finish(tokens, mixed, stream, inputs, number)
        if finishes_all:
            if before_layer:
                before_layer(len(self.layers), stream)
            return outputs.select("stream", stream)
        # Once the last layer's keys and values are cached, a token that needs no logits has nothing left to give.
        output_stream = outputs.select("stream", stream)
        output_inputs = outputs.select("per-layer inputs", inputs) if inputs else None
        self.layers[-1].finish(outputs, outputs.select("attended", mixed), output_stream, output_inputs, number)
        return output_stream


def _matrix_bytes(part: object) -> int:
    if isinstance(part, Weight):
        return part.nbytes
    return sum(_matrix_bytes(getattr(part, field.name)) for field in fields(part)) if is_dataclass(part) else 0
