import errno
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.mock_hub import COMMIT, REPO, MockHub
from tokenmill import InvalidInputError, ModelLoadError
from tokenmill.checkpoint.adapter import open_adapter
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.folder import read_folder
from tokenmill.checkpoint.hub import selection, staging
from tokenmill.checkpoint.hub.cache import fetch, fetch_adapter
from tokenmill.checkpoint.hub.repository import model_folder, pull
from tokenmill.checkpoint.openvino import IR_FILES
from tokenmill.options import AdapterSource

FIRST, LAST = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


def safetensors(data, name="w"):
    header = json.dumps({name: {"dtype": "U8", "shape": [len(data)], "data_offsets": [0, len(data)]}}).encode()
    return len(header).to_bytes(8, "little") + header + data


def gguf(mark):
    return b"GGUF\3" + bytes(19) + mark


CONFIGS = {"config.json": b"{}", "tokenizer.json": b"{ }", "additional_chat_templates/tool_use.jinja": b"{{ 1 }}"}
MODEL = CONFIGS | {
    "model.safetensors.index.json": json.dumps({"weight_map": {"a": FIRST, "b": LAST}}).encode(),
    FIRST: safetensors(b"first"),
    LAST: safetensors(b"last"),
}
IR = CONFIGS | {
    f"openvino_{part}.{kind}": f"{part} {kind}".encode() for part in ("model", "tokenizer") for kind in ("xml", "bin")
}
SPLIT = {f"big/m-Q8_0-0000{i}-of-00002.gguf": gguf(b"%d" % i) for i in (1, 2)}
GGUFS = SPLIT | {"m-Q4_0.gguf": gguf(b"4"), "other-m-Q4_0.gguf": gguf(b"other")}


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    hub = MockHub(tmp_path_factory.mktemp("empty"))
    hub.files = MODEL | {"pytorch_model.bin": b"never fetched"}
    hub.use_in_process(monkeypatch, tmp_path_factory.mktemp("hub"))
    yield hub
    hub.stop()


@pytest.fixture
def place(tmp_path):
    return model_folder(tmp_path, REPO)


def fill(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)


def contents(folder):
    paths = [path for path in folder.rglob("*") if path.is_file() and path.name != ".pulled.json"]
    assert not any(path.is_symlink() for path in paths)
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def fail(*_):
    raise KeyError


@pytest.mark.parametrize("source", ["", "..", "../x", "a/..", "/etc", "a/b/c", "a//b", ".a/b", "a\\b", "a/b\n", "a/b:"])
def test_a_name_cannot_leave_the_repository(source):
    with pytest.raises(InvalidInputError, match=r"^source_model must be a Hub id"):
        model_folder(Path("models"), source)


def test_a_quantization_is_not_part_of_the_folder():
    assert model_folder(Path("models"), "a/b:Q4_0") == Path("models/a/b")


@pytest.mark.parametrize("files", [MODEL, IR], ids=["safetensors", "IR"])
def test_only_the_model_is_kept_and_only_once(hub, place, files):
    hub.files = files | {"pytorch_model.bin": b"no", "onnx/model.onnx": b"no", "graph.pbtxt": b"no"}
    assert pull(REPO, place) == place
    assert contents(place) == files
    assert (list(place.parent.iterdir()), list(hub.cache.iterdir())) == ([place], [])
    hub.paths.clear()
    assert pull(REPO, place, finish=fail) == place
    assert not hub.paths


def test_an_ir_repository_in_the_cache(hub):
    hub.files = IR
    snapshot = fetch(REPO)
    assert all((snapshot / name).read_bytes() == data for name, data in IR.items())
    hub.paths.clear()
    assert (fetch(REPO), hub.paths) == (snapshot, [])


def test_every_file_that_a_load_looks_for_is_fetched(hub, place, monkeypatch):
    fill(place, MODEL | {LAST: safetensors(b"last", "v")})
    sought, exists = set(), Path.exists
    with monkeypatch.context() as patch:
        patch.setattr(Path, "exists", lambda path, **options: sought.add(path) or exists(path, **options))
        read_folder(REPO, place)
    names = {path.relative_to(place).as_posix() for path in sought} - set(IR_FILES)
    assert "preprocessor_config.json" in names
    hub.files = dict.fromkeys(names, b"{}") | MODEL
    fetch(REPO)
    assert set(hub.downloads) == set(hub.files)


def test_a_file_that_a_later_release_needs_is_fetched_then(hub, monkeypatch):
    hub.files["new.json"] = b"{}"
    assert not (fetch(REPO) / "new.json").exists()
    monkeypatch.setattr(selection, "OPTIONAL_FILES", ("new.json",))
    assert (fetch(REPO) / "new.json").exists()
    assert hub.downloads[FIRST] == 1


