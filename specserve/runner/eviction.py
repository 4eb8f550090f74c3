"""Chooses the tokens that a compressed request keeps, for each layer and KV head, and moves them together.

Attention is measured by running committed tokens again, which writes the same keys and values. So no draft counts, and
since the sums are integers, nothing about the batch does.
"""

import torch

from specserve.config.limits import SINK_TOKENS, Compression
from specserve.kv_cache.ops import Evict, MeasureAttention
from specserve.runner.kv_pool import KvPool
from specserve.runner.model_runner import ModelRunner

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


def first_and_latest_slots(pool: KvPool, op: Evict, budget: int, device: torch.device) -> tuple[torch.Tensor, ...]:
    """Sources as [1, budget] and targets. Whatever serves only a drafter changes no output, and is cut this way."""
    sources = pool.slots(op.old_blocks, first_and_latest(op.num_tokens, budget, device))
    return sources, pool.slots(op.new_blocks, torch.arange(budget, device=device))


class Evictor:
    """Sliding layers in a group of their own are bounded by their window, and are left alone."""

    def __init__(self, runner: ModelRunner, compression: Compression, sums: dict[int, torch.Tensor]) -> None:
        """It keeps in `sums` the attention that each request's keys have had so far, on the host."""
        self._runner, self._compression, pool = runner, compression, runner.pool
        self._layers = [layer for layer in pool.own_layers if pool.groups[layer] == 0]
        self._heads = heads = [pool.caches[layer].spec.heads for layer in self._layers]
        self._totals = torch.empty(sum(heads), runner.max_positions, dtype=torch.int64, device=runner.backend.device)
        # The attention of a layer that borrows a cache counts towards its owner's keys.
        by_layer = dict(zip(self._layers, self._totals.split(heads), strict=True))
        numbers = runner.model.model_config.attention_layers
        by_number = {number: by_layer.get(owner) for number, owner in zip(numbers, pool.owners, strict=True)}
        self._measure = runner.capture_forward(
            [by_number.get(number) for number in range(len(runner.model.decoder.layers))]
        )
        self._sums = sums

    def measure(self, op: MeasureAttention) -> None:
        """The tokens must be cached, and none may be older than the last eviction."""
        first_place, chunk = op.start - op.num_evicted, self._runner.batch.max_num_tokens
        totals = self._totals[..., : first_place + len(op.tokens)].zero_()
        if op.key in self._sums:
            totals[..., :first_place] = self._sums[op.key]
        for first in range(0, len(op.tokens), chunk):
            self._runner.load_tokens(
                op.tokens[first : first + chunk], op.start + first, op.block_tables, 0, op.num_evicted, op.lora_slot
            )
            self._measure()
        self._sums[op.key] = totals.to("cpu", copy=True)

    def evict(self, op: Evict) -> None:
        pool, compression, device, length = self._runner.pool, self._compression, self._totals.device, op.num_tokens
        budget, sums, kept_sums = compression.budget, self._sums.pop(op.key, None), []
        slots = pool.slots(op.old_blocks, torch.arange(length, device=device))
        targets = pool.slots(op.new_blocks, torch.arange(budget, device=device))
        by_layer = None if sums is None else sums.split(self._heads)
        for number, layer in enumerate(self._layers):
            spec = pool.caches[layer].spec
            if spec.window and spec.window <= budget:  # it then loses nothing
                kept = torch.arange(length - budget, length, device=device)[None]
            elif by_layer is None:
                kept = first_and_latest(length, budget, device)
            else:
                kept = choose(self._from_all_ranks(layer, by_layer[number].to(device)), compression)
            pool.copy_layer(layer, slots[kept], targets)
            if by_layer is not None and compression.accumulates:
                kept_sums.append(by_layer[number].gather(1, kept.cpu().expand(spec.heads, -1)))
        if kept_sums:
            self._sums[op.key] = torch.cat(kept_sums)

    def _from_all_ranks(self, layer: int, sums: torch.Tensor) -> torch.Tensor:
        """Ranks that hold the same KV head have each seen only their own queries."""
        model = self._runner.model
        tp_group, heads = model.tp_group, list(model.model_config.attention_layers.values())[layer].kv_heads
        if heads >= tp_group.size:
            return sums
        by_head = tp_group.collectives.stack(sums.contiguous()).view(heads, -1, sums.shape[1]).sum(dim=1)
        return by_head[tp_group.share(heads)]

    def forget(self, key: int) -> None:
        self._sums.pop(key, None)
