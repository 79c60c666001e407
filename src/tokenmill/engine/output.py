"""Turns one choice's tokens into typed events: it detokenizes, parses, checks for stops, and attaches logprobs."""

import json
import re
import secrets
import string
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import groupby
from typing import Literal, Self

from tokenmill.backends.backend import SampleResult
from tokenmill.engine.events import ChoiceUpdate, Event, Finish, Logprob, PositionLogprobs, Reasoning, Text, ToolCall
from tokenmill.engine.request import Request
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.output.pieces import Piece
from tokenmill.text.stop_strings import StopStrings
from tokenmill.text.tokenizer import Tokenizer

_CALL_ID_LENGTH = 9  # Mistral's chat templates refuse any other length
# A stop string may contain a special token that is skipped in the text. Such a token is matched through a placeholder:
# a lone surrogate, which no real text has.
_SURROGATE_CODES = range(0xD800, 0xE000)
_SURROGATE = re.compile("[\ud800-\udfff]")


class OutputProcessor:
    """Holds what one choice has generated and not yet sent."""

    def __init__(self, request: Request, index: int, tokenizer: Tokenizer, max_model_len: int) -> None:
        params = self._params = request.params
        self._request, self._index, self._tokenizer = request, index, tokenizer
        self.num_tokens = 0
        self._max_tokens = request.max_new_tokens(max_model_len)
        self._ending_ids = request.ending_token_ids
        self._stop_ids = frozenset(params.stop_token_ids or ())
        self._finish: Finish | None = None
        # The first choice scores the prompt for the whole request. Nothing predicts the first token.
        scores_prompt = params.prompt_logprobs is not None and index == 0
        self._prompt_logprobs: list[PositionLogprobs | None] | None = [None] if scores_prompt else None
        self._detokenizer = Detokenizer(
            tokenizer,
            skip_special_tokens=params.skip_special_tokens,
            kept=request.kept_tokens,
            starts_text=request.starts_text,
            stop_strings=params.stop or (),
        )
        self._placeholders, self._stop_aliases = _stop_placeholders(request, tokenizer)
        self._start_scanning()
        self._scanned: list[str] = []
        self._num_characters = 0
        self._pieces: list[Piece] = []
        self._token_ids: list[int] = []
        self._logprobs: list[PositionLogprobs] = []
        self._answer_logprobs: list[PositionLogprobs] = []
        # Those not yet known to be the reasoning's or the answer's, with where each token's text starts and ends.
        self._pending_logprobs: list[tuple[int, int, PositionLogprobs]] = []
        self._num_calls = 0
        self._arguments: list[str] = []  # of the latest call

    def __copy__(self) -> Self:
        """Copies the output for beam search.

        A scanner cannot be copied, so the copy gets a new one, which reads the text again.
        """
        twin = object.__new__(type(self))
        vars(twin).update({name: copy(value) if type(value) is list else value for name, value in vars(self).items()})
        twin._detokenizer, twin._stops = copy(self._detokenizer), copy(self._stops)
        if self._scanner:
            twin._start_scanning()
            twin._stops.is_armed = False
            twin._scan("".join(self._scanned))
        return twin

    @property
    def is_finished(self) -> bool:
        return self._finish is not None

    @property
    def has_update(self) -> bool:
        """Returns whether it is time to deliver: after any new token in a stream, and otherwise at the end."""
        return self.is_finished or (self._request.streamed and bool(self._token_ids))

    def add(self, samples: Iterable[SampleResult], *, completes_grammar: bool = False) -> None:
        """Takes the next tokens, starting with the prompt's if it is being scored. Any after the end are dropped."""
        for sample in samples:
            if self._is_scoring_prompt:
                self.add_prompt_logprobs([sample])
            elif not self._finish and self.num_tokens < self._max_tokens:
                self._add_token(sample)
        if self._finish or self._is_scoring_prompt:
            return
        if completes_grammar:
            self._end("stop")
        elif self.num_tokens == self._max_tokens:
            self._end("length")

    def add_prompt_logprobs(self, samples: Iterable[SampleResult]) -> None:
        if self._prompt_logprobs is not None:
            self._prompt_logprobs += map(self._logprobs_of, samples)

    def take_update(self, num_cached_tokens: int) -> ChoiceUpdate:
        """Returns all that has not been delivered yet."""
        events = list(self._take_events())
        if finish := self._finish:
            events.append(Finish("tool_calls", finish.stop_reason) if self._ends_in_call(finish) else finish)
        update = ChoiceUpdate(
            request_id=self._request.id,
            index=self._index,
            events=events,
            token_ids=self._token_ids,
            logprobs=None if self._params.logprobs is None else self._logprobs,
            answer_logprobs=self._answer_logprobs,
            prompt_logprobs=self._prompt_logprobs,
            num_prompt_tokens=len(self._request.prompt_token_ids),
            num_cached_tokens=num_cached_tokens,
        )
        self._token_ids, self._logprobs, self._answer_logprobs, self._prompt_logprobs = [], [], [], None
        return update

    @property
    def _is_scoring_prompt(self) -> bool:
        return self._prompt_logprobs is not None and len(self._prompt_logprobs) < len(self._request.prompt_token_ids)

    def _add_token(self, sample: SampleResult) -> None:
        token, start = sample[0], self._num_characters
        self._token_ids.append(token)
        self.num_tokens += 1
        self._stops.is_armed = self.num_tokens > self._params.min_tokens
        is_stop_id = token in self._stop_ids
        if token not in self._ending_ids or (is_stop_id and self._params.include_stop_str_in_output):
            text = self._detokenizer.push(token)
            if token in self._placeholders:  # which must come after any text that the detokenizer holds back
                text += self._detokenizer.flush() + self._placeholders[token]
            self._write(text)
        if self._params.logprobs is not None:
            self._logprobs.append(logprobs := self._logprobs_of(sample))
            self._pending_logprobs.append((start, self._num_characters, logprobs))
            self._collect_answer_logprobs()
        if self._stops.match is not None:
            self._finish = Finish("stop", self._stops.match)
        elif token in self._ending_ids:
            self._end("stop", token if is_stop_id else None)

    def _end(self, reason: Literal["stop", "length"], stop_id: int | None = None) -> None:
        """Releases the text that was held back, in which a stop string may yet be found."""
        self._write(self._detokenizer.flush(), is_last=True, is_cut=reason == "length")
        self._collect_answer_logprobs()
        self._finish = Finish(reason, stop_id) if self._stops.match is None else Finish("stop", self._stops.match)

    def _logprobs_of(self, sample: SampleResult) -> PositionLogprobs:
        token, logprob, rank, top = sample
        ranked = [(token, logprob, rank)]
        ranked += [(other, value, place) for place, (other, value) in enumerate(top, 1) if other != token]
        token_bytes = self._tokenizer.token_bytes
        return {i: Logprob(value, place, token_bytes(i).decode(errors="replace")) for i, value, place in ranked}

    def _start_scanning(self) -> None:
        stops, include_match = self._params.stop or (), self._params.include_stop_str_in_output
        self._stops = StopStrings(stops, include_match=include_match, aliases=self._stop_aliases)
        self._scanner = None
        if expected := self._request.expected:
            from tokenmill.text.output.scanner import Scanner  # only reasoning and tool calls need the parsers

            self._scanner = Scanner(expected, self._stops)

    def _scan(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> list[Piece]:
        if self._scanner:
            return self._scanner.feed(text, is_last=is_last, is_cut=is_cut)
        return [Piece("text", self._stops.push(text, is_last=is_last))]

    def _write(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> None:
        self._num_characters += len(text)
        self._scanned.append(text)
        pieces = self._scan(text, is_last=is_last, is_cut=is_cut)
        if self._placeholders:
            pieces = [piece._replace(text=_SURROGATE.sub("", piece.text)) for piece in pieces]
        self._pieces += pieces

    def _collect_answer_logprobs(self) -> None:
        """Adds to `answer_logprobs` the logprobs of the tokens that come after the reasoning.

        Until the answer has begun, any token may yet turn out to be its first, so they all wait.
        """
        answer_start = self._scanner.answer_start if self._scanner else 0
        if answer_start is not None:
            # A token may straddle the start of the answer, or have no text at all.
            self._answer_logprobs += [
                row for start, end, row in self._pending_logprobs if start >= answer_start or end > answer_start
            ]
            self._pending_logprobs = []

    def _take_events(self) -> Iterator[Event]:
        pieces, self._pieces = self._pieces, []
        for kind, run in groupby(pieces, lambda piece: piece.kind):
            if kind == "call":
                for piece in run:
                    self._num_calls, self._arguments = self._num_calls + 1, []
                    yield ToolCall(self._num_calls - 1, piece.call_id or _new_call_id(), piece.text, "")
            elif not (text := "".join(piece.text for piece in run)):
                continue
            elif kind == "arguments":
                self._arguments.append(text)
                yield ToolCall(self._num_calls - 1, None, None, text)
            else:
                yield Reasoning(text) if kind == "reasoning" else Text(text)

    def _ends_in_call(self, finish: Finish) -> bool:
        if finish.reason != "stop" or not self._num_calls:
            return False
        if finish.stop_reason is None:
            return True
        try:  # one of the request's own stops may have cut the call
            json.loads("".join(self._arguments), strict=False)
        except (ValueError, RecursionError):
            return False
        return True


def _stop_placeholders(request: Request, tokenizer: Tokenizer) -> tuple[dict[int, str], dict[str, str]]:
    """Returns a placeholder for each skipped token within a stop string, and those strings rewritten with them."""
    stops = request.params.stop or ()
    if not (stops and request.params.skip_special_tokens):
        return {}, {}
    skipped = (tokenizer.special_ids_in("\0".join(stops)) & tokenizer.skipped_ids) - request.kept_tokens
    placeholders = dict(zip(sorted(skipped), map(chr, _SURROGATE_CODES), strict=False))
    longest_first = sorted(
        ((tokenizer.decode([token]), token) for token in placeholders), key=lambda pair: -len(pair[0])
    )
    aliases = {}
    for stop in stops:
        spelling = stop
        for text, token in longest_first:
            spelling = spelling.replace(text, placeholders[token])
        aliases[spelling] = stop
    return placeholders, aliases


def _new_call_id() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(_CALL_ID_LENGTH))
