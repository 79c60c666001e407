"""Writes an answer as a response's items, and as the events that build them."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator

from tokenmill.server.errors import HttpError
from tokenmill.server.functions import custom_input
from tokenmill.server.json_encoding import Json
from tokenmill.server.responses.tools import ResponseTools
from tokenmill.server.turns.blocks import AnswerBlocks, Block, Change
from tokenmill.server.turns.packing import pack

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseWriter:
    def __init__(self, answer: AnswerBlocks, head: Json, tools: ResponseTools, *, packs_reasoning: bool) -> None:
        """Starts a response from `head`, which has the fields that are known before the first token."""
        self._answer = answer
        self._head: Json = head | {"error": None, "incomplete_details": None, "completed_at": None, "usage": None}
        self._tools = tools
        self._packs_reasoning = packs_reasoning
        self._numbers = itertools.count()
        self._has_begun = self._has_items = False
        self._open_block: Block | None = None  # the one that may get a delta, as far as the client has been told

    def response(self) -> Json:
        response = self._with_output()
        if self._answer.finish_reason == "length":
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed", "completed_at": int(time.time())}

    async def events(self) -> AsyncIterator[Json]:
        """Yields the stream's events, apart from the last."""
        await self._answer.begin()
        for event in self._opening():
            yield event
        async for change in self._answer.changes():
            self._has_items, self._open_block = True, None
            for event in self._item_events(change):
                yield event
            self._open_block = None if change.step == "close" else change.block

    def keep_alive(self) -> list[Json]:
        """Returns keep-alive events. Clients reset at response.in_progress, so once items exist these are deltas."""
        if not self._has_begun:
            return list(self._opening())
        if not self._has_items:
            return [self._progress("response.in_progress")]
        return [self._delta(self._open_block, "")] if self._open_block else []

    def last_event(self, response: Json) -> Json:
        return self._event(f"response.{response['status']}", response=response)

    def failure_events(self, error: HttpError) -> Iterator[Json]:
        yield from self._opening()
        # The specification has the fields at the top, and the SDK raises only on a nested error.
        yield self._event("error", code=error.code, message=error.message, param=error.param, **error.body())
        cause = {"code": "server_error", "message": error.message}
        yield self.last_event(self._with_output() | {"status": "failed", "error": cause})

    def _event(self, event_type: str, **fields: object) -> Json:
        return {"type": event_type, "sequence_number": next(self._numbers), **fields}

    def _opening(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from map(self._progress, ("response.created", "response.in_progress"))

    def _progress(self, event_type: str) -> Json:
        return self._event(event_type, response=self._head | {"status": "in_progress", "output": []})

    def _with_output(self) -> Json:
        counts = self._answer.usage
        usage = {
            "input_tokens": counts.prompt_tokens,
            "input_tokens_details": {"cached_tokens": counts.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": counts.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self._answer.reasoning_tokens},
            "total_tokens": counts.prompt_tokens + counts.completion_tokens,
        }
        return self._head | {"output": [self._item(block) for block in self._answer.blocks], "usage": usage}

    def _item_events(self, change: Change) -> Iterator[Json]:
        step, block, text = change
        stem, key = self._streamed_field(block)
        is_custom = stem == "custom_tool_call_input"
        if step == "open":
            content: Json = {} if block.type == "call" else {"content": []}
            item = self._item(block) | content | {"status": "in_progress"}
            item.pop("encrypted_content", None)
            yield self._event("response.output_item.added", output_index=block.index, item=item)
            if block.type != "call":
                yield self._event("response.content_part.added", **self._position(block), part=_part(block))
        elif step == "grow":
            if not is_custom:
                yield self._delta(block, text)
        else:
            item = self._item(block)
            whole = item[key] if block.type == "call" else block.text
            if is_custom:  # its text is known only once the arguments around it parse
                yield self._delta(block, whole)
            named = {"name": item["name"]} if block.type == "call" else {}
            yield self._event(f"response.{stem}.done", **self._text_position(block), **named, **{key: whole})
            if block.type != "call":
                yield self._event("response.content_part.done", **self._position(block), part=_part(block))
            yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _delta(self, block: Block, text: str) -> Json:
        stem, _ = self._streamed_field(block)
        return self._event(f"response.{stem}.delta", **self._text_position(block), delta=text)

    def _streamed_field(self, block: Block) -> tuple[str, str]:
        """Returns the name that the block's text has in the types of events, and its key in the last of them."""
        if block.type != "call":
            return "output_text" if block.type == "text" else "reasoning_text", "text"
        if self._tools.origin(block.name).is_custom:
            return "custom_tool_call_input", "input"
        return "function_call_arguments", "arguments"

    def _position(self, block: Block) -> Json:
        position: Json = {"item_id": self._item_id(block), "output_index": block.index}
        return position if block.type == "call" else position | {"content_index": 0}

    def _text_position(self, block: Block) -> Json:
        return self._position(block) | ({"logprobs": []} if block.type == "text" else {})

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.type]}_{self._head['id'].removeprefix('resp_')}_{block.index}"

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "completed" if block.is_whole else "incomplete"}
        if block.type == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.type == "reasoning":
            item |= {"encrypted_content": pack(block.text)} if self._packs_reasoning else {}
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        name, namespace, is_custom = self._tools.origin(block.name)
        item |= {"call_id": block.call_id, "name": name} | ({"namespace": namespace} if namespace else {})
        if not is_custom:
            return item | {"type": "function_call", "arguments": block.text}
        return item | {"type": "custom_tool_call", "input": custom_input(block.text)}


def _part(block: Block) -> Json:
    if block.type == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
