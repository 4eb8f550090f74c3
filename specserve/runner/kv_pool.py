"""A model's KV memory: which of it each layer uses, and its way to the host and back.

A block holds its tokens for as many layers as attend to everything. Where most layers have a sliding window, those are
cut into groups of that many, and each group takes blocks of its own from the same pool.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from specserve.config.limits import Limits, Windows
from specserve.models.config import ModelConfig
from specserve.models.loaded import LoadedModel
from specserve_kernels.recurrent_ops import StateCache


def paged_windows(model_config: ModelConfig) -> Windows | None:
    """None where too few layers would gain, or none keeps the whole sequence and so the block's identity."""
    full, sliding = model_config.windows.count(None), [window for window in model_config.windows if window]
    return Windows(max(sliding), -(-len(sliding) // full)) if 0 < full <= len(sliding) else None


def _places(model: LoadedModel) -> list[tuple[int, int]]:
    """For each attention layer: its group, and its place within that group's blocks."""
    windows = [mixer.window for mixer in model.model_config.attention_layers.values()]
    if model.windows is None:
        return [(0, layer) for layer in range(len(windows))]
    order = sorted(range(len(windows)), key=lambda layer: windows[layer] is not None)
    return [divmod(order.index(layer), windows.count(None)) for layer in range(len(windows))]


class KvPool:
    def __init__(self, model: LoadedModel, limits: Limits) -> None:
        self._backend, self._block_size = model.backend, limits.block_size
        self.null_block = limits.num_blocks  # no request gets it, so a pass that is only timed can write there
        specs, places = model.model_config.cache_specs(model.kv_dtype, model.tp_group.size), _places(model)
        memory = {
            place: model.backend.kv_cache(spec, limits.num_blocks + 1, limits.block_size)
            for spec, (group, place) in zip(specs, places, strict=True)
            if group == 0
        }
        self.groups = [group for group, _ in places]
        self.caches = [
            replace(memory[place], spec=spec, scales=memory[place].scales.clone())
            for spec, (_, place) in zip(specs, places, strict=True)
        ]
        if model.kv_scales is not None:
            for cache, scales in zip(self.caches, model.kv_scales, strict=True):
                cache.scales.copy_(scales)
        self.spare_state_slot = limits.num_states  # likewise
        self.states: StateCache | None = None
        if state_spec := model.model_config.state_spec(model.tp_group.size):
            sizes = limits.max_draft_tokens, limits.num_states + 1, len(model.model_config.recurrent_layers)
            self.states = model.backend.recurrent_ops.state_cache(state_spec, model.decoder.dtype, *sizes)
        self._by_block: list[torch.Tensor] = []
        self._saved: dict[int, list[torch.Tensor]] = {}
        for cache in memory.values():
            self.swap_along(cache.data)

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
