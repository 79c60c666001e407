"""Defines the fields of OpenAI's requests, with vLLM's additions."""

from collections.abc import Mapping, Sized
from dataclasses import fields
from typing import Annotated, Any

from pydantic import BaseModel, Field, SkipValidation, field_validator

from tokenmill import validation
from tokenmill.api.inputs import Chat, Downloads
from tokenmill.errors import InvalidInputError
from tokenmill.sampling_params import MAX_CHOICES, SamplingParams
from tokenmill.server.body import Fields
from tokenmill.server.openai.tools import ChatTools
from tokenmill.server.reasoning import BUDGET_ALIASES, ReasoningFields
from tokenmill.server.response_format import format_names, read_response_format
from tokenmill.server.settings import Settings
from tokenmill.server.verbosity import Verbosity, with_verbosity

_MAX_COPIED_IDS = 2**20
_TEMPLATE_VARIABLES = ("add_generation_prompt", "continue_final_message", "documents")

Count = Annotated[int, Field(ge=0, lt=2**63)]
TokenLimit = Annotated[int, Field(ge=-1, lt=2**63)]  # -1 sets none
ModelName = Annotated[str | None, Field(description="A name from /v1/models. With one model it may be left out.")]

# A type in SkipValidation only documents its field, since the checks that come later give better messages.
Object = SkipValidation[dict[str, Any] | None]
Objects = SkipValidation[list[dict[str, Any]] | None]
TextOrObject = SkipValidation[str | dict[str, Any] | None]
TextOrObjects = SkipValidation[str | list[dict[str, Any]] | None]


class Message(BaseModel, extra="allow"):
    role: str = Field(examples=["user"], description="system, developer, user, assistant or tool.")
    content: str | list[dict[str, Any]] | None = Field(None, description="Text, or a list of text and image_url parts.")


class StreamOptions(Fields):
    ignored = {"include_obfuscation"}

    include_usage: bool = Field(default=False, description="End with a chunk that has the usage and no choices.")
    continuous_usage_stats: bool = Field(default=False, description="Put the usage so far on every chunk too.")
    flush_interval: float = Field(default=0, ge=0, le=1, description="Send the chunks together, every so many seconds.")


class TemplateFields(ReasoningFields):
    add_generation_prompt: bool | None = Field(None, description="Open the assistant's turn. On unless continuing.")
    continue_final_message: bool | None = Field(None, description="Leave the last message open, and go on with it.")
    documents: Objects = Field(None, description="For templates that cite them.")

    tools: Objects = Field(None, description="Of type function or custom.")
    tool_choice: TextOrObject = Field(None, description="auto, none, required, or one function.")
    parallel_tool_calls: bool = Field(True, description="Allow several calls in a turn.")
    functions: Objects = Field(None, description="The older name of tools. The answer then has a function_call.")
    function_call: TextOrObject = Field(None, description="The older name of tool_choice.")
    verbosity: Verbosity = Field("medium", description="Low and high add a sentence to the first message.")

    def read_tools(self) -> ChatTools:
        return ChatTools(self.tools, self.tool_choice, self.functions, self.function_call)

    def chat(self, messages: object, tools: ChatTools, defaults: Mapping[str, Any], downloads: Downloads) -> Chat:
        named = {name: getattr(self, name) for name in _TEMPLATE_VARIABLES if name in self.model_fields_set}
        variables = {**defaults, **self.chat_template_kwargs, **named}
        is_parallel = self.parallel_tool_calls and not tools.is_legacy
        messages = with_verbosity(messages, self.verbosity)
        chat = Chat(messages, variables, tools.definitions, tools.choice, is_parallel, downloads=downloads)
        return self.with_reasoning(chat)


class SubmissionFields(Fields):
    """Holds the fields that every dialect takes."""

    model: ModelName = None
    stream: bool = Field(False, description="Send server-sent events.")
    cache_salt: str = Field("", description="Requests share cached prefixes and responses only if theirs are equal.")
    priority: int = Field(0, description="With --scheduling-policy priority, lower numbers start first.")
    lora_adapter: str | None = Field(None, description="An adapter's name, which may also be given as the model.")


