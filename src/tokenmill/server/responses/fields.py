"""The fields of a request for a response."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import Field, SkipValidation

from tokenmill.server.body import Fields
from tokenmill.server.openai.fields import Count
from tokenmill.server.turns.fields import TurnFields


class ReasoningOptions(Fields):
    # The reasoning itself is returned, so there is nothing that a summary would add.
    harmless: ClassVar[frozenset[str]] = frozenset({"summary", "generate_summary"})
    not_built: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "context": ("auto",),
        "mode": ("standard",),
        "experimental": ({},),
        **dict.fromkeys(("max_tokens", "enabled", "exclude"), ()),
    }

    effort: str | None = Field(default=None, description="none, minimal, low, medium, high or xhigh.")


class TextOptions(Fields):
    not_built: ClassVar[Mapping[str, tuple[object, ...]]] = {"verbosity": ("medium",)}

    format: dict[str, Any] = Field(default={"type": "text"}, description="Of type text, json_object or json_schema.")


class ResponseFields(TurnFields):
    harmless: ClassVar[frozenset[str]] = frozenset(
        {"user", "safety_identifier", "service_tier", "client_metadata", "stream_options", "storage_routing"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "access_programs", "image"}
        | {"max_tool_calls"}  # it counts only hosted tools
    )
    not_built: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **TurnFields.not_built,
        **dict.fromkeys(("conversation", "prompt", "moderation", "background_options"), ()),
        "background": (False,),
        "context_management": ([],),
        "truncation": ("disabled",),
    }

    input: SkipValidation[str | list[dict[str, Any]] | None] = Field(
        None, examples=["Hello"], description="Text, or a list of messages, reasoning, calls, outputs and references."
    )
    instructions: str | None = Field(
        default=None, description="The system prompt. A later response does not inherit it."
    )
    previous_response_id: str | None = Field(default=None, description="Go on from this stored response.")
    store: bool = Field(True, description="Keep the response in memory, for as long as there is room.")
    max_output_tokens: Count | None = Field(default=None, description="The longest answer, reasoning included.")
    tools: list[dict[str, Any]] = Field([], description="Of type function, custom or namespace. Others are skipped.")
    tool_choice: SkipValidation[str | dict[str, Any]] = Field(
        "auto", description="auto, none, required, one tool, or allowed_tools."
    )
    parallel_tool_calls: bool = Field(True, description="Allow several calls in a turn.")
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: list[
        Literal[
            "reasoning.encrypted_content",
            # These are parts of items that never come.
            "file_search_call.results",
            "web_search_call.results",
            "web_search_call.action.sources",
            "code_interpreter_call.outputs",
            "computer_call_output.output.image_url",
            "message.input_image.image_url",
        ]
    ] = Field([], description="Optional parts of the output.")
    metadata: dict[str, str] = Field({}, description="Comes back as it is.")
