"""Defines the fields that switch reasoning on and off, or bound it. Every dialect takes every server's names."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

from tokenmill.api.inputs import Chat
from tokenmill.server.body import Fields

Budget = Annotated[int, Field(ge=-1, lt=2**63)]  # -1 sets no bound
_EFFORTS = "none, minimal, low, medium, high, xhigh or max."
_DEFAULT_EFFORTS = ("", "auto", "default")
# Claude Code sends between_tools to turn thinking off, where a model would refuse disabled.
_THINKING_OFF = ("disabled", "between_tools")


class Thinking(Fields):
    """Sets reasoning as Anthropic does. DeepSeek and others use this in chat completions too."""

    ignored = {"block_binding"}

    type: Literal["enabled", "adaptive", "auto", "disabled", "between_tools"] = Field(
        description="Whether the model reasons first. With disabled and between_tools it does not."
    )
    budget_tokens: Budget | None = Field(default=None, description="The reasoning is closed after this many.")
    display: str = Field(default="summarized", description="In Messages, omitted leaves only the signature.")

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_flag(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {"type": "adaptive" if value else "disabled"}
        return value


class ReasoningOptions(Fields):
    """Sets reasoning as OpenAI does, with OpenRouter's additions."""

    # The reasoning itself is returned, so there is nothing that a summary would add.
    ignored = {"summary", "generate_summary"}
    unsupported = {"mode": ("standard",), "experimental": ({},)}

    effort: str | None = Field(default=None, description=_EFFORTS)
    enabled: bool | None = Field(default=None, description="Whether the model reasons first.")
    max_tokens: Budget | None = Field(default=None, description="The reasoning is closed after this many.")
    exclude: bool = Field(default=False, description="Reason, but leave the reasoning out of the answer.")
    context: Literal["auto", "all_turns", "current_turn"] = Field(
        default="auto", description="In Responses, current_turn drops the reasoning before the last user message."
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_flag_or_effort(cls, value: Any) -> Any:
        if isinstance(value, bool):
            return {"enabled": value}
        if value in ("on", "off"):
            return {"enabled": value == "on"}
        return {"effort": value} if isinstance(value, str) else value


class ReasoningFields(Fields):
    """Holds the template's variables and every way to set reasoning. If switches disagree, reasoning is off."""

    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")
    reasoning_effort: str | None = Field(None, description=_EFFORTS)
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: Thinking | None = Field(None, description="Without a switch, the model does as it does by default.")
    think: ReasoningOptions = Field(ReasoningOptions(), description="True, false or an effort, as in Ollama.")
    enable_thinking: bool | None = Field(None, description="Whether the model reasons first.")
    thinking_token_budget: Budget | None = Field(None, description="The reasoning is closed after this many tokens.")
    include_reasoning: bool = Field(True, description="False leaves the reasoning out of the answer.")

    @property
    def hides_reasoning(self) -> bool:
        return self.reasoning.exclude or not self.include_reasoning

    @property
    def reasoning_names(self) -> dict[str, str]:
        """Maps `reasoning_effort`, which errors from below the server name, to the field that the request used."""
        used = [*self._budgets(), *self._efforts()]
        return {"reasoning_effort": used[0]} if used else {}

    def with_reasoning(self, chat: Chat) -> Chat:
        """Returns the chat with these settings. An effort that it already has, from its history, is kept."""
        switches = [self.enable_thinking, self.reasoning.enabled, self.think.enabled]
        if self.thinking:
            switches.append(self.thinking.type not in _THINKING_OFF)
        effort = chat.reasoning_effort or next(iter(self._efforts().values()), None)
        budget = 0 if False in switches else min(self._budgets().values(), default=None)
        variables = chat.chat_template_kwargs
        if True in switches and isinstance(variables, Mapping):
            variables = {**variables, "enable_thinking": True, "thinking": True}
        return replace(chat, chat_template_kwargs=variables, reasoning_effort=effort, reasoning_budget=budget)

    def _efforts(self) -> dict[str, str]:
        efforts = {
            "reasoning_effort": self.reasoning_effort,
            "reasoning.effort": self.reasoning.effort,
            "think": self.think.effort,
        }
        lowered = {name: (effort or "").lower() for name, effort in efforts.items()}
        return {name: effort for name, effort in lowered.items() if effort not in _DEFAULT_EFFORTS}

    def _budgets(self) -> dict[str, int]:
        budgets = {
            "thinking_token_budget": self.thinking_token_budget,
            "thinking.budget_tokens": self.thinking.budget_tokens if self.thinking else None,
            "reasoning.max_tokens": self.reasoning.max_tokens,
        }
        return {name: budget for name, budget in budgets.items() if budget is not None and budget >= 0}


_BUDGET_NAMES = ("thinking_budget", "thinking_budget_tokens", "reasoning_budget", "reasoning_budget_tokens")
BUDGET_ALIASES = dict.fromkeys(_BUDGET_NAMES, "thinking_token_budget")