class CommonFields(SubmissionFields):
    """Adds the sampling fields that OpenAI's and Anthropic's dialects share."""

    aliases = {"repeat_penalty": "repetition_penalty", "random_seed": "seed"}

    temperature: float | None = Field(None, description="0 is greedy. The default is the model's, or 1.")
    top_k: int | None = Field(None, description="Keep this many tokens. 0 or -1 keeps all.")
    top_p: float | None = Field(None, description="Keep the likeliest tokens that add up to this.")
    min_p: float | None = Field(None, description="Drop tokens less likely than this times the best.")
    repetition_penalty: float | None = Field(None, description="Above 1 discourages tokens seen before.")
    presence_penalty: float = Field(0, description="Taken from the logit of a token that was generated before.")
    frequency_penalty: float = Field(0, description="The same, for each time that it was.")
    repeat_last_n: int | None = Field(None, description="The penalties see only so many of the latest tokens.")
    typical_p: float | None = Field(None, description="Keep the most typical tokens that add up to this. 1 keeps all.")
    top_n_sigma: float | None = Field(None, description="Keep logits within so many standard deviations of the best.")
    xtc_probability: float | None = Field(None, description="The chance that XTC drops the likeliest tokens.")
    xtc_threshold: float | None = Field(None, description="XTC drops all but the last of the tokens this likely.")
    dry_multiplier: float = Field(0, description="Above 0, DRY discourages tokens that would extend a repeat.")
    dry_base: float = Field(SamplingParams.dry_base, description="DRY's penalty grows by this factor with each token.")
    dry_allowed_length: int = Field(SamplingParams.dry_allowed_length, description="The longest repeat that is free.")
    dry_penalty_last_n: int = Field(SamplingParams.dry_penalty_last_n, description="DRY's window, up to 32768.")
    dry_sequence_breakers: SkipValidation[list[str]] = Field(
        list(SamplingParams.dry_sequence_breakers), description="Texts that end a repeat."
    )
    bad_words: SkipValidation[list[str] | None] = Field(None, description="Words whose tokens are banned.")
    seed: int | None = Field(None, description="The same seed gives the same answer. -1 is random.")
    ignore_eos: bool = Field(False, description="Go on past the end of the answer.")
    num_assistant_tokens: int | None = Field(None, description="With speculation, the longest draft. 0 drafts none.")
    assistant_confidence_threshold: float | None = Field(None, description="A draft ends at a token less likely.")
    max_ngram_size: int | None = Field(None, description="With prompt lookup, the longest match to seek.")

    def sampling_values(self) -> dict[str, Any]:
        """Returns the fields that have the same name in `SamplingParams`."""
        return {field.name: getattr(self, field.name, None) for field in fields(SamplingParams)}


