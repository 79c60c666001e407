import pytest

from tests.support.disk import use_own_disk


@pytest.fixture(autouse=True)
def disk(tmp_path, monkeypatch):
    return use_own_disk(monkeypatch, tmp_path / "cache")
