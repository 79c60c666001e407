"""Turns text into tokens, in the shape of OVMS's route."""

import asyncio
from typing import Literal

from pydantic import Field, SkipValidation
from starlette.responses import Response

from tokenmill import validation
from tokenmill.errors import ContextLengthError, InvalidInputError
from tokenmill.server.body import Fields
from tokenmill.server.openai.fields import ModelName
from tokenmill.server.reply import json_response
from tokenmill.server.service import Call
from tokenmill.text.tokenizer import Tokenizer

_MAX_TEXTS = 2**16


class TextFields(Fields):
    model: ModelName = None
    text: SkipValidation[str | list[str]] = Field(examples=["Hello"], description="One text, or a list.")
    max_length: int | None = Field(None, ge=1, description="Keep only so many tokens of each.")
    pad_to_max_length: bool = Field(False, description="Pad each to max_length, or else to the longest.")
    padding_side: Literal["left", "right"] = "right"
    add_special_tokens: bool = True


async def tokenize(call: Call, fields: TextFields) -> Response:
    """Returns the token ids of a text, or a list of them for each of several texts."""
    model = call.use_model(fields.model)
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
            ids = model.loaded.encode("text", text, fields.add_special_tokens, limit)
            total += len(ids)
            require_room(total)
            rows.append(ids[: fields.max_length])
        if fields.pad_to_max_length:
            length = fields.max_length or max(map(len, rows))
            require_room(length * len(rows))
            padding = [_pad_token_id(model.loaded.tokenizer)] * length
            is_left = fields.padding_side == "left"
            rows = [padding[len(row) :] + row if is_left else row + padding[len(row) :] for row in rows]
        return json_response({"tokens": rows if len(rows) > 1 else rows[0]})

    return await asyncio.to_thread(work)


def _pad_token_id(tokenizer: Tokenizer) -> int:
    for name in ("pad_token", "eos_token"):
        if (token_id := tokenizer.id_of(name)) is not None:
            return token_id
    raise InvalidInputError("pad_to_max_length", "needs a pad token, which this model lacks", "leave it out")
