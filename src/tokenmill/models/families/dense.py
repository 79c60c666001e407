"""Builds the families that differ from Llama only in switches or in a few numbers."""

from dataclasses import replace
from functools import cached_property

from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import Block, scaled
from tokenmill.models.families.llama import FULL, SLIDING, Llama
from tokenmill.models.family import sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.rope import Rope
from tokenmill.models.scope import Scope

_MINISTRAL3_ROPE = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 16384}
_MINISTRAL3_ROPE |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}


class Mistral(Llama):
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    defaults |= {"intermediate_size": 14336}
    layer_types = (FULL, SLIDING)
    full_period = None


class Ministral3(Llama):
    defaults = {"max_position_embeddings": 262144, "rms_norm_eps": 1e-5, "num_key_value_heads": 8, "head_dim": 128}
    defaults |= sizes(vocab=131072, hidden=4096, intermediate=14336, layers=34, heads=32)
    defaults |= {"rope_theta": 1e6, "rope_parameters": _MINISTRAL3_ROPE}
    layer_types = (FULL, SLIDING)
    full_period = None
    scales_queries = True

    def attention(self, scope: Scope, index: int) -> Attention:
        return replace(super().attention(scope, index), query_rope=self._query_rope)

    @cached_property
    def _query_rope(self) -> Rope | None:
        if not (self.config.get("rope_parameters") or self.config.get("rope_scaling")):
            self.config.fail("rope_parameters is empty; fill it in, or remove it")
        rope = self.rope(0)
        return rope.for_queries() if rope else None


class Phi3(Llama):
    defaults = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    defaults |= sizes(vocab=32064, hidden=3072, intermediate=8192, layers=32, heads=32)
    layer_types = (FULL, SLIDING)
    full_period = None

    def _rope_config(self, layer_type: str) -> Config:
        config, key = super()._rope_config(layer_type), "original_max_position_embeddings"
        is_in_section = any(key in config.section(name) for name in ("rope_scaling", "rope_parameters"))
        return config if is_in_section else config.with_defaults({key: 4096})


class Olmo2(Llama):
    defaults = {"rms_norm_eps": 1e-5, "vocab_size": 50304}
    norms = (None, "post_attention_layernorm", None, "post_feedforward_layernorm")
    query_key_norms = "whole"


class Olmo3(Olmo2):
    defaults = {"rope_theta": 500000.0, "sliding_window": 4096}
    layer_types = (FULL, SLIDING)
    full_period = 4
    sliding_theta_key = "rope_theta"


class Glm(Llama):
    defaults = {"max_position_embeddings": 131072, "rms_norm_eps": 1.5625e-07, "partial_rotary_factor": 0.5}
    defaults |= {"num_key_value_heads": 2, "head_dim": 128}
    defaults |= sizes(vocab=151552, hidden=4096, intermediate=13696, layers=40, heads=32)
    rope_is_interleaved = True


class Glm4(Glm):
    norms = ("input_layernorm", "post_self_attn_layernorm", "post_attention_layernorm", "post_mlp_layernorm")


class SeedOss(Llama):
    defaults = {"max_position_embeddings": 524288, "num_key_value_heads": 8, "head_dim": 128}
    defaults |= sizes(vocab=155136, hidden=4096, intermediate=27648, layers=64, heads=80)


class SmolLm3(Llama):
    """Builds SmolLM3, in which every fourth layer has no RoPE. Only those layers may have a sliding window."""

    defaults = {"max_position_embeddings": 32768, "rope_theta": 2e6, "tie_word_embeddings": True}
    defaults |= {"num_key_value_heads": 4}
    defaults |= sizes(vocab=128256, hidden=2048, intermediate=11008, layers=36, heads=16)
    layer_types = (FULL, SLIDING)
    window_is_optional = True

    def is_full_by_default(self, index: int) -> bool:
        return self.rope(index) is not None

    def rope(self, index: int) -> Rope | None:
        if "no_rope_layers" in self.config:  # despite its name, 1 means that the layer has RoPE
            return super().rope(index) if self.config.choices("no_rope_layers", (0, 1), self.depth)[index] else None
        return super().rope(index) if (index + 1) % self.config.size("no_rope_layer_interval", 4) else None


class Granite(Llama):
    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config, weights)
        self.residual_scale = self.config.positive("residual_multiplier", 1)

    def after_embedding(self) -> Block:
        return scaled(self.config.positive("embedding_multiplier", 1))

    def after_head(self) -> Block:
        return scaled(1 / self.config.positive("logits_scaling", 1))

    def attention(self, scope: Scope, index: int) -> Attention:
        return replace(super().attention(scope, index), scale=self.config.positive("attention_multiplier", 1))
