"""The fields that both dialects have, with the sampling that chat completions offer beyond them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from tokenmill.sampling_params import SamplingParams
from tokenmill.server.openai.fields import ChatFields, CommonFields
from tokenmill.server.reasoning import BUDGET_SPELLINGS, ReasoningFields

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed", "ignore_eos")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_DRAFTING = ("num_assistant_tokens", "assistant_confidence_threshold", "max_ngram_size")


class TurnFields(CommonFields, ReasoningFields):
    spellings: ClassVar[Mapping[str, str]] = {**CommonFields.spellings, **BUDGET_SPELLINGS}
    # A field of chat completions that a dialect lacks is refused, or its sender would think it honoured.
    not_built: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **{name: (field.default,) for name, field in ChatFields.model_fields.items()},
        **dict.fromkeys(ChatFields.spellings, ("",)),
        **ChatFields.not_built,
    }

    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")

    def sampling_params(self, **decided: Any) -> SamplingParams:
        """`decided` has those that each dialect spells in its own way."""
        shared = {name: getattr(self, name) for name in (*_SAMPLING, *_PENALTIES, *_DRAFTING)}
        return SamplingParams(**shared, **decided)
