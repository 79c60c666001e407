"""Defines what an engine delivers: for each choice, a stream of updates that hold typed events."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from tokenmill.checkpoint.tensors import Floats


@dataclass(frozen=True, slots=True)
class Logprob:
    """Describes a token in the model's own distribution, before temperature, penalties and the like."""

    logprob: float
    rank: int
    decoded_token: str


# For one position: the token that stands there first, then the likeliest others.
PositionLogprobs = dict[int, Logprob]


@dataclass(frozen=True, slots=True)
class Reasoning:
    """Holds more of the model's reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class Text:
    """Holds more of the answer's text."""

    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    """Holds a tool call or, in a stream, a piece of one. Only the first piece has the id and the name."""

    index: int
    id: str | None
    name: str | None
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Finish:
    """Ends a choice. `stop_reason` is the stop string or the stop token id, if one matched."""

    reason: Literal["stop", "length", "tool_calls"]
    stop_reason: str | int | None = None


Event = Reasoning | Text | ToolCall | Finish


@dataclass(slots=True, kw_only=True)
class ChoiceUpdate:
    """Holds what one choice has gained since its last update."""

    request_id: str
    index: int
    events: list[Event]  # in the order in which the model wrote them
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[PositionLogprobs] | None = None
    # `logprobs` without those of the reasoning. An entry comes with its text, which may be later than its token.
    answer_logprobs: list[PositionLogprobs] = field(default_factory=list)
    prompt_logprobs: list[PositionLogprobs | None] | None = None  # in the first update of choice 0
    num_prompt_tokens: int
    num_cached_tokens: int
    num_read_tokens: int | None = None  # set only in a report of how far the prompt has come, which has nothing else
    pooled: "Floats | None" = None  # the result of a request to pool, which has this one update

    @property
    def finish(self) -> Finish | None:
        """Returns the event that ends the choice, if this is its last update."""
        return self.events[-1] if self.events and isinstance(self.events[-1], Finish) else None
