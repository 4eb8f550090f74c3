"""Tries the attention kernel on one random sequence, parts of which serve as the requests of a batch."""

from collections.abc import Callable, Sequence
from typing import Self

import torch

from specserve_kernels.batch import AttentionMetadata, Batch, Span
from specserve_kernels.buffers import Activations
from specserve_kernels.checking import relative_error, type_name
from specserve_kernels.cuda import attention
from specserve_kernels.cuda.attention_jobs import MOST_TOKENS_ALL_NARROW
from specserve_kernels.cuda.attention_tiles import SAFE_TILE, AttentionTile, candidate_tiles, operand_type
from specserve_kernels.cuda.step_ops import CudaStepOps
from specserve_kernels.cuda.trial import Trial
from specserve_kernels.ops import Backend, CacheSpec
from specserve_kernels.persistent_batch import Capacity, PersistentBatch

LENGTH = 2700  # it reaches the second of the long segments
USUAL_CONTEXT = 512
_MOST_REQUESTS = 256
_COPIES = 48  # of the usual context, so that a batch's keys do not come from the L2 cache
_REFERENCE_STRIDE = 37  # between the tokens that torch computes too
_TIMED_LAUNCHES = 4
_SHORTEST_PREFILL = 128  # a much shorter one would be given to the narrow launch


