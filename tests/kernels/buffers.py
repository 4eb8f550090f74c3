from dataclasses import replace

import torch


def rows_of(backend, values, index=None, dtype=torch.float32):
    """A buffer that holds `values`, with NaN in its spare rows."""
    if index is None:
        index = backend.index(len(values) + 1)
        index.set([0] * len(values))
    rows = nan_rows(backend, index, values.shape[1], dtype)
    rows.live.copy_(values)
    return rows


def nan_rows(backend, index, width, dtype=torch.float32):
    rows = backend.activations(index, width, dtype)
    rows.data.fill_(torch.nan)
    return rows


def linear(backend, x, weight, norm=None, onto=None):
    rows = rows_of(backend, x)
    out = nan_rows(backend, rows.index, weight.outputs) if onto is None else rows_of(backend, onto, rows.index)
    norm = norm and replace(norm, weight=norm.weight.to(backend.device))
    backend.linear(rows, weight, out, norm, accumulate=onto is not None)
    assert out.data[-1].isnan().all(), "wrote past the last row"
    return out.live.cpu()


def assert_same_bits(a, b):
    assert not a.isnan().any()
    assert torch.equal(a.view(torch.int32), b.view(torch.int32))
