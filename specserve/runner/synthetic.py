"""Imposes an acceptance rate, to time speculation on weights that cannot earn one. Nothing but `bench` asks for it."""

import torch

from specserve_kernels import records
from specserve_kernels.batch import Batch


class SyntheticAcceptance:
    """Drafter and target do all their work, but a coin decides on each token of the trunk. Replies mean nothing."""

    def __init__(self, batch: Batch, rate: float) -> None:
        self._batch, self._rate = batch, rate
        self._coin = torch.Generator(batch.state.backend.device).manual_seed(0)

    def override_choices(self) -> None:
        """Between sampling and accepting. It runs on the device, like the rest of the step."""
        batch, state = self._batch, self._batch.state
        count, device = len(state.trees.data), state.backend.device
        spans = {name: batch.spans.column(name)[:count, None] for name in ("first_output", "num_outputs", "num_nodes")}
        orders, tokens, parents = (state.nodes.column(name) for name in ("order", "token", "parent"))
        is_on_trunk = (
            (torch.arange(count, device=device)[:, None] < state.step.column("num_drafting"))
            & (torch.arange(state.max_nodes, device=device) < state.trees.column("num_nodes")[:, None])
            & (orders >= 0)
            & (orders < spans["num_nodes"])
            & (state.nodes.column("slot") == state.nodes.column("depth"))
        )
        parent_outputs = spans["first_output"] + spans["num_outputs"] + orders.gather(1, parents.clamp(min=0).long())
        is_wrong = torch.rand(tokens.shape, generator=self._coin, device=device) >= self._rate
        # Every other node writes to a runner-up, which the target does not have.
        places = torch.where(is_on_trunk, parent_outputs * records.MAX_RANKS, 1).long()
        batch.choices.column("token").view(-1)[places] = (tokens + is_wrong) % state.capacity.vocab
