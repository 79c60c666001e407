"""Defines the sequence of one choice: how its next token is sampled, and what that token commits it to."""

from collections import abc
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenmill.backends.backend import NO_LOGPROBS, SampleRequest, SampleResult, Sampling
from tokenmill.backends.cpu._native import SequenceBreakers, dry_penalties
from tokenmill.engine.job import Job
from tokenmill.engine.request import Request
from tokenmill.engine.sequence import RequestSequence
from tokenmill.errors import GenerationError
from tokenmill.text.grammars.guide import Guide
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.engine.images.layout import ImageLayout

_NOT_FINITE = (
    "the model's logits are not finite: a value is beyond the range of the KV cache's type, or the weights are "
    "damaged; try `kv_cache_dtype` f32"
)


class GeneratingSequence(RequestSequence):
    """Samples and commits one choice's tokens. An `OutputProcessor` turns them into text."""

    images: "ImageLayout | None" = None

    def __init__(
        self,
        request: Request,
        job: Job[Any],
        index: int,
        seed: int,
        make_sampler: abc.Callable[[Sampling], object],
        tokenizer: Tokenizer,
        max_model_len: int,
    ) -> None:
        """Makes no copy of the prompt and no sampler yet, since thousands of sequences may wait."""
        super().__init__(request, job)
        params = self._params = request.params
        self.index, self.seed = index, seed
        self.sibling_salt = request.id.encode() if params.n > 1 or params.best_of > 1 else None
        self.disk_salt, self.owner, self.saves_to_disk = request.disk_salt, request.owner, index == 0
        # A logits processor must see each position once, so it cannot be shown a draft.
        self.may_draft = params.best_of == 1 and params.num_assistant_tokens != 0 and not request.logits_processor
        # The tokens from this position on are known, but wait for their logprobs. Choice 0 scores the prompt.
        self.num_reported = 1 if params.prompt_logprobs is not None and index == 0 else self.prompt_length
        self._make_sampler = make_sampler
        self._tokenizer = tokenizer
        is_guided = request.grammar or request.thinking_budget
        self._guide = Guide(tokenizer, request.grammar, request.thinking_budget) if is_guided else None
        self.held: SampleResult | None = None  # a sampled token that waits for the grammar to follow it
        self._forced: list[int] = []  # what the grammar forces after the held token
        self._draft_masks: dict[int, bytes | None] | None = None  # for the next step, by the draft's length
        self._step_masks: dict[int, bytes | None] = {}  # of the latest step, by position
        self._ending_ids = request.ending_token_ids
        self._min_length = self.prompt_length + params.min_tokens
        self.max_length = self.prompt_length + request.max_new_tokens(max_model_len)
        self._guided_length = self.prompt_length  # with the forced tokens that max_tokens cut off
        self._top_logprobs = NO_LOGPROBS if params.logprobs is None else params.logprobs
        self._has_penalties = bool(
            params.presence_penalty or params.frequency_penalty or params.repetition_penalty not in (None, 1)
        )

    @cached_property
    def _sampler(self) -> object:
        return self._make_sampler(Sampling.of(self._params, self.seed, self.index))

    @property
    def first_output(self) -> int:
        return self.num_reported - 1

    @property
    def tokens_left(self) -> int:
        return self.max_length - len(self.tokens)

    @property
    def max_draft_length(self) -> int:
        room, wanted = self.tokens_left - 1, self._params.num_assistant_tokens
        return room if wanted is None else min(room, wanted)

    @property
    def completes_grammar(self) -> bool:
        """Returns whether the tokens reported so far are a whole match, to which the grammar can add nothing."""
        return self._guide is not None and self._guide.is_complete and self.num_reported == self._guided_length

    def set_images(self, images: "ImageLayout") -> None:
        """Attaches the encoded images. This must happen before the sequence is scheduled."""
        self.images, self.image_digests, self.unsplittable_spans = images, images.digests, images.unsplittable_spans

    def sample_requests(self, first_row: int, positions: range, draft: list[int]) -> list[SampleRequest]:
        """Says what to do with consecutive rows of logits, which predict the tokens at `positions`.

        A known token is scored. A token after part of the draft is sampled as if that part had been accepted.
        """
        num_committed = len(self.tokens)
        if self._guide:
            masks, self._draft_masks = self._draft_masks or self._guide.masks_along(draft), None
            self._step_masks = {num_committed + length: mask for length, mask in masks.items()}
        requests = []
        for row, position in enumerate(positions, first_row):
            if position < self.num_reported:  # a grammar has forced it since the step was planned
                continue
            if position < num_committed:
                is_prompt = position < self.prompt_length
                top_logprobs = (self._params.prompt_logprobs or 0) if is_prompt else self._top_logprobs
                requests.append(SampleRequest(row, None, self.tokens[position], position, top_logprobs))
            elif not self._guide or position in self._step_masks:
                mask = self._step_masks.get(position)
                requests.append(self.next_token_request(row, draft[: position - num_committed], mask))
        return requests

    def next_token_request(self, row: int, draft: list[int], mask: bytes | None) -> SampleRequest:
        """Returns the request that samples the token after the committed ones and `draft`."""
        position = len(self.tokens) + len(draft)
        banned = self._banned_tokens(draft) if mask is None else ()
        history, num_from_prompt = self._penalized_tokens(draft)
        breakers = self.request.dry_breakers
        penalties = self._dry_penalties(draft, breakers) if breakers else ()
        return SampleRequest(
            row, self._sampler, 0, position, self._top_logprobs, banned, history, num_from_prompt, mask, penalties
        )

    def _latest_tokens(self, draft: list[int], count: int | None) -> list[int]:
        """Returns the last `count` of the committed tokens and the draft, or all if it is None or -1."""
        length = len(self.tokens) + len(draft)
        if count is None or not 0 <= count < length:  # without a draft, this avoids copying the context
            return self.tokens + draft if draft else self.tokens
        first = length - count
        return self.tokens[first:] + draft[max(first - len(self.tokens), 0) :]

    def _dry_penalties(self, draft: list[int], breakers: SequenceBreakers) -> list[tuple[int, float]]:
        params = self._params
        window = self._latest_tokens(draft, params.dry_penalty_last_n)
        return dry_penalties(window, breakers, params.dry_multiplier, params.dry_base, params.dry_allowed_length)

    def _penalized_tokens(self, draft: list[int]) -> tuple[abc.Sequence[int], int]:
        """Returns the tokens that the penalties count, and how many of those are the prompt's."""
        if not self._has_penalties:
            return (), self.prompt_length
        window = self._latest_tokens(draft, self._params.repeat_last_n)
        return window, max(len(window) - self._num_generated(draft), 0)

    def _num_generated(self, draft: list[int]) -> int:
        return len(self.tokens) + len(draft) - self.prompt_length

    @property
    def next_token_mask(self) -> bytes | None:
        return self._guide.mask if self._guide else None

    def hold(self, result: SampleResult) -> bool:
        """Sets a step's last token aside until the grammar has followed it, and returns whether that is needed."""
        is_sampled = self.num_reported == len(self.tokens) < self.max_length
        if not (self.request.grammar and is_sampled and result[0] >= 0 and result[0] not in self._ending_ids):
            return False
        self.held, self.lookahead = result, []
        return True

    def follow_grammar(self) -> None:
        """Does the grammar's costly work, for the held token or else along the draft. Any thread may do it."""
        assert self._guide
        if self.held:
            self._forced = self._guide.advance(self.held[0])
        else:
            self._draft_masks = self._guide.masks_along(self.draft)

    def goes_on_after(self, request: SampleRequest) -> bool:
        """Returns whether the request samples a new token that is not the last one allowed."""
        return request.sampler is not None and self.tokens_left > 1

    def commit(self, result: SampleResult) -> abc.Sequence[SampleResult]:
        """Takes the result for the first unreported position, and returns the tokens that can now be reported."""
        token, position = result[0], self.num_reported
        if token < 0:
            raise GenerationError(_NOT_FINITE)
        if position >= self.max_length:  # with max_tokens=0
            self.is_finished = True
            return []
        if position == len(self.tokens):
            self.is_finished = token in self._ending_ids
            forced = self._forced if self.held else []
            if self._guide and not (self.held or self.is_finished):  # within a draft, whose masks are known
                forced = self._guide.advance(token, needs_mask=False)
                self._guide.mask = self._step_masks.get(position + 1 + len(forced))
            self.held = None
            if position == self.prompt_length:  # until now it shared the request's list
                self.tokens = list(self.tokens)
            self.tokens += [token, *forced][: self.tokens_left]
            self.lookahead = []
            self._guided_length = position + 1 + len(forced)
        reported = [result]
        if position >= self.prompt_length and self._params.logprobs is None:  # forced tokens need no logits
            reported += [(forced_token, 0.0, 0, []) for forced_token in self.tokens[position + 1 :]]
        self.num_reported += len(reported)
        if position >= self.prompt_length and (self.num_reported >= self.max_length or self.completes_grammar):
            self.is_finished = True
        return reported

    def _banned_tokens(self, draft: list[int]) -> list[int]:
        banned = list(self._ending_ids) if len(self.tokens) + len(draft) < self._min_length else []
        if bad_words := self.request.bad_words:
            banned += bad_words.banned_after(self.tokens[self.prompt_length :] + draft, self._tokenizer)
        if ids := self.request.bad_word_ids:
            banned += ids.banned_after(self._latest_tokens(draft, min(ids.lookback, self._num_generated(draft))))
        return banned
