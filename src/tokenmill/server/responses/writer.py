"""Writes an answer as a response's items, and as the events that build them."""

import itertools
import time
from collections.abc import AsyncIterator, Iterator

from tokenmill.server.errors import HttpError
from tokenmill.server.functions import custom_input
from tokenmill.server.reply import Json
from tokenmill.server.responses.tools import Toolbox
from tokenmill.server.turns.blocks import Block, BlockedAnswer, Change
from tokenmill.server.turns.packing import pack

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class ResponseWriter:
    def __init__(self, answer: BlockedAnswer, head: Json, toolbox: Toolbox, *, packs_reasoning: bool) -> None:
        """`head` has the response's fields that are known from the start."""
        self._answer = answer
        self._head: Json = head | {"error": None, "incomplete_details": None, "completed_at": None, "usage": None}
        self._toolbox = toolbox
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
        """All but the last."""
        await self._answer.begin()
        for event in self._opening():
            yield event
        async for change in self._answer.changes():
            self._has_items, self._open_block = True, None
            for event in self._item_events(change):
                yield event
            self._open_block = None if change.step == "close" else change.block

    def keep_alive(self) -> list[Json]:
        """Clients replace their snapshot at each response.in_progress, so once there are items it is an empty delta."""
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

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": kind, "sequence_number": next(self._numbers), **fields}

    def _opening(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from map(self._progress, ("response.created", "response.in_progress"))

    def _progress(self, kind: str) -> Json:
        return self._event(kind, response=self._head | {"status": "in_progress", "output": []})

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
            item: Json = (
                self._item(block) | {"status": "in_progress"} | ({} if block.kind == "call" else {"content": []})
            )
            item.pop("encrypted_content", None)
            yield self._event("response.output_item.added", output_index=block.index, item=item)
            if block.kind != "call":
                yield self._event("response.content_part.added", **self._place(block), part=_part(block))
        elif step == "grow":
            if not is_custom:
                yield self._delta(block, text)
        else:
            item = self._item(block)
            whole = item[key] if block.kind == "call" else block.text
            if is_custom:  # its text is known only once the arguments around it parse
                yield self._delta(block, whole)
            named = {"name": item["name"]} if block.kind == "call" else {}
            yield self._event(f"response.{stem}.done", **self._text_place(block), **named, **{key: whole})
            if block.kind != "call":
                yield self._event("response.content_part.done", **self._place(block), part=_part(block))
            yield self._event("response.output_item.done", output_index=block.index, item=item)

    def _delta(self, block: Block, text: str) -> Json:
        stem, _ = self._streamed_field(block)
        return self._event(f"response.{stem}.delta", **self._text_place(block), delta=text)

    def _streamed_field(self, block: Block) -> tuple[str, str]:
        """Returns the name that the block's text has in the types of events, and its key in the last of them."""
        if block.kind != "call":
            return "output_text" if block.kind == "text" else "reasoning_text", "text"
        if self._toolbox.origin(block.name).is_custom:
            return "custom_tool_call_input", "input"
        return "function_call_arguments", "arguments"

    def _place(self, block: Block) -> Json:
        place: Json = {"item_id": self._item_id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _text_place(self, block: Block) -> Json:
        return self._place(block) | ({"logprobs": []} if block.kind == "text" else {})

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self._head['id'].removeprefix('resp_')}_{block.index}"

    def _item(self, block: Block) -> Json:
        item: Json = {"id": self._item_id(block), "status": "completed" if block.is_whole else "incomplete"}
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant", "content": [_part(block)]}
        if block.kind == "reasoning":
            item |= {"encrypted_content": pack(block.text)} if self._packs_reasoning else {}
            return item | {"type": "reasoning", "summary": [], "content": [_part(block)]}
        name, namespace, is_custom = self._toolbox.origin(block.name)
        item |= {"call_id": block.call_id, "name": name} | ({"namespace": namespace} if namespace else {})
        if not is_custom:
            return item | {"type": "function_call", "arguments": block.text}
        return item | {"type": "custom_tool_call", "input": custom_input(block.text)}


def _part(block: Block) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
