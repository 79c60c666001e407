"""Turns text into tokens and back, in the shapes of vLLM's routes."""

import asyncio

from pydantic import Field, SkipValidation
from starlette.responses import Response

from tokenmill import validation
from tokenmill.errors import ContextLengthError, InvalidInputError, renaming
from tokenmill.server.body import Fields
from tokenmill.server.openai.fields import Message, ModelName, TemplateFields
from tokenmill.server.reply import Json, json_response
from tokenmill.server.service import Call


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
    model = call.use_model(fields.model)
    loaded, is_prompt = model.loaded, fields.prompt is not None
    if is_prompt == (fields.messages is not None):
        raise InvalidInputError("prompt", "or messages must be given, but not both")

    def work() -> Response:
        special = is_prompt if fields.add_special_tokens is None else fields.add_special_tokens
        field, limit = "prompt" if is_prompt else "messages", model.max_tokenized
        if fields.prompt is None:
            tools = fields.read_tools()
            chat = fields.chat(fields.messages, tools, model.template_variables)
            with renaming(tools.field_names | fields.reasoning_names):
                ids = loaded.chat_format.turn(chat, add_special_tokens=special, max_tokens=limit).prompt_token_ids
        else:
            ids = loaded.encode(field, fields.prompt, special, limit)
        if len(ids) > limit:
            cause = f"came to {len(ids)} tokens, and the limit is {limit}"
            raise ContextLengthError(field, cause, "split it", num_tokens=len(ids), limit=limit)
        token_bytes, context = loaded.tokenizer.token_bytes, loaded.engine.limits.max_model_len
        texts = [token_bytes(token).decode(errors="replace") for token in ids] if fields.return_token_strs else None
        return json_response({"count": len(ids), "max_model_len": context, "tokens": ids, "token_strs": texts})

    return await asyncio.to_thread(work)


async def detokenize(call: Call, fields: DetokenizeFields) -> Response:
    """Returns the text of token ids, special tokens included."""
    model = call.use_model(fields.model)

    def work() -> Response:
        ids = validation.token_ids("tokens", fields.tokens, model.loaded.engine.limits.vocab_size)
        if len(ids) > model.max_tokenized:
            raise InvalidInputError("tokens", f"has {len(ids)} ids, and the limit is {model.max_tokenized}", "split it")
        return json_response({"prompt": model.loaded.tokenizer.decode(ids)})

    return await asyncio.to_thread(work)


async def tokenizer_info(call: Call) -> Json:
    """Returns the tokenizer's settings, with its chat template."""
    return dict(call.service.models.find(call.request.query_params.get("model")).loaded.tokenizer_config.values)
