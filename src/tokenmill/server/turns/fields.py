"""The fields that both dialects have, with the sampling that chat completions offer beyond them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import Field

from tokenmill.sampling_params import SamplingParams
from tokenmill.server.body import Fields
from tokenmill.server.openai.fields import ChatFields, ModelName

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "seed", "ignore_eos")
_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")


class TurnFields(Fields):
    # A field of chat completions that a dialect lacks is refused, or its sender would think it honoured.
    not_built: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **{name: (field.default,) for name, field in ChatFields.model_fields.items()},
        **ChatFields.not_built,
    }

    model: ModelName = None
    stream: bool = Field(False, description="Send server-sent events.")
    temperature: float | None = Field(None, description="0 is greedy. The default is the model's, or 1.")
    top_k: int | None = Field(None, description="Keep this many tokens. 0 or -1 keeps all.")
    top_p: float | None = Field(None, description="Keep the likeliest tokens that add up to this.")
    min_p: float | None = Field(None, description="Drop tokens less likely than this times the best.")
    repetition_penalty: float | None = Field(None, description="Above 1 discourages tokens seen before.")
    presence_penalty: float = Field(0, description="Taken from the logit of a token that was generated before.")
    frequency_penalty: float = Field(0, description="The same, for each time that it was.")
    seed: int | None = Field(None, description="The same seed gives the same answer.")
    ignore_eos: bool = Field(False, description="Go on past the end of the answer.")
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")
    priority: int = Field(0, description="With --scheduling-policy priority, lower numbers start first.")

    def sampling_params(self, **decided: Any) -> SamplingParams:
        """`decided` has those that each dialect spells in its own way."""
        return SamplingParams(**{name: getattr(self, name) for name in (*_SAMPLING, *_PENALTIES)}, **decided)
