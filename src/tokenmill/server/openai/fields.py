"""The fields of OpenAI's requests, with vLLM's additions."""

from collections.abc import Mapping, Sized
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, SkipValidation

from tokenmill import validation
from tokenmill.api.calls import Chat
from tokenmill.errors import InvalidInputError
from tokenmill.sampling_params import MAX_CHOICES, SamplingParams, StructuredOutputsParams
from tokenmill.server.body import Fields
from tokenmill.server.errors import renaming
from tokenmill.server.settings import Settings

_MAX_COPIED_IDS = 2**20
_FORMAT_FIELDS = {
    "structured_outputs.json": "response_format.json_schema.schema",
    "structured_outputs": "response_format",
}

Count = Annotated[int, Field(ge=0, lt=2**63)]
ModelName = Annotated[str | None, Field(description="A name from /v1/models. With one model it may be left out.")]

# Where a type is wrapped in SkipValidation it only documents: the engine's own checks give better messages.


class Message(BaseModel, extra="allow"):
    role: str = Field(examples=["user"], description="system, developer, user, assistant or tool.")
    content: str | list[dict[str, Any]] | None = Field(None, description="Text, or a list of text and image_url parts.")


class StreamOptions(Fields):
    harmless: ClassVar[frozenset[str]] = frozenset({"include_obfuscation"})

    include_usage: bool = Field(default=False, description="End with a chunk that has the usage and no choices.")
    continuous_usage_stats: bool = Field(default=False, description="Put the usage so far on every chunk too.")


class TemplateFields(Fields):
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")
    add_generation_prompt: bool | None = Field(None, description="Open the assistant's turn. On unless continuing.")
    continue_final_message: bool | None = Field(None, description="Leave the last message open, and go on with it.")
    documents: SkipValidation[list[dict[str, Any]] | None] = Field(None, description="For templates that cite them.")

    tools: SkipValidation[list[dict[str, Any]] | None] = Field(None, description="Functions that the model may call.")
    tool_choice: SkipValidation[str | dict[str, Any] | None] = Field(
        None, description="auto, none, required, or one function."
    )
    parallel_tool_calls: bool = Field(True, description="Allow several calls in a turn.")
    reasoning_effort: str | None = Field(None, description="none, minimal, low, medium, high or xhigh.")

    def chat(self, messages: object, defaults: Mapping[str, Any]) -> Chat:
        named = {name: getattr(self, name) for name in ("add_generation_prompt", "continue_final_message", "documents")}
        variables = {**defaults, **self.chat_template_kwargs, **{k: v for k, v in named.items() if v is not None}}
        return Chat(messages, variables, self.tools, self.tool_choice, self.parallel_tool_calls, self.reasoning_effort)


class CommonFields(Fields):
    """Those that every dialect takes."""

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
    priority: int = Field(0, description="With --scheduling-policy priority, lower numbers start first.")
    lora_adapter: str | None = Field(None, description="An adapter's name, which may also be given as the model.")
    num_assistant_tokens: int | None = Field(None, description="With speculation, the longest draft. 0 drafts none.")
    assistant_confidence_threshold: float | None = Field(None, description="A draft ends at a token less likely.")
    max_ngram_size: int | None = Field(None, description="With prompt lookup, the longest match to seek.")


