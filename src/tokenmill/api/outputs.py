"""Defines the results of the Python API, and flattens an engine's typed events into them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from tokenmill.api.inputs import Prepared
from tokenmill.engine.events import ChoiceUpdate, Event, Finish, PositionLogprobs, Reasoning, Text, ToolCall

_PLACE_IN_DELTA = {Reasoning: 0, Text: 1, ToolCall: 2, Finish: 3}
_SHORT_TEXT = 256


@dataclass(slots=True, kw_only=True)
class Delta:
    """Holds what one choice has gained since its last delta. Its last delta has a `finish_reason`."""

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
    """Holds a whole choice. Its `finish_reason` is "stop", "length" or "tool_calls"."""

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
    """Holds all the choices that were generated for one prompt."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[PositionLogprobs | None] | None = None
    num_cached_tokens: int = 0
    outputs: list[CompletionOutput] = field(default_factory=list)


def gather(prepared: Sequence[Prepared], updates: Iterable[ChoiceUpdate]) -> list[RequestOutput]:
    """Joins the updates into one result for each request, in the order of the requests."""
    results = {}
    for entry in prepared:
        request_id, ids = entry.request.id, entry.request.prompt_token_ids
        results[request_id] = RequestOutput(request_id=request_id, prompt=entry.text, prompt_token_ids=ids)
    choices: defaultdict[tuple[int, str], list[ChoiceUpdate]] = defaultdict(list)
    for update in updates:
        choices[update.index, update.request_id].append(update)
    for delta in (whole_choice(choices[key]) for key in sorted(choices)):
        result = results[delta.request_id]
        if delta.index == 0:
            result.prompt_logprobs, result.num_cached_tokens = delta.prompt_logprobs, delta.num_cached_tokens
        chosen = zip(delta.token_ids, delta.logprobs or (), strict=False)
        result.outputs.append(
            CompletionOutput(
                index=delta.index,
                text=delta.text,
                token_ids=delta.token_ids,
                logprobs=delta.logprobs,
                cumulative_logprob=None if delta.logprobs is None else sum(row[i].logprob for i, row in chosen),
                finish_reason=delta.finish_reason,
                stop_reason=delta.stop_reason,
                reasoning=delta.reasoning,
                tool_calls=delta.tool_calls,
            )
        )
    return list(results.values())


def whole_choice(updates: Sequence[ChoiceUpdate]) -> Delta:
    """Joins all of one choice's updates into one delta, by way of the first."""
    joined, *later = updates
    for update in later:
        extend_update(joined, update)
    return _delta(joined, joined.events)


def extend_update(joined: ChoiceUpdate, update: ChoiceUpdate) -> None:
    """Appends a choice's next update to its earlier ones. Short texts are joined, since each object takes memory."""
    joined.token_ids += update.token_ids
    joined.answer_logprobs += update.answer_logprobs
    if joined.logprobs is not None:
        joined.logprobs += update.logprobs or ()
    for event in update.events:
        last = joined.events[-1] if joined.events else None
        if isinstance(event, Text | Reasoning) and type(last) is type(event) and len(last.text) < _SHORT_TEXT:
            joined.events[-1] = type(event)(last.text + event.text)
        else:
            joined.events.append(event)


def deltas_of(update: ChoiceUpdate) -> Iterator[Delta]:
    """Flattens an update. In a delta, reasoning comes before text and text before calls, so it may take several."""
    runs: list[list[Event]] = [[]]
    for event in update.events:
        if runs[-1] and _PLACE_IN_DELTA[type(event)] < _PLACE_IN_DELTA[type(runs[-1][-1])]:
            runs.append([])
        runs[-1].append(event)
    for run in runs:
        delta = _delta(update, run)
        if run is not runs[0]:
            delta.token_ids, delta.prompt_logprobs = [], None
            delta.logprobs = None if update.logprobs is None else []
        if run is not runs[-1]:
            delta.answer_logprobs = []
        yield delta


def _delta(update: ChoiceUpdate, events: Sequence[Event]) -> Delta:
    finish = events[-1] if events and isinstance(events[-1], Finish) else None
    return Delta(
        request_id=update.request_id,
        index=update.index,
        reasoning="".join([event.text for event in events if isinstance(event, Reasoning)]),
        text="".join([event.text for event in events if isinstance(event, Text)]),
        tool_calls=_join_calls([event for event in events if isinstance(event, ToolCall)]),
        token_ids=update.token_ids,
        logprobs=update.logprobs,
        answer_logprobs=update.answer_logprobs,
        prompt_logprobs=update.prompt_logprobs,
        finish_reason=finish.reason if finish else None,
        stop_reason=finish.stop_reason if finish else None,
        num_prompt_tokens=update.num_prompt_tokens,
        num_cached_tokens=update.num_cached_tokens,
    )


def _join_calls(pieces: Sequence[ToolCall]) -> list[ToolCall]:
    """Joins neighbouring pieces of the same call."""
    calls = (list(run) for _, run in groupby(pieces, lambda piece: piece.index))
    return [replace(call[0], arguments="".join(piece.arguments for piece in call)) for call in calls]
