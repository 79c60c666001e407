"""Builds Llama, which most families extend."""

from dataclasses import replace
from typing import ClassVar, Literal

from tokenmill.backends.ops import Expert, Linear, Norm, PagedKv
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import unpair
from tokenmill.models.blocks import Block, GatedMlp, ImageEmbeddings, Residual
from tokenmill.models.decoder import Decoder
from tokenmill.models.family import ACTIVATIONS, Family, require_multiple, sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.rope import Rope
from tokenmill.models.scope import Scope, rearranged

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
# A text model's tensors have one of these prefixes, alone or inside a multimodal checkpoint.
_BODIES = (
    "model.language_model.",
    "model.text_model.",
    "language_model.model.",
    "language_model.",
    "backbone.",
    "",
    "model.",
)
_CHECKED_LAYERS = 8  # enough to meet each kind of layer


class Llama(Family):
    """Builds a decoder. A family sets the switches below, and overrides methods for what they cannot express."""

    defaults = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
    defaults |= sizes(vocab=32000, hidden=4096, intermediate=11008, layers=32, heads=32)
    # These name the norms before and after the mixer, and before and after the MLP.
    norms: tuple[str | None, ...] = ("input_layernorm", None, "post_attention_layernorm", None)
    embedding_name: ClassVar[str] = "embed_tokens"
    last_norm: ClassVar[str] = "norm"
    norms_add_one: ClassVar[bool] = False
    epsilon_key: ClassVar[str] = "rms_norm_eps"
    output_projection: ClassVar[str] = "o_proj"
    query_key_norms: ClassVar[Literal["by head", "whole"] | None] = None
    query_key_norm_suffix: ClassVar[str] = "norm"
    rope_is_interleaved: ClassVar[bool] = False
    scales_queries: ClassVar[bool] = False
    layer_types: ClassVar[tuple[str, ...]] = (FULL,)
    layer_type_aliases: ClassVar[dict[str, str]] = {}
    full_period: ClassVar[int | None] = 1  # every nth layer is FULL, and the others are the last of `layer_types`
    full_period_key: ClassVar[str | None] = None  # the config's key that overrides `full_period`
    window_is_optional: ClassVar[bool] = False  # the sliding window applies only with use_sliding_window
    sliding_theta_key: ClassVar[str | None] = None  # set if sliding layers have a separate, unscaled RoPE
    activation_key: ClassVar[str] = "hidden_act"

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config, weights)
        config = self.config
        self.body = weights.holding(f"{self.last_norm}.weight", *_BODIES)
        self.width = config.size("hidden_size")
        self.depth = config.size("num_hidden_layers")
        self.heads = config.size("num_attention_heads")
        self.epsilon = config.positive(self.epsilon_key)
        self.activation = ACTIVATIONS[config.choice(self.activation_key, tuple(ACTIVATIONS), "silu")]
        self.residual_scale = 1.0
        self._ropes: dict[str, Rope] = {}

    def check_config(self) -> None:
        for index in range(min(self.depth, _CHECKED_LAYERS)):
            self.rope(index)

    def build(self) -> Decoder:
        tied = self.config.flag("tie_word_embeddings", False)
        embedding = self.body.embedding(self.embedding_name, self.config.size("vocab_size"), self.width, tied=tied)
        layers = [self.image_embeddings(0), self.before_layers()]
        for index in range(self.depth):
            layers += [*self.layer(self.body / "layers" / index, index), self.image_embeddings(index + 1)]
        head = self.weights.head(embedding, tied=tied)
        blocks = (self.after_embedding(), *layers, self.before_head(self.body, self.last_norm), head, self.after_head())
        context = self.config.size("max_position_embeddings")
        longest = min((rope.longest_context for rope in self._ropes.values()), default=context)
        return Decoder.of(embedding, blocks, context, longest)

    def image_embeddings(self, part: int) -> Block:
        return ImageEmbeddings(part, self.images.parts) if self.images and part < self.images.parts else None

    def after_embedding(self) -> Block:
        return None

    def before_layers(self) -> Block:
        return None

    def before_head(self, scope: Scope, norm_name: str) -> Block:
        return self.norm(scope, norm_name)

    def after_head(self) -> Block:
        return None

    def layer(self, scope: Scope, index: int) -> list[Block]:
        norms = [self.norm(scope, name) if name else None for name in self.norms]
        return [
            Residual((norms[0], self.mixer(scope, index), norms[1]), self.residual_scale),
            Residual((norms[2], self.mlp(scope, index), norms[3]), self.residual_scale),
        ]

    def norm(self, scope: Scope, name: str, width: int | None = None) -> Norm:
        width = width or self.width
        weight = scope.tensor(f"{name}.weight", width)
        return Norm(width, self.epsilon, weight.computed("1+", lambda w: 1 + w) if self.norms_add_one else weight)

    def mixer(self, scope: Scope, index: int) -> Block:
        return self.attention(scope / "self_attn", index)

    def attention(self, scope: Scope, index: int) -> Attention:
        cache, rope = self.cache(index), self.rope(index)
        head_dim = cache.head_dim
        query, key, value = self.projections(scope, cache)
        if rope and self.rope_is_interleaved:
            query, key = (rearranged(part, lambda t: unpair(t, head_dim, 2 * rope.pairs)) for part in (query, key))
        output = scope.linear(self.output_projection, self.width, self.heads * head_dim)
        attention = Attention(query, key, replace(value, precision="sensitive"), output, cache, head_dim**-0.5, rope)
        if not self.query_key_norms:
            return attention
        heads, kv_heads = (1, 1) if self.query_key_norms == "by head" else (self.heads, cache.heads)
        query_norm = self.norm(scope, f"q_{self.query_key_norm_suffix}", heads * head_dim)
        key_norm = self.norm(scope, f"k_{self.query_key_norm_suffix}", kv_heads * head_dim)
        return replace(attention, query_norm=query_norm, key_norm=key_norm)

    def projections(self, scope: Scope, cache: PagedKv) -> list[Linear]:
        queries, keys = self.heads * cache.head_dim, cache.heads * cache.head_dim
        return scope.fused("qkv_proj", {"q_proj": queries, "k_proj": keys, "v_proj": keys}, self.width)

    def head_shape(self, index: int) -> tuple[int, int]:
        """Returns the number of KV heads of a layer, and their size."""
        kv_heads = self.config.size("num_key_value_heads", self.heads)
        return kv_heads, self.config.size("head_dim", self.width // self.heads)

    def cache(self, index: int) -> PagedKv:
        kv_heads, head_dim = self.head_shape(index)
        require_multiple(self.config, "num_attention_heads", self.heads, "num_key_value_heads", kv_heads)
        return PagedKv(kv_heads, head_dim, self.window(index))

    def window(self, index: int) -> int | None:
        has_window = SLIDING in self.layer_types and "sliding_window" in self.config
        window = self.config.size("sliding_window") if self.layer_type(index) == SLIDING and has_window else None
        return None if self.window_is_optional and not self.config.flag("use_sliding_window", False) else window

    def layer_type(self, index: int) -> str:
        if "layer_types" in self.config:
            spelling = self.config.choices("layer_types", (*self.layer_types, *self.layer_type_aliases), self.depth)[
                index
            ]
            return self.layer_type_aliases.get(spelling, spelling)
        return FULL if self.is_full_by_default(index) else self.layer_types[-1]

    def is_full_by_default(self, index: int) -> bool:
        period = self.config.size(self.full_period_key, self.full_period) if self.full_period_key else self.full_period
        return period is not None and (index + 1) % period == 0

    def rope(self, index: int) -> Rope | None:
        layer_type = self.layer_type(index) if self.sliding_theta_key else FULL
        if layer_type not in self._ropes:
            positions, head_dim = self.config.size("max_position_embeddings"), self.head_shape(index)[1]
            config = self._rope_config(layer_type)
            rope = Rope.from_config(config, head_dim, positions, scales_queries=self.scales_queries)
            self._ropes[layer_type] = rope.with_axes(self.images.rope_sections) if self.images else rope
        return self._ropes[layer_type]

    def _rope_config(self, layer_type: str) -> Config:
        """Returns the config for a layer type's RoPE.

        Newer configs have a section for each layer type. In older ones, a scaling applies only to the full layers.
        """
        config, changes = self.config, {}
        if self.sliding_theta_key and layer_type == SLIDING:
            theta = config.section("rope_parameters").get("rope_theta", config.get(self.sliding_theta_key))
            changes = {"rope_scaling": None, "rope_parameters": None, "rope_theta": theta}
        if self.sliding_theta_key and layer_type in config.section("rope_parameters"):
            changes["rope_parameters"] = config.section("rope_parameters").get(layer_type)
        return config.with_values(changes)

    def mlp(self, scope: Scope, index: int) -> Block:
        mlp = self.gated_mlp(scope / "mlp", self.mlp_width(index))
        last = replace(mlp.layers, down=replace(mlp.layers.down, precision="sensitive"))
        return replace(mlp, layers=last) if index == self.depth - 1 else mlp

    def mlp_width(self, index: int) -> int:
        return self.config.size("intermediate_size")

    def gated_mlp(self, scope: Scope, inner: int) -> GatedMlp:
        gate, up = scope.fused("gate_up_proj", {"gate_proj": inner, "up_proj": inner}, self.width)
        return GatedMlp(Expert(gate, up, scope.linear("down_proj", self.width, inner)), self.activation)
