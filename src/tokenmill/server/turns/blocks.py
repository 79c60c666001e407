"""Groups a choice's events into blocks of reasoning, of text and of one call each."""

from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenmill.engine.events import ChoiceUpdate, Finish, Reasoning, Text, ToolCall
from tokenmill.server.functions import parse_arguments
from tokenmill.server.generation import Generation

BlockType = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    type: BlockType
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_whole: bool = False

    @property
    def text(self) -> str:
        """Returns the block's text, which for a call is its arguments."""
        return "".join(self.pieces)


class Change(NamedTuple):
    """Says that a block was opened, grew by `text`, or was closed."""

    step: Literal["open", "grow", "close"]
    block: Block
    text: str = ""


class AnswerBlocks:
    """Builds an answer's blocks as it is generated. One is open at a time, and there is always at least one."""

    def __init__(self, generation: Generation) -> None:
        self.blocks: list[Block] = []
        self.usage = generation.usage
        self.reasoning_tokens = 0
        self.finish_reason: str | None = None
        self.stop_string: str | None = None
        self._generation = generation
        self._first: ChoiceUpdate | None = None
        self._held_tokens = 0  # tokens that have produced no text yet, and count with the next block that grows

    async def begin(self) -> None:
        """Waits for the first update. By then an early failure has been raised, and the cache hits are known."""
        if self._first is None:
            self._first = await anext(self._generation)

    async def changes(self) -> AsyncIterator[Change]:
        await self.begin()
        update = self._first
        while update:
            for change in self._take(update):
                yield change
            update = await anext(self._generation, None)

    async def finish(self) -> None:
        async for _ in self.changes():
            pass

    def _take(self, update: ChoiceUpdate) -> Iterator[Change]:
        self._held_tokens += len(update.token_ids)
        for event in update.events:
            match event:
                case Reasoning(text):
                    yield from self._grow("reasoning", text)
                case Text(text):
                    yield from self._grow("text", text)
                case ToolCall(name=str(name)):
                    yield from self._open("call", event.id or "", name)
                case ToolCall(arguments=arguments):
                    yield from self._grow("call", arguments)
                case Finish():
                    yield from self._finish(event)

    def _finish(self, finish: Finish) -> Iterator[Change]:
        self.finish_reason = finish.reason
        self.stop_string = finish.stop_reason if isinstance(finish.stop_reason, str) else None
        if not self.blocks:
            yield from self._open("text")
        last = self.blocks[-1]
        is_cut = finish.reason == "length" or (last.type == "call" and self.stop_string is not None)
        last.is_whole = not is_cut or (last.type == "call" and parse_arguments(last.text) is not None)
        yield Change("close", last)

    def _open(self, block_type: BlockType, call_id: str = "", name: str = "") -> Iterator[Change]:
        if self.blocks:
            self.blocks[-1].is_whole = True
            yield Change("close", self.blocks[-1])
        self.blocks.append(Block(len(self.blocks), block_type, call_id, name))
        yield Change("open", self.blocks[-1])

    def _grow(self, block_type: BlockType, text: str) -> Iterator[Change]:
        if not self.blocks or self.blocks[-1].type != block_type:
            yield from self._open(block_type)
        if block_type == "reasoning":
            self.reasoning_tokens += self._held_tokens
        self._held_tokens = 0
        self.blocks[-1].pieces.append(text)
        yield Change("grow", self.blocks[-1], text)
