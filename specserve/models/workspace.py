"""The buffers for one set of rows, and the ops that join the ranks' shares in them."""

import torch

from specserve.distributed.tp_group import Team
from specserve.models.layer_shape import Experts
from specserve_kernels.batch import Index, Rows
from specserve_kernels.ops import Backend, ExpertWeights, Norm, Routes, Weight


class Workspace:
    """A buffer is made when a step that uses it is first recorded, and all layers share it."""

    def __init__(self, ops: Backend, index: Index, team: Team, dtype: torch.dtype) -> None:
        self.index, self._ops, self._team, self._dtype = index, ops, team, dtype
        self._buffers: dict[tuple[str, int, torch.dtype], Rows] = {}
        self._routes: Routes | None = None

    def rows(self, name: str, width: int, dtype: torch.dtype | None = None) -> Rows:
        """In the type of the activations, unless told otherwise."""
        if (key := (name, width, dtype or self._dtype)) not in self._buffers:
            self._buffers[key] = self._ops.rows(self.index, width, key[2])
        return self._buffers[key]

    def routes(self, experts: Experts) -> Routes:
        self._routes = self._routes or self._ops.routes(self.index, experts.count, experts.top_k)
        return self._routes

    def linear(
        self,
        name: str,
        x: Rows,
        weight: Weight,
        norm: Norm | None = None,
        dtype: torch.dtype | None = None,
        gelu: bool = False,
    ) -> Rows:
        self._ops.linear(x, weight, out := self.rows(name, weight.outputs, dtype), norm, gelu=gelu)
        return out

    def expert_linear(
        self, name: str, x: Rows, weights: ExpertWeights, routes: Routes | None = None, norm: Norm | None = None
    ) -> Rows:
        out = self.rows(name, weights.outputs * (routes.top_k if routes else weights.count))
        self._ops.expert_linear(x, weights, routes, out, norm)
        return out

    def whole(self, name: str, share: Rows, pairs: int = 1) -> Rows:
        """All ranks' shares side by side, for each of a row's pairs."""
        if self._team.size == 1:
            return share
        self._gather(share, out := self.rows(f"whole {name}", self._team.size * share.width, share.data.dtype), pairs)
        return out

    def add_linear(self, x: Rows, weight: Weight, stream: Rows, output_norm: Norm | None) -> None:
        if self._team.size == 1 and output_norm is None:
            self._ops.linear(x, weight, stream, accumulate=True)
            return
        share = self.linear("addend", x, weight, dtype=torch.float32)
        if output_norm is None:
            self._gather(share, stream, accumulate=True)
        else:
            self._ops.place(self.whole("addend", share), stream, norm=output_norm, accumulate=True)

    def add_mixture(self, results: Rows, routes: Routes, stream: Rows) -> None:
        if self._team.size == 1:
            self._ops.mix(results, routes, stream, accumulate=True)
        else:
            self._ops.mix(results, routes, share := self.rows("addend", results.width // routes.top_k, torch.float32))
            self._gather(share, stream, accumulate=True)

    def embed(self, table: Weight, stream: Rows, scale: float) -> None:
        ops, team, tokens = self._ops, self._team, self.index
        if team.size > 1 and ops.is_queued:  # only the first rank has sampled the promised tokens
            ops.in_torch(lambda rows: team.copy_from_first(ops.settled(tokens)[:rows]), tokens)
        ops.embed(table, tokens, stream, team.rank * table.outputs, scale)
        if team.size > 1:
            ops.in_torch(lambda rows: team.add_up(stream.data[:rows]), tokens)

    def _gather(self, share: Rows, out: Rows, pairs: int = 1, accumulate: bool = False) -> None:
        team, gathered = self._team, self.rows("gathered", out.width, share.data.dtype).data

        def gather(rows: int) -> None:
            if rows:
                team.gather(share.data[:rows], gathered[:rows])
                by_row = gathered[:rows].view(team.size, rows * pairs, -1).transpose(0, 1)
                target = out.data[:rows].view(by_row.shape)
                (target.add_ if accumulate else target.copy_)(by_row)

        self._ops.in_torch(gather, self.index)
