"""Checks each op's operands and launches its kernels, at once or into a CUDA graph.

A launch is sized for a bucket of token counts, and the programs beyond the live count return at once. So a few graphs
serve every batch, and padding costs no arithmetic.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.buffers import Activations, Index, Part, Table
from specserve_kernels.cuda import attention, attention_tiles, experts, packing
from specserve_kernels.cuda.attention_jobs import MOST_TOKENS_ALL_NARROW
from specserve_kernels.cuda.attention_tiles import AttentionTile
from specserve_kernels.cuda.attention_trial import AttentionTrial
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import rows as rows_code
from specserve_kernels.cuda.experts import DeviceRoutes
from specserve_kernels.cuda.index import MAX_NUM_TOKENS, DeviceIndex, bucket
from specserve_kernels.cuda.linear import Linear, row_block
from specserve_kernels.cuda.lora import CudaLoraOps
from specserve_kernels.cuda.packing import DeviceExperts, DeviceWeight
from specserve_kernels.cuda.recurrent import CudaRecurrentOps
from specserve_kernels.cuda.step_ops import CudaStepOps
from specserve_kernels.cuda.tuner import Tuner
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
    Memory,
    Norm,
    Rope,
    Routes,
    Routing,
    Stopwatch,
    Weight,
)
from specserve_kernels.quantized import Matrix
from specserve_kernels.records import Records

_WIDEST_PLACE, _WIDEST_ACTIVATE = 4096, 1024


class CudaBackend(Backend):
    is_async, has_fast_fp32 = True, False
    max_num_tokens = MAX_NUM_TOKENS
    max_num_logits = 512
    compute_bound_tokens = 256

    def __init__(self, gpu: CudaDevice, use_graphs: bool = True, tuner: Tuner | None = None) -> None:
        """Without a `tuner`, each kernel takes its default tile, unchecked."""
        self.gpu, self.device, self._use_graphs = gpu, gpu.device, use_graphs
        self.name = f"cuda ({gpu.name}, sm_{gpu.architecture}{'' if use_graphs else ', no graphs'})"
        self.tuner, self._linear = tuner, Linear(gpu, tuner)
        self.findings = tuner.findings if tuner else None
        self.step_ops: CudaStepOps = CudaStepOps(gpu, lambda index: self._sized(index)[1])
        self.recurrent_ops = CudaRecurrentOps(gpu, self.step_ops, lambda index: self._sized(index)[1])
        self.lora_ops = CudaLoraOps(gpu, lambda index: self._sized(index)[1])
        self._bucket: int | None = None  # of the captured step that is being launched

    def memory(self) -> Memory:
        return self.gpu.wait_and_measure_memory()

    def stopwatch(self) -> Stopwatch:
        return self.gpu.stopwatch()

    def words(self, count: int) -> torch.Tensor:
        return self.gpu.zeros(count)

    def index_over(self, words: torch.Tensor) -> Index:
        return DeviceIndex(words, self.gpu)

    def upload(self, words: NDArray[np.int32], into: torch.Tensor | None = None) -> torch.Tensor:
        return self.gpu.upload(words, into)

    def scatter(self, memory: torch.Tensor, addresses: NDArray[np.int64], values: NDArray[np.int32]) -> None:
        both, split = self.gpu.upload(np.concatenate([addresses.view(np.int32), values])), 2 * len(addresses)
        self.gpu.run(lambda: memory.index_copy_(0, both[:split].view(torch.int64), both[split:]))

    def download(self, parts: Sequence[tuple[Table, Part]]) -> Callable[[], list[Records]]:
        shapes, views = zip(*(table.part(part) for table, part in parts), strict=True)
        sources = [view for view, shape in zip(views, shapes, strict=True) if all(shape)]
        wait = self.gpu.download(sources) if sources else partial(np.zeros, 0, np.int32)

        def records() -> list[Records]:
            words, first, tables = wait(), 0, []
            for (table, _), shape in zip(parts, shapes, strict=True):
                tables.append(np.ndarray(shape, table.record, words, first))
                first += tables[-1].nbytes
            return tables

        return records

    def activations(self, index: Index, width: int, dtype: torch.dtype = torch.float32) -> Activations:
        return Activations(self.gpu.zeros(len(index.values), width, dtype=dtype), index)

    def routes(self, index: Index, experts: int, top_k: int) -> Routes:
        rows, zeros = len(index.values), self.gpu.zeros
        return DeviceRoutes(
            index, experts, zeros(rows, top_k), zeros(rows, top_k, dtype=torch.float32), zeros(experts, 1 + rows)
        )

    def pack(
        self,
        parts: Sequence[Matrix],
        dtype: torch.dtype,
        bias: torch.Tensor | None = None,
        gated: bool = False,
        round_activations: bool = True,
    ) -> Weight:
        return packing.pack(self.gpu, parts, dtype, bias, gated, round_activations)

    def stack(self, weights: Sequence[Weight]) -> ExpertWeights:
        return packing.stack(weights)

    def kv_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> KvCache:
        data = self.gpu.zeros(num_blocks, spec.heads, block_size * (spec.key_dim + spec.head_dim), dtype=spec.dtype)
        return KvCache(spec, block_size, data, torch.ones(2, spec.heads, device=self.device))

    def kv_views(self, cache: KvCache) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = cache.data.tensor_split([cache.block_size * cache.spec.key_dim], dim=2)
        return keys.unflatten(2, (cache.block_size, -1)), values.unflatten(2, (cache.block_size, -1))

    def capture(self, step: Callable[[], None], rows: Index | None = None) -> Callable[[], None]:
        largest = bucket(1 if rows is None else len(rows.values))
        sizes = sorted({bucket(1 << power) for power in range(largest.bit_length())})
        steps: dict[int, Callable[[], None]] = {size: partial(self._launch_step, step, size) for size in sizes}
        if self.tuner:
            self.tuner.prepare(list(steps.values()))
        for size in sizes:
            self.gpu.compile(steps[size])
            if self._use_graphs:
                steps[size] = self.gpu.record(steps[size])

        by_bits = [steps[bucket(1 << bits)] for bits in range(largest.bit_length())]

        def replay(buffers: object = step) -> None:  # a graph holds only their addresses
            by_bits[0 if rows is None else (len(rows) - 1).bit_length()]()

        return replay

    def _launch_step(self, step: Callable[[], None], size: int) -> None:
        self._bucket = size
        try:
            with self.gpu.overlapping_launches() if self._use_graphs else nullcontext():
                step()
        finally:
            self._bucket = None

    def _sized(self, index: Index) -> tuple[torch.Tensor, int]:
        """The index on the GPU, and how many rows to launch for."""
        return index.data, self._bucket or bucket(len(index))

    def in_torch(self, act: Callable[[int], object], rows: Index) -> None:
        self.gpu.run(partial(act, min(self._sized(rows)[1], len(rows.values))))

    def embed(self, table: Weight, tokens: Index, out: Activations, first_token: int = 0, scale: float = 1.0) -> None:
        assert isinstance(table, DeviceWeight)
        (piece,), (index, size) = table.pieces, self._sized(tokens)
        if piece.format not in ("plain", "int8") or piece.order is not None:
            raise ValueError("an embedding must be plain, or of 8-bit integers in their own order")
        expect_rows(out, table.inputs, tokens)
        self.gpu.launch(
            rows_code.embed,
            (size,),
            *(index, piece.codes, piece.groups, piece.output_scales, out.data),
            STRIDE=piece.padded_shape[1],
            TABLE_ROWS=piece.padded_shape[0],
            GROUP=piece.group,
            FIRST_TOKEN=first_token,
            TOKENS=table.outputs,
            SCALE=scale,
            **row_block(table.inputs),
        )

    def select(self, x: Activations, rows: Index, out: Activations) -> None:
        expect_rows(out, x.width, rows)
        index, size = self._sized(rows)
        self.gpu.launch(rows_code.select, (size,), index, x.data, out.data, **row_block(x.width))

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
        stretch = expect_stretches(norm, x) if norm else min(x.width, _WIDEST_PLACE)
        (index, size), block = self._sized(x.index), row_block(stretch)
        self.gpu.launch(
            rows_code.place,
            (size, -(-x.width // stretch)),
            *(index, x.data, norm and norm.weight, None if rows is None else self._sized(rows)[0]),
            *(None if isinstance(columns, int) else columns, out.data),
            EPS=norm.eps if norm else 0.0,
            OUT_WIDTH=out.width,
            STRETCH=stretch,
            ADDS=accumulate,
            FIRST_COLUMN=columns if isinstance(columns, int) else 0,
            **block | {"WIDTH": x.width},
        )

    def copy_slots(self, cache: KvCache, sources: Index, targets: Index) -> None:
        attention.copy_slots(self.gpu, cache, self._sized(sources)[0], self._sized(targets)[0])

    def linear(
        self,
        x: Activations,
        weight: Weight,
        out: Activations,
        norm: Norm | None = None,
        accumulate: bool = False,
        gelu: bool = False,
    ) -> None:
        assert isinstance(weight, DeviceWeight)
        expect_rows(x, weight.inputs, x.index)
        expect_rows(out, weight.outputs, x.index)
        if norm:
            expect_floats("a norm", norm.weight, weight.inputs, self.device)
        self._linear.launch(*self._sized(x.index), x.data, weight, out.data, norm, accumulate, gelu)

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
        (index, size), run = self._sized(out.index), out.width // pairs
        block = row_block(min(run, _WIDEST_ACTIVATE))
        self.gpu.launch(
            rows_code.activate,
            (size, pairs, -(-run // block["BLOCK"])),
            *(index, x.data, factors and factors.data, out.data, activation.scale, first_factor),
            X_WIDTH=x.width,
            FACTORS_WIDTH=factors.width if factors else 0,
            PAIRS=pairs,
            FUNCTION=activation.function,
            INPUT_SCALE=activation.input_scale,
            LIMIT=activation.limit if math.isfinite(activation.limit) else None,
            FACTOR_OFFSET=activation.factor_offset,
            **block | {"WIDTH": run},
        )

    def route(
        self, logits: Activations, routes: Routes, normalizes: bool, scale: float, routing: Routing = BY_SOFTMAX
    ) -> None:
        assert isinstance(routes, DeviceRoutes)
        expect_rows(logits, routes.experts, routes.index)
        expect_routing(routing, routes, self.device)
        experts.route(self.gpu, *self._sized(routes.index), logits.data, routes, normalizes, scale, routing)

    def expert_linear(
        self, x: Activations, weights: ExpertWeights, routes: Routes | None, out: Activations, norm: Norm | None = None
    ) -> None:
        assert isinstance(weights, DeviceExperts) and isinstance(routes, DeviceRoutes | None)
        expect_pairs(x, weights, routes, out, norm)
        experts.linear(self.gpu, *self._sized(x.index), x.data, weights, routes, out.data, norm)

    def mix(self, x: Activations, routes: Routes, out: Activations, accumulate: bool = False) -> None:
        expect_rows(x, routes.top_k * out.width, routes.index)
        expect_rows(out, out.width, routes.index)
        experts.mix(self.gpu, *self._sized(x.index), x.data, routes, out.data, accumulate)

    def scatter_pairs(
        self, x: Activations, routes: Routes, columns: torch.Tensor, out: Activations, filler: float
    ) -> None:
        expect_scatter(x, routes, columns, out)
        experts.scatter_pairs(self.gpu, *self._sized(x.index), x.data, routes, columns, out.data, filler)

    def rope_and_cache(self, qkv: Activations, rope: Rope, metadata: AttentionMetadata, cache: KvCache) -> None:
        spec = cache.spec
        expect("the cache's block size", cache.block_size, metadata.block_size)
        expect_rows(qkv, qkv.width, metadata.batch.tokens)
        expect_rope(rope, spec, self.device)
        for norm, width in (
            (rope.query_norm, spec.key_dim),
            (rope.key_norm, spec.key_dim),
            (rope.value_norm, spec.head_dim),
        ):
            if norm:
                expect_floats("a norm", norm.weight, width, self.device)
        attention.rope_and_cache(self.gpu, *self._sized(metadata.batch.tokens), qkv.data, rope, metadata, cache)

    def attention(
        self,
        qkv: Activations,
        metadata: AttentionMetadata,
        cache: KvCache,
        out: Activations,
        sinks: torch.Tensor | None = None,
    ) -> None:
        expect("the cache's block size", cache.block_size, metadata.block_size)
        expect_rows(qkv, qkv.width, metadata.batch.tokens)
        expect_rows(out, cache.spec.query_heads(qkv.width) * cache.spec.head_dim, metadata.batch.tokens)
        spec, size = cache.spec, self._sized(metadata.batch.tokens)[1]
        if sinks is not None:
            expect_floats("the sinks", sinks, spec.query_heads(qkv.width), self.device)

        def choose_tile(is_wide: bool) -> AttentionTile:
            if self.tuner and spec.is_causal:  # only drafters are not, and they change no reply
                return self.tuner.choice(AttentionTrial(self, self.step_ops, spec, qkv, metadata, out, is_wide), size)
            return attention_tiles.candidate_tiles(self.gpu, spec, qkv.data.dtype, is_wide)[0]

        tiles = [choose_tile(False), choose_tile(True)] if size > MOST_TOKENS_ALL_NARROW else [choose_tile(False)]
        jobs = self.step_ops.attention_jobs(metadata, spec.query_heads(qkv.width), spec.heads, tiles[-1].queries, size)
        for tile, is_wide in zip(tiles, (False, True), strict=False):
            attention.attend(self.gpu, tile, is_wide, jobs, size, qkv.data, metadata, cache, out.data, sinks)

    def weigh_keys(self, qkv: Activations, metadata: AttentionMetadata, cache: KvCache, totals: torch.Tensor) -> None:
        expect_rows(qkv, qkv.width, metadata.batch.tokens)
        expect_totals(totals, cache.spec)
        attention.weigh_keys(self.gpu, *self._sized(metadata.batch.tokens), qkv.data, metadata, cache, totals)
