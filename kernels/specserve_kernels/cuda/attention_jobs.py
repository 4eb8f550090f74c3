"""The work lists of the attention kernel. A kernel writes them from the batch's spans, once for each pass."""

from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import layout as layout_code

KEYS = 64
SEGMENT = 128  # keys of a short one
NARROW_QUERIES = 16
# Up to this many tokens all jobs are narrow, so the smallest graph needs no launch for wide ones.
MOST_TOKENS_ALL_NARROW = 16
MAX_PARTIALS = 1024
PROGRAMS_PER_PROCESSOR = 4
_MOST_NARROW_JOBS_OF_A_PREFILL = 4
_SPANS_AT_ONCE = 256


class AttentionJobs:
    """Narrow jobs serve decoding and draft trees, and wide ones serve prefill."""

    def __init__(self, heads: int, kv_heads: int, wide_queries: int, max_num_tokens: int, gpu: CudaDevice) -> None:
        self._group, self._wide_queries, self._gpu = heads // kv_heads, wide_queries, gpu
        self.workers_to_fill = -(-PROGRAMS_PER_PROCESSOR * gpu.processors // kv_heads)
        most = max_num_tokens * -(-self._group // NARROW_QUERIES) + MAX_PARTIALS
        self.narrow, self.wide = (gpu.zeros(1 + int(layout_code.JOB_WORDS.value) * most) for _ in range(2))
        self.is_listed = False  # for the pass that is being launched

    def list_for(self, metadata: AttentionMetadata, max_num_tokens: int) -> None:
        batch, has_wide = metadata.batch, max_num_tokens > MOST_TOKENS_ALL_NARROW
        self._gpu.launch(
            layout_code.list_attention_jobs,
            (1,),
            *(batch.header.data, batch.spans.data, self.narrow, self.wide),
            GROUP=self._group,
            NARROW=NARROW_QUERIES,
            WIDE=self._wide_queries,
            MOST_NARROW=_MOST_NARROW_JOBS_OF_A_PREFILL * NARROW_QUERIES if has_wide else max_num_tokens * self._group,
            SEGMENT=SEGMENT,
            WORKERS=self.workers_to_fill,
            MAX_PARTIALS=MAX_PARTIALS,
            LAG=batch.lag,
            IS_COMPRESSED=metadata.group == 0,
            BLOCK=_SPANS_AT_ONCE,
        )
        self.is_listed = True
