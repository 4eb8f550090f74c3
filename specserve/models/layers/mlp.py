"""The part of a layer that takes each token by itself: a gated MLP, or a mixture of experts (MoE)."""

from dataclasses import dataclass

import torch

from specserve.models.layer_shape import MoEConfig
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import ExpertWeights, Norm, Weight


@dataclass(frozen=True)
class DenseMLP:
    norm: Norm
    gate_up: Weight
    down: Weight
    output_norm: Norm | None = None
    gelu: bool = False

    def activate(self, space: Workspace, stream: Activations) -> Activations:
        activated = space.linear("activated", stream, self.gate_up, self.norm, gelu=self.gelu)
        return space.inputs_of(self.down, "activated", activated)

    def add_output(self, space: Workspace, activated: Activations, stream: Activations) -> None:
        space.add_linear(activated, self.down, stream, self.output_norm)

    def forward(self, space: Workspace, stream: Activations) -> None:
        self.add_output(space, self.activate(space, stream), stream)


@dataclass(frozen=True)
class MoE:
    config: MoEConfig
    norm: Norm
    router: Weight
    gate_up: ExpertWeights
    down: ExpertWeights
    shared: DenseMLP | None  # that every token takes; it is sharded as the experts are

    def router_logits(self, space: Workspace, stream: Activations) -> Activations:
        return space.linear("router", stream, self.router, self.norm, torch.float32)

    def forward(self, space: Workspace, stream: Activations) -> None:
        shared = (self.shared.activate(space, stream), self.shared.down) if self.shared else None
        routes = space.routes(self.config)
        space.ops.route(self.router_logits(space, stream), routes, self.config.normalizes, self.config.scale)
        pairs = space.expert_linear("pairs", stream, self.gate_up, routes, self.norm)
        pairs = space.inputs_of(self.down, "pairs", pairs, self.config.top_k)
        space.add_moe(space.expert_linear("results", pairs, self.down, routes), routes, shared, stream)
