"""Writes an answer as Ollama's lines, or as the one object that joins them."""

import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime

from tokenmill.api.outputs import Delta, deltas_of, extend_update, whole_choice
from tokenmill.engine.events import ChoiceUpdate, ToolCall
from tokenmill.server.generation import Generation
from tokenmill.server.json_encoding import Encoded, Json, encode_in_pieces, encode_json
from tokenmill.server.ollama.fields import GenerateFields, OllamaFields
from tokenmill.server.openai.envelope import LogprobWriter
from tokenmill.server.reply import EventSource
from tokenmill.server.service import Call
from tokenmill.text.messages import call_arguments
from tokenmill.workers import run_in_worker

_YEAR_9000 = 2.2e11


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(min(max(seconds, 0), _YEAR_9000), UTC).isoformat().replace("+00:00", "Z")


def nanoseconds(seconds: float) -> int:
    """Rounds up from zero, since clients divide by durations."""
    return max(int(seconds * 1e9), 1)


def line_of(fields: OllamaFields, name: str, text: str = "", **others: object) -> Json:
    """Returns a line with this text, and with any thinking and tool calls that are not empty."""
    others = {key: value for key, value in others.items() if value}
    head = {"model": fields.model or name, "created_at": timestamp(time.time())}
    if isinstance(fields, GenerateFields):
        return head | {"response": text, **others, "done": False}
    return head | {"message": {"role": "assistant", "content": text, **others}, "done": False}


class LineWriter:
    def __init__(self, call: Call, fields: OllamaFields, generation: Generation) -> None:
        self._call, self._fields, self._generation = call, fields, generation
        self._started = time.monotonic()
        self._first_token_time: float | None = None
        self._token_ids: list[int] = []
        self._pieces: list[ToolCall] = []  # the call in progress is held, since a call is sent whole

    async def lines(self) -> EventSource:
        memory = self._generation.memory
        async for update in self._generation:
            self._first_token_time = self._first_token_time or time.monotonic()
            for delta in deltas_of(update):
                if line := self._line(delta):
                    yield line
            memory.remove(memory.size_of_tokens(update))

    async def whole(self) -> Encoded:
        joined: ChoiceUpdate = await anext(self._generation)
        self._first_token_time = time.monotonic()
        async for update in self._generation:
            extend_update(joined, update)
        line = self._line(whole_choice([joined]))
        return await run_in_worker(lambda: Encoded(encode_in_pieces(line)))

    def _line(self, delta: Delta) -> Json | None:
        self._token_ids += delta.token_ids
        calls, unparsed = self._whole_calls(delta.tool_calls, is_last=bool(delta.finish_reason))
        text = delta.text + unparsed
        if not (text or delta.reasoning or calls or delta.logprobs or delta.finish_reason):
            return None
        line = line_of(self._fields, self._call.model_name, text, thinking=delta.reasoning, tool_calls=calls)
        if delta.logprobs:
            writer = LogprobWriter(self._generation.tokenizer, as_ids=False)
            line["logprobs"] = writer.for_chat(delta.logprobs, self._fields.top_logprobs)["content"]
        return line | self._ending(delta.finish_reason) if delta.finish_reason else line

    def _whole_calls(self, pieces: Iterable[ToolCall], *, is_last: bool) -> tuple[list[Json], str]:
        """Returns the calls that have ended, and as text any whose arguments were cut short."""
        ended: list[list[ToolCall]] = []
        for piece in pieces:
            if piece.name is not None:
                ended.append(self._pieces)
                self._pieces = []
            self._pieces.append(piece)
        calls, unparsed = [], ""
        for call in filter(None, [*ended, self._pieces] if is_last else ended):
            first, text = call[0], "".join(piece.arguments for piece in call)
            if (arguments := _parse_arguments(text)) is None:
                unparsed += f"{first.name} {text}"
            else:
                calls.append(
                    {"id": first.id, "function": {"index": first.index, "name": first.name, "arguments": arguments}}
                )
        return calls, unparsed

    def _ending(self, reason: str) -> Json:
        now, usage, fields = time.monotonic(), self._generation.usage, self._fields
        first_token_time = self._first_token_time or now
        ending: Json = {
            "done": True,
            "done_reason": "length" if reason == "length" else "stop",
            "total_duration": nanoseconds(now - self._call.started),
            "load_duration": nanoseconds(self._call.load_seconds),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_cached_count": usage.cached_tokens,
            "prompt_eval_duration": nanoseconds(first_token_time - self._started),
            "eval_count": usage.completion_tokens,
            "eval_duration": nanoseconds(now - first_token_time),
        }
        if isinstance(fields, GenerateFields) and not (fields.raw or fields.images):
            ending["context"] = self._generation.prepared[0].request.prompt_token_ids + self._token_ids
        return ending


def _parse_arguments(text: str) -> Json | None:
    """Returns a call's arguments if they keep to a request's limits, since the client sends them back as an object."""
    with suppress(ValueError):
        if isinstance(arguments := call_arguments(text), dict):
            encode_json(arguments)  # Python reads numbers that JSON lacks
            return arguments
    return None
