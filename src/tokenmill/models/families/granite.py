"""Builds Granite's mixtures of experts."""

from tokenmill.backends.ops import Expert, Routing
from tokenmill.models.blocks import Block, GatedMlp, Mixture, Sum
from tokenmill.models.experts import count_experts, read_experts
from tokenmill.models.families.dense import Granite
from tokenmill.models.scope import Scope


class GraniteMoe(Granite):
    defaults = {"num_experts": 8, "num_experts_per_tok": 2}

    def mlp(self, scope: Scope, index: int) -> Block:
        scope = scope / "block_sparse_moe"
        count, top_k = count_experts(self.config)
        stacked = scope.holding("input_linear.weight", "", "experts.")
        experts = read_experts(stacked, count, self.mlp_width(index), self.width)
        router = scope.linear("router" if "router.weight" in scope else "router.layer", count, self.width, "exact")
        return Mixture(router, Routing(top_k), experts, self.activation)


class GraniteMoeShared(GraniteMoe):
    """Adds an MLP that every token goes through, beside the experts."""

    def mlp(self, scope: Scope, index: int) -> Block:
        mixture = super().mlp(scope, index)
        return Sum(mixture, self.shared_mlp(scope)) if self.config.count("shared_intermediate_size", 0) else mixture

    def shared_mlp(self, scope: Scope) -> GatedMlp:
        scope, inner = scope / "shared_mlp", self.config.size("shared_intermediate_size")
        gate, up = scope.fused("input_linear", {"gate_proj": inner, "up_proj": inner}, self.width)
        return GatedMlp(Expert(gate, up, scope.linear("output_linear", self.width, inner)), self.activation)
