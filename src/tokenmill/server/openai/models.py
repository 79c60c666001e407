"""Handles GET /v1/models."""

from tokenmill.server.reply import Json
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Call


async def list_models(call: Call) -> Json:
    """Lists the models that are served and their adapters, each with its context length and its task."""
    cards = [_card(call, model, name) for model in call.service.models for name in model.all_names]
    return {"object": "list", "data": cards}


async def get_model(call: Call) -> Json:
    """Returns one model, by name."""
    name = call.request.path_params["model"]
    model = call.service.models.find(name)
    return _card(call, model, name or model.names[0])


def _card(call: Call, model: ServedModel, name: str) -> Json:
    context = model.loaded.engine.limits.max_model_len
    owner = call.service.settings.profile.model_owner
    card = {"id": name, "object": "model", "created": model.created, "owned_by": owner, "max_model_len": context}
    card["task"] = model.loaded.task
    return card if name in model.names else card | {"parent": model.names[0]}
