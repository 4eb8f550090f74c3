"""Reference-counted KV blocks, and the prefix cache over them."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is free, held by one or more sequences, or cached: held by none, but worth keeping."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        # A stack, so that memory once touched is reused before more is.
        self._free = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._holders: dict[int, int] = {}
        self._block_of_digest: dict[bytes, int] = {}
        self._digest_of_block: dict[int, bytes] = {}
        # The draft model's KV lives under the same block numbers, but an idle drafter leaves gaps.
        self.filled_by_drafter: set[int] = set()

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._cached)

    def allocate(self) -> int:
        if self._free:
            block = self._free.pop()
        else:
            block, _ = self._cached.popitem(last=False)
            del self._block_of_digest[self._digest_of_block.pop(block)]
        self._holders[block] = 1
        self.filled_by_drafter.discard(block)
        return block

    def share(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            self._cached.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix outlives its continuations, which are useless without it.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block] == 0:
                del self._holders[block]
                if block in self._digest_of_block:
                    self._cached[block] = None
                else:
                    self._free.append(block)

    def publish(self, block: int, digest: bytes) -> None:
        """Offers a full block of committed, computed tokens to later sequences."""
        if digest not in self._block_of_digest:
            self._block_of_digest[digest] = block
            self._digest_of_block[block] = digest

    def find_prefix(self, digests: Iterable[bytes]) -> list[int]:
        blocks = []
        for digest in digests:
            if digest not in self._block_of_digest:
                break
            blocks.append(self._block_of_digest[digest])
        return blocks

    def count_cached(self, blocks: Iterable[int]) -> int:
        return sum(block in self._cached for block in blocks)

    def forget_prefixes(self) -> None:
        self._free += self._cached
        self._cached.clear()
        self._block_of_digest.clear()
        self._digest_of_block.clear()
