"""Per-layer embeddings, as in the small Gemma 4 models: each layer lets in a short vector of the token, by a gate."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from specserve.models.layer_shape import MatrixShape, NormShape, Parts
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Activation, Norm, Weight

if TYPE_CHECKING:
    from specserve.models.layer_loader import LayerLoader

# Of the model, and then of a layer.
TABLE, PROJECTION, PROJECTION_NORM = (
    "model.embed_tokens_per_layer",
    "model.per_layer_model_projection",
    "model.per_layer_projection_norm",
)
GATE, OUTPUT, OUTPUT_NORM = "per_layer_input_gate", "per_layer_projection", "post_per_layer_input_norm"


def layer_parts(hidden_size: int, size: int, norm_eps: float) -> Parts:
    return Parts(
        matrices={GATE: MatrixShape(hidden_size, size, False), OUTPUT: MatrixShape(size, hidden_size, False)},
        norms={OUTPUT_NORM: NormShape(hidden_size, norm_eps)},
    )


@dataclass(frozen=True)
class PerLayerEmbedding:
    """The vectors of all layers lie side by side. Each sums a row of a table and a projection of the embedding."""

    table: Weight
    table_scale: float
    projection: Weight
    norm: Norm  # of one layer's projection

    @classmethod
    def of(cls, table: Weight, projection: Weight, norm: Norm) -> "PerLayerEmbedding":
        """The model divides the projection by the root of its inputs, and the sum by that of 2. Both are folded in."""
        folded = Norm(norm.weight * 0.5**0.5, norm.eps * projection.inputs)
        return cls(table, (len(norm.weight) / 2) ** 0.5, projection, folded)

    def embed(self, tokens: Workspace, embedded: Activations) -> Activations:
        inputs = tokens.activations("per-layer inputs", self.projection.outputs, torch.float32)
        tokens.embed(self.table, inputs, self.table_scale)
        projected = tokens.linear("per-layer projections", embedded, self.projection, dtype=torch.float32)
        tokens.ops.place(projected, inputs, norm=self.norm, accumulate=True)
        return inputs


@dataclass(frozen=True)
class PerLayerInput:
    """Its matrices are small, so every rank has them whole."""

    gate: Weight
    output: Weight
    output_norm: Norm

    @classmethod
    def load(cls, loader: "LayerLoader") -> "PerLayerInput":
        gate, output = (loader.pack({name: loader.projection(name)}) for name in (GATE, OUTPUT))
        return cls(gate, output, loader.norms[OUTPUT_NORM])

    def activate(self, space: Workspace, stream: Activations, inputs: Activations, number: int) -> Activations:
        gated = space.linear("per-layer gates", stream, self.gate)
        space.ops.activate(gated, Activation("gelu"), gated, inputs, number * gated.width)
        return gated

    def forward(self, space: Workspace, stream: Activations, inputs: Activations, number: int) -> None:
        addend = space.linear("addend", self.activate(space, stream, inputs, number), self.output, dtype=torch.float32)
        space.ops.place(addend, stream, norm=self.output_norm, accumulate=True)
