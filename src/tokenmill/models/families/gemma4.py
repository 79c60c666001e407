"""Builds Gemma 4's text model, with wider heads on full layers, shared KV caches, and per-layer embeddings."""

from dataclasses import dataclass, replace

from tokenmill.backends.ops import Activation, DiskTable, Norm, PagedKv, Routing, Tensor
from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import Block, Keep, Mixture, Residual, Step, Sum, scaled
from tokenmill.models.experts import count_experts, read_experts
from tokenmill.models.families.gemma import Gemma3
from tokenmill.models.families.llama import FULL, SLIDING
from tokenmill.models.mixers import Attention
from tokenmill.models.scope import Scope

_INPUTS = "layer inputs"
_ANY_DISTANCE = 2**24
_FULL_ROPE = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}
_ROPES = {FULL: _FULL_ROPE, SLIDING: {"rope_theta": 1e4}}


class Gemma4(Gemma3):
    defaults = {"vocab_size": 262144, "num_hidden_layers": 30, "sliding_window": 512, "global_head_dim": 512}
    defaults |= {"hidden_size_per_layer_input": 256, "rope_parameters": _ROPES}
    norms_add_one = False

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config, weights)
        self._num_cached_layers = self.depth - self.config.count("num_kv_shared_layers", 0)
        self._input_width = self.config.count("hidden_size_per_layer_input", 0)
        self._latest: dict[str, Attention] = {}  # the last attention of each layer type that has a cache

    def _layer_inputs(self) -> Block:
        input_width = self._input_width
        table = self.body.tensor(
            "embed_tokens_per_layer.weight", self.config.size("vocab_size"), self.depth * input_width
        )
        projection = self.body.linear("per_layer_model_projection", self.depth * input_width, self.width, "sensitive")
        norm = self.norm(self.body, "per_layer_projection_norm", input_width)
        from_embedding = (projection, scaled(self.width**-0.5), norm)
        inputs = _LayerInputs(DiskTable(table), input_width**0.5, from_embedding), scaled(2**-0.5)
        return Keep(_INPUTS, self.depth * input_width, inputs)

    def layer(self, scope: Scope, index: int) -> list[Block]:
        mixer_norms = self.norm(scope, "input_layernorm"), self.norm(scope, "post_attention_layernorm")
        mlp: Block = (self.norm(scope, "pre_feedforward_layernorm"), self.mlp(scope, index))
        if self.config.flag("enable_moe_block", False):
            dense_norm, sparse_norm = (self.norm(scope, f"post_feedforward_layernorm_{i}") for i in (1, 2))
            mlp = Sum((mlp, dense_norm), (self._mixture(scope), sparse_norm))
        blocks: list[Block] = [
            Residual((mixer_norms[0], self.mixer(scope, index), mixer_norms[1])),
            Residual((mlp, self.norm(scope, "post_feedforward_layernorm"))),
        ]
        if input_width := self._input_width:
            gate = scope.linear("per_layer_input_gate", input_width, self.width)
            back = scope.linear("per_layer_projection", self.width, input_width)
            norm = self.norm(scope, "post_per_layer_input_norm")
            layer_input = _GateLayerInput(self.activation, index * input_width, input_width)
            blocks.append(Residual((gate, layer_input, back, norm)))
            if not index:  # they are projected from the embeddings once those of any images are in place
                blocks.insert(0, self._layer_inputs())
        scalar = scope.optional("layer_scalar", 1)
        return [*blocks, scaled(float(scalar.to_float32()[0])) if scalar else None]

    def layer_type(self, index: int) -> str:
        return FULL if index == self.depth - 1 else super().layer_type(index)

    def head_shape(self, index: int) -> tuple[int, int]:
        config, (kv_heads, head_dim) = self.config, super().head_shape(index)
        if "per_layer_config" in config:
            by_layer = config.section("per_layer_config")
            key = next((key for key in by_layer.values if key.lstrip("0") == str(index or "")), "")
            overrides = by_layer.section(key)
            if others := overrides.values.keys() - {"num_key_value_heads", "head_dim"}:
                overrides.fail(f"{min(others)} is not supported for one layer")
            return overrides.size("num_key_value_heads", kv_heads), overrides.size("head_dim", head_dim)
        if self.layer_type(index) == SLIDING:
            return kv_heads, head_dim
        kv_heads = config.size("num_global_key_value_heads", kv_heads) if self._keys_are_values(index) else kv_heads
        return kv_heads, config.size("global_head_dim")

    def cache(self, index: int) -> PagedKv:
        cache = super().cache(index)
        if not (self.images and self.images.is_bidirectional):
            return cache
        # An image's tokens see all its later ones in the sliding layers, and none of them in the full layers.
        return replace(cache, max_ahead=_ANY_DISTANCE if self.layer_type(index) == SLIDING else 0)

    def attention(self, scope: Scope, index: int) -> Attention:
        cache, layer_type = self.cache(index), self.layer_type(index)
        queries, keys = self.heads * cache.head_dim, cache.heads * cache.head_dim
        query, output = scope.linear("q_proj", queries, self.width), scope.linear("o_proj", self.width, queries)
        rope, query_norm = self.rope(index), self.norm(scope, "q_norm", cache.head_dim)
        attention = Attention(query, None, None, output, cache, 1, rope, query_norm)
        if index >= self._num_cached_layers:
            earlier = self._latest.get(layer_type)
            if earlier is None or (earlier.cache.heads, earlier.cache.head_dim) != (cache.heads, cache.head_dim):
                self.config.fail(
                    f"num_kv_shared_layers leaves layer {index} without an earlier one of its kind and shape"
                )
            scope.ignore("k_proj.weight", "v_proj.weight", "k_norm.weight")
            return replace(attention, cache=earlier.cache)
        self._latest[layer_type] = replace(
            attention,
            key=scope.linear("k_proj", keys, self.width),
            value=None if self._keys_are_values(index) else scope.linear("v_proj", keys, self.width, "sensitive"),
            key_norm=self.norm(scope, "k_norm", cache.head_dim),
            value_norm=Norm(cache.head_dim, self.epsilon),
        )
        return self._latest[layer_type]

    def mlp_width(self, index: int) -> int:
        is_doubled = self.config.flag("use_double_wide_mlp", False) and index >= self._num_cached_layers
        return super().mlp_width(index) * (2 if is_doubled else 1)

    def _keys_are_values(self, index: int) -> bool:
        return self.config.flag("attention_k_eq_v", False) and self.layer_type(index) == FULL

    def _mixture(self, scope: Scope) -> Mixture:
        count, top_k = count_experts(self.config, "top_k_experts")
        scale = scope.tensor("router.scale", self.width).computed("per root width", lambda w: w * len(w) ** -0.5)
        router = Norm(self.width, self.epsilon, scale), scope.linear("router.proj", count, self.width, "exact")
        routing = Routing(top_k, expert_scales=scope.tensor("router.per_expert_scale", count))
        experts = read_experts(scope / "experts", count, self.config.size("moe_intermediate_size"), self.width)
        return Mixture(router, routing, experts, self.activation, self.norm(scope, "pre_feedforward_layernorm_2"))


class Gemma4Unified(Gemma4):
    """Builds Gemma 4 12B, which differs in how it takes images and audio."""

    defaults = {"hidden_size_per_layer_input": 0, "max_position_embeddings": 262144, "sliding_window": 1024}


@dataclass(frozen=True)
class _LayerInputs:
    """Computes the per-layer embeddings of all the layers, side by side."""

    table: DiskTable
    table_scale: float
    from_embedding: Block

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        return step.ops.add(step.run(self.from_embedding, x), step.ops.embed_from_disk(self.table), self.table_scale)


@dataclass(frozen=True)
class _GateLayerInput:
    activation: Activation
    first: int
    width: int

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        return step.ops.activate(x, self.activation, step.ops.columns(step.shared(_INPUTS), self.first, self.width))
