"""Turns one choice's tokens into deltas: detokenizing, stop strings, reasoning, tool calls and logprobs."""

import json
import re
import secrets
import string
from copy import copy
from dataclasses import replace
from typing import Self

from tokenmill.engine.outputs import Delta, PositionLogprobs, ToolCall, join_calls
from tokenmill.engine.protocol import Request
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.output.pieces import Piece
from tokenmill.text.output.scanner import Scanner
from tokenmill.text.stop_strings import StopStrings
from tokenmill.text.tokenizer import Tokenizer

_CALL_ID_LENGTH = 9  # which some templates demand
_PLACE_IN_DELTA = {"reasoning": 0, "text": 1, "call": 2, "arguments": 2}
# A skipped special token that a stop string spells passes through the text as a lone surrogate, which no text has.
_STAND_INS = range(0xD800, 0xE000)
_STAND_IN = re.compile("[\ud800-\udfff]")


class OutputProcessor:
    """Holds what one choice has generated and not yet sent."""

    def __init__(self, request: Request, tokenizer: Tokenizer) -> None:
        params = self._params = request.params
        self._expected = request.expected
        self._detokenizer = Detokenizer(
            tokenizer,
            skip_special_tokens=params.skip_special_tokens,
            kept=request.kept_tokens,
            starts_text=request.starts_text,
            stop_strings=params.stop or (),
        )
        self._stand_ins, self._stop_aliases = _spell_stops(request, tokenizer)
        self._start_scanning()
        self._scanned: list[str] = []
        self._num_characters = 0
        self._pieces: list[Piece] = []
        self._token_ids: list[int] = []
        self._logprobs: list[PositionLogprobs] = []
        self._answer_logprobs: list[PositionLogprobs] = []
        self._unplaced: list[tuple[int, int, PositionLogprobs]] = []  # with where each token's text starts and ends
        self._call = ToolCall(-1, None, None, "")
        self._arguments: list[str] = []  # of that call

    def __copy__(self) -> Self:
        """Copies the output for beam search. A scanner is a generator, so the copy's reads the text again."""
        twin = object.__new__(type(self))
        vars(twin).update({name: copy(value) if type(value) is list else value for name, value in vars(self).items()})
        twin._detokenizer, twin._stops = copy(self._detokenizer), copy(self._stops)
        if self._scanner:
            twin._start_scanning()
            twin._stops.is_armed = False
            twin._scan("".join(self._scanned))
        return twin

    @property
    def stop_string(self) -> str | None:
        """Returns the stop string that ended the answer, if one has."""
        return self._stops.match

    @property
    def has_unsent_tokens(self) -> bool:
        return bool(self._token_ids)

    def add(self, token: int, logprobs: PositionLogprobs | None, *, is_shown: bool, may_stop: bool) -> None:
        """Adds a generated token. One that ends the choice is not shown, and no stop string holds before min_tokens."""
        start, self._stops.is_armed = self._num_characters, may_stop
        self._token_ids.append(token)
        if is_shown:
            text = self._detokenizer.push(token)
            if token in self._stand_ins:  # which must come after any text that the detokenizer holds back
                text += self._detokenizer.flush() + self._stand_ins[token]
            self._write(text)
        if logprobs is not None:
            self._logprobs.append(logprobs)
            self._unplaced.append((start, self._num_characters, logprobs))
            self._place_logprobs()

    def finish(self, *, is_cut: bool) -> None:
        """Releases the text that was held back. `is_cut` says that the token limit ended the choice."""
        self._write(self._detokenizer.flush(), is_last=True, is_cut=is_cut)
        self._place_logprobs()

    def take_deltas(self, header: Delta) -> list[Delta]:
        """Fills copies of `header` with all that is unsent.

        Within a delta, reasoning comes before text, and text before calls, so it may take several.
        """
        first, *later = self._take_runs()
        has_logprobs = self._params.logprobs is not None
        unfinished = replace(header, finish_reason=None, stop_reason=None) if later else header
        deltas = [self._fill(unfinished, first, self._token_ids, self._logprobs if has_logprobs else None)]
        for run in later:
            deltas.append(self._fill(replace(unfinished, prompt_logprobs=None), run, [], [] if has_logprobs else None))
        last = deltas[-1]
        last.answer_logprobs, last.stop_reason = self._answer_logprobs, header.stop_reason
        last.finish_reason = "tool_calls" if self._ends_in_call(header) else header.finish_reason
        self._token_ids, self._logprobs, self._answer_logprobs = [], [], []
        return deltas

    def _start_scanning(self) -> None:
        stops, include_match = self._params.stop or (), self._params.include_stop_str_in_output
        self._stops = StopStrings(stops, include_match=include_match, aliases=self._stop_aliases)
        self._scanner = Scanner(self._expected, self._stops) if self._expected else None

    def _scan(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Piece]:
        if self._scanner:
            return self._scanner.feed(text, is_last=is_last, is_cut=is_cut)
        return [Piece("text", self._stops.push(text, is_last=is_last))]

    def _write(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> None:
        self._num_characters += len(text)
        self._scanned.append(text)
        pieces = self._scan(text, is_last=is_last, is_cut=is_cut)
        if self._stand_ins:
            pieces = [piece._replace(text=_STAND_IN.sub("", piece.text)) for piece in pieces]
        self._pieces += pieces

    def _place_logprobs(self) -> None:
        """Gives the answer its tokens' logprobs. Until it has begun, a token may yet turn out to be its first."""
        answer_start = self._scanner.answer_start if self._scanner else 0
        if answer_start is not None:
            self._answer_logprobs += [
                row for start, end, row in self._unplaced if start >= answer_start or end > answer_start
            ]
            self._unplaced = []

    def _take_runs(self) -> list[list[Piece]]:
        runs: list[list[Piece]] = [[]]
        for piece in self._pieces:
            if runs[-1] and _PLACE_IN_DELTA[piece.kind] < _PLACE_IN_DELTA[runs[-1][-1].kind]:
                runs.append([])
            runs[-1].append(piece)
        self._pieces = []
        return runs

    def _fill(
        self, header: Delta, pieces: list[Piece], token_ids: list[int], logprobs: list[PositionLogprobs] | None
    ) -> Delta:
        texts, calls = {"reasoning": "", "text": ""}, []
        for kind, text, call_id in pieces:
            if kind == "call":
                self._call, self._arguments = ToolCall(self._call.index + 1, call_id or _new_call_id(), text, ""), []
                calls.append(self._call)
            elif kind == "arguments":
                self._arguments.append(text)
                calls.append(ToolCall(self._call.index, None, None, text))
            else:
                texts[kind] += text
        delta = copy(header)
        delta.reasoning, delta.text, delta.tool_calls = texts["reasoning"], texts["text"], join_calls(calls)
        delta.token_ids, delta.logprobs, delta.answer_logprobs = token_ids, logprobs, []
        return delta

    def _ends_in_call(self, header: Delta) -> bool:
        if header.finish_reason != "stop" or self._call.index < 0:
            return False
        if header.stop_reason is None:
            return True
        try:  # one of the request's own stops may have cut the call
            json.loads("".join(self._arguments), strict=False)
        except (ValueError, RecursionError):
            return False
        return True


def _spell_stops(request: Request, tokenizer: Tokenizer) -> tuple[dict[int, str], dict[str, str]]:
    """Returns a stand-in for each skipped token that a stop string spells, and the stop strings spelt with those."""
    stops = request.params.stop or ()
    if not (stops and request.params.skip_special_tokens):
        return {}, {}
    skipped = (tokenizer.special_ids_in("\0".join(stops)) & tokenizer.skipped_ids) - request.kept_tokens
    stand_ins = dict(zip(sorted(skipped), map(chr, _STAND_INS), strict=False))
    longest_first = sorted(((tokenizer.decode([token]), token) for token in stand_ins), key=lambda pair: -len(pair[0]))
    aliases = {}
    for stop in stops:
        spelling = stop
        for text, token in longest_first:
            spelling = spelling.replace(text, stand_ins[token])
        aliases[spelling] = stop
    return stand_ins, aliases


def _new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
