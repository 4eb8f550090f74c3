"""The layer ops for whole windows of text, in FP32 on any torch device. The quantizer runs its layers on these.

A batch is windows of equal length, laid end to end. Each starts at position 0 and fills one block of the cache, in
order, so attention needs no block table. The backend is not batch-invariant.
"""

import torch
from torch.nn import functional

from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.ops import CacheSpec, KvCache, Norm, Rope, Routes, Weight
from specserve_kernels.reference.backend import DenseWeight, ReferenceBackend, rotate, split_heads
from specserve_kernels.reference.norms import normalize
from specserve_kernels.reference.recurrent_windows import WindowRecurrentOps


class WholeWindows(AttentionMetadata):
    """All that `WindowBackend` needs to know of a batch. No other backend can read it."""

    def __init__(self, length: int) -> None:
        self.block_size = length


class WindowBackend(ReferenceBackend):
    """`pack` does not copy an FP32 matrix, so the ops see what is later written to it."""

    name = "windows"
    recurrent_ops = WindowRecurrentOps()

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def activations(self, index: Index, width: int, dtype: torch.dtype = torch.float32) -> Activations:
        return Activations(torch.empty(len(index.values), width, device=self.device), index)

    def routes(self, index: Index, experts: int, top_k: int) -> Routes:
        choices = torch.zeros(len(index.values), top_k, dtype=torch.int32, device=self.device)
        return Routes(index, experts, choices, choices.float())

    def kv_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> KvCache:
        if spec.dtype != torch.float32 or not spec.is_causal:
            raise ValueError(f"whole windows need a causal cache in float32, got {spec}")
        data = torch.empty(num_blocks, block_size, spec.heads, spec.key_dim + spec.head_dim, device=self.device)
        return KvCache(spec, block_size, data, data.new_ones(2, spec.heads))

    def place(
        self,
        x: Activations,
        out: Activations,
        columns: int | torch.Tensor = 0,
        rows: Index | None = None,
        norm: Norm | None = None,
        accumulate: bool = False,
    ) -> None:
        assert rows is None, "every token of a window is computed"
        values = normalize(x.live, norm)
        if isinstance(columns, torch.Tensor):
            out.live[:, columns.long()] = values
        elif accumulate:
            out.live[:, columns : columns + x.width] += values
        else:
            out.live[:, columns : columns + x.width] = values

    def linear(
        self,
        x: Activations,
        weight: Weight,
        out: Activations,
        norm: Norm | None = None,
        accumulate: bool = False,
        gelu: bool = False,
    ) -> None:
        inputs = normalize(x.live, norm)
        if accumulate:
            out.live.add_(_multiply_into(torch.empty_like(out.live), inputs, weight, gelu))
        else:
            _multiply_into(out.live, inputs, weight, gelu)

    def rope_and_cache(self, qkv: Activations, rope: Rope, metadata: AttentionMetadata, cache: KvCache) -> None:
        positions = torch.arange(len(qkv.index), device=self.device) % metadata.block_size
        entries = rotate(qkv, rope, cache.spec, positions)
        if not cache.spec.is_borrowed:
            torch.cat(entries, dim=2, out=cache.data.flatten(0, 1))

    def attention(
        self,
        qkv: Activations,
        metadata: AttentionMetadata,
        cache: KvCache,
        out: Activations,
        sinks: torch.Tensor | None = None,
    ) -> None:
        spec, length = cache.spec, metadata.block_size
        # Each is [windows, heads, positions, width].
        queries = split_heads(qkv, spec)[0].unflatten(0, (-1, length)).transpose(1, 2)
        keys, values = self.kv_views(cache)
        visible = None
        if (window := spec.window or length) < length:
            visible = torch.ones(length, length, dtype=torch.bool, device=self.device).tril().triu(1 - window)
        attended = attend_densely(queries, keys, values, visible, spec, sinks)
        by_token = attended.transpose(1, 2)
        out.live.view(by_token.shape).copy_(by_token)


def attend_densely(
    queries: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    visible: torch.Tensor | None,
    spec: CacheSpec,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Each is [windows, heads, positions, width]. `visible` is [queries, keys], and None stands for causal."""
    if spec.rope_dim:
        keys = torch.cat([keys, values], dim=3)
    mask, length = visible, queries.shape[2]
    if sinks is not None:  # one more key and value of zeros, whose score the mask supplies
        if visible is None:
            visible = torch.ones(length, length, dtype=torch.bool, device=queries.device).tril()
        keys, values = (functional.pad(part, (0, 0, 0, 1)) for part in (keys, values))
        hidden = torch.where(visible, 0.0, -torch.inf).expand(len(sinks), -1, -1)
        mask = torch.cat([hidden, sinks[:, None, None].expand(-1, length, 1)], dim=2)
    return functional.scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=mask is None, scale=spec.scale, enable_gqa=True
    )


def _multiply_into(out: torch.Tensor, x: torch.Tensor, weight: Weight, gelu: bool) -> torch.Tensor:
    """Computes in place, since a batch of an MLP's activations can be as large as its matrices."""
    assert isinstance(weight, DenseWeight)
    matrices = [part.matrix for part in weight.parts]
    sizes = [len(matrix) for matrix in matrices]
    results = (out, torch.empty_like(out)) if weight.gated else out.split(sizes, dim=1)
    for matrix, result in zip(matrices, results, strict=True):
        torch.mm(x, matrix.T, out=result)
    if weight.bias is not None:
        for bias, result in zip(weight.bias.split(sizes), results, strict=True):
            result.add_(bias)
    if weight.gated:
        gate, up = results
        activated = functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate, inplace=True)
        torch.mul(activated, up, out=out)
    return out
