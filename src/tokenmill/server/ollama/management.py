"""Handles Ollama's /api/pull and /api/delete, which need --allow-model-management."""

import asyncio
import hashlib
import reprlib
from collections.abc import AsyncIterator
from typing import NoReturn

from pydantic import Field
from starlette.responses import Response

from tokenmill.api.disk_use import ModelOnDisk
from tokenmill.checkpoint.hub.cache import fetch
from tokenmill.checkpoint.hub.download import ON_PROGRESS
from tokenmill.checkpoint.hub.names import is_hub_name
from tokenmill.checkpoint.local.catalog import match_model, read_catalog, require_model
from tokenmill.checkpoint.local.names import UnknownModelError
from tokenmill.errors import InvalidInputError, ModelLoadError
from tokenmill.models.building import check_runnable
from tokenmill.options import Options
from tokenmill.server.errors import HttpError
from tokenmill.server.json_encoding import Json
from tokenmill.server.ollama.models import NameFields
from tokenmill.server.on_demand import OnDemandManager
from tokenmill.server.reply import Events, EventSource
from tokenmill.server.service import Call
from tokenmill.spelling import FLAGS
from tokenmill.workers import with_value

_PROGRESS_SECONDS = 0.2
_STARTING: Json = {"status": "pulling manifest"}


class PullFields(NameFields):
    ignored = {"insecure"}  # it is about Ollama's registry

    model: str = Field(min_length=1, examples=["hf.co/org/name:Q4_K_M"], description="A model on the Hub.")
    stream: bool = Field(True, description="Send a line of JSON as the download goes on.")


async def pull(call: Call, fields: PullFields) -> Json | Events:
    """Downloads a model from the Hub."""
    options = _require_management(call).options
    if not (is_hub_name(fields.model) and "/" in fields.model):
        try:
            is_local = match_model(fields.model, await asyncio.to_thread(read_catalog, options))
        except UnknownModelError:
            is_local = None
        if not is_local:
            fix = "give hf.co/org/name, or pull it with Ollama, whose models are served too"
            raise InvalidInputError("model", f"is {reprlib.repr(fields.model)}, which is no model on the Hub", fix)
        return {"status": "success"}
    last = [_STARTING]

    async def lines() -> EventSource:
        async for line in _download(call, fields.model, options):
            last[0] = line
            yield line

    if fields.stream:
        return Events(lines(), lambda: last)
    async for _ in lines():
        pass
    return last[0]


async def delete(call: Call, fields: NameFields) -> Response:
    """Deletes a model, with its packed weights and prefixes."""
    models = _require_management(call)
    async with call.service.managing:
        catalog = await asyncio.to_thread(read_catalog, models.options)
        try:
            model = require_model(fields.model, catalog)
        except UnknownModelError as error:
            raise HttpError(404, f"model not found: {error}", "model_not_found", "model") from None
        if model.source == "ollama" or model.weight_format:
            owner = "Ollama's; delete it with `ollama rm`" if model.source == "ollama" else f"a format of {model.name}"
            raise InvalidInputError("model", f"is {owner}")
        async with models.kept_unloaded(model.name):
            try:
                await asyncio.to_thread(lambda: ModelOnDisk(model).delete(catalog))
            except ModelLoadError as error:
                raise HttpError(500, str(error), "delete_failed", "model") from None
            await models.update()
    return Response()


async def refuse(call: Call) -> NoReturn:
    """Always returns 400. Create, copy or push a model with Ollama itself, whose models are served too."""
    problem = f"{call.request.scope['path']} is not supported; do that with Ollama, whose models are served too"
    raise HttpError(400, problem, "unsupported_route")


def _require_management(call: Call) -> OnDemandManager:
    models = call.service.models
    if not (isinstance(models, OnDemandManager) and call.service.settings.allow_model_management):
        fix = "use `tokenmill pull` and `tokenmill rm`, or start the server with --allow-model-management"
        raise HttpError(403, f"this server does not let requests pull or delete models; {fix}", "not_allowed")
    return models


async def _download(call: Call, name: str, options: Options) -> AsyncIterator[Json]:
    """Yields the progress of a download, which goes on if its client leaves."""
    changed: dict[str, Json] = {}

    def note(etag: str, total: int, completed: int) -> None:
        digest = etag if len(etag) == 64 else hashlib.sha256(etag.encode()).hexdigest()
        sizes = {"total": total, "completed": min(completed, total)}
        changed[digest] = {"status": f"pulling {digest[:12]}", "digest": f"sha256:{digest}", **sizes}

    def download() -> str | None:
        try:
            with with_value(ON_PROGRESS, note):
                fetch(name, None, options.download_dir, check_runnable)
        except (InvalidInputError, ModelLoadError) as error:
            return FLAGS.options_in(str(error))
        return None

    yield _STARTING
    await call.service.managing.acquire()
    work = asyncio.ensure_future(asyncio.to_thread(download))
    work.add_done_callback(lambda _: call.service.managing.release())
    while not work.done():
        await asyncio.wait([work], timeout=_PROGRESS_SECONDS)
        for digest in list(changed):
            yield changed.pop(digest)
    if problem := work.result():
        raise HttpError(500, problem, "pull_failed", "model")
    for status in ("verifying sha256 digest", "writing manifest", "success"):
        yield {"status": status}
