"""Describes how a model writes tool calls and reasoning. The scanner, the grammars and the prompts follow these."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Literal

# Placeholders in framing, for what differs from call to call.
NAME = "{name}"  # the tool's name, said again
ID = "{id}"  # a count or an id, which the model chooses and the scanner passes over
TYPE = "{type}"  # an argument's type
ID_PATTERN = "[0-9A-Za-z_-]{1,40}"
KEYED_BY_NAME = '{"'  # the head of a call whose only key is the tool's name

_PLACEHOLDER = re.compile(f"({'|'.join(map(re.escape, (NAME, ID, TYPE)))})")
# Kimi K3 spells one tag with two markers.
_WORD = re.compile(r"(?:<\|(?:open|close)\|>|[^>\]\n])*[>\]\n]?")


def split_placeholders(text: str) -> list[str]:
    """Splits framing into its fixed text and its placeholders."""
    return [part for part in _PLACEHOLDER.split(text) if part]


@lru_cache(maxsize=1024)
def words(text: str) -> tuple[str, ...]:
    """Splits framing into markers and placeholders. In a model's output, white space between them does not count."""
    return tuple(word for part in split_placeholders(text) for found in _WORD.findall(part) if (word := found.strip()))


@dataclass(frozen=True)
class Tags:
    """Describes arguments that are each `key_open` KEY `value_open` VALUE `value_close`, where strings are unquoted."""

    key_open: str
    value_open: str
    value_close: str
    guesses_types: bool = True  # whether an argument that the schema lacks may be other than a string
    type_names: tuple[str, str] | None = None  # TYPE for a string and for any other value; else JSON's type names

    def opening_for(self, json_type: str) -> str:
        """Returns `value_open` for a value of a JSON type."""
        if self.type_names:
            return self.value_open.replace(TYPE, self.type_names[0 if json_type == "string" else 1])
        return self.value_open.replace(TYPE, "number" if json_type == "integer" else json_type)


@dataclass(frozen=True)
class Literals:
    """Describes arguments that are `open`, then KEY `assign` VALUE with `comma` between them, and then `close`."""

    open: str
    assign: str
    comma: str
    close: str
    raw_quote: str | None = None  # quotes a string that has no escapes; keys are then bare at every depth


@dataclass(frozen=True)
class Channels:
    """Describes output that is a series of messages, each of which is a header, `body` and text."""

    start: str
    body: str
    ends: tuple[str, ...]
    reasoning: str  # a regex for the header of reasoning
    recipient: str | None  # a regex for the header of a call
    answer: str  # the header of an answer
    other_bodies: tuple[str, ...] = ()  # these end a header too, and are part of it
    other_starts: tuple[str, ...] = ()  # these occur only in a header, so they end a message that lacks its end


@dataclass(frozen=True)
class ReasoningFormat:
    """Describes reasoning as `open` TEXT `close`. Some models then wrap the answer in markers too."""

    open: str
    close: str
    # Without an opening marker in the prompt or the output, text is an answer, is reasoning, or is so if it is closed.
    unopened: str = "answer"
    channels: Channels | None = None
    variants: tuple["ReasoningFormat", ...] = ()  # other markers, which only a prompt opens
    answer_open: str = ""
    answer_close: str = ""

    def after(self, prompt: str) -> "ReasoningFormat":
        """Returns the variant whose reasoning the prompt ends by opening, or else this format."""
        return next((variant for variant in self.variants if prompt.rstrip().endswith(variant.open)), self)


@dataclass(frozen=True)
class ToolFormat:
    """Describes calls as `opening` CALL `between` CALL `closing`. A call is `head` NAME `neck` ARGUMENTS `tail`."""

    opening: str = ""
    head: str = ""
    neck: str = ""
    tail: str = ""
    between: str | None = ""  # None where there is only one call
    closing: str = ""
    arguments: Tags | Literals | None = None  # None for JSON
    trigger: str = ""  # the text that announces calls, where that is not their first marker
    other_triggers: tuple[str, ...] = ()
    leading: tuple[str, ...] = ()  # these start a call only at the start of an answer, and only to a known tool
    numbers_calls: bool = False  # the name is followed by a colon and a count, and is the call's id
    id_marker: str | None = None  # it may follow the name, and is followed by the call's id
    address: str = ""  # framing before `opening` that does not by itself announce calls
    reasoning: ReasoningFormat | None = None  # the reasoning format that these calls are part of

    @property
    def is_envelope(self) -> bool:
        """Says whether a call is one JSON object that holds the tool's name."""
        return self.head.startswith("{")

    @property
    def triggers(self) -> tuple[str, ...]:
        """Lists the texts that announce a call wherever they stand. No answer needs one of them as its framing."""
        first = words(self.opening or ("" if self.is_envelope else self.head))[:1]
        if self.trigger:
            first = (self.trigger,)
        return tuple(word for word in (*first, *self.other_triggers) if word not in self.leading)


ReasoningState = Literal["before", "open", "closed"]


@dataclass(frozen=True)
class Expectation:
    """Says which formats and tools one request's output may hold, and where its prompt left off."""

    reasoning: ReasoningFormat | None = None
    calls: ToolFormat | None = None
    schemas: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # each describes one tool's arguments
    max_calls: int | None = None
    # Where the prompt has left the model: "open" in its reasoning, "closed" after it, or "before" it.
    thought: ReasoningState = "before"
    header: str = ""  # with channels, what the prompt has of the first message
