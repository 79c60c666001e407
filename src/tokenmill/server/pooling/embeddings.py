"""Handles POST /v1/embeddings, and OVMS's /v3/embeddings."""

import base64
from typing import Any, Literal

from pydantic import Field, SkipValidation

from tokenmill import validation
from tokenmill.api.pooling import PoolingBatch, name_each
from tokenmill.checkpoint.tensors import Floats
from tokenmill.errors import InvalidInputError
from tokenmill.request_memory import check_cancelled, hold
from tokenmill.server.json_encoding import Encoded, encode_in_pieces
from tokenmill.server.pooling.common import PoolingFields, require_count, run_batch
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call
from tokenmill.workers import run_in_worker

MAX_INPUTS = 2048
JSON_BYTES = {"float": 24, "base64": 6}  # for each number, at most
_FOREIGN_IDS = (
    "send text, with check_embedding_ctx_length=False in LangChain, or set add_special_tokens if the ids are right"
)


class EmbeddingFields(PoolingFields):
    aliases = {"input_type": "prompt_name", "normalize": "use_activation"}
    unsupported = {"messages": (), "embed_dtype": ("float32",), "endianness": ("native", "little")}
    token_id_fields = ("input",)

    input: SkipValidation[str | list[str] | list[int] | list[list[int]]] = Field(
        examples=["Hello"], description=f"A text or its token ids, or a list of up to {MAX_INPUTS} of either."
    )
    encoding_format: Literal["float", "base64"] = Field("float", description="base64 holds little-endian float32.")
    dimensions: int | None = Field(None, description="Keep only the first numbers, before normalizing.")
    prompt_name: str | None = Field(None, description="Which of the model's prompts goes first, such as query.")
    add_special_tokens: bool | None = Field(None, description="On for text, and off for token ids.")


async def create_embeddings(call: Call, fields: EmbeddingFields) -> Encoded:
    """Returns an embedding for each input."""
    return await _embed(call, fields, names_model=True)


async def create_ovms_embeddings(call: Call, fields: EmbeddingFields) -> Encoded:
    """Returns an embedding for each input, as OVMS does."""
    return await _embed(call, fields, names_model=False)


async def _embed(call: Call, fields: EmbeddingFields, *, names_model: bool) -> Encoded:
    def prepare(model: ServedModel) -> PoolingBatch[Floats]:
        inputs = _read_inputs(fields, model, call.request.headers.get("user-agent", ""))
        batch = model.loaded.pooling.embeddings(
            inputs,
            fields.truncation(model),
            prompt_name=fields.prompt_name,
            dimensions=fields.dimensions,
            normalizes=fields.use_activation,
            adds_special_tokens=fields.add_special_tokens is not False,
            priority=fields.priority,
        )
        width = fields.dimensions or model.loaded.engine.limits.dimensions
        hold("input", len(inputs) * width * JSON_BYTES[fields.encoding_format])
        return batch

    vectors, (name, usage) = await run_batch(call, fields, "embed", prepare)
    encode = _as_base64 if fields.encoding_format == "base64" else as_floats
    data = (
        {"object": "embedding", "index": index, "embedding": encode(vector)} for index, vector in enumerate(vectors)
    )
    answer = {"object": "list", "data": data, **({"model": name} if names_model else {}), "usage": usage}
    return await run_in_worker(lambda: Encoded(encode_in_pieces(answer)))


def _read_inputs(fields: EmbeddingFields, model: ServedModel, client: str) -> dict[str, object]:
    value: Any = fields.input
    if not isinstance(value, str | list):
        validation.refuse("input", "text, token ids, or a list of either", value)
    is_single = isinstance(value, str) or not value or isinstance(value[0], int)
    require_count("input", 1 if is_single else len(value), MAX_INPUTS)
    inputs: dict[str, object] = {"input": value} if is_single else name_each("input", value)
    pooling = model.loaded.pooling
    for field, item in inputs.items():
        if not isinstance(item, str | list):
            validation.refuse(field, "text or a list of token ids", item)
        if not item:
            raise InvalidInputError(field, "must not be empty")
        if isinstance(item, str):
            continue
        if fields.prompt_name is not None:
            raise InvalidInputError("prompt_name", "applies to text, and not to token ids", "leave it out")
        is_framed = pooling.has_special_tokens(item)
        # LangChain sends the ids of OpenAI's own tokenizer by default, which would be embedded as other words.
        if not (is_framed or is_single) and fields.add_special_tokens is None and "OpenAI/Python" in client:
            raise InvalidInputError(
                field, "lacks this model's special tokens, so its ids seem to be another's", _FOREIGN_IDS
            )
        adds = fields.add_special_tokens and not is_framed
        inputs[field] = {"prompt_token_ids": [*pooling.plain.before, *item, *pooling.plain.after] if adds else item}
    return inputs


def _as_base64(vector: Floats) -> str:
    return base64.b64encode(vector.astype("<f4").tobytes()).decode()


def as_floats(vector: Floats) -> list[float]:
    check_cancelled()  # writing out the numbers of a large batch takes a second
    values: list[float] = vector.tolist()
    return values
