"""Loads and unloads LoRA adapters while serving, at the routes that vLLM has for that."""

import asyncio

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.options import AdapterSource
from tokenmill.server.body import Fields
from tokenmill.server.errors import HttpError
from tokenmill.server.openai.fields import ModelName
from tokenmill.server.service import Call
from tokenmill.spelling import FLAGS

MAX_ADAPTERS = 1024


class UnloadFields(Fields):
    ignored = {"lora_int_id"}

    lora_name: str = Field(description="What requests call the adapter.")


class LoadFields(UnloadFields):
    lora_path: str = Field(min_length=1, description="A PEFT folder or a safetensors file on the server, or a Hub id.")
    alpha: float = Field(1, ge=-1000, le=1000, description="Multiplies the adapter's own scale.")
    load_inplace: bool = Field(False, description="Replace an adapter of that name.")
    model: ModelName = None


async def load_adapter(call: Call, fields: LoadFields) -> Response:
    """Loads a LoRA adapter. Requests in progress keep the weights that they started with."""
    model, name = await call.use_model(fields.model), fields.lora_name
    source = AdapterSource.parse("lora_name", name, {"path": fields.lora_path, "alpha": fields.alpha})

    def check_room() -> None:
        if fields.load_inplace and name in model.loaded.adapters:
            return
        if any(name in other.all_names for other in call.service.models):
            fix = "choose another, or set load_inplace to replace an adapter"
            raise InvalidInputError("lora_name", "is taken", fix)
        if len(model.loaded.adapters) >= MAX_ADAPTERS:
            raise InvalidInputError("lora_name", f"would be one more than {MAX_ADAPTERS} adapters", "unload one")

    check_room()
    try:
        adapter = await asyncio.to_thread(model.loaded.load_adapter, source)
    except ModelLoadError as error:
        raise HttpError(400, FLAGS.options_in(str(error)), "invalid_value", "lora_path") from None
    check_room()  # another load may have ended meanwhile
    model.loaded.adapters[name] = adapter
    return PlainTextResponse(f"loaded the adapter {name}")


async def unload_adapter(call: Call, fields: UnloadFields) -> Response:
    """Unloads a LoRA adapter. Its memory is freed once the requests that use it have ended."""
    for model in call.service.models:
        if model.loaded.adapters.pop(fields.lora_name, None):
            return PlainTextResponse(f"unloaded the adapter {fields.lora_name}")
    raise HttpError(404, "lora_name is no loaded adapter; /v1/models lists them", "model_not_found", "lora_name")
