"""Loads a model, and prepares the requests of `LLM` and `AsyncLLM`."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tokenmill.api.inputs import Chat, ChatOptions, Lora, Params, Prepared
from tokenmill.errors import InvalidInputError
from tokenmill.options import Options
from tokenmill.resources import cap_library_threads

if TYPE_CHECKING:
    from tokenmill.api.loaded_model import LoadedModel


def load(model: str | os.PathLike[str], options: Options) -> "LoadedModel":
    cap_library_threads()  # before NumPy is imported, which is when its pool starts
    from tokenmill.api.loaded_model import LoadedModel
    from tokenmill.backends.opening import require_device

    if not options.ray_address:
        require_device(options)
    return LoadedModel(model, options)


class Client:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Load a model from a Hub id or a folder. docs/options.md lists the options."""
        self._model = load(model, Options.from_keywords(options))
        self._close = weakref.finalize(self, self._model.engine.close)

    def close(self) -> None:
        """Stop the engine and free its memory. Requests in progress fail with `GenerationError`."""
        self._close()

    def _prepare_prompts(self, prompts: object, params: Params, lora: Lora) -> list[Prepared]:
        batch = [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
        pairs = zip(batch, _for_each(batch, "sampling_params", params), strict=True)
        return self._adapted([self._model.prepare_prompt(*pair) for pair in pairs], lora)

    def _prepare_chats(self, messages: Any, params: Params, lora: Lora, options: ChatOptions) -> list[Prepared]:
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        batch = messages if is_batch else [messages]
        pairs = zip(batch, _for_each(batch, "sampling_params", params), strict=True)
        return self._adapted([self._model.prepare_chat(Chat(chat, **options), own) for chat, own in pairs], lora)

    def _prepare_stream(self, prompt: object, params: object, lora: Lora, options: ChatOptions) -> list[Prepared]:
        if isinstance(prompt, list | tuple):
            return self._adapted([self._model.prepare_chat(Chat(prompt, **options), params, streamed=True)], lora)
        if given := [name for name, value in options.items() if value is not None]:
            raise InvalidInputError(given[0], "applies only to messages, not to a prompt")
        return self._adapted([self._model.prepare_prompt(prompt, params, streamed=True)], lora)

    def _adapted(self, prepared: Sequence[Prepared], lora: Lora) -> list[Prepared]:
        pairs = zip(prepared, _for_each(prepared, "lora", lora), strict=True)
        return [own.with_adapter(self._model.find_adapter("lora", name)) for own, name in pairs]


def _for_each(inputs: Sequence[object], field: str, given: object) -> Sequence[object]:
    if not isinstance(given, Sequence) or isinstance(given, str):
        return [given] * len(inputs)
    if len(given) != len(inputs):
        raise InvalidInputError(field, f"has {len(given)} entries for {len(inputs)} prompts")
    return given
