"""Defines a sequence as the scheduler and the KV cache see it: tokens, and where the work done on them is kept."""

import sys
from array import array
from collections import abc
from hashlib import blake2b
from typing import Any, NamedTuple, Self

from tokenmill.backends.backend import PendingToken
from tokenmill.backends.ops import MAX_NGRAM
from tokenmill.engine.job import Job
from tokenmill.engine.request import Request

_HASH_BYTES = 32


class CacheKey(NamedTuple):
    """Names a prefix's last block in one of the block tables or, without a table, its recurrent state."""

    prefix_hash: bytes
    table: int | None


class Sequence:
    """Holds committed tokens and a lookahead. The first `num_computed` of them have been through the model."""

    moves_in_lockstep = False  # it must share its steps with its siblings, so a pipeline does not separate them
    awaits_grammar = False  # another thread is following its grammar
    awaits_disk = False  # its prefix is being read
    saves_to_disk = True
    max_length = sys.maxsize  # of its prompt and answer together

    def __init__(self, prompt: list[int], job: Job[Any] | None = None, salt: bytes = b"") -> None:
        self.tokens = prompt
        # What a step may compute after `tokens`: a draft, or the one token that the device is still sampling.
        self.lookahead: list[int | PendingToken] = []
        self.prompt_length = len(prompt)
        self.job: Job[Any] = job or Job()
        self.ticket = 0  # orders sequences by when they came to the front of their jobs
        self.salt = salt  # sequences share cached work only if theirs are equal
        self.disk_salt = self.owner = b""  # as in `Request`
        self.sibling_salt: bytes | None = None  # lets a request's choices share its prompt without a prefix cache
        self.image_digests: abc.Mapping[int, bytes] = {}  # by the first position of each image's placeholders
        self.unsplittable_spans: abc.Iterable[range] = ()  # no step ends within one
        self.num_computed = 0
        self.num_cached: int | None = None  # what the prefix cache supplied when it first ran
        self.tables: list[list[int]] = []  # block tables; empty unless it is running
        self.num_published = 0  # how many of each table's blocks have been offered to the prefix cache
        self.states: dict[int, int] = {}  # recurrent states: from a position to its slot
        self.snapshot_points: list[int] = []
        self.answer_snapshot: CacheKey | None = None
        self._block_hashes: list[bytes] = []

    def __copy__(self) -> Self:
        """Returns a sequence with the same tokens, and none of the work done on them."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), tokens=list(self.tokens), _block_hashes=list(self._block_hashes))
        twin.num_computed, twin.lookahead, twin.tables, twin.states = 0, [], [], {}
        return twin

    @property
    def num_tokens(self) -> int:
        """Counts the committed tokens and the lookahead."""
        return len(self.tokens) + len(self.lookahead)

    @property
    def draft(self) -> list[int]:
        """Returns the drafted tokens of the lookahead, which may yet be rolled back."""
        return [token for token in self.lookahead if isinstance(token, int)]

    @property
    def num_settled(self) -> int:
        """Counts the tokens that are both committed and computed. No later step computes them again."""
        return min(self.num_computed, len(self.tokens))

    @property
    def first_output(self) -> int:
        """Returns the first position whose logits are needed. The prefix cache cannot stand in for it."""
        return len(self.tokens) - 1

    @property
    def has_uncomputed(self) -> bool:
        return self.num_computed < len(self.tokens) + len(self.lookahead)

    @property
    def is_ready(self) -> bool:
        """Returns whether a step can take it: it has tokens to compute, and waits for nothing."""
        return self.has_uncomputed and not (self.awaits_grammar or self.awaits_disk)

    def follows_in_lockstep(self, other: "Sequence") -> bool:
        return self.moves_in_lockstep and self.sibling_salt == other.sibling_salt

    def tokens_between(self, start: int, end: int) -> list[int | PendingToken]:
        num_committed = len(self.tokens)
        return [*self.tokens[start:end], *self.lookahead[max(start - num_committed, 0) : max(end - num_committed, 0)]]

    def tokens_before(self, start: int) -> list[int]:
        """Returns the tokens that the n-grams from this position on begin with."""
        return [token for token in self.tokens_between(max(start - MAX_NGRAM + 1, 0), start) if isinstance(token, int)]

    def prefix_hash(self, length: int, block_size: int) -> bytes:
        """Returns the salt, and then the hash of the first `length` tokens, which are whole blocks."""
        hashes = self._block_hashes
        while len(hashes) < length // block_size:
            start = len(hashes) * block_size
            tokens = array("i", self.tokens[start : start + block_size]).tobytes()
            if digests := self.image_digests:
                tokens += b"".join(bytes([i]) + digests[start + i] for i in range(block_size) if start + i in digests)
            parent = hashes[-1][-_HASH_BYTES:] if hashes else bytes(_HASH_BYTES)
            hashes.append(self.salt + blake2b(parent + tokens, digest_size=_HASH_BYTES).digest())
        return hashes[length // block_size - 1]

    def cache_key(self, length: int, block_size: int, table: int | None = None) -> CacheKey:
        return CacheKey(self.prefix_hash(length, block_size), table)

    def disk_secret(self, key: CacheKey) -> bytes:
        """Returns what stands for one of its keys on disk, where `salt` would not outlast the process."""
        return b"%b%b%r" % (self.disk_salt, key.prefix_hash[-_HASH_BYTES:], key.table)


class RequestSequence(Sequence):
    """Ties a sequence to its request. Those of a draft model or a router have none."""

    def __init__(self, request: Request, job: Job[Any]) -> None:
        super().__init__(request.prompt_token_ids, job, request.salt)
        self.request = request
        self.is_finished = False
