"""A model's KV memory, laid out as `kv_layout.py` says, and its way to the host and back."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from specserve.config.limits import Limits
from specserve.models.loaded import LoadedModel
from specserve.runner.kv_layout import lay_out, owner_of
from specserve_kernels.ops import KvCache
from specserve_kernels.recurrent_ops import StateCache


class KvPool:
    def __init__(self, model: LoadedModel, limits: Limits) -> None:
        self._backend, self._block_size = model.backend, limits.block_size
        self.null_block = limits.num_blocks  # no request gets it, so a pass that is only timed can write there
        specs = model.model_config.cache_specs(model.kv_dtype, model.tp_group.size)
        widths, places = lay_out(specs, is_paged=model.windows is not None)
        backend, size = model.backend, limits.block_size
        slabs = [backend.kv_memory(width, model.kv_dtype, limits.num_blocks + 1, size) for width in widths]
        self.groups = [place.group for place in places]
        self.owners = [owner_of(specs, layer) for layer in range(len(specs))]
        self.caches: list[KvCache] = []
        for layer, (spec, place) in enumerate(zip(specs, places, strict=True)):
            if spec.is_borrowed:
                self.caches.append(replace(self.caches[self.owners[layer]], spec=spec))
                continue
            self.caches.append(backend.kv_cache_within(slabs[place.slab], place.first, spec, size))
            if model.kv_scales is not None:
                self.caches[layer].scales.copy_(model.kv_scales[layer])
        self.spare_state_slot = limits.num_states  # as the null block is
        self.states: StateCache | None = None
        if state_spec := model.model_config.state_spec(model.tp_group.size):
            sizes = limits.max_draft_tokens, limits.num_states + 1, len(model.model_config.recurrent_layers)
            self.states = model.backend.recurrent_ops.state_cache(state_spec, model.decoder.dtype, *sizes)
        self._by_block: list[torch.Tensor] = []
        self._saved: dict[int, list[torch.Tensor]] = {}
        for slab in slabs:
            self.swap_along(slab)

    @property
    def own_layers(self) -> list[int]:
        """Those of `caches` that are not borrowed."""
        return sorted(set(self.owners))

    @property
    def block_bytes(self) -> int:
        return sum(memory.shape[1] for memory in self._by_block)

    @property
    def state_bytes(self) -> int:
        return self.states.data[0].numel() if self.states else 0

    def swap_along(self, memory: torch.Tensor) -> None:
        """Adds memory that is laid out by block to what is swapped."""
        self._by_block.append(memory.view(self.null_block + 1, -1).view(torch.uint8))

    def slots(self, blocks: Sequence[int], places: torch.Tensor) -> torch.Tensor:
        size = self._block_size
        return torch.tensor(blocks, device=places.device)[places // size] * size + places % size

    def copy_layer(self, layer: int, sources: torch.Tensor, targets: torch.Tensor) -> None:
        """Copies slots, which may overlap: `sources` as [KV heads or 1, n] to `targets` as [n]."""
        cache, size = self.caches[layer], self._block_size
        if cache.spec.is_borrowed:  # its owner's copy moves it
            return
        heads = torch.arange(cache.spec.heads, device=sources.device)[:, None]
        for view in self._backend.kv_views(cache):
            bits = view.view(torch.uint8) if view.itemsize == 1 else view  # torch cannot index FP8
            bits[targets // size, heads, targets % size] = bits[sources // size, heads, sources % size]

    def copy_state(self, source: int, target: int) -> None:
        self._state(target).copy_(self._state(source))

    def swap_out(self, key: int, blocks: Sequence[int], state_slot: int | None = None) -> None:
        index = torch.tensor(blocks, device=self._backend.device)
        self._saved[key] = [memory.index_select(0, index).cpu() for memory in self._by_block]
        if state_slot is not None:
            self._saved[key].append(self._state(state_slot).to("cpu", copy=True))

    def swap_in(self, key: int, saved: Sequence[int], blocks: Sequence[int], state_slot: int | None = None) -> None:
        copies, index = self._saved.pop(key), torch.tensor(blocks, dtype=torch.int64, device=self._backend.device)
        for memory, copy in zip(self._by_block, copies, strict=False):
            memory.index_copy_(0, index, copy[list(saved)].to(memory.device))
        if state_slot is not None:
            self._state(state_slot).copy_(copies[-1])

    def _state(self, slot: int) -> torch.Tensor:
        assert self.states
        return self.states.data[slot]
