"""Tokens, and where the work done on them is kept."""

from array import array
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Self


class Sequence:
    """Tokens that are known, of which the first `num_computed` have been through the model."""

    keeps_step = False  # with its siblings, so that a pipeline does not deal them into different steps

    def __init__(self, prompt: list[int], priority: int = 0, salt: bytes = b"") -> None:
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.priority = priority
        self.salt = salt  # sequences share cached work only if theirs are equal
        self.siblings: bytes | None = None  # names those that share its prompt, even without a prefix cache
        self.digests: Mapping[int, bytes] = {}  # of what placeholders stand for, by their first positions
        self.whole_spans: Iterable[range] = ()  # no step ends within one
        self.num_tentative = 0  # of its last tokens: those that may yet be rolled back
        self.num_computed = 0
        self.num_cached: int | None = None  # what the prefix cache supplied when it first ran
        self.tables: list[list[int]] = []  # empty unless it is running
        self.num_published = 0  # of each table's blocks
        self.states: dict[int, int] = {}  # recurrent ones: from a position to its slot
        self.snapshot_points: list[int] = []
        self.answer_snapshot: bytes | None = None
        self._keys: list[bytes] = []

    def __copy__(self) -> Self:
        """With the same tokens, and none of the work done on them."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), tokens=list(self.tokens), _keys=list(self._keys))
        twin.num_computed, twin.tables, twin.states = 0, [], {}
        return twin

    @property
    def num_firm(self) -> int:
        return len(self.tokens) - self.num_tentative

    @property
    def num_known(self) -> int:
        """While a step is planned ahead, the last token may stand for one that is still being drawn."""
        return len(self.tokens) - (self.tokens[-1] < 0)

    @property
    def num_settled(self) -> int:
        """The first position that a later step may compute."""
        return min(self.num_computed, self.num_firm)

    @property
    def first_output(self) -> int:
        """The first position whose logits are needed. No cache can stand in for it."""
        return self.num_firm - 1

    def key(self, length: int, block_size: int) -> bytes:
        """A digest of the first `length` tokens, which are whole blocks."""
        keys = self._keys
        while len(keys) < length // block_size:
            start = len(keys) * block_size
            tokens = array("i", self.tokens[start : start + block_size]).tobytes()
            if digests := self.digests:
                tokens += b"".join(bytes([i]) + digests[start + i] for i in range(block_size) if start + i in digests)
            keys.append(blake2b((keys[-1] if keys else self.salt) + tokens, digest_size=32).digest())
        return keys[length // block_size - 1]
