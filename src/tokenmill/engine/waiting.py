"""Queues the sequences that wait for their turn."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class WaitingQueue(Generic[T]):
    """Orders its members by priority, lowest first, and then by arrival. Removing any one takes constant time."""

    def __init__(self) -> None:
        self._lanes: dict[int, OrderedDict[T, None]] = {}
        self._priority_of: dict[T, int] = {}

    def __len__(self) -> int:
        return len(self._priority_of)

    def __contains__(self, member: T) -> bool:
        return member in self._priority_of

    def __iter__(self) -> Iterator[T]:
        return (member for priority in sorted(self._lanes) for member in self._lanes[priority])

    def add(self, member: T, priority: int, *, first: bool = False) -> None:
        self._priority_of[member] = priority
        lane = self._lanes.setdefault(priority, OrderedDict())
        lane[member] = None
        lane.move_to_end(member, last=not first)

    def remove(self, member: T) -> None:
        priority = self._priority_of.pop(member)
        del self._lanes[priority][member]
        if not self._lanes[priority]:
            del self._lanes[priority]
