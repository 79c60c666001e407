"""Builds Nemotron-H and Granite 4, in which most layers have Mamba-2 in place of attention."""

import math
from dataclasses import replace

import numpy as np

from tokenmill.backends.ops import Norm, Recurrence
from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import Block, Mixture, Residual, Sum
from tokenmill.models.experts import count_experts, read_routing, read_ungated_experts
from tokenmill.models.families.granite import GraniteMoeShared
from tokenmill.models.families.llama import FULL, LINEAR, Llama
from tokenmill.models.family import require_multiple, sizes
from tokenmill.models.recurrent import MAX_RECURRENT_SIZE, Mamba2, read_convolution, select_channels
from tokenmill.models.rope import Rope
from tokenmill.models.scope import Scope, rearranged, split

_MLP, _MOE = "mlp", "moe"
_PATTERN = {"M": LINEAR, "*": FULL, "-": _MLP, "E": _MOE}


class WithMamba(Llama):
    """Reads Mamba-2 layers, under Granite's keys."""

    layer_type_aliases = {"mamba": LINEAR, "attention": FULL}

    def mamba(self, scope: Scope) -> Mamba2:
        config = self.config
        keys = ("mamba_n_groups", "mamba_d_state", "mamba_n_heads")
        groups, state_dim, heads = (config.size(key, high=MAX_RECURRENT_SIZE) for key in keys)
        require_multiple(config, "Mamba's heads", heads, "its groups", groups)
        if config.get("mamba_d_head") == "auto":
            head_dim = config.size("mamba_expand") * self.width // heads
        else:
            head_dim = config.size("mamba_d_head", high=MAX_RECURRENT_SIZE)
        inner, key_width = heads * head_dim, groups * state_dim
        channels = inner + 2 * key_width
        gate, xbc, dt = split(scope.linear("in_proj", inner + channels + heads, self.width), inner, channels, heads)
        order = np.r_[inner + key_width : channels, inner : inner + key_width, :inner]  # C, B and x
        convolution = read_convolution(scope / "conv1d", channels, config, "mamba_d_conv")
        vectors = scope.tensor("A_log", heads).computed("exp", np.exp), scope.tensor("dt_bias", heads)
        shape = (groups, state_dim, heads, head_dim)
        return Mamba2(
            rearranged(xbc, lambda tensor: tensor.select(order)),
            gate,
            replace(dt, precision="exact"),
            select_channels(convolution, order),
            Recurrence(*shape, *vectors, skip=scope.tensor("D", heads), dt_limit=_read_dt_limit(config)),
            Norm(inner // groups, self.epsilon, scope.tensor("norm.weight", inner)),
            scope.linear("out_proj", self.width, inner, "sensitive"),
        )


class GraniteHybrid(WithMamba, GraniteMoeShared):
    defaults = {"mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_head": "auto"}
    defaults |= {"mamba_d_conv": 4, "mamba_expand": 2, "shared_intermediate_size": 1024}
    layer_types = (FULL, LINEAR)
    full_period = None

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config.with_aliases({"layer_types": "layers_block_type"}), weights)

    def rope(self, index: int) -> Rope | None:
        has_rope = self.config.choice("position_embedding_type", ("rope", "nope"), "nope") == "rope"
        return super().rope(index) if has_rope else None

    def mixer(self, scope: Scope, index: int) -> Block:
        if self.layer_type(index) == FULL:
            return super().mixer(scope, index)
        self.config.choice("hidden_act", ("silu", "swish"), "silu")
        return self.mamba(scope / "mamba")

    def mlp(self, scope: Scope, index: int) -> Block:
        return super().mlp(scope, index) if self.config.count("num_local_experts", 1) else self.shared_mlp(scope)


