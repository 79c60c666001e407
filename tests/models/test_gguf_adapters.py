"""Adapters in GGUF against peft: as llama.cpp's converter writes them, and written here where it is absent."""

import random

import gguf
import numpy as np
import pytest

from tests.support import converter
from tests.support.adapters import save_adapter
from tests.support.checkpoints import worst_error
from tests.support.converter import CASES, resized, save_case
from tests.support.gguf_files import finish
from tests.support.llama_cpp import needs_llama_cpp
from tokenmill import LLM, ModelLoadError, SamplingParams
from tokenmill.checkpoint.hub.selection import adapter_files

PROMPT = {"prompt_token_ids": random.Random(0).choices(range(3, 1000), k=40)}
SCORED = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=3, prompt_logprobs=3)
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DELTA_NET = ["in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b"]  # the converter fails on out_proj
TARGETS = dict.fromkeys(("llama", "granite", "smollm3", "qwen3", "gemma3", "gemma4", "phi3", "glm4"), "all-linear")
TARGETS |= {"qwen3_5": ATTENTION + DELTA_NET, "deepseek_v3": ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]}
TARGETS["olmo2"] = ["embed_tokens", "q_proj", "lm_head"]
QUERY = "blk.0.attn_q.weight"


def scored(model, adapter):
    with LLM(model, lora_modules={"own": adapter}, kv_cache_dtype="f32") as llm:
        return llm.generate(PROMPT, SCORED, lora="own")[0]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """Returns a folder with each model and its adapter in both formats, and peft's models."""
    root, references = tmp_path_factory.mktemp("converted"), {}
    for name, targets in TARGETS.items():
        references[name] = save_adapter(
            save_case(root / name, CASES[name]), root / f"{name}-peft", target_modules=targets
        )
    wide = save_case(root / "wide", resized(CASES["llama"], hidden_size=96, intermediate_size=128, head_dim=16))
    references["wide"] = save_adapter(wide, root / "wide-peft", r=32, spread=0.03)
    jobs = [(root / name, root / f"{name}.gguf", "f32") for name in TARGETS]
    for name in references:
        kind = "q8_0" if name == "wide" else "f32"
        jobs.append((root / f"{name}-peft", root / f"{name}-lora.gguf", kind, "--base", root / name))
    converter.convert(jobs)
    return root, references


@needs_llama_cpp
@pytest.mark.parametrize("name", TARGETS)
def test_either_format_of_adapter_fits_either_format_of_model(converted, name):
    root, references = converted
    for model, adapter in ((name, "lora.gguf"), (f"{name}.gguf", "lora.gguf"), (f"{name}.gguf", "peft")):
        assert worst_error(scored(root / model, root / f"{name}-{adapter}"), references[name]) < 2e-3


@needs_llama_cpp
@pytest.mark.parametrize("config", [{}, {"init_lora_weights": "olora", "use_dora": True}])
def test_a_delta_net_whose_heads_gguf_has_reordered(converted, tmp_path, config):
    root, _ = converted
    reference = save_adapter(root / "qwen3_5", tmp_path, target_modules=[*DELTA_NET, "out_proj"], **config)
    assert worst_error(scored(root / "qwen3_5.gguf", tmp_path), reference) < 2e-3


@needs_llama_cpp
def test_a_quantized_adapter(converted):
    root, references = converted
    assert "Q8_0" in {tensor.tensor_type.name for tensor in gguf.GGUFReader(root / "wide-lora.gguf").tensors}
    error = worst_error(scored(root / "wide", root / "wide-lora.gguf"), references["wide"])
    assert error < worst_error(scored(root / "wide", {"path": root / "wide-peft", "alpha": 0}), references["wide"]) / 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_case(tmp_path_factory.mktemp("model"), CASES["llama"])


def write_adapter(path, keys=None, tensors=None):
    """Writes an update of rank 4 to one query, with these changes. None removes a key or a tensor."""
    rng, writer = np.random.default_rng(0), gguf.GGUFWriter(path, "llama")
    usual = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 2.0}
    for key, value in (usual | (keys or {})).items():
        if value is not None:
            {str: writer.add_string, float: writer.add_float32, list: writer.add_array}[type(value)](key, value)
    halves = {f"{QUERY}.lora_a": rng.normal(size=(4, 72)), f"{QUERY}.lora_b": rng.normal(size=(120, 4))}
    for name, values in (halves | (tensors or {})).items():
        if values is not None:
            writer.add_tensor(name, values.astype(np.float32))
    finish(writer)
    return path


def test_without_lora_alpha_the_scale_is_one(model, tmp_path):
    expected = scored(model, {"path": write_adapter(tmp_path / "a.gguf"), "alpha": 2}).outputs
    for alpha in (None, 0.0):
        assert scored(model, write_adapter(tmp_path / "b.gguf", {"adapter.lora.alpha": alpha})).outputs == expected
    assert scored(model, tmp_path / "a.gguf").outputs != expected


def test_a_folder_with_one_file_whose_norms_are_passed_over(model, tmp_path, caplog):
    expected = scored(model, write_adapter(tmp_path / "a.gguf")).outputs
    write_adapter(tmp_path / "a.gguf", tensors={"blk.0.attn_norm.weight": np.ones(72)})
    assert scored(model, tmp_path).outputs == expected
    assert "blk.0.attn_norm.weight are not applied" in caplog.text


def test_the_choice_among_a_repositorys_files():
    files, peft = ["a-f16.gguf", "a-q8_0.gguf"], ["adapter_model.safetensors", "adapter_config.json"]
    assert adapter_files("org/a", "", files + peft) == peft
    assert adapter_files("org/a", "Q8_0", files + peft) == adapter_files("org/a", "a-q8_0.gguf", files) == files[1:]
    with pytest.raises(ModelLoadError, match=r"name one of a-f16\.gguf, a-q8_0\.gguf"):
        adapter_files("org/a", "", files)


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"general.type": "model"}, {}, "general.type is not adapter"),
        ({"adapter.type": "control"}, {}, "adapter.type"),
        ({"adapter.lora.alpha": "many"}, {}, "adapter.lora.alpha"),
        ({"adapter.alora.invocation_tokens": [5]}, {}, "activated LoRA"),
        ({}, {f"{QUERY}.lora_b": None}, "lacks the tensor .*q_proj.lora_B"),
        ({}, {f"{QUERY}.lora_b": np.ones((121, 4))}, rf"{QUERY}.lora_b has the shape \[121, 4\]"),
        ({}, {f"{QUERY}.lora_b": np.ones(120)}, f"{QUERY}.lora_b is misshapen"),
        ({}, {f"{QUERY}.lora_a": np.full((4, 72), np.inf)}, "not all finite"),
        ({}, {"blk.0.ffn_up_exps.weight.lora_a": np.ones((2, 4, 72))}, "ffn_up_exps.* is not supported.*merge"),
    ],
)
def test_a_fault_is_named(model, tmp_path, keys, tensors, message):
    with pytest.raises(ModelLoadError, match=message):
        scored(model, write_adapter(tmp_path / "a.gguf", keys, tensors))


def test_an_adapter_given_as_the_model(tmp_path):
    with pytest.raises(ModelLoadError, match="give its base model as the model"):
        LLM(write_adapter(tmp_path / "a.gguf"))
