"""Reference-counted KV blocks, and the prefix cache over them."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is free, held by one or more sequences, or cached: held by none, but worth keeping.

    It may take further pages of the pool for the sliding layers. Those are held, cached and freed like a block of
    their own, under the key `~block`, and a sequence lets go of them once the block is behind its window.
    All counts are in pages.
    """

    def __init__(self, num_blocks: int, pages_per_window: int = 0, blocks_in_window: int = 0) -> None:
        self.num_blocks, self.pages_per_block = num_blocks, 1 + pages_per_window
        self._blocks_in_window = blocks_in_window
        # A stack, so that memory once touched is reused before more is.
        self._free = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self.num_cached = 0
        self._holders = Counter[int]()
        self._block_of_digest: dict[bytes, int] = {}
        self._digest_of_block: dict[int, bytes] = {}
        # An entry outlives its pages, because the blocks of a tree are given back before their step runs.
        self.window_pages: dict[int, list[int]] = {}
        # The draft model's KV lives under the same block numbers, but an idle drafter leaves gaps.
        self.filled_by_drafter: set[int] = set()

    @property
    def num_free(self) -> int:
        return len(self._free)

    @property
    def num_available(self) -> int:
        return len(self._free) + self.num_cached

    def has_room(self, blocks: int = 1) -> bool:
        return blocks * self.pages_per_block <= self.num_available

    def allocate(self) -> int:
        while len(self._free) < self.pages_per_block:
            self._drop(next(iter(self._cached)))
        block = self._free.pop()
        self._holders[block] = 1
        if self.pages_per_block > 1:
            self.window_pages[block] = [self._free.pop() for _ in range(1, self.pages_per_block)]
            self._holders[~block] = 1
        self.filled_by_drafter.discard(block)
        return block

    def share(self, blocks: Sequence[int], behind: int = 0) -> None:
        """Without the windows of the first `behind`."""
        for key in self._keys(blocks, behind):
            self._uncache(key)
            self._holders[key] += 1

    def release(self, blocks: Sequence[int], behind: int = 0) -> None:
        # Backwards, so that a prefix outlives its continuations, which are useless without it.
        self._let_go(reversed(self._keys(blocks, behind)))

    def release_windows(self, blocks: Iterable[int]) -> None:
        self._let_go(~block for block in blocks)

    def publish(self, block: int, digest: bytes) -> None:
        """Offers a full block of committed, computed tokens to later sequences."""
        older = self._block_of_digest.get(digest)
        if older is not None:
            if self._has_window(older):
                return
            if older in self._cached:
                self._drop(older)
            else:
                del self._digest_of_block[older]
        self._block_of_digest[digest], self._digest_of_block[block] = block, digest

    def find_prefix(self, digests: Iterable[bytes]) -> list[int]:
        """The longest that is there, with the windows that its next token will see."""
        blocks: list[int] = []
        usable = with_windows = 0
        for digest in digests:
            if (block := self._block_of_digest.get(digest)) is None:
                break
            blocks.append(block)
            with_windows = (with_windows + 1) * self._has_window(block)
            if with_windows >= min(len(blocks), self._blocks_in_window):
                usable = len(blocks)
        return blocks[:usable]

    def count_cached(self, blocks: Iterable[int]) -> int:
        return sum(block in self._cached for block in blocks)

    def count_held_alone(self, blocks: Iterable[int]) -> int:
        return sum(self._holders[block] == 1 for block in blocks)

    def forget_prefixes(self) -> None:
        while self._cached:
            self._drop(next(iter(self._cached)))
        self._block_of_digest.clear()
        self._digest_of_block.clear()

    def _keys(self, blocks: Sequence[int], behind: int) -> Sequence[int]:
        if self.pages_per_block == 1:
            return blocks
        return [*blocks[:behind], *(key for block in blocks[behind:] for key in (block, ~block))]

    def _pages(self, key: int) -> list[int]:
        return self.window_pages[~key] if key < 0 else [key]

    def _has_window(self, block: int) -> bool:
        return self.pages_per_block == 1 or ~block in self._holders or ~block in self._cached

    def _let_go(self, keys: Iterable[int]) -> None:
        for key in keys:
            self._holders[key] -= 1
            if self._holders[key] == 0:
                del self._holders[key]
                if max(key, ~key) in self._digest_of_block:
                    self._cached[key] = None
                    self.num_cached += len(self._pages(key))
                else:
                    self._free += self._pages(key)

    def _uncache(self, key: int) -> None:
        if key in self._cached:
            del self._cached[key]
            self.num_cached -= len(self._pages(key))

    def _drop(self, key: int) -> None:
        """Frees what is cached. A block takes its window along."""
        self._uncache(key)
        self._free += self._pages(key)
        if key >= 0:
            del self._block_of_digest[self._digest_of_block.pop(key)]
            if ~key in self._cached:
                self._drop(~key)
