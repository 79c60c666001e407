"""What `LLM` and `AsyncLLM` share: the shapes of their arguments, and the gathering of results."""

import os
import weakref
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypedDict

from tokenmill.api.outputs import CompletionOutput, RequestOutput, whole_choice
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.request import Adapter, Request
from tokenmill.errors import InvalidInputError
from tokenmill.options import Options
from tokenmill.resources import cap_library_threads
from tokenmill.sampling_params import SamplingParams
from tokenmill.text.messages import Message

if TYPE_CHECKING:
    from tokenmill.api.loaded_model import LoadedModel

Prompt = str | Mapping[str, Any]
Conversation = Sequence[Message]
Params = SamplingParams | Sequence[SamplingParams] | None
Lora = str | Sequence[str | None] | None  # an adapter's name, or one for each prompt


class ChatOptions(TypedDict, total=False):
    """Tools and the choice of them have the shapes of OpenAI's chat API."""

    chat_template_kwargs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    reasoning_effort: str | None


@dataclass(frozen=True)
class Chat:
    """As it was given, and not yet checked."""

    messages: object
    chat_template_kwargs: object = None
    tools: object = None
    tool_choice: object = None
    parallel_tool_calls: object = True
    reasoning_effort: object = None
    reasoning_budget: int | None = None  # in tokens; 0 turns reasoning off


@dataclass(frozen=True)
class Prepared:
    text: str | None
    request: Request

    def with_adapter(self, adapter: Adapter | None) -> "Prepared":
        return replace(self, request=replace(self.request, adapter=adapter))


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


def gather(prepared: Sequence[Prepared], updates: Iterable[ChoiceUpdate]) -> list[RequestOutput]:
    """Returns the results in the order of the requests."""
    results = {
        own.request.id: RequestOutput(
            request_id=own.request.id, prompt=own.text, prompt_token_ids=own.request.prompt_token_ids
        )
        for own in prepared
    }
    choices: defaultdict[tuple[int, str], list[ChoiceUpdate]] = defaultdict(list)
    for update in updates:
        choices[update.index, update.request_id].append(update)
    for delta in (whole_choice(choices[key]) for key in sorted(choices)):
        result = results[delta.request_id]
        if delta.index == 0:
            result.prompt_logprobs, result.num_cached_tokens = delta.prompt_logprobs, delta.num_cached_tokens
        chosen = zip(delta.token_ids, delta.logprobs or (), strict=False)
        result.outputs.append(
            CompletionOutput(
                index=delta.index,
                text=delta.text,
                token_ids=delta.token_ids,
                logprobs=delta.logprobs,
                cumulative_logprob=None if delta.logprobs is None else sum(row[i].logprob for i, row in chosen),
                finish_reason=delta.finish_reason,
                stop_reason=delta.stop_reason,
                reasoning=delta.reasoning,
                tool_calls=delta.tool_calls,
            )
        )
    return list(results.values())
