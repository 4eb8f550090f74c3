"""Gemma 4's MoE. The experts and the dense MLP beside them each have norms of their own, before and after."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from specserve.models.layer_shape import MLP_NORM, MLP_OUTPUT_NORM, MoEConfig, NormShape, Parts
from specserve.models.layers.mlp import MoE, load_moe
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Norm

if TYPE_CHECKING:
    from specserve.models.layer_loader import LayerLoader

EXPERTS_NORM = "pre_feedforward_layernorm_2"
SHARED_OUTPUT_NORM, EXPERTS_OUTPUT_NORM = "post_feedforward_layernorm_1", "post_feedforward_layernorm_2"
ROUTER_SCALE, EXPERT_SCALES = "router.scale", "router.per_expert_scale"


@dataclass(frozen=True, kw_only=True)
class NormedMoEConfig(MoEConfig):
    norm_eps: float

    def parts(self, hidden_size: int) -> Parts:
        norms = (EXPERTS_NORM, SHARED_OUTPUT_NORM, EXPERTS_OUTPUT_NORM)
        return super().parts(hidden_size) | Parts(
            norms=dict.fromkeys(norms, NormShape(hidden_size, self.norm_eps)),
            tensors={ROUTER_SCALE: (hidden_size,), EXPERT_SCALES: (self.count,)},
        )


@dataclass(frozen=True)
class NormedMoE(MoE):
    shared_output_norm: Norm
    experts_output_norm: Norm
    output_norm: Norm  # of the sum of those two

    def forward(self, space: Workspace, stream: Activations) -> None:
        assert self.shared
        ops, total = space.ops, space.activations("moe total", stream.width, torch.float32)
        dense = space.linear("addend", self.shared.activate(space, stream), self.shared.down, dtype=torch.float32)
        ops.place(space.whole(dense, stream.width), total, norm=self.shared_output_norm)
        mixed = space.mix(*self._run_experts(space, stream))
        ops.place(space.whole(mixed, stream.width), total, norm=self.experts_output_norm, accumulate=True)
        ops.place(total, stream, norm=self.output_norm, accumulate=True)


def load_normed_moe(loader: "LayerLoader", config: NormedMoEConfig) -> NormedMoE:
    norms, moe = loader.norms, load_moe(loader, config)
    moe = replace(
        moe,
        norm=norms[EXPERTS_NORM],
        router_norm=Norm(loader.tensor(ROUTER_SCALE) * loader.shape.hidden_size**-0.5, norms[MLP_NORM].eps),
        routing=replace(moe.routing, expert_scales=loader.tensor(EXPERT_SCALES)),
    )
    return NormedMoE(
        **vars(moe),
        shared_output_norm=norms[SHARED_OUTPUT_NORM],
        experts_output_norm=norms[EXPERTS_OUTPUT_NORM],
        output_norm=norms[MLP_OUTPUT_NORM],
    )
