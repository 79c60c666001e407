"""Decides which layers share a block table.

Layers with different sliding windows free their blocks at different times, so they cannot share a table. Yet all
tables use one pool, whose blocks have one size. So the layers of each window are divided into tables of about equal
size.
"""

from collections import defaultdict
from collections.abc import Mapping

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.ops import PagedKv

_MAX_SPLITS = 8
_COST_OF_A_TABLE = 0.01  # each table costs Python time in every step, counted here as this share of the memory


def share_tables(sizes: Mapping[PagedKv, int]) -> list[list[PagedKv]]:
    """Returns the layers of each table, given the bytes that each layer takes in a block."""
    by_window: defaultdict[int | None, list[PagedKv]] = defaultdict(list)
    for cache in sizes:
        by_window[cache.window].append(cache)

    def size_of(caches: list[PagedKv]) -> int:
        return sum(sizes[cache] for cache in caches)

    def partition(block_bytes: int) -> list[list[PagedKv]]:
        tables: list[list[PagedKv]] = []
        for caches in by_window.values():
            tables.append([])
            for cache in caches:
                if tables[-1] and size_of([*tables[-1], cache]) > block_bytes:
                    tables.append([])
                tables[-1].append(cache)
        return tables

    def cost(tables: list[list[PagedKv]]) -> float:
        return len(tables) * max(map(size_of, tables)) * (1 + _COST_OF_A_TABLE * len(tables))

    splits = range(1, _MAX_SPLITS + 1)
    candidates = {size_of(caches[: ceil_div(len(caches), n)]) for caches in by_window.values() for n in splits}
    return min(map(partition, sorted(candidates)), key=cost, default=[])
