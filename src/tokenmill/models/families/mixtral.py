"""Builds Mixtral."""

from tokenmill.backends.ops import Routing
from tokenmill.models.blocks import Block, Mixture
from tokenmill.models.experts import count_experts, read_experts
from tokenmill.models.families.dense import Mistral
from tokenmill.models.scope import Scope


class Mixtral(Mistral):
    defaults = {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "sliding_window": None, "num_experts_per_tok": 2}
    defaults |= {"num_experts": 8}

    def mlp(self, scope: Scope, index: int) -> Block:
        scope = scope.holding("gate.weight", "mlp.", "block_sparse_moe.")
        count, top_k = count_experts(self.config)
        experts = read_experts(scope / "experts", count, self.mlp_width(index), self.width)
        return Mixture(scope.linear("gate", count, self.width, "exact"), Routing(top_k), experts, self.activation)
