"""Starts the ranks of a model, and gives each its shard."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.engine.model_set import ModelSet
from tokenmill.engine.parallel.backend import ParallelBackend
from tokenmill.engine.parallel.multiproc_executor import MultiprocExecutor
from tokenmill.engine.parallel.ray_cluster import connect, require_extra
from tokenmill.engine.parallel.worker_group import Executor, RankConfig, WorkerGroup
from tokenmill.errors import GenerationError, ModelLoadError
from tokenmill.models.pipeline_split import plan_stages
from tokenmill.models.tensor_split import check_tensor_size
from tokenmill.options import Options


@contextmanager
def starting_ranks(checkpoint: Checkpoint, models: ModelSet, options: Options) -> Iterator[ParallelBackend]:
    """Yields the ranks as one backend, and stops them again if the rest of the load fails."""
    check_tensor_size(models.model, options.tensor_parallel_size)
    plan_stages(models.model, options.pipeline_parallel_size)
    executor = _choose_executor(options)
    workers, ranks = WorkerGroup(executor), range(options.num_ranks)
    # Only the engine's process reads the tokenizer's settings and the template.
    rank_options = replace(options, device=executor.device, tokenizer_config=None, chat_template=None)
    name = checkpoint.name
    if not options.ray_address:  # on this machine, the ranks need not look for it again
        name, rank_options = str(checkpoint.location), replace(rank_options, revision=None, mmproj=checkpoint.mmproj)
    try:
        executor.start(workers.fail)
        machines, rendezvous = workers.ask_all(ranks, "machine"), workers.ask(0, "host_rendezvous")

        def assign(rank: int) -> RankConfig:
            share = machines[:rank].count(machines[rank]), machines.count(machines[rank])
            return RankConfig(
                name, str(Path.cwd()), rank_options, bool(models.tower), rank, *share, executor.max_threads
            )

        footprints = workers.ask_each("open", {rank: (assign(rank), rendezvous) for rank in ranks})
        sampling_rank = ranks[-options.tensor_parallel_size]
        yield ParallelBackend(workers, "model", dict(enumerate(footprints)), sampling_rank, models.model.layers)
    except BaseException as error:
        workers.close()
        if isinstance(error, GenerationError):
            raise ModelLoadError(str(error)) from None
        raise
    workers.is_loaded = True


def _choose_executor(options: Options) -> Executor:
    require_extra("torch")
    if not options.ray_address:
        return MultiprocExecutor(options)
    connect(options.ray_address)
    from tokenmill.engine.parallel.ray_executor import RayExecutor

    return RayExecutor(options)
