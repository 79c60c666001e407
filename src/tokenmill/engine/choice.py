"""One choice of a request: what it needs from each step, and when it ends."""

from copy import copy
from typing import TYPE_CHECKING, Self

from tokenmill.backends.backend import Draw, Drawn
from tokenmill.engine.outputs import Delta, Logprob, PositionLogprobs
from tokenmill.engine.protocol import Request
from tokenmill.engine.sequence import Sequence
from tokenmill.errors import GenerationError
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.grammars.guide import Guide
from tokenmill.text.stop_strings import StopStrings
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.engine.images.layout import Layout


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
        self._detokenizer = Detokenizer(
            tokenizer, skip_special_tokens=params.skip_special_tokens, kept=request.kept_tokens
        )
        self._stop_strings = StopStrings(params.stop or (), include_match=params.include_stop_str_in_output)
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

        self._num_written = self._num_sent = self.prompt_length  # later tokens are forced, and await their scores
        self._full_length = self.prompt_length  # with the forced tokens that did not fit
        self._unsent_text: list[str] = []
        self._unsent_logprobs: list[PositionLogprobs] = []

    def __copy__(self) -> Self:
        """Of one without a guide."""
        twin = super().__copy__()
        for name in ("_detokenizer", "_stop_strings", "_unsent_text", "_unsent_logprobs"):
            setattr(twin, name, copy(getattr(self, name)))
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
        banned = tuple(self._ending_ids) if position < self._min_length and mask is None else ()
        history = self.tokens if self._penalized else ()
        return Draw(row, self._sampler, 0, position, top_logprobs, banned, history, self.prompt_length, mask)

    def accept(self, position: int, drawn: Drawn) -> None:
        token = drawn[0]
        if token < 0:
            raise GenerationError("the model's logits are not finite; its weights may be damaged")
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
        if self._params.logprobs is not None:
            self._unsent_logprobs.append(self._describe(drawn))
        self._write_next()
        while self._params.logprobs is None and self.finish_reason is None and self._num_written < len(self.tokens):
            self._write_next()

    def take_delta(self) -> Delta | None:
        """What has not been sent, if it is time to send it."""
        is_due = self.finish_reason is not None or (self.request.streamed and self._num_written > self._num_sent)
        return self._delta() if is_due else None

    def _delta(self) -> Delta:
        delta = Delta(
            request_id=self.request.id,
            index=self.index,
            text="".join(self._unsent_text),
            token_ids=self.tokens[self._num_sent : self._num_written],
            logprobs=None if self._params.logprobs is None else self._unsent_logprobs,
            finish_reason=self.finish_reason,
            stop_reason=self._stop_reason,
            num_prompt_tokens=self.prompt_length,
            num_cached_tokens=self.num_cached or 0,
            prompt_logprobs=self._prompt_logprobs,
        )
        self._num_sent = self._num_written
        self._unsent_text, self._unsent_logprobs, self._prompt_logprobs = [], [], None
        return delta

    def _write_next(self) -> None:
        token = self.tokens[self._num_written]
        self._num_written += 1
        is_stop_id = token in self._stop_ids
        if token not in self._ending_ids or (is_stop_id and self._params.include_stop_str_in_output):
            self._write(self._detokenizer.push(token))
        if self.finish_reason is not None:
            return
        if token in self._ending_ids:
            self._finish("stop", token if is_stop_id else None)
        elif self._guide and self._guide.is_complete and self._num_written == self._full_length:
            self._finish("stop")
        elif self._num_written >= self._max_length:
            self._finish("length")

    def _write(self, piece: str) -> None:
        self._stop_strings.is_armed = self._num_written > self._min_length
        self._unsent_text.append(self._stop_strings.push(piece))
        if (stop := self._stop_strings.match) is not None:
            self.finish_reason, self._stop_reason = "stop", stop

    def _finish(self, reason: str, stop_reason: int | None = None) -> None:
        self.finish_reason, self._stop_reason = reason, stop_reason
        self._write(self._detokenizer.flush())
        self._unsent_text.append(self._stop_strings.flush())

    def _describe(self, drawn: Drawn) -> PositionLogprobs:
        token, logprob, rank, top = drawn
        ranked = [(token, logprob, rank)]
        ranked += [(other, value, place) for place, (other, value) in enumerate(top, 1) if other != token]
        spell = self._tokenizer.token_bytes
        return {i: Logprob(value, place, spell(i).decode(errors="replace")) for i, value, place in ranked}
