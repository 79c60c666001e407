"""Starts the ranks of a model, and gives each its part."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from tokenmill.engine.networks import Networks
from tokenmill.engine.parallel.backend import RankedBackend
from tokenmill.engine.parallel.messages import Assignment
from tokenmill.engine.parallel.processes import Processes
from tokenmill.engine.parallel.ray_cluster import connect, require_extra
from tokenmill.engine.parallel.worker_group import Members, WorkerGroup
from tokenmill.errors import GenerationError, ModelLoadError
from tokenmill.models.pipeline_split import plan_stages
from tokenmill.models.tensor_split import check_tensor_size
from tokenmill.options import Options


@contextmanager
def starting_ranks(name: str, networks: Networks, options: Options) -> Iterator[RankedBackend]:
    """They are stopped again if the rest of the load fails."""
    check_tensor_size(networks.model, options.tensor_parallel_size)
    plan_stages(networks.model, options.pipeline_parallel_size)
    members = _choose_members(options)
    workers, ranks = WorkerGroup(members), range(options.num_ranks)
    # The text side's files need exist only here.
    own = replace(options, device=members.device, tokenizer_config=None, chat_template=None)
    try:
        members.start(workers.fail)
        machines, meeting = workers.ask_all(ranks, "machine"), workers.ask(0, "host_meeting")

        def assign(rank: int) -> Assignment:
            share = machines[:rank].count(machines[rank]), machines.count(machines[rank])
            return Assignment(name, str(Path.cwd()), own, bool(networks.tower), rank, *share, members.most_threads)

        footprints = workers.ask_each("open", {rank: (assign(rank), meeting) for rank in ranks})
        drawer = ranks[-options.tensor_parallel_size]
        yield RankedBackend(workers, "model", dict(enumerate(footprints)), drawer, networks.model.layers)
    except BaseException as error:
        workers.close()
        if isinstance(error, GenerationError):
            raise ModelLoadError(str(error)) from None
        raise
    workers.is_working = True


def _choose_members(options: Options) -> Members:
    require_extra("torch")
    if not options.ray_address:
        return Processes(options)
    connect(options.ray_address)
    from tokenmill.engine.parallel.actors import Actors

    return Actors(options)
