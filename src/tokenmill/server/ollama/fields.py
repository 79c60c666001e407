"""Defines the fields of Ollama's requests to generate."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, SkipValidation

from tokenmill.api.defaults import OLLAMA_OPTIONS, OLLAMA_UNSUPPORTED, with_ollama_window
from tokenmill.engine.protocol import ExternalRuntime
from tokenmill.errors import InvalidInputError
from tokenmill.sampling_params import SamplingParams, StructuredOutputsParams
from tokenmill.server.body import Fields
from tokenmill.server.durations import parse_duration
from tokenmill.server.openai.fields import Objects, SubmissionFields, TextOrObject, check_logprobs
from tokenmill.server.served_model import ServedModel
from tokenmill.server.settings import Settings
from tokenmill.validation import refuse

_DEFAULTS: dict[str, Any] = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
# From the names that errors have below the server to those of the request.
FIELD_NAMES = {field: f"options.{key}" for key, field in OLLAMA_OPTIONS.items()}
FIELD_NAMES |= {"structured_outputs.json": "format", "structured_outputs": "format", "reasoning_effort": "think"}


def _seconds(value: object) -> float:
    try:
        return parse_duration(value)
    except ValueError:
        raise ValueError('must be seconds, or a duration such as "5m"') from None


KeepAlive = Annotated[
    Any, AfterValidator(_seconds), Field(description="How long the model then stays loaded, as in 5m. -1 is for ever.")
]


class OllamaOptions(Fields):
    """Holds the sampling options, which outrank the model's own."""

    # These say how Ollama would load the model, or tune what is refused here.
    ignored = {"num_batch", "num_gpu", "main_gpu", "use_mmap", "use_mlock", "num_thread", "numa", "low_vram", "f16_kv"}
    ignored |= {"vocab_only", "logits_all", "num_keep", "mirostat_eta", "mirostat_tau", "penalize_newline"}
    unsupported = {key: (neutral,) for key, neutral in OLLAMA_UNSUPPORTED.items()}

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    top_n_sigma: float | None = None
    xtc_probability: float | None = None
    xtc_threshold: float | None = None
    dry_multiplier: float | None = None
    dry_base: float | None = None
    dry_allowed_length: int | None = None
    dry_penalty_last_n: int | None = None
    dry_sequence_breakers: SkipValidation[list[str] | None] = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: list[str] | None = None
    num_predict: int | None = Field(default=None, lt=2**63, description="The longest answer. 0 or less sets no limit.")
    num_ctx: int | None = Field(default=None, ge=0, description="A longer chat loses its oldest messages.")


class OllamaFields(SubmissionFields):
    """Holds what /api/chat and /api/generate share."""

    unsupported: ClassVar[Mapping[str, tuple[object, ...]]] = {"shift": (False,), "_debug_render_only": (False,)}

    stream: bool = Field(True, description="Send a line of JSON for each piece.")
    options: OllamaOptions = OllamaOptions()
    keep_alive: KeepAlive = None
    format: TextOrObject = Field(None, description="json, or a JSON schema.")
    think: bool | Literal["low", "medium", "high", "max"] | None = Field(None, description="On, if the model can.")
    truncate: bool = Field(True, description="Drop the oldest turns of a chat that is too long.")
    logprobs: bool = False
    top_logprobs: int = 0

    def sampling_params(self, model: ServedModel, settings: Settings) -> SamplingParams:
        check_logprobs("top_logprobs", self.top_logprobs, settings)
        asked = {field: getattr(self.options, key) for key, field in OLLAMA_OPTIONS.items()}
        asked = {field: value for field, value in asked.items() if value is not None}
        defaults = _DEFAULTS | model.loaded.sampling_defaults
        # OpenVINO has no window for penalties.
        keeps_window = "repeat_last_n" in defaults or isinstance(model.loaded.engine, ExternalRuntime)
        values = defaults | (asked if keeps_window else with_ollama_window(asked))
        limit = None if self.options.num_predict is None else self.options.num_predict or -1
        values["max_tokens"] = model.max_tokens({"max_tokens": limit}, None, 0)
        values["stop"] = [text for text in values.get("stop", ()) if text]
        logprobs = self.top_logprobs if self.logprobs else None
        return SamplingParams(**values, logprobs=logprobs, structured_outputs=self._structured_outputs())

    def thinking_variables(self, model: ServedModel) -> dict[str, Any]:
        """Returns the template's variables, with thinking on unless the request or the server turns it off."""
        can_think = "thinking" in model.loaded.card.capabilities
        if self.think and not can_think:
            raise InvalidInputError("think", f"is set, and {model.names[0]} does not support thinking", "leave it out")
        is_on = self.think or (self.think is None and model.template_variables.get("enable_thinking", True))
        return {
            **model.template_variables,
            **({"enable_thinking": True, "thinking": True} if can_think and is_on else {}),
        }

    def _structured_outputs(self) -> StructuredOutputsParams | None:
        if self.format in (None, ""):
            return None
        if self.format == "json":
            return StructuredOutputsParams(json_object=True)
        if not isinstance(self.format, dict):
            refuse("format", '"json" or a JSON schema', self.format)
        return StructuredOutputsParams(json=self.format)


class OllamaChatFields(OllamaFields):
    messages: Objects = Field(None, description="Without any, the model is only loaded.")
    tools: Objects = None


class GenerateFields(OllamaFields):
    unsupported = {**OllamaFields.unsupported, "template": ("",), "width": (0,), "height": (0,), "steps": (0,)}
    token_id_fields = ("context",)

    prompt: str = Field("", description="A user's message. Without one, the model is only loaded.")
    system: str = ""
    images: SkipValidation[list[str] | None] = Field(None, description="Each in base64.")
    suffix: str = Field("", description="What follows the answer, for a model that can fill in the middle.")
    raw: bool = Field(False, description="Complete the prompt as it stands, without the chat template.")
    context: SkipValidation[list[int] | None] = Field(None, description="From an earlier answer, to go on from it.")
