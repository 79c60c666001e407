"""Runs llama.cpp's own converter and quantizer, for the cases that test_gguf_recorded.py has no file of."""

import random

import numpy as np
import pytest

from tests.support import converter
from tests.support.checkpoints import median_difference, reference_model, worst_error
from tests.support.converter import CASES, resized, save_case
from tests.support.gguf_files import rewrite
from tests.support.llama_cpp import needs_llama_cpp
from tests.support.native import HAS_WIDE_ACTIVATIONS
from tests.support.record_gguf import UNRECORDED
from tokenmill import LLM, SamplingParams
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.opening import open_checkpoint

pytestmark = needs_llama_cpp

PROMPT = {"prompt_token_ids": random.Random(0).choices(range(3, 1000), k=170)}
PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=3, prompt_logprobs=3)
# Rows that are whole blocks: of 256 in most matrices, and of 32 in the rest.
BLOCKS = {"hidden_size": 256, "n_embd": 256, "num_attention_heads": 4, "n_head": 4, "num_key_value_heads": 2}
BLOCKS |= {"head_dim": 64, "global_head_dim": 128, "query_pre_attn_scalar": 64, "hidden_size_per_layer_input": 32}
BLOCKS |= {"intermediate_size": 256, "moe_intermediate_size": 64, "shared_expert_intermediate_size": 32}
BLOCKS |= {"kv_lora_rank": 64, "q_lora_rank": 64, "qk_nope_head_dim": 32, "v_head_dim": 64, "linear_value_head_dim": 32}
BLOCKS |= {"shared_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64, "moe_latent_size": 64}
BLOCKS |= {"hc_lowrank": 32, "ple_embed_dim": 384, "indexer_head_dim": 32}
_QUANTIZED = ["llama_fused", "mixtral", "qwen3_moe", "qwen3_next", "qwen3_5", "gemma3", "gemma4", "gemma4_moe"]
_QUANTIZED += ["lfm2_moe", "granite4", "nemotron_h_moe", "qwen4_exp"]
QUANTIZED = {name: resized(CASES[name], **BLOCKS) for name in [*_QUANTIZED, "phi3", "glm4", "gpt2", "gpt_oss"]}
QUANTIZED["minicpm3"] = resized(CASES["minicpm3"], **BLOCKS | {"num_key_value_heads": 4})
QUANTIZED["deepseek_v3"] = resized(CASES["deepseek_v3"], **BLOCKS | {"num_key_value_heads": 4})
# Q4_K_M mixes several types already. In these, the loader splits or reorders matrices, each in another way.
ALSO_IN_Q8_0 = ["llama_fused", "qwen3_5", "deepseek_v3", "qwen4_exp"]


def score(model):
    with LLM(model, kv_cache_dtype="f32", max_num_batched_tokens=37) as llm:
        return llm.generate(PROMPT, PARAMS)[0]


def notices(caplog):
    return [record.message for record in caplog.records if record.name.startswith("tokenmill")]


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    cases = {name: CASES[name] for name in UNRECORDED} | {f"wide_{name}": case for name, case in QUANTIZED.items()}
    jobs = [(save_case(root / name, case), root / f"{name}.gguf", "bf16", *case.flags) for name, case in cases.items()]
    twin = converter.save_mxfp4_twin(save_case(root / "mxfp4_values", QUANTIZED["gpt_oss"]), root / "mxfp4")
    with_norms = CASES["stablelm_12b"]._replace(config=CASES["stablelm_12b"].config | {"qk_layernorm": True})
    stacked = converter.save_twin_with_stacked_norms(save_case(root / "head_norms", with_norms), root / "stacked")
    jobs += [(twin, root / "mxfp4.gguf", "bf16"), (stacked, root / "head_norms.gguf", "bf16")]
    twin = converter.save_fp8_table_twin(save_case(root / "fp8_values", CASES["qwen4_exp"]), root / "fp8")
    converter.convert([*jobs, (twin, root / "fp8.gguf", "auto", "--no-mtp")])
    return root


@pytest.mark.parametrize("name", UNRECORDED)
def test_a_converted_checkpoint_matches_transformers(converted, caplog, name):
    assert worst_error(score(converted / f"{name}.gguf"), reference_model(converted / name, CASES[name].kind)) < 2e-3
    assert not notices(caplog)


def test_stablelm_with_a_norm_for_each_head(converted):
    assert worst_error(score(converted / "head_norms.gguf"), reference_model(converted / "head_norms")) < 2e-3


def test_gpt_oss_in_mxfp4(converted, tmp_path, caplog):
    widened = rewrite(converted / "mxfp4.gguf", tmp_path / "widened.gguf")
    assert worst_error(score(widened), reference_model(converted / "mxfp4_values")) < 2e-3
    # Its kernel rounds activations, and does so alike for both kinds of file.
    assert score(converted / "mxfp4.gguf").prompt_logprobs == score(converted / "mxfp4").prompt_logprobs
    assert not notices(caplog)


def test_an_n_gram_table_in_fp8(converted, caplog):
    assert "f8_e4m3" in {tensor.dtype for tensor in read_gguf(converted / "fp8.gguf").tensors}
    assert worst_error(score(converted / "fp8.gguf"), reference_model(converted / "fp8_values")) < 2e-3
    assert not notices(caplog)


@pytest.mark.parametrize(
    ("name", "kind"), [*((name, "Q4_K_M") for name in QUANTIZED), *((name, "Q8_0") for name in ALSO_IN_Q8_0)]
)
def test_quantized_matrices_keep_their_values_and_their_types(converted, tmp_path, caplog, name, kind):
    path = converter.quantize(converted / f"wide_{name}.gguf", tmp_path / "m.gguf", kind)
    widened = tmp_path / "widened.gguf"
    if name == "qwen4_exp":  # `rewrite` cannot write its 64-bit hash constants
        converter.quantize(path, widened, "F32")
    else:
        rewrite(path, widened)
    stored_types = {tensor.name: tensor.dtype for tensor in read_gguf(path).tensors}
    assert kind.removesuffix("_M").lower() in stored_types.values()
    expected = open_checkpoint(widened).tensors._tensors
    for own_name, tensor in open_checkpoint(path).tensors._tensors.items():
        if tensor.dtype == "i64":  # from the metadata
            continue
        np.testing.assert_array_equal(tensor.to_float32(), expected[own_name].to_float32())
        if tensor.num_rows > 1 and len(tensor.shape) > 1:
            assert tensor.dtype == stored_types[tensor.name.partition("[")[0]]
    # The kernels round activations too. That must cost well under what rounding the weights has, or about as much
    # where both have 8 bits.
    share = 1.5 if kind == "Q8_0" and not HAS_WIDE_ACTIVATIONS else 0.5
    exact = score(widened)
    cost = median_difference(exact, score(converted / f"wide_{name}.gguf"))
    assert median_difference(exact, score(path)) < share * cost
    assert not notices(caplog)
