"""Defines the fields that the Responses and Messages dialects share."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from tokenmill.sampling_params import SamplingParams
from tokenmill.server.openai.fields import ChatFields, CommonFields
from tokenmill.server.reasoning import BUDGET_ALIASES, ReasoningFields


class TurnFields(CommonFields, ReasoningFields):
    aliases: ClassVar[Mapping[str, str]] = {**CommonFields.aliases, **BUDGET_ALIASES}
    # A field of chat completions that a dialect lacks is refused, or its sender would think it honoured.
    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **{name: (field.default,) for name, field in ChatFields.model_fields.items()},
        **dict.fromkeys(ChatFields.aliases, ("",)),
        **ChatFields.unsupported,
    }

    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        """Returns the sampling parameters. `overrides` has those that each dialect names in its own way."""
        return SamplingParams(**self.sampling_values() | overrides)
