"""Builds OPT, which has learned positions, LayerNorm before or after each block, and perhaps a narrower embedding."""

from dataclasses import replace

from tokenmill.backends.ops import Norm, PagedKv
from tokenmill.models.blocks import AddEmbeddings, Block, Residual
from tokenmill.models.decoder import Decoder
from tokenmill.models.family import ACTIVATIONS, Family, require_multiple
from tokenmill.models.mixers import Attention
from tokenmill.models.scope import Scope

_UNUSED_POSITIONS = 2


class Opt(Family):
    defaults = {"max_position_embeddings": 2048, "vocab_size": 50272, "hidden_size": 768, "ffn_dim": 3072}
    defaults |= {"num_hidden_layers": 12, "num_attention_heads": 12, "tie_word_embeddings": True}

    def build(self) -> Decoder:
        config, body = self.config, self.weights.holding("embed_positions.weight", "decoder.", "model.decoder.")
        width, context = config.size("hidden_size"), config.size("max_position_embeddings")
        embed_dim = config.size("word_embed_proj_dim", width)
        tied = config.flag("tie_word_embeddings", True)
        embedding = body.embedding("embed_tokens", config.size("vocab_size"), embed_dim, tied=tied)
        positions = body.linear("embed_positions", context + _UNUSED_POSITIONS, width, "exact")
        is_pre_norm = config.flag("do_layer_norm_before", True)
        has_final_norm = is_pre_norm and not config.flag("_remove_final_layer_norm", False)
        layers = (self._layer(body / "layers" / index) for index in range(config.size("num_hidden_layers")))
        blocks = (
            body.linear("project_in", width, embed_dim) if embed_dim != width else None,
            AddEmbeddings(replace(positions, weight=positions.weight.select(slice(_UNUSED_POSITIONS, None)))),
            *(block for layer in layers for block in layer),
            self._norm(body, "final_layer_norm") if has_final_norm else None,
            body.linear("project_out", embed_dim, width) if embed_dim != width else None,
            self.weights.head(embedding, tied=tied),
        )
        return Decoder.of(embedding, blocks, context, context)

    def _layer(self, scope: Scope) -> list[Block]:
        config = self.config
        width, heads, inner = map(config.size, ("hidden_size", "num_attention_heads", "ffn_dim"))
        require_multiple(config, "hidden_size", width, "num_attention_heads", heads)
        names = ("q_proj", "k_proj", "v_proj", "out_proj")
        query, key, value, output = (scope.linear(f"self_attn.{name}", width, width) for name in names)
        attention = Attention(query, key, value, output, PagedKv(heads, width // heads), (width // heads) ** -0.5)
        activation = ACTIVATIONS[config.choice("activation_function", tuple(ACTIVATIONS), "relu")]
        mlp = scope.linear("fc1", inner, width), activation, scope.linear("fc2", width, inner)
        first, second = self._norm(scope, "self_attn_layer_norm"), self._norm(scope, "final_layer_norm")
        if config.flag("do_layer_norm_before", True):
            return [Residual((first, attention)), Residual((second, mlp))]
        return [Residual((attention,)), first, Residual((mlp,)), second]

    def _norm(self, scope: Scope, name: str) -> Norm:
        width = self.config.size("hidden_size")
        is_affine = self.config.flag("layer_norm_elementwise_affine", True)
        return scope.layer_norm(name, width, 1e-5) if is_affine else Norm(width, 1e-5, centered=True)
