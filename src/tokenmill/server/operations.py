"""Handles the routes for operators: health, the models' states, metrics, settings, reloads, cache resets and aborts."""

import asyncio
import re
from dataclasses import asdict
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field
from starlette.responses import Response

from tokenmill.errors import ModelLoadError
from tokenmill.server.body import Fields
from tokenmill.server.errors import HttpError
from tokenmill.server.json_encoding import Json, json_response
from tokenmill.server.model_manager import Status
from tokenmill.server.service import Call

_FILE_OPTIONS = {"tokenizer_config", "chat_template", "download_dir", "draft_source_model", "lora_modules"}
_HIDDEN = _FILE_OPTIONS | {"models_dir", "plugin_config", "ray_address"}


class AbortFields(Fields):
    request_ids: list[str] = Field([], fail_fast=True, description="The ids of responses. None aborts all.")


async def health(call: Call) -> Json:
    """Returns 200 while every model can answer, and 503 if none is loaded, or if an engine stalls or fails."""
    status = await is_ready(call)
    if not (any(call.service.models) or call.service.models.on_demand):
        raise HttpError(503, "the config names no model; add one", "not_ready")
    return status


async def is_ready(call: Call) -> Json:
    """Answers as /health does, except that a config without models counts as ready, as it does in OVMS."""
    models = call.service.models
    call.service.require_running()
    if not models.is_ready:
        raise HttpError(503, "the models are loading; retry", "not_ready")
    is_any_loading = any(status.state == "LOADING" for status in models.statuses.values())
    if is_any_loading and not (any(models) or models.on_demand):
        raise HttpError(503, "every model has failed to load or is loading; /v1/config says which", "not_ready")
    for name in list(models.residents):
        await _require_healthy(call, name)
    return {"status": "ok"}


async def get_version(call: Call) -> Json:
    """Returns the version of tokenmill."""
    return {"version": version("tokenmill")}


async def metrics(call: Call) -> Response:
    """Returns the Prometheus metrics."""
    if not call.service.settings.enable_metrics:
        raise HttpError(400, call.service.settings.profile.metrics_off_message, "metrics_disabled")
    return Response(call.service.metrics.render(), headers={"content-type": CONTENT_TYPE_LATEST})


async def server_info(call: Call) -> Json:
    """Returns each model's limits, and the options that it was loaded with, apart from paths."""

    info: Json = {}
    for model in call.service.models:
        values = asdict(model.loaded.options) | asdict(model.loaded.engine.limits)
        if config := values["speculative_config"]:
            values["speculative_config"] = {key: value for key, value in config.items() if key != "model"}
        info[model.names[0]] = {key: value for key, value in values.items() if key not in _HIDDEN and value is not None}
    return info


async def reset_prefix_cache(call: Call) -> Json:
    """Forgets the prefixes that were cached for this API key, or all without keys. Requests in progress go on."""
    service = call.service
    if has_other_keys := len(set(service.settings.api_keys)) > 1:
        service.cache_resets[call.api_key] += 1  # its blocks in memory are never found again, and are evicted in time
    for model in service.models:
        model.loaded.engine.reset_prefix_cache(call.owner(""), keeps_memory=has_other_keys)
    if service.models.on_demand:  # the models that are not loaded have prefixes on disk too
        from tokenmill.engine.cache.disk.archive import clear_owner

        await asyncio.to_thread(clear_owner, call.owner(""))
    return {"success": True}


async def abort_requests(call: Call, fields: AbortFields) -> Json:
    """Ends requests in progress with an error. Only those that were sent with the same API key are ended."""
    ids = {re.split("[-_]", name)[-1] for name in fields.request_ids}
    with_same_key = (other for other in call.service.calls if other is not call and other.api_key == call.api_key)
    chosen = [other for other in with_same_key if not ids or other.id in ids]
    for other in chosen:
        other.interrupt(HttpError(503, "the request was aborted through /abort_requests", "aborted"))
    return {"aborted": len(chosen)}


async def get_config(call: Call) -> Json:
    """Returns each model's state (LOADING, AVAILABLE, UNLOADING or END), and why it last failed to load."""
    models = call.service.models
    available = {name: Status("AVAILABLE", models.faults.get(name)) for model in models for name in model.names}
    statuses = models.statuses | available
    return {name: {"model_version_status": [_version_status(status)]} for name, status in statuses.items()}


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
    call.service.require_running()
    await _require_healthy(call, (await call.service.models.resolve(name))[1])
    return {"name": name, "ready": True}


async def get_model_metadata(call: Call) -> Json:
    """Returns a model's KServe metadata as OVMS does for text generation, whose streams have no tensor type."""
    name = _model_name(call)
    await call.service.models.resolve(name)
    untyped: Json = {"datatype": "INVALID", "shape": []}
    inputs, outputs = [{"name": "input", **untyped}], [{"name": "output", **untyped}]
    return {"name": name, "versions": ["1"], "platform": "OpenVINO", "inputs": inputs, "outputs": outputs}


async def get_metadata(call: Call) -> Json:
    """Returns the server's name and version, as KServe's clients expect."""
    return {"name": "tokenmill", "version": version("tokenmill")}


async def _require_healthy(call: Call, name: str) -> None:
    """Raises if the model is loaded and cannot answer."""
    residents = call.service.models.residents
    resident = residents.get(name)
    fault = resident and await resident.model.find_fault(call.service.settings.stall_timeout)
    if fault and residents.get(name) is resident:  # it may have been unloaded during the probe
        raise HttpError(503, fault, "unhealthy")


def _model_name(call: Call) -> str:
    if name := str(call.request.path_params["model"]).removesuffix("/"):
        return name
    raise HttpError(404, "the path names no model; /v1/models lists them", "model_not_found", "model")


def _version_status(status: Status) -> Json:
    error = {"error_code": "UNKNOWN" if status.fault else "OK", "error_message": status.fault or "OK"}
    return {"version": "1", "state": status.state, "status": error}
