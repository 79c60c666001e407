"""Tracks who holds each block of the KV cache, or slot of recurrent state, and what the idle ones contain."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class BlockPool:
    """Hands out numbered blocks. Each is held by sequences, or idle with cached contents, or free."""

    def __init__(self, capacity: int, idle_limit: int) -> None:
        self.capacity = capacity
        self._idle_limit = idle_limit
        self._ref_counts: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}
        # Free blocks, in order of preference: those with memory behind them, those whose memory
        # was given back, and then the ones from `_untouched` on.
        self._resident: list[int] = []
        self._discarded: list[int] = []
        self._untouched = 0

    @property
    def num_held(self) -> int:
        return len(self._ref_counts)

    @property
    def num_cached(self) -> int:
        return len(self._idle)

    @property
    def num_free(self) -> int:
        return len(self._resident) + len(self._discarded) + self.capacity - self._untouched

    @property
    def num_resident(self) -> int:
        """Counts the blocks that have memory behind them."""
        return self._untouched - len(self._discarded)

    @property
    def num_available(self) -> int:
        return self.capacity - len(self._ref_counts)

    def allocate(self) -> int:
        if not self.num_free:
            self._evict()
        if spare := self._resident or self._discarded:
            block = spare.pop()
        else:
            block = self._untouched
            self._untouched += 1
        self._ref_counts[block] = 1
        return block

    def find(self, key: Hashable) -> int | None:
        return self._block_of.get(key)

    def block_of(self, key: Hashable) -> int:
        return self._block_of[key]

    def is_published(self, block: int) -> bool:
        return block in self._key_of

    def is_shared(self, block: int) -> bool:
        return self._ref_counts[block] > 1

    def is_held(self, block: int) -> bool:
        return block in self._ref_counts

    def share(self, block: int) -> None:
        """Adds a holder to a block that is held or idle."""
        self._idle.pop(block, None)
        self._ref_counts[block] = self._ref_counts.get(block, 0) + 1

    def publish(self, block: int, key: Hashable) -> None:
        """Offers a full block to the prefix cache, unless another has the same contents."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def withdraw(self, block: int) -> None:
        """Takes a block's contents out of the prefix cache."""
        if block in self._key_of:
            del self._block_of[self._key_of.pop(block)]
        if block in self._idle:
            del self._idle[block]
            self._resident.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a prefix's end is worth nothing without its start, so it should be evicted sooner.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._resident.append(block)
        while len(self._idle) > self._idle_limit:
            self._evict()

    def forget_contents(self) -> None:
        """Empties the prefix cache. Blocks that are held stay with their holders."""
        self._resident += self._idle
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()

    def evict_idle(self, keep: int) -> list[int]:
        """Returns the free blocks, beyond `keep` of them, whose memory the caller must give back to the system."""
        surplus = self._resident[keep:]
        del self._resident[keep:]
        self._discarded += surplus
        return surplus

    def shrink(self, count: int) -> list[int]:
        """Returns up to `count` blocks that nothing holds, whose memory the caller must give back to the system."""
        while len(self._resident) < count and self._idle:
            self._evict()
        return self.evict_idle(max(len(self._resident) - count, 0))

    def _evict(self) -> None:
        self.withdraw(next(iter(self._idle)))
