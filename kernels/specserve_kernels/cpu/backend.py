"""Checks each op's operands and turns it into a native call, made at once or recorded."""

import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from ctypes import Structure, addressof
from datetime import timedelta
from pathlib import Path

import torch

from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.cpu import abi, memory
from specserve_kernels.cpu.collectives import SharedMemoryCollectives
from specserve_kernels.cpu.library import Library, Op, Recorder, has_fast_bf16, library_path
from specserve_kernels.cpu.lora import CpuLoraOps
from specserve_kernels.cpu.packing import Packer, PanelExperts, PanelWeight, stack
from specserve_kernels.cpu.recurrent import CpuRecurrentOps
from specserve_kernels.cpu.step_ops import CpuStepOps
from specserve_kernels.operands import (
    expect,
    expect_activate,
    expect_floats,
    expect_pairs,
    expect_place,
    expect_rope,
    expect_routing,
    expect_rows,
    expect_scatter,
    expect_stretches,
    expect_totals,
)
from specserve_kernels.ops import (
    BY_SOFTMAX,
    Activation,
    Backend,
    CacheSpec,
    ExpertWeights,
    KvCache,
    Norm,
    Rope,
    Routes,
    Routing,
    Weight,
)
from specserve_kernels.quantized import Matrix

_WIDEST_VECTOR_BYTES = 64


def _index(index: Index) -> Structure:
    return abi.Index(index.values.data_ptr(), index.data.data_ptr())


def _rows(rows: Activations, width: int, index: Index) -> Structure:
    expect_rows(rows, width, index)
    return abi.Activations(rows.data.data_ptr(), index.data.data_ptr(), width)


def _floats(what: str, tensor: torch.Tensor, width: int) -> int:
    expect_floats(what, tensor, width, Backend.device)
    return tensor.data_ptr()


