import errno
import os
import shutil
from pathlib import Path

import pytest

from tests.support.commands import tokenmill
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.backends.cpu import weight_cache, weights


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_cache, "_SETTLING_SECONDS", 0)
    return weight_cache.WeightCache()


def answer(model, weight_format="int4"):
    with LLM(model, weight_format=weight_format) as llm:
        return llm.generate("Hi", SamplingParams(temperature=0, max_tokens=3, logprobs=1))[0].outputs


def test_a_second_start_maps_what_the_first_packed_wherever_the_model_lies(cache, tiny, folder, monkeypatch):
    expected = answer(tiny)
    [entry] = cache.sizes()
    monkeypatch.delattr(weights, "_pack")
    assert answer(tiny) == answer(folder) == expected
    with LLM(tiny, weight_format="int4"):
        assert str(entry) in Path("/proc/self/maps").read_text()


def test_other_contents_formats_and_tiers_get_entries_of_their_own(cache, folder, monkeypatch):
    before = answer(folder)
    path = folder / "model.safetensors"
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(-20000, os.SEEK_END)
        file.write(bytes(5000))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert answer(folder) != before
    answer(folder, "int8")
    assert len(cache.sizes()) == 3
    monkeypatch.setenv("TOKENMILL_ISA", "portable")
    answer(folder)
    assert len(cache.sizes()) == 4


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-1], lambda data: b"", lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:]]
)
def test_a_damaged_entry_is_rebuilt(cache, tiny, damage):
    expected = answer(tiny)
    [entry] = cache.sizes()
    sound = entry.read_bytes()
    entry.write_bytes(damage(sound))
    assert answer(tiny) == expected
    assert entry.read_bytes() == sound


@pytest.mark.parametrize("fault", ["unwritable", "nearly full", "fills up", "too small"])
def test_a_bad_disk_only_costs_the_cache(cache, tiny, monkeypatch, caplog, fault):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = answer(tiny)
    cache.clear()
    if fault == "unwritable":
        cache.folder.write_text("a file in the way")
    elif fault == "nearly full":
        usage = shutil.disk_usage(".")._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    elif fault == "fills up":
        monkeypatch.setattr(Path, "replace", fail)
    else:
        monkeypatch.setenv("TOKENMILL_CACHE_LIMIT", "1K")
    assert answer(tiny) == expected
    assert "not cached" in caplog.text
    assert not [*cache.sizes(), *cache.folder.glob("*.partial")]


def test_the_least_recently_used_entry_makes_room(cache, tiny, monkeypatch):
    answer(tiny, "int8")
    answer(tiny, "stored")
    (int8, stored), total = cache.sizes(), sum(cache.sizes().values())
    os.utime(stored, (0, 0))
    monkeypatch.setenv("TOKENMILL_CACHE_LIMIT", str(total))
    answer(tiny, "int4")
    assert (int8.exists(), stored.exists(), len(cache.sizes())) == (True, False, 2)


def test_the_limit_can_turn_it_off(cache, tiny, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE_LIMIT", "0")
    answer(tiny)
    assert not cache.folder.exists()
    monkeypatch.setenv("TOKENMILL_CACHE_LIMIT", "plenty")
    with pytest.raises(ModelLoadError, match="TOKENMILL_CACHE_LIMIT"):
        answer(tiny)


def test_users_can_see_its_size_and_clear_it(cache, tiny):
    answer(tiny)
    neighbour = cache.folder.with_name("notes.txt")
    neighbour.write_text("mine")
    [size] = cache.sizes().values()
    assert tokenmill("cache").stdout == f"{cache.folder}: 1 entry, {size / 2**20:.1f} MiB of at most 32.0 GiB\n"
    assert "removed 1 entry" in tokenmill("cache", "clear").stdout
    assert "0 entries" in tokenmill("cache").stdout
    assert neighbour.exists()


def test_a_start_clears_what_a_killed_write_left_but_not_a_live_write(cache, tiny, monkeypatch):
    answer(tiny)
    (killed := cache.folder / "killed.partial").write_bytes(bytes(2**20))
    assert tokenmill("cache").stdout.endswith(", and 1.0 MiB in unfinished writes\n")
    monkeypatch.setattr(weight_cache, "_ABANDONED_SECONDS", -1)
    answer(tiny)
    assert not killed.exists()

    def start_another_then_replace(partial, entry):
        monkeypatch.setattr(Path, "replace", replace)
        answer(tiny)
        assert partial.exists()
        replace(partial, entry)

    replace = Path.replace
    monkeypatch.setattr(Path, "replace", start_another_then_replace)
    answer(tiny, "int8")
    assert len(cache.sizes()) == 2
    assert "unfinished" not in tokenmill("cache").stdout


def modes(*paths):
    return {path.stat().st_mode & 0o777 for path in paths}


def test_only_the_owner_can_read_the_cache(cache, tiny):
    umask = os.umask(0)
    try:
        answer(tiny)
    finally:
        os.umask(umask)
    assert modes(cache.folder, cache.folder.parent) == {0o700}
    assert modes(*cache.folder.iterdir()) == {0o600}


@pytest.mark.parametrize("limit", ["1GiB", "0"])
def test_entries_that_all_could_read_become_private_and_are_kept(cache, tiny, monkeypatch, limit):
    expected = answer(tiny)
    inodes = {path: path.stat().st_ino for path in cache.folder.iterdir()}
    for path in (cache.folder.parent, cache.folder, *inodes):
        path.chmod(0o755 if path.is_dir() else 0o644)
    monkeypatch.setenv("TOKENMILL_CACHE_LIMIT", limit)
    assert answer(tiny) == expected
    assert {path: path.stat().st_ino for path in cache.folder.iterdir()} == inodes
    assert (modes(cache.folder.parent), modes(cache.folder), modes(*inodes)) == ({0o755}, {0o700}, {0o600})


def test_nothing_is_written_to_a_folder_that_cannot_be_made_private(cache, tiny, monkeypatch, caplog):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    cache.folder.mkdir(parents=True)
    cache.folder.chmod(0o777)
    monkeypatch.setattr(Path, "chmod", refuse)
    answer(tiny)
    assert "not cached" in caplog.text
    assert not list(cache.folder.iterdir())
