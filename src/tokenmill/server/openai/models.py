"""Handles GET /v1/models."""

from tokenmill.server.errors import HttpError
from tokenmill.server.json_encoding import Json
from tokenmill.server.model_manager import Listed
from tokenmill.server.service import Call


async def list_models(call: Call) -> Json:
    """Lists the models and their adapters, each with its context length, its task, and whether it is loaded."""
    models, entries = call.service.models, []
    for model in await models.listing():
        names = model.served.names if model.served and not models.on_demand else [model.name]
        entries += [_entry(call, model, name) for name in (*names, *models.adapters_of(model.name))]
    return {"object": "list", "data": entries}


async def get_model(call: Call) -> Json:
    """Returns one model, by name."""
    return _entry(call, await describe_model(call, call.request.path_params["model"]), call.model_name)


async def describe_model(call: Call, asked: str | None) -> Listed:
    """Finds a model as a request would, without loading it."""
    models = call.service.models
    call.model_name, name = await models.resolve(asked)
    if not (card := await models.card_of(name)):
        raise HttpError(404, f"model {name!r} cannot be run; the log says why", "model_not_found", "model")
    return Listed(name, card, resident.model if (resident := models.residents.get(name)) else None)


def _entry(call: Call, model: Listed, name: str) -> Json:
    served = model.served
    entry = {
        "id": name,
        "object": "model",
        "created": served.created if served else int(model.card.modified),
        "owned_by": call.service.settings.profile.model_owner,
        "max_model_len": model.card.context,
        "task": model.card.task,
        "input_modalities": ["text", "image"] if model.card.reads_images else ["text"],
        "status": "loaded" if served else "loading" if call.service.models.is_loading(model.name) else "unloaded",
    }
    return entry | {"parent": model.name} if name in call.service.models.adapters_of(model.name) else entry
