"""Checks each op's operands and launches its kernels, at once or into a CUDA graph.

A launch is sized for a bucket of row counts, and the programs beyond the live count return at once. So a few graphs
serve every batch, and padding costs no arithmetic.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from specserve_kernels.batch import Activations, Batch, Index
from specserve_kernels.cuda import attention, experts, packing
from specserve_kernels.cuda.batch import DeviceBatch, DeviceIndex
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import rows as rows_code
from specserve_kernels.cuda.experts import DeviceRoutes
from specserve_kernels.cuda.linear import Linear, row_block
from specserve_kernels.cuda.packing import DeviceExperts, DeviceWeight
from specserve_kernels.cuda.sampler import MAX_NUM_TOKENS, Sampler
from specserve_kernels.operands import expect, expect_floats, expect_pairs, expect_place, expect_rows, expect_totals
from specserve_kernels.ops import (
    Backend,
    CacheSpec,
    ExpertWeights,
    KvCache,
    Memory,
    Norm,
    Rope,
    Routes,
    Stopwatch,
    Weight,
)
from specserve_kernels.quantized import Matrix
from specserve_kernels.sampling import Choice, Draw, Question, Sampled, TokenScore

_SMALLEST_BUCKET = 16
_WIDEST_PLACE = 4096


def bucket(rows: int) -> int:
    return max(_SMALLEST_BUCKET, 1 << (rows - 1).bit_length())


class CudaBackend(Backend):
    is_async = True
    max_num_tokens = MAX_NUM_TOKENS
    max_num_logits = 512
    compute_bound_tokens = 256

    def __init__(self, gpu: CudaDevice, use_graphs: bool = True) -> None:
        self.gpu, self.device, self._use_graphs = gpu, gpu.device, use_graphs
        self.name = f"cuda ({gpu.name}, sm_{gpu.architecture}{'' if use_graphs else ', no graphs'})"
        self._linear, self._sampler = Linear(gpu), Sampler(gpu)
        self._bucket: int | None = None  # of the captured step that is being launched

    def memory(self) -> Memory:
        return self.gpu.wait_and_measure_memory()

    def stopwatch(self) -> Stopwatch:
        return self.gpu.stopwatch()

    def index(self, capacity: int) -> Index:
        return DeviceIndex(capacity, self.gpu)

    def activations(self, index: Index, width: int, dtype: torch.dtype = torch.float32) -> Activations:
        return Activations(self.gpu.zeros(len(index.values), width, dtype=dtype), index)

    def batch(self, max_num_tokens: int, max_sequences: int, max_blocks: int, block_size: int) -> Batch:
        return DeviceBatch(max_num_tokens, max_sequences, max_blocks, block_size, self.gpu)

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

    def capture(self, step: Callable[[], None], rows: Index) -> Callable[[], None]:
        steps: dict[int, Callable[[], None]] = {}
        for size in {bucket(1 << power) for power in range(bucket(len(rows.values)).bit_length())}:
            steps[size] = partial(self._launch_step, step, size)
            self.gpu.compile(steps[size])
            if self._use_graphs:
                steps[size] = self.gpu.record(steps[size])

        def replay(buffers: object = step) -> None:  # a graph holds only their addresses
            steps[bucket(len(rows))]()

        return replay

    def _launch_step(self, step: Callable[[], None], size: int) -> None:
        self._bucket = size
        try:
            step()
        finally:
            self._bucket = None

    def _sized(self, index: Index) -> tuple[torch.Tensor, int]:
        """The index on the GPU, and how many rows to launch for."""
        assert isinstance(index, DeviceIndex)
        return index.on_device, self._bucket or bucket(len(index))

    def in_torch(self, act: Callable[[int], object], rows: Index) -> None:
        self.gpu.run(partial(act, min(self._sized(rows)[1], len(rows.values))))

    def settled(self, tokens: Index) -> torch.Tensor:
        values = self._sized(tokens)[0][1:]
        return values.copy_(torch.where(values < 0, self._sampler.choices[(-1 - values).clamp(min=0), 0], values))

    def embed(self, table: Weight, tokens: Index, out: Activations, first_token: int = 0, scale: float = 1.0) -> None:
        assert isinstance(table, DeviceWeight)
        (piece,), (index, size) = table.pieces, self._sized(tokens)
        if piece.format not in ("plain", "int8") or piece.order is not None:
            raise ValueError("an embedding must be plain, or of 8-bit integers in their own order")
        expect_rows(out, table.inputs, tokens)
        self.gpu.launch(
            rows_code.embed,
            (size,),
            *(index, self._sampler.choices, piece.codes, piece.scales, piece.offsets, piece.output_scales, out.data),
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
        if norm:
            expect_floats("a norm", norm.weight, x.width, self.device)
        (index, size), block = self._sized(x.index), row_block(x.width if norm else min(x.width, _WIDEST_PLACE))
        self.gpu.launch(
            rows_code.place,
            (size, -(-x.width // block["BLOCK"])),
            *(index, x.data, norm and norm.weight, None if rows is None else self._sized(rows)[0]),
            *(None if isinstance(columns, int) else columns, out.data),
            EPS=norm.eps if norm else 0.0,
            OUT_WIDTH=out.width,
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

    def route(self, logits: Activations, routes: Routes, normalizes: bool, scale: float) -> None:
        assert isinstance(routes, DeviceRoutes)
        expect_rows(logits, routes.experts, routes.index)
        experts.route(self.gpu, *self._sized(routes.index), logits.data, routes, normalizes, scale)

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

    def rope_and_cache(self, qkv: Activations, rope: Rope, batch: Batch, cache: KvCache) -> None:
        assert isinstance(batch, DeviceBatch)
        spec = cache.spec
        expect("the cache's block size", cache.block_size, batch.block_size)
        expect_rows(qkv, qkv.width, batch.tokens)
        expect_floats("the rope table", rope.table, spec.key_dim, self.device)
        for norm, width in (
            (rope.query_norm, spec.key_dim),
            (rope.key_norm, spec.key_dim),
            (rope.value_norm, spec.head_dim),
        ):
            if norm:
                expect_floats("a norm", norm.weight, width, self.device)
        attention.rope_and_cache(self.gpu, *self._sized(batch.tokens), qkv.data, rope, batch, cache)

    def attention(self, qkv: Activations, batch: Batch, cache: KvCache, out: Activations) -> None:
        assert isinstance(batch, DeviceBatch)
        expect("the cache's block size", cache.block_size, batch.block_size)
        expect_rows(qkv, qkv.width, batch.tokens)
        expect_rows(out, cache.spec.query_heads(qkv.width) * cache.spec.head_dim, batch.tokens)
        attention.attend(self.gpu, self._sized(batch.tokens)[1], qkv.data, batch, cache, out.data)

    def weigh_keys(self, qkv: Activations, batch: Batch, cache: KvCache, totals: torch.Tensor) -> None:
        assert isinstance(batch, DeviceBatch)
        expect_rows(qkv, qkv.width, batch.tokens)
        expect_totals(totals, cache.spec)
        attention.weigh_keys(self.gpu, *self._sized(batch.tokens), qkv.data, batch, cache, totals)

    def start_sampling(self, logits: Activations, vocab: int, draws: Sequence[Draw]) -> Sampled:
        return self._sampler.start_sampling(logits, min(vocab, logits.width), draws)

    def start_scoring(
        self, logits: Activations, vocab: int, questions: Sequence[Question]
    ) -> Callable[[], list[TokenScore]]:
        return self._sampler.start_scoring(logits, min(vocab, logits.width), questions)

    def resolve(self, tokens: Sequence[int]) -> list[int]:
        return self._sampler.resolve(tokens)

    def sample(self, logits: Activations, vocab: int, draws: Sequence[Draw]) -> list[Choice]:
        return self.start_sampling(logits, vocab, draws).wait()

    def score(self, logits: Activations, vocab: int, questions: Sequence[Question]) -> list[TokenScore]:
        return self.start_scoring(logits, vocab, questions)()
