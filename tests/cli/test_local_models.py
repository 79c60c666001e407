"""`list` and `rm`, and the names by which every command finds a local model."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import copy, edit_json
from tests.support.disk import flush, use_own_disk
from tests.support.gguf_files import write_gguf
from tests.support.mock_hub import REPO, MockHub
from tests.support.ollama_store import add_to_store, contents
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.checkpoint.hub.cache import fetch
from tokenmill.checkpoint.local.names import UnknownModelError, did_you_mean, match_name
from tokenmill.cli.main import main

NAMES = ["org/Small-1B", "org/Large-GGUF:Q4_K_M", "org/Large-GGUF:Q8_0", "a/twin", "b/twin", "llama:3b", "qwen:latest"]


@pytest.fixture
def hub(folder, tmp_path, monkeypatch):
    use_own_disk(monkeypatch, tmp_path / "cache")
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    hub = MockHub(folder)
    hub.use_in_process(monkeypatch, tmp_path / "hub")
    yield hub
    hub.stop()


@pytest.fixture
def run(capsys):
    def run(*arguments, code=0):
        assert main(list(map(str, arguments))) == code
        out, err = capsys.readouterr()
        return {entry["name"]: entry for entry in json.loads(out)} if "--json" in arguments else out + err

    return run


def use(model, **options):
    with LLM(model, prefix_cache_disk=2**30, **options) as llm:
        llm.generate({"prompt_token_ids": list(range(400))}, SamplingParams(max_tokens=1))
        flush(llm)
        return llm._model.engine.backend.describe()


def cached_bytes(tmp_path):
    return sum(path.stat().st_size for pattern in ("*.bin", "*.kv") for path in (tmp_path / "cache").rglob(pattern))


def test_list_counts_all_of_a_model_s_disk_and_rm_frees_it(hub, run, tmp_path):
    assert "no models yet" in run("list")
    assert "weights stored" in use(REPO)
    assert "weights int4" in use("TINY:int4")
    [entry] = run("list", "--json").values()
    assert (entry["name"], entry["task"], entry["format"]) == (REPO, "generate", "safetensors")
    assert min(entry["packed_weights_bytes"], entry["prefixes_bytes"]) > 0
    assert entry["disk_bytes"] - entry["files_bytes"] == cached_bytes(tmp_path)
    assert run("list").splitlines()[1].split()[:4] == [REPO, "generate", "safetensors", "BF16"]
    assert f"did you mean {REPO}?" in run("rm", "tinyy", code=1)
    assert "only a format" in run("rm", "tiny:int4", code=1)
    assert "removed" in run("rm", "Tiny")
    assert (cached_bytes(tmp_path), list((tmp_path / "hub").glob("models--*"))) == (0, [])


def test_rm_takes_one_gguf_model_of_a_repository(hub, folder, run, tmp_path):
    hub.files = {
        f"tiny-{kind}.gguf": write_gguf(folder, tmp_path / "m.gguf", kind).read_bytes() for kind in ("F16", "F32")
    }
    kept, _ = fetch(f"{REPO}:F32"), fetch(REPO)
    assert run("list", "--json").keys() == {f"{REPO}:F16", f"{REPO}:F32"}
    assert "fits several models" in run("rm", "tiny", code=1)
    run("rm", "tiny:f16")
    assert (run("list", "--json").keys(), kept.exists()) == ({f"{REPO}:F32"}, True)
    assert len(list(kept.parents[2].glob("blobs/*"))) == 1


def test_rm_spares_a_model_that_only_an_older_commit_has(hub, folder, run, tmp_path):
    hub.files = {"tiny-F32.gguf": write_gguf(folder, tmp_path / "m.gguf").read_bytes()}
    older = fetch(REPO).parents[1] / ("0" * 40) / "tiny-F16.gguf"
    older.parent.mkdir()
    write_gguf(folder, older, "F16")
    add_to_store(tmp_path / "ollama", f"hf.co/{REPO}/F32", model=hub.files["tiny-F32.gguf"])
    assert "fits several models" in run("rm", f"hf.co/{REPO}:f32", code=1)
    run("rm", f"{REPO}:F32")
    assert [path.name for path in (tmp_path / "hub").rglob("*.gguf")] == [older.name]


def test_rm_touches_nothing_that_is_not_the_model_s(hub, folder, run, tmp_path):
    root, gguf = tmp_path / "models", write_gguf(folder, tmp_path / "m.gguf")
    original, twin = copy(folder, root / "own"), copy(folder, root / "twin")
    (original / "notes.txt").write_text("mine")
    (root / "link").symlink_to(folder)
    add_to_store(tmp_path / "ollama", "registry.ollama.ai/someone/small/latest", model=gguf.read_bytes())
    for model in (original, twin, "small"):
        use(model)
    before = {place: contents(place) for place in (twin, folder, tmp_path / "ollama")}
    packed = run("list", "--json", "--models-dir", root)["twin"]["packed_weights_bytes"]
    assert "`ollama rm` deletes them" in run("rm", "own", "link", "small", "--models-dir", root)
    assert {place: contents(place) for place in before} == before
    assert (list(original.iterdir()), (root / "link").is_symlink()) == ([original / "notes.txt"], False)
    left = {name: entry["packed_weights_bytes"] for name, entry in run("list", "--json", "--models-dir", root).items()}
    assert left == {"twin": packed, "someone/small:latest": 0}


def test_a_typo_gets_a_question_and_no_download(hub):
    fetch(REPO)
    hub.paths.clear()
    with pytest.raises(ModelLoadError, match=f"did you mean {REPO}"):
        LLM("tinny")
    assert hub.paths == []
    with pytest.raises(ModelLoadError, match=f"did you mean {REPO}"):
        LLM(REPO + "y")
    assert not [path for path in hub.paths if "/resolve/" in path]


def test_a_weight_format_in_a_name_that_is_yet_to_be_downloaded(hub, folder):
    assert "weights int8" in use(f"{REPO}:int8", weight_format="int4")
    assert "weights int4" in use(f"{folder}:INT4")
    assert max(hub.downloads.values()) == 1


def test_what_cannot_run_is_listed_only_when_asked_for(hub, folder, run, tmp_path):
    edit_json(copy(folder, tmp_path / "models/odd") / "config.json", architectures=["Odd"], model_type="odd")
    for content in ("", "[]", '{"layers": [{"mediaType": "model", "digest": "sha256:../../x"}]}', '{"layers": 1}'):
        add_to_store(tmp_path / "ollama", f"a/b/c/{len(content)}").write_text(content)
    assert "1 more cannot run" in run("list", "--models-dir", tmp_path / "models")
    assert (
        "'Odd' is not supported"
        in run("list", "--all", "--json", "--models-dir", tmp_path / "models")["odd"]["problem"]
    )
    assert "--models-dir is" in run("list", "--models-dir", tmp_path / "none", code=1)


@pytest.mark.parametrize(
    ("asked", "meant"),
    [
        ("small-1b", "org/Small-1B"),
        ("hf.co/ORG/small-1b:latest", "org/Small-1B"),
        ("large-gguf:q8_0", "org/Large-GGUF:Q8_0"),
        ("registry.ollama.ai/library/llama:3b", "llama:3b"),
        ("llama", "llama:3b"),
        ("qwen", "qwen:latest"),
        ("llama:1b", None),
        ("1B", None),
        ("other/Small-1B", None),
    ],
)
def test_what_a_name_means(asked, meant):
    assert match_name(asked, NAMES) == meant


@given(st.text("abilmnostw/:-1GB", max_size=12) | st.text())
def test_any_text_means_a_listed_name_or_none(asked):
    with suppress(UnknownModelError):
        assert match_name(asked, NAMES) in (None, *NAMES)
    assert did_you_mean(asked, NAMES) in ("", *(f"did you mean {name}?" for name in NAMES))
