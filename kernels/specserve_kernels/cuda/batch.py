"""A step's indexes and tables, on the GPU. Their addresses are fixed, and kernels read the live counts there."""

from collections.abc import Sequence

import numpy as np
import torch

from specserve_kernels.batch import Batch, Index, Span
from specserve_kernels.cuda.attention_jobs import AttentionJobs
from specserve_kernels.cuda.device import CudaDevice


class DeviceIndex(Index):
    def __init__(self, capacity: int, gpu: CudaDevice) -> None:
        super().__init__(capacity)
        self._gpu = gpu
        self.on_device = gpu.zeros(1 + capacity)  # the count, then the values

    def set(self, values: Sequence[int]) -> None:
        super().set(values)
        self._gpu.send(np.concatenate([self._count, self._values[: len(values)]]), self.on_device)


class DeviceBatch(Batch):
    def __init__(
        self, max_num_tokens: int, max_sequences: int, max_blocks: int, block_size: int, gpu: CudaDevice
    ) -> None:
        super().__init__(DeviceIndex(max_num_tokens, gpu), DeviceIndex(max_num_tokens, gpu), block_size)
        self._gpu, self._max_rows = gpu, max_num_tokens
        self.places = gpu.zeros(2 * max_num_tokens)  # [rows, (position, slot)]
        self.block_lists = gpu.zeros(max_sequences * max_blocks)  # those of the spans, end to end
        self._first_place: torch.Tensor | None = None
        self._shapes: list[tuple[int, int, int]] = []  # of each span: rows, start, and where its blocks are listed
        self._jobs: dict[tuple[int, int, int, bool], AttentionJobs] = {}

    def place(self, spans: Sequence[Span]) -> None:
        blocks: list[int] = []
        self._shapes = []
        for span in spans:
            needed = -(-span.places.stop // self.block_size)
            if len(span.blocks) < needed:
                raise IndexError(f"a span needs {needed} blocks and has {len(span.blocks)}")
            self._shapes.append((len(span.tokens), span.places.start, len(blocks)))
            blocks += span.blocks[:needed]
        listed = np.array(blocks, dtype=np.int32)
        rows, starts, lists = np.array(self._shapes, dtype=np.int32).reshape(-1, 3).T
        places = np.arange(rows.sum()) + np.repeat(starts - rows.cumsum() + rows, rows)
        positions = places + np.repeat([span.evicted for span in spans], rows)
        index, offset = np.divmod(places, self.block_size)
        slots = listed[np.repeat(lists, rows) + index] * self.block_size + offset
        self._gpu.send(np.stack([positions, slots], axis=1).ravel().astype(np.int32), self.places)
        self._gpu.send(listed, self.block_lists)
        if self._first_place is not None:
            self._gpu.send(starts[:1].copy(), self._first_place)
        for jobs in self._jobs.values():
            jobs.load(self._shapes)

    def first_place(self) -> torch.Tensor:
        """Of the first span. Once it has been asked for, it follows every `load`."""
        if self._first_place is None:
            self._first_place = self._gpu.zeros(1).fill_(self._shapes[0][1] if self._shapes else 0)
        return self._first_place

    def attention_jobs(self, heads: int, kv_heads: int, wide_queries: int, is_causal: bool) -> AttentionJobs:
        """Once they have been asked for, they follow every `load`."""
        key = heads, kv_heads, wide_queries, is_causal
        if key not in self._jobs:
            self._jobs[key] = AttentionJobs(*key, self._max_rows, self._gpu)
            self._jobs[key].load(self._shapes)
        return self._jobs[key]
