"""What `LLM` and `AsyncLLM` share: the shapes of their arguments, and the gathering of results."""

import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenmill.engine.outputs import CompletionOutput, Delta, RequestOutput
from tokenmill.engine.protocol import Request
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


class Prepared(NamedTuple):
    text: str | None
    request: Request


def load(model: str | os.PathLike[str], options: Options) -> "LoadedModel":
    cap_library_threads()  # before NumPy is imported, which is when its pool starts
    from tokenmill.api.loaded_model import LoadedModel

    return LoadedModel(model, options)


class Client:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Load a model from a Hub id or a folder. docs/options.md lists the options."""
        self._model = load(model, Options.from_keywords(options))
        self._close = weakref.finalize(self, self._model.engine.close)

    def close(self) -> None:
        """Stop the engine and free its memory. Requests in progress fail with `GenerationError`."""
        self._close()

    def _prepare_prompts(self, prompts: object, params: Params) -> list[Prepared]:
        batch = [prompts] if isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable) else prompts
        return [self._model.prepare_prompt(*pair) for pair in _pair(list(batch), params)]

    def _prepare_chats(self, messages: Any, params: Params, variables: Mapping[str, Any] | None) -> list[Prepared]:
        is_batch = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        pairs = _pair(messages if is_batch else [messages], params)
        return [self._model.prepare_chat(chat, own, variables) for chat, own in pairs]

    def _prepare_stream(self, prompt: object, params: object, variables: Mapping[str, Any] | None) -> Prepared:
        if isinstance(prompt, list | tuple):
            return self._model.prepare_chat(prompt, params, variables, streamed=True)
        if variables is not None:
            raise InvalidInputError("chat_template_kwargs", "applies only to messages, not to a prompt")
        return self._model.prepare_prompt(prompt, params, streamed=True)


def _pair(inputs: Sequence[object], params: Params) -> Iterable[tuple[object, object]]:
    if not isinstance(params, Sequence):
        return ((item, params) for item in inputs)
    if len(params) != len(inputs):
        raise InvalidInputError("sampling_params", f"has {len(params)} entries for {len(inputs)} prompts")
    return zip(inputs, params, strict=True)


def gather(prepared: Sequence[Prepared], deltas: Iterable[Delta]) -> list[RequestOutput]:
    """Results in the order of the requests, from the single delta that each unstreamed choice gets."""
    results = {
        request.id: RequestOutput(request_id=request.id, prompt=text, prompt_token_ids=request.prompt_token_ids)
        for text, request in prepared
    }
    for delta in sorted(deltas, key=lambda delta: delta.index):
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
            )
        )
    return list(results.values())
