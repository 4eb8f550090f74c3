"""Gated DeltaNet: linear attention, whose whole past is a state of fixed size."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from specserve.distributed.tp_group import TPGroup
from specserve.models.layer_shape import MatrixShape, MixerConfig, Parts
from specserve.models.layers.mixer import TokenMixer
from specserve.models.workspace import Workspace
from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Norm, Weight
from specserve_kernels.recurrent_ops import DeltaWeights, StateCache, StateSpec

if TYPE_CHECKING:
    from specserve.models.layer_loader import LayerLoader

QKV, GATES, BETAS, STEPS = (f"linear_attn.in_proj_{kind}" for kind in ("qkv", "z", "b", "a"))
CONV, HEAD_NORM = "linear_attn.conv1d.weight", "linear_attn.norm.weight"
LOG_DECAY_RATES, STEP_BIASES = "linear_attn.A_log", "linear_attn.dt_bias"


class LayerState(NamedTuple):
    """Where one recurrent layer finds the batch and keeps its state."""

    cache: StateCache
    layer: int  # among the recurrent ones
    batch: Batch


@dataclass(frozen=True)
class GatedDeltaConfig(MixerConfig):
    output = "linear_attn.out_proj"

    spec: StateSpec  # of all ranks together
    norm_eps: float

    @property
    def readers(self) -> list[str]:
        return [QKV, GATES, BETAS, STEPS]

    def parts(self, hidden_size: int, norm_eps: float) -> Parts:
        spec = self.spec
        return Parts(
            matrices={
                QKV: MatrixShape(hidden_size, spec.conv_channels, False),
                GATES: MatrixShape(hidden_size, spec.output_width, False),
                self.output: MatrixShape(spec.output_width, hidden_size, False),
            },
            # They are tiny, and an error in a decay compounds from token to token.
            routers=dict.fromkeys([BETAS, STEPS], MatrixShape(hidden_size, spec.value_heads, False)),
            tensors={
                CONV: (spec.conv_channels, 1, spec.conv_width),
                HEAD_NORM: (spec.value_dim,),  # unlike the family's other norms, it is stored without an offset
                LOG_DECAY_RATES: (spec.value_heads,),
                STEP_BIASES: (spec.value_heads,),
            },
        )

    def can_shard(self, ranks: int) -> bool:
        return self.spec.key_heads % ranks == 0

    def state_spec(self, ranks: int) -> StateSpec:
        return replace(self.spec, key_heads=self.spec.key_heads // ranks, value_heads=self.spec.value_heads // ranks)

    def load(self, loader: "LayerLoader") -> "GatedDeltaNet":
        tp_group = loader.tp_group
        channels, heads = self._own_channels(tp_group), tp_group.share(self.spec.value_heads)
        own = {QKV: channels, GATES: tp_group.share(self.spec.output_width), BETAS: heads, STEPS: heads}
        weights = DeltaWeights(
            conv=loader.tensor(CONV)[channels, 0].T.contiguous(),
            decay_rates=loader.tensor(LOG_DECAY_RATES)[heads].exp(),
            step_biases=loader.tensor(STEP_BIASES)[heads].clone(),
            norm=Norm(loader.tensor(HEAD_NORM).clone(), self.norm_eps),
        )
        inputs = loader.pack({name: loader.projection(name).rows(own[name]) for name in self.readers})
        return GatedDeltaNet(**loader.mixer_ends(), inputs=inputs, weights=weights)

    def _own_channels(self, tp_group: TPGroup) -> slice | torch.Tensor:
        """A rank's share of the queries, of the keys and of the values."""
        if tp_group.size == 1:
            return slice(None)
        widths = self.spec.input_widths[:3]
        parts = torch.arange(sum(widths)).split(widths)
        return torch.cat([part[tp_group.share(len(part))] for part in parts])


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(TokenMixer[LayerState]):
    inputs: Weight
    weights: DeltaWeights

    def mix(
        self, space: Workspace, x: Activations, cache: LayerState, totals: torch.Tensor | None = None
    ) -> Activations:
        inputs = space.linear("recurrent inputs", x, self.inputs, self.norm)
        mixed = space.activations("attended", cache.cache.spec.output_width)
        space.ops.recurrent_ops.gated_delta(inputs, self.weights, cache.batch, cache.cache, cache.layer, mixed)
        return mixed
