"""Sends a request to the replica that has seen the most of its prompt, unless that one is overloaded."""

import asyncio
import random
from collections import Counter, OrderedDict
from collections.abc import Hashable, Mapping
from itertools import takewhile
from typing import Generic, TypeVar

from ray.serve.request_router import PendingRequest, ReplicaID, RequestRouter, RunningReplica

from tokenmill.engine.request import Request
from tokenmill.engine.sequence import Sequence

_BLOCK_TOKENS = 16
_REMEMBERED_BLOCKS = 2**16  # for each replica
# A few more streams in a batch cost less than computing a prompt again.
_MIN_IMBALANCE, _IMBALANCE_RATIO = 6, 0.25

R = TypeVar("R", bound=Hashable)


class PrefixAffinity(Generic[R]):
    """Remembers which prompt blocks each replica has been sent."""

    def __init__(self) -> None:
        self._seen: dict[R, OrderedDict[bytes, None]] = {}  # the least recently used first

    def choose(self, request: Request, loads: Mapping[R, int]) -> R:
        """Returns the replica for a request. `loads` has the number of requests in progress on each replica."""
        self._seen = {replica: self._seen.get(replica) or OrderedDict() for replica in loads}
        keys, min_load = _block_keys(request), min(loads.values())

        def score(replica: R) -> tuple[int, int, float]:
            return len(list(takewhile(self._seen[replica].__contains__, keys))), -loads[replica], random.random()

        max_load = min_load + max(_MIN_IMBALANCE, min_load * _IMBALANCE_RATIO)
        chosen = max((replica for replica, load in loads.items() if load < max_load), key=score)
        seen = self._seen[chosen]
        for key in reversed(keys):  # so that a prefix's end is forgotten before its start
            seen[key] = None
            seen.move_to_end(key)
        while len(seen) > _REMEMBERED_BLOCKS:
            seen.popitem(last=False)
        return chosen


class PrefixRouter(RequestRouter):
    def initialize_state(self, **_: object) -> None:
        self._affinity: PrefixAffinity[ReplicaID] = PrefixAffinity()
        self._unsent: Counter[ReplicaID] = Counter()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        if not pending_request or not candidate_replicas:
            return [candidate_replicas]
        pending_request.routing_context.should_backoff = True  # if none answers
        lengths = self.replica_queue_len_cache
        replicas = {replica.replica_id: replica for replica in candidate_replicas}
        loads = {name: (lengths.get(name) or 0) + self._unsent[name] for name in replicas}
        job = pending_request.args[0]
        if job.position is None:
            chosen = self._affinity.choose(job.requests[0], loads)
        else:
            chosen = sorted(replicas, key=str)[job.position % len(replicas)]
        # Serve counts a request once it is sent, and may route a whole burst before it sends any.
        self._unsent[chosen] += 1
        asyncio.get_running_loop().call_soon(self._unsent.subtract, [chosen])
        return [[replicas.pop(chosen)], list(replicas.values())]


def _block_keys(request: Request) -> list[bytes]:
    """Returns the block hashes by which a replica's prefix cache knows the prompt."""
    sequence = Sequence(request.prompt_token_ids, salt=request.salt)
    sequence.image_digests = {start: tile.digest for start, tile in request.tiles.items()}
    ends = range(_BLOCK_TOKENS, len(sequence.tokens) + 1, _BLOCK_TOKENS)
    return [sequence.prefix_hash(end, _BLOCK_TOKENS) for end in ends]
