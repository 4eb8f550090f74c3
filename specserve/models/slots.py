"""Slots of the KV pool: which ones a step's rows have, and lists of them to copy."""

from collections.abc import Sequence
from typing import NamedTuple

from specserve_kernels.batch import Index, Span


def slots_of(spans: Sequence[Span], block_size: int) -> list[int]:
    return [
        span.blocks[place // block_size] * block_size + place % block_size for span in spans for place in span.places
    ]


class SlotCopies(NamedTuple):
    sources: Index
    targets: Index

    def set(self, pairs: Sequence[tuple[int, int]]) -> None:
        self.sources.set([source for source, _ in pairs])
        self.targets.set([target for _, target in pairs])
