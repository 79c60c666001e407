"""Builds Qwen3-Next, Qwen3.5 and Qwen3.6, which have three layers of Gated DeltaNet to each of gated attention."""

from dataclasses import replace

import numpy as np

from tokenmill.backends.ops import Activation, Linear, Norm, PagedKv, Recurrence
from tokenmill.checkpoint.tensors import tiled_heads
from tokenmill.models.blocks import Block
from tokenmill.models.families.llama import FULL, LINEAR
from tokenmill.models.families.mtp import WithMtpHead
from tokenmill.models.families.qwen import WithSharedExpert
from tokenmill.models.family import require_multiple, sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.recurrent import MAX_RECURRENT_SIZE, DeltaNet, read_convolution
from tokenmill.models.scope import Scope, rearranged, split


class Qwen35(WithMtpHead):
    defaults = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
    defaults |= sizes(vocab=248320, hidden=4096, intermediate=12288, layers=32, heads=16)
    defaults |= {"num_key_value_heads": 4, "linear_num_key_heads": 16, "linear_key_head_dim": 128}
    defaults |= {"linear_num_value_heads": 32, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
    norms_add_one = True
    query_key_norms = "by head"
    layer_types = (FULL, LINEAR)

    def mtp_layer_index(self) -> int:
        full_layers = [index for index in range(self.depth) if self.layer_type(index) == FULL]
        return full_layers[0] if full_layers else self.config.fail("an MTP head needs a layer of full attention")

    def is_full_by_default(self, index: int) -> bool:
        return (index + 1) % self.config.size("full_attention_interval", 4) == 0

    def mixer(self, scope: Scope, index: int) -> Block:
        is_linear = self.layer_type(index) == LINEAR
        return self.delta_net(scope / "linear_attn") if is_linear else super().mixer(scope, index)

    def projections(self, scope: Scope, cache: PagedKv) -> list[Linear]:
        query = scope.linear("q_proj", 2 * self.heads * cache.head_dim, self.width)
        return [query, *(scope.linear(name, cache.heads * cache.head_dim, self.width) for name in ("k_proj", "v_proj"))]

    def attention(self, scope: Scope, index: int) -> Attention:
        attention = super().attention(scope, index)
        head_dim = attention.cache.head_dim
        query, gate = split(attention.query, head_dim, head_dim, heads=self.heads)
        return replace(attention, query=query, gate=gate)

    def delta_net(self, scope: Scope) -> DeltaNet:
        config = self.config
        config.choice("hidden_act", ("silu", "swish"), "silu")
        keys = ("linear_num_key_heads", "linear_key_head_dim", "linear_num_value_heads", "linear_value_head_dim")
        key_heads, key_dim, heads, value_dim = (config.size(key, high=MAX_RECURRENT_SIZE) for key in keys)
        require_multiple(config, "linear_num_value_heads", heads, "linear_num_key_heads", key_heads)
        channels = 2 * key_heads * key_dim + heads * value_dim
        convolution = read_convolution(scope / "conv1d", channels, config, "linear_conv_kernel_dim")
        decay_rate, dt_bias = scope.tensor("A_log", heads).computed("exp", np.exp), scope.tensor("dt_bias", heads)
        tiled = config.flag("linear_value_heads_tiled", False)  # as GGUF has them
        rule = Recurrence(key_heads, key_dim, heads, value_dim, decay_rate, dt_bias, tiled)
        if "in_proj_qkvz.weight" in scope:
            qkv, gate = self._split_qkvz(scope.linear("in_proj_qkvz", channels + heads * value_dim, self.width), rule)
        else:
            qkv = scope.linear("in_proj_qkv", channels, self.width)
            gate = scope.linear("in_proj_z", heads * value_dim, self.width)
        if "in_proj_ba.weight" in scope:
            both = scope.linear("in_proj_ba", 2 * heads, self.width, "exact")
            beta, dt = split(both, heads // key_heads, heads // key_heads, heads=key_heads)
        else:
            beta, dt = (scope.linear(name, heads, self.width, "exact") for name in ("in_proj_b", "in_proj_a"))
        norm = Norm(value_dim, self.epsilon, scope.tensor("norm.weight", value_dim))
        output = scope.linear("out_proj", self.width, heads * value_dim, "sensitive")
        if tiled:  # an adapter has the heads in transformers' order
            qkv, gate = (_with_tiled_outputs(layer, rule, value_dim) for layer in (qkv, gate))
            dt, beta = (_with_tiled_outputs(layer, rule, 1) for layer in (dt, beta))
            order = tuple(tiled_heads(heads * value_dim, key_heads, heads, value_dim).tolist())
            output = replace(output, origin=replace(output.origin, input_order=order) if output.origin else None)
        return DeltaNet(qkv, gate, dt, beta, convolution, rule, norm, self.gate_activation(), output)

    def gate_activation(self) -> Activation:
        return Activation("silu")

    def _split_qkvz(self, layer: Linear, rule: Recurrence) -> tuple[Linear, Linear]:
        """Splits off the gates, which Qwen3-Next stores beside each key head's query, key and values."""
        rows = np.arange(layer.weight.shape[0]).reshape(rule.key_heads, -1)
        values = rule.value_heads // rule.key_heads * rule.value_dim
        ends = np.cumsum([rule.key_dim, rule.key_dim, values])
        *qkv, gate = (part.reshape(-1) for part in np.split(rows, ends, axis=1))
        return rearranged(layer, lambda t: t.select(np.concatenate(qkv))), rearranged(layer, lambda t: t.select(gate))


def _with_tiled_outputs(layer: Linear, rule: Recurrence, head_dim: int) -> Linear:
    """Makes a layer whose value heads are already tiled move an adapter's rows in the same way."""
    order = tiled_heads(layer.weight.shape[0], rule.key_heads, rule.value_heads, head_dim)
    return replace(layer, origin=rearranged(layer, lambda tensor: tensor.select(order)).origin)


class Qwen35Moe(Qwen35, WithSharedExpert):
    defaults = {"norm_topk_prob": True, "num_key_value_heads": 2, "sliding_window": None}
    defaults |= sizes(vocab=248320, hidden=2048, intermediate=None, layers=40, heads=16)
    defaults |= {"num_experts": 256, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


class Qwen3Next(Qwen35Moe):
    defaults = {"num_experts_per_tok": 10, "num_experts": 512}
    defaults |= sizes(vocab=151936, hidden=2048, intermediate=5632, layers=48, heads=16)
