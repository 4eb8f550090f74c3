"""The buffers for one list of tokens, and the ops that join the ranks' shares in them."""

import torch

from specserve.distributed.tp_group import TPGroup
from specserve.models.layer_shape import MoEConfig
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.ops import Backend, ExpertWeights, Norm, Routes, Weight


class Workspace:
    """A buffer is made when a step that uses it is first recorded, and all layers share it."""

    def __init__(self, ops: Backend, index: Index, tp_group: TPGroup, dtype: torch.dtype) -> None:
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
        self.ops.linear(x, weight, out := self.activations(name, weight.outputs, dtype), norm, gelu=gelu)
        return out

    def expert_linear(
        self, name: str, x: Activations, weights: ExpertWeights, routes: Routes | None = None, norm: Norm | None = None
    ) -> Activations:
        out = self.activations(name, weights.outputs * (routes.top_k if routes else weights.count))
        self.ops.expert_linear(x, weights, routes, out, norm)
        return out

    def all_gather(self, name: str, share: Activations, pairs: int = 1) -> Activations:
        """All ranks' shares side by side, for each of a row's pairs."""
        if self._tp_group.size == 1:
            return share
        self._gather(
            share,
            out := self.activations(f"gathered {name}", self._tp_group.size * share.width, share.data.dtype),
            pairs,
        )
        return out

    def add_linear(self, x: Activations, weight: Weight, stream: Activations, output_norm: Norm | None) -> None:
        if self._tp_group.size == 1 and output_norm is None:
            self.ops.linear(x, weight, stream, accumulate=True)
            return
        share = self.linear("addend", x, weight, dtype=torch.float32)
        if output_norm is None:
            self._gather(share, stream, accumulate=True)
        else:
            self.ops.place(self.all_gather("addend", share), stream, norm=output_norm, accumulate=True)

    def add_moe(self, results: Activations, routes: Routes, stream: Activations) -> None:
        if self._tp_group.size == 1:
            self.ops.mix(results, routes, stream, accumulate=True)
        else:
            self.ops.mix(
                results, routes, share := self.activations("addend", results.width // routes.top_k, torch.float32)
            )
            self._gather(share, stream, accumulate=True)

    def embed(self, table: Weight, stream: Activations, scale: float) -> None:
        ops, tp_group, tokens = self.ops, self._tp_group, self.index
        ops.embed(table, tokens, stream, tp_group.rank * table.outputs, scale)
        if tp_group.size > 1:
            ops.in_torch(lambda rows: tp_group.all_reduce(stream.data[:rows]), tokens)

    def _gather(self, share: Activations, out: Activations, pairs: int = 1, accumulate: bool = False) -> None:
        tp_group, gathered = self._tp_group, self.activations("gathered", out.width, share.data.dtype).data

        def gather(rows: int) -> None:
            if rows:
                tp_group.gather(share.data[:rows], gathered[:rows])
                by_row = gathered[:rows].view(tp_group.size, rows * pairs, -1).transpose(0, 1)
                target = out.data[:rows].view(by_row.shape)
                (target.add_ if accumulate else target.copy_)(by_row)

        self.ops.in_torch(gather, self.index)
