"""Files that llama.cpp's converter wrote, kept so that these run without it. record_gguf.py makes them."""

import json
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from tests.support.gguf_files import rewrite
from tests.support.record_gguf import RECORDED
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.gguf.architectures import ARCHITECTURES
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.gguf.translation import translate
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.checkpoint.rows import FileRows
from tokenmill.checkpoint.tensors import Tensors, index_by_name
from tokenmill.models.building import build_model

EXPECTED = json.loads((RECORDED / "logprobs.json").read_text())
PROMPT = EXPECTED.pop("prompt")
NAMES = [name for name in EXPECTED if name != "gpt_oss_mxfp4"]


def error_of(path, name):
    with LLM(path, kv_cache_dtype="f32", max_num_batched_tokens=37, kv_cache_tokens=1024) as llm:
        [result] = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    logprobs = [row[token].logprob for token, row in zip(PROMPT[1:], result.prompt_logprobs[1:], strict=True)]
    return np.abs(np.subtract(logprobs, EXPECTED[name]))


def edited(folder, name, keys=None, tensors=None):
    """Keys are the architecture's own, unless they start with a slash. None removes a key or a tensor."""

    def edit(metadata, arrays):
        prefix = metadata["general.architecture"] + "."
        metadata |= {key[1:] if key[0] == "/" else prefix + key: value for key, value in (keys or {}).items()}
        arrays |= tensors or {}
        for entries in (metadata, arrays):
            for key in [key for key, value in entries.items() if value is None]:
                del entries[key]

    return rewrite(RECORDED / f"{name}.gguf", folder / "edited.gguf", edit)


def ones(*shape):
    return np.ones(shape, np.float32)


def test_every_architecture_has_a_file():
    recorded = {read_gguf(path).metadata["general.architecture"] for path in RECORDED.rglob("*.gguf")}
    assert ARCHITECTURES.keys() - recorded == {"qwen2vl", "qwen3vl", "qwen3vlmoe"}  # whose rows are their text models'


@pytest.mark.parametrize("name", NAMES)
def test_a_converted_checkpoint_matches_transformers(caplog, name):
    assert error_of(RECORDED / f"{name}.gguf", name).max() < 2e-3
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]


def test_gpt_oss_in_mxfp4(tmp_path, caplog):
    name = "gpt_oss_mxfp4"
    assert error_of(edited(tmp_path, name), name).max() < 2e-3
    expert = open_checkpoint(RECORDED / f"{name}.gguf").tensors.take(
        "model.layers.1.mlp.experts.3.up_proj.weight", 32, 32
    )
    assert expert.dtype == "mxfp4"
    # Its kernel rounds activations to 8 bits, which sends a few tokens to other experts.
    assert np.median(error_of(RECORDED / f"{name}.gguf", name)) < 0.01
    assert not [record for record in caplog.records if record.name.startswith("tokenmill")]


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("gpt_oss", {"rope.scaling.yarn_truncate": None}),
        ("gpt_oss", {"attention.sliding_window_pattern": 2}),
        ("olmo3", {"attention.sliding_window_pattern": 2}),
        ("qwen3_5", {"attention.recurrent_layers": None}),
        ("qwen2", {"rope.scaling.yarn_attn_factor": 0.83, "attention.causal": True, "expert_count": 0}),
        ("granite", {"attention.head_count_kv": [2, 2], "ssm.conv_kernel": 4, "rope.scaling.finetuned": True}),
        ("deepseek_v3", {"expert_gating_func": 2}),
        ("stablelm", {"use_parallel_residual": True}),
        ("muse_glimmer", {"attention.sliding_window_pattern": 2}),
    ],
)
def test_other_ways_to_say_the_same(tmp_path, name, keys):
    assert error_of(edited(tmp_path, name, keys), name).max() < 2e-3


