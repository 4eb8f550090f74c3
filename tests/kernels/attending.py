import random
from dataclasses import replace

import torch

from specserve_kernels.batch import Span
from specserve_kernels.ops import Norm, Rope
from tests.kernels.buffers import nan_rows, rows_of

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
    batch = backend.batch(sum(map(len, sequences)), count, per_sequence, block_size)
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
        batch.load([Span([0] * len(piece), len(outputs[i]), blocks[i::count], 0) for i, piece in pieces.items()])
        qkv = rows_of(backend, torch.cat([*pieces.values()]), batch.tokens, dtype)
        out = nan_rows(backend, batch.tokens, outputs[0].shape[1])
        backend.rope_and_cache(qkv, rope, batch, cache)
        backend.attention(qkv, batch, cache, out)
        if totals is not None:
            backend.weigh_keys(qkv, batch, cache, totals)
        for i, result in zip(pieces, out.live.cpu().split([*map(len, pieces.values())]), strict=True):
            outputs[i] = torch.cat([outputs[i], result])
    return torch.cat(outputs)
