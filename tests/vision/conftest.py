from functools import cache

import pytest

from tests.support.vision import save_seeing


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return cache(lambda kind: save_seeing(tmp_path_factory.mktemp(kind), kind))
