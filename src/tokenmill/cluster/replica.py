"""Runs one engine as a Ray Serve deployment."""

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
from tokenmill.cluster.driver import Driver
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.parallel.ray_cluster import WorkerResources
from tokenmill.engine.protocol import Limits, Stats
from tokenmill.engine.request import Adapter, Request
from tokenmill.errors import GenerationError, ModelLoadError, TokenmillError
from tokenmill.options import Options
from tokenmill.resources import pin_to_share, share_of_cores
from tokenmill.server.served_model import ServedModel
from tokenmill.text.grammars.lark import Source
from tokenmill.workers import run_in_worker

logger = logging.getLogger(__name__)

_LOG_FLUSH_SECONDS = 0.1


@dataclass(frozen=True)
class WeightsRef:
    """Refers to an adapter's weights in Ray's object store."""

    reference: Any


class ReplicaJob(NamedTuple):
    """Carries a replica's part of one submission, in a form that Ray can send."""

    requests: list[Request]
    grammars: list[Source | None]  # in place of the requests' compiled ones
    position: int | None  # consecutive among a submission's parts, so they go to different replicas; None if alone


class Replica:
    """Serves one copy of the model. It returns errors, since Ray would wrap a raised one in its traceback."""

    def __init__(
        self, driver: Driver, model: str, options: Options, worker: WorkerResources, tenants: int, stall_timeout: float
    ) -> None:
        """Loads the model on a node that `tenants` replicas share."""
        rank = serve.get_replica_context().rank
        with driver.starting(f"replica {rank.rank}"):
            logger.info("process %d on %s", os.getpid(), ray.util.get_node_ip_address())
            if options.device == "cpu" and not options.threads:
                threads = worker.cpus if options.ray_address else share_of_cores(worker.workers_per_node, worker.cpus)
                options = replace(options, threads=threads)
            if not options.ray_address:
                require_device(options)
                pin_to_share(rank.local_rank % tenants, tenants)  # any ranks divide its share again
            self._loaded = LoadedModel(model, options, partial(start_engine, tenants=tenants))
        self._stall_timeout = stall_timeout
        self._adapters: dict[bytes, Adapter] = {}

    def __del__(self) -> None:
        if hasattr(self, "_loaded"):
            self._loaded.engine.close()

    async def generate(self, job: ReplicaJob) -> AsyncIterator[list[ChoiceUpdate] | GenerationError]:
        try:
            pairs = zip(job.requests, job.grammars, strict=True)
            prepared = [Prepared(None, await self._rebuild(request, grammar)) for request, grammar in pairs]
            with AsyncSubmission(self._loaded.engine, prepared) as submission:
                while updates := await submission.next_updates():
                    yield updates
        except TokenmillError as error:
            yield GenerationError(str(error))
        except Exception:
            logger.exception("a request failed unexpectedly")
            yield GenerationError("the request's replica failed; the log has the cause")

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

    async def reset_prefix_cache(self, owner: bytes, keeps_memory: bool) -> None:
        self._loaded.engine.reset_prefix_cache(owner, keeps_memory)

    async def check_health(self) -> None:
        """Exits if the engine is unhealthy. Serve goes on sending requests to a replica that only fails the check."""
        if fault := await ServedModel(self._loaded, ()).find_fault(self._stall_timeout):
            logger.error("%s", fault)
            await asyncio.sleep(_LOG_FLUSH_SECONDS)
            os._exit(1)

    async def _rebuild(self, request: Request, grammar: Source | None) -> Request:
        """Returns the request with this replica's compiled grammar, DRY's breakers and adapter."""
        limits = self._loaded.engine.limits
        min_new_tokens = 0 if request.params.max_tokens == 0 else 1
        longest = min(limits.max_prompt_tokens, limits.max_model_len - min_new_tokens)
        if len(request.prompt_token_ids) > longest:
            raise GenerationError(f"this replica has room for {limits.max_model_len} tokens only; set --max-model-len")
        if grammar:
            compile_grammar = partial(self._loaded.grammars.compile, "grammar", grammar, request.kept_tokens)
            request = replace(request, grammar=await run_in_worker(compile_grammar))
        if request.params.dry_multiplier:
            breakers = await run_in_worker(partial(self._loaded.dry_breakers, request.params))
            request = replace(request, dry_breakers=breakers)
        return replace(request, adapter=await self._find_adapter(request.adapter) if request.adapter else None)

    async def _find_adapter(self, adapter: Adapter) -> Adapter:
        """Returns this replica's copy of an adapter, which it fetches on first use."""
        if adapter.salt not in self._adapters:
            reference = cast(WeightsRef, adapter.weights).reference
            loaded = await asyncio.to_thread(self._loaded.engine.load_adapter, await reference)
            self._adapters.setdefault(adapter.salt, loaded._replace(salt=adapter.salt))
        return self._adapters[adapter.salt]
