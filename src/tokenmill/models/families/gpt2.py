"""Builds GPT-2, which has learned positions, LayerNorm, and matrices stored with their inputs first."""

from tokenmill.backends.ops import Linear, Norm, Origin, PagedKv
from tokenmill.models.blocks import AddEmbeddings, Block, Residual
from tokenmill.models.decoder import Decoder
from tokenmill.models.family import ACTIVATIONS, Family, require_multiple
from tokenmill.models.mixers import Attention
from tokenmill.models.scope import Scope, split


class Gpt2(Family):
    defaults = {"n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50257}
    defaults |= {"tie_word_embeddings": True}

    def build(self) -> Decoder:
        config, body = self.config, self.weights.holding("ln_f.weight", "", "transformer.")
        width, context = config.size("n_embd"), config.size("n_positions")
        tied = config.flag("tie_word_embeddings", True)
        embedding = body.embedding("wte", config.size("vocab_size"), width, tied=tied)
        layers = [block for index in range(config.size("n_layer")) for block in self._layer(body / "h" / index, index)]
        head = self.weights.head(embedding, tied=tied)
        blocks = (AddEmbeddings(body.linear("wpe", context, width, "exact")), *layers, self._norm(body, "ln_f"), head)
        return Decoder.of(embedding, blocks, context, context)

    def _layer(self, scope: Scope, index: int) -> list[Block]:
        config = self.config
        width, heads = config.size("n_embd"), config.size("n_head")
        require_multiple(config, "n_embd", width, "n_head", heads)

        def linear(name: str, outputs: int, inputs: int) -> Linear:
            # Converters and quantizers transpose them to the usual [outputs, inputs].
            if config.flag("matrices_outputs_first", False) or scope.is_quantized(f"{name}.weight"):
                return scope.linear(name, outputs, inputs)
            weight = scope.tensor(f"{name}.weight", inputs, outputs).transposed()
            return Linear(weight, scope.tensor(f"{name}.bias", outputs), origin=Origin(scope.prefix + name, outputs))

        scale = (width // heads) ** -0.5 if config.flag("scale_attn_weights", True) else 1
        if config.flag("scale_attn_by_inverse_layer_idx", False):
            scale /= index + 1
        query, key, value = split(linear("attn.c_attn", 3 * width, width), width, width, width)
        output = linear("attn.c_proj", width, width)
        attention = Attention(query, key, value, output, PagedKv(heads, width // heads), scale)
        inner = config.size("n_inner", 4 * width)
        activation = ACTIVATIONS[config.choice("activation_function", tuple(ACTIVATIONS), "gelu_new")]
        mlp = linear("mlp.c_fc", inner, width), activation, linear("mlp.c_proj", width, inner)
        scope.ignore("attn.bias", "attn.masked_bias")  # the causal mask
        return [Residual((self._norm(scope, "ln_1"), attention)), Residual((self._norm(scope, "ln_2"), mlp))]

    def _norm(self, scope: Scope, name: str) -> Norm:
        return scope.layer_norm(name, self.config.size("n_embd"), self.config.positive("layer_norm_epsilon", 1e-5))
