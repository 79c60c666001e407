"""Builds Mixtral and OLMoE."""

from tokenmill.backends.ops import Routing
from tokenmill.models.blocks import Block, Mixture
from tokenmill.models.experts import count_experts, read_experts
from tokenmill.models.families.dense import Mistral
from tokenmill.models.families.llama import Llama
from tokenmill.models.family import sizes
from tokenmill.models.scope import Scope


class _WithExperts(Llama):
    def mlp(self, scope: Scope, index: int) -> Block:
        scope = scope.holding("gate.weight", "mlp.", "block_sparse_moe.")
        count, top_k = count_experts(self.config)
        experts = read_experts(scope / "experts", count, self.mlp_width(index), self.width)
        return Mixture(scope.linear("gate", count, self.width, "exact"), self.routing(top_k), experts, self.activation)

    def routing(self, top_k: int) -> Routing:
        return Routing(top_k)


class Mixtral(_WithExperts, Mistral):
    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None, "num_experts_per_tok": 2}
    defaults |= {"num_experts": 8}


class Olmoe(_WithExperts):
    defaults = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5, "num_experts": 64, "num_experts_per_tok": 8}
    defaults |= sizes(vocab=50304, hidden=2048, intermediate=2048, layers=16, heads=16)
    query_key_norms = "whole"

    def routing(self, top_k: int) -> Routing:
        return Routing(top_k, normalizes=self.config.flag("norm_topk_prob", False))
