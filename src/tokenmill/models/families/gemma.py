"""Builds Gemma 1, 2 and 3."""

from dataclasses import replace

from tokenmill.backends.ops import Activation
from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import Block, scaled
from tokenmill.models.families.llama import FULL, SLIDING, Llama
from tokenmill.models.family import sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.scope import Scope


class Gemma(Llama):
    defaults = {"max_position_embeddings": 8192, "num_key_value_heads": 16, "head_dim": 256}
    defaults |= {"hidden_act": "gelu", "tie_word_embeddings": True}
    defaults |= sizes(vocab=256000, hidden=3072, intermediate=24576, layers=28, heads=16)
    norms_add_one = True

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config, weights)
        if self.activation == Activation("gelu"):  # the published configs say so, but mean its approximation
            self.activation = Activation("gelu_tanh")

    def after_embedding(self) -> Block:
        return scaled(self.width**0.5)


class Gemma2(Llama):
    # Published configs leave out whatever has its default value.
    defaults = {"hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "vocab_size": 256000}
    defaults |= {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256}
    defaults |= {"max_position_embeddings": 8192, "sliding_window": 4096, "tie_word_embeddings": True}
    defaults |= {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    defaults |= {"hidden_activation": "gelu_pytorch_tanh"}
    norms = ("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm")
    norms_add_one = True
    layer_types = (FULL, SLIDING)
    full_period = 2
    activation_key = "hidden_activation"

    def after_embedding(self) -> Block:
        return scaled(self.width**0.5)

    def after_head(self) -> Block:
        cap = self._cap("final_logit_softcapping")
        return Activation("soft_cap", limit=cap) if cap else None

    def attention(self, scope: Scope, index: int) -> Attention:
        scale = self.config.positive("query_pre_attn_scalar") ** -0.5
        return replace(super().attention(scope, index), scale=scale, cap=self._cap("attn_logit_softcapping"))

    def _cap(self, key: str) -> float:
        return self.config.positive(key) if self.config.get(key) else 0


class Gemma3(Gemma2):
    defaults = {"vocab_size": 262208, "max_position_embeddings": 131072, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
    defaults |= {"attn_logit_softcapping": None, "final_logit_softcapping": None}
    query_key_norms = "by head"
    sliding_theta_key = "rope_local_base_freq"
    full_period = 6
    full_period_key = "sliding_window_pattern"
    _is_bidirectional = False

    def check_causal(self) -> bool:
        self._is_bidirectional = self.config.get("use_bidirectional_attention") is True  # as in EmbeddingGemma
        return not self._is_bidirectional and super().check_causal()

    def window(self, index: int) -> int | None:
        window = super().window(index)
        return window // 2 + 1 if window and self._is_bidirectional else window  # the config's spans both sides
