"""Launches the kernels of recurrent layers.

A layer's part of a slot is a line for the base, the FP32 state, and the ring. The ring holds only raw inputs, and each
step computes their chunk again. A tile of the tensor cores has room for the whole chunk anyway, and slots stay small.
"""

from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
import triton

from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.chunks import CHUNK, PROMPT_LAG
from specserve_kernels.cuda.device import HOPPER, CudaDevice
from specserve_kernels.cuda.device_code import gated_delta as delta_code
from specserve_kernels.cuda.device_code import gated_delta_jobs as jobs_code
from specserve_kernels.cuda.step_ops import CudaStepOps
from specserve_kernels.recurrent_ops import DeltaWeights, RecurrentOps, StateCache, StateSpec, expect_delta_operands

_LINE = 128  # bytes
_PROGRAMS_PER_PROCESSOR = 8  # more than fit at once, which evens out their loads
_CHUNKS_AT_ONCE = 32  # in listing
_WARPS = 4
_PREPARING_REGISTERS = 168  # so three programs fit on a multiprocessor
_WARP_COLUMNS = 16  # the rows of a tensor core's tile
_STATE_BLOCK = 8192  # entries that a program holds in registers, twice over
_OUTPUT_BLOCK = 2048
_MOVE_BLOCK = 4096


def _ring_size(spec: StateSpec, max_depth: int) -> int:
    """From the convolution's reach before the base, to the last node. Nodes follow the root in their pass's order."""
    return spec.conv_width - 1 + CHUNK + PROMPT_LAG + max_depth


