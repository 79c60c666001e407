"""Runs the HTTP application as a deployment. There is only one, since it keeps the stored responses and metrics."""

import asyncio
import time
from functools import partial
from typing import Any

from ray.exceptions import TaskCancelledError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenmill.api.loaded_model import LoadedModel
from tokenmill.cluster.driver import Driver
from tokenmill.cluster.engine import ReplicatedEngine
from tokenmill.cluster.plan import ClusterPlan
from tokenmill.server.app import create_app
from tokenmill.server.model_manager import ModelManager
from tokenmill.server.service import Service

_POLL_SECONDS = 0.05


class Ingress:
    async def __init__(self, driver: Driver, plan: ClusterPlan, replicas: Any) -> None:  # type: ignore[misc]  # Serve awaits it
        with driver.starting():
            engine = ReplicatedEngine(replicas)
            await engine.start()
            loaded = await asyncio.to_thread(LoadedModel, plan.model, plan.options, lambda *_: engine)
            self._service = Service(ModelManager.of(plan.to_served_model(loaded)), plan.settings)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        app = create_app(self._service)

        async def serve(scope: Scope, receive: Receive, send: Send) -> None:
            await app(scope, partial(_receive_or_disconnect, receive), send)

        return serve

    async def drain(self, seconds: float) -> None:
        """Lets requests finish for up to `seconds`. Serve would give new ones a 404, and cut off the rest."""
        self._service.is_stopping, deadline = True, time.monotonic() + seconds
        while self._service.calls and time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
        self._service.end_calls()


async def _receive_or_disconnect(receive: Receive) -> Message:
    """Receives a message. When a client leaves, Serve's cancellation of this call may come before its disconnect."""
    try:
        return await receive()
    except TaskCancelledError:
        return {"type": "http.disconnect"}
