"""Single quantized weights: their values in the kernels, and what is refused."""

import json
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import quantizers
from tests.support.native import TIERS, unpack
from tests.support.quantizers import FORMATS, GPT_OSS, TYPES, compressed, modelopt, write_safetensors
from tokenmill import ModelLoadError
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.importance import uniform
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.backends.ops import Linear
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.hub.selection import model_files
from tokenmill.checkpoint.quantized.settings import read_quantization
from tokenmill.checkpoint.safetensors import read_safetensors

SHAPE = (200, 224)  # the last tile is cut short both ways
BITS = {"q4_0": 4.5, "q4_1": 5, "q8_0": 8.5, "widened": 8.5, "fp4_16": 5, "mxfp4": 4.25}
AWQ, GPTQ = FORMATS["awq"].config, FORMATS["gptq"].config


def random_weight(*shape):
    """Rows and inputs differ in size, so that a scale from the wrong place shows. Some zero points are 0 and 15."""
    rng = np.random.default_rng(0)
    weight = 0.02 * rng.standard_normal(shape) * rng.uniform(0.3, 3, (*shape[:-1], 1)) * np.linspace(0.5, 2, shape[-1])
    weight[..., 2, :], weight[..., 5, :] = np.abs(weight[..., 2, :]), -np.abs(weight[..., 5, :])
    return weight.astype(np.float32)


def load(folder, config, parts, stem="x"):
    write_safetensors(folder / "model.safetensors", {stem + ending: values for ending, values in parts.items()})
    return read_safetensors(folder, read_quantization(folder, Config("config.json", {"quantization_config": config})))


def in_kernels(tensor):
    """The values that they hold, and the bits that each takes."""
    packed = PackedWeights([(Linear(tensor), uniform(tensor.shape[1]))], "stored")
    matrix = packed.load(_native.Device(TIERS[0], 1), TIERS[0])[tensor]
    padded_rows = -(-tensor.shape[0] // 16) * 16
    return unpack(TIERS[0], matrix, tensor.shape), 8 * packed.size_of(tensor) / (padded_rows * tensor.shape[1])


def assert_holds(tensor, expected, becomes):
    held, bits = in_kernels(tensor)
    tile = quantizers.ROW if becomes == "q4_1" else (1, 32)  # a minimum comes from a group, and not from one block
    largest = quantizers.spread(quantizers.by_tile(np.maximum, np.abs(expected), tile), tile, expected.shape)
    allowed = largest * 2**-11 + 128 * 2**-25  # f16's rounding of a scale or a minimum, and of one below 2**-14
    if becomes == "widened":  # half a step of int8, or a whole one opposite the largest weight, where it has no code
        allowed += largest / np.where(np.abs(expected) > largest * 127 / 128, 128, 256)
    assert (np.abs(held - expected) <= allowed).all()
    return held, bits


@pytest.mark.parametrize("name", FORMATS)
def test_the_kernels_hold_the_values_in_as_few_bits(tmp_path, caplog, name):
    config, pack, becomes = FORMATS[name]
    weight = random_weight(*SHAPE)
    parts, expected = pack(weight)
    assert np.linalg.norm(expected - weight) < 0.2 * np.linalg.norm(weight)

    tensors = load(tmp_path, config, parts)
    tensor = tensors.take("x.weight", *SHAPE)
    held, bits = assert_holds(tensor, expected, becomes)

    assert not tensors.unused
    assert bits == BITS[becomes]
    if becomes == "widened":
        assert (tensor.to_float32() == expected).all()
    elif becomes in ("q4_0", "q8_0", "mxfp4") and name not in ("w4a8", "w8a8"):  # whose scales are f32
        assert (held == expected).all()
    assert ("widened" in caplog.text) == (name == "awq by 16" or "act-order" in name)

    whole = tensor.read(slice(None))
    for rows in (slice(3, 77), slice(5, None, 7), slice(150, 999), slice(0, 0), np.array([199, 0, 8, 8, 63])):
        assert np.array_equal(tensor.read(rows), whole[rows])


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("awq", (24, 100)),
        ("gptq asymmetric", (24, 104)),
        ("w4a16 asymmetric", (21, 99)),
        ("w8a8", (21, 99)),
        ("nvfp4", (21, 48)),
        ("fp8 blocks", (65, 129)),
    ],
)
def test_a_width_that_does_not_fill_blocks(tmp_path, caplog, name, shape):
    parts, expected = FORMATS[name].pack(random_weight(*shape))
    assert_holds(load(tmp_path, FORMATS[name].config, parts).take("x.weight", *shape), expected, "widened")
    assert ("widened" in caplog.text) == ("8" not in name)


