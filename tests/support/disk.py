"""The prefix cache's disk tier under the tests' control."""

import random

from tests.support.scripted import scheduler_of, wait_until
from tokenmill.engine.cache.disk.reader import Reader

CAP = 2**28
PROMPT = random.Random(0).choices(range(3, 250), k=330)


def use_own_disk(monkeypatch, folder):
    """Returns the tier's folder. A tiny model computes faster than any disk reads, so that choice is turned off."""
    monkeypatch.setenv("TOKENMILL_CACHE", str(folder))
    monkeypatch.setattr(Reader, "is_faster", lambda *_: True)
    return folder / "prefix-cache"


def disk_of(llm):
    return scheduler_of(llm).cache.disk


def disk_stats(llm):
    return llm._model.engine.stats().disk


def flush(llm):
    """Waits until all that has been offered is written."""
    writer = disk_of(llm).writer
    writer._after_earlier_tasks(lambda: None).result(60)
    wait_until(lambda: not writer._missing)
    writer._after_earlier_tasks(lambda: None).result(60)


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())
