"""Checks of the ops on the KV cache: rope, attention with windows and trees, the move of slots, and key weights.

All requests of a step read one random sequence, through one table of shuffled blocks. A token of it must get the same
bits in a prefill, in any chunk of it, when it is decoded beside others, and as a node of a draft tree.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from specserve.kernel_checks.harness import Check, Harness, Run, require_close, require_same_bits, seeded, write_table
from specserve_kernels import records
from specserve_kernels.batch import Batch, Span
from specserve_kernels.checking import type_name
from specserve_kernels.ops import Backend, CacheSpec, Norm, Rope
from specserve_kernels.persistent_batch import Capacity, PersistentBatch
from specserve_kernels.reference.backend import ReferenceBackend

Piece = tuple[int, int]  # of the tokens after the context: the first, and how many

_MOST_TOKENS, _MOST_NON_CAUSAL_TOKENS = 2048, 160
_LONGEST_REFERENCE_PIECE = 72  # a GPU takes a shorter one as it takes decoding
_TREE_DEPTH, _SCALE_PERIOD = 3, 7
_SPARE_SLOTS = 2 * _TREE_DEPTH


@dataclass(frozen=True)
class AttentionShape:
    spec: CacheSpec
    heads: int
    dtype: torch.dtype  # of the queries and the result
    qk_norm_eps: float | None = None
    value_norm_eps: float | None = None
    angles: int | None = None  # of the rope; by default it turns all of a key
    distance: int | None = None  # between the dimensions that an angle turns
    scales_queries: bool = False
    has_sinks: bool = False
    block_width: int | None = None  # values for each token of a block, if other layers share it

    def __str__(self) -> str:
        spec = self.spec
        traits = {
            f"latent with {spec.rope_dim} rotary": spec.rope_dim,
            f"window {spec.window}": spec.window,
            f"{self.angles} rope angles": self.angles not in (None, spec.key_dim // 2),
            f"rotated {self.distance} apart": self.distance,
            "scaled queries": self.scales_queries,
            "sinks": self.has_sinks,
            "borrowed cache": spec.is_borrowed,
            f"blocks {self.block_width} wide": self.block_width,
            "QK norm": self.qk_norm_eps is not None,
            "not causal": not spec.is_causal,
        }
        listed = "".join(f", {trait}" for trait, holds in traits.items() if holds)
        types = f"{type_name(self.dtype)}, {type_name(spec.dtype)} cache"
        return f"{self.heads} heads on {spec.heads} of {spec.head_dim}, {types}{listed}"

    def tolerance(self, harness: Harness) -> float:
        """A GPU multiplies in the cache's type if that has 16 bits, and rounds the softmax's weights to it."""
        return 2 * harness.tolerance(self.dtype, self.spec.dtype if self.spec.dtype.itemsize == 2 else self.dtype)


class _Sequence:
    """On one backend: a context that is in the cache already, and the tokens after it."""

    def __init__(self, backend: Backend, capacity: Capacity, shape: AttentionShape, context: int, length: int) -> None:
        self.backend, self.length, self._context = backend, length, context
        spec, device, generator = shape.spec, backend.device, seeded()
        self._block_size = capacity.block_size
        num_blocks = -(-(context + length + _SPARE_SLOTS) // capacity.block_size)
        self._blocks = torch.randperm(num_blocks, generator=generator)

        state = PersistentBatch(backend, capacity)
        for group in range(capacity.num_groups):
            for row in range(capacity.num_requests):
                state.set_block_table(group, row, self._blocks.tolist())
        state.flush()
        self.batch = Batch(state, capacity.max_num_tokens)
        self.qkv = backend.activations(self.batch.tokens, shape.heads * spec.query_dim + spec.width, shape.dtype)
        self.out = backend.activations(self.batch.tokens, shape.heads * spec.head_dim, shape.dtype)
        self.rows = torch.randn(length, self.qkv.width, generator=generator).to(shape.dtype).to(device)

        def norm(width: int, eps: float | None) -> Norm | None:
            return None if eps is None else Norm((torch.rand(width, generator=generator) + 0.5).to(device), eps)

        angles = 7 * torch.rand(context + length, shape.angles or spec.key_dim // 2, generator=generator).numpy()
        table = torch.from_numpy(np.concatenate([np.cos(angles), np.sin(angles)], axis=1)).to(device)
        query_norm, key_norm = (norm(spec.key_dim, shape.qk_norm_eps) for _ in range(2))
        self.rope = Rope(table, query_norm, key_norm, norm(spec.head_dim, shape.value_norm_eps), shape.distance)
        if shape.scales_queries:
            scales = torch.rand(len(table) // _SCALE_PERIOD + 1, generator=generator) + 0.5
            self.rope = replace(self.rope, query_scales=scales.to(device), scale_period=_SCALE_PERIOD)
        self.sinks = (4 + torch.randn(shape.heads, generator=generator)).to(device) if shape.has_sinks else None

        self.cache = backend.kv_cache(spec, num_blocks, capacity.block_size)
        if shape.block_width:
            memory = backend.kv_memory(shape.block_width, spec.dtype, num_blocks, capacity.block_size)
            self.cache = backend.kv_cache_within(memory, 0, spec, capacity.block_size)
        if spec.dtype.itemsize == 1:
            self.cache.scales.copy_(torch.linspace(0.5, 1.5, 2 * spec.heads).view(2, -1))
        is_unwritten = self._blocks.argsort() >= context // capacity.block_size
        for view in backend.kv_views(self.cache):
            entries = torch.randn(view.shape, generator=generator)
            if not spec.is_borrowed:  # which its owner has filled
                entries[is_unwritten] = torch.nan
            view.copy_(entries.to(spec.dtype))

    def slots(self, tokens: torch.Tensor) -> torch.Tensor:
        positions = self._context + tokens
        return self._blocks[positions // self._block_size] * self._block_size + positions % self._block_size

    def cached(self, tokens: torch.Tensor) -> torch.Tensor:
        """Their keys and values as they are stored, in FP32 on the host."""
        entries = torch.cat([view.cpu().float() for view in self.backend.kv_views(self.cache)], dim=3)
        return entries.transpose(1, 2).flatten(0, 1)[self.slots(tokens)]

    def load(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """Each piece is a request of the next step. Returns the step's tokens."""
        tokens = torch.cat([torch.arange(first, first + count) for first, count in pieces])
        self.batch.load([Span(row, self._context + first, count) for row, (first, count) in enumerate(pieces)])
        self.qkv.data[: len(tokens)] = self.rows[tokens]
        self.out.data[: len(tokens)] = torch.nan
        return tokens

    def load_tree(self, root: int, depth: int, is_trunk_right: bool) -> list[int]:
        """Two paths leave the root, and one of them holds the sequence's next tokens. Returns that one's rows."""
        backend, batch, count = self.backend, self.batch, 2 * depth
        nodes, tree = np.zeros(1 + count, records.NODE), np.zeros(1, records.TREE)
        nodes["depth"][1:] = np.tile(np.arange(1, depth + 1), 2)
        nodes["parent"][1:] = np.where(nodes["depth"][1:] == 1, 0, np.arange(count))
        nodes["slot"], nodes["order"] = np.arange(1 + count), np.arange(-1, count)
        tree["num_nodes"] = 1 + count
        header, span = np.zeros(1, records.BATCH), np.zeros(1, records.SPAN)
        header["num_spans"], header["max_nodes"] = 1, count
        span["start"], span["num_known"], span["num_nodes"], span["depth"] = self._context + root, 1, count, depth
        write_table(backend, batch.state.nodes, nodes)
        write_table(backend, batch.state.trees, tree)
        write_table(backend, batch.header, header)
        write_table(backend, batch.spans, span)
        batch.expect(1 + count, count)

        right = [0, *(node + (0 if is_trunk_right else depth) for node in range(1, depth + 1))]
        self.qkv.data[: 1 + count] = self.rows[: 1 + count]
        self.qkv.data[right] = self.rows[root : root + 1 + depth].to(self.qkv.data.dtype)
        self.out.data[: 1 + count] = torch.nan
        return right

    def rotate_and_cache(self, ops: Backend) -> None:
        ops.rope_and_cache(self.qkv, self.rope, self.batch.groups[0], self.cache)

    def attend(self, ops: Backend) -> None:
        ops.attention(self.qkv, self.batch.groups[0], self.cache, self.out, self.sinks)

    def weigh_keys(self, ops: Backend, totals: torch.Tensor) -> None:
        ops.weigh_keys(self.qkv, self.batch.groups[0], self.cache, totals)