@pytest.mark.parametrize(
    ("name", "infix"),
    [("fp8", ""), ("fp8 blocks", ""), ("w4a16 asymmetric", ""), ("nvfp4", ""), ("nvfp4 modelopt", "_weight")],
)
def test_stacked_experts(tmp_path, name, infix):
    config, pack, becomes = FORMATS[name]
    parts, expected = pack(random_weight(3, 70, 160))
    parts = {ending.replace(".weight", infix * (ending != ".weight")): values for ending, values in parts.items()}
    stack = load(tmp_path, config, parts, "x.experts.down_proj").take("x.experts.down_proj", 3, 70, 160)
    for tensor, reference in zip(stack.unstack(), expected, strict=True):
        assert_holds(tensor, reference, becomes)


def test_stacked_experts_with_a_scale_for_the_gate_and_one_for_the_up_projection(tmp_path):
    parts, expected = quantizers.fp8(random_weight(3, 70, 64), (35, 64))
    parts = {"": parts[".weight"], "_scale_inv": parts[".weight_scale"]}
    tensors = load(tmp_path, {"quant_method": "fp8"}, parts, "x.experts.gate_up_proj")
    assert (tensors.take("x.experts.gate_up_proj", 3, 70, 64).to_float32() == expected).all()


def test_a_changed_config_does_not_find_the_old_packed_weights(tmp_path):
    parts, _ = FORMATS["gptq v2"].pack(random_weight(*SHAPE))
    configs = (FORMATS[name].config for name in ("gptq v2", "gptq asymmetric"))
    first, second = (in_kernels(load(tmp_path, config, parts).take("x.weight", *SHAPE))[0] for config in configs)
    assert (first != second).mean() > 0.9


def test_parts_in_different_shards(tmp_path):
    parts, expected = quantizers.awq(random_weight(*SHAPE))
    write_safetensors(tmp_path / "a.safetensors", {"x.scales": parts.pop(".scales")})
    write_safetensors(tmp_path / "b.safetensors", {"x" + ending: values for ending, values in parts.items()})
    tensors = read_safetensors(tmp_path, read_quantization(tmp_path, Config("", {"quantization_config": AWQ})))
    tensor = tensors.take("x.weight", *SHAPE)
    assert len(tensor.files) == 2
    assert_holds(tensor, expected, "q4_1")


def test_scales_of_activations_are_dropped_with_one_notice(tmp_path, caplog):
    parts, _ = quantizers.fp8(random_weight(*SHAPE))
    dropped = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale", ".down_proj_activation_scale")
    kept = (".router.scale", ".router.per_expert_scale", ".bias")
    tensors = load(tmp_path, modelopt("FP8"), parts | dict.fromkeys(dropped + kept, np.ones(1, np.float32)))
    assert tensors.unused == {"x" + ending for ending in (".weight", *kept)}
    assert [record.getMessage()[:8] for record in caplog.records] == ["5 scales"]


@pytest.mark.parametrize(
    ("name", "file", "values"),
    [
        ("awq", "config.json", {"text_config": {"quantization_config": AWQ}}),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM", "zero_point": True}),
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 64, "sym": True, "desc_act": False}),
        ("w4a16", "config.json", {"compression_config": FORMATS["w4a16"].config}),
        ("nvfp4 modelopt", "hf_quant_config.json", {"producer": {}, "quantization": {"quant_algo": "NVFP4"}}),
        ("nvfp4 modelopt", "config.json", {"quantization_config": {"quant_algo": "NVFP4"}}),
        ("nvfp4 modelopt", "config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_where_the_settings_may_be(tmp_path, name, file, values):
    (tmp_path / file).write_text(json.dumps(values))
    expected = read_quantization(tmp_path, Config("", {"quantization_config": FORMATS[name].config}))
    assert read_quantization(tmp_path, Config.read(tmp_path / "config.json", required=False)) == expected
    assert file in model_files("test/tiny", "", ["config.json", "tokenizer.json", "model.safetensors", file])


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "hqq"}, "quant_method 'hqq' is not supported"),
        ({"load_in_4bit": True}, "'bitsandbytes' is not supported"),
        ({"group_size": 64, "bits": 4}, "MLX"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"backend": "llm-awq"}, "backend 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"dynamic": {"+:.*": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation"),
        (GPTQ | {"group_size": "all"}, "group_size"),
        ({"quant_method": "fp8", "weight_block_size": [128, 0]}, "weight_block_size"),
        (compressed("marlin-24"), "format 'marlin-24'"),
        (compressed("pack-quantized", num_bits=2), "num_bits 2"),
        (compressed("dense") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.*24-bitmask"),
        (compressed("pack-quantized") | {"transform_config": {"config_groups": {}}}, "transform_config"),
        (modelopt("W4A8_AWQ"), "quant_algo 'W4A8_AWQ'"),
        (modelopt("MIXED_PRECISION", quantized_layers={"x": {"quant_algo": "NVFP4_SVD"}}), "'NVFP4_SVD'"),
    ],
)
def test_other_variants_are_refused_by_name(tmp_path, config, message):
    with pytest.raises(ModelLoadError, match=message):
        load(tmp_path, config, {})


