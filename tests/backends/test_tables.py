import pytest

from tokenmill.backends.ops import PagedKv
from tokenmill.backends.tables import share_tables


@pytest.mark.parametrize(
    ("full", "sliding", "full_size"), [(30, 0, 1), (13, 13, 1), (4, 22, 1), (10, 52, 1), (13, 14, 1), (3, 12, 2)]
)
def test_layers_share_few_tables_with_little_waste(full, sliding, full_size):
    sizes = {PagedKv(1, 1): full_size for _ in range(full)} | {PagedKv(1, 1, 512): 1 for _ in range(sliding)}
    tables = share_tables(sizes)
    assert sorted(map(id, sizes)) == sorted(id(cache) for table in tables for cache in table)
    assert all(len({cache.window for cache in table}) == 1 for table in tables)
    assert len(tables) * max(sum(map(sizes.get, table)) for table in tables) <= 1.1 * sum(sizes.values())
    assert len(tables) <= 16
