"""Builds Muse Glimmer's text model, which has gated attention, and three sliding layers to each without RoPE."""

from dataclasses import replace

from tokenmill.backends.ops import Norm
from tokenmill.models.blocks import Block, scaled
from tokenmill.models.families.gemma import Gemma2
from tokenmill.models.family import sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.rope import Rope
from tokenmill.models.scope import Scope


class MuseGlimmer(Gemma2):
    defaults = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "post_norm_eps": 1e-8, "sliding_window": 2048}
    defaults |= {"num_key_value_heads": 2, "head_dim": 128, "hidden_activation": "silu", "tie_word_embeddings": False}
    defaults |= {"qk_scale_factor": 3.87, "output_multiplier": 0.19611613513818404}
    defaults |= {"attn_logit_softcapping": None, "final_logit_softcapping": 20.0}
    defaults |= sizes(vocab=202048, hidden=6656, intermediate=19968, layers=52, heads=32)

    def after_embedding(self) -> Block:
        return Norm(self.width, self.epsilon)

    def after_head(self) -> Block:
        return scaled(self.config.positive("output_multiplier")), super().after_head()

    def norm(self, scope: Scope, name: str, width: int | None = None) -> Norm:
        if name == self.last_norm:  # the only one that does not add 1 to its weight
            return Norm(self.width, self.epsilon, scope.tensor(f"{name}.weight", self.width))
        norm = super().norm(scope, name, width)
        return replace(norm, epsilon=self.config.positive("post_norm_eps")) if name.startswith("post_") else norm

    def attention(self, scope: Scope, index: int) -> Attention:
        attention = super().attention(scope, index)
        head_dim = attention.cache.head_dim
        # Only GGUF has weights for these, and they hold the scale factor.
        norms = [Norm(head_dim, self.epsilon, scope.optional(f"{part}_norm.weight", head_dim)) for part in "qk"]
        gate = scope.linear("gate_proj", self.heads * head_dim, self.width)
        scale = self.config.positive("qk_scale_factor") * head_dim**-0.5
        return replace(attention, query_norm=norms[0], key_norm=norms[1], gate=gate, scale=scale)

    def is_full_by_default(self, index: int) -> bool:
        return (self.depth - 1 - index) % 4 == 0

    def rope(self, index: int) -> Rope | None:
        rope = super().rope(index)
        if rope and "layer_rope_theta" in self.config:
            return rope if self.config.choices("layer_rope_theta", (0, rope.theta), self.depth)[index] else None
        return None if self.is_full_by_default(index) else rope
