"""POST /v1/chat/completions"""

from collections.abc import Iterator
from dataclasses import replace

from starlette.responses import Response

from tokenmill.api.calls import Prepared
from tokenmill.engine.outputs import Delta, ToolCall
from tokenmill.errors import InvalidInputError
from tokenmill.server.generation import Generation
from tokenmill.server.openai.envelope import Envelope
from tokenmill.server.openai.fields import ChatFields, check_logprobs
from tokenmill.server.openai.logprobs import LogprobWriter
from tokenmill.server.reply import Events, Json
from tokenmill.server.service import Call


async def create_chat_completion(call: Call, fields: ChatFields) -> Response | Events:
    """Answer a conversation through the model's chat template."""
    model, settings = call.use_model(fields.model), call.service.settings
    check_logprobs("top_logprobs", fields.top_logprobs, settings)
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidInputError("top_logprobs", "needs logprobs to be true")
    call.reserve(fields.seqs_per_prompt)
    fields.check_copies(fields.seqs_per_prompt)

    def prepare() -> Iterator[Prepared]:
        max_tokens = model.max_tokens(fields.token_limits, None, fields.min_tokens)
        logprobs = fields.top_logprobs if fields.logprobs else None
        params = fields.sampling_params(settings, max_tokens=max_tokens, logprobs=logprobs)
        chat = fields.chat(fields.messages, model.template_variables)
        with fields.naming_its_format():
            prepared = model.loaded.prepare_chat(chat, params, add_special_tokens=fields.add_special_tokens)
        yield replace(prepared, expected=None) if settings.speaks_ovms and not fields.skip_special_tokens else prepared

    generation = await Generation.start(call, model, prepare, fields)
    envelope = Envelope(call, model, fields, generation)
    logprobs = LogprobWriter(model.loaded.tokenizer, fields.return_tokens_as_token_ids)
    empty: Json = {"content": "", "tool_calls": []} if settings.speaks_ovms else {"content": None}
    writer = _ChoiceWriter(fields, envelope, logprobs, empty)
    if fields.stream:
        return await envelope.answer("chatcmpl-", "chat.completion.chunk", writer.chunks)
    return await envelope.answer("chatcmpl-", "chat.completion", writer.message)


class _ChoiceWriter:
    def __init__(self, fields: ChatFields, envelope: Envelope, logprobs: LogprobWriter, empty: Json) -> None:
        self._empty = empty
        self._alternatives = fields.top_logprobs
        self._envelope = envelope
        self._logprobs = logprobs
        self._started: set[int] = set()

    def message(self, delta: Delta) -> Iterator[Json]:
        message: Json = {"role": "assistant"} | self._empty | _gains(delta)
        for call in message.get("tool_calls", ()):
            del call["index"]
        yield {"message": message} | self._rest(delta, is_first=True)

    def chunks(self, delta: Delta) -> Iterator[Json]:
        if is_first := delta.index not in self._started:
            self._started.add(delta.index)
            opening = {"role": "assistant", "content": ""}
            yield {"index": delta.index, "delta": opening, "logprobs": None, "finish_reason": None}
        yield {"delta": _gains(delta)} | self._rest(delta, is_first=is_first)

    def _rest(self, delta: Delta, *, is_first: bool) -> Json:
        rows = delta.logprobs
        logprobs = None if rows is None else self._logprobs.for_chat(delta.token_ids, rows, self._alternatives)
        return {"logprobs": logprobs} | self._envelope.ending(delta, is_first=is_first)


def _gains(delta: Delta) -> Json:
    gains: Json = {"content": delta.text} if delta.text or not delta.tool_calls else {}
    if delta.reasoning:  # clients read one name or the other
        gains |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
    if delta.tool_calls:
        gains["tool_calls"] = [_call(call) for call in delta.tool_calls]
    return gains


def _call(call: ToolCall) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}
