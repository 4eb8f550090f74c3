"""Where in the pool of blocks each attention layer keeps its keys and values.

A block has room for its tokens in the layers that attend to everything. Where most layers have a sliding window, those
form groups of as many as fit into that room, and each group takes blocks of its own from the same pool.

The pool lies in slabs, each with a part of every block. If all layers cache the same width, a slab holds one layer of
each group. Otherwise there is one slab, and each group divides it in its own way.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import torch

from specserve.config.limits import Windows
from specserve.models.config import ModelConfig
from specserve_kernels.ops import CacheSpec


class Place(NamedTuple):
    group: int
    slab: int
    first: int  # of the slab's values for a token


class KvLayout(NamedTuple):
    slabs: list[int]  # for each, its values for a token
    places: list[Place]  # for each layer; one that borrows a cache has the place of its owner


def paged_windows(model_config: ModelConfig, ranks: int = 1) -> Windows | None:
    """None where too few layers would gain, or those that keep the whole sequence give a block too little room."""
    specs = model_config.cache_specs(torch.float32, ranks)
    full, sliding = _owners(specs, is_sliding=False), _owners(specs, is_sliding=True)
    if not 0 < len(full) <= len(sliding) or sum(full.values()) < max(sliding.values()):
        return None
    num_groups = max(place.group for place in lay_out(specs, is_paged=True).places)
    return Windows(max(spec.window or 0 for spec in specs), num_groups)


def lay_out(specs: Sequence[CacheSpec], is_paged: bool) -> KvLayout:
    """`is_paged` says whether the sliding layers form groups of their own."""
    full, sliding = _owners(specs, is_sliding=False), _owners(specs, is_sliding=True)
    runs = [full, sliding] if is_paged else [dict(sorted((full | sliding).items()))]
    slabs = list(runs[0].values())
    if is_paged and len({*slabs, *sliding.values()}) > 1:
        slabs = [sum(slabs)]
    places: dict[int, Place] = {}
    for first_group, widths in enumerate(runs):
        places.update(zip(widths, _fill(slabs, list(widths.values()), first_group), strict=True))
    return KvLayout(slabs, [places[owner_of(specs, layer)] for layer in range(len(specs))])


def owner_of(specs: Sequence[CacheSpec], layer: int) -> int:
    """The layer that writes the cache to which this one attends."""
    window = specs[layer].window
    return max(own for own in range(layer + 1) if specs[own].window == window and not specs[own].is_borrowed)


def _owners(specs: Sequence[CacheSpec], is_sliding: bool) -> dict[int, int]:
    """The layers of that kind with a cache of their own, and its width."""
    return {layer: spec.width for layer, spec in enumerate(specs) if spec.width and bool(spec.window) == is_sliding}


def _fill(slabs: Sequence[int], widths: Sequence[int], first_group: int) -> Iterator[Place]:
    """Puts each width after the last, or into the next slab, or into the next group."""
    rooms = (Place(group, slab, 0) for group in count(first_group) for slab in range(len(slabs)))
    place = next(rooms)
    for width in widths:
        if place.first + width > slabs[place.slab]:
            place = next(rooms)
        yield place
        place = place._replace(first=place.first + width)
