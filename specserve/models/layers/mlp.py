"""The part of a layer that takes each token by itself: a gated MLP, or a mixture of experts (MoE)."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from specserve.models.layer_shape import (
    MLP_NORM,
    MLP_OUTPUT_NORM,
    RANK_BIAS,
    ROUTER,
    SHARED,
    SHARED_GATE,
    MLPConfig,
    MlpNames,
    MoEConfig,
)
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Activation, ExpertWeights, Norm, Routes, Routing, Weight

if TYPE_CHECKING:
    from specserve.models.layer_loader import LayerLoader


def _gated(space: Workspace, name: str, x: Activations, activation: Activation | None, pairs: int = 1) -> Activations:
    """With an activation of its own, each pair of `x` still holds its gate and then its up."""
    if activation is None:
        return x
    out = space.activations(f"gated {name}", x.width // 2)
    space.ops.activate(x, activation, out, x, out.width // pairs, pairs)
    return out


@dataclass(frozen=True)
class DenseMLP:
    config: MLPConfig
    norm: Norm
    gate_up: Weight
    down: Weight
    output_norm: Norm | None

    def activate(self, space: Workspace, stream: Activations) -> Activations:
        activated = space.linear("activated", stream, self.gate_up, self.norm, gelu=self.config.gelu)
        return space.inputs_of(self.down, "activated", _gated(space, "activated", activated, self.config.activation))

    def add_output(self, space: Workspace, activated: Activations, stream: Activations) -> None:
        space.add_linear(activated, self.down, stream, self.output_norm)

    def forward(self, space: Workspace, stream: Activations) -> None:
        self.add_output(space, self.activate(space, stream), stream)


@dataclass(frozen=True)
class MoE:
    config: MoEConfig
    norm: Norm
    router_norm: Norm
    router: Weight
    routing: Routing
    gate_up: ExpertWeights
    down: ExpertWeights
    shared: DenseMLP | None  # that every token takes; it is sharded as the experts are
    shared_gate: Weight | None

    def router_logits(self, space: Workspace, stream: Activations) -> Activations:
        return space.linear("router", stream, self.router, self.router_norm, torch.float32)

    def forward(self, space: Workspace, stream: Activations) -> None:
        shared = self._activate_shared(space, stream)
        space.add_moe(*self._run_experts(space, stream), shared, stream)

    def _run_experts(self, space: Workspace, stream: Activations) -> tuple[Activations, Routes]:
        config, routes = self.config, space.routes(self.config)
        space.ops.route(self.router_logits(space, stream), routes, config.normalizes, config.scale, self.routing)
        pairs = space.expert_linear("pairs", stream, self.gate_up, routes, self.norm)
        pairs = _gated(space, "pairs", pairs, config.activation, config.top_k)
        pairs = space.inputs_of(self.down, "pairs", pairs, config.top_k)
        return space.expert_linear("results", pairs, self.down, routes), routes

    def _activate_shared(self, space: Workspace, stream: Activations) -> tuple[Activations, Weight] | None:
        if self.shared is None:
            return None
        activated = self.shared.activate(space, stream)
        if self.shared_gate:  # before the down projection, which is linear and can then add to the stream itself
            gate = space.linear("shared gate", stream, self.shared_gate, self.norm, torch.float32)
            space.ops.activate(gate, Activation("sigmoid"), activated, activated)
        return activated, self.shared.down


def load_moe(loader: "LayerLoader", config: MoEConfig) -> MoE:
    mlps = dict.fromkeys(config.names, config.expert) | ({SHARED: config.shared} if config.shared else {})
    experts = load_mlps(loader, mlps)
    shared = experts.pop() if config.shared else None
    return MoE(
        config=config,
        norm=loader.norms[MLP_NORM],
        router_norm=loader.norms[MLP_NORM],
        router=loader.router(ROUTER),
        routing=replace(config.routing, rank_bias=loader.tensor(RANK_BIAS) if config.routing.is_sigmoid else None),
        gate_up=loader.stack([expert.gate_up for expert in experts]),
        down=loader.stack([expert.down for expert in experts]),
        shared=shared,
        shared_gate=loader.router(SHARED_GATE) if config.gates_shared else None,
    )


def load_mlps(loader: "LayerLoader", mlps: Mapping[MlpNames, MLPConfig]) -> list[DenseMLP]:
    """MLPs whose results are added up, and which are therefore sharded alike."""
    norm, output_norm = loader.norms[MLP_NORM], loader.norms.get(MLP_OUTPUT_NORM)
    downs = loader.row_parallel([names.down for names in mlps])
    return [
        DenseMLP(config, norm, loader.column_parallel(names[:2], gated=config.activation is None), down, output_norm)
        for (names, config), down in zip(mlps.items(), downs, strict=True)
    ]
