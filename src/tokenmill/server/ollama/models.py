"""Handles the routes by which Ollama's clients learn of the models."""

import asyncio
import json
import math
import time
from contextlib import suppress

from pydantic import Field

from tokenmill.api.loaded_model import LoadedModel
from tokenmill.api.model_card import ModelCard
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.engine.local_engine import LocalEngine
from tokenmill.errors import ModelLoadError
from tokenmill.server.body import Fields
from tokenmill.server.json_encoding import Json
from tokenmill.server.ollama.writer import timestamp
from tokenmill.server.openai.models import describe_model
from tokenmill.server.service import Call
from tokenmill.text.templates.chat_template import template_sources

_VERSION = "0.33.0"  # clients compare the API's version as numbers
_SHORT_ARRAY = 1024


class NameFields(Fields):
    aliases = {"name": "model"}

    model: str = Field(min_length=1, description="A name from /api/tags.")


class ShowFields(NameFields):
    ignored = {"system", "template", "options"}

    verbose: bool = Field(False, description="Include a GGUF file's long arrays, such as its vocabulary.")


async def get_version(call: Call) -> Json:
    """Returns the version of Ollama whose API this is."""
    return {"version": _VERSION}


async def list_tags(call: Call) -> Json:
    """Lists the models, as Ollama does."""
    listed = await call.service.models.listing()
    capabilities = await asyncio.to_thread(lambda: [model.card.capabilities for model in listed])
    entries = [
        _entry(name, model.card) | {"modified_at": timestamp(model.card.modified), "capabilities": able}
        for model, able in zip(listed, capabilities, strict=True)
        for name in (model.name, *call.service.models.adapters_of(model.name))
    ]
    return {"models": entries}


async def list_loaded(call: Call) -> Json:
    """Lists the models that are in memory, and when each will be unloaded."""
    entries = []
    for resident in call.service.models.residents.values():
        loaded = resident.model.loaded
        size, is_on_gpu = _weight_memory(loaded)
        state = {"size": size, "size_vram": size if is_on_gpu else 0, "context_length": loaded.card.context}
        state_and_time = state | {"expires_at": timestamp(time.time() + resident.seconds_left)}
        entries.append(_entry(resident.name, loaded.card) | state_and_time)
    return {"models": entries}


async def show(call: Call, fields: ShowFields) -> Json:
    """Describes a model and what it can do, as Ollama does. It does not load the model."""
    model = await describe_model(call, fields.model)
    return await asyncio.to_thread(_show, model.name, model.card, fields.verbose)


def _weight_memory(loaded: LoadedModel) -> tuple[int, bool]:
    """Returns the bytes of a model's weights, and whether they are on a GPU."""
    footprint = loaded.engine.backend.footprint if isinstance(loaded.engine, LocalEngine) else None
    if not (footprint and footprint.weight_bytes):  # another process holds them
        return loaded.card.size, False
    return footprint.weight_bytes, not footprint.pages_on_demand


def _entry(name: str, card: ModelCard) -> Json:
    tagged = name if ":" in name.rpartition("/")[2] else f"{name}:latest"
    return {"name": tagged, "model": tagged, "size": card.size, "digest": card.digest, "details": _details(card)}


def _details(card: ModelCard) -> Json:
    count = card.num_parameters
    return {
        "parent_model": "",
        "format": card.format,
        "family": card.family,
        "families": [card.family],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M" if count else "",
        "quantization_level": card.quantization,
    }


def _show(name: str, card: ModelCard, verbose: bool) -> Json:
    info: Json = {"general.basename": name.rpartition("/")[2].partition(":")[0]}
    tensors = []
    if card.format == "gguf":
        with suppress(ModelLoadError, OSError):  # a loaded model's file may be gone
            file = read_gguf(card.location)
            info |= {key: _for_json(value, verbose) for key, value in file.metadata.items()}
            tensors = [
                {"name": tensor.name, "type": tensor.dtype.upper(), "shape": tensor.shape[::-1]}
                for tensor in file.tensors
            ]
    info |= {"general.architecture": card.family, "general.parameter_count": card.num_parameters}
    info |= {f"{card.family}.context_length": card.context, f"{card.family}.embedding_length": card.width}
    parameters = [
        f"{key} {json.dumps(item)}"
        for key, value in card.modelfile.parameters.items()
        for item in (value if isinstance(value, list) else [value])
    ]
    return {
        "modelfile": "".join([f"FROM {name}\n", *(f"PARAMETER {line}\n" for line in parameters)]),
        "parameters": "\n".join(parameters),
        "template": template_sources(card.tokenizer_config.get("chat_template")).get("default", ""),
        "system": card.modelfile.system,
        "license": card.modelfile.license,
        "details": _details(card),
        "model_info": info,
        "capabilities": card.capabilities,
        "modified_at": timestamp(card.modified),
        "tensors": tensors,
    }


def _for_json(value: object, verbose: bool) -> object:
    if isinstance(value, list):
        return [_for_json(item, verbose) for item in value] if verbose or len(value) <= _SHORT_ARRAY else None
    return None if isinstance(value, float) and not math.isfinite(value) else value
