"""Reads a checkpoint's quantization config. A variant that is not implemented is refused by name.

The tensors themselves show which layers are quantized, and in which of a method's formats.
"""

import reprlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn

from tokenmill import validation
from tokenmill.checkpoint.config import Config

# Files that hold the settings where config.json does not, each with the method that it implies.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}

_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "MXFP8", "W8A16"),
    *("NVFP4", "W4A16_NVFP4", "MXFP4", "W4A16_MXFP4", "MIXED_PRECISION"),
)
_COMPRESSED_FORMATS = (
    *("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mxfp8-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision", "dense"),
)
_WITHOUT_IT = "use a checkpoint without it"

Layout = Literal["awq", "gptq", "gpt-oss", "scaled"]
TileShape = tuple[int, int]  # how many outputs and inputs share a scale


@dataclass(frozen=True)
class QuantConfig:
    layout: Layout
    tiles: frozenset[TileShape] = frozenset()  # beside one scale for a tensor or for a row, which are always allowed
    integer_bits: frozenset[int] = frozenset({8})
    zeros_less_one: bool = False  # GPTQ v1 stores each zero point minus one
    said_symmetric: bool = False


def read_quantization(folder: Path, config: Config) -> QuantConfig | None:
    for holder in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if holder.section(key).values:
                return _settings(holder.section(key))
    if isinstance(config.get("quantization"), dict):  # MLX's place for them
        return _settings(config.section("quantization"))
    for name, method in SIDE_FILES.items():
        if (folder / name).exists():
            return _settings(Config.read(folder / name), method)
    return None


def _settings(config: Config, implied: str | None = None) -> QuantConfig:
    if "quant_algo" in config or "quantization" in config:
        implied = "modelopt"
    elif "load_in_4bit" in config or "load_in_8bit" in config:
        implied = "bitsandbytes"
    method = config.get("quant_method", implied)
    if method is None:
        config.fail("quant_method is missing, as in MLX's checkpoints, which are not supported; use the original one")
    return _METHODS[_require(config, "quant_method", tuple(_METHODS), method)](config)


def _awq(config: Config) -> QuantConfig:
    for key in ("version", "format", "checkpoint_format"):
        _require(config, key, ("gemm",), "gemm")
    if config.get("backend") == "llm-awq":
        _refuse(config, "backend", "autoawq")
    bits_key, group_key = ("w_bit", "q_group_size") if "w_bit" in config else ("bits", "group_size")
    return QuantConfig("awq", _groups(config, group_key), _bits(config, bits_key, (4,)))


def _gptq(config: Config) -> QuantConfig:
    config.refuse_if_set(["is_marlin_format", "rotation", "adapter"], _WITHOUT_IT)
    _require(config, "pack_dtype", ("int32",), "int32")
    version_key = "checkpoint_format" if "checkpoint_format" in config else "format"
    version = _require(config, version_key, ("gptq", "gptq_v2"), "gptq")
    bits, tiles = _bits(config, "bits"), _groups(config, "group_size")
    for layers in _subsections(config, "dynamic"):
        if "bits" in layers:
            bits |= _bits(layers, "bits")
        tiles |= _groups(layers, "group_size")
    return QuantConfig("gptq", tiles, bits, zeros_less_one=version == "gptq", said_symmetric=config.flag("sym", False))


def _fp8(config: Config) -> QuantConfig:
    return QuantConfig("scaled", _blocks(config, "weight_block_size"), frozenset())


def _compressed_tensors(config: Config) -> QuantConfig:
    config.refuse_if_set(["transform_config"], _WITHOUT_IT)
    # In the dense format, pruned weights are plain zeros.
    _require(config.section("sparsity_config"), "format", ("dense",), "dense")
    _require(config, "format", _COMPRESSED_FORMATS, "dense")
    tiles: frozenset[TileShape] = frozenset()
    bits: frozenset[int] = frozenset()
    for group in _subsections(config, "config_groups"):
        _require(group, "format", _COMPRESSED_FORMATS, "dense")
        if (weights := group.section("weights")).values:
            group_bits = _bits(weights, "num_bits")
            if _require(weights, "type", ("int", "float"), "int") == "int":
                bits |= group_bits
            tiles |= _groups(weights, "group_size") | _blocks(weights, "block_structure")
    return QuantConfig("scaled", tiles, bits)


def _modelopt(config: Config) -> QuantConfig:
    config = config.section("quantization") if "quantization" in config else config
    tiles = {(1, 32)}
    for layers in (config, *_subsections(config, "quantized_layers")):
        if _require(layers, "quant_algo", _MODELOPT_ALGORITHMS, "FP8") == "FP8_PB_WO":
            tiles.add((layers.size("group_size", 128),) * 2)
    return QuantConfig("scaled", frozenset(tiles))


_METHODS: dict[str, Callable[[Config], QuantConfig]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": lambda _: QuantConfig("gpt-oss"),
}


def _subsections(config: Config, key: str) -> list[Config]:
    section = config.section(key)
    return [Config(section.source, values) for values in section.values.values() if isinstance(values, dict)]


def _bits(config: Config, key: str, supported: tuple[int, ...] = (4, 8)) -> frozenset[int]:
    if (bits := config.size(key)) not in supported:
        _refuse(config, key, " or ".join(map(str, supported)))
    return frozenset({bits})


def _groups(config: Config, key: str) -> frozenset[TileShape]:
    size = config.size(key, -1, low=-1)  # -1 is a whole row
    return frozenset({(1, size)} if size > 0 else ())


def _blocks(config: Config, key: str) -> frozenset[TileShape]:
    if key not in config:
        return frozenset()
    outputs, inputs = config.checked(validation.list_of, key, None, object, "a list of two sizes", 2)
    with config.blamed():
        return frozenset({(validation.integer(key, outputs, 1), validation.integer(key, inputs, 1))})


def _require(config: Config, key: str, supported: tuple[str, ...], default: object) -> str:
    """Returns a key's value if it is supported, in any letter case, and refuses the checkpoint otherwise."""
    value = config.get(key, default)
    for choice in supported:
        if isinstance(value, str) and value.lower() == choice.lower():
            return choice
    _refuse(config.with_defaults({key: value}), key, ", ".join(supported))


def _refuse(config: Config, key: str, supported: str) -> NoReturn:
    config.fail(f"{key} {reprlib.repr(config.get(key))} is not supported; use a checkpoint with {supported}")
