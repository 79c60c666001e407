"""Holds a loaded model, through which every front end turns a prompt or messages into a checked request."""

import os
import reprlib
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from typing import TYPE_CHECKING

from tokenmill import validation
from tokenmill.api.defaults import eos_token_ids, modelfile_defaults, sampling_defaults
from tokenmill.api.engines import start_engine
from tokenmill.api.inputs import Chat, Prepared
from tokenmill.api.model_card import card_of
from tokenmill.api.tasks import require_task, with_task
from tokenmill.api.vision_support import open_processor, should_load_vision, why_no_vision, with_mmproj_checked
from tokenmill.checkpoint.adapter import StoredAdapter, open_adapter
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.engine.protocol import Engine, ExternalRuntime
from tokenmill.engine.request import Adapter, LogitsProcessor, PoolingParams, Request
from tokenmill.errors import ContextLengthError, InvalidInputError
from tokenmill.models.building import check_architecture
from tokenmill.options import AdapterSource, Options
from tokenmill.request_memory import check_cancelled, hold
from tokenmill.sampling_params import EXTRA_SAMPLERS, SamplingParams
from tokenmill.text.bad_words import BadWordIds, BadWords
from tokenmill.text.messages import take_images
from tokenmill.text.output.formats import Expectation
from tokenmill.text.output.parsers import check_names
from tokenmill.text.sequence_breakers import find_breakers
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.text.tools import ToolUse
from tokenmill.workers import run_in_worker

if TYPE_CHECKING:
    from tokenmill.api.chat import ChatFormat
    from tokenmill.api.pooling import PoolingFormat
    from tokenmill.backends.cpu._native import SequenceBreakers
    from tokenmill.text.grammars.compiler import GrammarCompiler
    from tokenmill.text.grammars.guide import Grammar
    from tokenmill.vision.processors import Tile
    from tokenmill.vision.prompts import ImagePlaceholders

_BYTES_PER_BIAS = 200
_DEFAULT_METHOD = "default"  # this stands for the drafting that no config names
_DRAFTING_FIELDS = {
    "num_assistant_tokens": (_DEFAULT_METHOD, "ngram", "draft_model", "mtp"),
    "assistant_confidence_threshold": ("draft_model", "mtp"),
    "max_ngram_size": ("ngram",),
}


