"""Embedding tables that stay in their files: Qwen4's n-grams, and Gemma 4's per-layer embeddings."""

import json
import os
import random
import shutil

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import copy, edit_json
from tests.support.families import save_family
from tokenmill import LLM, GenerationError, ModelLoadError, SamplingParams
from tokenmill.checkpoint import files
from tokenmill.checkpoint.files import ModelFile
from tokenmill.checkpoint.rows import Extent, FileRows

WEIGHTS = "model.safetensors"
TABLE = "model.layers.2.ple.ple_embedding"
SHARDS = [f"{TABLE}.ngram_embedding.shard_{i}.weight" for i in range(4)]
PROMPT = {"prompt_token_ids": random.Random(0).choices(range(3, 1000), k=90)}
SCORED = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, prompt_logprobs=1)


@pytest.fixture(scope="module")
def qwen4(tmp_path_factory):
    # Its rows lie so far apart that a decoding step reads them one by one.
    return save_family(tmp_path_factory.mktemp("qwen4"), "qwen4_moe", ngram_vocab_size_base=20000)


def answer(llm):
    [result] = llm.generate(PROMPT, SCORED)
    return result.prompt_logprobs, result.outputs


def edited(source, folder, edit):
    tensors = load_file(copy(source, folder) / WEIGHTS)
    edit(tensors)
    save_file(tensors, folder / WEIGHTS, {"format": "pt"})
    return folder


@pytest.fixture(scope="module")
def scattered(tmp_path_factory):
    """Rows of 3 bytes, in three runs within two files."""
    folder, data = tmp_path_factory.mktemp("rows"), np.random.default_rng(0).integers(0, 256, (90000, 3), np.uint8)
    (folder / "a").write_bytes(b"head" + data[50000:].tobytes() + data[:1].tobytes())
    (folder / "b").write_bytes(data[1:50000].tobytes())
    a, b = ModelFile(folder / "a"), ModelFile(folder / "b")
    return FileRows([Extent(a, 120004, 1), Extent(b, 0, 49999), Extent(a, 4, 40000)], 3), data


@given(st.lists(st.integers(0, 89999) | st.sampled_from([0, 1, 49999, 50000, 89999]), max_size=30), st.slices(90000))
def test_any_rows_of_several_files_are_read(scattered, rows, run):
    read, data = scattered
    assert np.array_equal(read(np.array(rows, np.intp)), data[rows])
    run = slice(*run.indices(90000)[:2]) if (run.step or 1) > 0 else slice(0, 0)
    assert np.array_equal(read(run), data[run])


def test_rows_are_read_even_if_their_files_cannot_all_be_open_at_once(scattered, monkeypatch):
    monkeypatch.setattr(files._native, "read_scattered", lambda *_: False)
    read, data = scattered
    assert np.array_equal(read(np.array([89999, 1])), data[[89999, 1]])


def test_many_rows_never_bring_in_all_that_lies_between_them(tmp_path, monkeypatch):
    (tmp_path / "table").write_bytes(b"x")
    os.truncate(tmp_path / "table", 2**26)
    read = FileRows([Extent(ModelFile(tmp_path / "table"), 0, 2**20)], 64)
    monkeypatch.delattr(ModelFile, "read")
    assert read(np.arange(0, 2**20, 64)).shape == (2**14, 64)


