"""LoRA adapters that are kept beside the weights, so that each request of a batch can have another."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from specserve.checkpoint.peft import LoraUpdate
from specserve.models.projection import Origin
from specserve_kernels.lora_ops import LoraOps, LoraWeight, LowRank
from specserve_kernels.ops import Weight


class LoraLimits(NamedTuple):
    slots: int
    max_rank: int


@dataclass(frozen=True)
class AdaptedWeight(Weight):
    """If it is gated, `base` is not: an adapter's term comes between the matmul and the activation."""

    base: Weight
    lora: LoraWeight


class LoraBank:
    """One rank's slots for adapters, in all layers."""

    def __init__(self, ops: LoraOps, limits: LoraLimits, dtype: torch.dtype) -> None:
        self.limits, self._ops, self._dtype = limits, ops, dtype
        self.weights: list[LoraWeight] = []
        self._origins: list[Sequence[Origin]] = []

    def adapt(self, base: Weight, origins: Sequence[Origin], gated: bool) -> AdaptedWeight:
        """`base` is a stack of the matrices that `origins` describe."""
        widths = [len(origin.outputs) for origin in origins]
        lora = self._ops.weight(base.inputs, widths, *self.limits, self._dtype)
        self.weights.append(lora)
        self._origins.append(origins)
        return AdaptedWeight(base.inputs, base.outputs // 2 if gated else base.outputs, gated, base.nbytes, base, lora)

    def store(self, slot: int, updates: Mapping[str, LoraUpdate]) -> None:
        for weight, origins in zip(self.weights, self._origins, strict=True):
            weight.store(slot, [_own_part(updates.get(origin.module), origin) for origin in origins])


def _own_part(update: LoraUpdate | None, origin: Origin) -> LowRank | None:
    """Ranks that each hold some inputs add up their results, and so their parts of the adapter's term."""
    if update is None:
        return None
    return LowRank(update.down[:, origin.inputs], update.up[origin.outputs].float() * update.scale)
