"""Opens the model repository, graphs, config and weight cache that the last release wrote."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.support.mock_hub import COMMIT, REPO, MockHub
from tests.support.record_release import CASES, ISA, PROMPT, RECORDED
from tests.support.serving import answer, refusal
from tokenmill import LLM, SamplingParams
from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.cli.main import main
from tokenmill.compat.ovms.server_config import read_config

RESULTS = json.loads((RECORDED / "cases.json").read_text())
# With quantized weights, activations round differently now, which moves a logprob by about 0.1.
TOLERANCES = {"stored": 0.002, "int8": 0.25, "int4": 0.25, "gguf": 0.25}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Works in a copy of what the release left, and gives its weight cache."""
    shutil.copytree(RECORDED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TOKENMILL_ISA", ISA)
    return WeightCache()


def score(case):
    """Returns the prompt's logprobs, and whether they came from the release's cache entry."""
    path, weight_format = CASES[case]
    with LLM(f"models/{path}", weight_format=weight_format, kv_cache_dtype="f32") as llm:
        [result] = llm.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=0))
        is_mapped = str(WeightCache().folder / RESULTS[case]["entry"]) in Path("/proc/self/maps").read_text()
    rows = zip(result.prompt_logprobs[1:], result.prompt_token_ids[1:], strict=True)
    return [row[token].logprob for row, token in rows], is_mapped


def recorded(case):
    return pytest.approx(RESULTS[case]["logprobs"], abs=TOLERANCES[case])


def test_its_config_is_served_as_its_graphs_say(ovms):
    server = ovms("--config_path", "models/config.json")
    for case in ("int8", "gguf"):
        body = answer(server.complete(PROMPT, model=CASES[case][0], max_tokens=0, echo=True, logprobs=0))
        assert body["choices"][0]["logprobs"]["token_logprobs"][1:] == recorded(case)
    info = answer(server.http.get("/server_info"))[REPO]
    expected = {"max_num_seqs": 3, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 2**30}
    expected |= {"kv_cache_dtype": "f32", "tool_parser": "hermes3", "reasoning_parser": "qwen3"}
    expected |= {"weight_format": "int8", "enable_prefix_caching": True, "enable_tool_guided_generation": True}
    assert {name: info[name] for name in expected} == expected
    assert "max_prompt_len is 50" in refusal(server.complete([5] * 51, model=REPO))["message"]


def test_its_repository_is_listed_and_its_config_edited(capsys):
    repository = ["--model_repository_path", "models"]
    assert main(["ovms", "--list_models", *repository]) == 0
    assert capsys.readouterr().out.splitlines()[2:] == ["test/gguf", REPO]
    assert main(["ovms", "--remove_from_config", "--model_name", "test/gguf", *repository]) == 0
    assert [entry.name for entry in read_config(Path("models/config.json")).entries] == [REPO]
    assert main(["ovms", "--add_to_config", "--model_name", "test/gguf", *repository]) == 0
    assert Path("models/config.json").read_text() == (RECORDED / "models/config.json").read_text()


def test_what_it_pulled_is_not_downloaded_again(tmp_path, monkeypatch):
    hub = MockHub(RECORDED / "models" / REPO)
    hub.use_in_process(monkeypatch, tmp_path / "hub")
    try:
        pull = ["pull", REPO, "--repository", "models", "--revision"]
        assert [main([*pull, revision]) for revision in ("main", COMMIT, "other")] == [0, 0, 1]
    finally:
        hub.stop()
    assert not hub.paths


@pytest.mark.parametrize("case", ["stored", "int8", "int4"])
def test_its_packed_weights_are_mapped_and_read_rightly(case):
    assert score(case) == (recorded(case), True)


@pytest.mark.parametrize("case", ["stored", "int8"])  # int4's importances are sums, which may vary between machines
def test_its_packed_weights_are_the_ones_that_would_be_packed_now(cache, case):
    entry = cache.folder / RESULTS[case]["entry"]
    packed = entry.read_bytes()
    cache.clear()
    score(case)
    assert entry.read_bytes() == packed


def test_an_entry_that_it_widened_is_not_read_and_makes_room(cache, monkeypatch):
    widened, before = cache.folder / RESULTS["gguf"]["entry"], cache.sizes()
    os.utime(widened, (0, 0))  # unlike the others, it is never used again
    monkeypatch.setenv("TOKENMILL_CACHE_LIMIT", str(sum(before.values())))
    assert score("gguf") == (recorded("gguf"), False)
    assert before.keys() - cache.sizes().keys() == {widened}
    assert len(cache.sizes()) == len(before)


def test_its_cache_is_counted_and_cleared(cache, capsys):
    assert main(["cache"]) == 0
    assert f": {len(CASES)} entries, " in capsys.readouterr().out
    assert main(["cache", "clear"]) == 0
    assert not [path for path in cache.folder.parent.rglob("*") if path.is_file()]