def _sequences(harness: Harness, shape: AttentionShape, context: int, most: int) -> tuple[_Sequence, _Sequence]:
    """On the backend and on the reference, as long as there is room for."""
    capacity = harness.capacity
    room = capacity.max_length - _SPARE_SLOTS
    length = min(harness.max_num_tokens, most, room)
    context = min(context, room - length) // capacity.block_size * capacity.block_size
    small = capacity._replace(num_requests=3, max_length=context + length, max_num_tokens=length, vocab=1, num_groups=1)
    return (
        _Sequence(harness.backend, capacity, shape, context, length),
        _Sequence(ReferenceBackend(), small, shape, context, length),
    )


def _compare_rope(harness: Harness, shape: AttentionShape, own: _Sequence, reference: _Sequence) -> float:
    """After a prefill of all tokens. The reference then takes over the results, lest it round some another way."""
    tokens, width = reference.load([(0, own.length)]), shape.heads * shape.spec.query_dim
    reference.backend.step_ops.lay_out(reference.batch)
    reference.rotate_and_cache(reference.backend)
    rotated, tolerance = own.qkv.data[: own.length].cpu().clone(), harness.tolerance(shape.dtype)
    last_place = torch.finfo(shape.spec.dtype).eps
    errors = [
        require_close(rotated[:, :width], reference.qkv.live[:, :width], tolerance, "a query"),
        require_close(own.cached(tokens), reference.cached(tokens), tolerance + last_place, "the cache"),
    ]
    reference.rows = rotated
    views = zip(reference.backend.kv_views(reference.cache), own.backend.kv_views(own.cache), strict=True)
    for target, source in views:
        target.copy_(source.cpu())
    return max(errors)


