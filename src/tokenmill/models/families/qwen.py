"""Builds Qwen2 and Qwen3, and their mixtures of experts."""

from dataclasses import replace

from tokenmill.backends.ops import Routing
from tokenmill.models.blocks import Block, Mixture, Sum
from tokenmill.models.experts import count_experts, read_experts
from tokenmill.models.families.llama import FULL, SLIDING, Llama
from tokenmill.models.family import sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.scope import Scope


class Qwen2(Llama):
    defaults = {"max_position_embeddings": 32768, "sliding_window": 4096, "num_key_value_heads": 32}
    defaults |= sizes(vocab=151936, hidden=4096, intermediate=22016, layers=32, heads=32)
    layer_types = (FULL, SLIDING)
    window_is_optional = True

    def is_full_by_default(self, index: int) -> bool:
        return index < self.config.count("max_window_layers", 28)


class Qwen3(Qwen2):
    defaults = {"head_dim": 128}
    query_key_norms = "by head"


class Qwen3Moe(Qwen3):
    defaults = {"head_dim": None, "num_key_value_heads": 4, "num_experts_per_tok": 8}
    defaults |= sizes(vocab=151936, hidden=2048, intermediate=6144, layers=24, heads=32)
    defaults |= {"num_experts": 128, "moe_intermediate_size": 768}

    def is_full_by_default(self, index: int) -> bool:
        return False

    def attention(self, scope: Scope, index: int) -> Attention:
        if self.query_key_norms:
            self.config.flag("use_qk_norm", True)  # Qwen3-Coder's config says so, and transformers has them regardless
        return super().attention(scope, index)

    def mlp(self, scope: Scope, index: int) -> Block:
        config = self.config
        is_dense = index in config.token_ids("mlp_only_layers") or (index + 1) % config.size("decoder_sparse_step", 1)
        return super().mlp(scope, index) if is_dense else self.mixture(scope / "mlp")

    def mixture(self, scope: Scope) -> Block:
        count, top_k = count_experts(self.config)
        experts = read_experts(scope / "experts", count, self.config.size("moe_intermediate_size"), self.width)
        routing = Routing(top_k, normalizes=self.config.flag("norm_topk_prob", False))
        return Mixture(scope.linear("gate", count, self.width, "exact"), routing, experts, self.activation)


class WithSharedExpert(Qwen3Moe):
    """Adds an expert that every token goes through, scaled by a gate of its own."""

    def mixture(self, scope: Scope) -> Block:
        shared = self.gated_mlp(scope / "shared_expert", self.config.size("shared_expert_intermediate_size"))
        output_gate = scope.linear("shared_expert_gate", 1, self.width, "exact")
        return Sum(super().mixture(scope), replace(shared, output_gate=output_gate))


class Qwen2Moe(WithSharedExpert):
    defaults = {"num_key_value_heads": 16, "num_experts": 60, "num_experts_per_tok": 4}
    defaults |= {"moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632}
    defaults |= sizes(vocab=151936, hidden=2048, intermediate=5632, layers=24, heads=16)
    query_key_norms = None  # type: ignore[assignment]

    def is_full_by_default(self, index: int) -> bool:
        may_slide = index % 2 == 0 and index < self.config.count("max_window_layers", 28)
        return not (may_slide and self.config.flag("use_sliding_window", False))