@pytest.mark.parametrize("name", [f"{REPO}:b-f16.gguf", f"{REPO}:F16", f"hf.co/{REPO}/blob/main/b-f16.gguf"])
def test_an_adapter_in_gguf_is_chosen_by_its_name(hub, name):
    hub.files = {"a-q8_0.gguf": gguf(b"a"), "b-f16.gguf": gguf(b"b")}
    with pytest.raises(ModelLoadError, match=r"b-f16\.gguf: its general\.type is not adapter"):
        open_adapter(AdapterSource(name), Config("", {}))
    assert set(hub.downloads) == {"b-f16.gguf"}


def test_the_name_of_an_adapters_receipt_is_stable(hub):
    hub.files = {"adapter_model.safetensors": b"1", "adapter_config.json": b"2"}
    assert fetch_adapter(REPO).name == "adapter_model.safetensors"
    assert (hub.cache / "models--test--tiny/tokenmill/verified-+adapter.json").exists()


@pytest.mark.parametrize("files", [MODEL, IR, {"m.gguf": gguf(b"")}], ids=["safetensors", "IR", "GGUF"])
def test_a_model_from_elsewhere_counts(hub, place, files):
    fill(place, files | {"graph.pbtxt": b"node {}", "pirate.safetensors": safetensors(b"lora"), ".git/HEAD": b"x"})
    assert pull(REPO, place) == (place / "m.gguf" if "m.gguf" in files else place)
    assert not hub.paths


@pytest.mark.parametrize(
    "files",
    [
        {"notes.txt": b"mine"},
        MODEL | {LAST: MODEL[LAST][:-1]},
        {name: data for name, data in MODEL.items() if name != LAST},
        IR | {"openvino_model.bin": b"version https://git-lfs"},
    ],
    ids=["no model", "cut", "a shard short", "pointer"],
)
def test_other_things_are_only_replaced_on_request(hub, place, files):
    fill(place, files)
    with pytest.raises(ModelLoadError, match=r"holds no whole model .*`overwrite`"):
        pull(REPO, place)
    assert (contents(place), hub.paths) == (files, [])
    pull(REPO, place, overwrite=True)
    assert contents(place) == MODEL


def test_a_second_gguf_goes_beside_the_first(hub, place):
    hub.files = GGUFS
    assert pull(REPO, place, gguf_filename="m-Q4_0.gguf") == place / "m-Q4_0.gguf"
    fill(place, {"notes.txt": b"mine", "graph.pbtxt": b"old"})
    second = pull(f"{REPO}:q8_0", place, finish=lambda path: fill(path.parents[1], {"graph.pbtxt": b"new"}))
    assert second == place / min(SPLIT)
    assert contents(place) == SPLIT | {"m-Q4_0.gguf": gguf(b"4"), "notes.txt": b"mine", "graph.pbtxt": b"new"}
    hub.paths.clear()
    assert pull(REPO, place, gguf_filename=max(SPLIT), revision="main") == second
    assert pull(f"{REPO}:Q4_0", place, revision="main") == place / "m-Q4_0.gguf"
    assert pull(REPO, place) == second
    assert (hub.paths, list(place.parent.iterdir())) == ([], [place])


def test_an_mtp_head_comes_with_its_model_which_is_whole_without_it(hub, place):
    wanted = {"m-Q4_0.gguf": gguf(b"4"), "MTP/mtp-m-Q4_0.gguf": gguf(b"head")}
    hub.files = wanted | {"MTP/mtp-m-BF16.gguf": gguf(b"large")}
    pull(REPO, place)
    assert contents(place) == wanted
    (place / "MTP/mtp-m-Q4_0.gguf").unlink()
    hub.downloads.clear()
    assert pull(REPO, place) == place / "m-Q4_0.gguf"
    assert not hub.downloads


def test_a_gguf_that_cannot_be_meant(hub, place):
    hub.files = GGUFS
    with pytest.raises(ModelLoadError, match=r"no GGUF file named Q4_0\.gguf; name one of"):
        pull(REPO, place, gguf_filename="Q4_0.gguf")
    with pytest.raises(InvalidInputError, match="both choose a file"):
        pull(f"{REPO}:Q8_0", place, gguf_filename="m-Q4_0.gguf")
    fill(place, {"m-Q4_0.gguf": b"mine"})
    with pytest.raises(ModelLoadError, match="is damaged"):
        pull(REPO, place, gguf_filename="m-Q4_0.gguf")
    assert contents(place) == {"m-Q4_0.gguf": b"mine"}


def test_a_draft_does_not_pass_for_the_model(hub, place):
    hub.files = GGUFS
    pull(REPO, place, gguf_filename="m-Q4_0.gguf", finish=lambda path: pull(f"{REPO}:Q8_0", path.parent / "draft"))
    assert pull(REPO, place) == place / "m-Q4_0.gguf"
    assert pull(f"{REPO}:Q8_0", place) == place / min(SPLIT)


