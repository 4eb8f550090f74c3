"""The slots of recurrent state, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class StatePool:
    """A slot is free, held by one request, or a snapshot. No request holds a snapshot: it goes on from a copy."""

    def __init__(self, num_slots: int) -> None:
        # A stack, so that memory once touched is reused before more is.
        self._free = list(reversed(range(num_slots)))
        self._snapshots: OrderedDict[int, list[bytes]] = OrderedDict()  # least recently used first
        self._slot_of_hash: dict[bytes, int] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._snapshots)

    def allocate(self) -> int:
        if not self._free:
            self._evict_oldest()
        return self._free.pop()

    def release(self, slot: int, hashes: Sequence[bytes]) -> None:
        """The slot stays as a snapshot for those of these prefixes that have none."""
        self.touch(hashes)
        if new := [digest for digest in hashes if digest not in self._slot_of_hash]:
            self._snapshots[slot] = new
            self._slot_of_hash |= dict.fromkeys(new, slot)
        else:
            self._free.append(slot)

    def find(self, digest: bytes) -> int | None:
        return self._slot_of_hash.get(digest)

    def touch(self, hashes: Iterable[bytes]) -> None:
        for digest in hashes:
            if (slot := self.find(digest)) is not None:
                self._snapshots.move_to_end(slot)

    def reset_prefix_cache(self) -> None:
        while self._snapshots:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        slot, hashes = self._snapshots.popitem(last=False)
        for digest in hashes:
            del self._slot_of_hash[digest]
        self._free.append(slot)
