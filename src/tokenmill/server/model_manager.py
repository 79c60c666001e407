"""Loads and unloads a server's models, and finds the one that a request names."""

import asyncio
import logging
import reprlib
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn, Self

from tokenmill.errors import ModelLoadError, TokenmillError
from tokenmill.resources import reclaim_memory
from tokenmill.server.errors import RETRY_SOON, HttpError
from tokenmill.server.served_model import ServedModel
from tokenmill.spelling import FLAGS

logger = logging.getLogger(__name__)

_DRAINING_POLL_SECONDS = 0.05
_RECLAIM_RETRY_SECONDS = (0.1, 1, 10, 100)


@dataclass(frozen=True)
class ModelPlan:
    """Names a model that should be served, and says how to load it."""

    name: str
    version: Hashable  # when it changes, the model is loaded again
    load: Callable[[], ServedModel]


class Status(NamedTuple):
    state: str
    fault: str | None = None  # why the last load failed


class ModelManager:
    """Keeps the loaded models in line with a list of plans, which may change. Iterating it yields those models.

    A new version is loaded beside the old one, which goes on serving if that fails. A model is closed only once the
    requests that use it have ended.
    """

    def __init__(self, read_plans: Callable[[], Sequence[ModelPlan]]) -> None:
        self.is_ready = False  # becomes true once the first plans have been tried
        self.statuses: dict[str, Status] = {}  # of the models that are loading, have failed, or were removed
        self._read_plans = read_plans
        self._models: dict[str, ServedModel] = {}
        self._tried_versions: dict[str, Hashable] = {}
        self._num_requests: Counter[object] = Counter()  # in progress, for each loaded model
        self._unloading: dict[asyncio.Task[None], ServedModel] = {}
        self._update_lock = asyncio.Lock()

    @classmethod
    def of(cls, model: ServedModel) -> Self:
        """Returns a manager whose only plan is a model that is already loaded."""
        plan = ModelPlan(model.names[0], None, lambda: model)
        manager = cls(lambda: [plan])
        manager._tried_versions[plan.name] = plan.version
        manager._models[plan.name] = model
        manager.is_ready = True
        return manager

    def __iter__(self) -> Iterator[ServedModel]:
        return iter(list(self._models.values()))

    @property
    def faults(self) -> dict[str, str]:
        """Returns the reason for each model whose last load failed."""
        return {name: status.fault for name, status in self.statuses.items() if status.fault is not None}

    def find(self, name: str | None) -> ServedModel:
        """Returns the model with this name or adapter. With only one model, the name may be left out."""
        for model in self:
            if name in model.all_names or (not name and len(self._models) == 1):
                return model
        if name in self.statuses and self.statuses[name].state == "LOADING":
            problem = "failed to load; /v1/config has the cause" if name in self.faults else "is loading; retry"
            raise HttpError(503, f"model {name!r} {problem}", "model_not_ready", "model", RETRY_SOON)
        served = ", ".join(name for model in self for name in (model.names[0], *model.loaded.adapters))
        problem = f"model {reprlib.repr(name)} is not served here; use {served or 'none yet'}"
        raise HttpError(404, problem, "model_not_found", "model")

    @contextmanager
    def use(self, name: str | None) -> Iterator[ServedModel]:
        """Finds a model, and keeps it loaded until the context ends."""
        model = self.find(name)
        self._num_requests[model.loaded] += 1
        try:
            yield model
        finally:
            self._num_requests[model.loaded] -= 1

    async def update(self, *, retries_failed: bool = False) -> bool:
        """Reads the plans, loads and unloads models to match them, and returns whether anything changed."""
        async with self._update_lock:
            plans = {plan.name: plan for plan in await asyncio.to_thread(self._read_plans)}
            removed = self._tried_versions.keys() - plans.keys()
            for name in removed:
                del self._tried_versions[name]
                self.statuses[name] = Status("UNLOADING" if name in self._models else "END")
                self._start_unloading(name)
            unchanged = {name for name, version in self._tried_versions.items() if version == plans[name].version}
            due = [name for name in plans if name not in unchanged or (retries_failed and name in self.faults)]
            self.statuses |= dict.fromkeys(due, Status("LOADING"))
            for name in due:
                await self._load(plans[name])
                if name in self.faults:
                    await asyncio.to_thread(reclaim_memory)  # the error's frames hold all that was loaded
            self.is_ready = True
            return bool(removed or due)

    async def watch(self, poll_seconds: float) -> NoReturn:
        """Updates the models at intervals. A failure is logged once, and the watching goes on."""
        last_error = None
        while True:
            await asyncio.sleep(poll_seconds)
            try:
                await self.update()
                last_error = None
            except Exception as error:  # the config file may be half way through an edit
                if (problem := _explain(error)) != last_error:
                    logger.error("%s; the models stay as they are", problem, exc_info=_if_unexpected(error))
                last_error = problem

    async def reload(self) -> bool:
        """Updates the models, tries the failed ones again, and raises if any fails. It goes on if it is cancelled."""
        has_changed = await asyncio.shield(self.update(retries_failed=True))
        if self.faults:
            raise ModelLoadError("; ".join(self.faults.values()))
        return has_changed

    def close(self) -> None:
        for model in (*self, *self._unloading.values()):
            model.loaded.engine.close()

    async def _load(self, plan: ModelPlan) -> None:
        logger.info("loading %s", plan.name)
        self._tried_versions[plan.name] = plan.version
        try:
            model = await asyncio.to_thread(plan.load)
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # a panic in a Rust library, such as tokenizers, is no Exception
            self.statuses[plan.name] = Status("LOADING", _explain(error))
            logger.error("%s failed to load: %s", plan.name, _explain(error), exc_info=_if_unexpected(error))
            return
        del self.statuses[plan.name]
        self._start_unloading(plan.name)
        self._models[plan.name] = model
        logger.info("serving %s", plan.name)

    def _start_unloading(self, name: str) -> None:
        if model := self._models.pop(name, None):
            self._unloading[asyncio.create_task(self._unload(name, model))] = model

    async def _unload(self, name: str, model: ServedModel) -> None:
        while self._num_requests[model.loaded]:
            await asyncio.sleep(_DRAINING_POLL_SECONDS)
        del self._num_requests[model.loaded]
        try:
            await asyncio.to_thread(model.loaded.engine.close)
        except Exception:
            logger.exception("%s did not close cleanly", name)
        self._unloading = {task: other for task, other in self._unloading.items() if other is not model}
        tokenizer = weakref.ref(model.loaded.tokenizer)  # whatever is left of a model refers to this
        del model
        await asyncio.to_thread(reclaim_memory)
        if self.statuses.get(name) == Status("UNLOADING"):
            self.statuses[name] = Status("END")
            logger.info("unloaded %s", name)
        for seconds in _RECLAIM_RETRY_SECONDS:  # the work of a client that has left may still be ending
            if tokenizer():
                await asyncio.sleep(seconds)
                await asyncio.to_thread(reclaim_memory)


def _explain(error: BaseException) -> str:
    return FLAGS.options_in(str(error)) if isinstance(error, TokenmillError) else repr(error)


def _if_unexpected(error: BaseException) -> BaseException | None:
    """Returns the error if its traceback belongs in the log."""
    return None if isinstance(error, TokenmillError) else error