def test_deepseek_as_it_was_converted_before_the_latent_was_cached(tmp_path):
    def edit(keys, tensors):
        for key in ("deepseek2.attention.key_length", "deepseek2.attention.value_length"):
            keys[key] = keys.pop(f"{key}_mla")
        keys["deepseek2.attention.head_count_kv"] = 4
        for layer in range(2):
            key, value = (tensors.pop(f"blk.{layer}.attn_{part}_b.weight") for part in "kv")
            tensors[f"blk.{layer}.attn_kv_b.weight"] = np.concatenate([key.mT, value], 1).reshape(-1, value.shape[2])

    name = "deepseek_v2_lite"
    assert error_of(rewrite(RECORDED / f"{name}.gguf", tmp_path / "m.gguf", edit), name).max() < 2e-3


def test_the_first_qwen2_moe_files_give_no_sizes_for_their_experts(tmp_path):
    keys = {"expert_feed_forward_length": None, "feed_forward_length": 9}  # three experts of three neurons
    assert error_of(edited(tmp_path, "qwen2_moe", keys), "qwen2_moe").max() < 2e-3


def test_a_shared_expert_s_gate_as_a_vector(tmp_path):
    def edit(_, tensors):
        tensors |= {name: values.ravel() for name, values in tensors.items() if "gate_inp_shexp" in name}

    assert error_of(rewrite(RECORDED / "qwen3_next.gguf", tmp_path / "m.gguf", edit), "qwen3_next").max() < 2e-3


def translated_qwen4(keys=None, edit=lambda tensors: None):
    """Translates without a copy of the file, since `rewrite` cannot write its 64-bit hash constants."""
    file = read_gguf(RECORDED / "qwen4_exp.gguf")
    edit(stored := index_by_name(file.tensors))
    metadata = file.metadata | {f"qwen4exp.{key}": value for key, value in (keys or {}).items()}
    return translate(Config("m.gguf", metadata), stored)[1]


def test_qwen4_as_it_was_converted_before_matrices_were_merged():
    merged = {f"hc_{part}_down_inject": (f"hc_{part}_down", f"hc_{part}_inject", 2) for part in ("attn", "ffn")}
    merged |= {"attn_qkv_gate": ("attn_qkv", "attn_gate", 18), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha", 6)}

    def unmerge(tensors):
        for stem, (*parts, last_rows) in merged.items():
            both = tensors.pop(f"blk.0.{stem}.weight")
            names = [f"blk.0.{part}.weight" for part in parts]
            tensors |= zip(names, both.split(both.num_rows - last_rows, last_rows), strict=True)

    def contents(tensors):
        return {name: (tensor.shape, tensor.read(slice(None)).tobytes()) for name, tensor in tensors.items()}

    assert contents(translated_qwen4(edit=unmerge)) == contents(translated_qwen4())


def test_the_n_gram_table_is_read_from_the_file_by_rows():
    assert isinstance(translated_qwen4()["model.layers.2.ple.ple_embedding.ngram_embedding.weight"].read, FileRows)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ple.layers": [0, 2]}, "ple.layers with more than one layer is not supported"),
        ({"ple.head_offsets": [0]}, "ple.head_offsets must be a list of 4 integers"),
        ({"ple.layer_multipliers": [1, 2**63, 3]}, "ple.layer_multipliers must be"),
        ({"attention.compress_ratios": [0, 2, 0, 4]}, "compress_ratios that differs between layers"),
    ],
)
def test_qwen4_s_keys_are_checked(keys, message):
    with pytest.raises(ModelLoadError, match=message):
        translated_qwen4(keys)