def test_finish_comes_before_the_model_is_visible(hub, place):
    def finish(staged):
        assert not place.exists()
        assert staged.relative_to(place.parent).parts[0].startswith(".")
        pull(REPO, staged / "draft")
        fill(staged, {"graph.pbtxt": b"node {}"})

    with pytest.raises(KeyError):
        pull(REPO, place, finish=lambda staged: (finish(staged), fill(staged, {"stale": b"x"}), fail()))
    assert not place.exists()
    hub.downloads.clear()
    pull(REPO, place, finish=finish)
    assert contents(place) == MODEL | {f"draft/{name}": MODEL[name] for name in MODEL} | {"graph.pbtxt": b"node {}"}
    assert not hub.downloads.total()


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_failed_overwrite_keeps_the_old_model(hub, place, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(staging, "exchange_paths", lambda *_: False)
    fill(place, IR)
    hub.faults[LAST] = lambda data: bytes(len(data))
    with pytest.raises(ModelLoadError, match="wrong SHA-256"):
        pull(REPO, place, overwrite=True)
    assert (pull(REPO, place), contents(place)) == (place, IR)
    hub.faults.clear()
    pull(REPO, place, overwrite=True)
    assert (contents(place), list(place.parent.iterdir())) == (MODEL, [place])
    assert (hub.downloads[FIRST], hub.downloads[LAST]) == (1, 2)


def test_an_old_model_that_was_moved_aside_comes_back(hub, place):
    fill(place.with_name(".tiny.pull") / "replaced", IR)
    assert (pull(REPO, place), contents(place), hub.paths) == (place, IR, [])


def test_an_old_model_left_by_an_exchange_is_not_taken_for_the_new(hub, place, monkeypatch):
    fill(place, IR | {"mine/notes.txt": b"old"})
    exchange = staging.exchange_paths
    with monkeypatch.context() as patch, pytest.raises(KeyError):  # noqa: PT012
        patch.setattr(staging, "exchange_paths", lambda *paths: (exchange(*paths), fail()))
        pull(REPO, place, overwrite=True)
    pull(REPO, place, overwrite=True)
    assert (contents(place), list(place.parent.iterdir())) == (MODEL, [place])


def test_pulls_at_once_download_once(hub, place):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: pull(REPO, place), range(4))) == [place] * 4
    assert (contents(place), list(place.parent.iterdir())) == (MODEL, [place])
    assert set(hub.downloads.values()) == {1}


def test_the_old_model_is_at_hand_during_an_overwrite(hub, place):
    fill(place, IR)

    def finish(_):
        other = threading.Thread(target=pull, args=(REPO, place), daemon=True)
        other.start()
        other.join(10)
        assert not other.is_alive()

    pull(REPO, place, overwrite=True, finish=finish)
    assert contents(place) == MODEL


def test_another_revision_is_not_passed_off_as_the_one_named(hub, place):
    pull(REPO, place, revision="v2")
    assert f"/api/models/{REPO}/revision/v2" in hub.paths
    assert pull(REPO, place, revision="v2") == pull(REPO, place, revision=COMMIT) == pull(REPO, place)
    with pytest.raises(ModelLoadError, match="not pulled at revision v3"):
        pull(REPO, place, revision="v3")


def test_a_linked_folder_stays_linked(hub, place, tmp_path):
    fill(tmp_path / "elsewhere", IR)
    place.parent.mkdir()
    place.symlink_to(tmp_path / "elsewhere")
    assert pull(REPO, place, overwrite=True) == place
    assert (place.is_symlink(), contents(tmp_path / "elsewhere")) == (True, MODEL)


@pytest.mark.parametrize("name", ["../../../out.gguf", "{root}/out.gguf", "a/../../../../out.gguf", "..\\out.gguf"])
def test_a_listed_name_cannot_leave_the_folder(hub, place, tmp_path, name):
    name = name.format(root=tmp_path)
    hub.files = {name: gguf(b"")}
    for gguf_filename in (None, name):
        with pytest.raises(ModelLoadError, match="has no"):
            pull(REPO, place, gguf_filename=gguf_filename)
    assert (list(tmp_path.iterdir()), hub.downloads.total()) == ([], 0)


def test_a_shard_that_the_hub_lacks(hub, place):
    del hub.files[LAST]
    with pytest.raises(ModelLoadError, match=f"lacks its file {LAST}"):
        pull(REPO, place)


def test_a_full_disk(hub, place, monkeypatch):
    def finish(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        full = shutil.disk_usage(hub.cache)._replace(free=1)
        patch.setattr(shutil, "disk_usage", lambda _: full)
        with pytest.raises(ModelLoadError, match=r"no room in .*config.json needs 2 bytes.*free some space"):
            pull(REPO, place)
    with pytest.raises(ModelLoadError, match=r"no room in .*No space left"):
        pull(REPO, place, finish=finish)
    assert not place.exists()


def test_a_repository_that_cannot_be_written(hub, place):
    place.parent.touch()
    with pytest.raises(ModelLoadError, match=r"tiny cannot be written \(Not a directory\)"):
        pull(REPO, place)
