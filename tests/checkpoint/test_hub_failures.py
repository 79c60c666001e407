"""A Hub that fails, and a cache that is shared with other tools."""

import hashlib
import json
import struct
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.checkpoint.test_repository import FIRST, GGUFS, LAST, MODEL, SPLIT
from tests.support.mock_hub import LISTING, REPO, MockHub
from tokenmill import ModelLoadError
from tokenmill.checkpoint.hub import checksums, download, failures
from tokenmill.checkpoint.hub.cache import fetch
from tokenmill.checkpoint.hub.repository import pull
from tokenmill.cli.main import main


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    hub = MockHub(tmp_path_factory.mktemp("empty"))
    hub.files = dict(MODEL)
    hub.use_in_process(monkeypatch, tmp_path_factory.mktemp("hub"))
    hub.waits = []
    monkeypatch.setattr(failures, "sleep", hub.waits.append)
    yield hub
    hub.stop()


def fill_as_another_tool(hub):
    paths = [Path(hf_hub_download(REPO, name)) for name in hub.files]
    return paths[0].parent


def test_a_busy_hub_is_asked_again(hub):
    hub.errors = {LISTING: [(429, {"Retry-After": "7"}), (503, {})], LAST: [(502, {})]}
    assert (fetch(REPO) / LAST).read_bytes() == MODEL[LAST]
    assert hub.waits == [7, 2, 1]


BAD_TOKEN = {"X-Error-Message": "Invalid credentials in Authorization header"}


@pytest.mark.parametrize(
    ("token", "status", "headers", "message"),
    [
        ("test", 401, BAD_TOKEN, r"refused the token \(401: Invalid credentials.*HF_TOKEN"),
        ("test", 401, {"X-Error-Message": "The token is expired"}, "refused the token.*expired"),
        ("test", 401, {"X-Error-Code": "GatedRepo"}, "is gated, and the Hub refused the token"),
        ("test", 403, {"X-Error-Code": "GatedRepo"}, "the token gives no access; accept its terms"),
        ("test", 403, {"X-Error-Message": "No permission"}, "403: No permission.*what HF_TOKEN may read"),
        ("test", 404, {"X-Error-Code": "RepoNotFound"}, "check the name"),
        ("", 401, {}, "check the name, or set HF_TOKEN if private"),
        ("", 429, {}, "rate limit.*set HF_TOKEN for a higher limit"),
        ("", 429, {"Retry-After": "86400"}, "rate limit"),
        ("", 500, {}, r"answered 500\); retry later"),
        ("", 200, {}, "could not be downloaded"),
    ],
)
def test_each_refusal_has_its_own_cause(hub, monkeypatch, token, status, headers, message):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", not token)
    hub.errors[LISTING] = [(status, headers)] * 9
    with pytest.raises(ModelLoadError, match=message) as caught:
        fetch(REPO)
    assert "\n" not in str(caught.value)
    assert hub.waits == ([1, 2, 4, 8] if status in (429, 500) and not headers else [])


def test_offline_mode_is_named(hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ModelLoadError, match="HF_HUB_OFFLINE is set"):
        fetch(REPO)


def test_a_repository_in_gits_sha256_format(hub, tmp_path):
    hub.commit = "c0ffee" + "0" * 58
    hub.etag_of = lambda data: hashlib.sha256(b"blob %d\0" % len(data) + data).hexdigest()
    for folder in (fetch(REPO), pull(REPO, tmp_path / "plain")):
        assert {name: (folder / name).read_bytes() for name in MODEL} == MODEL
    hub.faults["config.json"] = lambda data: bytes(len(data))
    with pytest.raises(ModelLoadError, match="wrong SHA-256"):
        pull(REPO, tmp_path / "damaged")