class AttentionTrial(Trial[AttentionTile]):
    """Of the narrow launch, which decodes, or of the wide one, which prefills."""

    num_timed = _TIMED_LAUNCHES

    def __init__(
        self,
        backend: Backend,
        step_ops: CudaStepOps,
        spec: CacheSpec,
        qkv: Activations,
        metadata: AttentionMetadata,
        out: Activations,
        is_wide: bool,
    ) -> None:
        self._backend, self._step_ops, self._gpu = backend, step_ops, step_ops.gpu
        self._spec, self._is_wide = spec, is_wide
        self._heads, self._query_type, self._out_type = spec.query_heads(qkv.width), qkv.data.dtype, out.data.dtype
        self._block_size, self._max_depth = metadata.block_size, metadata.batch.state.capacity.max_depth
        traits = {
            f"window {spec.window}": spec.window,
            f"latent with {spec.rope_dim} rotary": spec.rope_dim,
            "borrowed cache": spec.is_borrowed,
            f"scale {spec.scale:g}": spec.stated_scale,
            f"trees of depth {self._max_depth}": self._max_depth and not is_wide,
        }
        self.key = ", ".join(
            [
                f"attention for {'prefill' if is_wide else 'decoding'}",
                f"{self._heads} heads on {spec.heads} of {spec.head_dim} in {type_name(self._query_type)}",
                f"{type_name(spec.dtype)} blocks of {self._block_size}",
                *(trait for trait, holds in traits.items() if holds),
            ]
        )

    def candidates(self, max_num_tokens: int) -> list[AttentionTile]:
        return candidate_tiles(self._gpu, self._spec, self._query_type, self._is_wide)

    @property
    def safe(self) -> AttentionTile:
        return SAFE_TILE

    def set_up(self, alike: Sequence[Self], max_num_tokens: int) -> None:
        backend, spec, size, device = self._backend, self._spec, self._block_size, self._backend.device
        generator = torch.Generator(device).manual_seed(0)
        num_blocks, num_copied = -(-LENGTH // size), -(-USUAL_CONTEXT // size)
        self._cache = backend.kv_cache(spec, num_blocks + _COPIES * num_copied, size)
        entries = torch.randn(num_blocks, *self._cache.data.shape[1:], generator=generator, device=device)
        self._cache.data.copy_(torch.cat([entries, *[entries[:num_copied]] * _COPIES]))
        self._cache.scales.copy_(torch.linspace(0.5, 1.5, 2 * spec.heads).view(2, -1))

        rows = min(max_num_tokens, _MOST_REQUESTS)
        state = PersistentBatch(backend, Capacity(rows, LENGTH, LENGTH, 1, size, num_blocks, max_depth=self._max_depth))
        for row in range(rows):
            first = num_blocks + row % _COPIES * num_copied
            state.set_block_table(0, row, [*range(first, first + num_copied), *range(num_copied, num_blocks)])
        state.flush()
        self._batch = Batch(state, LENGTH)
        width = self._heads * spec.query_dim + spec.width
        self._queries = torch.randn(LENGTH, width, generator=generator, device=device).to(self._query_type)
        self._qkv = torch.empty_like(self._queries)
        self._out = torch.empty(LENGTH, self._heads * spec.head_dim, dtype=self._out_type, device=device)
        self._load([Span(0, 0, LENGTH)])

    def load(self, max_num_tokens: int) -> None:
        if self._is_wide:
            count = _prefill_tokens(max_num_tokens) - 3
            self._load([Span(0, LENGTH - count, count)])
        else:
            self._load([Span(0, LENGTH - 3, 3), *self._decodes(max_num_tokens)[1:]])

    def load_for_timing(self, max_num_tokens: int) -> None:
        count = _prefill_tokens(max_num_tokens)
        self._load([Span(0, max(0, USUAL_CONTEXT - count), count)] if self._is_wide else self._decodes(max_num_tokens))

    def launch(self, config: AttentionTile, max_num_tokens: int) -> None:
        self._launch(config, max_num_tokens, self._is_wide)

    def launch_for_timing(self, config: AttentionTile, max_num_tokens: int) -> None:
        for _ in range(self.num_timed):
            self.launch(config, max_num_tokens)

    def error_of_safe(self, launch_safe: Callable[[int], None]) -> float:
        """Both launches are held to the bits of one prefill, and so to each other's."""
        self._load([Span(0, 0, LENGTH)])
        self._launch(SAFE_TILE, LENGTH, is_wide=True)
        self._safe_result = self._out.clone()
        positions = torch.arange(LENGTH - 1, -1, -_REFERENCE_STRIDE, device=self._out.device)
        tolerance = max(
            1e-4, 4 * torch.finfo(operand_type(self._spec, self._query_type)).eps, torch.finfo(self._out_type).eps
        )
        pairs = zip(self._safe_result[positions], self._by_torch(positions), strict=True)
        return max(relative_error(*pair) for pair in pairs) / tolerance

    def has_the_safe_bits(self, max_num_tokens: int) -> bool:
        count = len(self._positions)
        return torch.equal(self._out[:count], self._safe_result[self._positions]) and bool(
            self._out[count:].isnan().all()
        )

    def _decodes(self, max_num_tokens: int) -> list[Span]:
        """The smallest launch mostly serves one or two requests, and the others are three quarters full."""
        count = min(_MOST_REQUESTS, max_num_tokens * 3 // 4 if max_num_tokens > 16 else 2)
        return [Span(row, USUAL_CONTEXT - 1 - row % 32, 1) for row in range(count)]

    def _load(self, spans: list[Span]) -> None:
        self._positions = torch.cat([torch.arange(span.start, span.start + span.num_tokens) for span in spans])
        self._qkv[: len(self._positions)] = self._queries[self._positions]
        self._out.fill_(torch.nan)
        self._batch.load(spans)
        self._step_ops.lay_out(self._batch)

    def _launch(self, tile: AttentionTile, max_num_tokens: int, is_wide: bool) -> None:
        metadata, wide_queries = self._batch.groups[0], tile.queries if is_wide else SAFE_TILE.queries
        listed_as = max_num_tokens if is_wide else MOST_TOKENS_ALL_NARROW
        jobs = self._step_ops.attention_jobs(metadata, self._heads, self._spec.heads, wide_queries, listed_as)
        attention.attend(self._gpu, tile, is_wide, jobs, max_num_tokens, self._qkv, metadata, self._cache, self._out)

    def _by_torch(self, positions: torch.Tensor) -> torch.Tensor:
        spec, num_blocks = self._spec, -(-LENGTH // self._block_size)
        keys, values = (
            view[:num_blocks].double().transpose(0, 1).flatten(1, 2)[:, :LENGTH] * scales[:, None, None]
            for view, scales in zip(self._backend.kv_views(self._cache), self._cache.scales, strict=True)
        )
        if spec.rope_dim:
            keys = torch.cat([keys, values], dim=2)
        queries = self._queries[positions, : self._heads * spec.query_dim].double()
        scores = torch.einsum("thgd,hkd->thgk", queries.view(len(positions), spec.heads, -1, spec.query_dim), keys)
        distances = (positions[:, None] - torch.arange(LENGTH, device=positions.device))[:, None, None]
        is_hidden = (distances < 0) | (distances >= (spec.window or LENGTH))
        weights = (scores * spec.scale).masked_fill(is_hidden, -torch.inf).softmax(dim=3)
        return torch.einsum("thgk,hkd->thgd", weights, values).flatten(1).float()


def _prefill_tokens(max_num_tokens: int) -> int:
    return min(max(max_num_tokens, _SHORTEST_PREFILL), LENGTH)
