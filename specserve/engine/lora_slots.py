"""Which LoRA adapter lies in which slot of the model."""

from typing import NamedTuple

from specserve.scheduler.sequence import Sequence


class _Slot(NamedTuple):
    number: int
    digest: bytes


class LoraSlots:
    def __init__(self, count: int = 0) -> None:
        self.count = count
        self._by_name: dict[str, _Slot] = {}  # the one that was used last comes last

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def touch(self, name: str) -> None:
        self._by_name[name] = self._by_name.pop(name)

    def apply(self, name: str | None, sequence: Sequence) -> None:
        """It will share cached KV only with sequences whose adapter has the same weights, whatever its name or slot."""
        if name is not None:
            sequence.lora_slot, digest = self._by_name[name]
            sequence.cache_salt += digest

    def assign(self, name: str, digest: str) -> int:
        """Returns the slot to load it into. If none is free, it takes that of the adapter that was used longest ago."""
        if name in self._by_name:
            number = self._by_name.pop(name).number
        elif len(self._by_name) < self.count:
            number = len(self._by_name) + 1
        else:
            number = self._by_name.pop(next(iter(self._by_name))).number
        self._by_name[name] = _Slot(number, bytes.fromhex(digest))
        return number