@pytest.mark.parametrize(("name", "depth"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemmas_scale_scores_by_their_width(tmp_path, name, depth):
    assert open_checkpoint(edited(tmp_path, name, {"block_count": depth})).config.get("query_pre_attn_scalar") == 16 / 4


@pytest.mark.parametrize(
    ("name", "keys", "tensors", "message"),
    [
        ("llama", {"attention.temperature_scale": 0.1}, {}, "llama.attention.temperature_scale is not supported"),
        ("qwen3", {"attention.causal": False}, {}, "qwen3.attention.causal is not supported"),
        ("qwen3", {"attention.sliding_window": 9}, {}, "qwen3.attention.sliding_window is not supported"),
        ("qwen3", {"attention.value_length": 6}, {}, "qwen3.attention.value_length is not supported"),
        ("qwen3", {"attention.head_count": [4, 2]}, {}, "head_count that differs between layers"),
        ("qwen3", {"attention.head_count_kv": [2]}, {}, "1 values for 2 blocks"),
        ("qwen3", {"/prism.hadamard.version": 1}, {}, "prism.hadamard is not supported"),
        ("qwen3", {"/general.type": "adapter"}, {}, "general.type is adapter"),
        ("qwen3", {"/tokenizer.ggml.normalizer.lowercase": True}, {}, "normalizer.lowercase is not supported"),
        ("qwen3", {}, {"blk.0.ffn_up.scale": ones(1)}, "'blk.0.ffn_up.scale' is not supported"),
        ("qwen3", {}, {"blk.0.ffn_up.weight": ones(0, 16)}, "blk.0.ffn_up.weight is empty"),
        ("qwen3_moe", {"expert_count": 5}, {}, "_exps.weight has the shape"),
        ("qwen3_moe", {"expert_weights_scale": 2.0}, {}, "qwen3moe.expert_weights_scale is not supported"),
        ("qwen3_5", {}, {"blk.0.ssm_a": ones(6)}, "blk.0.ssm_a must hold negative floats"),
        ("llama", {}, {"blk.0.attn_q.weight": ones(30, 16)}, "blk.0.attn_q.weight has the shape"),
        ("llama", {"rope.scaling.factor": 2.0}, {}, "rope.scaling.factor together with"),
        ("phi3", {}, {"blk.0.attn_qkv.weight": ones(9, 16)}, "blk.0.attn_qkv.weight has the shape"),
        ("phi4_mini", {}, {"rope_factors_short.weight": None}, "rope_factors_short.weight is missing"),
        ("granite", {"rope.scaling.finetuned": False}, {}, "granite.rope.scaling.finetuned is not supported"),
        ("gemma4", {"rope.dimension_count_swa": 4}, {}, "gemma4.rope.dimension_count_swa is not supported"),
        ("deepseek_v3", {"expert_gating_func": 4}, {}, "expert_gating_func must be"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tmp_path, name, keys, tensors, message):
    with pytest.raises(ModelLoadError, match=message):
        LLM(edited(tmp_path, name, keys, tensors))


@pytest.mark.parametrize(
    "name",
    ["llama", "phi4_mini", "gemma4_moe", "glm4", "gpt_oss", "qwen3_5", "qwen4_exp", "deepseek_v3", "nemotron_h_moe"],
)
def test_an_odd_value_or_shape_is_refused_or_builds(name):
    path = RECORDED / f"{name}.gguf"
    checkpoint, file = open_checkpoint(path), read_gguf(path)
    stored = index_by_name(file.tensors)
    model_keys = [key for key in file.metadata if not key.startswith(("general.", "tokenizer."))]
    values = (None, 0, 1, -1, 2**40, 0.5, float("nan"), "text", [], [[1], [2, 3]], ["a", "b"])
    odd = [(file.metadata | {key: value}, stored) for key in model_keys for value in values]
    for key, tensor in stored.items():
        if not key.startswith(("blk.1", "blk.2", "blk.3")):
            shapes = ((np.prod(tensor.shape).item(),), (1, *tensor.shape), (*tensor.shape, 1))
            odd += [(file.metadata, stored | {key: tensor.computed("odd", np.asarray, *shape)}) for shape in shapes]
    for metadata, tensors in odd:
        with suppress(ModelLoadError):
            config, translated, _ = translate(Config("odd", metadata), tensors)
            build_model(replace(checkpoint, config=config, tensors=Tensors("odd", translated)))
