"""The server's application, as a deployment. There is one, since it keeps the stored responses and the metrics."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from starlette.types import ASGIApp

from tokenmill.api.loaded_model import LoadedModel
from tokenmill.cluster.engine import ReplicatedEngine
from tokenmill.cluster.home import Home
from tokenmill.options import Options
from tokenmill.server.app import create_app
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Service
from tokenmill.server.settings import Settings


class Ingress:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        home: Home,
        replicas: Any,
        model: str,
        options: Options,
        present: Callable[[LoadedModel], ServedModel],
        settings: Settings,
    ) -> None:
        self._watching = asyncio.create_task(_leave_with(home))
        with home.settling():
            await (engine := ReplicatedEngine(replicas)).start()
            loaded = await asyncio.to_thread(LoadedModel, model, options, lambda *_: engine)
            self._app = create_app(Service([present(loaded)], settings))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._app


async def _leave_with(home: Home) -> None:
    """Serve would outlive a command that is killed."""
    with suppress(RayError):
        await home.mailbox.outlast.remote()
    await serve.shutdown_async()
