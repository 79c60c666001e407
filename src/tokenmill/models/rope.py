"""Computes rotary position embeddings (RoPE), in every way that a config spells and scales them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint.config import Config

Frequencies = NDArray[np.float32]
_QUERY_SCALING_KEY = "llama_4_scaling_beta"


@dataclass(frozen=True, eq=False)
class Rope:
    """Holds a layer's RoPE. A scaling that depends on the length uses max_model_len, so a token has one value."""

    rope_type: str
    settings: Config
    head_dim: int
    max_positions: int
    axes: tuple[int, ...] = ()
    growth: tuple[float, int] = (0, 1)

    @staticmethod
    def from_config(config: Config, head_dim: int, max_positions: int, *, scales_queries: bool = False) -> "Rope":
        section = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        # Older files keep some settings at the top level. Of those, only the original length overrides the section.
        theta = config.section("rope_parameters").get("rope_theta", config.get("rope_theta"))
        values = {"rope_theta": theta, "partial_rotary_factor": config.get("partial_rotary_factor")}
        values |= {key: value for key, value in section.values.items() if value is not None}
        if "original_max_position_embeddings" in config:
            values["original_max_position_embeddings"] = config.get("original_max_position_embeddings")
        settings = Config(section.source if section.values else config.source, values)
        refused = ("short_mscale", "long_mscale", *(() if scales_queries else (_QUERY_SCALING_KEY,)))
        for key, value in values.items():
            if isinstance(value, dict) or key in refused:
                settings.fail(f"{key} is not supported for this architecture")

        rope_type = settings.choice("rope_type" if "rope_type" in settings else "type", tuple(_SCALINGS), "default")
        if rope_type == "yarn" and "long_factor" in settings:  # as the first Phi-3 configs called it
            rope_type = "longrope"
        if rope_type == "default" and settings.positive("factor", 1.0) != 1:
            settings.fail("factor is given without a scaling; add its rope_type")
        rope = Rope(rope_type, settings, head_dim, max_positions)
        if not 0 < rope.pairs <= head_dim // 2:
            settings.fail(f"partial_rotary_factor does not fit heads of {head_dim} dimensions")
        if rope.theta <= 1:
            settings.fail("rope_theta must be above 1")
        rope.resolve(max_positions)  # a bad setting should fail before any weight is read
        return rope

    def with_axes(self, default_sections: tuple[int, ...]) -> "Rope":
        """Returns an interleaved M-RoPE. Pairs take the axes in turn, and time stands in for one that is full."""
        if not default_sections:
            return self
        sections = self.settings.with_defaults({"mrope_section": list(default_sections)}).numbers("mrope_section", 3)
        return replace(self, axes=tuple(i % 3 if i // 3 < sections[i % 3] else 0 for i in range(self.pairs)))

    def for_queries(self) -> "Rope":
        """Returns the RoPE for queries, which Llama 4's scaling enlarges with each multiple of the original context."""
        if not self.settings.get(_QUERY_SCALING_KEY):
            return self
        if 2 * self.pairs != self.head_dim:
            self.settings.fail(f"{_QUERY_SCALING_KEY} is not supported together with partial_rotary_factor")
        return replace(self, growth=(self.settings.positive(_QUERY_SCALING_KEY), self.original_positions))

    @property
    def pairs(self) -> int:
        return self.head_dim // 2 if self.rope_type == "proportional" else self.rotated_pairs

    @property
    def rotated_pairs(self) -> int:
        return int(self.head_dim * self.settings.positive("partial_rotary_factor", 1.0)) // 2

    @property
    def theta(self) -> float:
        return self.settings.positive("rope_theta", 10000.0)

    @property
    def original_positions(self) -> int:
        return self.settings.size("original_max_position_embeddings", self.max_positions)

    @property
    def factor(self) -> float:
        implied = self.max_positions / self.original_positions if self.rope_type in ("yarn", "longrope", "su") else None
        return self.settings.positive("factor", implied)

    @property
    def longest_context(self) -> int:
        """Returns the context after scaling, since some configs state only the length before it."""
        if self.rope_type not in ("linear", "dynamic", "yarn"):
            return self.max_positions
        return max(self.max_positions, int(self.original_positions * self.factor))

    @property
    def score_gain(self) -> float:
        """Returns the factor that DeepSeek's attention applies to its scores, on top of RoPE's magnitude."""
        is_scaled = self.rope_type != "default" and self.settings.get("mscale_all_dim")
        return self.gain(self.settings.positive("mscale_all_dim")) ** 2 if is_scaled else 1

    def gain(self, weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(self.factor, 1))

    def resolve(self, max_model_len: int) -> tuple[Frequencies, float]:
        frequencies, magnitude = _SCALINGS[self.rope_type](self, max_model_len)
        return frequencies.astype(np.float32), magnitude

    def unscaled(self, theta: float | None = None) -> Frequencies:
        # Rounded to f32 at each stage, as in training: an error here is multiplied by the position.
        exponents = np.arange(self.pairs, dtype=np.float32) / np.float32(self.pairs)
        return np.asarray(1 / np.power(theta or self.theta, exponents, dtype=np.float64).astype(np.float32))


def _blend(rope: Rope, scaled_share: NDArray[np.floating]) -> Frequencies:
    share = np.clip(scaled_share, 0, 1).astype(np.float32)
    return np.asarray(rope.unscaled() / np.float32(rope.factor) * share + rope.unscaled() * (1 - share))


def _dynamic(rope: Rope, length: int) -> tuple[Frequencies, float]:
    growth = rope.factor * max(length / rope.max_positions, 1) - (rope.factor - 1)
    return rope.unscaled(rope.theta * growth ** (rope.pairs / max(rope.pairs - 1, 1))), 1.0


def _llama3(rope: Rope, _length: int) -> tuple[Frequencies, float]:
    low, high = rope.settings.positive("low_freq_factor"), rope.settings.positive("high_freq_factor")
    turns = rope.unscaled() * (rope.original_positions / math.tau)
    return _blend(rope, (high - turns) / max(high - low, 1e-6)), 1.0


def _yarn(rope: Rope, _length: int) -> tuple[Frequencies, float]:
    settings = rope.settings

    def correction_pair(key: str, default: float) -> float:
        """Returns the pair that makes as many rotations within the original context as the key says."""
        turns = settings.positive(key) if settings.get(key) else default
        return rope.pairs * math.log(rope.original_positions / (turns * math.tau), rope.theta)

    first, last = correction_pair("beta_fast", 32), correction_pair("beta_slow", 1)
    if settings.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * rope.pairs - 1)
    frequencies = _blend(rope, (np.arange(rope.pairs, dtype=np.float32) - first) / (last - first or 0.001))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        magnitude = rope.gain(settings.positive("mscale")) / rope.gain(settings.positive("mscale_all_dim"))
    else:
        magnitude = rope.gain(1)
    return frequencies, settings.positive("attention_factor", magnitude)


def _longrope(rope: Rope, length: int) -> tuple[Frequencies, float]:
    short, long = (rope.settings.positives(key, rope.pairs) for key in ("short_factor", "long_factor"))
    factors = np.array(long if length > rope.original_positions else short, np.float32)
    magnitude = math.sqrt(1 + math.log(max(rope.factor, 1), max(rope.original_positions, 2)))
    return rope.unscaled() / factors, rope.settings.positive("attention_factor", magnitude)


def _proportional(rope: Rope, _length: int) -> tuple[Frequencies, float]:
    frequencies = rope.unscaled() / np.float32(rope.settings.positive("factor", 1.0))
    frequencies[rope.rotated_pairs :] = 0
    return frequencies, 1.0


_SCALINGS: dict[str, Callable[[Rope, int], tuple[Frequencies, float]]] = {
    "default": lambda rope, _: (rope.unscaled(), 1.0),
    "mrope": lambda rope, _: (rope.unscaled(), 1.0),  # in text, its three axes all count the same positions
    "linear": lambda rope, _: (rope.unscaled() / np.float32(rope.factor), 1.0),
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "su": _longrope,  # the first name of longrope
    "proportional": _proportional,
}
