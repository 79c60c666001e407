"""One choice of a request: what it needs from each step, and when it ends."""

from copy import copy
from typing import TYPE_CHECKING, Self

from tokenmill.backends.backend import Draw, Drawn
from tokenmill.engine.output import OutputProcessor
from tokenmill.engine.outputs import Delta, Logprob, PositionLogprobs
from tokenmill.engine.protocol import Request
from tokenmill.engine.sequence import Sequence
from tokenmill.errors import GenerationError
from tokenmill.text.grammars.guide import Guide
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.engine.images.layout import Layout

_NOT_FINITE = (
    "the model's logits are not finite: a value is beyond the range of the KV cache's type, or the weights are "
    "damaged; try kv_cache_dtype f32"
)


class Choice(Sequence):
    may_draft = True
    pictures: "Layout | None" = None

    def __init__(
        self, request: Request, index: int, seed: int, sampler: object, tokenizer: Tokenizer, max_model_len: int
    ) -> None:
        super().__init__(request.prompt_token_ids, request.priority, request.salt)
        params = self._params = request.params
        self.request = request
        self.finish_reason: str | None = None
        self.index, self.seed = index, seed
        self.siblings = request.id.encode() if params.n > 1 or params.best_of > 1 else None
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._output = OutputProcessor(request, tokenizer)
        self._stop_ids = frozenset(params.stop_token_ids or ())
        is_guided = request.grammar or request.thinking_budget
        self._guide = Guide(tokenizer, request.grammar, request.thinking_budget) if is_guided else None
        ignores_eos = params.ignore_eos and not request.grammar  # which lets one through only where it is complete
        self._ending_ids = self._stop_ids if ignores_eos else self._stop_ids | request.eos_token_ids
        self._stop_reason: str | int | None = None
        wanted = max_model_len if params.max_tokens is None else params.max_tokens
        self._max_length = min(self.prompt_length + wanted, max_model_len)
        self._min_length = self.prompt_length + params.min_tokens
        self._penalized = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty not in (None, 1)
        )
        # The first choice scores the prompt for the whole request.
        scores_prompt = params.prompt_logprobs is not None and index == 0
        self._prompt_logprobs: list[PositionLogprobs | None] | None = [None] if scores_prompt else None

        self._num_written = self.prompt_length  # later tokens are forced, and await their scores
        self._full_length = self.prompt_length  # with the forced tokens that did not fit

    def __copy__(self) -> Self:
        """Copies a choice for beam search. One with a grammar cannot be copied."""
        twin = super().__copy__()
        twin._output = copy(self._output)
        return twin

    @property
    def tokens_left(self) -> int:
        return self._max_length - len(self.tokens)

    @property
    def longest_draft(self) -> int:
        room, wanted = self.tokens_left - 1, self._params.num_assistant_tokens
        return room if wanted is None else min(room, wanted)

    @property
    def first_output(self) -> int:
        scored = self._prompt_logprobs
        return len(scored) - 1 if scored and len(scored) < self.prompt_length else self._num_written - 1

    @property
    def is_drawing_last(self) -> bool:
        """Whether it ends with its next token, whatever that is."""
        return len(self.tokens) + 1 >= self._max_length

    def see(self, pictures: "Layout") -> None:
        """Before it is scheduled."""
        self.pictures, self.digests, self.whole_spans = pictures, pictures.digests, pictures.whole_spans

    def draw(self, row: int, position: int) -> Draw:
        """What to do with the logits for the token at `position`."""
        if position < self.prompt_length:
            return Draw(row, None, self.tokens[position], position, self._params.prompt_logprobs or 0)
        top_logprobs = -1 if self._params.logprobs is None else self._params.logprobs
        if position < len(self.tokens):
            return Draw(row, None, self.tokens[position], position, top_logprobs)
        mask = self._guide.mask if self._guide else None
        banned = self._banned_tokens() if mask is None else ()
        history = self.tokens if self._penalized else ()
        return Draw(row, self._sampler, 0, position, top_logprobs, banned, history, self.prompt_length, mask)

    def accept(self, position: int, drawn: Drawn) -> None:
        token = drawn[0]
        if token < 0:
            raise GenerationError(_NOT_FINITE)
        if self._prompt_logprobs and position < self.prompt_length:
            self._prompt_logprobs.append(self._describe(drawn))
            return
        if position >= self._max_length:  # with max_tokens=0
            self._finish("length")
            return
        if position == len(self.tokens):
            forced = self._guide.advance(token) if self._guide and token not in self._ending_ids else []
            self.tokens += [token, *forced][: self._max_length - position]
            self._full_length = position + 1 + len(forced)
        self._write_next(None if self._params.logprobs is None else self._describe(drawn))
        while self._params.logprobs is None and self.finish_reason is None and self._num_written < len(self.tokens):
            self._write_next(None)

    def take_deltas(self) -> list[Delta]:
        """Returns what has not been sent, if it is time to send it."""
        if self.finish_reason is None and not (self.request.streamed and self._output.has_unsent_tokens):
            return []
        header = Delta(
            request_id=self.request.id,
            index=self.index,
            text="",
            token_ids=[],
            logprobs=None,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            num_prompt_tokens=self.prompt_length,
            num_cached_tokens=self.num_cached or 0,
            prompt_logprobs=self._prompt_logprobs,
        )
        self._prompt_logprobs = None
        return self._output.take_deltas(header)

    def _banned_tokens(self) -> list[int]:
        banned = list(self._ending_ids) if len(self.tokens) < self._min_length else []
        if bad_words := self.request.bad_words:
            banned += bad_words.banned_after(self.tokens[self.prompt_length :], self._tokenizer)
        return banned

    def _write_next(self, logprobs: PositionLogprobs | None) -> None:
        token = self.tokens[self._num_written]
        self._num_written += 1
        is_stop_id = token in self._stop_ids
        is_shown = token not in self._ending_ids or (is_stop_id and self._params.include_stop_str_in_output)
        self._output.add(token, logprobs, is_shown=is_shown, may_stop=self._num_written > self._min_length)
        if self._output.stop_string is not None:
            self.finish_reason, self._stop_reason = "stop", self._output.stop_string
        elif token in self._ending_ids:
            self._finish("stop", token if is_stop_id else None)
        elif self._guide and self._guide.is_complete and self._num_written == self._full_length:
            self._finish("stop")
        elif self._num_written >= self._max_length:
            self._finish("length")

    def _finish(self, reason: str, stop_reason: int | None = None) -> None:
        self._output.finish(is_cut=reason == "length")
        if self._output.stop_string is None:
            self.finish_reason, self._stop_reason = reason, stop_reason
        else:  # it was in the text that was held back
            self.finish_reason, self._stop_reason = "stop", self._output.stop_string

    def _describe(self, drawn: Drawn) -> PositionLogprobs:
        token, logprob, rank, top = drawn
        ranked = [(token, logprob, rank)]
        ranked += [(other, value, place) for place, (other, value) in enumerate(top, 1) if other != token]
        spell = self._tokenizer.token_bytes
        return {i: Logprob(value, place, spell(i).decode(errors="replace")) for i, value, place in ranked}
