"""Reference-counted KV blocks, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Iterable, Reversible

BlockKey = tuple[int, bytes]  # a KV cache group, and the hash of all tokens up to the block's end


class BlockPool:
    """A block is free, held by one or more requests, or cached: held by none, but worth keeping."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # A stack, so that memory once touched is reused before more is.
        self._free = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._ref_counts = [0] * num_blocks
        self._block_of_key: dict[BlockKey, int] = {}
        self._key_of_block: dict[int, BlockKey] = {}

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._cached)

    def allocate(self) -> int:
        if not self._free:
            self._evict_oldest()
        block = self._free.pop()
        self._ref_counts[block] = 1
        return block

    def share(self, block: int) -> None:
        self._cached.pop(block, None)
        self._ref_counts[block] += 1

    def release(self, blocks: Reversible[int]) -> None:
        # Backwards, so that a prefix outlives its continuations, which are useless without it.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block] > 0:
                continue
            if block in self._key_of_block:
                self._cached[block] = None
            else:
                self._free.append(block)

    def publish(self, block: int, key: BlockKey) -> None:
        """Offers a full block of committed, computed tokens to later requests."""
        if key not in self._block_of_key:
            self._block_of_key[key] = block
            self._key_of_block[block] = key

    def find(self, key: BlockKey) -> int | None:
        return self._block_of_key.get(key)

    def count_held(self, blocks: Iterable[int]) -> int:
        return sum(self._ref_counts[block] > 0 for block in blocks)

    def count_held_alone(self, blocks: Iterable[int]) -> int:
        return sum(self._ref_counts[block] == 1 for block in blocks)

    def reset_prefix_cache(self) -> None:
        while self._cached:
            self._evict_oldest()
        self._block_of_key.clear()
        self._key_of_block.clear()

    def _evict_oldest(self) -> None:
        block, _ = self._cached.popitem(last=False)
        del self._block_of_key[self._key_of_block.pop(block)]
        self._free.append(block)
