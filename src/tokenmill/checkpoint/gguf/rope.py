"""Translates GGUF's RoPE keys and tensors to a config's `rope_parameters`."""

from typing import Any

from tokenmill.checkpoint.dtypes import FLOAT_TYPES
from tokenmill.checkpoint.gguf.model import GgufModel

_UNROTATED = 1e29  # a divisor this large stands for a pair that is not rotated


def rope_parameters(model: GgufModel) -> dict[str, Any]:
    keys = model.keys
    rope_dim = keys.size("rope.dimension_count", model.head_dim, high=model.head_dim)
    if rope_dim % 2:
        keys.fail(f"{rope_dim} dimensions of a head cannot be rotated in pairs")
    settings: dict[str, Any] = {
        "rope_theta": keys.positive("rope.freq_base", 10000.0),
        # The half keeps the product from rounding down to one less.
        "partial_rotary_factor": min((rope_dim + 0.5) / model.head_dim, 1),
    }
    if original := keys.count("rope.scaling.original_context_length", 0):
        settings["original_max_position_embeddings"] = original
    scalings = [scaling for scaling in (_from_keys(model), _from_tensors(model, rope_dim // 2)) if scaling]
    if len(scalings) > 1:
        model.refuse("rope.scaling.factor together with a tensor of RoPE factors")
    return settings | (scalings[0] if scalings else {})


def _from_keys(model: GgufModel) -> dict[str, Any]:
    keys = model.keys
    rope_type = keys.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    factor_keys = [key for key in ("rope.scaling.factor", "rope.scale_linear") if keys.get(key)]
    if rope_type == "longrope" and "rope_factors_long.weight" not in model.tensors:
        keys.fail("rope.scaling.type is longrope, but the file lacks its factors; convert the model again")
    if rope_type in ("none", "longrope") or not factor_keys:
        return {}
    scaling: dict[str, Any] = {"rope_type": rope_type, "factor": keys.positive(factor_keys[0])}
    if rope_type == "yarn":
        model.require("rope.scaling.yarn_ext_factor", 1)
        scaling["truncate"] = keys.flag("rope.scaling.yarn_truncate", True)
        scaling["beta_fast"] = keys.positive("rope.scaling.yarn_beta_fast", 32)
        scaling["beta_slow"] = keys.positive("rope.scaling.yarn_beta_slow", 1)
        # The converter also puts a config's `attn_factor` here, a correction below 1 that transformers ignores.
        if "rope.scaling.yarn_attn_factor" in keys and keys.positive("rope.scaling.yarn_attn_factor") >= 1:
            scaling["attention_factor"] = keys.positive("rope.scaling.yarn_attn_factor")
    return scaling


def _from_tensors(model: GgufModel, pairs: int) -> dict[str, Any]:
    """Reads the RoPE scalings that GGUF stores precomputed, as a tensor with a divisor for each frequency."""

    def divisors(name: str) -> list[float]:
        if name not in model.tensors:
            model.keys.fail(f"the tensor {name} is missing; convert the model again")
        if model.tensors[name].shape != (pairs,) or model.tensors[name].dtype not in FLOAT_TYPES:
            model.misshapen(name)
        return [float(value) for value in model.tensors.pop(name).to_float32()]

    if "rope_factors_long.weight" in model.tensors:
        long, short = divisors("rope_factors_long.weight"), divisors("rope_factors_short.weight")
        magnitude = model.keys.positive("rope.scaling.attn_factor", 1)
    elif "rope_freqs.weight" in model.tensors:
        long = short = divisors("rope_freqs.weight")
        magnitude, rotated = 1, long.count(1)
        if rotated < pairs and 2 * pairs == model.head_dim and min(long[rotated:]) > _UNROTATED:
            return {"rope_type": "proportional", "partial_rotary_factor": (rotated + 0.25) / pairs}
    else:
        return {}
    return {"rope_type": "longrope", "long_factor": long, "short_factor": short, "attention_factor": magnitude}
