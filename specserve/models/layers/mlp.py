"""The part of a layer that takes each token by itself: a gated MLP, or a mixture of experts (MoE)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from specserve.models.layer_shape import (
    DENSE,
    MLP_NORM,
    MLP_OUTPUT_NORM,
    ROUTER,
    SHARED,
    SHARED_GATE,
    MlpNames,
    MoEConfig,
)
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Activation, ExpertWeights, Norm, Weight

if TYPE_CHECKING:
    from specserve.models.layer_loader import LayerLoader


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
    shared_gate: Weight | None

    def router_logits(self, space: Workspace, stream: Activations) -> Activations:
        return space.linear("router", stream, self.router, self.norm, torch.float32)

    def forward(self, space: Workspace, stream: Activations) -> None:
        shared = self._activate_shared(space, stream)
        routes = space.routes(self.config)
        space.ops.route(self.router_logits(space, stream), routes, self.config.normalizes, self.config.scale)
        pairs = space.expert_linear("pairs", stream, self.gate_up, routes, self.norm)
        pairs = space.inputs_of(self.down, "pairs", pairs, self.config.top_k)
        space.add_moe(space.expert_linear("results", pairs, self.down, routes), routes, shared, stream)

    def _activate_shared(self, space: Workspace, stream: Activations) -> tuple[Activations, Weight] | None:
        if self.shared is None:
            return None
        activated = self.shared.activate(space, stream)
        if self.shared_gate:  # before the down projection, which is linear and can then add to the stream itself
            gate = space.linear("shared gate", stream, self.shared_gate, self.norm, torch.float32)
            space.ops.activate(gate, Activation("sigmoid"), activated, activated)
        return activated, self.shared.down


def load_feed_forward(loader: "LayerLoader") -> DenseMLP | MoE:
    config = loader.shape.feed_forward
    if not isinstance(config, MoEConfig):
        return load_mlps(loader, [DENSE], config.gelu)[0]
    experts = load_mlps(loader, [*config.names, SHARED] if config.shared else config.names)
    shared = experts.pop() if config.shared else None
    return MoE(
        config=config,
        norm=loader.norms[MLP_NORM],
        router=loader.router(ROUTER),
        gate_up=loader.stack([expert.gate_up for expert in experts]),
        down=loader.stack([expert.down for expert in experts]),
        shared=shared,
        shared_gate=loader.router(SHARED_GATE) if config.gates_shared else None,
    )


def load_mlps(loader: "LayerLoader", mlps: Sequence[MlpNames], gelu: bool = False) -> list[DenseMLP]:
    """MLPs whose results are added up, and which are therefore sharded alike."""
    gate_ups = (loader.column_parallel(names[:2], gated=True) for names in mlps)
    downs = loader.row_parallel([names.down for names in mlps])
    return [
        DenseMLP(loader.norms[MLP_NORM], gate_up, down, loader.norms.get(MLP_OUTPUT_NORM), gelu)
        for gate_up, down in zip(gate_ups, downs, strict=True)
    ]
