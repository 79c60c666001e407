"""What the API asks of an engine."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol

from tokenmill.engine.outputs import Delta
from tokenmill.errors import GenerationError
from tokenmill.sampling_params import SamplingParams

# Called on the engine's thread, so it must not block. An error ends every choice of its request.
Deliver = Callable[[Delta | GenerationError], None]


@dataclass(frozen=True)
class Request:
    """Plain data, already checked against the engine's limits."""

    id: str
    prompt_token_ids: list[int]
    params: SamplingParams
    eos_token_ids: frozenset[int]
    streamed: bool  # if not, each choice gets a single delta


@dataclass(frozen=True)
class Limits:
    vocab_size: int
    max_model_len: int
    max_prompt_tokens: int  # lower than the context only without chunked prefill


class Engine(Protocol):
    @property
    def limits(self) -> Limits: ...

    def submit(self, requests: Sequence[Request], deliver: Deliver) -> None: ...

    def abort(self, request_ids: Iterable[str]) -> None:
        """Stop work on the requests, within a step. Those that have ended are passed over."""

    def close(self) -> None: ...
