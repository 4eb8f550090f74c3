"""Chooses the tokens that a compressed sequence keeps, for each layer and KV head, and closes their ranks.

Attention is measured by running committed tokens again, which writes the same keys and values. So no draft counts, and
since the sums are integers, nothing about the batch does.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from specserve.config.limits import SINK_TOKENS, Compression
from specserve.distributed.tp_group import Replicated, on_every_rank
from specserve.models.kv_pool import KvPool
from specserve_kernels.batch import Span

# A reply copies forwards from the token that it has found. With three after it too, long numbers lose their ends.
_KEPT_BEFORE, _KEPT_AFTER = 3, 16


def choose(totals: torch.Tensor, compression: Compression) -> torch.Tensor:
    """From the attention that each key has had, as [heads, keys], the places to keep, rising."""
    scores, recent = totals.clone(), compression.recent
    if compression.method == "snapkv":  # a token is of little use without its neighbours
        older = totals[:, SINK_TOKENS:-recent]
        padded = torch.nn.functional.pad(older, (_KEPT_AFTER, _KEPT_BEFORE))
        scores[:, SINK_TOKENS:-recent] = padded.unfold(1, _KEPT_BEFORE + 1 + _KEPT_AFTER, 1).amax(dim=2)
    scores[:, :SINK_TOKENS] = scores[:, -recent:] = torch.iinfo(scores.dtype).max
    return scores.argsort(dim=1, descending=True, stable=True)[:, : compression.budget].sort(dim=1).values


def first_and_latest(length: int, budget: int, device: torch.device) -> torch.Tensor:
    places = torch.arange(budget, device=device)
    return (places + (length - budget) * (places >= SINK_TOKENS))[None]


class Evictor(Replicated):
    def __init__(
        self,
        pool: KvPool,
        compression: Compression,
        totals: torch.Tensor,
        weigh: Callable[[Span], None],
        max_num_tokens: int,
    ) -> None:
        """`weigh` adds a span's attention to `totals`, which is [layers, KV heads, places]."""
        super().__init__(pool.tp_group)
        self._pool, self._compression = pool, compression
        self._totals, self._weigh, self._max_rows = totals, weigh, max_num_tokens
        self._sums: dict[int, torch.Tensor] = {}  # of each sequence, on the host

    @on_every_rank
    def observe(self, key: int, span: Span) -> None:
        """The span's tokens must be cached, and none may be older than the last eviction."""
        totals = self._totals[..., : span.places.stop].zero_()
        if key in self._sums:
            totals[..., : span.places.start] = self._sums[key]
        for first in range(0, len(span.tokens), self._max_rows):
            self._weigh(replace(span, tokens=span.tokens[first : first + self._max_rows], start=span.start + first))
        self._sums[key] = totals.to("cpu", copy=True)

    @on_every_rank
    def evict(self, key: int, length: int, blocks: Sequence[int], new_blocks: Sequence[int]) -> None:
        pool, compression, device = self._pool, self._compression, self._totals.device
        budget, sums, kept_sums = compression.budget, self._sums.pop(key, None), []
        slots = pool.slots(blocks, torch.arange(length, device=device))
        targets = pool.slots(new_blocks, torch.arange(budget, device=device))
        for layer, cache in enumerate(pool.caches):
            if cache.spec.window and cache.spec.window <= budget:  # it then loses nothing
                kept = torch.arange(length - budget, length, device=device)[None]
            elif sums is None:
                kept = first_and_latest(length, budget, device)
            else:
                kept = choose(self._from_all_ranks(sums[layer].to(device)), compression)
            pool.carry(layer, slots[kept], targets)
            if sums is not None and compression.accumulates:
                kept_sums.append(sums[layer].gather(1, kept.cpu().expand(cache.spec.heads, -1)))
        if kept_sums:
            self._sums[key] = torch.stack(kept_sums)

    def _from_all_ranks(self, sums: torch.Tensor) -> torch.Tensor:
        """Ranks that hold the same KV head have each seen only their own queries."""
        tp_group, heads = self.tp_group, self._pool.kv_heads
        if heads >= tp_group.size:
            return sums
        everyone = sums.new_zeros(heads, sums.shape[1])
        everyone[tp_group.share(heads)] = sums
        tp_group.all_reduce(everyone)
        return everyone[tp_group.share(heads)]

    @on_every_rank
    def forget(self, key: int) -> None:
        self._sums.pop(key, None)
