"""Defines the fields that the Responses and Messages dialects share."""

from typing import Any

from tokenmill.sampling_params import SamplingParams
from tokenmill.server.openai.fields import ChatFields, CommonFields
from tokenmill.server.reasoning import BUDGET_ALIASES, ReasoningFields


class TurnFields(CommonFields, ReasoningFields):
    aliases = {**CommonFields.aliases, **BUDGET_ALIASES}
    # A field of chat completions that a dialect lacks is refused, or its sender would think it honoured.
    unsupported = {
        **{name: (field.default,) for name, field in ChatFields.model_fields.items()},
        **dict.fromkeys(ChatFields.aliases, ("",)),
        **ChatFields.unsupported,
    }

    def sampling_params(self, **overrides: Any) -> SamplingParams:
        """Returns the sampling parameters. `overrides` has those that each dialect names in its own way."""
        return SamplingParams(**self.sampling_values() | overrides)
