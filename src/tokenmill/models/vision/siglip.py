"""Builds the SigLIP vision encoder, with the projectors of Idefics3 and Gemma 3."""

import math

from tokenmill.backends.ops import Linear, Norm
from tokenmill.models.blocks import Stage
from tokenmill.models.family import ACTIVATIONS, ImageSettings
from tokenmill.models.scope import Scope
from tokenmill.models.vision.tower import Head, Layer, Tower

_PREFIXES = ("model.vision_tower.vision_model.", "vision_tower.vision_model.", "model.vision_tower.", "vision_tower.")


class Siglip(Tower):
    defaults = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}
    defaults |= {"image_size": 224, "patch_size": 16, "layer_norm_eps": 1e-6}

    def _read_trunk(self, weights: Scope) -> None:
        vision, body = self.vision, weights.holding("post_layernorm.weight", *_PREFIXES, "model.vision_model.")
        self.patch_size, self._depth = vision.size("patch_size"), vision.size("num_hidden_layers")
        self._across, self._epsilon = vision.size("image_size") // self.patch_size, vision.positive("layer_norm_eps")
        self._assemble(
            self._patch_projection(body / "embeddings.patch_embedding", self.patch_size, self.patch_size),
            body.tensor("embeddings.position_embedding.weight", self._across**2, self.width),
            [self._layer(body / "encoder.layers" / index) for index in range(self._depth)],
            vision.size("num_attention_heads"),
            last_norm=body.layer_norm("post_layernorm", self.width, self._epsilon),
        )

    def _layer(self, scope: Scope) -> Layer:
        width, inner = self.width, self.vision.size("intermediate_size")
        activation = ACTIVATIONS[self.vision.choice("hidden_act", tuple(ACTIVATIONS), "gelu_pytorch_tanh")]
        first, second = (scope.layer_norm(f"layer_norm{number}", width, self._epsilon) for number in (1, 2))
        projections = [scope.linear(f"self_attn.{name}_proj", width, width) for name in ("q", "k", "v", "out")]
        mlp = (second, scope.linear("mlp.fc1", inner, width), activation, scope.linear("mlp.fc2", width, inner))
        return Layer(first, projections, mlp)

    def _check_merge(self, key: str) -> None:
        if not self.merge or self._across % self.merge:
            self.config.fail(f"{key} does not divide the {self._across} patches across a tile")


class Idefics3(Siglip):
    defaults = Siglip.defaults | {"hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}
    image_settings = ImageSettings()

    def _read(self, weights: Scope) -> None:
        self._read_trunk(weights)
        self.merge = self.config.size("scale_factor", 2)
        self._check_merge("scale_factor")
        joined = self.merge**2 * self.width
        connector = weights.linear("model.connector.modality_projection.proj", self.text_width, joined)
        self.heads = [Head(self._depth, Stage(joined, connector))]


class Gemma3(Siglip):
    image_settings = ImageSettings(is_bidirectional=True)

    def _read(self, weights: Scope) -> None:
        self._read_trunk(weights)
        width, tokens = self.width, self.config.size("mm_tokens_per_image", 256)
        merge = math.isqrt(self._across**2 // tokens)
        self.merge = merge if merge and (self._across // merge) ** 2 == tokens else 0
        self._check_merge("mm_tokens_per_image")
        scope = weights.holding("mm_soft_emb_norm.weight", "model.multi_modal_projector.", "multi_modal_projector.")
        weight = scope.tensor("mm_soft_emb_norm.weight", width).computed("1+", lambda w: 1 + w)
        projection = Linear(scope.tensor("mm_input_projection_weight", width, self.text_width).transposed())
        stage = Stage(width, (Norm(width, self._epsilon, weight), projection))
        self.heads = [Head(self._depth, stage, lambda x: x.reshape(len(x), -1, width).mean(axis=1))]
