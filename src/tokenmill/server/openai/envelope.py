"""Writes what completions and chat completions share: the id, the model, the usage and the logprobs."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tokenmill.api.outputs import Delta, deltas_of
from tokenmill.engine.events import ChoiceUpdate, Logprob, PositionLogprobs
from tokenmill.server.generation import Generation, Usage
from tokenmill.server.json_encoding import Encoded, Json, encode_in_pieces, encode_json
from tokenmill.server.openai.fields import GenerationFields
from tokenmill.server.reply import Events, EventSource
from tokenmill.server.service import Call
from tokenmill.text.tokenizer import Tokenizer

# Turns a delta into entries of `choices`. A whole answer is one delta for each choice.
WriteChoices = Callable[[Delta], Iterable[Json]]  # a generator, so that its work is done where it is read

_PIECE_BYTES = 2**16
_MANY_TOKENS = 16  # an update with more, such as a beam's, is encoded in pieces


@dataclass(frozen=True)
class LogprobWriter:
    """Writes logprobs with iterators in place of lists, so that their entries are made as they are encoded."""

    tokenizer: Tokenizer
    as_ids: bool

    def for_chat(self, rows: Iterable[PositionLogprobs], alternatives: int) -> Json:
        """Returns a chat choice's logprobs. Each row's first key is the token that was generated."""

        def entry(token: int, row: PositionLogprobs) -> Json:
            token_bytes = list(self.tokenizer.token_bytes(token))
            return {"token": self._name(token), "logprob": row[token].logprob, "bytes": token_bytes}

        def best(row: PositionLogprobs) -> list[Json]:
            return [entry(token, row) for token in sorted(row, key=lambda token: -row[token].logprob)[:alternatives]]

        content = (entry(next(iter(row)), row) | {"top_logprobs": best(row)} for row in rows)
        return {"content": content, "refusal": None}

    def for_completion(
        self, tokens: Sequence[int], rows: Sequence[PositionLogprobs | None], offsets: Iterable[int]
    ) -> Json:
        return {
            "tokens": map(self._name, tokens),
            "token_logprobs": (row[token].logprob if row else None for token, row in zip(tokens, rows, strict=True)),
            "top_logprobs": (self._by_name(row) if row else None for row in rows),
            "text_offset": offsets,
        }

    def _by_name(self, row: PositionLogprobs) -> dict[str, float]:
        named: dict[str, float] = {}
        for token, entry in row.items():
            named.setdefault(self._name(token), entry.logprob)  # of two that read alike, the actual one is first
        return named

    def _name(self, token: int) -> str:
        if self.as_ids:
            return f"token_id:{token}"
        token_bytes = self.tokenizer.token_bytes(token)
        try:
            return token_bytes.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token_bytes)


def _by_token_id(rows: Iterable[PositionLogprobs | None]) -> Iterator[Json | None]:
    """Returns logprobs in the shape of vLLM's `prompt_logprobs`."""

    def fields(entry: Logprob) -> Json:
        return {"logprob": entry.logprob, "rank": entry.rank, "decoded_token": entry.decoded_token}

    return ({str(token): fields(entry) for token, entry in row.items()} if row else None for row in rows)


def empty_chunk(call: Call, id_prefix: str, object_type: str, choice: Json) -> Json:
    """Returns a chunk that keeps a stream alive while its model loads."""
    head = {"id": id_prefix + call.id, "created": int(time.time()), "model": call.model_name, "object": object_type}
    return head | {"choices": [{"index": 0, "logprobs": None, "finish_reason": None} | choice]}


