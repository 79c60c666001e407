"""Defines the inputs of the Python API, from a caller's arguments to a request that is ready for the engine."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from tokenmill.engine.request import Request
from tokenmill.sampling_params import SamplingParams
from tokenmill.text.messages import Message

Prompt = str | Mapping[str, Any]
Texts = str | Sequence[str]
Conversation = Sequence[Message]
Params = SamplingParams | Sequence[SamplingParams] | None
Lora = str | Sequence[str | None] | None  # an adapter's name, or one for each prompt
Downloads = Mapping[str, bytes] | None  # the images that have been fetched already, by URL


class ChatOptions(TypedDict, total=False):
    """Lists the keywords of a chat call. `tools` and `tool_choice` have the shapes of OpenAI's chat API."""

    chat_template_kwargs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: str | None


@dataclass(frozen=True)
class Chat:
    """Holds a chat request as the caller sent it, before any check."""

    messages: object
    chat_template_kwargs: object = None
    tools: object = None
    tool_choice: object = None
    parallel_tool_calls: object = True
    reasoning_effort: object = None
    reasoning_budget: int | None = None  # in tokens; 0 turns reasoning off
    downloads: Downloads = None
    earlier_ids: Sequence[int] = ()  # these go before the prompt


@dataclass(frozen=True)
class Prepared:
    """Holds a request that is ready for the engine, and the text of its prompt unless that came as token ids."""

    text: str | None
    request: Request

    def with_request_fields(self, **changes: Any) -> "Prepared":
        return replace(self, request=replace(self.request, **changes))
