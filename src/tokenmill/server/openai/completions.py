"""Handles POST /v1/completions."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from tokenmill.api.inputs import Prepared
from tokenmill.api.outputs import Delta
from tokenmill.engine.events import PositionLogprobs
from tokenmill.errors import InvalidInputError, renaming
from tokenmill.server.generation import Generation
from tokenmill.server.json_encoding import Encoded, Json
from tokenmill.server.openai.envelope import Envelope, empty_chunk
from tokenmill.server.openai.fields import CompletionFields, check_logprobs
from tokenmill.server.reply import Events
from tokenmill.server.service import Call
from tokenmill.text.detokenizer import Detokenizer
from tokenmill.text.infill import infill_ending_ids, infill_prompt
from tokenmill.text.tokenizer import Tokenizer

_MAX_PROMPT_ENTRIES = 2**22


async def create_completion(call: Call, fields: CompletionFields) -> Encoded | Events:
    """Continues a prompt as it stands, or scores it."""
    model, settings = await call.use_model(fields.model), call.service.settings
    tokenizer = model.loaded.tokenizer
    check_logprobs("logprobs", fields.logprobs, settings)
    if fields.suffix and fields.echo:
        raise InvalidInputError("suffix", "cannot be used with echo", "leave one out")
    seqs = len(fields.prompts()) * fields.seqs_per_prompt
    call.reserve(seqs)
    fields.check_copies(seqs)
    prompt_offsets: list[list[int]] = []  # for prompts that are echoed with their logprobs

    def prepare() -> Iterator[Prepared]:
        scored = {fields.prompt_logprobs, fields.logprobs if fields.echo else None}
        alternatives = max((count for count in scored if count is not None), default=None)
        max_tokens = model.max_tokens(fields.token_limits, settings.profile.completion_max_tokens, fields.min_tokens)
        params = fields.sampling_params(settings, max_tokens=max_tokens, prompt_logprobs=alternatives)
        entries, per_token = 0, _entries_per_prompt_token(fields, alternatives)
        for prompt in fields.prompts():
            inputs = _engine_prompt(prompt, fields.suffix, tokenizer)
            with renaming({**fields.format_names, "prompt_token_ids": "prompt"}):
                prepared = model.loaded.prepare_prompt(inputs, params, add_special_tokens=fields.add_special_tokens)
            text, request = prepared.text, prepared.request
            entries += len(request.prompt_token_ids) * per_token
            if entries > _MAX_PROMPT_ENTRIES:
                problem = f"would come back as over {_MAX_PROMPT_ENTRIES} tokens and logprobs"
                raise InvalidInputError("prompt", problem, "split the request, or lower n or logprobs")
            if fields.suffix:
                request = replace(request, eos_token_ids=request.eos_token_ids.union(infill_ending_ids(tokenizer)))
            if text is None and fields.echo:
                text = tokenizer.decode(request.prompt_token_ids)
            if fields.echo and fields.logprobs is not None:
                prompt_offsets.append(_prompt_offsets(tokenizer, request.prompt_token_ids, text or ""))
            yield Prepared(text, request)

    generation = await Generation.start(call, model, prepare, fields)
    envelope = Envelope(call, fields, generation, "cmpl-")
    writer = _ChoiceWriter(fields, generation, envelope, prompt_offsets)
    if fields.stream:
        return envelope.stream(settings.profile.completion_chunk_object, writer, _empty_choice, has_opening=False)
    return await envelope.whole("text_completion", writer)


def completion_while_loading(call: Call, fields: CompletionFields) -> list[Json]:
    return [empty_chunk(call, "cmpl-", call.service.settings.profile.completion_chunk_object, {"text": ""})]


def _empty_choice(index: int) -> Json:
    return {"index": index, "text": "", "logprobs": None, "finish_reason": None}


def _entries_per_prompt_token(fields: CompletionFields, alternatives: int | None) -> int:
    """Returns how many entries a prompt token adds to the answer. Echoes cost the engine nothing, so need a limit."""
    scores = 0 if alternatives is None else 1 + alternatives
    if fields.echo:
        return fields.n * max(scores, 1)
    return scores + (fields.n if fields.return_token_ids else 0)


def _engine_prompt(prompt: object, suffix: str, tokenizer: Tokenizer) -> object:
    if isinstance(prompt, str):
        return infill_prompt(tokenizer, prompt, suffix) if suffix else prompt
    if suffix:
        raise InvalidInputError("suffix", "needs a prompt that is text, not token ids")
    return {"prompt_token_ids": prompt}


class _Offsets:
    """Tracks where each token starts in a text."""

    def __init__(self, tokenizer: Tokenizer, start: int, *, skip_special_tokens: bool) -> None:
        self.end = start
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=skip_special_tokens)

    def advance(self, tokens: Iterable[int]) -> Iterator[int]:
        for token in tokens:
            start = self.end
            self.end += len(self._detokenizer.push(token))
            yield start


def _prompt_offsets(tokenizer: Tokenizer, tokens: list[int], text: str) -> list[int]:
    offsets = _Offsets(tokenizer, 0, skip_special_tokens=False)
    starts = list(offsets.advance(tokens))
    added = max(offsets.end - len(text), 0)  # a BOS or a leading space that the text does not have
    return [max(start - added, 0) for start in starts]


class _ChoiceWriter:
    """Writes the entries of `choices`, with the echo of the prompt and the logprobs."""

    def __init__(
        self, fields: CompletionFields, generation: Generation, envelope: Envelope, prompt_offsets: list[list[int]]
    ) -> None:
        self._prompt_offsets = prompt_offsets
        self._fields = fields
        self._generation = generation
        self._envelope = envelope
        self._offsets: dict[int, _Offsets] = {}  # by choice
        self._scores: dict[int, list[PositionLogprobs | None]] = {}  # by prompt
        self._held: dict[int, list[Delta]] = defaultdict(list)

    def __call__(self, delta: Delta) -> Iterator[Json]:
        """Yields a delta's entries. Only a prompt's first choice scores it, so with `echo` the others wait for that."""
        prompt_index = delta.index // self._generation.n
        if delta.prompt_logprobs:
            self._scores[prompt_index] = delta.prompt_logprobs
        if self._fields.echo and self._fields.logprobs is not None and prompt_index not in self._scores:
            self._held[prompt_index].append(delta)
        else:
            yield from (self._write(ready, prompt_index) for ready in [delta, *self._held.pop(prompt_index, ())])

    def _write(self, delta: Delta, prompt_index: int) -> Json:
        is_first = delta.index not in self._offsets
        prompt = self._generation.prepared[prompt_index]
        echo = (prompt.text or "") if is_first and self._fields.echo else ""
        if is_first:
            skips = self._fields.skip_special_tokens
            self._offsets[delta.index] = _Offsets(self._generation.tokenizer, len(echo), skip_special_tokens=skips)
        logprobs = None
        if delta.logprobs is not None:
            tokens, offsets = delta.token_ids, self._offsets[delta.index].advance(delta.token_ids)
            rows: list[PositionLogprobs | None] = list(delta.logprobs)
            if is_first and self._fields.echo:
                tokens, rows = prompt.request.prompt_token_ids + tokens, self._scores[prompt_index] + rows
                offsets = chain(self._prompt_offsets[prompt_index], offsets)
            logprobs = self._envelope.logprobs.for_completion(tokens, rows, offsets)
        return {"text": echo + delta.text, "logprobs": logprobs} | self._envelope.ending(delta)
