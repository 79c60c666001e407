"""Loads models as requests ask for them, and unloads those that are idle or in another's way."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from tokenmill.api.model_card import ModelCard
from tokenmill.checkpoint.hub.download import MAY_DOWNLOAD
from tokenmill.checkpoint.local.names import split_weight_format
from tokenmill.engine.cache.memory_budget import UNLOAD_ANOTHER
from tokenmill.options import Options
from tokenmill.server.errors import HttpError
from tokenmill.server.model_manager import Listed, LoadAbandonedError, ModelManager, explain, if_unexpected
from tokenmill.server.model_plans import ModelPlan
from tokenmill.server.resident_models import Resident
from tokenmill.server.served_model import ServedModel
from tokenmill.workers import with_value

logger = logging.getLogger(__name__)

DEFAULT_KEEP_ALIVE = 300


class OnDemandManager(ModelManager):
    """Loads one model at a time, when a request needs it. What a name means never depends on what is loaded."""

    on_demand = True

    def __init__(
        self,
        read_plans: Callable[[], Sequence[ModelPlan]],
        options: Options,
        *,
        keep_alive: float = DEFAULT_KEEP_ALIVE,
        max_loaded: int | None = None,
        preloads: bool = False,
    ) -> None:
        """`options` say where the local models are, and a model stays for `keep_alive` seconds once it is idle."""
        super().__init__(read_plans)
        self.options, self.preloads = options, preloads
        self._keep_alive, self._max_loaded = keep_alive, max_loaded
        self._read_at = 0.0
        self._cards: dict[str, ModelCard | None] = {}  # a model that cannot run has None
        self._adapters: dict[str, str] = {}  # each adapter belongs to the first preloaded model that it fits
        self._waiting: dict[str, list[asyncio.Future[Resident]]] = {}
        self._loads: set[asyncio.Task[None]] = set()
        self._loading, self._listing = asyncio.Lock(), asyncio.Lock()

    def adapters_of(self, name: str) -> list[str]:
        return [adapter for adapter, plan in self._adapters.items() if plan == name]

    async def resolve(self, asked: str | None) -> tuple[str, str]:
        if (asked or "").removesuffix(":latest") not in self.residents:
            await self._try_update()
        return await super().resolve(asked)

    async def acquire(self, name: str) -> Resident:
        """Holds a plan's model, and first waits for it to load if it is not in memory."""
        if (resident := self.residents.get(name)) and not resident.is_making_way:
            return self.residents.hold(resident)
        if name not in self._waiting:
            self._loads.add(load := asyncio.create_task(self._load_for_requests(name)))
            load.add_done_callback(self._loads.discard)
        admission: asyncio.Future[Resident] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(name, []).append(admission)
        try:
            return await admission
        except asyncio.CancelledError:
            if not admission.cancelled() and not admission.exception():
                self.residents.release(admission.result())
            raise

    async def listing(self) -> list[Listed]:
        """Returns the models that are loaded, and all the others that can run."""
        await self._try_update()
        async with self._listing:
            for plan in list(self._plans.values()):
                if plan.read_card and plan.name not in self.residents:
                    await self.card_of(plan.name)
        listed = []
        for name in self._plans:
            served = resident.model if (resident := self.residents.get(name)) else None
            if card := served.loaded.card if served else self._cards.get(name):
                listed.append(Listed(name, card, served))
        return listed

    async def card_of(self, name: str) -> ModelCard | None:
        """Describes a plan's model without loading it, or returns None if it cannot run."""
        if resident := self.residents.get(name):
            return resident.model.loaded.card
        plan = self._plans.get(name)
        if plan and not plan.read_card:  # it differs from another only in its weight format
            plan = self._plans.get(split_weight_format(name)[0])
        if not (plan and plan.read_card):
            return None
        if plan.name in self._cards:
            return self._cards[plan.name]
        card = await asyncio.to_thread(_read_card, plan.name, plan.read_card)
        if self._is_current(plan):
            self._cards[plan.name] = card
        return card

    async def update(self, *, retries_failed: bool = False) -> bool:
        """Reads the plans, and unloads the models whose plans have changed. Every request retries a failed load."""
        asked_at = time.monotonic()
        async with self._updating:
            if self._read_at > asked_at:  # requests that come together share one reading
                return False
            read_at = time.monotonic()
            removed, changed = await self._read_changes()
            self._read_at = read_at
            for name in removed | changed:
                self._forget(name)
            return bool(removed or changed)

    async def start(self) -> None:
        await self.update()
        if self.preloads:
            for plan in reversed(list(self._plans.values())):  # the first ones must stay if not all fit
                async with self._loading:
                    if resident := self.residents.get(plan.name) or await self._load_with_room(plan):
                        self._adapters |= dict.fromkeys(resident.model.loaded.adapters, plan.name)
                        self.residents.release(self.residents.hold(resident))
        self.is_ready = True

    async def reload(self) -> bool:
        """Updates the models. It loads none, so an earlier failure is no error."""
        return await asyncio.shield(self.update())

    @asynccontextmanager
    async def kept_unloaded(self, name: str) -> AsyncIterator[None]:
        """Unloads a model in all its weight formats, and loads none until the context ends."""
        names = [planned for planned in self._plans if name in (planned, split_weight_format(planned)[0])]
        await self.residents.unload_all(names)  # before the lock too, so that other loads do not wait for its requests
        async with self._loading:
            await self.residents.unload_all(names)
            yield

    def _owners(self) -> dict[str, str]:
        planned = {name: plan.name for plan in self._plans.values() for name in (plan.name, *plan.aliases)}
        return self._adapters | planned

    def _unlisted(self) -> set[str]:
        return {name for name, plan in self._plans.items() if not plan.read_card}

    def _is_current(self, plan: ModelPlan) -> bool:
        return plan.name in self._plans and self._plans[plan.name].version == plan.version

    def _forget(self, name: str) -> None:
        self.residents.unload(name)
        self.statuses.pop(name, None)
        self._cards.pop(name, None)

    async def _load_for_requests(self, name: str) -> None:
        def is_wanted() -> bool:
            return not all(admission.done() for admission in self._waiting[name])

        await self.residents.await_unloading(name)
        async with self._loading:
            resident, plan = self.residents.get(name), None
            while not resident and is_wanted() and (plan := self._plans.get(name)):
                with with_value(MAY_DOWNLOAD, False):
                    resident = await self._load_with_room(plan, is_wanted)
                if name in self.faults:
                    break
            self._admit(name, resident)
            if plan and not self._is_current(plan):
                self._forget(name)  # it has changed during the load

    def _admit(self, name: str, resident: Resident | None) -> None:
        """Gives the model, or the reason that there is none, to all the requests that have waited for it."""
        problem = f"failed to load: {self.faults[name]}" if name in self.faults else "is gone"
        if resident:  # this starts its timer if every request has left
            self.residents.release(self.residents.hold(resident))
        for admission in self._waiting.pop(name):
            if admission.done():
                continue
            if resident:
                admission.set_result(self.residents.hold(resident))
            else:
                admission.set_exception(HttpError(500, f"model {name!r} {problem}", "model_load_failed", "model"))

    async def _load_with_room(self, plan: ModelPlan, is_wanted: Callable[[], bool] = lambda: True) -> Resident | None:
        """Loads a model, and unloads others until it fits or is no longer wanted."""
        loop = asyncio.get_running_loop()

        def require_wanted() -> None:
            if not is_wanted():
                raise LoadAbandonedError

        def unload_another() -> bool:
            return asyncio.run_coroutine_threadsafe(self.residents.unload_another(require_wanted), loop).result()

        async def load() -> ServedModel:
            while self._max_loaded and self.residents.count_in_memory >= self._max_loaded:
                await self.residents.unload_another(require_wanted)
            with with_value(UNLOAD_ANOTHER, unload_another):
                return await asyncio.to_thread(plan.load)

        if resident := await self._load(plan.name, load()):
            resident.keep_alive = self._keep_alive
        return resident


def _read_card(name: str, read: Callable[[], ModelCard]) -> ModelCard | None:
    try:
        return read()
    except Exception as error:
        logger.info("%s is not listed: %s", name, explain(error), exc_info=if_unexpected(error))
        return None
