"""Defines the fields of a Responses request."""

from typing import Any

from pydantic import Field, SkipValidation

from tokenmill.server.body import Fields
from tokenmill.server.openai.fields import TextOrObjects, TokenLimit
from tokenmill.server.turns.fields import TurnFields
from tokenmill.server.verbosity import Verbosity


class TextOptions(Fields):
    format: dict[str, Any] = Field(default={"type": "text"}, description="Of type text, json_object or json_schema.")
    verbosity: Verbosity = Field(default="medium", description="Low and high add a sentence to the first message.")


class ResponseFields(TurnFields):
    ignored = {"service_tier", "client_metadata", "stream_options", "storage_routing"} | {
        "prompt_cache_retention",
        "prompt_cache_options",
        "access_programs",
        "image",
    }
    aliases = {**TurnFields.aliases, "verbosity": "text.verbosity"}
    unsupported = {
        **TurnFields.unsupported,
        **dict.fromkeys(("conversation", "prompt", "moderation", "background_options"), ()),
        "background": (False,),
        "context_management": ([],),
        "truncation": ("disabled",),
    }

    input: TextOrObjects = Field(
        None, examples=["Hello"], description="Text, or a list of messages, reasoning, calls, outputs and references."
    )
    instructions: str | None = Field(None, description="The system prompt. A later response does not inherit it.")
    previous_response_id: str | None = Field(default=None, description="Go on from this stored response.")
    store: bool = Field(True, description="Keep the response in memory, for as long as there is room.")
    max_output_tokens: TokenLimit | None = Field(default=None, description="The longest answer, reasoning included.")
    tools: list[dict[str, Any]] = Field([], description="Of type function, custom or namespace. Others are skipped.")
    tool_choice: SkipValidation[str | dict[str, Any]] = Field(
        "auto", description="auto, none, required, one tool, or allowed_tools."
    )
    parallel_tool_calls: bool = Field(True, description="Allow several calls in a turn.")
    text: TextOptions = TextOptions()
    include: list[str] = Field([], description="Optional parts of the output, such as reasoning.encrypted_content.")
    metadata: dict[str, Any] = Field({}, description="Comes back as it is.")
    user: str | None = Field(None, description="Comes back as it is.")
    safety_identifier: str | None = Field(None, description="Comes back as it is.")
    prompt_cache_key: str | None = Field(None, description="Comes back as it is. Every prefix is cached without it.")
    max_tool_calls: int | None = Field(None, description="Comes back as it is, since it counts only hosted tools.")