def attention_check(shape: AttentionShape, context: int) -> Check:
    return Check(f"rope and attention after {context} tokens: {shape}", partial(_check_attention, shape, context))


def _check_attention(shape: AttentionShape, context: int, harness: Harness) -> float:
    is_causal = shape.spec.is_causal
    own, reference = _sequences(harness, shape, context, _MOST_TOKENS if is_causal else _MOST_NON_CAUSAL_TOKENS)

    def step(ops: Backend) -> None:
        ops.step_ops.lay_out(own.batch)
        own.rotate_and_cache(ops)
        own.attend(ops)

    def attended(pieces: Sequence[Piece], run: Run) -> tuple[torch.Tensor, torch.Tensor]:
        tokens = own.load(pieces)
        run()
        return tokens, own.out.data[: len(tokens)].clone()

    launchers, length = harness.capture(step, own.batch.tokens), own.length
    _, prefilled = attended([(0, length)], launchers.recorded)
    errors = [_compare_rope(harness, shape, own, reference)]

    longest = min(length // 2, _LONGEST_REFERENCE_PIECE)
    sample = [(0, 5), (length // 3, 1), (length - longest, longest)]
    tokens, actual = attended(sample, launchers.recorded)
    reference.load(sample)
    reference.backend.step_ops.lay_out(reference.batch)
    reference.attend(reference.backend)
    # Token by token, since one that sees few keys has a far larger result.
    pairs = zip(actual.cpu(), reference.out.live, strict=True)
    errors += [require_close(*pair, shape.tolerance(harness), "attention") for pair in pairs]
    if not is_causal:  # a token sees the rest of its piece, so only the same step can give the same bits
        if launchers.eager:
            require_same_bits(attended(sample, launchers.eager)[1], actual, "a token's bits change in an eager step")
        return max(errors)

    require_same_bits(actual, prefilled[tokens], "a token's bits change beside other requests")
    rng = random.Random(0)
    for count, run, where in harness.runs(launchers, length):
        decodes = [(token, 1) for token in rng.sample(range(length), min(count, harness.capacity.num_requests))]
        for kind, pieces in (("prefilled", [(length - count, count)]), ("decoded", decodes)):
            tokens, actual = attended(pieces, run)
            require_same_bits(actual, prefilled[tokens], f"a {kind} token's bits change {where}")
    if harness.capacity.max_depth and not shape.spec.is_borrowed:  # no owner caches the branches here
        _check_trees(harness, own, prefilled, launchers.recorded)
    return max(errors)


def _check_trees(harness: Harness, own: _Sequence, prefilled: torch.Tensor, run: Run) -> None:
    depth = min(harness.capacity.max_depth, _TREE_DEPTH)
    root = own.length - 1 - depth
    path = torch.arange(root + 1, own.length)
    stored = own.cached(path)
    for is_trunk_right in (True, False):
        rows = own.load_tree(root, depth, is_trunk_right)
        run()
        require_same_bits(own.out.data[rows], prefilled[root:], "a token's bits change as a node of a draft tree")

    sources, targets = (harness.backend.index(harness.max_num_tokens) for _ in range(2))
    move = harness.backend.capture(partial(harness.backend.copy_slots, own.cache, sources, targets), sources)
    sources.set(own.slots(path + depth).tolist())
    targets.set(own.slots(path).tolist())
    move()
    require_same_bits(own.cached(path), stored, "an accepted branch's keys and values are not moved into place")


def key_weights_check(shape: AttentionShape, context: int) -> Check:
    return Check(f"key weights for KV compression: {shape}", partial(_check_key_weights, shape, context))


def _check_key_weights(shape: AttentionShape, context: int, harness: Harness) -> float:
    own, reference = _sequences(harness, shape, context, _LONGEST_REFERENCE_PIECE)
    length = own.length
    expected = torch.zeros(shape.spec.heads, context + length, dtype=torch.int64)
    totals = torch.zeros_like(expected, device=harness.backend.device)

    def step(ops: Backend) -> None:
        ops.step_ops.lay_out(own.batch)
        own.rotate_and_cache(ops)
        own.weigh_keys(ops, totals)

    def weighed(chunks: Sequence[Piece], run: Run) -> torch.Tensor:
        totals.zero_()
        for chunk in chunks:
            own.load([chunk])
            run()
        return totals.clone()

    launchers = harness.capture(step, own.batch.tokens)
    at_once = weighed([(0, length)], launchers.recorded)
    _compare_rope(harness, shape, own, reference)
    reference.load([(0, length)])
    reference.weigh_keys(reference.backend, expected)
    error = require_close(at_once, expected, shape.tolerance(harness))
    for run in filter(None, launchers):
        in_chunks = weighed([(0, 1), (1, 18), (19, length - 19)], run)
        require_same_bits(in_chunks, at_once, "the weights change when the tokens come in chunks")
    return error