def test_a_table_of_gigabytes_takes_no_memory(qwen4, tmp_path):
    rows = 4 * 2**30 // 20

    def enlarge(tensors):
        for name in SHARDS:
            del tensors[name]
        tensors[f"{TABLE}.ngram_heads_vocab_sizes"][:] = rows // 6
        tensors[f"{TABLE}.ngram_heads_offsets"] = torch.arange(6) * (rows // 6)

    folder = edited(qwen4, tmp_path / "large", enlarge)
    entry = {"dtype": "BF16", "shape": [rows, 10], "data_offsets": [0, rows * 20]}
    header = json.dumps({f"{TABLE}.ngram_embedding.weight": entry}).encode()
    (folder / WEIGHTS).rename(folder / "model-00001-of-00002.safetensors")
    (table := folder / "model-00002-of-00002.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(table, table.stat().st_size + rows * 20)  # a sparse file

    with LLM(qwen4) as small:
        answer(small)
        before = psutil.Process().memory_info().rss
        with LLM(folder) as large:
            for seed in range(4):
                large.generate({"prompt_token_ids": random.Random(seed).choices(range(3, 1000), k=500)}, SCORED)
            assert psutil.Process().memory_info().rss - before < 200e6
            weights = [llm._model.engine.backend.footprint.weight_bytes for llm in (small, large)]
    assert weights[0] == weights[1]


def test_a_table_in_fp8_with_one_scale(qwen4, tmp_path):
    def round_table(tensors, dtype=torch.float8_e4m3fn, scale=1):
        for name in SHARDS:
            tensors[name] = ((tensors[name] * 64).to(torch.float8_e4m3fn).float() * scale).to(dtype)
        if scale == 1:
            tensors[f"{TABLE}.ngram_embedding.weight_scale"] = torch.tensor([1 / 64], dtype=torch.bfloat16)

    in_fp8 = edited(qwen4, tmp_path / "fp8", round_table)
    edit_json(in_fp8 / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    widened = edited(qwen4, tmp_path / "widened", lambda tensors: round_table(tensors, torch.float32, 1 / 64))
    with LLM(in_fp8) as llm, LLM(widened) as expected:
        assert answer(llm) == answer(expected)


def overwrite(path):
    with path.open("r+b") as file:
        file.seek(-2, os.SEEK_END)
        file.write(b"xx")


def replace_with_a_copy(path):
    shutil.copy(path, path.with_suffix(".new")).replace(path)


@pytest.mark.parametrize("change", [overwrite, replace_with_a_copy, os.unlink, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize("family", ["qwen4", "gemma4"])
def test_a_changed_file_fails_its_model_and_no_other(qwen4, tmp_path, caplog, family, change):
    folder = copy(qwen4, tmp_path / "model") if family == "qwen4" else save_family(tmp_path / "model", family)
    with LLM(folder) as llm, LLM(qwen4) as other:
        expected = answer(other)
        answer(llm)
        change(folder / WEIGHTS)
        for prompt in (PROMPT, {"prompt_token_ids": [5]}):
            with pytest.raises(GenerationError, match=f"{WEIGHTS} changed .* load it again"):
                llm.generate(prompt, SCORED)
        assert llm._model.engine.stats().last_step_failed
        assert answer(other) == expected
    assert not [record for record in caplog.records if record.exc_info]


def test_a_new_mode_or_link_changes_nothing(qwen4, tmp_path):
    with LLM(copy(qwen4, tmp_path / "model"), enable_prefix_caching=False) as llm:
        expected = answer(llm)
        (tmp_path / "model" / WEIGHTS).chmod(0o400)
        (tmp_path / "link").hardlink_to(tmp_path / "model" / WEIGHTS)
        assert answer(llm) == expected


def set_value(name, value):
    return lambda tensors: tensors[f"{TABLE}.{name}"].__setitem__(-1, value)


def convert(name, dtype):
    return lambda tensors: tensors.update({f"{TABLE}.{name}": tensors[f"{TABLE}.{name}"].to(dtype)})


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (set_value("ngram_heads_offsets", 2**63 - 1), "reach past"),
        (set_value("ngram_heads_offsets", -1), "reach past"),
        (set_value("ngram_heads_vocab_sizes", 0), "reach past"),
        (convert("layer_multipliers", torch.float32), "must be I64"),
        (convert("ngram_embedding.shard_2.weight", torch.float32), "differ in type or width"),
        (lambda tensors: tensors.pop(SHARDS[1]), r"lacks .*shard_1\.weight"),
        (lambda tensors: tensors.pop(SHARDS[3]), "reach past"),
    ],
)
def test_a_table_that_does_not_fit_its_hashes_is_refused(qwen4, tmp_path, edit, message):
    with pytest.raises(ModelLoadError, match=message):
        LLM(edited(qwen4, tmp_path / "model", edit))
