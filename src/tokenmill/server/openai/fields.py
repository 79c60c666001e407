"""The fields of OpenAI's requests, with vLLM's additions."""

from collections.abc import Mapping, Sized
from dataclasses import fields
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, SkipValidation

from tokenmill import validation
from tokenmill.errors import InvalidInputError
from tokenmill.sampling_params import MAX_CHOICES, SamplingParams
from tokenmill.server.body import Fields
from tokenmill.server.settings import Settings

_MAX_COPIED_IDS = 2**20

Count = Annotated[int, Field(ge=0, lt=2**63)]
ModelName = Annotated[str | None, Field(description="A name from /v1/models. With one model it may be left out.")]

# Where a type is wrapped in SkipValidation it only documents: the engine's own checks give better messages.


class Message(BaseModel, extra="allow"):
    role: str = Field(examples=["user"], description="system, developer, user, assistant or tool.")
    content: str | list[dict[str, Any]] | None = Field(None, description="Text, or a list of parts.")


class StreamOptions(Fields):
    harmless: ClassVar[frozenset[str]] = frozenset({"include_obfuscation"})

    include_usage: bool = Field(default=False, description="End with a chunk that has the usage and no choices.")
    continuous_usage_stats: bool = Field(default=False, description="Put the usage so far on every chunk too.")


class TemplateFields(Fields):
    chat_template_kwargs: dict[str, Any] = Field({}, description="Variables for the chat template.")
    add_generation_prompt: bool | None = Field(None, description="Open the assistant's turn. On unless continuing.")
    continue_final_message: bool | None = Field(None, description="Leave the last message open, and go on with it.")
    documents: SkipValidation[list[dict[str, Any]] | None] = Field(None, description="For templates that cite them.")

    def template_variables(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        named = {name: getattr(self, name) for name in ("add_generation_prompt", "continue_final_message", "documents")}
        return {**defaults, **self.chat_template_kwargs, **{k: v for k, v in named.items() if v is not None}}


class GenerationFields(Fields):
    harmless: ClassVar[frozenset[str]] = frozenset(
        {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "cache_prompt", "keep_alive"}
        | {"prompt_cache_key", "prompt_cache_retention", "prediction", "parallel_tool_calls"}
    )
    not_built: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **dict.fromkeys(("tools", "functions", "bad_words", "logits_processors", "lora"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("best_of", "length_penalty", "typical_p", "tfs_z", "repeat_penalty"), (1,)),
        **dict.fromkeys(("use_beam_search", "mirostat", "top_a", "dry_multiplier", "xtc_probability"), (0,)),
        **dict.fromkeys(("dynatemp_range", "n_probs", "no_repeat_ngram_size"), (0,)),
        **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "json_schema"), ()),
        **dict.fromkeys(("structured_outputs", "allowed_token_ids", "truncate_prompt_tokens", "cache_salt"), ()),
        **dict.fromkeys(("reasoning_effort", "audio", "web_search_options", "prompt_embeds", "lora_adapter"), ()),
        **dict.fromkeys(("chat_template", "n_predict", "max_new_tokens", "max_output_tokens"), ()),
        "grammar": ("",),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    model: ModelName = None
    stream: bool = Field(False, description="Send server-sent events.")
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = Field(None, description="The longest answer. 0 only scores the prompt.")
    max_completion_tokens: Count | None = Field(None, description="The newer name of max_tokens.")
    n: int = Field(1, ge=1, le=MAX_CHOICES, description="Choices for each prompt.")
    min_tokens: Count = Field(0, description="The answer does not end sooner.")
    temperature: float | None = Field(None, description="0 is greedy. The default is the model's, or 1.")
    top_k: int | None = Field(None, description="Keep this many tokens. 0 or -1 keeps all.")
    top_p: float | None = Field(None, description="Keep the likeliest tokens that add up to this.")
    min_p: float | None = Field(None, description="Drop tokens less likely than this times the best.")
    repetition_penalty: float | None = Field(None, description="Above 1 discourages tokens seen before.")
    presence_penalty: float = Field(0, description="Taken from the logit of a token that was generated before.")
    frequency_penalty: float = Field(0, description="The same, for each time that it was.")
    logit_bias: SkipValidation[dict[str, float] | None] = Field(None, description="From token id to -100 to 100.")
    seed: int | None = Field(None, description="The same seed gives the same answer.")
    stop: SkipValidation[str | list[str] | None] = Field(None, description="End before any of these texts.")
    stop_token_ids: SkipValidation[list[int] | None] = Field(None, description="End at any of these tokens.")
    ignore_eos: bool = Field(False, description="Go on past the end of the answer.")
    include_stop_str_in_output: bool = Field(False, description="Keep the text that ended the answer.")
    skip_special_tokens: bool = Field(True, description="Leave special tokens out of the text.")
    prompt_logprobs: int | None = Field(None, description="Score the prompt, with this many alternatives.")
    return_token_ids: bool = Field(False, description="Add the ids of the prompt and of each choice.")
    return_tokens_as_token_ids: bool = Field(False, description="In logprobs, write tokens as token_id:N.")
    priority: int = Field(0, description="With --scheduling-policy priority, lower numbers start first.")

    @property
    def token_limits(self) -> dict[str, int | None]:
        return {"max_tokens": self.max_tokens, "max_completion_tokens": self.max_completion_tokens}

    def check_copies(self, seqs: int) -> None:
        """Each sequence gets its own copy of these fields."""
        for name in ("logit_bias", "stop_token_ids"):
            if isinstance(ids := getattr(self, name), Sized) and len(ids) * seqs > _MAX_COPIED_IDS:
                problem = f"has {len(ids)} ids for each of {seqs} choices, and the limit is {_MAX_COPIED_IDS} in all"
                raise InvalidInputError(name, f"{problem}; split the request")

    def sampling_params(self, settings: Settings, **decided: int | None) -> SamplingParams:
        """`decided` has the fields whose meaning differs between routes."""
        check_logprobs("prompt_logprobs", self.prompt_logprobs, settings)
        given: dict[str, Any] = {field.name: getattr(self, field.name, None) for field in fields(SamplingParams)}
        given.update(decided)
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


def check_logprobs(field: str, count: int | None, settings: Settings) -> None:
    if count is not None and not 0 <= count <= settings.max_logprobs:
        raise InvalidInputError(field, f"must be from 0 to {settings.max_logprobs}, which --max-logprobs sets")
