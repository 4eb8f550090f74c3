"""The recurrent ops in plain torch: the delta rule, one token after the other."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch.nn import functional

from specserve_kernels import records
from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations
from specserve_kernels.chunks import base_after, ring_size
from specserve_kernels.recurrent_ops import (
    L2_NORM_EPS,
    DeltaWeights,
    RecurrentOps,
    StateCache,
    StateSpec,
    expect_delta_operands,
)
from specserve_kernels.reference.step_ops import live_spans


class DeltaTerms(NamedTuple):
    """Each is [..., tokens, value heads, width]."""

    queries: torch.Tensor
    keys: torch.Tensor
    values: torch.Tensor
    gates: torch.Tensor
    betas: torch.Tensor
    log_decays: torch.Tensor


def delta_terms(rows: torch.Tensor, weights: DeltaWeights, spec: StateSpec) -> DeltaTerms:
    """`rows` are [..., tokens, inputs], and begin with the `conv_width - 1` tokens before the first that counts."""
    count, widths = rows.shape[-2] - spec.conv_width + 1, spec.input_widths
    taps = (rows[..., tap : tap + count, : spec.conv_channels] * weight for tap, weight in enumerate(weights.conv))
    queries, keys, values = functional.silu(sum(taps, rows.new_zeros(()))).split(widths[:3], dim=-1)
    gates, betas, steps = rows[..., spec.conv_width - 1 :, spec.conv_channels :].split(widths[3:], dim=-1)

    def unit_length(x: torch.Tensor) -> torch.Tensor:
        heads = x.unflatten(-1, (spec.key_heads, -1)).repeat_interleave(spec.value_heads // spec.key_heads, dim=-2)
        return torch.div(heads, (heads.square().sum(dim=-1, keepdim=True) + L2_NORM_EPS).sqrt())

    log_decays = -weights.decay_rates * functional.softplus(steps + weights.step_biases)
    return DeltaTerms(
        unit_length(queries) * spec.key_dim**-0.5,
        unit_length(keys),
        *(x.unflatten(-1, (spec.value_heads, -1)) for x in (values, gates, betas.sigmoid(), log_decays)),
    )


def gated_norm(mixed: torch.Tensor, gates: torch.Tensor, weights: DeltaWeights) -> torch.Tensor:
    scale = torch.rsqrt(mixed.square().mean(dim=-1, keepdim=True) + weights.norm.eps)
    return (mixed * scale * weights.norm.weight * functional.silu(gates)).flatten(-2)


def delta_rule(
    rows: torch.Tensor, state: torch.Tensor, weights: DeltaWeights, spec: StateSpec
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each token's output, and the state after it. `rows` are those of `delta_terms`."""
    for query, key, value, gate, beta, log_decay in zip(*delta_terms(rows, weights, spec), strict=True):
        state = state * log_decay.exp()[..., None]
        update = beta * (value - torch.einsum("hk,hkv->hv", key, state))
        state = state + key[..., None] * update[:, None]
        yield gated_norm(torch.einsum("hk,hkv->hv", query, state), gate, weights), state


class _Slot:
    def __init__(self, cache: StateCache, slot: int, layer: int) -> None:
        spec, words = cache.spec, cache.data[slot, layer].view(torch.float32)
        self.base, state, ring = words.tensor_split([1, 1 + spec.output_width * spec.key_dim])
        self.state, self.ring = state.view(spec.value_heads, spec.key_dim, -1), ring.view(cache.ring_size, -1)


class ReferenceRecurrentOps(RecurrentOps):
    def layer_bytes(self, spec: StateSpec, dtype: torch.dtype, max_depth: int) -> int:
        ring = ring_size(spec.conv_width, max_depth) * sum(spec.input_widths)
        return 4 * (1 + spec.output_width * spec.key_dim + ring)

    def gated_delta(
        self, inputs: Activations, weights: DeltaWeights, batch: Batch, cache: StateCache, layer: int, out: Activations
    ) -> None:
        expect_delta_operands(inputs, weights, batch, cache, layer, out)
        spec, size, reach = cache.spec, cache.ring_size, cache.spec.conv_width - 1
        for span in live_spans(batch)[live_spans(batch)["num_known"] > 0]:
            start, count, first = int(span["start"]), int(span["num_known"]), int(span["first_token"])
            slot, root = _Slot(cache, int(batch.state.state_slots[span["request"]]), layer), start + count - 1
            if start == 0:
                for part in (slot.base, slot.state, slot.ring):
                    part.zero_()
            base = min(int(slot.base), start)
            new_base = base_after(root, int(batch.state.requests.on_host[span["request"]]["prompt_length"]))
            rows = torch.cat([slot.ring[torch.arange(base - reach, start) % size], inputs.data[first : first + count]])
            for position, (output, state) in enumerate(delta_rule(rows, slot.state.clone(), weights, spec), base):
                if position >= start:
                    out.data[first + position - start] = output
                    slot.ring[position % size] = inputs.data[first + position - start]
                if position + 1 == new_base:
                    slot.base[0], slot.state[:] = new_base, state
            for token in range(first + count, first + count + span["num_nodes"]):
                depth = int(batch.positions[token]) - root
                slots = batch.ancestors[token, :depth] if batch.branch_depths[token] else 1 + torch.arange(depth)
                slot.ring[(root + slots[-1]) % size] = inputs.data[token]
                path = torch.cat([rows[len(rows) - reach :], slot.ring[(root + slots) % size]])
                *_, (out.data[token], _) = delta_rule(path, state, weights, spec)

    def move_accepted(self, batch: Batch, cache: StateCache) -> None:
        state, size = batch.state, cache.ring_size
        for number in live_spans(batch)["num_nodes"].nonzero()[0]:
            span, nodes = (
                live_spans(batch)[number],
                state.nodes.on_host[number, : state.trees.on_host[number]["num_nodes"]],
            )
            root = span["start"] + span["num_known"] - 1
            for layer in range(cache.data.shape[1]):
                ring = _Slot(cache, int(state.state_slots[span["request"]]), layer).ring
                for node in nodes[nodes["outcome"] & records.ACCEPTED > 0]:
                    ring[(root + node["depth"]) % size] = ring[(root + node["slot"]) % size]
