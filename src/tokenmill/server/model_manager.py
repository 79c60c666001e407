"""Keeps a server's models as a changing list says, without losing a request."""

import asyncio
import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NoReturn

from tokenmill.errors import ModelLoadError, TokenmillError
from tokenmill.server.served_model import ServedModel
from tokenmill.server.service import Service, Status
from tokenmill.spelling import FLAGS

logger = logging.getLogger(__name__)

_DRAINING_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class ModelPlan:
    name: str
    version: Hashable  # when it changes, the model is loaded again
    load: Callable[[], ServedModel]


class ModelManager:
    """A new version is loaded beside the old one, which goes on serving if that fails."""

    def __init__(self, service: Service, read_plans: Callable[[], Sequence[ModelPlan]]) -> None:
        self._service, self._read_plans = service, read_plans
        self._versions: dict[str, Hashable] = {}  # that were last tried
        self._faults: dict[str, str] = {}
        self._changing = asyncio.Lock()
        self._leaving: dict[asyncio.Task[None], ServedModel] = {}
        service.is_ready, service.reload = False, self.reload

    async def start(self) -> list[str]:
        """Returns why any models failed."""
        await self._update(retries=False)
        self._service.is_ready = True
        return list(self._faults.values())

    async def watch(self, seconds: float) -> NoReturn:
        reported = None
        while True:
            await asyncio.sleep(seconds)
            try:
                await self._update(retries=False)
                reported = None
            except TokenmillError as error:  # it may be half way through an edit
                if reported != (reported := str(error)):
                    logger.error("%s; the models stay as they are", error)

    async def reload(self) -> bool:
        """Also tries those that failed again, and says whether anything changed. It outlives its caller."""
        has_changed = await asyncio.shield(self._update(retries=True))
        if self._faults:
            raise ModelLoadError("; ".join(self._faults.values()))
        return has_changed

    def close(self) -> None:
        for model in (*self._service.models, *self._leaving.values()):
            model.loaded.engine.close()

    async def _update(self, *, retries: bool) -> bool:
        async with self._changing:
            plans = {plan.name: plan for plan in await asyncio.to_thread(self._read_plans)}
            gone = self._versions.keys() - plans.keys()
            for name in gone:
                del self._versions[name]
                self._faults.pop(name, None)
                self._service.absent[name] = Status("END")
                self._replace(name, None)
            due = [
                plan
                for name, plan in plans.items()
                if self._versions.get(name, self) != plan.version or (retries and name in self._faults)
            ]
            self._service.absent |= {plan.name: Status("LOADING") for plan in due}
            for plan in due:
                await self._load(plan)
            return bool(gone or due)

    async def _load(self, plan: ModelPlan) -> None:
        logger.info("loading %s", plan.name)
        self._versions[plan.name] = plan.version
        self._faults.pop(plan.name, None)
        try:
            model = await asyncio.to_thread(plan.load)
        except Exception as error:
            fault = self._faults[plan.name] = (
                FLAGS.options_in(str(error)) if isinstance(error, TokenmillError) else repr(error)
            )
            self._service.absent[plan.name] = Status("LOADING", fault)
            logger.error("%s failed to load: %s", plan.name, fault)
            logger.debug("its failure", exc_info=error)
            return
        del self._service.absent[plan.name]
        self._service.metrics.introduce(model)
        self._replace(plan.name, model)
        logger.info("serving %s", plan.name)

    def _replace(self, name: str, new: ServedModel | None) -> None:
        service = self._service
        old = next((model for model in service.models if name in model.names), None)
        service.models = [model for model in service.models if model is not old] + ([new] if new else [])
        if old:
            if not new:
                service.absent[name] = Status("UNLOADING")
            task = asyncio.create_task(self._retire(name, old))
            self._leaving[task] = old
            task.add_done_callback(lambda done: done.cancelled() or self._leaving.pop(done))

    async def _retire(self, name: str, model: ServedModel) -> None:
        while self._service.users[model.loaded]:
            await asyncio.sleep(_DRAINING_POLL_SECONDS)
        await asyncio.to_thread(model.loaded.engine.close)
        if self._service.absent.get(name) == Status("UNLOADING"):
            self._service.absent[name] = Status("END")
            logger.info("unloaded %s", name)
