"""Builds gpt-oss, which has attention sinks, and experts with biases and a clamped gate."""

from dataclasses import replace

from tokenmill.backends.ops import Activation, Expert, Linear, Routing
from tokenmill.models.blocks import Block, Mixture
from tokenmill.models.experts import count_experts, read_experts
from tokenmill.models.families.llama import FULL, SLIDING, Llama
from tokenmill.models.family import sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.scope import Scope, split

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(Llama):
    defaults = {"max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 150000.0}
    defaults |= {"rope_parameters": _YARN, "num_experts": 128}
    defaults |= {"head_dim": 64, "num_key_value_heads": 8, "sliding_window": 128, "num_experts_per_tok": 4}
    defaults |= sizes(vocab=201088, hidden=2880, intermediate=2880, layers=36, heads=64)
    layer_types = (FULL, SLIDING)
    full_period = 2

    def attention(self, scope: Scope, index: int) -> Attention:
        return replace(super().attention(scope, index), sinks=scope.tensor("sinks", self.heads))

    def mlp(self, scope: Scope, index: int) -> Block:
        config, scope = self.config, scope / "mlp"
        count, top_k = count_experts(config)
        alpha, limit = config.positive("swiglu_alpha", 1.702), config.positive("swiglu_limit", 7)
        activation = Activation("clamped_silu", alpha, limit)
        experts = self._experts(scope / "experts", count, self.mlp_width(index))
        return Mixture(scope.linear("router", count, self.width, "exact"), Routing(top_k), experts, activation)

    def _experts(self, scope: Scope, count: int, inner: int) -> list[Expert]:
        def stacked(name: str, outputs: int, inputs: int) -> list[Linear]:
            """Reads every expert's layer. Floats are stored with the inputs first, and MXFP4 with the outputs first."""
            if f"{name}.weight" in scope:
                weights = scope.tensor(f"{name}.weight", count, outputs, inputs).unstack()
            else:
                weights = [weight.transposed() for weight in scope.tensor(name, count, inputs, outputs).unstack()]
            return list(map(Linear, weights, scope.tensor(f"{name}_bias", count, outputs).unstack()))

        if "gate_up_proj_bias" not in scope:
            return read_experts(scope, count, inner, self.width)
        # The gate's rows and the up projection's alternate.
        gate_up = (split(both, 1, 1, heads=inner) for both in stacked("gate_up_proj", 2 * inner, self.width))
        downs = stacked("down_proj", self.width, inner)
        return [Expert(gate, up, down) for (gate, up), down in zip(gate_up, downs, strict=True)]
