"""The plain data that passes between the engine and its worker."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tokenmill.vision.images import ImageData


@dataclass(frozen=True)
class Placement:
    """One model on one device."""

    folder: str
    device: str
    properties: dict[str, Any]
    scheduler: dict[str, int | bool] | None  # the fields of genai's SchedulerConfig; None is the stateful pipeline
    has_vision: bool = False


@dataclass(frozen=True)
class Setup:
    """The first message to a worker."""

    model: Placement
    draft: Placement | None = None
    adapter_outline: str | None = None  # an adapter with every layer that a request's may change


class Scene(NamedTuple):
    """A prompt for a vision pipeline."""

    text: str  # with a tag for each image
    images: Sequence["ImageData | tuple[int, int]"]  # a width and a height stand for a blank one
    adds_special_tokens: bool = False


class Start(NamedTuple):
    job: int
    prompt: list[int]
    config: dict[str, Any]  # the fields of genai's GenerationConfig
    adapter: str | None  # a safetensors file
    tags: str | None  # its grammar
    scene: Scene | None = None  # to be run in place of `prompt`


class Count(NamedTuple):
    """Asks how many tokens a scene makes."""

    job: int
    scene: Scene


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
    """After each step."""

    outputs: list[Output]
    cache_share: float = 0  # of the KV cache, in use


class Counted(NamedTuple):
    job: int
    tokens: int
    fault: str | None = None


class Notice(NamedTuple):
    """For the log."""

    text: str


class Ended(NamedTuple):
    """The last message from a worker."""

    reason: str


Command = Start | Count | Cancel
Report = Ready | Progress | Counted | Notice | Ended
