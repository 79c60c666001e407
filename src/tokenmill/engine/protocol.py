"""What the API asks of an engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from tokenmill.engine.outputs import Delta
from tokenmill.errors import GenerationError
from tokenmill.sampling_params import SamplingParams

if TYPE_CHECKING:
    from tokenmill.checkpoint.adapter import StoredAdapter
    from tokenmill.checkpoint.tensors import Floats
    from tokenmill.text.bad_words import BadWords
    from tokenmill.text.grammars.compiler import Grammar
    from tokenmill.text.grammars.guide import ThinkingBudget
    from tokenmill.text.output.scanner import Expectation
    from tokenmill.text.tools import ToolUse
    from tokenmill.vision.processors import Tile
    from tokenmill.vision.prompts import PictureLayout

# Called on the engine's thread, so it must not block. An error ends every choice of its request.
Deliver = Callable[[Delta | GenerationError], None]
# Edits the logits in place, given the tokens so far. The engine's thread waits for it.
LogitsProcessor = Callable[[Sequence[int], "Floats"], None]


class Adapter(NamedTuple):
    """One that an engine has loaded. It lasts for as long as anything refers to it."""

    weights: object
    salt: bytes  # new with each load, so that no other weights' cached blocks can pass for its own


class Acceptance(NamedTuple):
    """Of speculation, since the start."""

    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass(frozen=True)
class Request:
    """Already checked against the engine's limits."""

    id: str
    prompt_token_ids: list[int]
    params: SamplingParams
    eos_token_ids: frozenset[int]
    streamed: bool  # if not, each choice gets a single delta
    priority: int = 0  # among waiting requests, the lowest starts first
    kept_tokens: frozenset[int] = frozenset()  # special ones that stay in the text
    expected: "Expectation | None" = None  # where the output may hold reasoning or calls
    starts_text: bool = False  # the output is a text of its own, as a chat's answer is, and continues none
    bad_words: "BadWords | None" = None
    grammar: "Grammar | None" = None
    thinking_budget: "ThinkingBudget | None" = None
    adapter: Adapter | None = None
    tiles: Mapping[int, "Tile"] = field(default_factory=dict)  # of pictures, by their first positions
    logits_processor: LogitsProcessor | None = None
    runtime_grammar: str | None = None  # in place of `grammar`, for a runtime that enforces its own
    prompt_text: str | None = None  # if it came as text, for a runtime that takes no ids
    cache_salt: bytes = b""  # requests share cached prefixes only if theirs are equal

    @property
    def salt(self) -> bytes:
        """Returns what seeds the hashes of this request's blocks: its adapter's salt and its own."""
        adapter_salt = self.adapter.salt if self.adapter else b""
        return adapter_salt + blake2b(self.cache_salt, digest_size=32).digest() if self.cache_salt else adapter_salt


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_model_len: int
    max_prompt_tokens: int  # lower than the context only without chunked prefill


@dataclass(frozen=True)
class Stats:
    num_running: int
    num_waiting: int
    num_preemptions: int
    kv_tokens: int  # the pool's capacity, of which some is held by requests and some is idle but cached
    kv_tokens_held: int
    kv_tokens_cached: int
    step_seconds: float  # how long the step in progress has taken, or 0 when idle
    last_step_failed: bool
    acceptance: Acceptance | None = None


class Engine(Protocol):
    @property
    def limits(self) -> Limits: ...

    def load_adapter(self, stored: "StoredAdapter") -> Adapter:
        """From any thread."""

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None: ...

    def abort(self, request_ids: Iterable[str]) -> None:
        """Stop work on the requests, within a step. Those that have ended are passed over."""

    def stats(self) -> Stats:
        """From any thread, without waiting for the step."""

    def reset_prefix_cache(self) -> None: ...

    def close(self) -> None: ...


@runtime_checkable
class PartialEngine(Protocol):
    """An engine whose runtime lacks some of what a request may ask."""

    def fit(self, request: Request, expected: "Expectation", use: "ToolUse") -> Request:
        """The request as it will run it, or `InvalidInputError` for a field that it cannot follow. From any thread."""

    @property
    def layout(self) -> "PictureLayout | None":
        """Of pictures, where the runtime prepares them itself."""
