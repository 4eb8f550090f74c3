"""Checks of the recurrent ops: Gated DeltaNet over chunks, draft trees and snapshots.

All requests read one random sequence. A token of it must get the same bits in a prefill, in any piece of it, when it
is decoded beside others, as a node on or off a tree's trunk, and after a restart from a copy of another slot.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch

from specserve.kernel_checks.harness import Check, Harness, Run, require_close, require_same_bits, seeded, write_table
from specserve_kernels import records
from specserve_kernels.batch import Batch
from specserve_kernels.checking import type_name
from specserve_kernels.chunks import CHUNK, base_after
from specserve_kernels.ops import Backend, Norm
from specserve_kernels.persistent_batch import PersistentBatch
from specserve_kernels.recurrent_ops import DeltaWeights, StateSpec
from specserve_kernels.reference.recurrent import delta_rule
from specserve_kernels.sampling import SamplingRule

_REQUESTS, _LAYERS = 3, 2
_NAN_BYTE = 0xFF


@dataclass
class _Piece:
    """One request's part in a step. Each node is (parent, whether it holds the sequence's token); the root is 0."""

    row: int
    start: int
    count: int
    nodes: list[tuple[int, bool]] = field(default_factory=list)

    def table(self, max_depth: int) -> records.Records:
        """The first child of each node on the trunk continues the trunk."""
        table, tip, num_branch_nodes = np.zeros(1 + len(self.nodes), records.NODE), 0, 0
        table["order"] = np.arange(-1, len(self.nodes))
        for number, (parent, is_right) in enumerate(self.nodes, 1):
            node = table[number]
            node["parent"], node["depth"] = parent, table[parent]["depth"] + 1
            node["outcome"] = records.ACCEPTED if is_right else 0
            if parent == tip:
                tip, node["slot"] = number, node["depth"]
            else:
                num_branch_nodes += 1
                node["slot"] = max_depth + num_branch_nodes
        return table


def _random_nodes(rng: random.Random, count: int) -> list[tuple[int, bool]]:
    nodes, last_right = list[tuple[int, bool]](), 0
    for number in range(1, count + 1):
        if rng.random() < 0.6:
            nodes.append((last_right, True))
            last_right = number
        else:
            nodes.append((rng.choice([number - 1, last_right, rng.randrange(number)]), False))
    return nodes


class _Sequence:
    def __init__(self, harness: Harness, spec: StateSpec, dtype: torch.dtype, length: int) -> None:
        self.backend = backend = harness.backend
        self.max_depth, generator = harness.capacity.max_depth, seeded()
        # Some heads forget within a token, and others hardly at all.
        self.host_weights = weights = DeltaWeights(
            torch.randn(spec.conv_width, spec.conv_channels, generator=generator) / 2,
            torch.logspace(-2, 1, spec.value_heads),
            torch.randn(spec.value_heads, generator=generator) - 1,
            Norm(torch.rand(spec.value_dim, generator=generator) + 0.5, 1e-6),
        )
        conv, rates, biases = (x.to(backend.device) for x in (weights.conv, weights.decay_rates, weights.step_biases))
        norm = Norm(weights.norm.weight.to(backend.device), weights.norm.eps)
        self._weights = DeltaWeights(conv, rates, biases, norm)
        self.rows = torch.randn(length, sum(spec.input_widths), generator=generator).to(dtype).float()

        self.batch = Batch(PersistentBatch(backend, harness.capacity), harness.max_num_tokens)
        self._inputs = backend.activations(self.batch.tokens, self.rows.shape[1], dtype)
        self._out = backend.activations(self.batch.tokens, spec.output_width, dtype)
        self.cache = backend.recurrent_ops.state_cache(spec, dtype, self.max_depth, _REQUESTS, _LAYERS)
        self.cache.data.fill_(_NAN_BYTE)

    def begin(self, row: int, prompt_length: int) -> None:
        self.batch.state.add_request(row, (), 0, SamplingRule(prompt_length=prompt_length))
        self.batch.state.set_state_slot(row, self.slot(row))
        self.batch.state.flush()

    def slot(self, row: int) -> int:
        return (row + 1) % _REQUESTS

    def step(self, ops: Backend) -> None:
        ops.step_ops.lay_out(self.batch)
        ops.recurrent_ops.gated_delta(self._inputs, self._weights, self.batch, self.cache, _LAYERS - 1, self._out)
        if self.max_depth:
            ops.recurrent_ops.move_accepted(self.batch, self.cache)

    def run(self, pieces: Sequence[_Piece], run: Run) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the positions and the outputs of the step's tokens that belong to the sequence."""
        backend, batch, state = self.backend, self.batch, self.batch.state
        header, spans = np.zeros(1, records.BATCH), np.zeros(len(pieces), records.SPAN)
        trees, nodes = np.zeros(len(pieces), records.TREE), np.zeros((len(pieces), state.max_nodes), records.NODE)
        positions: list[int] = []  # -1 for a wrong guess
        for number, piece in enumerate(pieces):
            table, span, end = piece.table(self.max_depth), spans[number], piece.start + piece.count
            nodes[number, : len(table)], trees[number]["num_nodes"] = table, len(table)
            span["request"], span["start"], span["num_known"] = piece.row, piece.start, piece.count
            span["num_nodes"], span["depth"] = len(piece.nodes), table["depth"].max()
            positions += range(piece.start, end)
            positions += np.where(table["outcome"], end - 1 + table["depth"], -1)[1:].tolist()
        header["num_spans"], header["max_nodes"] = len(pieces), spans["num_nodes"].sum()
        write_table(backend, batch.header, header)
        write_table(backend, batch.spans, spans)
        if self.max_depth:
            write_table(backend, state.trees, trees)
            write_table(backend, state.nodes, nodes)
        batch.expect(len(positions), int(spans["num_nodes"].sum()))
        listed = torch.tensor(positions)
        self._inputs.data[: len(listed)] = self.rows[listed].to(self._inputs.data)
        self._out.data[: len(listed)] = torch.nan
        run()
        return listed[listed >= 0], self._out.data[: len(listed)].cpu()[listed >= 0]


