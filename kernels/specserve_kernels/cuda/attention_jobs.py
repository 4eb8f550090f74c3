"""Cuts a ragged batch into jobs for the attention kernel. How it is cut changes the speed, and no bit."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

from specserve_kernels.cuda.device import CudaDevice

KEYS = 64
SEGMENT = 512
NARROW_QUERIES = 16
# Up to this many rows all jobs are narrow, so the smallest graph needs no launch for wide ones.
MOST_ROWS_ALL_NARROW = 16
MAX_PARTIALS = 1024
PROGRAMS_PER_PROCESSOR = 4
_MOST_NARROW_JOBS_OF_A_SPAN = 4
_FIELDS = 9


class AttentionJobs:
    """Each list is a count, then for each job: the span's first row, its start, its block list, the job's first and
    end query, the end of the keys that it sees, and, where several jobs share those queries, which segment this is, of
    how many, and their first partial.
    """

    def __init__(
        self, heads: int, kv_heads: int, wide_queries: int, is_causal: bool, max_num_tokens: int, gpu: CudaDevice
    ) -> None:
        self._is_causal = is_causal
        self._group, self._wide_queries, self._gpu = heads // kv_heads, wide_queries, gpu
        self.workers_to_fill = -(-PROGRAMS_PER_PROCESSOR * gpu.processors // kv_heads)
        most = max_num_tokens * -(-self._group // NARROW_QUERIES) + MAX_PARTIALS
        self.narrow, self.wide = gpu.zeros(1 + _FIELDS * most), gpu.zeros(1 + _FIELDS * most)

    def load(self, shapes: Sequence[tuple[int, int, int]]) -> None:
        has_wide = sum(rows for rows, _, _ in shapes) > MOST_ROWS_ALL_NARROW
        narrow: list[tuple[int, tuple[int, ...]]] = []  # each with its number of segments
        wide: list[tuple[int, tuple[int, ...]]] = []
        first_row = 0
        for rows, start, blocks in shapes:
            queries = rows * self._group
            is_wide = has_wide and queries > _MOST_NARROW_JOBS_OF_A_SPAN * NARROW_QUERIES
            jobs, size = (wide, self._wide_queries) if is_wide else (narrow, NARROW_QUERIES)
            for first in range(0, queries, size):
                end = min(first + size, queries)
                end_key = start + ((end - 1) // self._group + 1 if self._is_causal else rows)
                jobs.append((-(-end_key // SEGMENT), (first_row, start, blocks, first, end, end_key)))
            first_row += rows
        self._send(self._split(narrow), is_wide=False)
        if has_wide:  # the longest first, so that the last to finish is a short one
            self._send([(*job, 0, 1, 0) for _, job in sorted(wide, reverse=True)], is_wide=True)

    def _split(self, jobs: list[tuple[int, tuple[int, ...]]]) -> list[tuple[int, ...]]:
        """A job that is longer than a worker's share becomes one for each segment."""
        share = max(1, sum(segments for segments, _ in jobs) / self.workers_to_fill)
        listed: list[tuple[int, ...]] = []
        partials = 0
        for segments, job in jobs:
            if share < segments <= MAX_PARTIALS - partials:
                listed += [(*job, part, segments, partials) for part in range(segments)]
                partials += segments
            else:
                listed.append((*job, 0, 1, 0))
        return listed

    def _send(self, jobs: list[tuple[int, ...]], is_wide: bool) -> None:
        values = np.fromiter(chain([len(jobs)], *jobs), np.int32, 1 + _FIELDS * len(jobs))
        self._gpu.send(values, self.wide if is_wide else self.narrow)
