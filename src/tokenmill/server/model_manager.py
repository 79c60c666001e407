"""Loads and unloads a server's models, and finds the one that a request names."""

import asyncio
import logging
import reprlib
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, NoReturn, Self

from tokenmill.api.model_card import ModelCard
from tokenmill.checkpoint.hub.download import MAY_DOWNLOAD
from tokenmill.checkpoint.local.names import UnknownModelError, did_you_mean, match_name, split_weight_format
from tokenmill.engine.cache.memory_budget import UNLOAD_ANOTHER
from tokenmill.errors import ModelLoadError, TokenmillError
from tokenmill.resources import reclaim_memory
from tokenmill.server.errors import RETRY_SOON, HttpError
from tokenmill.server.model_plans import ModelPlan, OnDemand
from tokenmill.server.resident_models import Resident, ResidentModels
from tokenmill.server.served_model import ServedModel
from tokenmill.spelling import FLAGS
from tokenmill.workers import with_value

logger = logging.getLogger(__name__)


class Status(NamedTuple):
    state: str
    fault: str | None = None  # why the last load failed


class Listed(NamedTuple):
    """Describes one model of a listing."""

    name: str
    card: ModelCard
    served: ServedModel | None  # if it is loaded


class _AbandonedError(Exception):
    """Ends a load whose requests have all left."""