def test_another_tools_files_are_hashed_once_and_never_waited_for(hub, monkeypatch):
    snapshot, hashed, digest = fill_as_another_tool(hub), [], checksums._digest
    monkeypatch.setattr(checksums, "_digest", lambda path, header: hashed.append(path.name) or digest(path, header))
    before = set(hub.cache.rglob("*"))
    hub.errors[LISTING] = [(503, {})] * 2
    assert fetch(REPO) == fetch(REPO) == snapshot
    assert (set(hub.cache.rglob("*")), hub.waits) == (before, [])
    assert fetch(REPO) == snapshot
    assert hashed.count(FIRST) == hub.downloads[FIRST] == 1


def test_another_tools_damaged_file_is_kept_until_it_can_be_replaced(hub):
    path = fill_as_another_tool(hub) / LAST
    hub.errors[LISTING] = [(503, {})] * 2
    fetch(REPO)
    path.write_bytes(damaged := MODEL[LAST][:-1] + b"?!")
    with pytest.raises(ModelLoadError, match=f"{LAST} has the wrong SHA-256, and {REPO} could not be downloaded"):
        fetch(REPO)
    assert path.read_bytes() == damaged
    assert (fetch(REPO) / LAST).read_bytes() == MODEL[LAST]


def test_a_file_that_was_cut_in_the_cache_comes_again_from_the_same_commit(hub):
    (fetch(REPO) / LAST).write_bytes(MODEL[LAST][:-1])
    assert (fetch(REPO) / LAST).read_bytes() == MODEL[LAST]
    assert f"/api/models/{REPO}/revision/{hub.commit}" in hub.paths
    assert hub.downloads[FIRST] == 1


def test_a_link_or_a_default_tag_in_the_cache(hub):
    hub.files = GGUFS
    first = fetch(f"hf.co/{REPO}:latest")
    assert (first.name, set(hub.downloads)) == (min(SPLIT).removeprefix("big/"), set(SPLIT))
    assert fetch(f"https://huggingface.co/{REPO}/blob/main/{max(SPLIT)}") == first
    hub.paths.clear()
    assert (fetch(REPO), fetch(f"hf.co/{REPO}/resolve/main/{max(SPLIT)}"), hub.paths) == (first, first, [])


@pytest.mark.parametrize("place", ["--download-dir", "--repository"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["T5Model"]}, "'T5Model' is not supported"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
        ({"rope_scaling": {"rope_type": "later"}}, "rope_type must be one of"),
    ],
)
def test_pull_refuses_a_model_that_cannot_run_before_its_weights(hub, tmp_path, capsys, place, change, message):
    hub.files["config.json"] = json.dumps({"model_type": "llama"} | change).encode()
    assert main(["pull", REPO, place, str(tmp_path)]) == 1
    assert message in capsys.readouterr().err
    assert hub.downloads.keys().isdisjoint((FIRST, LAST))


def test_pull_refuses_a_tokenizer_that_cannot_be_read_before_the_weights(hub, capsys):
    hub.files |= {"config.json": b'{"model_type": "llama"}', "tokenizer.model": b"something else"}
    del hub.files["tokenizer.json"]
    assert main(["pull", REPO]) == 1
    assert "tokenizer.model is not" in capsys.readouterr().err
    assert hub.downloads.keys().isdisjoint((FIRST, LAST))


@pytest.mark.parametrize("is_large", [True, False])
def test_pull_refuses_a_gguf_model_that_cannot_run(hub, capsys, monkeypatch, is_large):
    def string(text):
        return struct.pack("<Q", len(text)) + text

    monkeypatch.setattr(download, "_PREVIEWED_ABOVE_BYTES", 0 if is_large else 2**30)
    keys = {b"general.architecture": b"mamba", b"tokenizer.chat_template": bytes(2**17)}
    header = b"".join(string(key) + struct.pack("<I", 8) + string(value) for key, value in keys.items())
    hub.files = {"m.gguf": b"GGUF" + struct.pack("<IQQ", 3, 0, len(keys)) + header}
    assert main(["pull", REPO]) == 1
    assert "general.architecture must be one of" in capsys.readouterr().err
    assert bool(list(hub.cache.rglob("m.gguf"))) != is_large