class Envelope:
    def __init__(self, call: Call, fields: GenerationFields, generation: Generation, id_prefix: str) -> None:
        self.logprobs = LogprobWriter(generation.tokenizer, fields.return_tokens_as_token_ids)
        self._call = call
        self._fields = fields
        self._generation = generation
        self._head = {"id": id_prefix + call.id, "created": int(time.time()), "model": generation.model_name}
        self._with_usage = fields.stream_options.include_usage or call.service.settings.enable_force_include_usage
        self._with_prompt_ids: set[int] = set()  # the choices whose prompt has been sent
        self._unfinished = set(range(len(generation.prepared) * generation.n))

    def stream(
        self, object_type: str, write: WriteChoices, write_empty: Callable[[int], Json], *, has_opening: bool
    ) -> Events:
        """Streams the answer. `write_empty` makes a keep-alive choice, as many clients fail on a chunk with none."""
        head = self._head | {"object": object_type}
        if self._call.outbox:
            self._call.outbox.flush_interval = self._fields.stream_options.flush_interval

        def keep_alive() -> list[Json]:
            return [self._chunk(head, write_empty(min(self._unfinished)))] if self._unfinished else []

        return Events(self._stream(head, write, write_empty), keep_alive, has_opening)

    async def whole(self, object_type: str, write: WriteChoices) -> Encoded:
        """Returns the whole answer. Each choice is encoded as it ends, since JSON takes less memory than objects."""
        generation = self._generation
        choices: dict[int, list[bytes]] = {}
        async for delta in generation.whole_choices():
            for choice in write(delta):
                choices[choice["index"]] = await self._encode(choice)
        fields = self._head | {"object": object_type, "usage": _usage(generation.usage)} | generation.verbose_fields()
        return _with_choices(fields, [choices[index] for index in sorted(choices)])

    def ending(self, delta: Delta) -> Json:
        """Returns the fields that a choice has on both routes."""
        entry: Json = {"index": delta.index, "finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
        if self._fields.return_token_ids:
            entry["token_ids"] = delta.token_ids
            if delta.index not in self._with_prompt_ids:
                self._with_prompt_ids.add(delta.index)
                request = self._generation.prepared[delta.index // self._generation.n].request
                entry["prompt_token_ids"] = request.prompt_token_ids
        if self._fields.prompt_logprobs is not None and delta.prompt_logprobs:
            entry["prompt_logprobs"] = _by_token_id(delta.prompt_logprobs)
        return entry

    async def _encode(self, choice: Json) -> list[bytes]:
        """Encodes a choice of any size, while other requests go on, and counts its bytes in the answer's memory."""
        pieces, buffer = [], bytearray()
        for piece in encode_in_pieces(choice):
            self._generation.memory.add(len(piece))
            buffer += piece
            if len(buffer) >= _PIECE_BYTES:
                pieces.append(bytes(buffer))
                buffer.clear()
            await self._call.pace()
        return [*pieces, bytes(buffer)]

    def _chunk(self, head: Json, choice: Json) -> Json:
        chunk = head | {"choices": [choice]}
        if self._fields.stream_options.continuous_usage_stats:
            chunk["usage"] = _usage(self._generation.usage)
        elif self._with_usage:
            chunk["usage"] = None
        return chunk

    def _progress(self, update: ChoiceUpdate) -> Json:
        counts = {
            "total": update.num_prompt_tokens,
            "cache": update.num_cached_tokens,
            "processed": update.num_read_tokens,
        }
        return counts | {"time_ms": round(1000 * (time.monotonic() - self._call.started))}

    async def _stream(self, head: Json, write: WriteChoices, write_empty: Callable[[int], Json]) -> EventSource:
        scores_prompts = self._generation.prepared[0].request.params.prompt_logprobs is not None
        memory = self._generation.memory
        started: set[int] = set()
        async for update in self._generation:
            if update.num_read_tokens is not None:
                yield self._chunk(head, write_empty(update.index)) | {"prompt_progress": self._progress(update)}
                continue
            # With scores, a choice's first chunk may have an entry for each of the prompt's tokens.
            is_large = (scores_prompts and update.index not in started) or len(update.token_ids) > _MANY_TOKENS
            started.add(update.index)
            for choice in (choice for delta in deltas_of(update) for choice in write(delta)):
                chunk = self._chunk(head, choice)
                if choice["finish_reason"]:
                    self._unfinished.discard(choice["index"])
                    if choice["index"] == 0:
                        chunk |= self._generation.verbose_fields()
                if is_large:
                    pieces = await self._encode(*chunk.pop("choices"))
                    yield _with_choices(chunk, [pieces])
                    memory.remove(sum(map(len, pieces)))
                else:
                    yield chunk
            memory.remove(memory.size_of_tokens(update))
        if self._with_usage:
            yield head | {"choices": [], "usage": _usage(self._generation.usage)}


def _with_choices(fields: Json, choices: Iterable[list[bytes]]) -> Encoded:
    """Returns an object with these fields, and with choices that are already encoded."""
    body = Encoded([encode_json(fields).removesuffix(b"}"), b',"choices":['])
    for number, pieces in enumerate(choices):
        body += [b",", *pieces] if number else pieces
    body.append(b"]}")
    return body


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
