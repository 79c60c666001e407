"""Turns text into tokens and back, in the shapes of vLLM's routes and of OVMS's."""

from typing import Literal

from pydantic import Field, SkipValidation
from starlette.responses import Response

from tokenmill import validation
from tokenmill.errors import ContextLengthError, InvalidInputError, renaming
from tokenmill.request_memory import REQUEST_MEMORY, hold
from tokenmill.server.body import Fields
from tokenmill.server.json_encoding import Json, json_response
from tokenmill.server.openai.fields import Message, ModelName, TemplateFields
from tokenmill.server.service import Call
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.workers import paced, run_in_worker

_MAX_TEXTS = 2**16
_DECODING_BYTES_PER_TOKEN = 100


class TokenizeFields(TemplateFields):
    unsupported = {"chat_template": ()}

    model: ModelName = None
    prompt: str | None = Field(None, examples=["Hello"], description="The text, unless messages are given.")
    messages: SkipValidation[list[Message] | None] = Field(None, description="Rendered by the chat template first.")
    add_special_tokens: bool | None = Field(None, description="On for a prompt, and off for messages.")
    return_token_strs: bool = Field(False, description="Add each token's text.")


class DetokenizeFields(Fields):
    model: ModelName = None
    tokens: SkipValidation[list[int]] = Field(description="Token ids.")


async def tokenize(call: Call, fields: TokenizeFields) -> Response:
    """Returns the token ids of a prompt or a conversation."""
    model = await call.use_model(fields.model)
    loaded, is_prompt = model.loaded, fields.prompt is not None
    if is_prompt == (fields.messages is not None):
        raise InvalidInputError("prompt", "or messages must be given, but not both")
    downloads = await loaded.download_images(fields.messages)

    def work() -> Response:
        special = is_prompt if fields.add_special_tokens is None else fields.add_special_tokens
        field, limit = "prompt" if is_prompt else "messages", model.max_tokenized
        if fields.prompt is None:
            tools = fields.read_tools()
            chat = fields.chat(fields.messages, tools, model.template_variables, downloads)
            with renaming(tools.field_names | fields.reasoning_names):
                ids = loaded.chat_format.turn(chat, add_special_tokens=special, max_tokens=limit).prompt_token_ids
        else:
            ids = loaded.tokenizer.encode_prompt(field, fields.prompt, limit, add_special_tokens=special)
        if len(ids) > limit:
            cause = f"came to {len(ids)} tokens, and the limit is {limit}"
            raise ContextLengthError(field, cause, "split it", num_tokens=len(ids), limit=limit)
        token_bytes, context = loaded.tokenizer.token_bytes, loaded.engine.limits.max_model_len
        texts = None
        if fields.return_token_strs:
            text_of = {token: token_bytes(token).decode(errors="replace") for token in set(ids)}
            hold(field, sum(len(text_of[token]) + 8 for token in paced(ids)))
            texts = [text_of[token] for token in paced(ids)]
        return _held_response(field, {"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": texts})

    return await run_in_worker(work)


async def detokenize(call: Call, fields: DetokenizeFields) -> Response:
    """Returns the text of token ids, special tokens included."""
    model = await call.use_model(fields.model)

    def work() -> Response:
        tokenizer, limit = model.loaded.tokenizer, model.max_tokenized
        if isinstance(fields.tokens, list) and len(fields.tokens) > limit:
            raise InvalidInputError("tokens", f"has {len(fields.tokens)} ids, and the limit is {limit}", "split it")
        ids = validation.token_ids("tokens", fields.tokens, model.loaded.engine.limits.vocab_size)
        text_bytes = sum(len(tokenizer.token_bytes(token)) for token in paced(ids))
        # The library and the JSON encoder each copy the text, which may take 4 bytes for each character.
        with REQUEST_MEMORY.borrow("tokens", _DECODING_BYTES_PER_TOKEN * len(ids) + 12 * text_bytes):
            return _held_response("tokens", {"prompt": tokenizer.decode(ids)})

    return await run_in_worker(work)


async def tokenizer_info(call: Call) -> Json:
    """Returns the tokenizer's settings, with its chat template."""
    model = await call.use_model(call.request.query_params.get("model"))
    return dict(model.loaded.tokenizer_config.values)


class TextFields(Fields):
    model: ModelName = None
    text: SkipValidation[str | list[str]] = Field(examples=["Hello"], description="One text, or a list.")
    max_length: int | None = Field(None, ge=1, description="Keep only so many tokens of each.")
    pad_to_max_length: bool = Field(False, description="Pad each to max_length, or else to the longest.")
    padding_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True


async def tokenize_texts(call: Call, fields: TextFields) -> Response:
    """Returns the token ids of a text, or a list of them for each of several texts."""
    model = await call.use_model(fields.model)
    tokenizer = model.loaded.tokenizer
    limit, expected = model.max_tokenized, f"a string or a list of 1 to {_MAX_TEXTS}"
    texts = [fields.text] if isinstance(fields.text, str) else validation.list_of("text", fields.text, str, expected)
    if not 0 < len(texts) <= _MAX_TEXTS:
        validation.refuse("text", expected, texts)

    def require_room(count: int) -> None:
        if count > limit:
            raise ContextLengthError("text", f"came to over {limit} tokens in all", "split the request")

    def work() -> Response:
        rows, total = [], 0
        for text in texts:
            ids = tokenizer.encode_prompt("text", text, limit, add_special_tokens=fields.add_special_tokens)
            total += len(ids)
            require_room(total)
            rows.append(ids[: fields.max_length])
        if fields.pad_to_max_length:
            length = fields.max_length or max(map(len, rows))
            require_room(length * len(rows))
            padding = [_pad_token_id(tokenizer)] * length
            is_left = fields.padding_side == "left"
            rows = [padding[len(row) :] + row if is_left else row + padding[len(row) :] for row in rows]
        return _held_response("text", {"tokens": rows if len(rows) > 1 else rows[0]})

    return await run_in_worker(work)


def _held_response(field: str, answer: Json) -> Response:
    response = json_response(answer)
    hold(field, len(response.body))
    return response


def _pad_token_id(tokenizer: Tokenizer) -> int:
    for name in ("pad_token", "eos_token"):
        if (token_id := tokenizer.id_of(name)) is not None:
            return token_id
    raise InvalidInputError("pad_to_max_length", "needs a pad token, which this model lacks", "leave it out")
