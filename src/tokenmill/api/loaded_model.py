"""The one path from a prompt or messages to a checked request."""

import os
import uuid
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from tokenmill import validation
from tokenmill.api.calls import Prepared
from tokenmill.api.defaults import eos_token_ids, sampling_defaults
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.engine.loading import require_device, start_engine
from tokenmill.engine.protocol import Engine, Request
from tokenmill.errors import ContextLengthError, InvalidInputError
from tokenmill.options import Options
from tokenmill.sampling_params import SamplingParams
from tokenmill.text.messages import normalize
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.text.chat_template import ChatTemplate

_CHARACTERS_PER_TOKEN = 6  # more than ordinary text has, so that a prompt which fits is tokenized once
_TOKENS_AT_A_CUT = 1024  # far more than cutting a word in two can add


class LoadedModel:
    def __init__(self, model: str | os.PathLike[str], options: Options) -> None:
        require_device(options)
        checkpoint = open_checkpoint(model, options)
        self.options = options
        self.tokenizer = Tokenizer(checkpoint)
        self.tokenizer_config = checkpoint.tokenizer_config
        self.sampling_defaults = sampling_defaults(checkpoint.generation_config)
        if options.chat_template:
            self._check_given_template()
        eos_ids = eos_token_ids(checkpoint, self.tokenizer)
        self.engine: Engine = start_engine(checkpoint, self.tokenizer, options)
        self._eos_ids = frozenset(token for token in eos_ids if token < self.engine.limits.vocab_size)

    @cached_property
    def chat_template(self) -> "ChatTemplate":
        """Compiled on first use: a model without a sound template still completes prompts."""
        from tokenmill.text.chat_template import ChatTemplate

        return ChatTemplate(self.tokenizer_config, self.tokenizer.named_tokens)

    def render_chat(self, messages: object, variables: Mapping[str, Any] | None) -> str:
        if not isinstance(variables, Mapping | None):
            validation.refuse("chat_template_kwargs", "a dict", variables)
        return self.chat_template.render(normalize(messages), variables or {})

    def encode(self, field: str, text: str, add_special_tokens: bool, limit: int) -> list[int]:
        """Text far beyond `limit` tokens is refused from its start, since tokenizing all of it takes gigabytes."""
        length = max(limit * _CHARACTERS_PER_TOKEN, 2**16)
        while length < len(text):
            if (count := len(self.tokenizer.encode(text[:length]))) > limit + _TOKENS_AT_A_CUT:
                raise ContextLengthError(field, f"came to over {count} tokens, and the limit is {limit}; shorten it")
            length *= 2
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def prepare_prompt(
        self, prompt: object, params: object, *, streamed: bool = False, add_special_tokens: bool = True
    ) -> Prepared:
        match {"prompt": prompt} if isinstance(prompt, str) else prompt:
            case {"prompt": str(text), **others} if not others:
                encoded = self.encode("prompt", text, add_special_tokens, self.engine.limits.max_model_len)
                return Prepared(text, self._request("prompt", encoded, params, streamed))
            case {"prompt_token_ids": ids, **others} if not others:
                return Prepared(None, self._request("prompt_token_ids", ids, params, streamed))
        validation.refuse("prompt", 'text or {"prompt_token_ids": [...]}', prompt)

    def prepare_chat(
        self,
        messages: object,
        params: object,
        variables: Mapping[str, Any] | None,
        *,
        streamed: bool = False,
        add_special_tokens: bool = False,  # the template has written them
    ) -> Prepared:
        text = self.render_chat(messages, variables)
        ids = self.encode("messages", text, add_special_tokens, self.engine.limits.max_model_len)
        return Prepared(text, self._request("messages", ids, params, streamed))

    def _check_given_template(self) -> None:
        try:
            _ = self.chat_template
        except InvalidInputError as error:
            raise InvalidInputError("chat_template", f"cannot be used: {error}") from None

    def _request(self, field: str, ids: object, given: object, streamed: bool) -> Request:
        limits = self.engine.limits
        params = self._with_defaults(given)
        prompt = validation.token_ids(field, ids, limits.vocab_size)
        validation.token_ids("logit_bias", list(params.logit_bias or ()), limits.vocab_size)
        validation.token_ids("stop_token_ids", params.stop_token_ids or (), limits.vocab_size)
        if not prompt:
            raise InvalidInputError(field, "must not be empty")
        if len(prompt) + (params.max_tokens != 0) > limits.max_model_len:
            raise ContextLengthError(
                field,
                f"came to {len(prompt)} tokens, and the context of {limits.max_model_len} must hold the "
                "answer too; shorten the input, or raise --max-model-len if the model and the KV cache allow",
            )
        if len(prompt) > limits.max_prompt_tokens:
            raise ContextLengthError(
                field,
                f"came to {len(prompt)} tokens, and a step holds {limits.max_prompt_tokens}; "
                "enable chunked prefill, or raise --max-num-batched-tokens",
            )
        return Request(uuid.uuid4().hex, prompt, params, self._eos_ids, streamed)

    def _with_defaults(self, params: object) -> SamplingParams:
        if params is None:
            params = SamplingParams()
        if not isinstance(params, SamplingParams):
            validation.refuse("sampling_params", "a SamplingParams", params)
        unset = {field: value for field, value in self.sampling_defaults.items() if getattr(params, field) is None}
        if "max_tokens" in unset:
            unset["max_tokens"] = max(unset["max_tokens"], params.min_tokens)
        return replace(params, **unset)
