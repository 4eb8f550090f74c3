"""A model's KV memory, laid out as `kv_layout.py` says, and its way to the host and back."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from specserve.config.limits import Limits
from specserve.models.loaded import LoadedModel
from specserve.runner.kv_layout import lay_out, owner_of
from specserve_kernels.ops import KvCache
from specserve_kernels.recurrent_ops import StateCache


@dataclass
class _SavedBlocks:
    """A preempted request's memory, on the host."""

    kv: list[torch.Tensor]
    hidden_states: torch.Tensor | None
    state: torch.Tensor | None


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
        self._slabs = [*map(self._by_block, slabs)]
        self._hidden_states: torch.Tensor | None = None
        self._saved: dict[int, _SavedBlocks] = {}

    @property
    def own_layers(self) -> list[int]:
        """Those of `caches` that are not borrowed."""
        return sorted(set(self.owners))

    @property
    def block_bytes(self) -> int:
        return sum(memory.shape[1] for memory in (*self._slabs, self._hidden_states) if memory is not None)

    @property
    def state_bytes(self) -> int:
        return self.states.data[0].numel() if self.states else 0

    def set_hidden_states(self, rows: torch.Tensor | None) -> None:
        """They are swapped with their blocks. Those that were saved belong to another drafter, and are dropped."""
        self._hidden_states = None if rows is None else self._by_block(rows)
        for saved in self._saved.values():
            saved.hidden_states = None

    def touch(self, num_blocks: int) -> None:
        """Has the system back the first blocks with memory. They must hold nothing yet."""
        for slab in self._slabs:
            slab[:num_blocks].zero_()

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
        self._saved[key] = _SavedBlocks(
            [slab.index_select(0, index).cpu() for slab in self._slabs],
            None if self._hidden_states is None else self._hidden_states.index_select(0, index).cpu(),
            None if state_slot is None else self._state(state_slot).to("cpu", copy=True),
        )

    def swap_in(self, key: int, saved: Sequence[int], blocks: Sequence[int], state_slot: int | None = None) -> None:
        copies, index = self._saved.pop(key), torch.tensor(blocks, dtype=torch.int64, device=self._backend.device)
        for memory, copy in zip((*self._slabs, self._hidden_states), (*copies.kv, copies.hidden_states), strict=True):
            if memory is None:
                continue
            if copy is None:  # or the request would draft from the hidden states of the blocks' last user
                memory.index_fill_(0, index, 0)
            else:
                memory.index_copy_(0, index, copy[list(saved)].to(memory.device))
        if state_slot is not None:
            assert copies.state is not None
            self._state(state_slot).copy_(copies.state)

    def _by_block(self, memory: torch.Tensor) -> torch.Tensor:
        return memory.view(self.null_block + 1, -1).view(torch.uint8)

    def _state(self, slot: int) -> torch.Tensor:
        assert self.states
        return self.states.data[slot]
