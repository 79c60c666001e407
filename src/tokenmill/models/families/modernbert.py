"""Builds ModernBERT, an encoder in which most layers attend only to nearby tokens."""

from dataclasses import replace

from tokenmill.backends.ops import Expert, Norm, PagedKv
from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import Block, GatedMlp, Residual
from tokenmill.models.decoder import Decoder
from tokenmill.models.families.llama import FULL, SLIDING
from tokenmill.models.family import ACTIVATIONS, Classifier, Family, require_multiple, sizes
from tokenmill.models.mixers import Attention
from tokenmill.models.rope import Rope
from tokenmill.models.scope import Scope, split

_THETA_KEYS = {FULL: "global_rope_theta", SLIDING: "local_rope_theta"}


class ModernBert(Family):
    is_encoder = True
    defaults = {"max_position_embeddings": 8192, "norm_eps": 1e-5, "hidden_activation": "gelu"}
    defaults |= {"local_attention": 128, "global_attn_every_n_layers": 3, "global_rope_theta": 160000.0}
    defaults |= {"classifier_pooling": "cls", "classifier_activation": "gelu"}
    defaults |= sizes(vocab=50368, hidden=768, intermediate=1152, layers=22, heads=12)

    def __init__(self, config: Config, weights: Scope) -> None:
        super().__init__(config, weights)
        config = self.config
        self.width, self.context = config.size("hidden_size"), config.size("max_position_embeddings")
        heads = config.size("num_attention_heads")
        require_multiple(config, "hidden_size", self.width, "num_attention_heads", heads)
        self.head_dim = self.width // heads
        windows = {FULL: None, SLIDING: config.size("sliding_window", config.size("local_attention") // 2) + 1}
        # A whole input goes through a layer at once, so the next layer can overwrite its keys and values.
        self._caches = {kind: PagedKv(heads, self.head_dim, window) for kind, window in windows.items()}
        self._ropes = {kind: self._rope(kind) for kind in windows}

    def build(self) -> Decoder:
        config, body = self.config, self.weights.holding("final_norm.weight", "model.", "")
        embedding = body.linear("embeddings.tok_embeddings", config.size("vocab_size"), self.width, "sensitive")
        blocks: list[Block] = [self._norm(body, "embeddings.norm")]
        for index, kind in enumerate(self._layer_types()):
            scope = body / "layers" / index
            blocks.append(Residual((self._norm(scope, "attn_norm") if index else None, self._attention(scope, kind))))
            blocks.append(Residual((self._norm(scope, "mlp_norm"), self._mlp(scope / "mlp"))))
        return Decoder(embedding, (*blocks, self._norm(body, "final_norm")), self.context, self.context)

    def classifier(self, width: int) -> Classifier:
        config, head = self.config, self.weights / "head"
        activation = ACTIVATIONS[config.choice("classifier_activation", tuple(ACTIVATIONS))]
        blocks = (head.linear("dense", width, width, "exact"), activation, self._norm(head, "norm"))
        mode = config.choice("classifier_pooling", ("cls", "mean"))
        return Classifier(mode, (*blocks, self.weights.labels("classifier", width)))

    def _layer_types(self) -> list[str]:
        config = self.config
        depth, period = config.size("num_hidden_layers"), config.size("global_attn_every_n_layers")
        if "layer_types" in config:
            return config.choices("layer_types", (FULL, SLIDING), depth)
        return [SLIDING if index % period else FULL for index in range(depth)]

    def _rope(self, kind: str) -> Rope:
        config = self.config
        # A local theta that is null, and not just left out, means the global one.
        theta = config.values.get(_THETA_KEYS[kind], 10000.0) or config.get(_THETA_KEYS[FULL])
        changes = {"rope_theta": theta, "rope_parameters": config.section("rope_parameters").get(kind)}
        return Rope.from_config(config.with_values(changes), self.head_dim, self.context)

    def _attention(self, scope: Scope, kind: str) -> Attention:
        width = self.width
        query, key, value = split(scope.linear("attn.Wqkv", 3 * width, width), width, width, width)
        value, output = replace(value, precision="sensitive"), scope.linear("attn.Wo", width, width)
        return Attention(query, key, value, output, self._caches[kind], self.head_dim**-0.5, self._ropes[kind])

    def _mlp(self, scope: Scope) -> GatedMlp:
        inner = self.config.size("intermediate_size")
        gate, up = split(scope.linear("Wi", 2 * inner, self.width), inner, inner)
        activation = ACTIVATIONS[self.config.choice("hidden_activation", tuple(ACTIVATIONS))]
        return GatedMlp(Expert(gate, up, scope.linear("Wo", self.width, inner)), activation)

    def _norm(self, scope: Scope, name: str) -> Norm:
        weight, bias = scope.tensor(f"{name}.weight", self.width), scope.optional(f"{name}.bias", self.width)
        return Norm(self.width, self.config.positive("norm_eps"), weight, bias, centered=True)
