"""Which mmproj file a GGUF model gets: in a folder, from the Hub, and in Ollama's store."""

import json

import pytest

from tests.support.disk import use_own_disk
from tests.support.gguf_files import rewrite
from tests.support.mmproj import MESSAGES, RECORDED, copy_recorded
from tests.support.mock_hub import REPO, MockHub
from tests.support.ollama_store import add_to_store
from tokenmill import LLM, InvalidInputError, SamplingParams
from tokenmill.checkpoint.gguf.pairing import mmproj_names
from tokenmill.checkpoint.hub.repository import pull
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.cli.main import main
from tokenmill.options import Options

MODEL, MMPROJ = ((RECORDED / name).read_bytes() for name in ("gemma3.gguf", "mmproj-gemma3.gguf"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = MockHub(tmp_path)
    # The Hub's cache keeps equal contents once, so each file ends in bytes of its own.
    hub.files = {f"m-{tag}.gguf": MODEL + tag.encode() for tag in ("Q4_K_M", "Q8_0")}
    hub.files |= {f"mmproj-{tag}.gguf": MMPROJ + tag.encode() for tag in ("F16", "F32")}
    use_own_disk(monkeypatch, tmp_path / "cache")
    hub.use_in_process(monkeypatch, tmp_path / "hub")
    yield hub
    hub.stop()


@pytest.fixture
def listed(capsys):
    def listed(*flags):
        capsys.readouterr()
        assert main(["list", "--json", *map(str, flags)]) == 0
        return {entry["name"]: entry["files_bytes"] for entry in json.loads(capsys.readouterr().out)}

    return listed


def mmproj_of(model, **options):
    path = open_checkpoint(model, Options(**options)).mmproj
    return path and path.name


def answer(model, **options):
    with LLM(model, **options) as llm:
        return llm.chat(MESSAGES, SamplingParams(temperature=0, max_tokens=3, logprobs=1))[0].outputs


@pytest.mark.parametrize(
    ("model", "others", "expected"),
    [
        ("a-UD-Q4_K_XL", "a-Q8_0 mmproj-F32 mmproj-F16 mmproj-BF16", "mmproj-BF16 mmproj-F16 mmproj-F32"),
        ("a-2B-Q8_0", "mmproj-a-2B-Q8_0 a-2B.mmproj-f16", "a-2B.mmproj-f16 mmproj-a-2B-Q8_0"),
        (
            "Qwen3VL-2B-Q4_0",
            "b-Q4_0 mmproj-Qwen3-VL-2B-F16 mmproj-model-f16",
            "mmproj-Qwen3-VL-2B-F16 mmproj-model-f16?",
        ),
        ("Qwen3.5-2B-Q8_0", "mmproj-Qwen3.5-35B-A3B-F16", ""),
        ("tuned-27B-Q8_0", "mmproj-gemma-3-27b-it-f16", "mmproj-gemma-3-27b-it-f16"),
        ("a-2B-Base-Q8_0", "a-2B-Q8_0 mmproj-a-2B-F16", ""),
        ("a-Q8_0", "b-it-Q8_0 mmproj-b-F16 ._mmproj-a-F16 c/mmproj-a-F16", ""),
        ("Q8_0/a-Q8_0-00001-of-00002", "a-Q4_0 mmproj-F16", "mmproj-F16"),
        ("a-Q8_0/a-Q8_0-00001-of-00002", "mmproj/mmproj-a-F16", "mmproj/mmproj-a-F16"),
    ],
)
def test_the_choice_by_names(model, others, expected):
    """A question mark follows a file about which only its keys can decide."""
    chosen = mmproj_names(f"{model}.gguf", [f"{name}.gguf" for name in (model, *others.split())])
    assert [name.removesuffix(".gguf") + "?" * (not is_sure) for name, is_sure in chosen.items()] == expected.split()


def test_a_folder_of_many_models_and_an_mmproj_that_names_none(tmp_path, listed, caplog):
    copy_recorded(tmp_path, "gemma3", "seeing-Q8_0.gguf", "mmproj-F16.gguf")
    copy_recorded(tmp_path, "gemma3", "seeing-Q4_0.gguf", None)
    copy_recorded(tmp_path, "idefics3", "other.gguf", None)
    twin = rewrite(RECORDED / "gemma3.gguf", tmp_path / "twin.gguf", lambda keys, _: keys.update({"general.name": "T"}))
    chosen = {path.stem: mmproj_of(path) for path in tmp_path.glob("[!m]*")}
    assert chosen == dict.fromkeys(("seeing-Q8_0", "seeing-Q4_0"), "mmproj-F16.gguf") | {"other": None, "twin": None}
    assert answer(twin, mmproj=tmp_path / "mmproj-F16.gguf")[0].token_ids == answer(tmp_path)[0].token_ids
    assert not caplog.text
    with pytest.raises(InvalidInputError, match=r"mmproj cannot be used: absent\.gguf is missing"):
        LLM(twin, mmproj="absent.gguf")

    sizes = listed("--models-dir", tmp_path)
    assert (sizes["seeing-Q8_0"], sizes["twin"]) == (len(MODEL + MMPROJ), twin.stat().st_size)
    assert "mmproj-F16" not in sizes
    for name, stays in (("twin", True), ("seeing-Q8_0", True), ("seeing-Q4_0", False)):
        assert main(["rm", name, "--models-dir", str(tmp_path)]) == 0
        assert (tmp_path / "mmproj-F16.gguf").exists() == stays


def test_rm_leaves_an_mmproj_that_is_another_models_or_behind_a_link(tmp_path):
    folder, elsewhere = tmp_path / "models", tmp_path / "elsewhere"
    for place in (folder, elsewhere):
        place.mkdir()
    unknown = dict.fromkeys(("clip.projector_type", "clip.vision.projector_type"), "pixtral")
    foreign = rewrite(
        RECORDED / "mmproj-gemma3.gguf", folder / "mmproj-pixtral.gguf", lambda keys, _: keys.update(unknown)
    )
    (elsewhere / "mmproj-F16.gguf").write_bytes(MMPROJ)
    for has_link in (False, True):
        if has_link:
            (folder / "mmproj").symlink_to(elsewhere)
        (folder / "seeing.gguf").write_bytes(MODEL)
        assert main(["rm", "seeing", "--models-dir", str(folder)]) == 0
        assert not (folder / "seeing.gguf").exists()
        assert foreign.exists()
        assert (elsewhere / "mmproj-F16.gguf").exists()


def test_none_is_downloaded_for_a_family_that_reads_no_images(hub):
    hub.files["m-Q4_K_M.gguf"] = (RECORDED.parent / "gguf/lfm2.gguf").read_bytes()
    assert mmproj_of(REPO) is mmproj_of(REPO) is None
    assert set(+hub.downloads) == {"m-Q4_K_M.gguf"}


def test_the_next_file_is_used_if_the_best_is_broken_and_none_if_images_are_off(tmp_path):
    model = copy_recorded(tmp_path, "gemma3", mmproj="mmproj-Q8_0.gguf")
    (tmp_path / "mmproj-F16.gguf").write_bytes(MMPROJ[:-100])
    assert mmproj_of(model) == "mmproj-Q8_0.gguf"
    for options in ({"language_model_only": True}, {"pipeline_type": "LM_CB"}, {"limit_mm_per_prompt": {"image": 0}}):
        assert not mmproj_of(model, **options)


def test_it_is_downloaded_counted_and_removed_with_its_models(hub, listed):
    assert answer(REPO) == answer(RECORDED / "gemma3.gguf")
    assert main(["pull", f"{REPO}:Q8_0"]) == 0
    assert +hub.downloads == dict.fromkeys(("m-Q4_K_M.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf"), 1)
    hub.paths.clear()
    assert mmproj_of(REPO) == mmproj_of("tiny:Q8_0") == "mmproj-F16.gguf"
    assert not hub.paths
    assert listed() == {f"{REPO}:{tag}": len(MODEL + MMPROJ) + len(f"{tag}F16") for tag in ("Q4_K_M", "Q8_0")}
    assert main(["rm", "tiny:Q4_K_M"]) == 0
    assert (mmproj_of("tiny:Q8_0"), hub.paths) == ("mmproj-F16.gguf", [])
    assert main(["rm", "tiny:Q8_0"]) == 0
    assert not list(hub.cache.rglob("*.gguf"))


def test_it_is_downloaded_only_once_it_is_wanted(hub, caplog):
    assert not mmproj_of(REPO, language_model_only=True)
    assert mmproj_of(REPO, mmproj=f"{REPO}:mmproj-F32.gguf") == "mmproj-F32.gguf"
    assert set(+hub.downloads) == {"m-Q4_K_M.gguf", "mmproj-F32.gguf"}
    hub.faults["mmproj-F16.gguf"] = lambda data: data[::-1]
    assert mmproj_of(REPO) == "mmproj-F32.gguf"
    assert "mmproj-F16.gguf is left out" in caplog.text
    hub.faults.clear()
    assert mmproj_of(REPO) == "mmproj-F16.gguf"


def test_a_damaged_copy_in_the_cache_is_not_used_and_is_replaced(hub):
    path = open_checkpoint(REPO).mmproj
    path.write_bytes(MMPROJ + b"BAD")
    assert "wrong SHA-256" in open_checkpoint("tiny").mmproj_problem
    assert open_checkpoint(REPO).mmproj.read_bytes() == MMPROJ + b"F16"


def test_a_pull_into_a_plain_folder(hub, tmp_path):
    for tag in ("Q4_K_M", "Q8_0"):
        assert mmproj_of(pull(f"{REPO}:{tag}", tmp_path / "plain")) == "mmproj-F16.gguf"


def test_ollama_s_projector_layer(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))
    add_to_store(tmp_path, "registry.ollama.ai/library/seeing/latest", model=MODEL, projector=MMPROJ)
    add_to_store(tmp_path, "registry.ollama.ai/library/plain/latest", model=MODEL)
    assert answer("seeing") == answer(RECORDED / "gemma3.gguf")
    assert not mmproj_of("plain")
