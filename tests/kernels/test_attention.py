import random

import pytest
import torch

from specserve_kernels.batch import Span
from specserve_kernels.ops import CacheSpec, Norm, Rope
from specserve_kernels.reference import ReferenceBackend
from tests.kernels.buffers import assert_same_bits, nan_rows, rows_of

LENGTHS = [150, 33, 1]


def make_inputs(heads, spec, normed=False):
    torch.manual_seed(0)
    angles = torch.randn(max(LENGTHS), spec.head_dim // 2)
    norms = [Norm(torch.rand(spec.head_dim) + 0.5, 1e-6) for _ in range(2 * normed)]
    sequences = [torch.randn(length, (heads + 2 * spec.heads) * spec.head_dim) for length in LENGTHS]
    return sequences, Rope(torch.cat([angles.cos(), angles.sin()], dim=1), *norms)


def attend(backend, spec, sequences, rope, block_size=16, chunk=lambda: 1000):
    """Feeds the sequences in chunks, through shuffled blocks of a cache that is full of NaN."""
    per_sequence = -(-max(LENGTHS) // block_size)
    blocks = random.Random(block_size).sample(range(3 * per_sequence), 3 * per_sequence)
    cache, batch = backend.kv_cache(spec, len(blocks), block_size), backend.batch(200, 3, per_sequence, block_size)
    cache.data.fill_(torch.nan)
    if spec.dtype.itemsize == 1 and spec.heads > 1:
        cache.scales.copy_(torch.logspace(-2, 0, 2 * spec.heads).view(2, -1))
    outputs = [torch.empty(0, sequences[0].shape[1] - 2 * spec.heads * spec.head_dim) for _ in sequences]
    while pieces := {i: x[len(outputs[i]) :][: chunk()] for i, x in enumerate(sequences) if len(outputs[i]) < len(x)}:
        batch.load([Span([0] * len(piece), len(outputs[i]), blocks[i::3], 0) for i, piece in pieces.items()])
        qkv = rows_of(backend, torch.cat([*pieces.values()]), batch.tokens)
        out = nan_rows(backend, batch.tokens, outputs[0].shape[1])
        backend.rope_and_cache(qkv, rope, batch, cache)
        backend.attention(qkv, batch, cache, out)
        for i, result in zip(pieces, out.live.split([*map(len, pieces.values())]), strict=True):
            outputs[i] = torch.cat([outputs[i], result])
    return torch.cat(outputs)


CASES = pytest.mark.parametrize(
    ("heads", "spec", "normed"),
    [
        (2, CacheSpec(2, 64, torch.bfloat16), False),
        (9, CacheSpec(3, 16, torch.float16), False),
        (7, CacheSpec(1, 128, torch.float32), True),
        (4, CacheSpec(2, 6, torch.float32, window=21), True),
        (2, CacheSpec(2, 100, torch.bfloat16, window=2), False),
        (4, CacheSpec(2, 64, torch.float8_e4m3fn), False),
        (3, CacheSpec(3, 22, torch.float8_e5m2, window=40), True),
    ],
)


@CASES
def test_matches_the_reference(cpu, heads, spec, normed):
    inputs = make_inputs(heads, spec, normed)
    # A key that falls on a rounding boundary of the cache's type can land on either side.
    tolerance = 1e-5 if spec.dtype == torch.float32 else 2e-3
    expected = attend(ReferenceBackend(), spec, *inputs)
    torch.testing.assert_close(attend(cpu(2), spec, *inputs), expected, atol=tolerance, rtol=0)


@CASES
def test_a_row_does_not_depend_on_chunks_blocks_or_threads(cpu, heads, spec, normed):
    inputs, rng = make_inputs(heads, spec, normed), random.Random(0)
    whole = attend(cpu(1), spec, *inputs)
    assert_same_bits(attend(cpu(2), spec, *inputs, block_size=8, chunk=lambda: 1), whole)
    assert_same_bits(attend(cpu(3), spec, *inputs, block_size=32, chunk=lambda: rng.randint(1, 19)), whole)


def test_a_later_row_of_nan_cannot_reach_an_earlier_one(cpu):
    spec = CacheSpec(1, 16, torch.bfloat16)
    sequences, rope = make_inputs(1, spec)
    clean = attend(cpu(1), spec, sequences, rope)
    sequences[0][-1] = torch.nan
    assert_same_bits(attend(cpu(1), spec, sequences, rope)[: LENGTHS[0] - 1], clean[: LENGTHS[0] - 1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_the_cache_rounds_as_torch_does_and_saturates(cpu, dtype):
    spec = CacheSpec(1, 64, dtype, window=1)  # so each output is its own row's value, as stored
    sequences, rope = make_inputs(1, spec)
    for rows in sequences:
        rows[:, -64:] *= torch.logspace(-9, 6, 64)
    sequences[0][0, -8:] = torch.tensor([1 + odd * 2**-bits for bits in (3, 4, 8, 11) for odd in (1, 3)])  # ties
    limit = torch.finfo(dtype).max
    expected = torch.cat(sequences)[:, -64:].clamp(-limit, limit).to(dtype).float()
    assert torch.equal(attend(cpu(1), spec, sequences, rope), expected)


def test_peaks_are_by_head_for_keys_and_values(cpu):
    spec = CacheSpec(2, 6, torch.float32)
    (rows, *_), rope = make_inputs(2, spec)
    peaks = []
    for backend in (cpu(1), ReferenceBackend()):
        cache, batch = backend.kv_cache(spec, 2, 8), backend.batch(11, 1, 2, 8)
        batch.load([Span([0] * 11, 0, [1, 0], 0)])
        backend.rope_and_cache(rows_of(backend, rows[:11], batch.tokens), rope, batch, cache)
        peaks.append(backend.kv_peaks(cache))
    torch.testing.assert_close(*peaks)
    assert torch.equal(peaks[0][1], rows[:11, -12:].view(11, 2, 6).abs().amax(dim=(0, 2)))
