"""Defines the plain data that passes between the engine and its worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenmill.tracebacks import RemoteError

if TYPE_CHECKING:
    from tokenmill.vision.images import ImageData


@dataclass(frozen=True)
class CompileConfig:
    """Says how to compile one model for one device."""

    folder: str
    device: str
    properties: dict[str, Any]
    scheduler: dict[str, int | bool] | None  # the fields of genai's SchedulerConfig; None is the stateful pipeline
    has_vision: bool = False


@dataclass(frozen=True)
class Setup:
    """Tells a worker what to load, as its first message."""

    model: CompileConfig
    draft: CompileConfig | None = None
    prototype_adapter: str | None = None  # an adapter with every layer that a request's may change


class VlmPrompt(NamedTuple):
    """Holds a prompt for a vision pipeline, which takes text and pixels and no token ids."""

    text: str  # with a tag for each image
    images: Sequence["ImageData | tuple[int, int]"]  # a width and a height stand for a blank one
    adds_special_tokens: bool = False


class Start(NamedTuple):
    job: int
    prompt: list[int]
    config: dict[str, Any]  # the fields of genai's GenerationConfig
    adapter: str | None  # a safetensors file
    tags: str | None  # its grammar, as structural tags
    vlm_prompt: VlmPrompt | None = None  # to be run in place of `prompt`


class Count(NamedTuple):
    """Asks how many tokens a vision prompt makes."""

    job: int
    vlm_prompt: VlmPrompt


class Cancel(NamedTuple):
    job: int


class Ready(NamedTuple):
    version: str


class Output(NamedTuple):
    job: int
    tokens: list[list[int]]  # the new ones of each sequence; only a beam search has several
    is_last: bool = False
    fault: str | None = None
    logprobs: Sequence[float] = ()  # of a single sequence's tokens


class Progress(NamedTuple):
    """Reports the new tokens after a step."""

    outputs: list[Output]
    kv_cache_usage: float = 0  # from 0 to 1


class Counted(NamedTuple):
    job: int
    tokens: int
    fault: str | None = None


class Notice(NamedTuple):
    """Carries a warning for the log, or an unexpected failure with its traceback."""

    text: str
    error: RemoteError | None = None


class Ended(NamedTuple):
    """Says why a worker ended, as its last message."""

    reason: str


class PoolingSetup(NamedTuple):
    """Tells a worker that pools what to load, as its first message. Each later one is a list of `PoolingInput`."""

    model: CompileConfig
    gives_logits: bool  # a row for each input; if false, hidden states


class PoolingInput(NamedTuple):
    token_ids: list[int]
    token_types: list[int]


class Compiled(NamedTuple):
    """Answers a `PoolingSetup`."""

    version: str
    width: int  # of the model's output
    streams: int  # how many inputs it runs at once


Command = Start | Count | Cancel
Report = Ready | Progress | Counted | Notice | Ended
