"""The folder of pieces keeps its cap, and whatever happens to it costs only misses."""

import errno
import random
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from types import SimpleNamespace

import pytest
from filelock import FileLock

from tests.support.disk import folder_bytes
from tests.support.scripted import wait_until
from tokenmill.engine.cache.disk import store as store_module
from tokenmill.engine.cache.disk.archive import Archive
from tokenmill.engine.cache.disk.store import FREE_BYTES, Store

CAP = 2**21


def open_archive(cap=CAP, model=b"model"):
    archive = Archive(Store(cap), model, model.decode())
    archive.tidy()
    return archive


def contents(number):
    return random.Random(number).randbytes(1000 + number * 997 % 30_000)


def put(archive, numbers, owner=b""):
    return archive.write(owner, {b"%d" % number: contents(number) for number in numbers})


def stored(archive, numbers):
    """The numbers that can be read back. None may come back wrong."""
    found = archive.find({number: b"%d" % number for number in numbers})
    read = {number: archive.read(b"%d" % number, location) for number, location in found.items()}
    assert all(data in (None, contents(number)) for number, data in read.items())
    return [number for number, data in read.items() if data]


def test_models_share_one_cap_in_few_private_files(disk):
    rng, archives = random.Random(0), [open_archive(model=name) for name in (b"a", b"b")]
    for _ in range(150):
        archive, numbers = rng.choice(archives), rng.sample(range(3000), rng.randint(1, 30))
        put(archive, numbers, owner=rng.choice([b"ann", b"bob"]))
        assert folder_bytes(disk) <= CAP
        assert stored(archive, numbers)
    assert folder_bytes(disk) > CAP * 0.7
    assert len(list(disk.iterdir())) < 80
    assert not any(path.stat().st_mode & 0o077 for path in [disk, *disk.iterdir()])


def test_a_piece_is_written_once():
    archive = open_archive()
    assert put(archive, range(9))
    assert not put(open_archive(), range(9))


def test_the_least_recently_used_goes_first_and_a_prefixs_end_before_its_start():
    archive = open_archive()
    put(archive, range(100, 110))
    put(archive, range(200, 220))
    for number in range(300, 500, 5):
        time.sleep(0.01)  # a file system's clock is coarse
        assert stored(archive, range(100, 110)) == list(range(100, 110))
        put(archive, range(number, number + 5))
    assert not stored(archive, range(201, 220))
    archive.clear(b"")
    put(archive, range(60))
    stored(archive, range(60))
    kept = stored(open_archive(CAP // 4), range(60))
    assert 0 < len(kept) < 60
    assert kept == list(range(len(kept)))


def test_a_piece_that_would_take_most_of_the_cap_evicts_nothing():
    archive = open_archive()
    put(archive, range(9))
    assert not archive.write(b"", {b"large": bytes(CAP)})
    assert len(stored(archive, range(9))) == 9


def test_it_gives_way_when_the_disk_fills_up(disk, monkeypatch, caplog):
    archive, room = open_archive(), [CAP // 4]
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=FREE_BYTES + room[0] - folder_bytes(disk)))
    put(archive, range(100))
    assert CAP // 8 < folder_bytes(disk) <= CAP // 4 + 2**14
    room[0] = -1
    assert not put(archive, [500])
    assert not list(disk.glob("*.kv"))
    assert "less than 2.0 GiB free" in caplog.text


def test_a_write_that_fails_halfway_is_a_miss_and_one_warning(monkeypatch, caplog):
    def full_disk(path, *arguments, **keywords):
        with open(path, *arguments, **keywords) as file:  # noqa: PTH123
            file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    archive = open_archive()
    with monkeypatch.context() as patch:
        patch.setattr(store_module, "open", full_disk, raising=False)
        assert not put(archive, [1]) + put(archive, [2])
    assert (stored(archive, [1, 2]), caplog.text.count("No space left")) == ([], 1)
    put(archive, [1, 2])
    assert stored(archive, [1, 2]) == [1, 2]


@pytest.mark.parametrize("seed", range(40))
def test_any_damage_costs_only_misses_and_heals(disk, seed):
    rng, archive = random.Random(seed), open_archive()
    put(archive, range(40))
    path = rng.choice(
        [disk / "index-v1.sqlite", rng.choice(sorted(disk.glob("*.kv"), key=lambda file: file.stat().st_size))]
    )
    data = bytearray(path.read_bytes())
    match rng.choice(["flip", "flip", "cut", "delete", "noise", "all"]):
        case "flip":
            for _ in range(rng.choice([1, 30])):
                data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            path.write_bytes(data)
        case "cut":
            path.write_bytes(data[: rng.randrange(len(data))])
        case "delete":
            path.unlink()
        case "noise":
            path.write_bytes(rng.randbytes(len(data)))
        case "all":
            shutil.rmtree(disk)
    for _ in range(4):
        stored(archive, range(40))
        put(archive, range(40))
        assert folder_bytes(disk) <= CAP
    assert stored(archive, range(40)) == list(range(40))


def test_another_releases_files_count_and_age_out(disk):
    archive = open_archive()
    (disk / "index-v9.sqlite").write_bytes(bytes(CAP // 2))
    time.sleep(0.01)
    put(archive, range(100))
    assert folder_bytes(disk) <= CAP
    assert not (disk / "index-v9.sqlite").exists()


def test_clearing_takes_only_that_owners_or_that_models():
    first, second = open_archive(model=b"a"), open_archive(model=b"b")
    for archive in (first, second):
        put(archive, [1], b"ann")
        put(archive, [2], b"bob")
    first.clear(b"ann")
    assert (stored(first, [1, 2]), stored(second, [1, 2])) == ([2], [1, 2])
    for owner in (b"ann", b"bob"):
        Archive(Store(CAP), b"another format", "b").clear(owner)
    assert (stored(first, [1, 2]), stored(second, [1, 2])) == ([2], [])
    assert list(Store().model_names().values()) == ["a"]


WRITER = f"""
import random
from tokenmill.engine.cache.disk.archive import Archive
from tokenmill.engine.cache.disk.store import Store
archive = Archive(Store({CAP}), b"model", "model")
print(flush=True)
while True:
    numbers = random.sample(range(300), 9)
    archive.write(b"", {{b"%d" % n: random.Random(n).randbytes(1000 + n * 997 % 30_000) for n in numbers}})
"""


def test_writers_that_are_killed_keep_the_cap_and_leave_nothing_wrong(disk):
    rng, archive = random.Random(0), open_archive()
    for _ in range(5):
        with ExitStack() as stack:
            for _ in range(2):
                writer = stack.enter_context(subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE))
                stack.callback(writer.kill)
                writer.stdout.readline()
            wait_until(lambda: stored(archive, range(300)))
            time.sleep(rng.random() / 10)
            with suppress(TimeoutError), FileLock(disk / "lock", timeout=0.2, poll_interval=0.001):
                assert folder_bytes(disk) <= CAP
        assert folder_bytes(disk) <= CAP
        assert stored(archive, range(300))
