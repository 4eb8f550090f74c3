import random

import pytest
import torch

from specserve_kernels.ops import CacheSpec
from specserve_kernels.reference.backend import ReferenceBackend
from tests.kernels.attending import LENGTHS, attend, check_tree, make_inputs
from tests.kernels.batches import load_spans, make_batch
from tests.kernels.buffers import assert_same_bits, rows_of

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
        cache, batch = backend.kv_cache(spec, 2, 8), make_batch(backend, 11, 1, 2, 8)
        metadata = load_spans(batch, [(0, 11, [1, 0])])
        backend.rope_and_cache(rows_of(backend, rows[:11], batch.tokens), rope, metadata, cache)
        peaks.append(backend.kv_peaks(cache))
    torch.testing.assert_close(*peaks)
    assert torch.equal(peaks[0][1], rows[:11, -12:].view(11, 2, 6).abs().amax(dim=(0, 2)))


@pytest.mark.parametrize("window", [None, 21])
def test_rows_that_see_their_whole_span_match_the_reference(cpu, window):
    spec = CacheSpec(2, 16, torch.float32, window, is_causal=False)
    inputs = make_inputs(4, spec)
    actual, expected = (attend(backend, spec, *inputs, chunk=lambda: 13) for backend in (cpu(2), ReferenceBackend()))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("context", [2, 37, 62])
@pytest.mark.parametrize(
    "spec",
    [CacheSpec(2, 16, torch.bfloat16), CacheSpec(4, 6, torch.float32, 2), CacheSpec(1, 24, torch.float16, rope_dim=8)],
)
def test_a_node_of_a_tree_has_the_bits_of_plain_decoding(cpu, spec, context):
    check_tree(cpu(2), 4, spec, context)
