"""Manages all that is cached for sequences: KV blocks and, for a hybrid model, recurrent states."""

from collections.abc import Container, Iterable
from typing import TYPE_CHECKING, NamedTuple

from tokenmill.arithmetic import ceil_div
from tokenmill.engine.cache.block_pool import BlockPool
from tokenmill.engine.cache.block_tables import BlockTables
from tokenmill.engine.cache.memory_budget import Allowance, Claim, Usage
from tokenmill.engine.cache.state_slots import StateSlots
from tokenmill.engine.sequence import CacheKey, Sequence

if TYPE_CHECKING:
    from tokenmill.engine.cache.disk.tier import DiskTier

_SPARE_SLOTS = 3  # what one sequence goes through


class Needs(NamedTuple):
    """Counts blocks and state slots."""

    blocks: int = 0
    slots: int = 0

    def plus(self, other: "Needs") -> "Needs":
        return Needs(self.blocks + other.blocks, self.slots + other.slots)

    def minus(self, other: "Needs") -> "Needs":
        return Needs(self.blocks - other.blocks, self.slots - other.slots)

    @classmethod
    def total(cls, parts: Iterable["Needs"]) -> "Needs":
        return cls(*map(sum, zip(*parts, strict=True)))


NOTHING = Needs()


class KVCacheManager:
    """Gives the scheduler one interface to the block tables, the state slots, the prefix cache and the budget."""

    def __init__(
        self, blocks: BlockTables, states: StateSlots | None, *, prefix_caching: bool, claim: Claim | None = None
    ) -> None:
        self.blocks = blocks
        self.states = states
        self.claim = claim  # in the process's budget, unless the cache is on a GPU or in ranks
        self.disk: DiskTier | None = None
        self._parts: list[BlockTables | StateSlots] = [blocks, states] if states else [blocks]
        self._prefix_caching = prefix_caching
        self._allowance = Allowance()
        self._most_wanted_bytes = 0  # since the allowance was last renewed
        self._first: Sequence | None = None
        self._block_bytes, self._slot_bytes = blocks.footprint.padded_block_bytes, blocks.footprint.state_bytes
        self._step_blocks, self._token_blocks = blocks.blocks_for(blocks.max_step_tokens), blocks.blocks_for(1)

    @property
    def token_capacity(self) -> int:
        footprint = self.blocks.footprint
        return self.blocks.pool.capacity * footprint.block_size // len(footprint.windows)

    def could_hold(self, num_tokens: int) -> bool:
        """Returns whether this many tokens fit, in any number of sequences. Recurrent states limit that number."""
        footprint = self.blocks.footprint
        size = self._bytes_of(ceil_div(num_tokens, footprint.block_size) * len(footprint.windows), 0)
        return not self.states and num_tokens <= self.token_capacity and size <= self._allowance.held

    def register(self, sequence: Sequence) -> None:
        """Makes a request's choices share their prompt with each other alone, if prefix caching is off."""
        if not self._prefix_caching and sequence.sibling_salt:
            sequence.salt = sequence.sibling_salt

    def cached_length(self, sequence: Sequence) -> int:
        return self._longest(sequence, self._cached_lengths(sequence))

    def has_room(self, needs: Needs) -> bool:
        """Returns whether the pools and the process's budget can give this much more."""
        if needs.blocks > self.blocks.pool.num_available or (
            self.states and needs.slots > self.states.pool.num_available
        ):
            return False
        wanted_bytes = self._held_bytes + self._bytes_of(*needs)
        self._most_wanted_bytes = max(self._most_wanted_bytes, wanted_bytes)
        return wanted_bytes <= self._allowance.held

    def has_spare_room(self, needs: Needs) -> bool:
        """Returns whether there is room for this much more that no snapshot of a recurrent state must make way for."""
        return not (self.states and needs.slots > self.states.pool.num_free) and self.has_room(needs)

    def try_start(self, sequence: Sequence, promised: Needs = NOTHING) -> bool:
        """Gives a sequence its cached prefix if the rest fits beside what is `promised`, and returns whether it did."""
        lengths = self._cached_lengths(sequence)
        cached = self._longest(sequence, lengths)
        if self.states and self.states.awaits_snapshot(sequence, cached, lengths):
            return False
        slots = (2 if cached else 1) if self.states else 0  # the snapshot that it starts from takes one
        if not self.has_room(promised.plus(Needs(self.blocks.needed_to_start(sequence, cached), slots))):
            return False
        self._start(sequence, cached, lengths[-1])
        if self.disk:
            self.disk.start(sequence)
        return True

    def restart(self, sequence: Sequence, branch: int) -> None:
        """Gives a sequence that has taken no step what is cached by now. Earlier prompts had `branch` of its tokens."""
        lengths = self._cached_lengths(sequence)
        self._start(sequence, self._longest(sequence, lengths), max(branch, lengths[-1]))

    def longest_prefix(self, sequence: Sequence, on_disk: Container[object]) -> tuple[int, int]:
        """Returns how far the sequence could start from memory and disk together, and how far its blocks alone go."""
        lengths = self.blocks.cached_lengths(sequence, on_disk)
        return self._longest(sequence, lengths, on_disk), lengths[-1]

    def keys_of(self, sequence: Sequence, length: int) -> list[CacheKey]:
        """Returns the keys of all that the sequence needs to start after this many tokens."""
        snapshot = [sequence.cache_key(length, self.blocks.footprint.block_size)] if self.states and length else []
        return self.blocks.keys_of(sequence, length) + snapshot

    def pool_of(self, key: CacheKey) -> BlockPool:
        return self.states.pool if self.states and key.table is None else self.blocks.pool

    def needs(self, sequence: Sequence, end: int) -> Needs:
        """Returns what computing a running sequence up to `end` would take."""
        slots = self.states.needed_to_advance(sequence, end) if self.states else 0
        return Needs(self.blocks.needed_to_advance(sequence, end), slots)

    def can_advance(self, sequence: Sequence, end: int) -> bool:
        needs = self.needs(sequence, end)
        return needs == NOTHING or self.has_room(needs)

    def advance(self, sequence: Sequence, end: int, promised: Needs = NOTHING) -> list[tuple[int, int]]:
        """Makes room for the tokens up to `end`, and returns where the step reads and writes recurrent states."""
        marks = self.states.advance(sequence, end, promised.slots) if self.states else []
        self.blocks.advance(sequence, end)
        sequence.num_computed = end
        self._publish(sequence)
        return marks

    def settle(self, sequence: Sequence) -> None:
        """Frees what no later token needs. It runs between steps."""
        self.blocks.trim(sequence)
        if self.states:
            self.states.settle(sequence)

    def roll_back(self, sequence: Sequence, length: int) -> None:
        """Forgets the work on the drafted tokens from `length` on, as if they had never run."""
        sequence.num_computed = min(sequence.num_computed, length)
        for part in self._parts:
            part.roll_back(sequence)
        self._publish(sequence)

    def withdraw(self, sequence: Sequence, length: int) -> None:
        """Takes back the work from `length` on, which was scheduled but never done, from the prefix cache too."""
        self.blocks.withdraw(sequence, length)
        self.roll_back(sequence, length)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Makes the child share all that has been computed for the parent. It runs between steps."""
        self.settle(parent)
        child.num_computed = parent.num_computed
        for part in self._parts:
            part.fork(parent, child)

    def release(self, sequence: Sequence) -> None:
        self.settle(sequence)
        if self.disk:
            self.disk.release(sequence)
        for part in self._parts:
            part.release(sequence)
        sequence.num_computed = 0

    def forget_contents(self) -> None:
        for part in self._parts:
            part.pool.forget_contents()

    def evict_idle(self, spare_blocks: int) -> tuple[list[int], list[int]]:
        """Returns the free blocks and slots, beyond a few spares, whose memory the caller must give back."""
        slots = self.states.pool.evict_idle(_SPARE_SLOTS) if self.states else []
        return self.blocks.pool.evict_idle(spare_blocks), slots

    def renew_budget(self, first: Sequence | None, num_running: int) -> None:
        """Asks the budget for the next step's memory. `first` is the sequence that must be able to go on."""
        if not (self.claim and self.claim.context_bytes):
            return
        wanted = least = 0
        if first:
            # Asking a step ahead lets other models give up their cached blocks before anything here is preempted.
            ahead = self._step_blocks + self._token_blocks * num_running
            wanted = max(self._most_wanted_bytes, self._held_bytes) + self._bytes_of(ahead, 1)
            least = self._bytes_of(self.blocks.blocks_for(first.num_tokens), 2 + len(first.lookahead))
        usage = Usage(self._resident_bytes, wanted, least)
        self._allowance = self.claim.renew(usage, is_new_sequence=first is not self._first)
        self._first, self._most_wanted_bytes = first, 0

    def evict_over_budget(self) -> tuple[list[int], list[int]]:
        """Returns the blocks and slots whose memory the caller must give back, for other models or for requests."""
        blocks: list[int] = []
        slots: list[int] = []
        if not self.claim:
            return blocks, slots
        resident = self._resident_bytes
        if (excess := resident - self._allowance.resident) > 0:
            blocks = self.blocks.pool.shrink(ceil_div(int(excess), self._block_bytes))
            excess -= len(blocks) * self._block_bytes
            if self.states and excess > 0:
                slots = self.states.pool.shrink(ceil_div(int(excess), self._slot_bytes))
            resident = self._resident_bytes
        self.claim.note_resident(resident)
        return blocks, slots

    def close(self) -> None:
        if self.claim:
            self.claim.close()
        if disk := self.disk:
            self.disk = None  # which refers to the backend
            disk.close()

    @property
    def _held_bytes(self) -> int:
        return self._bytes_of(self.blocks.pool.num_held, self.states.pool.num_held if self.states else 0)

    @property
    def _resident_bytes(self) -> int:
        return self._bytes_of(self.blocks.pool.num_resident, self.states.pool.num_resident if self.states else 0)

    def _bytes_of(self, blocks: int, slots: int) -> int:
        return blocks * self._block_bytes + slots * self._slot_bytes

    def _start(self, sequence: Sequence, cached: int, branch: int) -> None:
        if self.states:
            self.states.start(sequence, cached, branch if self._shares(sequence) else None)
        self.blocks.start(sequence, cached)
        sequence.num_computed = cached

    def _shares(self, sequence: Sequence) -> bool:
        return self._prefix_caching or sequence.sibling_salt is not None

    def _publish(self, sequence: Sequence) -> None:
        if self._shares(sequence):
            self.blocks.publish(sequence)

    def _cached_lengths(self, sequence: Sequence) -> list[int]:
        return self.blocks.cached_lengths(sequence) if self._shares(sequence) else [0]

    def _longest(self, sequence: Sequence, lengths: list[int], on_disk: Container[object] = ()) -> int:
        return self.states.longest_cached(sequence, lengths, on_disk) if self.states else lengths[-1]
