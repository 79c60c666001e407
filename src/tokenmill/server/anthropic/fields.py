"""Defines the fields of a Messages request."""

from typing import Any, Literal

from pydantic import Field

from tokenmill.server.body import Fields
from tokenmill.server.openai.fields import TextOrObjects, TokenLimit
from tokenmill.server.turns.fields import TurnFields

# Claude Code sends this with every request, and it clears nothing.
_KEEP_ALL = [{"edits": [{"type": "clear_thinking_20251015", "keep": keep}]} for keep in ("all", {"type": "all"})]


class OutputConfig(Fields):
    unsupported = {"task_budget": ()}

    effort: str | None = Field(default=None, description="Of the reasoning: low, medium, high, xhigh or max.")
    format: dict[str, Any] | None = Field(default=None, description="Of type json_schema, with a schema.")


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = Field(description="Any and tool force a call.")
    name: str | None = Field(default=None, description="With type tool.")
    disable_parallel_tool_use: bool = Field(default=False, description="Allow only one call in a turn.")


class CountFields(TurnFields):
    ignored = (
        {"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics", "betas"}
        | {"anthropic_version", "anthropic_beta", "user_profile_id", "workspace_id", "billing_policy"}
        | {"fallbacks", "fallback_credit_token", "server_timeout_minutes", "max_tokens", "stop_sequences"}
    )
    aliases = {**TurnFields.aliases, "output_format": "output_config.format"}
    unsupported = {
        **TurnFields.unsupported,
        **dict.fromkeys(("container", "compaction", "thread"), ()),
        "resumption": ({"type": "disabled"},),
        "mcp_servers": ([],),
        "context_management": ({}, {"edits": []}, *_KEEP_ALL),
    }

    messages: list[dict[str, Any]] = Field(
        examples=[[{"role": "user", "content": "Hello"}]],
        description="The conversation so far. A last turn of the assistant's is continued.",
    )
    system: TextOrObjects = Field(default=None, description="Text, or blocks of text.")
    tools: list[dict[str, Any]] = Field([], description="With a name and an input_schema. Built-in ones are skipped.")
    tool_choice: ToolChoice = ToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()


class MessageFields(CountFields):
    max_tokens: TokenLimit = Field(examples=[256], description="The longest answer, thinking included.")
    stop_sequences: list[str] = Field([], description="End before any of these texts.")