class GenerationFields(CommonFields):
    harmless: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "cache_prompt", "keep_alive"}
        | {"prompt_cache_key", "prompt_cache_retention", "prediction", "parallel_tool_calls"}
    )
    not_built: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("tools", "functions", "bad_words", "logits_processors", "lora"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("typical_p", "tfs_z", "repeat_penalty"), (1,)),
        **dict.fromkeys(("use_beam_search", "mirostat", "top_a", "dry_multiplier", "xtc_probability"), (0,)),
        **dict.fromkeys(("dynatemp_range", "n_probs", "no_repeat_ngram_size"), (0,)),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema"), ()),
        **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "cache_salt"), ()),
        **dict.fromkeys(("audio", "web_search_options", "prompt_embeds"), ()),
        **dict.fromkeys(("chat_template", "n_predict", "max_new_tokens", "max_output_tokens"), ()),
        "grammar": ("",),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = Field(None, description="The longest answer. 0 only scores the prompt.")
    max_completion_tokens: Count | None = Field(None, description="The newer name of max_tokens.")
    n: int = Field(1, ge=1, le=MAX_CHOICES, description="Choices for each prompt.")
    best_of: int = Field(1, ge=1, le=MAX_CHOICES, description="Above 1, search with this many beams for the best n.")
    length_penalty: float = Field(1, description="A beam's logprob is divided by its length to this power.")
    min_tokens: Count = Field(0, description="The answer does not end sooner.")
    logit_bias: SkipValidation[dict[str, float] | None] = Field(None, description="From token id to -100 to 100.")
    stop: SkipValidation[str | list[str] | None] = Field(None, description="End before any of these texts.")
    stop_token_ids: SkipValidation[list[int] | None] = Field(None, description="End at any of these tokens.")
    include_stop_str_in_output: bool = Field(False, description="Keep the text that ended the answer.")
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")
    prompt_logprobs: int | None = Field(None, description="Score the prompt, with this many alternatives.")
    response_format: SkipValidation[dict[str, Any] | None] = Field(
        None, description="Of type text, json_object or json_schema."
    )
    structured_outputs: SkipValidation[dict[str, Any] | None] = Field(
        None, description="With json, regex, choice or grammar."
    )
    return_token_ids: bool = Field(False, description="Add the ids of the prompt and of each choice.")
    return_tokens_as_token_ids: bool = Field(False, description="In logprobs, write tokens as token_id:N.")

    @property
    def token_limits(self) -> dict[str, int | None]:
        return {"max_tokens": self.max_tokens, "max_completion_tokens": self.max_completion_tokens}

    @property
    def seqs_per_prompt(self) -> int:
        return max(self.n, self.best_of)

    def check_copies(self, seqs: int) -> None:
        """Each sequence gets its own copy of these fields."""
        for name in ("logit_bias", "stop_token_ids"):
            if isinstance(ids := getattr(self, name), Sized) and len(ids) * seqs > _MAX_COPIED_IDS:
                problem = f"has {len(ids)} ids for each of {seqs} choices, and the limit is {_MAX_COPIED_IDS} in all"
                raise InvalidInputError(name, f"{problem}; split the request")

    def naming_its_format(self) -> AbstractContextManager[None]:
        return renaming(_FORMAT_FIELDS) if self.structured_outputs is None else nullcontext()

    def sampling_params(self, settings: Settings, **decided: int | None) -> SamplingParams:
        """`decided` has the fields whose meaning differs between routes."""
        check_logprobs("prompt_logprobs", self.prompt_logprobs, settings)
        given: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in fields(SamplingParams)}
        given.update(decided)
        if structured := structured_outputs("response_format", self.response_format):
            if self.structured_outputs is not None:
                raise InvalidInputError("response_format", "cannot be used with structured_outputs; leave one out")
            given["structured_outputs"] = structured
        return SamplingParams(**given)


class CompletionFields(GenerationFields):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]] = Field(
        examples=["Once upon a time"], description="Text or token ids, or a list of either."
    )
    suffix: str = Field("", description="What follows the completion, for a model that can fill in the middle.")
    echo: bool = Field(False, description="Start each choice with its prompt.")
    logprobs: int | None = Field(None, description="Report each token's logprob, and this many alternatives.")
    add_special_tokens: bool = Field(True, description="Let the tokenizer add its BOS to a text prompt.")

    def prompts(self) -> list[object]:
        given: object = self.prompt
        if not isinstance(given, str | list):
            validation.refuse("prompt", "text or token ids, or a list of either", given)
        return given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]


class ChatFields(GenerationFields, TemplateFields):
    not_built: ClassVar[Mapping[str, tuple[object, ...]]] = {**GenerationFields.not_built, "echo": (False,)}

    messages: SkipValidation[list[Message]] = Field(description="The conversation so far.")
    logprobs: bool = Field(False, description="Report each token's logprob.")
    top_logprobs: int = Field(0, description="With logprobs, report this many alternatives too.")
    add_special_tokens: bool = Field(False, description="Let the tokenizer add its BOS, if the template does not.")


def structured_outputs(field: str, given: object) -> StructuredOutputsParams | None:
    """From a response format. The schema may be one level down, as in chat, or beside the type, as in Responses."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return StructuredOutputsParams(json_object=True)
        case {"type": "json_schema", "json_schema": {"schema": schema}} | {"type": "json_schema", "schema": schema} if (
            schema is not None
        ):
            return StructuredOutputsParams(json=schema)
    validation.refuse(field, "of type text or json_object, or of type json_schema with a schema", given)


def check_logprobs(field: str, count: int | None, settings: Settings) -> None:
    if count is not None and not 0 <= count <= settings.max_logprobs:
        raise InvalidInputError(field, f"must be from 0 to {settings.max_logprobs}, which --max-logprobs sets")
