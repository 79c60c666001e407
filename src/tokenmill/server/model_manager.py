"""Loads and unloads a server's models, and finds the one that a request names."""

import asyncio
import logging
import reprlib
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple, NoReturn, Self

from tokenmill.api.model_card import ModelCard
from tokenmill.checkpoint.local.names import UnknownModelError, did_you_mean, match_name
from tokenmill.errors import ModelLoadError, TokenmillError
from tokenmill.resources import reclaim_memory
from tokenmill.server.errors import RETRY_SOON, HttpError
from tokenmill.server.model_plans import ModelPlan
from tokenmill.server.resident_models import Resident, ResidentModels
from tokenmill.server.served_model import ServedModel
from tokenmill.spelling import FLAGS

logger = logging.getLogger(__name__)


class Status(NamedTuple):
    state: str
    fault: str | None = None  # why the last load failed


class Listed(NamedTuple):
    """Describes one model of a listing."""

    name: str
    card: ModelCard
    served: ServedModel | None  # if it is loaded


class LoadAbandonedError(Exception):
    """Ends a load whose requests have all left."""


class ModelManager:
    """Keeps the models in line with a list of plans, which may change. Iterating it yields those that are loaded.

    Each model is loaded at once, and stays. A new version is loaded beside the old one, which goes on serving if that
    fails. `OnDemandManager` leaves the loads to requests instead.
    """

    on_demand = False
    preloads = True  # each model is loaded at the start, which shows any fault early

    def __init__(self, read_plans: Callable[[], Sequence[ModelPlan]]) -> None:
        self.is_ready = False  # it becomes true once the first plans have been tried
        self.statuses: dict[str, Status] = {}  # only a model that is loading, has failed or was removed has one
        self.residents = ResidentModels(self._note_unloaded)
        self._read_plans = read_plans
        self._plans: dict[str, ModelPlan] = {}
        self._last_problem: str | None = None
        self._updating = asyncio.Lock()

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
        return list(resident.model.loaded.adapters) if (resident := self.residents.get(name)) else []

    def is_loading(self, name: str) -> bool:
        return self.statuses.get(name) == Status("LOADING")

    async def resolve(self, asked: str | None) -> tuple[str, str]:
        """Returns the full name of the model or adapter that is meant, and that of its plan.

        With only one model, the name may be left out.
        """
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
        """Returns the model of a plan that `resolve` has just named. It stays loaded until `residents` releases it."""
        return self.residents.hold(self.residents[name])

    async def listing(self) -> list[Listed]:
        """Returns the models that are loaded, in the order of their plans."""
        models = {name: self.residents[name].model for name in self._plans if name in self.residents}
        return [Listed(name, model.loaded.card, model) for name, model in models.items()]

    async def card_of(self, name: str) -> ModelCard | None:
        """Describes a plan's model, or returns None if it cannot run."""
        return resident.model.loaded.card if (resident := self.residents.get(name)) else None

    async def update(self, *, retries_failed: bool = False) -> bool:
        """Reads the plans, loads and unloads models to match them, and returns whether anything changed."""
        async with self._updating:
            removed, changed = await self._read_changes()
            for name in removed:
                self.statuses[name] = Status("UNLOADING" if name in self.residents else "END")
                self.residents.unload(name)
            due = [name for name in self._plans if name in changed or (retries_failed and name in self.faults)]
            self.statuses |= dict.fromkeys(due, Status("LOADING"))
            for name in due:
                await self._load(name, asyncio.to_thread(self._plans[name].load))
            self.is_ready = True
            return bool(removed or due)

    async def start(self) -> None:
        """Reads the first plans, and loads what is not left for requests to ask for."""
        await self.update()

    async def watch(self, poll_seconds: float) -> NoReturn:
        """Updates the models at intervals."""
        while True:
            await asyncio.sleep(poll_seconds)
            await self._try_update()

    async def reload(self) -> bool:
        """Updates the models, tries the failed ones again, and raises if any fails. It goes on if it is cancelled."""
        has_changed = await asyncio.shield(self.update(retries_failed=True))
        if self.faults:
            raise ModelLoadError("; ".join(self.faults.values()))
        return has_changed

    def close(self) -> None:
        self.residents.close()

    async def _try_update(self) -> None:
        """Updates the models. A failure is logged once, and leaves them as they are."""
        try:
            await self.update()
            self._last_problem = None
        except Exception as error:  # the config file may be half way through an edit
            if (problem := explain(error)) != self._last_problem:
                logger.error("%s; the models stay as they are", problem, exc_info=if_unexpected(error))
            self._last_problem = problem

    async def _read_changes(self) -> tuple[set[str], set[str]]:
        """Reads the plans, and returns the names that are gone, and those that are new or have a new version."""
        plans = await asyncio.to_thread(self._read_plans)
        earlier, self._plans = self._plans, {plan.name: plan for plan in plans}
        changed = {
            plan.name for plan in plans if plan.name not in earlier or earlier[plan.name].version != plan.version
        }
        return earlier.keys() - self._plans.keys(), changed

    def _owners(self) -> dict[str, str]:
        """Maps each name that a request may give to its plan."""
        return {name: resident.name for resident in self.residents.values() for name in resident.model.all_names}

    def _unlisted(self) -> set[str]:
        """Returns the names that a request may give, and that no error suggests."""
        return set()

    async def _load(self, name: str, loading: Awaitable[ServedModel]) -> Resident | None:
        """Awaits a load, and either puts its model in the place of any earlier version or records why it failed."""
        logger.info("loading %s", name)
        self.statuses[name] = Status("LOADING")
        try:
            model = await loading
        except LoadAbandonedError:
            self.statuses.pop(name, None)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a panic in a Rust library, such as tokenizers, is no Exception
            self.statuses[name] = Status("LOADING", explain(error))
            logger.error("%s failed to load: %s", name, explain(error), exc_info=if_unexpected(error))
        else:
            self.statuses.pop(name, None)
            self.residents.unload(name)
            resident = self.residents[name] = Resident(name, model)
            logger.info("serving %s", name)
            return resident
        await asyncio.to_thread(reclaim_memory)  # the error's frames held all that was loaded
        return None

    def _note_unloaded(self, name: str) -> None:
        if self.statuses.get(name) == Status("UNLOADING"):
            self.statuses[name] = Status("END")
        if self.on_demand or name not in self.residents:
            logger.info("unloaded %s", name)


def explain(error: BaseException) -> str:
    return FLAGS.options_in(str(error)) if isinstance(error, TokenmillError) else repr(error)


def if_unexpected(error: BaseException) -> BaseException | None:
    """Returns the error if its traceback belongs in the log."""
    return None if isinstance(error, TokenmillError) else error
