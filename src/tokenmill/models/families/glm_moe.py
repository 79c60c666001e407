"""Builds GLM-4.5 to 4.7, which have DeepSeek-V3's experts and MTP head. GLM-4.7-Flash has its attention too."""

from dataclasses import replace

from tokenmill.models.families.deepseek import DeepseekV3, WithDeepseekExperts
from tokenmill.models.family import sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.scope import Scope

_SHARED_DEFAULTS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "norm_topk_prob": True, "rms_norm_eps": 1e-5}
_SHARED_DEFAULTS |= {"n_group": 1, "topk_group": 1, "n_shared_experts": 1, "first_k_dense_replace": 1}


class Glm4Moe(WithDeepseekExperts):
    defaults = {"max_position_embeddings": 131072, "partial_rotary_factor": 0.5, "num_key_value_heads": 8}
    defaults |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 1408, **_SHARED_DEFAULTS}
    defaults |= sizes(vocab=151552, hidden=4096, intermediate=10944, layers=46, heads=96)

    def attention(self, scope: Scope, index: int) -> Attention:
        attention = super().attention(scope, index)
        if not self.config.flag("use_qk_norm", False):
            return attention
        query_norm, key_norm = (self.norm(scope, name, attention.cache.head_dim) for name in ("q_norm", "k_norm"))
        return replace(attention, query_norm=query_norm, key_norm=key_norm)


class Glm4MoeLite(DeepseekV3):
    defaults = {"max_position_embeddings": 202752, "q_lora_rank": 768, "qk_nope_head_dim": 192, "v_head_dim": 256}
    defaults |= {"num_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1536, **_SHARED_DEFAULTS}
    defaults |= {"routed_scaling_factor": 1.8}
    defaults |= sizes(vocab=154880, hidden=2048, intermediate=10240, layers=47, heads=20)

    def is_dense(self, index: int) -> bool:
        if "mlp_layer_types" in self.config and index < self.depth:  # the list leaves out the MTP head
            return self.config.choices("mlp_layer_types", ("dense", "sparse"), self.depth)[index] == "dense"
        return super().is_dense(index)
