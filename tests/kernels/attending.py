import random
from dataclasses import replace

import numpy as np
import torch

from specserve_kernels import records
from specserve_kernels.ops import CacheSpec, Norm, Rope
from specserve_kernels.reference.backend import ReferenceBackend
from tests.kernels.batches import load_spans, make_batch, write
from tests.kernels.buffers import assert_same_bits, nan_rows, rows_of

LENGTHS = [150, 33, 1]


def make_inputs(heads, spec, normed=False, lengths=LENGTHS):
    torch.manual_seed(0)
    angles = torch.randn(max(lengths), spec.key_dim // 2)
    widths = [spec.key_dim, spec.key_dim, spec.head_dim][: normed * (3 if spec.rope_dim else 2)]
    norms = [Norm(torch.rand(width) + 0.5, 1e-6) for width in widths]
    sequences = [torch.randn(length, heads * spec.query_dim + spec.width) for length in lengths]
    return sequences, Rope(torch.cat([angles.cos(), angles.sin()], dim=1), *norms)


def attend(backend, spec, sequences, rope, block_size=16, chunk=lambda: 10_000, dtype=torch.float32, totals=None):
    """Feeds the sequences in chunks, through shuffled blocks of a cache that is full of NaN."""
    count, per_sequence = len(sequences), -(-max(map(len, sequences)) // block_size)
    blocks = random.Random(block_size).sample(range(count * per_sequence), count * per_sequence)
    cache = backend.kv_cache(spec, len(blocks), block_size)
    batch = make_batch(backend, sum(map(len, sequences)), count, per_sequence, block_size)
    norms = [
        norm and replace(norm, weight=norm.weight.to(backend.device))
        for norm in (rope.query_norm, rope.key_norm, rope.value_norm)
    ]
    rope = Rope(rope.table.to(backend.device), *norms)
    cache.data.fill_(torch.nan)
    if spec.dtype.itemsize == 1 and (spec.heads > 1 or spec.rope_dim):
        cache.scales.copy_(torch.logspace(-2, 0, 2 * spec.heads).view(2, -1))
    outputs = [torch.empty(0, spec.query_heads(sequences[0].shape[1]) * spec.head_dim) for _ in sequences]
    while pieces := {i: x[len(outputs[i]) :][: chunk()] for i, x in enumerate(sequences) if len(outputs[i]) < len(x)}:
        metadata = load_spans(batch, [(len(outputs[i]), len(piece), blocks[i::count]) for i, piece in pieces.items()])
        qkv = rows_of(backend, torch.cat([*pieces.values()]), batch.tokens, dtype)
        out = nan_rows(backend, batch.tokens, outputs[0].shape[1])
        backend.rope_and_cache(qkv, rope, metadata, cache)
        backend.attention(qkv, metadata, cache, out)
        if totals is not None:
            backend.weigh_keys(qkv, metadata, cache, totals)
        for i, result in zip(pieces, out.live.cpu().split([*map(len, pieces.values())]), strict=True):
            outputs[i] = torch.cat([outputs[i], result])
    return torch.cat(outputs)


# (parent, slot) for the nodes from 1 on, in a tree whose trunk may be four deep.
TREE = [(0, 1), (0, 5), (1, 2), (2, 6), (1, 7), (4, 8), (3, 3), (6, 9)]


def check_tree(backend, heads, spec, context):
    """Each node must get the bits that it has as the last token of a plain sequence."""
    (rows,), rope = make_inputs(heads, spec, lengths=[context + len(TREE)])
    blocks = random.Random(0).sample(range(context // 8 + 3), context // 8 + 3)
    batch = make_batch(backend, len(rows), 1, len(blocks), 8, max_depth=4)
    cache = backend.kv_cache(spec, len(blocks), 8)
    cache.data.fill_(torch.nan)
    state, rope, paths = batch.state, Rope(rope.table.to(backend.device)), [[]]
    nodes, trees = np.zeros(state.max_nodes, records.NODE), np.zeros(1, records.TREE)
    nodes["order"][0], trees["num_nodes"] = -1, 1 + len(TREE)
    for node, (parent, slot) in enumerate(TREE, 1):
        paths.append([*paths[parent], context + node - 1])
        for name, value in {"parent": parent, "depth": len(paths[node]), "order": node - 1, "slot": slot}.items():
            nodes[name][node] = value

    def run(tokens):
        qkv, out = rows_of(backend, rows[tokens], batch.tokens), nan_rows(backend, batch.tokens, heads * spec.head_dim)
        backend.rope_and_cache(qkv, rope, batch.groups[0], cache)
        backend.attention(qkv, batch.groups[0], cache, out)
        return out.live.cpu()

    load_spans(batch, [(0, context - 1, blocks)])
    run(slice(context - 1))
    write(backend, state.nodes, nodes)
    write(backend, state.trees, trees)
    write(backend, batch.header, np.array([(1, len(TREE), 0)], records.BATCH))
    write(backend, batch.spans, np.array([(0, context - 1, 1, 0, 0, len(TREE), 4, 0, 0, 0)], records.SPAN))
    batch.expect(1 + len(TREE), len(TREE))
    backend.step_ops.lay_out(batch)
    in_tree = run(slice(context - 1, None))
    for node in (5, 7, 8):  # the leaves
        load_spans(batch, [(context, len(paths[node]), blocks)])
        assert_same_bits(in_tree[[token - context + 1 for token in paths[node]]], run(paths[node]))


FP8_KEY_CASES = [
    (6, CacheSpec(2, 64, torch.float8_e4m3fn)),
    (2, CacheSpec(2, 128, torch.float8_e4m3fn)),
    (2, CacheSpec(1, 22, torch.float8_e5m2)),
]


def stored_keys(backend, spec, rows, rope):
    """What the cache holds for these rows, as [rows, heads, width]."""
    cache, batch = backend.kv_cache(spec, 1, 64), make_batch(backend, len(rows), 1, 1, 64)
    metadata = load_spans(batch, [(0, len(rows), [0])])
    rope = replace(rope, table=rope.table.to(backend.device))
    backend.rope_and_cache(rows_of(backend, rows, batch.tokens), rope, metadata, cache)
    return backend.kv_views(cache)[0].cpu().float()[0, :, : len(rows)].transpose(0, 1)


def check_fp8_keys(backend, heads, spec):
    """With half of a head rotated, and with keys that are subnormal or saturate."""
    (rows,), _ = make_inputs(heads, spec, lengths=[24])
    rows[:8, heads * spec.head_dim :] *= torch.logspace(-7, 5, 8)[:, None]
    angles = torch.randn(len(rows), spec.head_dim // 4)
    rope = Rope(torch.cat([angles.cos(), angles.sin()], dim=1))
    actual, expected = (stored_keys(each, spec, rows, rope) for each in (backend, ReferenceBackend()))
    assert torch.equal(actual, expected)