class GenerationFields(CommonFields):
    ignored = (
        {"user", "metadata", "store", "service_tier", "safety_identifier", "request_id", "cache_prompt", "keep_alive"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "prediction", "parallel_tool_calls"}
        | {"id_slot", "n_keep", "n_cache_reuse", "timings_per_token", "return_tokens"}
        | {"reasoning_format", "guided_decoding_backend", "usage"}
    )
    aliases = {
        **CommonFields.aliases,
        **dict.fromkeys(("max_new_tokens", "max_output_tokens", "num_predict"), "max_tokens"),
        **dict.fromkeys(("json_schema", "guided_json"), "structured_outputs.json"),
        **dict.fromkeys(("grammar", "guided_grammar", "ebnf"), "structured_outputs.grammar"),
        **dict.fromkeys(("regex", "guided_regex"), "structured_outputs.regex"),
        "guided_choice": "structured_outputs.choice",
        "min_new_tokens": "min_tokens",
        "stop_sequences": "stop",
        "n_cmpl": "n",
    }
    unsupported = {
        **dict.fromkeys(("tools", "functions", "logits_processors", "lora"), ([],)),
        **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
        **dict.fromkeys(("tfs_z", "num_beams", "do_sample"), (1,)),
        **dict.fromkeys(("use_beam_search", "mirostat", "top_a"), (0,)),
        **dict.fromkeys(("dynatemp_range", "n_probs", "no_repeat_ngram_size", "mirostat_mode", "n_indent"), (0,)),
        **dict.fromkeys(("adaptive_target", "t_max_predict_ms"), (-1, 0)),
        **dict.fromkeys(("mm_processor_kwargs", "vllm_xargs"), ({},)),
        **dict.fromkeys(("allowed_token_ids", "truncate_prompt_tokens", "guided_whitespace_pattern"), ()),
        **dict.fromkeys(("audio", "web_search_options", "prompt_embeds", "moderation", "chat_template"), ()),
        **dict.fromkeys(("system", "instructions", "format", "output_config", "output_format"), ("", {})),
        "structural_tag": (),
        "grammar_lazy": (False,),
        "modalities": (["text"],),
        "verbosity": ("medium",),
    }

    stream_options: StreamOptions = StreamOptions()
    max_tokens: TokenLimit | None = Field(None, description="The longest answer. 0 only scores, and -1 sets no limit.")
    max_completion_tokens: TokenLimit | None = Field(None, description="The newer name of max_tokens.")
    n_predict: int | None = Field(None, ge=-2, lt=2**63, description="llama.cpp's name for max_tokens.")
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
    response_format: Object = Field(None, description="Of type text, json_object or json_schema, or a structural tag.")
    structured_outputs: Object = Field(None, description="With json, regex, choice or grammar.")
    return_progress: bool = Field(False, description="In a stream, report how much of a long prompt has been read.")
    return_token_ids: bool = Field(False, description="Add the ids of the prompt and of each choice.")
    return_tokens_as_token_ids: bool = Field(False, description="In logprobs, write tokens as token_id:N.")

    @property
    def token_limits(self) -> dict[str, int | None]:
        return {name: getattr(self, name) for name in ("max_tokens", "max_completion_tokens", "n_predict")}

    @property
    def seqs_per_prompt(self) -> int:
        return max(self.n, self.best_of)

    def check_copies(self, seqs: int) -> None:
        """Refuses lists of token ids that are too long to copy for each of `seqs` sequences."""
        for name in ("logit_bias", "stop_token_ids"):
            ids = getattr(self, name)
            if isinstance(ids, Sized) and len(ids) * seqs > _MAX_COPIED_IDS:
                problem = f"has {len(ids)} ids for each of {seqs} choices, and the limit is {_MAX_COPIED_IDS} in all"
                raise InvalidInputError(name, problem, "split the request")

    @property
    def format_names(self) -> Mapping[str, str]:
        """Maps `structured_outputs`, which errors from below the server name, to the field that the request used."""
        if self.structured_outputs is not None:
            return {}
        is_wrapped = isinstance(self.response_format, dict) and self.response_format.get("type") == "json_schema"
        schema = "response_format.json_schema.schema" if is_wrapped else "response_format.schema"
        return format_names("response_format", schema)

    def sampling_params(self, settings: Settings, **overrides: int | None) -> SamplingParams:
        """Returns the sampling parameters. `overrides` has those whose meaning differs between routes."""
        check_logprobs("prompt_logprobs", self.prompt_logprobs, settings)
        values: dict[str, Any] = self.sampling_values() | overrides | {"stop": _without_blanks(self.stop)}
        if self.best_of == self.n and self.temperature and settings.profile.samples_when_best_of_is_n:
            values["best_of"] = 1
        if structured := read_response_format("response_format", self.response_format):
            if self.structured_outputs is None:
                values["structured_outputs"] = structured
            elif not (structured.json_object and "structured_outputs.json" in self.sent_names):
                other = next((sent for name, sent in self.sent_names.items() if "." in name), "structured_outputs")
                raise InvalidInputError("response_format", f"cannot be used with {other}", "leave one out")
        return SamplingParams(**values)


class CompletionFields(GenerationFields):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]] = Field(
        examples=["Once upon a time"], description="Text or token ids, or a list of either."
    )
    suffix: str = Field("", description="What follows the completion, for a model that can fill in the middle.")
    echo: bool = Field(False, description="Start each choice with its prompt.")
    logprobs: int | None = Field(None, description="Report each token's logprob, and this many alternatives.")
    add_special_tokens: bool = Field(True, description="Let the tokenizer add its BOS to a text prompt.")

    @field_validator("logprobs", mode="before")
    @classmethod
    def _logprobs_from_flag(cls, value: object) -> object:
        if isinstance(value, bool):
            return 0 if value else None
        return value

    def prompts(self) -> list[object]:
        value: object = validation.instance("prompt", self.prompt, str | list, "text or token ids, or a list of either")
        return value if isinstance(value, list) and value and isinstance(value[0], str | list) else [value]


class ChatFields(GenerationFields, TemplateFields):
    unsupported = {**GenerationFields.unsupported, "echo": (False,)}
    aliases = {**GenerationFields.aliases, **BUDGET_ALIASES}

    messages: SkipValidation[list[Message]] = Field(description="The conversation so far.")
    logprobs: bool = Field(False, description="Report each token's logprob.")
    top_logprobs: int = Field(0, description="With logprobs, report this many alternatives too.")
    add_special_tokens: bool = Field(False, description="Let the tokenizer add its BOS, if the template does not.")


def _without_blanks(stop: object) -> object:
    """Drops the empty stop strings that clients send for a setting which was left blank."""
    if isinstance(stop, list):
        return [text for text in stop if text != ""]
    return None if stop == "" else stop


def check_logprobs(field: str, count: int | None, settings: Settings) -> None:
    if count is not None and not 0 <= count <= settings.max_logprobs:
        validation.refuse(field, f"from 0 to {settings.max_logprobs}, which --max-logprobs sets", count)
