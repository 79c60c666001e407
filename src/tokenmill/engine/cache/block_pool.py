"""Who holds which blocks of the KV cache, or slots of recurrent state, and what the idle ones still contain."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence


class BlockPool:
    """Each block is held by sequences, or idle with reusable contents, or free."""

    def __init__(self, capacity: int, idle_limit: int) -> None:
        self.capacity = capacity
        self._idle_limit = idle_limit
        self._holders: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._block_of: dict[Hashable, int] = {}
        self._key_of: dict[int, Hashable] = {}
        # Free blocks, in order of preference: those with memory behind them, those whose memory
        # was given back, and then the ones from `_untouched` on.
        self._warm: list[int] = []
        self._cold: list[int] = []
        self._untouched = 0

    @property
    def num_held(self) -> int:
        return len(self._holders)

    @property
    def num_cached(self) -> int:
        return len(self._idle)

    @property
    def num_free(self) -> int:
        return len(self._warm) + len(self._cold) + self.capacity - self._untouched

    @property
    def num_available(self) -> int:
        return self.capacity - len(self._holders)

    def allocate(self) -> int:
        if not self.num_free:
            self._evict()
        if spare := self._warm or self._cold:
            block = spare.pop()
        else:
            block = self._untouched
            self._untouched += 1
        self._holders[block] = 1
        return block

    def find(self, key: Hashable) -> int | None:
        return self._block_of.get(key)

    def block_of(self, key: Hashable) -> int:
        return self._block_of[key]

    def is_published(self, block: int) -> bool:
        return block in self._key_of

    def is_shared(self, block: int) -> bool:
        return self._holders[block] > 1

    def is_held(self, block: int) -> bool:
        return block in self._holders

    def share(self, block: int) -> None:
        self._idle.pop(block, None)
        self._holders[block] = self._holders.get(block, 0) + 1

    def publish(self, block: int, key: Hashable) -> None:
        """Offer a full block for reuse, unless another has the same contents."""
        if self._block_of.setdefault(key, block) == block:
            self._key_of[block] = key

    def withdraw(self, block: int) -> None:
        """Stop offering its contents."""
        if block in self._key_of:
            del self._block_of[self._key_of.pop(block)]
        if block in self._idle:
            del self._idle[block]
            self._warm.append(block)

    def release(self, blocks: Sequence[int]) -> None:
        # Last first: a prefix's end is worth nothing without its start, so it should be evicted sooner.
        for block in reversed(blocks):
            self._holders[block] -= 1
            if self._holders[block]:
                continue
            del self._holders[block]
            if block in self._key_of:
                self._idle[block] = None
            else:
                self._warm.append(block)
        while len(self._idle) > self._idle_limit:
            self._evict()

    def forget_contents(self) -> None:
        self._warm += self._idle
        self._idle.clear()
        self._block_of.clear()
        self._key_of.clear()

    def evict_idle(self, keep: int) -> list[int]:
        """Return the free blocks, beyond `keep` of them, whose memory the caller will give back."""
        surplus = self._warm[keep:]
        del self._warm[keep:]
        self._cold += surplus
        return surplus

    def _evict(self) -> None:
        self.withdraw(next(iter(self._idle)))
