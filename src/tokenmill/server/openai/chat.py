"""Handles POST /v1/chat/completions."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from tokenmill.api.inputs import Prepared
from tokenmill.api.outputs import Delta
from tokenmill.errors import InvalidInputError, renaming
from tokenmill.server.generation import Generation
from tokenmill.server.json_encoding import Encoded, Json
from tokenmill.server.openai.envelope import Envelope, empty_chunk
from tokenmill.server.openai.fields import ChatFields, check_logprobs
from tokenmill.server.openai.tools import CallWriter, ChatTools
from tokenmill.server.reply import Events
from tokenmill.server.service import Call
from tokenmill.workers import run_in_worker


async def create_chat_completion(call: Call, fields: ChatFields) -> Encoded | Events:
    """Answers a conversation through the model's chat template."""
    model, settings = await call.use_model(fields.model), call.service.settings
    check_logprobs("top_logprobs", fields.top_logprobs, settings)
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidInputError("top_logprobs", "needs logprobs to be true")
    call.reserve(fields.seqs_per_prompt)
    fields.check_copies(fields.seqs_per_prompt)
    tools = await run_in_worker(fields.read_tools)
    downloads = await model.loaded.download_images(fields.messages)

    def prepare() -> list[Prepared]:
        max_tokens = model.max_tokens(fields.token_limits, None, fields.min_tokens)
        logprobs = fields.top_logprobs if fields.logprobs else None
        params = fields.sampling_params(settings, max_tokens=max_tokens, logprobs=logprobs)
        chat = fields.chat(fields.messages, tools, model.template_variables, downloads)
        with renaming({**fields.format_names, **tools.field_names, **fields.reasoning_names}):
            prepared = model.loaded.prepare_chat(chat, params, add_special_tokens=fields.add_special_tokens)
        if not fields.skip_special_tokens and not settings.profile.parses_with_special_tokens:
            prepared = prepared.with_request_fields(expected=None)
        return [prepared]

    generation = await Generation.start(call, model, prepare, fields)
    envelope = Envelope(call, fields, generation, "chatcmpl-")
    writer = _ChoiceWriter(fields, tools, envelope, settings.profile.empty_message)
    if fields.stream:
        return envelope.stream("chat.completion.chunk", writer.chunks, writer.empty_chunk, has_opening=True)
    return await envelope.whole("chat.completion", writer.message)


def chat_while_loading(call: Call, fields: ChatFields) -> list[Json]:
    return [empty_chunk(call, "chatcmpl-", "chat.completion.chunk", {"delta": {"role": "assistant", "content": ""}})]


class _ChoiceWriter:
    """Writes the entries of `choices`, for a whole message or for the chunks of a stream."""

    def __init__(self, fields: ChatFields, tools: ChatTools, envelope: Envelope, empty: Mapping[str, object]) -> None:
        self._empty_message = empty
        self._top_logprobs = fields.top_logprobs
        self._has_legacy_functions = tools.is_legacy
        self._envelope = envelope
        self._opened: set[int] = set()  # the choices whose role has been sent
        self._calls: dict[int, CallWriter] = defaultdict(lambda: CallWriter(tools))

    def message(self, delta: Delta) -> Iterator[Json]:
        message: Json = {"role": "assistant", **self._empty_message, **self._message_fields(delta)}
        for call in message.get("tool_calls", ()):
            del call["index"]
        yield {"message": message} | self._choice_fields(delta)

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if delta.index not in self._opened:
            yield self.empty_chunk(delta.index)
        yield {"delta": self._message_fields(delta)} | self._choice_fields(delta)

    def empty_chunk(self, index: int) -> Json:
        """Returns an entry with no text. A choice's first one gives its role."""
        role = {} if index in self._opened else {"role": "assistant"}
        self._opened.add(index)
        return {"index": index, "delta": role | {"content": ""}, "logprobs": None, "finish_reason": None}

    def _message_fields(self, delta: Delta) -> Json:
        message: Json = {"content": delta.text} if delta.text or not delta.tool_calls else {}
        if delta.reasoning:  # clients read one name or the other
            message |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
        return message | self._calls[delta.index].fields(delta)

    def _choice_fields(self, delta: Delta) -> Json:
        rows = delta.answer_logprobs
        logprobs = None if delta.logprobs is None else self._envelope.logprobs.for_chat(rows, self._top_logprobs)
        ending = self._envelope.ending(delta)
        if self._has_legacy_functions and delta.finish_reason == "tool_calls":
            ending["finish_reason"] = "function_call"
        return {"logprobs": logprobs} | ending
