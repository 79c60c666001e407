"""Handles GET /v1/models."""

from tokenmill.server.errors import HttpError
from tokenmill.server.model_manager import Listed
from tokenmill.server.reply import Json
from tokenmill.server.service import Call


async def list_models(call: Call) -> Json:
    """Lists the models and their adapters, each with its context length, its task, and whether it is loaded."""
    entries = []
    for model in await call.service.models.listing():
        served = model.resident.model if model.resident else None
        names = served.names if served and not call.service.models.on_demand else [model.name]
        entries += [_entry(call, model, name) for name in (*names, *(served.loaded.adapters if served else ()))]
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
    return Listed(name, card, models.residents.get(name))


def _entry(call: Call, model: Listed, name: str) -> Json:
    served = model.resident.model if model.resident else None
    entry = {
        "id": name,
        "object": "model",
        "created": served.created if served else int(model.card.modified),
        "owned_by": call.service.settings.profile.model_owner,
        "max_model_len": model.card.context,
        "task": model.card.task,
        "status": "loaded" if served else "loading" if call.service.models.is_loading(model.name) else "unloaded",
    }
    return entry | {"parent": model.name} if served and name not in served.names else entry