def _address(tensor: torch.Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _norm(norm: Norm | None, width: int) -> Structure:
    return abi.Norm() if norm is None else abi.Norm(_floats("a norm", norm.weight, width), norm.eps)


def _cache(cache: KvCache) -> Structure:
    spec = cache.spec
    element, scales = abi.ELEMENT_TYPES[spec.dtype], _floats("the cache's scales", cache.scales, spec.heads)
    sizes = cache.block_size, spec.heads, spec.head_dim, spec.window or 0
    return abi.KvCache(
        cache.data.data_ptr(), element, *sizes, scales, spec.rope_dim, spec.row_heads, cache.data.stride(0)
    )


def _routes(routes: Routes) -> Structure:
    return abi.Routes(routes.choices.data_ptr(), routes.shares.data_ptr(), routes.experts, routes.top_k)


def _paging(metadata: AttentionMetadata, cache: KvCache) -> tuple[Structure, Structure]:
    expect("the cache's block size", cache.block_size, metadata.block_size)
    batch = metadata.batch
    tensors = (
        *(batch.header.data, batch.spans.data, batch.positions, metadata.places, metadata.slots.values),
        *(batch.branch_depths, batch.ancestors, metadata.block_table),
    )
    sizes = batch.ancestors.shape[1], metadata.block_table.shape[1]
    return abi.AttentionMetadata(*(tensor.data_ptr() for tensor in tensors), *sizes), _cache(cache)


class CpuBackend(Backend):
    def __init__(self, threads: int, library: Path | None = None) -> None:
        self._library = Library(library or library_path(), threads)
        self._packer = Packer(self._library)
        self._this_thread = threading.local()
        self._recorder = Recorder(self._library)
        self._submit = self._recorder.submit
        self.step_ops = CpuStepOps(self._submit)
        self.recurrent_ops = CpuRecurrentOps(self._submit)
        self.lora_ops = CpuLoraOps(self._submit)
        self.name = f"cpu ({self._library.isa}, {threads} threads)"
        if has_fast_bf16(self._library.isa):  # on a Zen 5, a BF16 step of 15 tokens takes hardly longer than one of 1
            self.timed_tokens, self.memory_overlap = 32, 5.0

    @property
    def library(self) -> Library:
        return self._library

    @contextmanager
    def packing_apart(self) -> Iterator[None]:
        """A library takes one caller at a time, and the weights of one packer share their pages."""
        self._this_thread.packer = Packer(Library(self._library.path, threads=1))
        try:
            yield
        finally:
            del self._this_thread.packer

    def words(self, count: int) -> torch.Tensor:
        return memory.allocate(count * 4).view(torch.int32)

    def activations(self, index: Index, width: int, dtype: torch.dtype = torch.float32) -> Activations:
        data = memory.allocate(len(index.values) * width * torch.float32.itemsize)
        return Activations(data.view(torch.float32).view(-1, width), index)

    def pack(
        self,
        parts: Sequence[Matrix],
        dtype: torch.dtype,
        bias: torch.Tensor | None = None,
        gated: bool = False,
        round_activations: bool = True,
    ) -> Weight:
        packer: Packer = getattr(self._this_thread, "packer", self._packer)
        return packer.pack(parts, dtype, bias, gated, round_activations)

    def stack(self, weights: Sequence[Weight]) -> ExpertWeights:
        return stack(weights)

    def kv_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> KvCache:
        if block_size.bit_count() != 1:
            raise ValueError(f"the block size must be a power of two, got {block_size}")
        size = num_blocks * block_size * spec.attended_width * spec.dtype.itemsize
        data = memory.allocate(size + _WIDEST_VECTOR_BYTES)[:size]
        return KvCache(spec, block_size, data.view(spec.dtype).view(num_blocks, -1), torch.ones(2, spec.heads))

    def kv_views(self, cache: KvCache) -> tuple[torch.Tensor, torch.Tensor]:
        size, pages = cache.block_size, cache.data.view(len(cache.data), cache.spec.heads, -1)
        keys, values = pages.tensor_split([size * cache.spec.key_dim], dim=2)
        return keys.unflatten(2, (-1, size)).transpose(2, 3), values.unflatten(2, (size, -1))

    def capture(self, step: Callable[[], None], rows: Index | None = None) -> Callable[[], None]:
        return self._recorder.capture(step)

    def in_torch(self, act: Callable[[int], object], rows: Index) -> None:
        self._submit(lambda: act(len(rows)))

    def collectives(
        self, shared_memory: int, rank: int, size: int, sockets: Mapping[int, int], timeout: timedelta
    ) -> SharedMemoryCollectives:
        return SharedMemoryCollectives(self._library, self._submit, shared_memory, rank, size, sockets, timeout)

    def embed(self, table: Weight, tokens: Index, out: Activations, first_token: int = 0, scale: float = 1.0) -> None:
        assert isinstance(table, PanelWeight)
        (piece,) = table.pieces
        if piece.native.group and (piece.native.type != abi.INTEGER_TYPES[8] or piece.native.order):
            raise ValueError("an embedding must be plain, or of 8-bit integers in their own order")
        arguments = abi.EmbedOp(
            piece.native,
            _index(tokens),
            _rows(out, table.inputs, tokens),
            first_token,
            first_token + table.outputs,
            scale,
        )
        self._submit(Op("embed", arguments, (table, out)))

    def select(self, x: Activations, rows: Index, out: Activations) -> None:
        arguments = abi.SelectOp(_rows(x, x.width, x.index), _index(rows), _rows(out, x.width, rows))
        self._submit(Op("select", arguments, (x, out)))

    def place(
        self,
        x: Activations,
        out: Activations,
        columns: int | torch.Tensor = 0,
        rows: Index | None = None,
        norm: Norm | None = None,
        accumulate: bool = False,
    ) -> None:
        expect_place(x, out, columns, rows, accumulate)
        stretch = expect_stretches(norm, x) if norm else x.width
        arguments = abi.PlaceOp(
            _rows(x, x.width, x.index),
            *(_norm(norm, stretch), stretch),
            None if rows is None else rows.values.data_ptr(),
            *((None, columns) if isinstance(columns, int) else (columns.data_ptr(), 0)),
            _rows(out, out.width, out.index),
            accumulate,
        )
        self._submit(Op("place", arguments, (x, out, columns, rows, norm)))

    def copy_slots(self, cache: KvCache, sources: Index, targets: Index) -> None:
        arguments = abi.CopySlotsOp(_cache(cache), _index(sources), _index(targets))
        self._submit(Op("copy_slots", arguments, (cache, sources, targets)))

    def linear(
        self,
        x: Activations,
        weight: Weight,
        out: Activations,
        norm: Norm | None = None,
        accumulate: bool = False,
        gelu: bool = False,
    ) -> None:
        assert isinstance(weight, PanelWeight)
        source, result = _rows(x, weight.inputs, x.index), _rows(out, weight.outputs, x.index)
        finish = abi.ADD if accumulate else abi.STORE
        if not weight.gated:
            firsts = itertools.accumulate((piece.rows for piece in weight.pieces), initial=0)
            places = [(first, piece.rows, finish) for first, piece in zip(firsts, weight.pieces, strict=False)]
        elif len(weight.pieces) == 1:
            places = [(0, weight.outputs, finish)]
        elif accumulate:
            raise ValueError("a gated weight whose parts are stored differently cannot accumulate")
        else:
            places = [(0, weight.outputs, abi.STORE), (0, weight.outputs, abi.GATE)]
        for piece, place in zip(weight.pieces, places, strict=True):
            arguments = abi.LinearOp(source, _norm(norm, weight.inputs), piece.native, result, *place, gelu)
            self._submit(Op("linear", arguments, (x, weight, out, norm)))

    def activate(
        self,
        x: Activations,
        activation: Activation,
        out: Activations,
        factors: Activations | None = None,
        first_factor: int = 0,
        pairs: int = 1,
    ) -> None:
        expect_activate(x, out, factors, first_factor, pairs)
        arguments = abi.ActivateOp(
            *(
                _rows(operand, operand.width, out.index) if operand else abi.Activations()
                for operand in (x, factors, out)
            ),
            *(first_factor, pairs, abi.FUNCTIONS.index(activation.function)),
            *(activation.scale, activation.input_scale, activation.limit, activation.factor_offset),
        )
        self._submit(Op("activate", arguments, (x, out, factors)))

    def route(
        self, logits: Activations, routes: Routes, normalizes: bool, scale: float, routing: Routing = BY_SOFTMAX
    ) -> None:
        expect_routing(routing, routes, self.device)
        arguments = abi.RouteOp(
            *(_rows(logits, routes.experts, routes.index), _routes(routes), normalizes, scale),
            *(routing.is_sigmoid, routing.groups, routing.top_groups, routing.summed_per_group),
            *(_address(routing.rank_bias), _address(routing.expert_scales)),
        )
        self._submit(Op("route", arguments, (logits, routes, routing)))

    def expert_linear(
        self, x: Activations, weights: ExpertWeights, routes: Routes | None, out: Activations, norm: Norm | None = None
    ) -> None:
        assert isinstance(weights, PanelExperts)
        top_k = expect_pairs(x, weights, routes, out, norm)
        arguments = abi.ExpertLinearOp(
            _rows(x, x.width, x.index),
            _norm(norm, weights.inputs),
            addressof(weights.natives),
            _routes(routes) if routes else abi.Routes(None, None, top_k, top_k),
            _rows(out, out.width, x.index),
        )
        self._submit(Op("expert_linear", arguments, (x, weights, routes, out, norm)))

    def mix(self, x: Activations, routes: Routes, out: Activations, accumulate: bool = False) -> None:
        pairs, result = _rows(x, routes.top_k * out.width, routes.index), _rows(out, out.width, routes.index)
        self._submit(Op("mix", abi.MixOp(pairs, _routes(routes), result, accumulate), (x, routes, out)))

    def scatter_pairs(
        self, x: Activations, routes: Routes, columns: torch.Tensor, out: Activations, filler: float
    ) -> None:
        expect_scatter(x, routes, columns, out)
        pairs, result = _rows(x, x.width, x.index), _rows(out, out.width, x.index)
        arguments = abi.ScatterPairsOp(pairs, _routes(routes), columns.data_ptr(), result, filler)
        self._submit(Op("scatter_pairs", arguments, (x, routes, columns, out)))

    def rope_and_cache(self, qkv: Activations, rope: Rope, metadata: AttentionMetadata, cache: KvCache) -> None:
        spec = cache.spec
        spec.query_heads(qkv.width)
        expect_rope(rope, spec, self.device)
        arguments = abi.RopeOp(
            _rows(qkv, qkv.width, metadata.batch.tokens),
            *_paging(metadata, cache),
            *(rope.table.data_ptr(), rope.angles, rope.distance, _address(rope.query_scales), rope.scale_period),
            _norm(rope.query_norm, spec.key_dim),
            _norm(rope.key_norm, spec.key_dim),
            _norm(rope.value_norm, spec.head_dim),
        )
        self._submit(Op("rope", arguments, (qkv, rope, metadata, cache)))

    def attention(
        self,
        qkv: Activations,
        metadata: AttentionMetadata,
        cache: KvCache,
        out: Activations,
        sinks: torch.Tensor | None = None,
    ) -> None:
        spec, heads = cache.spec, cache.spec.query_heads(qkv.width)
        arguments = abi.AttentionOp(
            _rows(qkv, qkv.width, metadata.batch.tokens),
            *_paging(metadata, cache),
            _rows(out, heads * spec.head_dim, metadata.batch.tokens),
            *(not spec.is_causal, spec.scale, None if sinks is None else _floats("the sinks", sinks, heads)),
        )
        self._submit(Op("attention", arguments, (qkv, metadata, cache, out, sinks)))

    def weigh_keys(self, qkv: Activations, metadata: AttentionMetadata, cache: KvCache, totals: torch.Tensor) -> None:
        spec, source = cache.spec, _rows(qkv, qkv.width, metadata.batch.tokens)
        spec.query_heads(qkv.width)
        expect_totals(totals, spec)
        arguments = abi.WeighKeysOp(source, *_paging(metadata, cache), totals.data_ptr(), totals.shape[1], spec.scale)
        self._submit(Op("weigh_keys", arguments, (qkv, metadata, cache, totals)))
