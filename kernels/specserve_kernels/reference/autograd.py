"""The layer ops with gradients, on any torch device. Training and quantization run the server's own layers on these.

Autograd needs every result to stay as it was, so an op gives its buffer a new tensor instead of writing to the old one.
A batch is whole documents, laid end to end. A first pass computes their context, and later passes compute guesses that
branch off it. The backend is not batch-invariant.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.ops import CacheSpec, KvCache, Norm, Rope, Routes, Weight
from specserve_kernels.quantized import Matrix
from specserve_kernels.reference.backend import (
    DensePart,
    DenseWeight,
    ReferenceBackend,
    rotated,
    split_heads,
)
from specserve_kernels.reference.norms import normalize
from specserve_kernels.reference.recurrent_windows import WindowRecurrentOps
from specserve_kernels.reference.windows import attend_densely

_CONTEXT = -2  # in place of a root; a guess before all context has the root -1


class Documents(AttentionMetadata):
    """All that `AutogradBackend` needs to know of a pass. No other backend can read it."""

    def __init__(self, lengths: list[int], positions: torch.Tensor, roots: torch.Tensor | None = None) -> None:
        """`lengths` are the rows of each document. Without `roots` they are the context, from its start on.

        A guess sees the context up to the position of its root, and the guesses that have the same root.
        """
        self.lengths, self.positions, self.is_context = lengths, positions, roots is None
        self.roots = torch.full_like(positions, _CONTEXT) if roots is None else roots


class _Entries(NamedTuple):
    """Of one document, as [rows, ...]."""

    keys: torch.Tensor
    values: torch.Tensor
    positions: torch.Tensor
    roots: torch.Tensor


@dataclass(frozen=True)
class _GrowingCache(KvCache):
    passes: list[list[_Entries]] = field(default_factory=list)


def _rebind(buffer: Activations | Routes, name: str, tensor: torch.Tensor) -> None:
    object.__setattr__(buffer, name, tensor)  # buffers are frozen, because the other backends record their addresses


class _AutogradRecurrentOps(WindowRecurrentOps):
    """Only for a context of documents that are equally long."""

    def _write(self, out: Activations, values: torch.Tensor) -> None:
        _rebind(out, "data", values)


class AutogradBackend(ReferenceBackend):
    """`pack` copies no matrix that is on the device, so gradients reach the tensors that a loader has read."""

    name = "autograd"
    recurrent_ops = _AutogradRecurrentOps()

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def index_of(self, values: torch.Tensor) -> Index:
        return Index(torch.cat([torch.tensor([len(values)]), values.cpu()]))

    def activations(self, index: Index, width: int, dtype: torch.dtype = torch.float32) -> Activations:
        return Activations(torch.zeros((), device=self.device).expand(len(index), width), index)

    def pack(
        self,
        parts: Sequence[Matrix],
        dtype: torch.dtype,
        bias: torch.Tensor | None = None,
        gated: bool = False,
        round_activations: bool = True,
    ) -> Weight:
        """Each part keeps its type, so one that is not trained may stay narrow."""
        plain = [(part if isinstance(part, torch.Tensor) else part.dequantize()).to(self.device) for part in parts]
        outputs, size = sum(map(len, plain)) // (1 + gated), sum(part.nbytes for part in plain)
        return DenseWeight(plain[0].shape[1], outputs, gated, size, [*map(DensePart, plain)], bias)

    def kv_cache(self, spec: CacheSpec, num_blocks: int = 0, block_size: int = 0) -> KvCache:
        """It has no blocks, and holds what it is given."""
        return _GrowingCache(spec, block_size, torch.empty(0), torch.ones(2, spec.heads))

    def place(
        self,
        x: Activations,
        out: Activations,
        columns: int | torch.Tensor = 0,
        rows: Index | None = None,
        norm: Norm | None = None,
        accumulate: bool = False,
    ) -> None:
        assert rows is None, "every buffer has just the rows of its pass"
        values = normalize(x.data, norm)
        if isinstance(columns, torch.Tensor):
            values = out.data.index_copy(1, columns.long(), values)
        elif x.width < out.width:
            assert not accumulate
            values = torch.cat([out.data[:, :columns], values, out.data[:, columns + x.width :]], dim=1)
        self._write(out, out.data + values if accumulate else values)

    def rope_and_cache(self, qkv: Activations, rope: Rope, metadata: AttentionMetadata, cache: KvCache) -> None:
        assert isinstance(metadata, Documents) and isinstance(cache, _GrowingCache)
        queries, keys, values = rotated(qkv, rope, cache.spec, metadata.positions)
        self._write(qkv, torch.cat([part.flatten(1) for part in (queries, keys, values)], dim=1))
        if not cache.spec.is_borrowed:
            columns = keys, values, metadata.positions, metadata.roots
            cache.passes.append([*map(_Entries, *(column.split(metadata.lengths) for column in columns))])

    def attention(
        self,
        qkv: Activations,
        metadata: AttentionMetadata,
        cache: KvCache,
        out: Activations,
        sinks: torch.Tensor | None = None,
    ) -> None:
        assert isinstance(metadata, Documents) and isinstance(cache, _GrowingCache)
        spec, results = cache.spec, []
        columns = split_heads(qkv, spec)[0], metadata.positions[:, None], metadata.roots[:, None]
        documents = zip(*(column.split(metadata.lengths) for column in columns), *cache.passes, strict=True)
        for queries, positions, roots, *passes in documents:
            if not len(queries):
                continue
            seen, visible = _Entries(*map(torch.cat, zip(*passes, strict=True))), None
            if not metadata.is_context or len(queries) > (spec.window or len(queries)):
                visible = _visible(seen, positions, roots, spec)
            queries, keys, values = (part.transpose(0, 1)[None] for part in (queries, seen.keys, seen.values))
            results.append(attend_densely(queries, keys, values, visible, spec, sinks)[0].transpose(0, 1))
        self._write(out, torch.cat(results).flatten(1))

    def _write(self, out: Activations, values: torch.Tensor) -> None:
        _rebind(out, "data", values.float())  # under autocast, a product is narrower

    def _write_routes(self, routes: Routes, choices: torch.Tensor, shares: torch.Tensor) -> None:
        _rebind(routes, "choices", choices)
        _rebind(routes, "shares", shares)


def _visible(seen: _Entries, positions: torch.Tensor, roots: torch.Tensor, spec: CacheSpec) -> torch.Tensor:
    visible = seen.roots == roots
    if spec.is_causal:
        visible &= seen.positions <= positions
    visible |= (seen.roots == _CONTEXT) & (seen.positions <= roots)
    return visible & (seen.positions > positions - spec.window) if spec.window else visible