def _ring_width(spec: StateSpec) -> int:
    """A token's inputs without its output gates, padded for the widest loads."""
    return -(-(spec.conv_channels + 2 * spec.value_heads) // 16) * 16


def _ring_start(spec: StateSpec) -> int:
    return _LINE + 4 * spec.output_width * spec.key_dim


def _scan_tile(gpu: CudaDevice, spec: StateSpec, dtype: torch.dtype) -> dict[str, int]:
    """It also fixes the order of a state's entries, so it never changes on one GPU."""
    if dtype == torch.float32:
        return {"COLUMNS": _WARP_COLUMNS, "num_warps": _WARPS, "num_stages": 1}
    # With four warps, sm_100 would send each of these small products through its tensor memory.
    warps = 2 if gpu.has_async_mma and gpu.architecture > HOPPER else _WARPS
    columns = min(spec.value_dim, warps * _WARP_COLUMNS, _STATE_BLOCK // spec.key_dim)
    # A job's record numbers are loaded four jobs ahead, and its records two.
    return {"COLUMNS": columns, "num_warps": warps, "num_stages": 5}


class _Slots(NamedTuple):
    """One layer's parts of all slots."""

    bases: torch.Tensor
    states: torch.Tensor
    rings: torch.Tensor

    @staticmethod
    def of(cache: StateCache, layer: int) -> "_Slots":
        bases, states, rings = cache.data[:, layer].tensor_split([_LINE, _ring_start(cache.spec)], dim=1)
        return _Slots(bases.view(torch.int32), states.view(torch.float32), rings.view(cache.dtype))


class _Jobs:
    """The work lists of a batch. They serve all layers, whose bases move together."""

    def __init__(self, gpu: CudaDevice, batch: Batch, ring_size: int) -> None:
        capacity, tokens = batch.state.capacity, batch.max_num_tokens
        self.num_records = tokens + capacity.num_requests * ring_size
        known_jobs = triton.cdiv(self.num_records, CHUNK) + capacity.num_requests
        path_jobs = min(tokens, capacity.num_requests * capacity.max_depth) * (capacity.max_depth // CHUNK + 2)
        self.counts = gpu.zeros(jobs_code.COUNT_WORDS.value)
        self.jobs = gpu.zeros(known_jobs + path_jobs, jobs_code.JOB_WORDS.value)
        self.scans = gpu.zeros(capacity.num_requests, jobs_code.SCAN_WORDS.value)
        self.places = gpu.zeros(tokens, jobs_code.PLACE_WORDS.value)
        self.listed_for: tuple[int, int] | None = None  # the batch's layout, and the cache


class CudaRecurrentOps(RecurrentOps):
    def __init__(self, gpu: CudaDevice, step_ops: CudaStepOps, launch_size: Callable[[Index], int]) -> None:
        self._gpu, self._step_ops, self._launch_size = gpu, step_ops, launch_size
        self._jobs: WeakKeyDictionary[Batch, dict[int, _Jobs]] = WeakKeyDictionary()

    def layer_bytes(self, spec: StateSpec, dtype: torch.dtype, max_depth: int) -> int:
        ring = _ring_size(spec, max_depth) * _ring_width(spec) * dtype.itemsize
        return _ring_start(spec) + -(-ring // _LINE) * _LINE

    def zero_bytes(self, count: int) -> torch.Tensor:
        return self._gpu.zeros(count, dtype=torch.uint8)

    def gated_delta(
        self, inputs: Activations, weights: DeltaWeights, batch: Batch, cache: StateCache, layer: int, out: Activations
    ) -> None:
        expect_delta_operands(inputs, weights, batch, cache, layer, out)
        if inputs.data.dtype != cache.dtype:
            raise ValueError(f"a recurrent layer's inputs are {inputs.data.dtype}, and its cache is for {cache.dtype}")
        gpu, spec, slots, size = self._gpu, cache.spec, _Slots.of(cache, layer), self._launch_size(batch.tokens)
        jobs = self._listed_jobs(batch, cache, slots)
        record_width = spec.conv_channels + spec.value_heads * 2 * CHUNK
        operands = torch.float32 if cache.dtype == torch.float32 else torch.float16
        records = gpu.scratch("delta records", jobs.num_records * record_width, operands)
        log_decays = gpu.scratch("log decays", jobs.num_records * spec.value_heads, torch.float32)
        heads = {"KEY_HEADS": spec.key_heads, "HEADS": spec.value_heads, "KEY_DIM": spec.key_dim, "DIM": spec.value_dim}

        gpu.launch(
            delta_code.prepare_chunks,
            self._grid(2 * spec.key_heads, size),
            *(jobs.counts, jobs.jobs, inputs.data, slots.rings, weights.conv, weights.decay_rates, weights.step_biases),
            *(records, log_decays, slots.rings.stride(0), batch.max_num_tokens),
            **heads,
            CONV_WIDTH=spec.conv_width,
            RING_WIDTH=_ring_width(spec),
            BLOCK_GROUP=max(_WARPS, triton.next_power_of_2(spec.value_heads // spec.key_heads)),
            num_warps=_WARPS,
            num_stages=1,
            maxnreg=_PREPARING_REGISTERS,
        )
        tile = _scan_tile(gpu, spec, cache.dtype)
        gpu.launch(
            delta_code.scan_chunks,
            self._grid(spec.output_width // tile["COLUMNS"], min(size, batch.state.capacity.num_requests)),
            *(batch.header.data, jobs.scans, jobs.jobs, records, log_decays, slots.states, slots.bases, out.data),
            *(slots.states.stride(0), batch.max_num_tokens),
            **heads,
            **tile,
        )
        block_heads = min(triton.next_power_of_2(spec.value_heads), _OUTPUT_BLOCK // spec.value_dim)
        blocks = triton.cdiv(spec.value_heads, block_heads)
        gpu.launch(
            delta_code.finish_tokens,
            (size, blocks),
            *(batch.tokens.data, jobs.places, inputs.data, weights.norm.weight, slots.rings, out.data),
            slots.rings.stride(0),
            HEADS=spec.value_heads,
            DIM=spec.value_dim,
            CHANNELS=spec.conv_channels,
            RING_WIDTH=_ring_width(spec),
            SCALE=spec.key_dim**-0.5,
            EPS=weights.norm.eps,
            BLOCK_HEADS=block_heads,
            BLOCK_CHANNELS=triton.next_power_of_2(triton.cdiv(spec.conv_channels, blocks)),
        )

    def move_accepted(self, batch: Batch, cache: StateCache) -> None:
        state, rings, width = batch.state, _Slots.of(cache, 0).rings, _ring_width(cache.spec)
        self._gpu.launch(
            delta_code.move_accepted,
            self._grid(cache.data.shape[1], state.capacity.num_requests),
            *(batch.header.data, batch.spans.data, state.trees.data, state.nodes.data, state.state_slots, rings),
            *(rings.stride(0), cache.data.stride(1) // rings.itemsize, _ring_size(cache.spec, cache.max_depth)),
            RING_WIDTH=width,
            NODES=state.max_nodes,
            BLOCK=min(_MOVE_BLOCK, triton.next_power_of_2(width)),
        )

    def _grid(self, parts: int, most_workers: int) -> tuple[int, int]:
        """Each worker takes every so-manieth job, with a program for each of its parts."""
        return parts, min(most_workers, triton.cdiv(_PROGRAMS_PER_PROCESSOR * self._gpu.processors, parts))

    def _listed_jobs(self, batch: Batch, cache: StateCache, slots: _Slots) -> _Jobs:
        """The first recurrent layer of a pass has them listed."""
        lists, state = self._jobs.setdefault(batch, {}), batch.state
        ring_size = _ring_size(cache.spec, cache.max_depth)
        if ring_size not in lists:
            lists[ring_size] = _Jobs(self._gpu, batch, ring_size)
        jobs, wanted = lists[ring_size], (self._step_ops.num_layouts.get(batch, 0), id(cache))
        if jobs.listed_for != wanted:
            jobs.listed_for = wanted
            self._gpu.launch(
                jobs_code.list_delta_jobs,
                (min(state.capacity.num_requests, self._gpu.processors),),
                *(batch.header.data, batch.spans.data, state.requests.data, state.state_slots, batch.positions),
                *(batch.ancestors, slots.bases, jobs.counts, jobs.jobs, jobs.scans, jobs.places),
                *(slots.bases.stride(0), batch.max_num_tokens, ring_size),
                REACH=cache.spec.conv_width - 1,
                MAX_DEPTH=state.capacity.max_depth,
                NODES=triton.next_power_of_2(max(2, state.capacity.max_depth)),
                BLOCK=_CHUNKS_AT_ONCE,
            )
        return jobs
