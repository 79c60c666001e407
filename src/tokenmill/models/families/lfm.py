"""Builds LFM2, its mixture of experts, and LFM3, in which most layers mix tokens by a short convolution."""

from dataclasses import replace
from typing import ClassVar

from tokenmill.arithmetic import round_up
from tokenmill.backends.ops import Expert, Routing
from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import Block, GatedMlp, Mixture
from tokenmill.models.experts import count_experts, read_experts
from tokenmill.models.families.llama import FULL, SLIDING, Llama
from tokenmill.models.family import sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.recurrent import ShortConvolution, read_convolution
from tokenmill.models.rope import Rope
from tokenmill.models.scope import Scope, split

CONV = "conv"
_LFM3_ROPES = {FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5}}
_LFM3_ROPES |= {SLIDING: {"rope_theta": 1e4}}


class _Lfm(Llama):
    defaults = {"max_position_embeddings": 128000, "norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3}
    defaults |= {"tie_word_embeddings": True, "num_key_value_heads": 8}
    norms: tuple[str | None, ...] = ("operator_norm", None, "ffn_norm", None)
    last_norm = "embedding_norm"
    epsilon_key = "norm_eps"
    query_key_norms = "by head"
    layer_types: ClassVar[tuple[str, ...]] = (FULL, CONV)

    def __init__(self, config: Config, weights: Scope) -> None:
        if "tie_embedding" in config:
            config = config.with_values({"tie_word_embeddings": config.flag("tie_embedding", True)})
        super().__init__(config, weights)

    def rope(self, index: int) -> Rope | None:
        return None if self.layer_type(index) == CONV else super().rope(index)

    def mixer(self, scope: Scope, index: int) -> Block:
        if self.layer_type(index) != CONV:
            return super().mixer(scope, index)
        scope, width = scope / "conv", self.width
        input_gate, output_gate, value = split(scope.linear("in_proj", 3 * width, width), width, width, width)
        convolution = read_convolution(scope / "conv", width, self.config, "conv_L_cache", applies_silu=False)
        return ShortConvolution(input_gate, output_gate, value, convolution, scope.linear("out_proj", width, width))

    def mlp(self, scope: Scope, index: int) -> Block:
        scope, inner = scope / "feed_forward", self.mlp_width(index)
        gate, up = (scope.linear(name, inner, self.width) for name in ("w1", "w3"))
        down = scope.linear("w2", self.width, inner, "sensitive" if index == self.depth - 1 else "plain")
        return GatedMlp(Expert(gate, up, down), self.activation)


class Lfm2(_Lfm):
    defaults = {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256}
    defaults |= sizes(vocab=65536, hidden=2560, intermediate=12288, layers=32, heads=32)
    output_projection = "out_proj"
    query_key_norm_suffix = "layernorm"

    def is_full_by_default(self, index: int) -> bool:
        return "full_attn_idxs" not in self.config or index in self.config.token_ids("full_attn_idxs")

    def mlp_width(self, index: int) -> int:
        config = self.config
        inner = config.size("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
        if not config.flag("block_auto_adjust_ff_dim", False):
            return inner
        inner = 2 * inner // 3
        if "block_ffn_dim_multiplier" not in config:
            return inner
        return round_up(int(config.positive("block_ffn_dim_multiplier") * inner), config.size("block_multiple_of"))


class Lfm2Moe(Lfm2):
    defaults = {"moe_intermediate_size": 1792, "num_experts": 32, "num_experts_per_tok": 4, "hidden_size": 2048}
    defaults |= {"intermediate_size": 7168}

    def mlp_width(self, index: int) -> int:
        return self.config.size("intermediate_size")

    def mlp(self, scope: Scope, index: int) -> Block:
        config = self.config
        if index < config.count("num_dense_layers", 2):
            return super().mlp(scope, index)
        scope, (count, top_k) = scope / "feed_forward", count_experts(config)
        routing = Routing(
            top_k,
            normalizes=config.flag("norm_topk_prob", True),
            is_sigmoid=True,
            scale=config.positive("routed_scaling_factor", 1),
            choice_bias=scope.tensor("expert_bias", count) if config.flag("use_expert_bias", True) else None,
        )
        experts = read_experts(scope / "experts", count, config.size("moe_intermediate_size"), self.width)
        return Mixture(scope.linear("gate", count, self.width, "exact"), routing, experts, self.activation)


class Lfm3(_Lfm):
    defaults = {"conv_L_cache": 7, "sliding_window": 256, "num_key_value_heads": 4, "head_dim": 128}
    defaults |= sizes(vocab=128000, hidden=2048, intermediate=7680, layers=24, heads=16)
    defaults |= {"rope_parameters": _LFM3_ROPES}
    layer_types = (FULL, SLIDING, CONV)
    sliding_theta_key = "rope_theta"

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config, weights)
        if self.config.flag("use_sandwich_norm", True):
            self.norms = ("operator_norm", "post_operator_norm", "ffn_norm", "post_ffn_norm")

    def layer_type(self, index: int) -> str:
        if "layer_types" in self.config:
            return super().layer_type(index)
        return (SLIDING if index else CONV, CONV, FULL, CONV)[index % 4]

    def attention(self, scope: Scope, index: int) -> Attention:
        attention = super().attention(scope, index)
        if not self.config.flag("use_attention_gate", True):
            return attention
        name = "g_proj" if "g_proj.weight" in scope else "gate_proj"
        return replace(attention, gate=scope.linear(name, self.heads, self.width, "exact"))
