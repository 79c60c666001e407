"""What generation returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby


@dataclass(frozen=True, slots=True)
class Logprob:
    """From the model's own distribution, before temperature, penalties and the like."""

    logprob: float
    rank: int
    decoded_token: str


# For one position: the token that stands there first, then the likeliest others.
PositionLogprobs = dict[int, Logprob]


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In a stream, a call's first piece has its id and name, and each piece has more of its arguments."""

    index: int
    id: str | None
    name: str | None
    arguments: str  # JSON


@dataclass(slots=True, kw_only=True)
class Delta:
    """What one choice has gained since its last delta. Its last delta has a `finish_reason`."""

    request_id: str
    index: int
    text: str
    token_ids: list[int]
    logprobs: list[PositionLogprobs] | None
    finish_reason: str | None
    stop_reason: str | int | None
    num_prompt_tokens: int
    num_cached_tokens: int
    prompt_logprobs: list[PositionLogprobs | None] | None  # on the first delta of choice 0
    reasoning: str = ""  # it comes before this delta's text, and its calls after
    tool_calls: list[ToolCall] = field(default_factory=list)
    # `logprobs` without those of the reasoning. An entry comes with its text, which may be later than its token.
    answer_logprobs: list[PositionLogprobs] = field(default_factory=list)


@dataclass(kw_only=True)
class CompletionOutput:
    """One choice. `finish_reason` is "stop", "length" or "tool_calls"; `stop_reason` is the stop string or id."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[PositionLogprobs] | None
    cumulative_logprob: float | None
    finish_reason: str | None
    stop_reason: str | int | None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass(kw_only=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    num_cached_tokens: int = 0
    outputs: list[CompletionOutput] = field(default_factory=list)


def join(deltas: Sequence[Delta]) -> Delta:
    """Joins all of one choice's deltas into one."""
    first, last = deltas[0], deltas[-1]
    return replace(
        last,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=join_calls([call for delta in deltas for call in delta.tool_calls]),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=None if first.logprobs is None else [row for delta in deltas for row in delta.logprobs or ()],
        answer_logprobs=[row for delta in deltas for row in delta.answer_logprobs],
        prompt_logprobs=first.prompt_logprobs,
    )


def join_calls(pieces: Sequence[ToolCall]) -> list[ToolCall]:
    """Joins neighbouring pieces of the same call."""
    calls = (list(run) for _, run in groupby(pieces, lambda piece: piece.index))
    return [replace(call[0], arguments="".join(piece.arguments for piece in call)) for call in calls]
