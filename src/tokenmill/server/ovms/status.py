"""Reports which models there are, and whether they and the server are ready."""

from importlib.metadata import version

from starlette.responses import Response

from tokenmill.errors import ModelLoadError
from tokenmill.server.errors import HttpError
from tokenmill.server.model_manager import Status
from tokenmill.server.reply import Json, json_response
from tokenmill.server.service import Call


async def get_config(call: Call) -> Json:
    """Returns each model's state (LOADING, AVAILABLE, UNLOADING or END), and why it last failed to load."""
    models = call.service.models
    available = {name: Status("AVAILABLE", models.faults.get(name)) for model in models for name in model.names}
    statuses = models.statuses | available
    return {name: {"model_version_status": [_describe(status)]} for name, status in statuses.items()}


async def reload_config(call: Call) -> Response:
    """Applies the config file now, and tries failed models again. Returns 201 if anything changed, or else 200."""
    try:
        has_changed = await call.service.models.reload()
    except ModelLoadError as error:
        raise HttpError(412, str(error), "reload_failed") from None
    return json_response(await get_config(call), 201 if has_changed else 200)


async def is_live(call: Call) -> Json:
    """Returns 200 for as long as the server answers, even while it is loading."""
    return {"live": True}


async def is_model_ready(call: Call) -> Json:
    """Returns 200 if this model can answer."""
    name = _model_name(call)
    if fault := await call.service.models.find(name).find_fault(call.service.settings.stall_timeout):
        raise HttpError(503, fault, "unhealthy")
    return {"name": name, "ready": True}


async def get_model_metadata(call: Call) -> Json:
    """Returns a model's KServe metadata as OVMS does for text generation, whose streams have no tensor type."""
    name = _model_name(call)
    call.service.models.find(name)
    untyped: Json = {"datatype": "INVALID", "shape": []}
    inputs, outputs = [{"name": "input", **untyped}], [{"name": "output", **untyped}]
    return {"name": name, "versions": ["1"], "platform": "OpenVINO", "inputs": inputs, "outputs": outputs}


async def get_metadata(call: Call) -> Json:
    return {"name": "tokenmill", "version": version("tokenmill")}


def _model_name(call: Call) -> str:
    if name := str(call.request.path_params["model"]).removesuffix("/"):
        return name
    raise HttpError(404, "the path names no model; /v1/models lists them", "model_not_found", "model")


def _describe(status: Status) -> Json:
    error = {"error_code": "UNKNOWN" if status.fault else "OK", "error_message": status.fault or "OK"}
    return {"version": "1", "state": status.state, "status": error}
