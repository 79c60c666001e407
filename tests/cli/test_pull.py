import os
import subprocess
import threading
from pathlib import Path

import pytest

from tests.support.commands import COMMAND, tokenmill
from tests.support.mock_hub import REPO, MockHub
from tokenmill.cli import pull

WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(tiny, tmp_path):
    hub = MockHub(tiny)
    home = tmp_path / "home"
    hub.env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(home / "hub"), "HF_HOME": str(home), "HF_TOKEN": ""}
    yield hub
    hub.stop()


def test_a_pulled_model_starts_without_the_network(hub, tmp_path):
    flags = ["--revision", "v2", "--download-dir", tmp_path / "own"]
    done = tokenmill("pull", "--model", REPO, *flags, env=hub.env)
    assert Path(done.stdout.strip()).parent == tmp_path / "own/models--test--tiny/snapshots"
    hub.paths.clear()
    assert tokenmill("run", REPO, "--prompt", "Hi", *flags, env=hub.env).returncode == 0
    assert not hub.paths


def test_a_killed_pull_goes_on_where_it_was(hub, tmp_path):
    arguments = ["pull", REPO, "--repository", str(tmp_path / "models")]
    folder = tmp_path / "models" / REPO
    reached, killed = threading.Event(), threading.Event()
    hub.faults[WEIGHTS] = lambda data: (reached.set(), killed.wait(60), data)[-1]
    with subprocess.Popen([*COMMAND, *arguments], env=os.environ | hub.env, stderr=subprocess.DEVNULL) as process:
        reached.wait(60)
        process.kill()
    killed.set()
    assert [path.name for path in folder.parent.iterdir()] == [".tiny.pull"]

    done = tokenmill(*arguments, env=hub.env)
    assert (done.returncode, done.stdout) == (0, f"{folder}\n")
    assert [line.partition(" (")[0] for line in done.stderr.splitlines()] == [
        f"tokenmill: downloading {REPO}",
        f"tokenmill: downloading {WEIGHTS}",
    ]
    assert hub.downloads == dict.fromkeys(hub.files, 1) | {WEIGHTS: 2}
    assert {path.name: path.read_bytes() for path in folder.glob("[!.]*")} == hub.files
    assert list(folder.parent.iterdir()) == [folder]

    (folder / "notes.txt").touch()
    assert tokenmill(*arguments, "--overwrite", env=hub.env).stdout == done.stdout
    assert not (folder / "notes.txt").exists()


def test_a_gated_model_needs_the_token(hub, tmp_path):
    hub.token = "made-up"
    arguments = ["pull", REPO, "--repository", tmp_path / "models"]
    failed = tokenmill(*arguments, env=hub.env)
    assert (failed.returncode, failed.stdout) == (1, "")
    assert failed.stderr.endswith(f"tokenmill: {REPO} is gated; accept its terms on the Hub, then set HF_TOKEN\n")
    assert tokenmill(*arguments, env=hub.env | {"HF_TOKEN": hub.token}).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "a model is required"),
        ([REPO, "--threads", "2"], "unknown argument '--threads'"),
        ([REPO, "--model", REPO], f"unknown argument '{REPO}'"),
        (["../up", "--repository", "models"], "not a Hub id"),
        ([REPO, "--overwrite"], "--overwrite needs --repository"),
        ([REPO, "--repository", ""], "--repository is empty"),
        ([REPO, "--repository", "a", "--download-dir", "b"], "not allowed with"),
    ],
)
def test_usage_errors(arguments, message, capsys, monkeypatch):
    for module in ("cache", "repository"):
        monkeypatch.delattr(f"tokenmill.checkpoint.hub.{module}.download")
    with pytest.raises(SystemExit, match="2"):
        pull.main(arguments)
    line = capsys.readouterr().err.splitlines()[0]
    assert line.startswith("tokenmill: ")
    assert message in line
