"""Builds Phi-1.5, Phi-2 and StableLM, which have LayerNorm and partial RoPE, and may run the MLP beside attention."""

from dataclasses import replace

import numpy as np

from tokenmill.backends.ops import Norm
from tokenmill.models.blocks import Block, Residual, Sum
from tokenmill.models.families.llama import Llama
from tokenmill.models.family import sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.scope import Scope


class _WithLayerNorm(Llama):
    defaults = {"layer_norm_eps": 1e-5}
    epsilon_key = "layer_norm_eps"

    def norm(self, scope: Scope, name: str, width: int | None = None) -> Norm:
        return scope.layer_norm(name, width or self.width, self.epsilon)

    def layer(self, scope: Scope, index: int) -> list[Block]:
        if not self.config.flag("use_parallel_residual", False):
            return super().layer(scope, index)
        return [Residual((self.norm(scope, "input_layernorm"), Sum(self.mixer(scope, index), self.mlp(scope, index))))]

    def attention(self, scope: Scope, index: int) -> Attention:
        attention = super().attention(scope, index)
        if not self.config.flag("qk_layernorm", False):
            return attention
        cache = attention.cache
        query_norm = self.head_norm(scope, "q_layernorm", self.heads, cache.head_dim)
        key_norm = self.head_norm(scope, "k_layernorm", cache.heads, cache.head_dim)
        return replace(attention, query_norm=query_norm, key_norm=key_norm)

    def head_norm(self, scope: Scope, name: str, heads: int, head_dim: int) -> Norm:
        return self.norm(scope, name, head_dim)


class Phi(_WithLayerNorm):
    defaults = {"partial_rotary_factor": 0.5, "hidden_act": "gelu_new", "use_parallel_residual": True}
    defaults |= sizes(vocab=51200, hidden=2048, intermediate=8192, layers=24, heads=32)
    last_norm = "final_layernorm"
    output_projection = "dense"

    def mlp(self, scope: Scope, index: int) -> Block:
        inner = self.mlp_width(index)
        return scope.linear("mlp.fc1", inner, self.width), self.activation, scope.linear("mlp.fc2", self.width, inner)


class StableLm(_WithLayerNorm):
    defaults = {"max_position_embeddings": 4096, "partial_rotary_factor": 0.25, "num_key_value_heads": 32}
    defaults |= sizes(vocab=50304, hidden=2560, intermediate=6912, layers=32, heads=32)

    def head_norm(self, scope: Scope, name: str, heads: int, head_dim: int) -> Norm:
        """Returns a norm with separate weights for each head, and no bias."""
        stacked = scope.optional(f"{name}.weight", heads, head_dim)  # as GGUF has them
        parts = [stacked] if stacked else [scope.tensor(f"{name}.norms.{i}.weight", head_dim) for i in range(heads)]
        weight = parts[0].computed("heads", lambda _: np.stack([part.to_float32() for part in parts]), heads * head_dim)
        return Norm(head_dim, self.epsilon, weight, centered=True)