@pytest.mark.parametrize(
    ("name", "ending", "change", "message"),
    [
        ("gptq act-order", ".g_idx", lambda groups: groups + 1, "names a group that has no scale"),
        ("gptq act-order", ".g_idx", lambda groups: groups - 1, "names a group that has no scale"),
        ("gptq", ".scales", lambda scales: scales * np.float16("nan"), "out of range"),
        ("gptq", ".weight", lambda _: np.ones(SHAPE, np.float16), "has both"),
        ("w4a16", ".weight_shape", lambda shape: shape * [1, -1], "does not fit"),
        ("w4a8", ".weight", lambda codes: codes * np.int8(2), "does not fit 4 bits"),
        ("w8a8", ".weight_scale", lambda scales: scales * 1e12, "out of range"),
        ("mxfp4", ".weight_scale", lambda scales: scales | 255, "out of range"),
        ("nvfp4", ".weight_global_scale", np.zeros_like, "out of range"),
        ("nvfp4 modelopt", ".pre_quant_scale", lambda _: np.ones(224, np.float16), "pre_quant_scale"),
        ("fp8", ".weight", lambda codes: codes.astype(np.float16), "weight_scale' is no part"),
        ("fp8", ".weight_zero_point", lambda _: np.ones(1, np.int8), "is not zero"),
    ],
)
def test_values_that_cannot_be_right(tmp_path, name, ending, change, message):
    parts, _ = FORMATS[name].pack(random_weight(*SHAPE))
    parts[ending] = change(parts.get(ending))
    with pytest.raises(ModelLoadError, match=message):
        in_kernels(load(tmp_path, FORMATS[name].config, parts).take("x.weight", *SHAPE))


DAMAGE = st.one_of(
    st.just(lambda _: None),
    st.just(np.transpose),
    st.sampled_from(list(TYPES.values())).map(lambda kind: partial(np.zeros_like, dtype=kind)),
    st.lists(st.sampled_from([0, 1, 2, 3, 4, 12, 16, 24, 96]), max_size=3).map(
        lambda s: partial(np.resize, new_shape=s)
    ),
    st.integers(-3, 3).map(lambda count: lambda values: np.atleast_1d(values)[:count]),
    st.integers(-3, 3).map(lambda count: lambda values: np.atleast_1d(values)[..., :count]),
)


@settings(max_examples=600)
@given(name=st.sampled_from([*FORMATS, "gpt-oss"]), damage=st.dictionaries(st.integers(0, 4), DAMAGE, min_size=1))
def test_damaged_tensors_give_one_line_or_a_weight_of_the_right_size(tmp_path_factory, name, damage):
    config, pack, _ = FORMATS.get(name, GPT_OSS)
    shape = (24, 96) if name in FORMATS else (2, 24, 96)
    parts, _ = pack(random_weight(*shape))
    damaged = {ending: damage.get(i, np.asarray)(values) for i, (ending, values) in enumerate(parts.items())}
    try:
        tensors = load(tmp_path_factory.getbasetemp(), config, {k: v for k, v in damaged.items() if v is not None})
        outcome = tensors.take("x.weight", *shape).to_float32()
    except ModelLoadError as error:
        outcome = str(error)
    assert "\n" not in outcome if isinstance(outcome, str) else outcome.shape == shape
