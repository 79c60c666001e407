"""Defines the request that an engine takes, which has already been checked against its limits."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING, NamedTuple, Self

from tokenmill.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tokenmill.backends.cpu._native import SequenceBreakers
    from tokenmill.checkpoint.tensors import Floats
    from tokenmill.text.bad_words import BadWordIds, BadWords
    from tokenmill.text.grammars.guide import Grammar, ThinkingBudget
    from tokenmill.text.output.formats import Expectation
    from tokenmill.vision.processors import Tile

_NO_ANSWER = SamplingParams(max_tokens=0)

# Edits the logits in place, given the tokens so far. The engine's thread waits for it.
LogitsProcessor = Callable[[Sequence[int], "Floats"], None]


class Adapter(NamedTuple):
    """Refers to a LoRA adapter that an engine has loaded. Its weights last as long as anything refers to it."""

    weights: object
    salt: bytes  # new with each load, so that no other weights' cached blocks can pass for its own
    digest: bytes = b""  # of its contents, if the engine caches prefixes on disk


class PoolingParams(NamedTuple):
    """Says which parts an input to pool has."""

    first_pooled: int = 0  # the tokens before this position are only attended to
    second_start: int = 0  # if not 0, the tokens from this position on have the second token type


@dataclass(frozen=True)
class Request:
    """Holds one prompt, and all that decides what is generated for it or how it is pooled."""

    id: str
    prompt_token_ids: list[int]
    params: SamplingParams
    eos_token_ids: frozenset[int]
    streamed: bool  # if not, each choice gets a single update
    reports_progress: bool = field(default=False, kw_only=True)  # with an update for each step of its prompt
    priority: int = 0  # among waiting requests, the lowest starts first
    kept_tokens: frozenset[int] = frozenset()  # special tokens that stay in the text, for the parsers
    expected: "Expectation | None" = None  # how to parse the output, if it may hold reasoning or calls
    starts_text: bool = False  # the output is a text of its own, as a chat's answer is, and continues none
    bad_words: "BadWords | None" = None  # markers that the chat format rules out, however they are tokenized
    bad_word_ids: "BadWordIds | None" = None  # of `params.bad_words`
    dry_breakers: "SequenceBreakers | None" = None  # set if DRY is on
    grammar: "Grammar | None" = None
    thinking_budget: "ThinkingBudget | None" = None
    adapter: Adapter | None = None
    tiles: Mapping[int, "Tile"] = field(default_factory=dict)  # of images, by their first positions
    logits_processor: LogitsProcessor | None = None
    cache_salt: bytes = b""  # requests share cached prefixes only if theirs are equal
    owner: bytes = b""  # stands for its API key, which may reset its own prefixes
    num_resets: int = 0  # how often the owner has reset its prefixes, in this process
    pooling: PoolingParams | None = None  # set if the task is to pool

    @classmethod
    def to_pool(cls, token_ids: list[int], pooling: PoolingParams, priority: int = 0) -> Self:
        return cls(uuid.uuid4().hex, token_ids, _NO_ANSWER, frozenset(), False, priority, pooling=pooling)

    @property
    def memory_salt(self) -> bytes:
        """Returns what keeps this request's work in memory apart from others', and from its own before a reset."""
        if not (self.cache_salt or self.num_resets):
            return b""
        return blake2b(self.num_resets.to_bytes(8) + self.cache_salt, digest_size=32).digest()

    @property
    def salt(self) -> bytes:
        """Returns what goes with the hashes of this request's blocks: its adapter's salt and its own."""
        return (self.adapter.salt if self.adapter else b"") + self.memory_salt

    @property
    def disk_salt(self) -> bytes:
        """Returns what keeps this request's prefixes on disk apart from others'. A restart does not change it."""
        parts = (self.adapter.digest if self.adapter else None, self.cache_salt, self.owner)
        return blake2b(repr(parts).encode(), digest_size=32).digest()

    @property
    def ending_token_ids(self) -> frozenset[int]:
        """Returns the tokens that end a choice. A grammar allows EOS only once it is complete, so then EOS counts."""
        stop_ids = frozenset(self.params.stop_token_ids or ())
        return stop_ids if self.params.ignore_eos and not self.grammar else stop_ids | self.eos_token_ids

    def max_new_tokens(self, max_model_len: int) -> int:
        """Returns how many tokens a choice may generate before max_tokens or the context ends it."""
        room = max_model_len - len(self.prompt_token_ids)
        return room if self.params.max_tokens is None else min(self.params.max_tokens, room)