class LoadedModel:
    """Holds a model's engine, tokenizer, adapters and defaults, and prepares requests for it."""

    def __init__(
        self, model: str | os.PathLike[str], options: Options, start: Callable[..., Engine] = start_engine
    ) -> None:
        check_names(options.tool_parser, options.reasoning_parser)
        checkpoint = open_checkpoint(model, options, check_architecture)
        options = self.options = replace(options, weight_format=checkpoint.weight_format or options.weight_format)
        self._config = checkpoint.config
        drafts_by_default = options.speculates_by_default and not checkpoint.ir_folder
        self._draft_method = _DEFAULT_METHOD if drafts_by_default else getattr(options.speculation, "method", None)
        self.tokenizer = Tokenizer(checkpoint)
        checkpoint = with_task(checkpoint, self.tokenizer, options)
        checkpoint = with_mmproj_checked(checkpoint, self.tokenizer, options)
        self.task = checkpoint.pooling.task or "generate"
        generates = self.task == "generate"
        self.tokenizer_config = checkpoint.tokenizer_config
        self.generation_config = checkpoint.generation_config
        self.sampling_defaults = (
            sampling_defaults(self.generation_config, has_extra_samplers=not checkpoint.ir_folder) if generates else {}
        )
        self.sampling_defaults |= modelfile_defaults(checkpoint.name, checkpoint.modelfile.parameters)
        card = card_of(checkpoint, options, lambda token: self.tokenizer.backend.token_to_id(token) is not None)
        if options.chat_template and generates:
            self._check_custom_template()
        eos_ids = eos_token_ids(checkpoint, self.tokenizer)
        adapters = {name: self._open_adapter(source) for name, source in options.adapters.items()}
        has_vision = generates and should_load_vision(checkpoint, options)
        self._why_text_only = why_no_vision(checkpoint, options) if checkpoint.mmproj_problem else None
        needs_processor = has_vision and not checkpoint.ir_folder  # OpenVINO prepares images itself
        processor = open_processor(checkpoint, self.tokenizer, options) if needs_processor else None
        self.engine = start(checkpoint, self.tokenizer, options, list(adapters.values()), processor)
        self.processor: ImagePlaceholders | None = processor
        if has_vision and isinstance(self.engine, ExternalRuntime):
            self.processor = self.engine.layout
        try:
            self.adapters = {name: self.engine.load_adapter(stored) for name, stored in adapters.items()}
            if not generates:
                self.pooling = self._open_pooling(checkpoint)
        except BaseException:
            self.engine.close()
            raise
        self.card = replace(card, context=self.engine.limits.max_model_len)
        self._eos_ids = frozenset(token for token in eos_ids if token < self.engine.limits.vocab_size)
        self._bad_words = lru_cache(maxsize=64)(partial(BadWords, self.tokenizer, self.engine.limits.vocab_size))
        self._bad_word_ids = lru_cache(maxsize=16)(partial(BadWordIds, self.tokenizer, self.engine.limits.vocab_size))
        self._breakers = lru_cache(maxsize=16)(partial(find_breakers, self.tokenizer, self.engine.limits.vocab_size))

    @cached_property
    def chat_format(self) -> "ChatFormat":
        """Compiles the chat template on first use, so that a model without a sound one still completes prompts."""
        from tokenmill.api.chat import ChatFormat
        from tokenmill.text.templates.chat_template import ChatTemplate

        self.require_task("generate")
        template = ChatTemplate(self.tokenizer_config, self.tokenizer.named_tokens)
        return ChatFormat(
            template, self.tokenizer, self.options, self.processor, self.card.modelfile, self._why_text_only
        )

    @cached_property
    def grammars(self) -> "GrammarCompiler":
        from tokenmill.text.grammars.compiler import GrammarCompiler

        return GrammarCompiler(self.tokenizer, self.engine.limits.vocab_size, self._eos_ids)

    def require_task(self, task: str) -> None:
        require_task(self.task, task)

    def prepare_probe(self) -> Prepared:
        """Returns the cheapest request that takes a step."""
        if self.task != "generate":
            return Prepared(None, Request.to_pool([0], PoolingParams()))
        return self.prepare_prompt({"prompt_token_ids": [0]}, SamplingParams(max_tokens=0))

    def load_adapter(self, source: AdapterSource) -> Adapter:
        return self.engine.load_adapter(self._open_adapter(source))

    def dry_breakers(self, params: SamplingParams) -> "SequenceBreakers | None":
        has_dry = params.dry_multiplier and params.dry_penalty_last_n
        return self._breakers(frozenset(params.dry_sequence_breakers)) if has_dry else None

    def find_adapter(self, field: str, name: object) -> Adapter | None:
        if name is None:
            return None
        if not isinstance(name, str) or name not in self.adapters:
            fix = f"use one of {', '.join(self.adapters)}" if self.adapters else "load it with `lora_modules`"
            raise InvalidInputError(field, f"is {reprlib.repr(name)}, which is no loaded adapter", fix)
        return self.adapters[name]

    def prepare_prompt(
        self,
        prompt: object,
        params: object,
        *,
        streamed: bool = False,
        add_special_tokens: bool = True,
        logits_processor: LogitsProcessor | None = None,
    ) -> Prepared:
        """Returns the request for a prompt, which is text or token ids."""
        self.require_task("generate")
        text: str | None = None
        match {"prompt": prompt} if isinstance(prompt, str) else prompt:
            case {"prompt": str(text), **others} if not others:
                context = self.engine.limits.max_model_len
                encoded = self.tokenizer.encode_prompt("prompt", text, context, add_special_tokens=add_special_tokens)
                request = self._request("prompt", encoded, params, streamed)
            case {"prompt_token_ids": ids, **others} if not others:
                request = self._request("prompt_token_ids", ids, params, streamed)
            case _:
                validation.refuse("prompt", 'text or {"prompt_token_ids": [...]}', prompt)
        request = replace(request, logits_processor=logits_processor)
        return Prepared(text, self._constrain(request, text, Expectation(), ToolUse([], [])))

    async def download_images(self, messages: object) -> dict[str, bytes]:
        """Fetches a conversation's image URLs for `Chat.downloads`. Preparing it would otherwise wait for them."""
        if not self.processor or not (urls := await run_in_worker(self._image_urls, messages)):
            return {}
        from tokenmill.vision.downloads import download

        return await download(urls, self.options)

    def prepare_chat(
        self, chat: Chat, params: object, *, streamed: bool = False, add_special_tokens: bool = False
    ) -> Prepared:
        """Returns the request for a chat. By default it adds no special tokens, since the template writes them."""
        context = self.engine.limits.max_model_len
        turn = self.chat_format.turn(chat, add_special_tokens=add_special_tokens, max_tokens=context)
        request = self._request("messages", [*chat.earlier_ids, *turn.prompt_token_ids], params, streamed)
        if turn.budget and request.params.best_of > 1:
            raise InvalidInputError("best_of", "cannot be used with a limit on reasoning", "leave one out")
        request = replace(
            request,
            starts_text=not turn.is_continuation,
            kept_tokens=turn.kept_tokens,
            thinking_budget=turn.budget,
            bad_words=self._bad_words(turn.bad_words) if turn.bad_words else None,
            tiles=self._load_images({len(chat.earlier_ids) + start: tile for start, tile in turn.tiles.items()}),
            expected=turn.expected if turn.expected.reasoning or turn.expected.calls else None,
        )
        text = None if chat.earlier_ids else turn.prompt
        return Prepared(text, self._constrain(request, text, turn.expected, turn.use))

    def _open_pooling(self, checkpoint: Checkpoint) -> "PoolingFormat":
        from tokenmill.api.pooling import PoolingFormat

        has_own_template = bool(self.options.chat_template)
        return PoolingFormat(checkpoint, self.tokenizer, self.engine.limits, has_own_template=has_own_template)

    def _image_urls(self, messages: object) -> dict[str, str]:
        from tokenmill.vision.sources import urls_to_download

        return urls_to_download(take_images(messages, reads_images=True)[1], self.options)

    def _load_images(self, tiles: dict[int, "Tile"]) -> dict[int, "Tile"]:
        if not (tiles and self.processor):
            return tiles
        from tokenmill.vision.prompts import load_images

        return load_images(self.processor, tiles)

    def _constrain(self, request: Request, prompt: str | None, expected: Expectation, use: ToolUse) -> Request:
        """Adds the grammar for a structured output or tool calls, in the form that the engine takes."""
        if not use.allowed:  # calls are then parsed only to be dropped, so the grammar must not allow them
            expected = replace(expected, calls=None)
        if expected.calls and (use.is_required or self.options.enable_tool_guided_generation):
            use = _with_enforceable_schemas(use, is_json=expected.calls.arguments is None)
        request = replace(request, grammar=self._grammar(request, expected, use))
        if isinstance(self.engine, ExternalRuntime):
            return self.engine.translate(request, prompt, expected, use)
        return request

    def _grammar(self, request: Request, expected: Expectation, use: ToolUse) -> "Grammar | None":
        structured = request.params.structured_outputs
        if not (structured or use.allowed):
            return None
        from tokenmill.text.grammars.answers import answer_expression
        from tokenmill.text.grammars.turns import turn_grammar

        answer = answer_expression(structured) if structured else None
        source = turn_grammar(expected, use, answer, guides_all=self.options.enable_tool_guided_generation)
        if source is None:
            return None
        if request.params.best_of > 1:
            raise InvalidInputError("best_of", "cannot be used where tool calls are enforced", "leave it out")
        if request.params.bad_words:  # a grammar may force the very tokens
            cause = "cannot be used with a structured output, or where tool calls are enforced"
            raise InvalidInputError("bad_words", cause, "leave it out")
        return self.grammars.compile("structured_outputs" if structured else "tools", source, request.kept_tokens)

    def _open_adapter(self, source: AdapterSource) -> StoredAdapter:
        return open_adapter(source, self._config, self.options.download_dir)

    def _check_features(self, params: SamplingParams) -> None:
        if params.best_of > (limit := self.options.best_of_limit):
            raise InvalidInputError("best_of", f"is {params.best_of}, and `best_of_limit` is {limit}", "lower it")
        for field, methods in _DRAFTING_FIELDS.items():
            if getattr(params, field) and self._draft_method not in methods:
                cause = f"needs `speculative_config` with {' or '.join(m for m in methods if m != _DEFAULT_METHOD)}"
                raise InvalidInputError(field, cause, "leave it out")

    def _check_custom_template(self) -> None:
        from tokenmill.text.templates.chat_template import ChatTemplate

        try:
            template = ChatTemplate(self.tokenizer_config, self.tokenizer.named_tokens)
        except InvalidInputError as error:
            raise InvalidInputError("chat_template", f"cannot be used: {error}") from None
        if not template.reads_messages:
            cause = "never reads `messages`, so no chat would reach the model"
            raise InvalidInputError("chat_template", cause, "give a Jinja chat template")

    def _request(self, field: str, ids: object, sampling_params: object, streamed: bool) -> Request:
        check_cancelled()
        limits = self.engine.limits
        params = self._with_defaults(sampling_params)
        self._check_features(params)
        if isinstance(ids, list):  # before a long one is copied
            self._check_length(field, len(ids), has_answer=params.max_tokens != 0)
        prompt = validation.token_ids(field, ids, limits.vocab_size)
        validation.token_ids("logit_bias", list(params.logit_bias or ()), limits.vocab_size)
        validation.token_ids("stop_token_ids", params.stop_token_ids or (), limits.vocab_size)
        if not prompt:
            raise InvalidInputError(field, "must not be empty")
        self._check_length(field, len(prompt), has_answer=params.max_tokens != 0)
        hold(field, 8 * len(prompt))  # the list is a copy, whose ints are already counted
        hold("logit_bias", _BYTES_PER_BIAS * len(params.logit_bias or ()))
        return Request(
            uuid.uuid4().hex,
            prompt,
            params,
            self._eos_ids,
            streamed,
            bad_word_ids=self._bad_word_ids(tuple(params.bad_words)) if params.bad_words else None,
            dry_breakers=self.dry_breakers(params),
        )

    def _check_length(self, field: str, length: int, *, has_answer: bool) -> None:
        limits = self.engine.limits
        room = limits.max_model_len - 1 if has_answer else limits.max_model_len
        if length > (limit := room):
            cause = f"the context of {limits.max_model_len} must hold the answer too"
            fix = "shorten the input, or raise `max_model_len` if the model and the KV cache allow"
        elif length > (limit := self.options.max_prompt_len or length):
            cause, fix = f"max_prompt_len is {limit}", "shorten it"
        elif length > (limit := limits.max_prompt_tokens):
            cause, fix = f"a step holds {limit}", "enable chunked prefill, or raise `max_num_batched_tokens`"
        else:
            return
        raise ContextLengthError(field, f"came to {length} tokens, and {cause}", fix, num_tokens=length, limit=limit)

    def _with_defaults(self, params: object) -> SamplingParams:
        if params is None:
            params = SamplingParams()
        if not isinstance(params, SamplingParams):
            validation.refuse("sampling_params", "a SamplingParams", params)
        unset = {field: value for field, value in self.sampling_defaults.items() if getattr(params, field) is None}
        if params.best_of > 1:  # beam search would refuse what the request never asked for
            unset = {field: value for field, value in unset.items() if field not in EXTRA_SAMPLERS}
        if "max_tokens" in unset:
            unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
        return replace(params, **unset)


def _with_enforceable_schemas(use: ToolUse, *, is_json: bool) -> ToolUse:
    """Drops what no grammar can enforce from the schemas of the tools that are not strict."""
    from tokenmill.text.grammars.schema_relaxing import enforceable_schema

    tools = [
        tool if tool.is_strict else replace(tool, schema=enforceable_schema(tool.field, tool.schema, is_json=is_json))
        for tool in use.allowed
    ]
    return replace(use, allowed=tools)
