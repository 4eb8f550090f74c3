import random
from itertools import chain, cycle

import pytest
import torch
import triton.language as tl

from specserve_kernels.cuda import attention_jobs
from specserve_kernels.cuda.device_code import layout
from specserve_kernels.ops import CacheSpec
from specserve_kernels.reference.backend import ReferenceBackend
from tests import ON_GPU
from tests.cuda.devices import gpu_backend
from tests.kernels.attending import FP8_KEY_CASES, attend, check_fp8_keys, check_tree, make_inputs
from tests.kernels.buffers import assert_same_bits

LENGTHS = [67, 9, 1]


def shorten_segments(monkeypatch):
    monkeypatch.setattr(attention_jobs, "SEGMENT", 64)
    monkeypatch.setattr(layout, "SHORT_SEGMENTS", tl.constexpr(2))
    monkeypatch.setattr(layout, "LONG_SEGMENT", tl.constexpr(2))


@pytest.mark.parametrize(
    ("heads", "spec", "dtype", "architecture"),
    [
        (8, CacheSpec(2, 128, torch.bfloat16), torch.bfloat16, 90),
        (9, CacheSpec(3, 16, torch.float16), torch.float16, 80),
        (4, CacheSpec(2, 6, torch.float32, window=21), torch.float32, 90),
        (2, CacheSpec(2, 100, torch.bfloat16, window=2), torch.bfloat16, 86),
        (4, CacheSpec(2, 64, torch.float8_e4m3fn), torch.bfloat16, 90),
        (4, CacheSpec(2, 64, torch.float8_e4m3fn), torch.bfloat16, 80),
        (3, CacheSpec(3, 22, torch.float8_e5m2, window=40), torch.float16, 90),
    ],
)
@pytest.mark.slow
def test_matches_the_reference_however_it_is_chunked(heads, spec, dtype, architecture):
    sequences, rope = make_inputs(heads, spec, normed=heads % 2 == 1, lengths=LENGTHS)
    sequences, backend = [rows.to(dtype).float() for rows in sequences], gpu_backend(architecture)
    whole, tolerance = attend(backend, spec, sequences, rope, dtype=dtype), max(1e-5, 3 * torch.finfo(dtype).eps)
    torch.testing.assert_close(whole, attend(ReferenceBackend(), spec, sequences, rope), atol=tolerance, rtol=0)
    rng = random.Random(0)
    assert_same_bits(attend(backend, spec, sequences, rope, 8, lambda: rng.choice([1, 3, 19]), dtype), whole)


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.slow
def test_a_long_context_has_the_same_bits_in_one_program_or_in_several(window, monkeypatch):
    if not ON_GPU:  # the interpreter takes too long over thousands of rows
        shorten_segments(monkeypatch)
    last_segment = attention_jobs.SEGMENT * (layout.SHORT_SEGMENTS.value + layout.LONG_SEGMENT.value)
    spec, backend, parts = CacheSpec(1, 16, torch.float16, window), gpu_backend(), []
    sequences, rope = make_inputs(2, spec, lengths=[last_segment + 9])
    whole = attend(backend, spec, sequences, rope, dtype=torch.float16)
    torch.testing.assert_close(whole, attend(ReferenceBackend(), spec, sequences, rope), atol=5e-3, rtol=0)

    list_for = attention_jobs.AttentionJobs.list_for

    def noting_splits(self, *arguments):
        list_for(self, *arguments)
        count, *words = self.narrow.tolist()
        parts.extend(words[6 : 8 * count : 8])

    monkeypatch.setattr(attention_jobs.AttentionJobs, "list_for", noting_splits)
    sizes = chain([last_segment - 3], cycle([1, 5]))
    assert_same_bits(attend(backend, spec, sequences, rope, 32, lambda: next(sizes), torch.float16), whole)
    assert max(parts) == layout.SHORT_SEGMENTS.value + 2


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_a_later_row_of_nan_cannot_reach_an_earlier_one():
    spec, backend = CacheSpec(1, 16, torch.bfloat16), gpu_backend()
    sequences, rope = make_inputs(1, spec, lengths=[20])
    clean = attend(backend, spec, sequences, rope)
    sequences[0][-1] = torch.nan
    assert_same_bits(attend(backend, spec, sequences, rope)[:-1], clean[:-1])


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_the_cache_rounds_as_torch_does_and_saturates(dtype, architecture):
    spec = CacheSpec(1, 64, dtype, window=1)  # so each output is its own row's value, as stored
    (rows,), rope = make_inputs(1, spec, lengths=[30])
    rows[:, -64:] *= torch.logspace(-9, 6, 64)
    rows[0, -8:] = torch.tensor([1 + odd * 2**-bits for bits in (3, 4, 8, 11) for odd in (1, 3)])  # ties
    limit = torch.finfo(dtype).max
    expected = rows[:, -64:].clamp(-limit, limit).to(dtype).float()
    torch.testing.assert_close(attend(gpu_backend(architecture), spec, [rows], rope), expected, atol=0, rtol=1e-6)


@pytest.mark.parametrize("window", [None, 21])
def test_rows_that_see_their_whole_span_match_the_reference(window):
    spec = CacheSpec(1, 16, torch.float32, window, is_causal=False)
    inputs = make_inputs(2, spec, lengths=[78, 9])
    actual, expected = (attend(b, spec, *inputs, chunk=lambda: 13) for b in (gpu_backend(), ReferenceBackend()))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("spec", "context"),
    [
        (CacheSpec(1, 16, torch.bfloat16), 62),  # its paths cross into the next tile of keys
        (CacheSpec(2, 16, torch.float8_e4m3fn, window=2), 20),
        (CacheSpec(1, 16, torch.float16, rope_dim=16), 126),  # and into the next segment
    ],
)
def test_a_node_of_a_tree_has_the_bits_of_plain_decoding(spec, context):
    check_tree(gpu_backend(), 2, spec, context)


@pytest.mark.parametrize(("heads", "spec"), FP8_KEY_CASES)
def test_fp8_keys_are_those_of_the_reference(heads, spec):
    check_fp8_keys(gpu_backend(), heads, spec)
