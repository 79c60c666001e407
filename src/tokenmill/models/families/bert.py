"""Builds BERT, RoBERTa and Nomic BERT: encoders that normalize after each residual sum."""

from dataclasses import replace

from tokenmill.backends.ops import Expert, Linear, Norm, PagedKv
from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import AddEmbeddings, Block, GatedMlp, Residual
from tokenmill.models.decoder import Decoder
from tokenmill.models.family import ACTIVATIONS, TANH, Classifier, Family, require_multiple, sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.rope import Rope
from tokenmill.models.scope import Scope

_BODIES = ("bert.", "roberta.", "nomic_bert.", "")
_NOMIC_KEYS = {
    "hidden_size": "n_embd",
    "intermediate_size": "n_inner",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
    "partial_rotary_factor": "rotary_emb_fraction",
}
# A layer's output, gate, up and down projections and its two norms, as published and as transformers names them.
_NOMIC_NAMES = ("attn.out_proj", "mlp.fc12", "mlp.fc11", "mlp.fc2", "norm1", "norm2")
_NATIVE_NAMES = (
    *("self_attn.o_proj", "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj"),
    *("post_attention_layernorm", "post_mlp_layernorm"),
)
_NOMIC_VARIANTS = (
    *("prenorm", "causal", "parallel_block", "use_rms_norm", "moe_every_n_layers"),
    *("rotary_emb_interleaved", "rotary_emb_scale_base"),
)


class Bert(Family):
    is_encoder = True
    defaults = {"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12, "hidden_act": "gelu"}
    defaults |= sizes(vocab=30522, hidden=768, intermediate=3072, layers=12, heads=12)

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config, weights)
        config = self.config
        self.body = weights.holding("embeddings.word_embeddings.weight", *_BODIES)
        self.width, self.inner = config.size("hidden_size"), config.size("intermediate_size")
        self.activation = ACTIVATIONS[config.choice("hidden_act", tuple(ACTIVATIONS))]
        self.longest_context = self.default_context = config.size("max_position_embeddings")
        heads = config.size("num_attention_heads")
        require_multiple(config, "hidden_size", self.width, "num_attention_heads", heads)
        # A whole input goes through a layer at once, so the next layer can overwrite its keys and values.
        self.cache = PagedKv(heads, config.size("head_dim", self.width // heads))
        config.refuse_if_set(["is_decoder"], "choose an encoder")

    def check_config(self) -> None:
        self.config.choice("position_embedding_type", ("absolute",), "absolute")

    def build(self) -> Decoder:
        self.check_config()
        config, scope = self.config, self.body / "embeddings"
        embedding = scope.linear("word_embeddings", config.size("vocab_size"), self.width, "sensitive")
        types = scope.linear("token_type_embeddings", config.size("type_vocab_size"), self.width, "exact")
        layers = [block for index in range(config.size("num_hidden_layers")) for block in self.layer(index)]
        scope.ignore("position_ids", "token_type_ids")
        blocks = (AddEmbeddings(types, "token_type"), *self.after_embedding(), *layers)
        return Decoder(embedding, blocks, self.default_context, self.longest_context)

    def classifier(self, width: int) -> Classifier:
        dense = (self.body / "pooler").linear("dense", width, width, "exact")
        return Classifier("cls", (dense, TANH, self.weights.labels("classifier", width)))

    def after_embedding(self) -> list[Block]:
        return [AddEmbeddings(self.positions()), self.norm(self.body / "embeddings", "LayerNorm")]

    def positions(self) -> Linear:
        count = self.config.size("max_position_embeddings")
        return self.body.linear("embeddings.position_embeddings", count, self.width, "exact")

    def layer(self, index: int) -> list[Block]:
        scope, width = self.body / "encoder.layer" / index, self.width
        parts = [scope.linear(f"attention.self.{name}", width, width) for name in ("query", "key", "value")]
        attention = self.attention(*parts, scope.linear("attention.output.dense", width, width))
        up, down = (
            scope.linear("intermediate.dense", self.inner, width),
            scope.linear("output.dense", width, self.inner),
        )
        first, second = self.norm(scope, "attention.output.LayerNorm"), self.norm(scope, "output.LayerNorm")
        return [Residual((attention,)), first, Residual((up, self.activation, down)), second]

    def attention(self, *layers: Linear) -> Attention:
        query, key, value, output = layers
        return Attention(
            query, key, replace(value, precision="sensitive"), output, self.cache, self.cache.head_dim**-0.5
        )

    def norm(self, scope: Scope, name: str) -> Norm:
        names = ("gamma", "beta") if f"{name}.gamma" in scope else ("weight", "bias")  # the first are TensorFlow's
        weight, bias = (scope.tensor(f"{name}.{part}", self.width) for part in names)
        return Norm(self.width, self.config.positive("layer_norm_eps"), weight, bias, centered=True)


class XlmRoberta(Bert):
    """Builds XLM-RoBERTa, whose positions start after the padding token's id."""

    defaults = {"pad_token_id": 1}

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config, weights)
        self._first_position = self.config.size("pad_token_id", low=0, high=self.longest_context - 2) + 1
        self.longest_context = self.default_context = self.longest_context - self._first_position

    def classifier(self, width: int) -> Classifier:
        scope = self.weights / "classifier"
        return Classifier("cls", (scope.linear("dense", width, width, "exact"), TANH, scope.labels("out_proj", width)))

    def positions(self) -> Linear:
        table = super().positions()
        return replace(table, weight=table.weight.select(slice(self._first_position, None)))


class Roberta(XlmRoberta):
    defaults = {"vocab_size": 50265}


class NomicBert(Bert):
    """Builds Nomic BERT, whose keys and tensors have one set of names as published and another in transformers."""

    defaults = {"vocab_size": 30528, "max_position_embeddings": 2048, "hidden_act": "silu", "rope_theta": 1000.0}

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config.with_aliases(_NOMIC_KEYS), weights)
        config = self.config
        self.default_context = min(config.size("max_trained_positions", 2048), self.longest_context)
        if config.get("rotary_scaling_factor"):
            scaling = {"rope_type": "dynamic", "factor": config.positive("rotary_scaling_factor")}
            config = config.with_values({"rope_scaling": scaling})
        self.rope = Rope.from_config(config, self.cache.head_dim, self.default_context)

    def check_config(self) -> None:
        self.config.refuse_if_set(_NOMIC_VARIANTS, "choose a model like nomic-embed-text-v1.5")
        self.config.choice("activation_function", ("swiglu",), "swiglu")

    def after_embedding(self) -> list[Block]:
        return [self.norm(self.body, "emb_ln" if "emb_ln.weight" in self.body else "embeddings.LayerNorm")]

    def layer(self, index: int) -> list[Block]:
        scope, width = self.body.holding(f"{index}.norm1.weight", "encoder.layers.", "layers.") / index, self.width
        output, gate, up, down, first, second = _NOMIC_NAMES if "norm1.weight" in scope else _NATIVE_NAMES
        attended = self.cache.heads * self.cache.head_dim
        parts = scope.fused("attn.Wqkv", {f"self_attn.{name}_proj": attended for name in "qkv"}, width)
        attention = replace(self.attention(*parts, scope.linear(output, width, attended)), rope=self.rope)
        inner = [scope.linear(name, self.inner, width) for name in (gate, up)]
        mlp = GatedMlp(Expert(inner[0], inner[1], scope.linear(down, width, self.inner)), self.activation)
        return [Residual((attention,)), self.norm(scope, first), Residual((mlp,)), self.norm(scope, second)]
