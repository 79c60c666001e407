"""An engine, as a deployment."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Container
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, cast

import ray
from ray import serve

from tokenmill.api.engines import start_engine
from tokenmill.api.inputs import Prepared
from tokenmill.api.loaded_model import LoadedModel
from tokenmill.api.submission import AsyncSubmission
from tokenmill.backends.opening import require_device
from tokenmill.cluster.home import Home
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.parallel.ray_cluster import WorkerResources
from tokenmill.engine.protocol import Limits, Stats
from tokenmill.engine.request import Adapter, Request
from tokenmill.errors import GenerationError, ModelLoadError, TokenmillError
from tokenmill.options import Options
from tokenmill.resources import pin_to_share, share_of_cores
from tokenmill.server.served_model import ServedModel
from tokenmill.text.grammars.lark import Source

logger = logging.getLogger(__name__)

_LAST_WORDS_SECONDS = 0.1


@dataclass(frozen=True)
class Parcel:
    """An adapter's weights, in Ray's store."""

    reference: Any


class Job(NamedTuple):
    request: Request
    grammar: Source | None  # in place of the compiled one


class Replica:
    """Errors are returned, since Ray would wrap one that is raised in its traceback."""

    def __init__(
        self, home: Home, model: str, options: Options, allotment: WorkerResources, tenants: int, stall_timeout: float
    ) -> None:
        """`tenants` replicas share its node."""
        rank = serve.get_replica_context().rank
        with home.settling(f"replica {rank.rank}"):
            logger.info("process %d on %s", os.getpid(), ray.util.get_node_ip_address())
            if options.device == "cpu" and not options.threads:
                own = (
                    allotment.cpus
                    if options.ray_address
                    else share_of_cores(allotment.workers_per_node, allotment.cpus)
                )
                options = replace(options, threads=own)
            if not options.ray_address:
                require_device(options)
                pin_to_share(rank.local_rank % tenants, tenants)  # any ranks divide its share again
            self._loaded = LoadedModel(model, options, partial(start_engine, tenants=tenants))
        self._stall_timeout = stall_timeout
        self._adapters: dict[bytes, Adapter] = {}

    def __del__(self) -> None:
        if hasattr(self, "_loaded"):
            self._loaded.engine.close()

    async def generate(self, job: Job) -> AsyncIterator[ChoiceUpdate | GenerationError]:
        engine = self._loaded.engine
        try:
            with AsyncSubmission(engine, [Prepared(None, await self._complete(job))]) as updates:
                async for update in updates:
                    yield update
        except TokenmillError as error:
            yield GenerationError(str(error))

    async def limits(self) -> Limits:
        return self._loaded.engine.limits

    async def report(self, live_adapters: Container[bytes]) -> Stats:
        self._adapters = {salt: adapter for salt, adapter in self._adapters.items() if salt in live_adapters}
        return self._loaded.engine.stats()

    async def check_adapter(self, adapter: Adapter) -> ModelLoadError | None:
        try:
            await self._find_adapter(adapter)
        except ModelLoadError as error:
            return error
        return None

    async def reset_prefix_cache(self) -> None:
        self._loaded.engine.reset_prefix_cache()

    async def check_health(self) -> None:
        """Serve replaces one that exits at once, but goes on sending requests to one that only fails this."""
        if fault := await ServedModel(self._loaded, ()).find_fault(self._stall_timeout):
            logger.error("%s", fault)
            await asyncio.sleep(_LAST_WORDS_SECONDS)
            os._exit(1)

    async def _complete(self, job: Job) -> Request:
        request, limits = job.request, self._loaded.engine.limits
        longest = min(limits.max_prompt_tokens, limits.max_model_len - (request.params.max_tokens != 0))
        if len(request.prompt_token_ids) > longest:
            raise GenerationError(f"this replica has room for {limits.max_model_len} tokens only; set --max-model-len")
        if job.grammar:
            grammar = await asyncio.to_thread(
                self._loaded.grammars.compile, "grammar", job.grammar, request.kept_tokens
            )
            request = replace(request, grammar=grammar)
        return replace(request, adapter=request.adapter and await self._find_adapter(request.adapter))

    async def _find_adapter(self, adapter: Adapter) -> Adapter:
        """A replica that started after it was loaded fetches it on first use."""
        if adapter.salt not in self._adapters:
            reference = cast(Parcel, adapter.weights).reference
            own = await asyncio.to_thread(self._loaded.engine.load_adapter, await reference)
            self._adapters.setdefault(adapter.salt, own._replace(salt=adapter.salt))
        return self._adapters[adapter.salt]
