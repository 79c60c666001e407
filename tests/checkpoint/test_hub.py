import json
import os
import shutil
import socket

import pytest

from tests.support.checkpoints import save_random_llama
from tests.support.commands import tokenmill
from tests.support.gguf_files import write_gguf
from tests.support.mock_hub import REPO, MockHub
from tests.support.vision import noise, save_vision_model

FIRST, LAST = "model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return save_random_llama(tmp_path_factory.mktemp("sharded"), max_shard_size="7MB")


@pytest.fixture
def hub(sharded, tmp_path):
    hub = MockHub(sharded)
    hub.files["pytorch_model.bin"] = b"never fetched"
    environment = {
        "HF_ENDPOINT": hub.url,
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HOME": str(tmp_path),
        "HF_TOKEN": "",
    }

    def run(model=REPO, *flags, env=None):
        return tokenmill("run", model, "--prompt", "Hi", *flags, env=environment | (env or {}))

    hub.run = run
    yield hub
    hub.stop()


def test_a_cached_model_starts_without_the_network(hub, sharded, tmp_path):
    first = hub.run()
    assert first.stdout == hub.run(sharded).stdout != ""
    assert set(hub.downloads) == set(hub.files) - {"pytorch_model.bin"}
    requests = len(hub.paths)
    assert hub.run().stdout == first.stdout
    assert len(hub.paths) == requests

    hub.stop()
    shutil.rmtree(tmp_path / "models--test--tiny/tokenmill")  # as if another program had filled the cache
    assert hub.run().stdout == first.stdout


def test_a_model_that_was_downloaded_under_a_weight_format_starts_without_the_network(hub):
    assert hub.run(f"{REPO}:int8").returncode == 0
    hub.paths.clear()
    assert [hub.run(name).returncode for name in (f"{REPO}:int8", REPO)] == [0, 0]
    assert not hub.paths


def test_a_vision_model_sees_after_its_first_download(hub, tmp_path):
    folder, image = save_vision_model(tmp_path / "vision", "idefics3"), tmp_path / "image.png"
    hub.files = {path.name: path.read_bytes() for path in folder.iterdir()}
    noise(40, 30).save(image)
    fetched, local = (hub.run(model, "--image", image, "--max-tokens", "8") for model in (REPO, folder))
    assert (fetched.returncode, fetched.stdout) == (0, local.stdout)


def test_a_revision_into_a_folder_of_ones_own(hub, tmp_path):
    flags = ["--download-dir", tmp_path / "own", "--revision"]
    assert hub.run(REPO, *flags, "v2").returncode == 0
    assert f"/{REPO}/resolve/v2/config.json" in hub.paths
    assert [path.parent.name for path in tmp_path.rglob("models--*") if ".locks" not in path.parts] == ["own"]
    assert "has no revision absent" in hub.run(REPO, *flags, "absent").stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda data: data[: len(data) * 2 // 5], "could not be downloaded"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "wrong SHA-256"),
    ],
    ids=["cut", "one wrong byte"],
)
def test_only_the_damaged_file_is_fetched_again(hub, fault, message):
    hub.faults[LAST] = fault
    failed = hub.run()
    assert (failed.returncode, failed.stdout) == (1, "")
    assert message in failed.stderr.splitlines()[-1]
    hub.faults.clear()
    assert hub.run().returncode == 0
    assert hub.downloads[FIRST] == hub.downloads["tokenizer.json"] == 1 < hub.downloads[LAST]


def test_part_of_a_model_never_counts_as_one(hub):
    hub.faults[LAST] = lambda data: bytes(len(data))
    hub.run()
    hub.stop()
    offline = hub.run()
    assert offline.returncode == 1
    assert "could not be downloaded" in offline.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"architectures": ["T5Model"]}, "'T5Model' is not supported"),
        ({"quantization_config": {"load_in_4bit": True}}, "bitsandbytes"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_come(hub, change, message):
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    assert message in hub.run().stderr
    assert hub.downloads.keys().isdisjoint((FIRST, LAST))


def test_an_unknown_name(hub):
    failed = hub.run("test/absent")
    assert failed.returncode == 1
    assert "not a folder or a model on the Hub" in failed.stderr


def test_a_quantization_fetches_only_its_own_files(hub, tiny, tmp_path):
    write_gguf(tiny, tmp_path / "tiny-F16.gguf", "F16", split_max_tensors=12)
    parts = {path.name: path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.files = parts | {"tiny-BF16.gguf": b"never fetched"}
    assert "no GGUF file named Q4_0; name one of tiny-BF16.gguf, tiny-F16" in hub.run(f"{REPO}:Q4_0").stderr
    first = hub.run(f"{REPO}:f16")
    assert (first.returncode, set(hub.downloads), len(parts)) == (0, set(parts), 2)
    hub.stop()
    assert hub.run(f"{REPO}:F16").stdout == first.stdout


def test_weights_that_come_through_xet_are_checked_too(hub, sharded):
    hub.xet_files, hub.faults[LAST] = {FIRST, LAST}, lambda data: data[:-1] + bytes([data[-1] ^ 1])
    through_xet = {"HF_HUB_DISABLE_XET": "0"}
    assert f"{LAST} has the wrong SHA-256" in hub.run(env=through_xet).stderr
    hub.faults.clear()
    assert hub.run(env=through_xet).stdout == hub.run(sharded).stdout != ""
    assert hub.downloads[FIRST] == hub.downloads[LAST] == 0


def test_a_failure_of_xet_is_one_line_that_names_the_way_around_it(hub):
    hub.xet_files, hub.xet_is_down = {LAST}, True
    failed = hub.run(env={"HF_HUB_DISABLE_XET": "0"})
    assert any(path.startswith("/cas/") for path in hub.paths)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False)
    assert "set HF_HUB_DISABLE_XET=1" in failed.stderr.splitlines()[-1]
    assert hub.run(env={"HF_HUB_DISABLE_XET": "1"}).returncode == 0


@pytest.mark.parametrize("scheme", ["socks5", "socks"])
def test_a_proxy_that_cannot_be_used_is_named(hub, scheme):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"{scheme}://user:secret@127.0.0.1:{closed.getsockname()[1]}"
        unset = {name: "" for name in os.environ if name.lower().endswith("_proxy")}
        failed = hub.run(env=unset | {"ALL_PROXY": proxy})
    assert (failed.returncode, "Traceback" in failed.stderr, "secret" in failed.stderr) == (1, False, False)
    assert "the proxy in ALL_PROXY" in failed.stderr.splitlines()[-1]
