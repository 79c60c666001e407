"""Defines the unit among which the scheduler shares the engine."""

import secrets
from collections import Counter, OrderedDict
from functools import cached_property
from typing import Generic, TypeVar

S = TypeVar("S")


class Job(Generic[S]):
    """Holds the sequences that one caller submitted together, such as all the prompts and choices of an API call."""

    def __init__(self, priority: int = 0) -> None:
        self.priority = priority
        self.running: list[S] = []  # in the order in which they started
        self.waiting: OrderedDict[S, None] = OrderedDict()
        self.expected_tokens = 0  # of all its prompts and answers
        self.tickets: Counter[int] = Counter()  # of the running sequences
        self.turn_credits: dict[int, int] = {}  # the tokens left to the latest turn that was extended, by its ticket
        self.next_uncomputed = 0  # the tokens of its next waiting sequence that were not cached when it was queued
        self.last_decoded = 0  # the number of the last step in which it decoded

    @cached_property
    def salt(self) -> bytes:
        """Returns a salt under which its sequences share prefixes with each other alone."""
        return secrets.token_bytes(16)

    @property
    def next_waiting(self) -> S:
        return next(iter(self.waiting))
