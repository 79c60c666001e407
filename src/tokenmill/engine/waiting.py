"""Queues the work that waits for its turn."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WaitingQueue(Generic[T]):
    """Keeps its members in the order of their keys, lowest first. No two members may have equal keys."""

    def __init__(self) -> None:
        self._keys: dict[T, tuple[int, ...]] = {}
        self._members: list[T] = []

    def __len__(self) -> int:
        return len(self._members)

    def __contains__(self, member: T) -> bool:
        return member in self._keys

    def __iter__(self) -> Iterator[T]:
        return iter(self._members)

    @property
    def first(self) -> T:
        return self._members[0]

    def put(self, member: T, key: tuple[int, ...]) -> None:
        """Adds a member, or moves it to its new key."""
        self.discard(member)
        self._keys[member] = key
        insort(self._members, member, key=self._keys.__getitem__)

    def discard(self, member: T) -> None:
        if member in self._keys:
            del self._members[bisect_left(self._members, self._keys[member], key=self._keys.__getitem__)]
            del self._keys[member]
