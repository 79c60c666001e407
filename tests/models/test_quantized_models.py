"""Whole quantized models, against transformers on the values that their weights stand for."""

import random
import re
import statistics
from functools import cache, partial

import pytest
import safetensors.torch

from tests.support import checkpoints, quantizers
from tests.support.checkpoints import edit_json, reference_logprobs, reference_model
from tests.support.families import save_family
from tests.support.quantizers import FORMATS, GPT_OSS, write_safetensors
from tokenmill import LLM, SamplingParams

PROMPT = random.Random(0).choices(range(3, 1000), k=100)
# Rounding the activations to 8 bits sends a few tokens to other experts, so it is the median that must stay close.
TOLERANCE = 0.1
_SIZES = {"hidden_size": 96, "intermediate_size": 160, "num_hidden_layers": 2, "head_dim": 16}
_BY_FAMILY = {
    "gpt2": {"n_embd": 96},
    "qwen3_moe": {"moe_intermediate_size": 64},
    "deepseek_v3": {"moe_intermediate_size": 64, "head_dim": 10},
    "qwen3_next": {"moe_intermediate_size": 64, "num_hidden_layers": 4, "linear_value_head_dim": 16},
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @cache
    def save(family):
        return save_family(tmp_path_factory.mktemp(family), family, **_SIZES | _BY_FAMILY.get(family, {}))

    return save


def quantize(source, folder, config, pack):
    """Saves the quantized model in the folder, and returns the reference's logprobs."""
    stored, meant = {}, {}
    for name, tensor in safetensors.torch.load_file(source / "model.safetensors").items():
        meant[name], parts = tensor.float().numpy(), None
        if name.endswith("_proj"):  # gpt-oss's experts, whose floats have their inputs first
            parts, values = pack(meant[name].swapaxes(1, 2))
            meant[name] = values.swapaxes(1, 2)
        elif re.search(r"\.c_(attn|proj|fc)\.weight$", name):  # so have GPT-2's
            parts, values = pack(meant[name].T)
            meant[name] = values.T
        elif config != GPT_OSS.config and re.search(r"(_proj\w*|lm_head)\.weight$", name):
            parts, meant[name] = pack(meant[name])
        stem = name.removesuffix(".weight")
        stored |= {stem + ending: values for ending, values in parts.items()} if parts else {name: meant[name]}
    plain = checkpoints.copy(source, folder / "plain")
    write_safetensors(plain / "model.safetensors", meant)
    write_safetensors(checkpoints.copy(source, folder / "model") / "model.safetensors", stored)
    edit_json(folder / "model/config.json", quantization_config=config)
    return reference_logprobs(reference_model(plain), PROMPT)


def median_error(folder, expected):
    with LLM(folder / "model", kv_cache_dtype="f32") as llm:
        result = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=1, prompt_logprobs=0))[0]
    rows = enumerate(zip(PROMPT[1:], result.prompt_logprobs[1:], strict=True))
    return statistics.median(abs(row[token].logprob - expected[i, token]) for i, (token, row) in rows)


_ON_LLAMA = ["awq", "gptq", "gptq v2", "gptq act-order", "gptq 8", "w4a16", "w4a16 asymmetric", "w8a16", "w8a8"]
_ON_LLAMA += ["nvfp4", "nvfp4 modelopt", "mxfp4", "fp8", "fp8 fbgemm"]


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *(("llama", name) for name in _ON_LLAMA),
        ("phi3", "awq"),  # fused
        ("glm4", "gptq asymmetric"),  # rows in another order
        ("gpt2", "gptq"),
        ("gpt2", "gptq act-order"),  # read as floats
        ("qwen3_moe", "gptq"),
        ("qwen3_next", "w4a16 asymmetric"),
        ("deepseek_v3", "fp8 blocks"),
        ("gpt_oss", "gpt-oss"),
    ],
)
def test_logprobs_match_transformers(original, tmp_path, caplog, family, name):
    config, pack, _ = FORMATS.get(name, GPT_OSS)
    expected = quantize(original(family), tmp_path, config, pack)
    assert median_error(tmp_path, expected) < TOLERANCE
    assert "no use" not in caplog.text


def swapped_nibbles(pack, ending):
    def swapped(weight):
        parts, values = pack(weight)
        return parts | {ending: parts[ending] << 4 | parts[ending] >> 4}, values

    return swapped


@pytest.mark.parametrize(
    ("family", "name", "wrong"),
    [
        ("llama", "awq", partial(quantizers.awq, order=range(8))),
        ("llama", "gptq v2", FORMATS["gptq asymmetric"].pack),
        ("llama", "nvfp4 modelopt", swapped_nibbles(quantizers.nvfp4, ".weight")),
        ("gpt_oss", "gpt-oss", swapped_nibbles(GPT_OSS.pack, "_blocks")),
    ],
)
def test_a_wrong_nibble_order_or_zero_point_would_show(original, tmp_path, family, name, wrong):
    expected = quantize(original(family), tmp_path, FORMATS.get(name, GPT_OSS).config, wrong)
    assert median_error(tmp_path, expected) > 10 * TOLERANCE
