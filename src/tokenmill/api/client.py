"""Loads a model, and prepares the requests of `LLM` and `AsyncLLM`."""

import os
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from tokenmill import validation
from tokenmill.api.inputs import Chat, ChatOptions, Downloads, Lora, Params, Prepared
from tokenmill.errors import GenerationError, InvalidInputError
from tokenmill.options import Options
from tokenmill.resources import cap_library_threads, reclaim_memory, trim_heap

if TYPE_CHECKING:
    from tokenmill.api.loaded_model import LoadedModel
    from tokenmill.api.pooling import PoolingBatch
    from tokenmill.checkpoint.tensors import Floats


def load(model: str | os.PathLike[str], options: Options) -> "LoadedModel":
    """Loads a model. The heavy imports happen here, so that `import tokenmill` stays quick."""
    cap_library_threads()  # before NumPy is imported, which is when its pool starts
    from tokenmill.api.loaded_model import LoadedModel
    from tokenmill.backends.opening import require_device

    if not options.ray_address:
        require_device(options)
    loaded = LoadedModel(model, options)
    trim_heap()  # this returns the memory that reading the files and packing the weights used
    return loaded


class Client:
    """Owns a loaded model, and turns the arguments of `LLM` and `AsyncLLM` into requests."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Loads a model from a Hub id or a folder. docs/options.md lists the options."""
        self._loaded: LoadedModel | None = load(model, Options.from_keywords(options))
        self._close = weakref.finalize(self, self._model.engine.close)

    def close(self) -> None:
        """Stops the engine and frees its memory. Requests in progress fail with `GenerationError`."""
        self._close()
        self._loaded = None
        reclaim_memory()

    @property
    def _model(self) -> "LoadedModel":
        if loaded := self._loaded:
            return loaded
        raise GenerationError("the engine is closed")

    def _prepare_prompts(self, prompts: object, params: Params, lora: Lora) -> list[Prepared]:
        batch = [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else list(prompts)
        return self._with_adapters(_prepare_each(self._model.prepare_prompt, batch, params), lora)

    async def _download_images(self, messages: object) -> Downloads:
        downloads: dict[str, bytes] = {}
        for conversation in _conversations(messages):
            downloads |= await self._model.download_images(conversation)
        return downloads

    def _prepare_chats(
        self, messages: object, params: Params, lora: Lora, options: ChatOptions, downloads: Downloads = None
    ) -> list[Prepared]:
        chats = [Chat(conversation, downloads=downloads, **options) for conversation in _conversations(messages)]
        return self._with_adapters(_prepare_each(self._model.prepare_chat, chats, params), lora)

    def _prepare_stream(
        self, prompt: object, params: object, lora: Lora, options: ChatOptions, downloads: Downloads = None
    ) -> list[Prepared]:
        if isinstance(prompt, list | tuple):
            prepared = self._model.prepare_chat(Chat(prompt, downloads=downloads, **options), params, streamed=True)
            return self._with_adapters([prepared], lora)
        if chat_only := [name for name, value in options.items() if value is not None]:
            raise InvalidInputError(chat_only[0], "applies only to messages, not to a prompt")
        return self._with_adapters([self._model.prepare_prompt(prompt, params, streamed=True)], lora)

    def _prepare_embeddings(
        self, inputs: object, prompt_name: object, dimensions: object, truncate: object
    ) -> "PoolingBatch[Floats]":
        from tokenmill.api.pooling import name_each

        self._model.require_task("embed")
        pooling = self._model.pooling
        truncation = pooling.truncation(validation.boolean("truncate", truncate))
        return pooling.embeddings(
            name_each("inputs", inputs), truncation, prompt_name=prompt_name, dimensions=dimensions
        )

    def _prepare_scores(self, query: object, documents: object, truncate: object) -> "PoolingBatch[float]":
        from tokenmill.api.pooling import name_each, pair_up

        self._model.require_task("score")
        pooling = self._model.pooling
        pairs = pair_up(name_each("query", query), name_each("documents", documents), "query")
        return pooling.scores(pairs, pooling.truncation(validation.boolean("truncate", truncate)))

    def _with_adapters(self, prepared: Sequence[Prepared], lora: Lora) -> list[Prepared]:
        pairs = zip(prepared, _per_prompt(prepared, "lora", lora), strict=True)
        return [entry.with_request_fields(adapter=self._model.find_adapter("lora", name)) for entry, name in pairs]


def _prepare_each(
    prepare: Callable[[Any, object], Prepared], inputs: Sequence[object], params: Params
) -> list[Prepared]:
    prepared = []
    for index, arguments in enumerate(zip(inputs, _per_prompt(inputs, "sampling_params", params), strict=True)):
        try:
            prepared.append(prepare(*arguments))
        except InvalidInputError as error:
            error.index = index if len(inputs) > 1 else None
            raise
    return prepared


def _conversations(messages: object) -> Sequence[object]:
    """Returns the conversations of a call, which has either one or a list of them."""
    if isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple):
        return messages
    return [messages]


def _per_prompt(inputs: Sequence[object], field: str, value: object) -> Sequence[object]:
    """Returns one value for each prompt, from a list of them or from one value for all."""
    if not isinstance(value, Sequence) or isinstance(value, str):
        return [value] * len(inputs)
    if len(value) != len(inputs):
        raise InvalidInputError(field, f"has {len(value)} entries for {len(inputs)} prompts")
    return value
