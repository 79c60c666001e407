"""Writes an answer as a message's content blocks, and as the events that build them."""

import hashlib
from collections.abc import Iterator

from tokenmill.server.anthropic.fields import MessageFields
from tokenmill.server.functions import parse_arguments
from tokenmill.server.generation import Generation
from tokenmill.server.json_encoding import Json
from tokenmill.server.reply import EventSource
from tokenmill.server.turns.blocks import AnswerBlocks, Block, Change
from tokenmill.server.turns.packing import pack

_BLANKS: dict[str, Json] = {"reasoning": {"signature": ""}, "text": {}, "call": {"input": {}}}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter:
    def __init__(self, generation: Generation, fields: MessageFields, message_id: str) -> None:
        self._answer = AnswerBlocks(generation)
        self._head = {"id": message_id, "type": "message", "role": "assistant", "model": generation.model_name}
        self._max_tokens = generation.prepared[0].request.params.max_tokens or 0
        self._has_begun = False
        self._omits_thinking = fields.thinking is not None and fields.thinking.display == "omitted"

    async def message(self) -> Json:
        await self._answer.finish()
        content = [self._content(block) for block in self._answer.blocks]
        return self._head | {"content": content, **self._ending(), "usage": self._usage()}

    async def events(self) -> EventSource:
        await self._answer.begin()
        if not self._has_begun:
            yield self._opening()
        async for change in self._answer.changes():
            for event in self._block_events(change):
                yield event
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def keep_alive(self) -> list[Json]:
        return [{"type": "ping"} if self._has_begun else self._opening()]

    def _opening(self) -> Json:
        """Returns message_start. The cache hits may not be known yet, so message_delta corrects its usage."""
        self._has_begun = True
        message: Json = self._head | {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._usage()}
        return {"type": "message_start", "message": message}

    def _block_events(self, change: Change) -> Iterator[Json]:
        step, block, text = change
        if step == "open":
            content = self._content(block) | _BLANKS[block.type]
            yield {"type": "content_block_start", "index": block.index, "content_block": content}
        elif step == "close":
            if block.type == "reasoning":
                yield _delta(block, "signature_delta", "signature", self._signature(block))
            yield {"type": "content_block_stop", "index": block.index}
        elif not (block.type == "reasoning" and self._omits_thinking):
            yield _delta(block, *_DELTAS[block.type], text)

    def _content(self, block: Block) -> Json:
        if block.type == "text":
            return {"type": "text", "text": block.text}
        if block.type == "reasoning":
            thinking = "" if self._omits_thinking else block.text
            return {"type": "thinking", "thinking": thinking, "signature": self._signature(block)}
        # The input must be an object. An empty one for broken arguments might pass for a sound call.
        arguments = parse_arguments(block.text)
        tool_input = {"arguments": block.text} if arguments is None else arguments
        return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": tool_input}

    def _signature(self, block: Block) -> str:
        """Returns a thinking block's signature. Clients drop a block that has none, and the server never checks it."""
        return pack(block.text) if self._omits_thinking else hashlib.sha256(block.text.encode()).hexdigest()

    def _ending(self) -> Json:
        answer = self._answer
        if answer.stop_string is not None:
            reason = "stop_sequence"
        elif answer.finish_reason == "length":
            is_at_limit = answer.usage.completion_tokens >= self._max_tokens
            reason = "max_tokens" if is_at_limit else "model_context_window_exceeded"
        else:
            reason = "tool_use" if answer.finish_reason == "tool_calls" else "end_turn"
        return {"stop_reason": reason, "stop_sequence": answer.stop_string}

    def _usage(self) -> Json:
        """Returns the usage, whose three counts of input tokens add up to the prompt."""
        usage = self._answer.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": self._answer.reasoning_tokens},
        }


def _delta(block: Block, delta_type: str, key: str, text: str) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": delta_type, key: text}}
