"""A model's keys and values: which memory each layer uses, and their way to the host and back.

A page holds a block of tokens for as many layers as attend to everything. Where most layers have a sliding window,
those are cut into groups of that many, and each group has a further page for the block, which can be freed by itself.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from specserve.config.limits import Limits, Windows
from specserve.distributed.tp_group import Replicated, on_every_rank
from specserve.models.config import ModelConfig
from specserve.models.loaded import LoadedModel
from specserve.models.slots import SlotCopies
from specserve_kernels.batch import Batch, Span

Pairs = Sequence[tuple[int, int]]


class Table(NamedTuple):
    """Where one group of layers finds a step's rows."""

    batch: Batch
    copies: SlotCopies


def paged_windows(shape: ModelConfig) -> Windows | None:
    """None where too few layers would gain, or none keeps the whole sequence and so the block's identity."""
    full, sliding = shape.windows.count(None), [window for window in shape.windows if window]
    return Windows(max(sliding), -(-len(sliding) // full)) if 0 < full <= len(sliding) else None


def _places(model: LoadedModel) -> list[tuple[int, int]]:
    """For each layer: its group, and its place within that group's pages."""
    windows = model.shape.windows
    if model.windows is None:
        return [(0, layer) for layer in range(len(windows))]
    order = sorted(range(len(windows)), key=lambda layer: windows[layer] is not None)
    return [divmod(order.index(layer), windows.count(None)) for layer in range(len(windows))]


class KvPool(Replicated):
    def __init__(self, model: LoadedModel, limits: Limits) -> None:
        super().__init__(model.tp_group)
        self._backend, self._windows, self._block_size = model.backend, model.windows, limits.block_size
        self._window_groups = range(model.windows.pages if model.windows else 0)
        specs, places = model.shape.cache_specs(model.kv_dtype, model.tp_group.size), _places(model)
        memory = {
            place: model.backend.kv_cache(spec, limits.num_blocks, limits.block_size)
            for spec, (group, place) in zip(specs, places, strict=True)
            if group == 0
        }
        self.kv_heads = model.shape.kv_heads  # on all ranks together
        self.groups = [group for group, _ in places]
        self.caches = [
            replace(memory[place], spec=spec, scales=memory[place].scales.clone())
            for spec, (_, place) in zip(specs, places, strict=True)
        ]
        if model.kv_scales is not None:
            for cache, scales in zip(self.caches, model.kv_scales, strict=True):
                cache.scales.copy_(scales)
        self.window_pages: Mapping[int, Sequence[int]] = {}  # of each block; the scheduler's, once there is one
        self._paged = [cache.data.view(limits.num_blocks, -1).view(torch.uint8) for cache in memory.values()]
        self._saved: dict[int, list[torch.Tensor]] = {}

    @property
    def block_bytes(self) -> int:
        return sum(pages.shape[1] for pages in self._paged)

    def swap_along(self, rows: torch.Tensor) -> None:
        """Adds a tensor with a row for each slot to what is saved and restored."""
        self._paged.append(rows.view(len(self._paged[0]), -1).view(torch.uint8))

    def spans_by_group(self, spans: Sequence[Span]) -> list[Sequence[Span]]:
        return [spans, *([self._in_window_pages(span, page) for span in spans] for page in self._window_groups)]

    def pairs_by_group(self, pairs: Pairs) -> list[Pairs]:
        return [pairs, *(self._window_pairs(pairs, page) for page in self._window_groups)]

    def _pages(self, blocks: Iterable[int], page: int) -> list[int]:
        pages = self.window_pages
        return [pages[block][page] if block in pages else 0 for block in blocks]  # a warm-up has none

    def _window_pairs(self, pairs: Pairs, page: int) -> Pairs:
        size, slots = self._block_size, [slot for pair in pairs for slot in pair]
        pages = self._pages((slot // size for slot in slots), page)
        slots = [own * size + slot % size for own, slot in zip(pages, slots, strict=True)]
        return list(zip(slots[::2], slots[1::2], strict=True))

    def _in_window_pages(self, span: Span, page: int) -> Span:
        assert self._windows
        behind = self._windows.blocks_behind(span.start, self._block_size)
        blocks = [0] * behind + self._pages(span.blocks[behind:], page)
        return Span(
            span.tokens, span.start, blocks, span.num_outputs, span.copies and self._window_pairs(span.copies, page)
        )

    def slots(self, blocks: Sequence[int], places: torch.Tensor) -> torch.Tensor:
        size = self._block_size
        return torch.tensor(blocks, device=places.device)[places // size] * size + places % size

    def carry(self, layer: int, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """Copies slots, which may overlap: `sources` as [KV heads or 1, n] to `targets` as [n]."""
        cache, size = self.caches[layer], self._block_size
        heads = torch.arange(cache.spec.heads, device=sources.device)[:, None]
        for view in self._backend.kv_views(cache):
            bits = view.view(torch.uint8) if view.itemsize == 1 else view  # torch cannot index FP8
            bits[targets // size, heads, targets % size] = bits[sources // size, heads, sources % size]

    @on_every_rank
    def save(self, key: int, blocks: Sequence[int]) -> None:
        index = torch.tensor(blocks, device=self._backend.device)
        self._saved[key] = [pages.index_select(0, index).cpu() for pages in self._paged]

    @on_every_rank
    def restore(self, key: int, first: int, blocks: Sequence[int]) -> None:
        """Fills the blocks with the saved ones from `first` on."""
        index = torch.tensor(blocks, device=self._backend.device)
        for pages, copy in zip(self._paged, self._saved[key], strict=True):
            pages.index_copy_(0, index, copy[first : first + len(blocks)].to(pages.device))

    @on_every_rank
    def discard(self, key: int) -> None:
        del self._saved[key]