class NemotronH(WithMamba):
    """Builds Nemotron-H, in which a layer is one block: a mixer, an MLP or experts. Its attention has no RoPE."""

    defaults = {"max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5, "mlp_hidden_act": "relu2"}
    defaults |= sizes(vocab=131072, hidden=4096, intermediate=21504, layers=4, heads=32)
    defaults |= {"num_key_value_heads": 8, "head_dim": 128, "layer_types": [LINEAR, _MOE, FULL, _MLP]}
    defaults |= {"mamba_n_heads": 128, "mamba_n_groups": 8, "mamba_d_state": 128, "mamba_d_head": 64, "mamba_d_conv": 4}
    defaults |= {"n_routed_experts": 8, "num_experts_per_tok": 2, "norm_topk_prob": True}
    defaults |= {"moe_intermediate_size": 7688, "moe_shared_expert_intermediate_size": 7688}
    defaults |= {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
    embedding_name = "embeddings"
    last_norm = "norm_f"
    epsilon_key = "layer_norm_epsilon"
    activation_key = "mlp_hidden_act"
    layer_types = tuple(_PATTERN.values())

    def __init__(self, config: Config, weights: Scope) -> None:
        spellings = {"mamba_n_heads": "mamba_num_heads", "mamba_d_head": "mamba_head_dim", "mamba_n_groups": "n_groups"}
        spellings |= {
            "mamba_d_state": "ssm_state_size",
            "mamba_d_conv": "conv_kernel",
            "head_dim": "attention_head_dim",
        }
        config = config.with_aliases(
            spellings | {"layer_types": "layers_block_type", "time_step_limit": "mamba_dt_limit"}
        )
        if "layer_types" not in config and "hybrid_override_pattern" in config:
            pattern = str(config.get("hybrid_override_pattern"))
            if unknown := set(pattern) - _PATTERN.keys():
                config.fail(f"hybrid_override_pattern has {min(unknown)!r}; each layer must be one of M, *, - and E")
            config = config.with_values({"layer_types": [_PATTERN[letter] for letter in pattern]})
        super().__init__(config, weights)
        self.depth = len(self.config.names("layer_types")) or self.config.fail("the list of layers is empty")

    def rope(self, index: int) -> Rope | None:
        return None

    def layer(self, scope: Scope, index: int) -> list[Block]:
        config, mixer, layer_type = self.config, scope / "mixer", self.layer_type(index)
        block: Block
        if layer_type == LINEAR:
            config.choice("mamba_hidden_act", ("silu", "swish"), "silu")
            block = self.mamba(mixer)
        elif layer_type == FULL:
            block = self.attention(mixer, index)
        else:
            block = self._experts(mixer) if layer_type == _MOE else self._mlp(mixer, config.size("intermediate_size"))
        return [Residual((self.norm(scope, "norm"), block))]

    def _mlp(self, scope: Scope, inner: int) -> Block:
        up, down = scope.linear("up_proj", inner, self.width), scope.linear("down_proj", self.width, inner)
        return up, self.activation, down

    def _experts(self, scope: Scope) -> Block:
        config = self.config
        (count, _), width = count_experts(config), config.size("moe_latent_size", self.width)
        experts = read_ungated_experts(scope / "experts", count, config.size("moe_intermediate_size"), width)
        routing = read_routing(config, scope.tensor("gate.e_score_correction_bias", count))
        mixture = Mixture(scope.linear("gate", count, self.width, "exact"), routing, experts, self.activation)
        shared = self._mlp(scope / "shared_experts", config.size("moe_shared_expert_intermediate_size"))
        if "moe_latent_size" not in config:
            return Sum(mixture, shared)
        to_latent = scope.linear("fc1_latent_proj", width, self.width, "sensitive")
        from_latent = scope.linear("fc2_latent_proj", self.width, width, "sensitive")
        return Sum((replace(mixture, before_experts=to_latent), from_latent), shared)


def _read_dt_limit(config: Config) -> tuple[float, float]:
    match config.get("time_step_limit", [0, None]):
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high:
            return low, high
        # JSON has no infinity, so it is written in several ways.
        case [int() | float() as low, None | "Infinity" | {"__float__": "Infinity"}] if 0 <= low < math.inf:
            return low, math.inf
    config.fail("time_step_limit must be two numbers, from 0 upwards and the lower first")