def recurrent_check(spec: StateSpec, dtype: torch.dtype, length: int = 6 * CHUNK, seed: int = 0) -> Check:
    heads = f"{spec.value_heads} heads of {spec.value_dim} on {spec.key_heads} of {spec.key_dim}"
    name = f"Gated DeltaNet over {length} tokens: {heads}, convolution {spec.conv_width}, {type_name(dtype)}"
    return Check(name, partial(_check, spec, dtype, length, seed))


def _check(spec: StateSpec, dtype: torch.dtype, length: int, seed: int, harness: Harness) -> float:
    length = min(length, harness.capacity.max_length - 2 * harness.capacity.max_depth)
    sequence, most = _Sequence(harness, spec, dtype, length), harness.max_num_tokens
    launchers = harness.capture(sequence.step, sequence.batch.tokens)

    sequence.begin(0, length)
    pieces = [_Piece(0, start, min(most, length - start)) for start in range(0, length, most)]
    prefilled = torch.cat([sequence.run([piece], launchers.recorded)[1] for piece in pieces])
    rows = torch.cat([sequence.rows.new_zeros(spec.conv_width - 1, sequence.rows.shape[1]), sequence.rows])
    zeros = torch.zeros(spec.value_heads, spec.key_dim, spec.value_dim)
    expected = torch.stack([output for output, _ in delta_rule(rows, zeros, sequence.host_weights, spec)])
    error = require_close(prefilled, expected, 2 * harness.tolerance(dtype), "Gated DeltaNet")

    rng, share = random.Random(seed), most // _REQUESTS
    prompt_lengths = [rng.randrange(1, length * (row + 1) // (_REQUESTS + 1)) for row in range(_REQUESTS)]
    computed, bases, has_restarted = [0] * _REQUESTS, [0] * _REQUESTS, False
    for row, prompt_length in enumerate(prompt_lengths):
        sequence.begin(row, prompt_length)
    while rows_left := [row for row in range(_REQUESTS) if computed[row] < length]:
        pieces = []
        for row in rng.sample(rows_left, len(rows_left)):
            piece = _Piece(row, computed[row], 1)
            if piece.start < prompt_lengths[row]:
                piece.count = min(rng.randint(0 if pieces else 1, share), prompt_lengths[row] - piece.start)
            else:
                room = min(sequence.max_depth, share - 1, length - 1 - piece.start)
                piece.nodes = _random_nodes(rng, rng.choice([room, rng.randint(0, room)]))
            computed[row] += piece.count + sum(is_right for _, is_right in piece.nodes)
            bases[row] = max(bases[row], base_after(piece.start + piece.count - 1, prompt_lengths[row]))
            pieces.append(piece)
        run = launchers.eager if launchers.eager and rng.random() < 0.25 else launchers.recorded
        positions, actual = sequence.run(pieces, run)
        require_same_bits(actual, prefilled[positions], "a token's bits change with its step, or in a draft tree")
        if not has_restarted and computed[-1] >= prompt_lengths[-1]:
            has_restarted = True
            sequence.cache.data[sequence.slot(0)] = sequence.cache.data[sequence.slot(_REQUESTS - 1)]
            computed[0], bases[0] = rng.choice([bases[-1], rng.randint(bases[-1], computed[-1])]), bases[-1]
            prompt_lengths[0] = rng.randint(computed[0] + 1, length)
            sequence.begin(0, prompt_lengths[0])
    return error
