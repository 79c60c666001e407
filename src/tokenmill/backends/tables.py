"""Which layers share a block table.

Layers with different windows let go of their blocks at different times, so they cannot share one. Yet all tables
draw on one pool, whose blocks have one size. So each window's layers are dealt into tables of about equal size.
"""

from collections import defaultdict
from collections.abc import Mapping

from tokenmill.backends.ops import PagedKv

_MOST_SPLITS = 8
_COST_OF_A_TABLE = 0.01  # in Python's time for each step, against a share of the memory


def share_tables(sizes: Mapping[PagedKv, int]) -> list[list[PagedKv]]:
    by_window: defaultdict[int | None, list[PagedKv]] = defaultdict(list)
    for cache in sizes:
        by_window[cache.window].append(cache)

    def size_of(caches: list[PagedKv]) -> int:
        return sum(sizes[cache] for cache in caches)

    def deal(block_bytes: int) -> list[list[PagedKv]]:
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

    splits = range(1, _MOST_SPLITS + 1)
    candidates = {size_of(caches[: -(-len(caches) // n)]) for caches in by_window.values() for n in splits}
    return min(map(deal, sorted(candidates)), key=cost, default=[])
