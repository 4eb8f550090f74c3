"""The buffers for one list of tokens, and the ops that join the ranks' results in them."""

import torch

from specserve.distributed.tp_group import TPGroup
from specserve.models.layer_shape import MoEConfig
from specserve.models.lora import AdaptedWeight, LoraBank
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.ops import Activation, Backend, ExpertWeights, Norm, Routes, Weight


class Workspace:
    """A buffer is made when a step that uses it is first recorded, and all layers share it."""

    def __init__(
        self, ops: Backend, index: Index, tp_group: TPGroup, dtype: torch.dtype, lora: LoraBank | None = None
    ) -> None:
        self.lora_routes = ops.routes(index, 1 + lora.limits.slots, 1) if lora else None  # each token's slot
        self.index, self.ops, self._tp_group, self._dtype = index, ops, tp_group, dtype
        self._buffers: dict[tuple[str, int, torch.dtype], Activations] = {}
        self._routes: Routes | None = None

    def activations(self, name: str, width: int, dtype: torch.dtype | None = None) -> Activations:
        """In the type of the activations, unless told otherwise."""
        if (key := (name, width, dtype or self._dtype)) not in self._buffers:
            self._buffers[key] = self.ops.activations(self.index, width, key[2])
        return self._buffers[key]

    def select(self, name: str, x: Activations) -> Activations:
        """The rows of `x` that this workspace's index lists."""
        self.ops.select(x, self.index, out := self.activations(name, x.width, x.data.dtype))
        return out

    def routes(self, experts: MoEConfig) -> Routes:
        self._routes = self._routes or self.ops.routes(self.index, experts.count, experts.top_k)
        return self._routes

    def linear(
        self,
        name: str,
        x: Activations,
        weight: Weight,
        norm: Norm | None = None,
        dtype: torch.dtype | None = None,
        gelu: bool = False,
    ) -> Activations:
        self._linear(x, weight, out := self.activations(name, weight.outputs, dtype), norm, gelu=gelu)
        return out

    def expert_linear(
        self, name: str, x: Activations, weights: ExpertWeights, routes: Routes | None = None, norm: Norm | None = None
    ) -> Activations:
        out = self.activations(name, weights.outputs * (routes.top_k if routes else weights.count))
        self.ops.expert_linear(x, weights, routes, out, norm)
        return out

    def inputs_of(self, weight: Weight, name: str, shard: Activations, pairs: int = 1) -> Activations:
        """A row-parallel weight takes this rank's shard as it is. Any other needs all ranks' shards."""
        if shard.width == pairs * weight.inputs:
            return shard
        out = self.activations(f"gathered {name}", pairs * weight.inputs, shard.data.dtype)
        self._tp_group.collectives.all_gather(shard, out, pairs)
        return out

    def add_linear(self, x: Activations, weight: Weight, stream: Activations, output_norm: Norm | None) -> None:
        if self._tp_group.size == 1 and output_norm is None:
            self._linear(x, weight, stream, accumulate=True)
            return
        addend = self.linear("addend", x, weight, dtype=torch.float32)
        if output_norm is None:
            self._join(addend, stream, accumulate=True)
        else:  # the norm of a sum is not the sum of the norms
            self.ops.place(self.whole(addend, stream.width), stream, norm=output_norm, accumulate=True)

    def whole(self, addend: Activations, width: int) -> Activations:
        """The ranks' results, joined."""
        if self._tp_group.size == 1:
            return addend
        self._join(addend, out := self.activations("whole addend", width, torch.float32), accumulate=False)
        return out

    def mix(self, results: Activations, routes: Routes) -> Activations:
        """This rank's sum of the experts' results."""
        self.ops.mix(results, routes, out := self.activations("addend", results.width // routes.top_k, torch.float32))
        return out

    def add_moe(
        self, results: Activations, routes: Routes, shared: tuple[Activations, Weight] | None, stream: Activations
    ) -> None:
        """`shared` is the shared expert's down projection after its input. One collective serves all experts."""
        is_alone = self._tp_group.size == 1
        if is_alone:
            self.ops.mix(results, routes, stream, accumulate=True)
        out = stream if is_alone else self.mix(results, routes)
        if shared:
            self._linear(*shared, out, accumulate=True)
        if not is_alone:
            self._join(out, stream, accumulate=True)

    def embed(self, table: Weight, stream: Activations, scale: float) -> None:
        self.ops.embed(table, self.index, stream, self._tp_group.rank * table.outputs, scale)
        if self._tp_group.size > 1:  # one rank has the token, and the others add zeros
            self._tp_group.collectives.all_reduce(stream, stream)

    def _linear(
        self,
        x: Activations,
        weight: Weight,
        out: Activations,
        norm: Norm | None = None,
        accumulate: bool = False,
        gelu: bool = False,
    ) -> None:
        if not isinstance(weight, AdaptedWeight):
            self.ops.linear(x, weight, out, norm, accumulate, gelu)
            return
        assert self.lora_routes
        sums = self.activations("gates and ups", weight.base.outputs, torch.float32) if weight.gated else out
        self.ops.linear(x, weight.base, sums, norm, accumulate)
        self.ops.lora_ops.add(x, weight.lora, self.lora_routes, sums, norm)
        if weight.gated:
            self.ops.activate(sums, Activation("gelu" if gelu else "silu"), out, sums, out.width)

    def _join(self, result: Activations, out: Activations, accumulate: bool) -> None:
        """A row-parallel weight gives a partial sum of every output, and any other gives some of the outputs."""
        if result.width == out.width:
            self._tp_group.collectives.all_reduce(result, out, accumulate)
        else:
            self._tp_group.collectives.all_gather(result, out, accumulate=accumulate)
