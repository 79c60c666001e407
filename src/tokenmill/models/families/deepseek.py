"""Builds DeepSeek V2 and V3, which have latent attention, and experts chosen by group beside shared ones."""

from dataclasses import replace

from tokenmill.backends.ops import Linear, Norm, PagedKv
from tokenmill.checkpoint.tensors import unpair
from tokenmill.models.blocks import Block, Mixture, Sum
from tokenmill.models.experts import count_experts, read_experts, read_routing
from tokenmill.models.families.llama import Llama
from tokenmill.models.families.mtp import WithMtpHead
from tokenmill.models.family import sizes
from tokenmill.models.mixers import LatentAttention
from tokenmill.models.scope import Scope, rearranged, split

_LATENT_EPSILON = 1e-6  # whatever rms_norm_eps says


class WithLatentAttention(Llama):
    """Replaces Llama's attention with multi-head latent attention (MLA)."""

    def head_shape(self, index: int) -> tuple[int, int]:
        return 1, self.config.size("qk_rope_head_dim")

    def mixer(self, scope: Scope, index: int) -> Block:
        config, scope, rope = self.config, scope / "self_attn", self.rope(index)
        rank, value_dim = config.size("kv_lora_rank"), config.size("v_head_dim", self.width // self.heads)
        nope_dim, rope_dim = config.size("qk_nope_head_dim"), config.size("qk_rope_head_dim")
        if rope is None or 2 * rope.pairs != rope_dim:
            config.fail("qk_rope_head_dim must be even, with no partial_rotary_factor")
        query_latent: Block = None
        if query_rank := config.count("q_lora_rank", 0):
            query_latent = scope.linear("q_a_proj", query_rank, self.width), self._latent_norm(scope, "q_a", query_rank)
        query_name = "q_b_proj" if query_rank else "q_proj"
        queries = scope.linear(query_name, self.heads * (nope_dim + rope_dim), query_rank or self.width)
        query_nope, query_rope = split(queries, nope_dim, rope_dim, heads=self.heads)
        compressed = scope.linear("kv_a_proj_with_mqa", rank + rope_dim, self.width, "sensitive")
        latent, key_rope = split(compressed, rank, rope_dim)
        if config.flag("rope_interleave", True):
            query_rope, key_rope = (rearranged(part, lambda t: unpair(t, rope_dim)) for part in (query_rope, key_rope))
        to_latent, from_latent = self._by_head(scope, rank, nope_dim, value_dim)
        return LatentAttention(
            query_latent,
            query_nope,
            query_rope,
            latent,
            key_rope,
            self._latent_norm(scope, "kv_a", rank),
            to_latent,
            from_latent,
            scope.linear("o_proj", self.width, self.heads * value_dim),
            PagedKv(1, rank + rope_dim, latent_dim=rank),
            (nope_dim + rope_dim) ** -0.5 * rope.score_gain,
            rope,
        )

    def _latent_norm(self, scope: Scope, name: str, rank: int) -> Norm:
        return replace(self.norm(scope, f"{name}_layernorm", rank), epsilon=_LATENT_EPSILON)

    def _by_head(self, scope: Scope, rank: int, nope_dim: int, value_dim: int) -> tuple[list[Linear], list[Linear]]:
        if "k_b_proj.weight" in scope:  # GGUF has them apart already
            keys = scope.tensor("k_b_proj.weight", self.heads, rank, nope_dim).unstack()
            values = scope.tensor("v_b_proj.weight", self.heads, value_dim, rank).unstack()
        else:
            fused = scope.tensor("kv_b_proj.weight", self.heads * (nope_dim + value_dim), rank)
            parts = fused.split(*[nope_dim, value_dim] * self.heads)
            keys, values = [part.transposed() for part in parts[::2]], parts[1::2]
        return [Linear(key, None, "sensitive") for key in keys], [Linear(value, None, "sensitive") for value in values]


class WithDeepseekExperts(WithMtpHead):
    """Replaces the MLP with routed and shared experts, in all but the first few layers."""

    def mtp_layer_index(self) -> int:
        return self.depth

    def is_dense(self, index: int) -> bool:
        config = self.config
        return index % config.size("moe_layer_freq", 1) > 0 or index < config.count("first_k_dense_replace", 0)

    def mlp(self, scope: Scope, index: int) -> Block:
        if self.is_dense(index):
            return super().mlp(scope, index)
        config = self.config
        scope, inner = scope / "mlp", config.size("moe_intermediate_size")
        count, _ = count_experts(config)
        experts = read_experts(scope / "experts", count, inner, self.width)
        routing = read_routing(config, scope.optional("gate.e_score_correction_bias", count))
        mixture = Mixture(scope.linear("gate", count, self.width, "exact"), routing, experts, self.activation)
        shared = config.count("n_shared_experts", 0)
        return Sum(mixture, self.gated_mlp(scope / "shared_experts", shared * inner)) if shared else mixture


class DeepseekV2(WithLatentAttention, WithDeepseekExperts):
    defaults = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
    defaults |= {"v_head_dim": 128, "n_shared_experts": 2, "scoring_func": "softmax", "topk_method": "greedy"}
    defaults |= {"vocab_size": 102400, "num_experts": 64, "moe_intermediate_size": 1407}


class DeepseekV3(DeepseekV2):
    defaults = {"max_position_embeddings": 4096, "scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 8}
    defaults |= {"topk_group": 4, "norm_topk_prob": True, "routed_scaling_factor": 2.5, "n_shared_experts": 1}
    defaults |= {"first_k_dense_replace": 3, "num_experts_per_tok": 8}
    defaults |= {"num_experts": 256, "moe_intermediate_size": 2048}
    defaults |= sizes(vocab=129280, hidden=7168, intermediate=18432, layers=61, heads=128)