class ModelManager:
    """Keeps the models in line with a list of plans, which may change. Iterating it yields those that are loaded.

    By default each model is loaded at once, and stays. A new version is then loaded beside the old one, which goes on
    serving if that fails. With `on_demand`, models load one at a time as requests ask for them.
    """

    def __init__(self, read_plans: Callable[[], Sequence[ModelPlan]], on_demand: OnDemand | None = None) -> None:
        self.on_demand = on_demand
        self.is_ready = False  # becomes true once the first plans have been tried
        self.statuses: dict[str, Status] = {}  # of the models that are loading, have failed, or were removed
        self.residents = ResidentModels(self._note_unloaded)
        self._read_plans = read_plans
        self._plans: dict[str, ModelPlan] = {}
        self._read_at = 0.0
        self._cards: dict[str, ModelCard | None] = {}  # None for a model that cannot run
        self._adapters: dict[str, str] = {}  # on demand, the first preloaded model that each fits
        self._last_problem: str | None = None
        self._waiting: dict[str, list[asyncio.Future[Resident]]] = {}
        self._loads: set[asyncio.Task[None]] = set()
        self._updating, self._loading, self._listing = asyncio.Lock(), asyncio.Lock(), asyncio.Lock()

    @classmethod
    def of(cls, model: ServedModel) -> Self:
        """Returns a manager whose only plan is a model that is already loaded."""
        plan = ModelPlan(model.names[0], None, lambda: model)
        manager = cls(lambda: [plan])
        manager._plans[plan.name] = plan
        manager.residents[plan.name] = Resident(plan.name, model)
        manager.is_ready = True
        return manager

    def __iter__(self) -> Iterator[ServedModel]:
        return iter([resident.model for resident in self.residents.values()])

    @property
    def faults(self) -> dict[str, str]:
        """Returns the reason for each model whose last load failed."""
        return {name: status.fault for name, status in self.statuses.items() if status.fault is not None}

    def adapters_of(self, name: str) -> list[str]:
        """Returns the names that stand for a model with one of its adapters."""
        if self.on_demand:
            return [adapter for adapter, plan in self._adapters.items() if plan == name]
        return list(resident.model.loaded.adapters) if (resident := self.residents.get(name)) else []

    def is_loading(self, name: str) -> bool:
        return self.statuses.get(name) == Status("LOADING")

    async def resolve(self, asked: str | None) -> tuple[str, str]:
        """Returns the full name of the model or adapter that is meant, and that of its plan.

        With only one model, the name may be left out.
        """
        if self.on_demand and (asked or "").removesuffix(":latest") not in self.residents:
            await self._try_update()
        owners = self._owners()
        if not asked and len(only := set(owners.values()) - self._unlisted()) == 1:
            asked = only.pop()
        try:  # a model that is loading or gone keeps its name, or one with a like name would answer for it
            name = match_name(asked, {**owners, **self.statuses}) if asked else None
        except UnknownModelError as error:
            raise HttpError(404, f"model {error}", "model_not_found", "model") from None
        if name and name in owners:
            return name, owners[name]
        if name and self.statuses[name].state == "LOADING":
            problem = "failed to load; /v1/config has the cause" if name in self.faults else "is loading; retry"
            raise HttpError(503, f"model {name!r} {problem}", "model_not_ready", "model", RETRY_SOON)
        unlisted = self._unlisted()
        served = [name for name in owners if name not in unlisted]
        fix = "/v1/models lists them" if self.on_demand else f"use {', '.join(served) or 'none yet'}"
        problem = f"model {reprlib.repr(asked)} is not served here; {did_you_mean(asked or '', served) or fix}"
        raise HttpError(404, problem, "model_not_found", "model")

    async def acquire(self, name: str) -> Resident:
        """Returns a plan's model, which stays loaded until `residents` releases it. It waits for any load."""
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
        """Returns the models that are loaded, and on demand all the others that can run."""
        if self.on_demand:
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
        """Reads the plans, loads and unloads models to match them, and returns whether anything changed."""
        asked_at = time.monotonic()
        async with self._updating:
            if self.on_demand and self._read_at > asked_at:  # requests that come together share one reading
                return False
            read_at, plans = time.monotonic(), await asyncio.to_thread(self._read_plans)
            earlier, self._plans, self._read_at = self._plans, {plan.name: plan for plan in plans}, read_at
            removed = earlier.keys() - self._plans.keys()
            due = [plan for plan in plans if plan.name not in earlier or earlier[plan.name].version != plan.version]
            if self.on_demand:
                for name in (*removed, *(plan.name for plan in due)):
                    self._forget(name)
                return bool(removed or due)
            for name in removed:
                self.statuses[name] = Status("UNLOADING" if name in self.residents else "END")
                self.residents.unload(name)
            due = [plan for plan in plans if plan in due or (retries_failed and plan.name in self.faults)]
            self.statuses |= {plan.name: Status("LOADING") for plan in due}
            for plan in due:
                await self._load(plan)
            self.is_ready = True
            return bool(removed or due)

    async def start(self) -> None:
        """Reads the first plans, and loads what is not left for requests to ask for."""
        await self.update()
        if self.on_demand and self.on_demand.preloads:
            for plan in reversed(list(self._plans.values())):  # so that the first ones stay if not all fit
                async with self._loading:
                    if resident := self.residents.get(plan.name) or await self._load(plan):
                        self._adapters |= dict.fromkeys(resident.model.loaded.adapters, plan.name)
                        self.residents.release(self.residents.hold(resident))
        self.is_ready = True

    async def watch(self, poll_seconds: float) -> NoReturn:
        """Updates the models at intervals."""
        while True:
            await asyncio.sleep(poll_seconds)
            await self._try_update()

    async def reload(self) -> bool:
        """Updates the models, tries the failed ones again, and raises if any fails. It goes on if it is cancelled."""
        has_changed = await asyncio.shield(self.update(retries_failed=True))
        if self.faults and not self.on_demand:
            raise ModelLoadError("; ".join(self.faults.values()))
        return has_changed

    @asynccontextmanager
    async def kept_unloaded(self, name: str) -> AsyncIterator[None]:
        """Unloads a model in all its weight formats, and loads none until the context ends."""
        names = [own for own in self._plans if name in (own, split_weight_format(own)[0])]
        await self.residents.unload_all(names)  # before the lock too, so that other loads do not wait for its requests
        async with self._loading:
            await self.residents.unload_all(names)
            yield

    def close(self) -> None:
        self.residents.close()

    async def _try_update(self) -> None:
        """Updates the models. A failure is logged once, and leaves them as they are."""
        try:
            await self.update()
            self._last_problem = None
        except Exception as error:  # the config file may be half way through an edit
            if (problem := _explain(error)) != self._last_problem:
                logger.error("%s; the models stay as they are", problem, exc_info=_if_unexpected(error))
            self._last_problem = problem

    def _owners(self) -> dict[str, str]:
        """Maps each name that a request may give to its plan. On demand, that never depends on what is loaded."""
        if not self.on_demand:
            return {name: resident.name for resident in self.residents.values() for name in resident.model.all_names}
        planned = {name: plan.name for plan in self._plans.values() for name in (plan.name, *plan.aliases)}
        return self._adapters | planned

    def _unlisted(self) -> set[str]:
        return {name for name, plan in self._plans.items() if self.on_demand and not plan.read_card}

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
                    resident = await self._load(plan, is_wanted)
                if name in self.faults:
                    break
            self._admit(name, resident)
            if plan and not self._is_current(plan):
                self._forget(name)  # it has changed during the load

    def _admit(self, name: str, resident: Resident | None) -> None:
        """Gives the model, or the reason that there is none, to all the requests that have waited for it."""
        problem = f"failed to load: {self.faults[name]}" if name in self.faults else "is gone"
        if resident:  # which starts its timer if every request has left
            self.residents.release(self.residents.hold(resident))
        for admission in self._waiting.pop(name):
            if admission.done():
                continue
            if resident:
                admission.set_result(self.residents.hold(resident))
            else:
                admission.set_exception(HttpError(500, f"model {name!r} {problem}", "model_load_failed", "model"))

    async def _load(self, plan: ModelPlan, is_wanted: Callable[[], bool] = lambda: True) -> Resident | None:
        logger.info("loading %s", plan.name)
        self.statuses[plan.name] = Status("LOADING")
        on_demand, loop = self.on_demand, asyncio.get_running_loop()

        def require_wanted() -> None:
            if not is_wanted():
                raise _AbandonedError

        def unload_another() -> bool:
            return asyncio.run_coroutine_threadsafe(self.residents.unload_another(require_wanted), loop).result()

        try:
            while on_demand and on_demand.max_loaded and self.residents.count_in_memory >= on_demand.max_loaded:
                await self.residents.unload_another(require_wanted)
            with with_value(UNLOAD_ANOTHER, unload_another if on_demand else None):
                model = await asyncio.to_thread(plan.load)
        except _AbandonedError:
            self.statuses.pop(plan.name, None)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a panic in a Rust library, such as tokenizers, is no Exception
            self.statuses[plan.name] = Status("LOADING", _explain(error))
            logger.error("%s failed to load: %s", plan.name, _explain(error), exc_info=_if_unexpected(error))
        else:
            self.statuses.pop(plan.name, None)
            self.residents.unload(plan.name)
            resident = self.residents[plan.name] = Resident(plan.name, model)
            resident.keep_alive = on_demand.keep_alive if on_demand else resident.keep_alive
            logger.info("serving %s", plan.name)
            return resident
        await asyncio.to_thread(reclaim_memory)  # the error's frames held all that was loaded
        return None

    def _note_unloaded(self, name: str) -> None:
        if self.statuses.get(name) == Status("UNLOADING"):
            self.statuses[name] = Status("END")
        if self.on_demand or name not in self.residents:
            logger.info("unloaded %s", name)


def _read_card(name: str, read: Callable[[], ModelCard]) -> ModelCard | None:
    try:
        return read()
    except Exception as error:
        logger.info("%s is not listed: %s", name, _explain(error), exc_info=_if_unexpected(error))
        return None


def _explain(error: BaseException) -> str:
    return FLAGS.options_in(str(error)) if isinstance(error, TokenmillError) else repr(error)


def _if_unexpected(error: BaseException) -> BaseException | None:
    """Returns the error if its traceback belongs in the log."""
    return None if isinstance(error, TokenmillError) else error
