"""Divides the process's memory among the KV caches of all its models, beside what the requests hold."""

import math
import threading
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from itertools import count
from typing import NamedTuple

from tokenmill.request_memory import REQUEST_MEMORY
from tokenmill.resources import available_memory

USABLE_SHARE = 0.9  # the rest is for the interpreter, the tokenizers and the encoded images
# A server sets this for a load that may displace other models. It unloads one, and returns whether there was any.
UNLOAD_ANOTHER: ContextVar[Callable[[], bool] | None] = ContextVar("unload_another", default=None)


class Usage(NamedTuple):
    """Says, in bytes, what a KV cache has and wants at the start of a step."""

    resident: int = 0  # with cached and spare blocks
    wanted: int = 0  # for its sequences
    least: int = 0  # for the first of them, which can do nothing with less


class Allowance(NamedTuple):
    held: float = math.inf  # the most bytes that its sequences may hold
    resident: float = math.inf


class Claim:
    """Stands for one model in a budget."""

    def __init__(self, budget: "MemoryBudget", free_bytes: int, fixed_bytes: int, context_bytes: int) -> None:
        self.free_bytes = free_bytes  # the available memory when it loaded, with the other models' caches
        self.fixed_bytes = fixed_bytes  # its weights and buffers, and its KV cache if the size of that is fixed
        self.context_bytes = context_bytes  # what a growing KV cache needs for one whole context
        self.usage = Usage()
        self.touched_bytes = 0  # the part of a fixed KV cache that the system no longer counts as available
        self.ticket = 0  # orders the models by when their first sequences came to the front
        self.wake: Callable[[], None] = lambda: None  # makes its engine take a step, in which it gives memory back
        self._budget = budget

    def renew(self, usage: Usage, *, is_new_sequence: bool) -> Allowance:
        return self._budget.renew(self, usage, is_new_sequence=is_new_sequence)

    def close(self) -> None:
        self._budget.leave(self)

    def note_resident(self, num_bytes: int) -> None:
        if not self.context_bytes:
            self.touched_bytes = num_bytes
        elif num_bytes != self.usage.resident:
            self.usage = self.usage._replace(resident=num_bytes)


class MemoryBudget:
    """Gives each cache its allowance at each step. When there is too little, caches get equal shares."""

    def __init__(self) -> None:
        self._claims: list[Claim] = []
        self._tickets = count(1)
        self._lock = threading.Lock()

    @property
    def cache_bytes(self) -> int:
        """Returns the memory of the growing caches, which they would share with another model."""
        return sum(claim.usage.resident for claim in self._claims)

    def make_room(self, fixed_bytes: int, kv_bytes: int) -> bool:
        """Has other models unloaded, where that is allowed, until a new one fits. Returns whether any was."""
        has_unloaded = False
        while unload := UNLOAD_ANOTHER.get():
            free_bytes = available_memory() + self.cache_bytes + sum(claim.touched_bytes for claim in self._claims)
            taken = sum(claim.fixed_bytes for claim in self._claims)
            fits = (free_bytes - taken - fixed_bytes) * USABLE_SHARE >= kv_bytes + REQUEST_MEMORY.held_bytes
            is_hopeless = bool(self._claims) and fixed_bytes > free_bytes + taken
            if fits or is_hopeless or not unload():
                break
            has_unloaded = True
        return has_unloaded

    def join(self, free_bytes: int, fixed_bytes: int, context_bytes: int) -> Claim:
        """Adds a model that is about to load. The arguments are as in `Claim`."""
        claim = Claim(self, free_bytes + sum(other.touched_bytes for other in self._claims), fixed_bytes, context_bytes)
        with self._lock:
            self._claims = [*self._claims, claim]
        self.renew(claim, Usage(), is_new_sequence=True)
        return claim

    def leave(self, claim: Claim) -> None:
        with self._lock:
            self._claims = [other for other in self._claims if other is not claim]
        claim.wake = lambda: None  # which would keep the engine in memory

    def renew(self, claim: Claim, usage: Usage, *, is_new_sequence: bool) -> Allowance:
        """Notes a cache's usage, wakes the other models that must give memory back, and returns its allowance."""
        with self._lock:
            claim.usage = usage
            if is_new_sequence:
                claim.ticket = next(self._tickets)
            usages = {other: other.usage for other in sorted(self._claims, key=lambda other: other.ticket)}
            # The system counts mapped weights as available, so all the models' are taken from the latest measure.
            room = int((self._claims[-1].free_bytes - sum(other.fixed_bytes for other in usages)) * USABLE_SHARE)
        # One whole context must stay possible, or requests could wait for memory that they hold themselves.
        total = max(room - REQUEST_MEMORY.held_bytes, *(other.context_bytes for other in usages))
        shares = _fair_shares(total, usages)
        # Beyond a third of the room, cached blocks leave all that requests may hold: an idle engine would not notice.
        shared = sum(shares.values())
        spare = min(total - shared, max(room - REQUEST_MEMORY.limit - shared, total // 3))
        cached = {other: max(usages[other].resident - share, 0) for other, share in shares.items()}
        kept = {claim: math.inf}
        if (all_cached := sum(cached.values())) > spare:
            kept |= {other: share + cached[other] * spare // all_cached for other, share in shares.items()}
        for other, size in kept.items():
            if other is not claim and usages[other].resident > size:
                other.wake()
        others = [other for other in usages if other is not claim]
        unclaimed = total - sum(shares[other] for other in others)
        within_reach = max(total - sum(usages[other].resident for other in others), usage.resident)
        return Allowance(min(unclaimed, within_reach), min(kept[claim], within_reach))


def _fair_shares(total: int, usages: Mapping[Claim, Usage]) -> dict[Claim, int]:
    """Gives each cache in turn its least if that is left, and then equal parts of the rest, up to what it wants."""
    shares = {}
    for claim, usage in usages.items():
        shares[claim] = usage.least if usage.least <= total else 0
        total -= shares[claim]
    more = {claim: max(usage.wanted - shares[claim], 0) for claim, usage in usages.items()}
    for place, claim in enumerate(sorted(more, key=more.__getitem__)):
        part = min(more[claim], total // (len(more) - place))
        shares[claim] += part
        total -= part
    return shares


MEMORY_BUDGET = MemoryBudget()
