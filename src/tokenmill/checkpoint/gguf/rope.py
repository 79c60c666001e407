"""GGUF's account of rotary positions, as a config's `rope_parameters`."""

from typing import Any

from tokenmill.checkpoint.dtypes import FLOAT_TYPES
from tokenmill.checkpoint.gguf.draft import Draft

_STILL = 1e29  # a divisor this large stands for a pair that does not turn


def rope_parameters(draft: Draft) -> dict[str, Any]:
    keys = draft.keys
    turning = keys.size("rope.dimension_count", draft.head_dim, high=draft.head_dim)
    if turning % 2:
        keys.fail(f"{turning} dimensions of a head cannot be rotated in pairs")
    settings: dict[str, Any] = {
        "rope_theta": keys.positive("rope.freq_base", 10000.0),
        # The half keeps the product from rounding down to one less.
        "partial_rotary_factor": min((turning + 0.5) / draft.head_dim, 1),
    }
    if original := keys.count("rope.scaling.original_context_length", 0):
        settings["original_max_position_embeddings"] = original
    scalings = [scaling for scaling in (_from_keys(draft), _from_tensors(draft, turning // 2)) if scaling]
    if len(scalings) > 1:
        draft.refuse("rope.scaling.factor together with a tensor of RoPE factors")
    return settings | (scalings[0] if scalings else {})


def _from_keys(draft: Draft) -> dict[str, Any]:
    keys = draft.keys
    kind = keys.choice("rope.scaling.type", ("none", "linear", "yarn", "longrope"), "linear")
    given = [key for key in ("rope.scaling.factor", "rope.scale_linear") if keys.get(key)]
    if kind == "longrope" and "rope_factors_long.weight" not in draft.tensors:
        keys.fail("rope.scaling.type is longrope, but the file lacks its factors; convert the model again")
    if kind in ("none", "longrope") or not given:
        return {}
    scaling: dict[str, Any] = {"rope_type": kind, "factor": keys.positive(given[0])}
    if kind == "yarn":
        draft.require("rope.scaling.yarn_ext_factor", 1)
        scaling["truncate"] = keys.flag("rope.scaling.yarn_truncate", True)
        scaling["beta_fast"] = keys.positive("rope.scaling.yarn_beta_fast", 32)
        scaling["beta_slow"] = keys.positive("rope.scaling.yarn_beta_slow", 1)
        # The converter also puts a config's `attn_factor` here, a correction below 1 that transformers ignores.
        if "rope.scaling.yarn_attn_factor" in keys and keys.positive("rope.scaling.yarn_attn_factor") >= 1:
            scaling["attention_factor"] = keys.positive("rope.scaling.yarn_attn_factor")
    return scaling


def _from_tensors(draft: Draft, pairs: int) -> dict[str, Any]:
    """These scalings arrive worked out, as a divisor for each frequency."""

    def divisors(name: str) -> list[float]:
        if name not in draft.tensors:
            draft.keys.fail(f"the tensor {name} is missing; convert the model again")
        if draft.tensors[name].shape != (pairs,) or draft.tensors[name].dtype not in FLOAT_TYPES:
            draft.misshapen(name)
        return [float(value) for value in draft.tensors.pop(name).to_float32()]

    if "rope_factors_long.weight" in draft.tensors:
        long, short = divisors("rope_factors_long.weight"), divisors("rope_factors_short.weight")
        magnitude = draft.keys.positive("rope.scaling.attn_factor", 1)
    elif "rope_freqs.weight" in draft.tensors:
        long = short = divisors("rope_freqs.weight")
        magnitude, turning = 1, long.count(1)
        if turning < pairs and 2 * pairs == draft.head_dim and min(long[turning:]) > _STILL:
            return {"rope_type": "proportional", "partial_rotary_factor": (turning + 0.25) / pairs}
    else:
        return {}
    return {"rope_type": "longrope", "long_factor": long, "short_factor": short, "attention_factor": magnitude}
