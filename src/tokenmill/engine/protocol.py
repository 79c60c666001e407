"""Defines what the API asks of an engine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol, runtime_checkable

from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.request import Adapter, Request
from tokenmill.errors import GenerationError

if TYPE_CHECKING:
    from tokenmill.checkpoint.adapter import StoredAdapter
    from tokenmill.text.output.formats import Expectation
    from tokenmill.text.tools import ToolUse
    from tokenmill.vision.prompts import ImagePlaceholders

# Called on the engine's thread, so it must not block. An error ends every choice of its request.
Deliver = Callable[[ChoiceUpdate | GenerationError], None]


class Acceptance(NamedTuple):
    """Counts how speculation's drafts have fared since the engine started."""

    drafts: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class DiskStats(NamedTuple):
    """Counts what the prefix cache's disk tier has done since the engine started."""

    hit_tokens: int = 0
    bytes_read: int = 0
    bytes_written: int = 0


@dataclass(frozen=True)
class Limits:
    """Holds the sizes that a request must fit."""

    vocab_size: int
    max_model_len: int
    max_prompt_tokens: int  # lower than the context only without chunked prefill
    dimensions: int = 0  # of a pooled result


@dataclass(frozen=True)
class Stats:
    """Describes an engine's load and health at one moment."""

    num_running: int
    num_waiting: int
    num_preemptions: int
    kv_tokens: int  # the pool's capacity, of which some is held by requests and some is idle but cached
    kv_tokens_held: int
    kv_tokens_cached: int
    step_seconds: float  # how long the step in progress has taken, or 0 when idle
    last_step_failed: bool
    acceptance: Acceptance | None = None
    disk: DiskStats | None = None


class Engine(Protocol):
    """Generates tokens for requests, or pools them. Any thread may call its methods."""

    @property
    def limits(self) -> Limits: ...

    def load_adapter(self, stored: "StoredAdapter") -> Adapter: ...

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None:
        """Queues all the requests and returns at once. It raises `GenerationError` if the engine is closed."""

    def abort(self, request_ids: Iterable[str]) -> None:
        """Stops work on the requests once the step in progress has ended. Those that have finished are ignored."""

    def stats(self) -> Stats:
        """Returns at once, without waiting for the step in progress."""

    def reset_prefix_cache(self, owner: bytes = b"", keeps_memory: bool = False) -> None:
        """Forgets an owner's prefixes on disk, and everyone's in memory unless it `keeps_memory`."""

    def close(self) -> None: ...


@runtime_checkable
class ExternalRuntime(Protocol):
    """Adds what the API needs from an engine whose steps another library runs, as OpenVINO does."""

    def translate(self, request: Request, prompt: str | None, expected: "Expectation", use: "ToolUse") -> Request:
        """Returns the request in the runtime's terms, or raises `InvalidInputError` for a field that it cannot follow.

        The runtime builds its own grammar, from the output formats in `expected` and the tool choice in `use`.
        """

    @property
    def layout(self) -> "ImagePlaceholders | None":
        """Returns how images' placeholders stand in a prompt, if the runtime prepares images itself."""
