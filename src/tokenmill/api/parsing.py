"""Turns a chat's raw deltas into those with reasoning, text and tool calls apart."""

import json
import secrets
import string
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, groupby

from tokenmill.engine.outputs import Delta, ToolCall
from tokenmill.text.output.scanner import Expectation, Piece, Scanner

_ID_LENGTH = 9  # which some templates demand
_ORDER = {"reasoning": 0, "text": 1, "call": 2, "arguments": 2}


class ChoiceParser:
    def __init__(self, expected: Expectation) -> None:
        self._scanner = Scanner(expected)
        self._call = ToolCall(-1, None, None, "")
        self._arguments: list[str] = []  # of that call

    def parse(self, raw: Delta) -> list[Delta]:
        """Within a delta, reasoning comes before text, and that before calls. So one may have to become several."""
        runs: list[list[Piece]] = [[]]
        reason = raw.finish_reason
        for piece in self._scanner.feed(raw.text, is_last=reason is not None, is_cut=reason == "length"):
            if runs[-1] and _ORDER[piece.kind] < _ORDER[runs[-1][-1].kind]:
                runs.append([])
            runs[-1].append(piece)
        first = replace(raw, finish_reason=None, stop_reason=None)
        later = replace(first, token_ids=[], logprobs=None if raw.logprobs is None else [], prompt_logprobs=None)
        deltas = [self._fill(later if place else first, run) for place, run in enumerate(runs)]
        is_cut = raw.stop_reason is not None and not self._is_call_whole()  # by one of the request's own stops
        has_called = reason == "stop" and self._scanner.num_calls and not is_cut
        deltas[-1].finish_reason = "tool_calls" if has_called else reason
        deltas[-1].stop_reason = raw.stop_reason
        return deltas

    def _is_call_whole(self) -> bool:
        try:
            json.loads("".join(self._arguments), strict=False)
        except (ValueError, RecursionError):
            return False
        return True

    def _fill(self, delta: Delta, pieces: list[Piece]) -> Delta:
        calls = []
        for kind, text, call_id in pieces:
            if kind == "call":
                self._call = ToolCall(self._call.index + 1, call_id or _new_id(), text, "")
                calls.append(self._call)
                self._arguments = []
            elif kind == "arguments":
                calls.append(ToolCall(self._call.index, None, None, text))
                self._arguments.append(text)
        reasoning, text = ("".join(p.text for p in pieces if p.kind == kind) for kind in ("reasoning", "text"))
        return replace(delta, reasoning=reasoning, text=text, tool_calls=_join_calls(calls))


def join(deltas: Sequence[Delta]) -> Delta:
    """All of one choice's deltas as one."""
    first, last = deltas[0], deltas[-1]
    return replace(
        last,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        tool_calls=_join_calls([call for delta in deltas for call in delta.tool_calls]),
        token_ids=list(chain.from_iterable(delta.token_ids for delta in deltas)),
        logprobs=None if first.logprobs is None else [row for delta in deltas for row in delta.logprobs or ()],
        prompt_logprobs=first.prompt_logprobs,
    )


def _join_calls(pieces: Sequence[ToolCall]) -> list[ToolCall]:
    calls = (list(own) for _, own in groupby(pieces, lambda piece: piece.index))
    return [replace(own[0], arguments="".join(piece.arguments for piece in own)) for own in calls]


def _new_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_ID_LENGTH))
