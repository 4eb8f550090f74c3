"""Checks of the ops that move rows and cache entries, for any backend."""

import torch

from specserve_kernels.ops import Norm, Rope
from specserve_kernels.reference.backend import ReferenceBackend
from tests.kernels.attending import make_inputs
from tests.kernels.batches import load_spans, make_batch
from tests.kernels.buffers import assert_same_bits, nan_rows, rows_of


def index_of(backend, values):
    index = backend.index(len(values) + 1)
    index.set(values)
    return index


def check_place(backend, width, normed):
    torch.manual_seed(0)
    x, weight, listed = torch.randn(3, width), torch.rand(width), torch.randperm(width + 9)[:width].int()

    def place(on, columns, targets):
        rows = rows_of(on, x)
        out = nan_rows(on, on.index(8) if targets else rows.index, width + 9)
        columns = columns if isinstance(columns, int) else columns.to(on.device)
        norm = Norm(weight.to(on.device), 1e-5) if normed else None
        on.place(rows, out, columns, targets and index_of(on, targets), norm)
        return out.data.cpu()

    for arguments in [(4, None), (listed, None), (9, [7, 0, 3])]:
        torch.testing.assert_close(place(backend, *arguments), place(ReferenceBackend(), *arguments), equal_nan=True)


def check_copy_slots(backend, spec):
    """A row must attend over copies of its context exactly as over the context."""
    (rows,), rope = make_inputs(spec.heads, spec, lengths=[11])
    rope = Rope(rope.table.to(backend.device))
    cache = backend.kv_cache(spec, 4, 8)
    batch = make_batch(backend, 11, 1, 2, 8)
    cache.data.fill_(torch.nan)

    def last_output(start, blocks):
        metadata = load_spans(batch, [(start, 11 - start, blocks)])
        qkv, out = rows_of(backend, rows[start:], batch.tokens), nan_rows(backend, batch.tokens, rows.shape[1] // 3)
        backend.rope_and_cache(qkv, rope, metadata, cache)
        backend.attention(qkv, metadata, cache, out)
        return out.live[-1].cpu()

    last_output(0, [2, 0])
    expected = last_output(10, [2, 0])
    backend.copy_slots(cache, index_of(backend, [*range(16, 24), 0, 1]), index_of(backend, [*range(8, 16), 24, 25]))
    assert_same_bits(last_output(10, [1, 3]), expected)
