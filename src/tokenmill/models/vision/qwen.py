"""Builds the vision encoder of Qwen3-VL, Qwen3.5 and Qwen4, which takes an image of any size."""

from typing import ClassVar

from tokenmill.backends.ops import Activation
from tokenmill.models.blocks import Stage
from tokenmill.models.family import ACTIVATIONS, ImageSettings
from tokenmill.models.scope import Scope, split
from tokenmill.models.vision.tower import AxialRope, Head, Layer, Tower

_EPSILON = 1e-6


class Qwen3Vl(Tower):
    defaults = {"hidden_size": 1152, "intermediate_size": 4304, "depth": 27, "num_heads": 16}
    defaults |= {"patch_size": 16, "spatial_merge_size": 2, "temporal_patch_size": 2}
    defaults |= {"num_position_embeddings": 2304, "deepstack_visual_indexes": [8, 16, 24]}
    rope_sections: ClassVar[tuple[int, ...]] = (24, 20, 20)  # the text model's, unless its config has others

    def _read(self, weights: Scope) -> None:
        vision, body = self.vision, weights.holding("pos_embed.weight", "visual.", "model.visual.")
        keys = ("patch_size", "spatial_merge_size", "temporal_patch_size", "depth", "num_heads")
        self.patch_size, self.merge, self.frames, depth, num_heads = map(vision.size, keys)
        if self.width % (4 * num_heads):
            vision.fail(f"hidden_size ({self.width}) must be a multiple of four times num_heads ({num_heads})")
        self._assemble(
            self._patch_projection(body / "patch_embed.proj", self.frames, self.patch_size, self.patch_size),
            body.tensor("pos_embed.weight", vision.size("num_position_embeddings"), self.width),
            [self._layer(body / "blocks" / index) for index in range(depth)],
            num_heads,
            AxialRope(self.width // num_heads // 2, vision.section("rope_parameters").positive("rope_theta", 1e4)),
        )
        self.heads = [self._head(body / "merger", depth, self.width)]
        for index, layer in sorted(enumerate(self._deepstack_layers()), key=lambda pair: pair[1]):
            if layer < depth:
                self.heads.append(self._head(body / "deepstack_merger_list" / index, layer + 1, None))
        self.image_settings = ImageSettings(len(self.heads), self.rope_sections)

    def _deepstack_layers(self) -> list[int]:
        """Returns the layers whose hidden states also reach the text model."""
        return self.vision.token_ids("deepstack_visual_indexes")

    def _layer(self, scope: Scope) -> Layer:
        width, inner = self.width, self.vision.size("intermediate_size")
        activation = ACTIVATIONS[self.vision.choice("hidden_act", tuple(ACTIVATIONS), "gelu_pytorch_tanh")]
        first, second = (scope.layer_norm(f"norm{number}", width, _EPSILON) for number in (1, 2))
        projections = split(scope.linear("attn.qkv", 3 * width, width), width, width, width)
        up, down = scope.linear("mlp.linear_fc1", inner, width), scope.linear("mlp.linear_fc2", width, inner)
        return Layer(first, [*projections, scope.linear("attn.proj", width, width)], (second, up, activation, down))

    def _head(self, scope: Scope, depth: int, norm_width: int | None) -> Head:
        joined = self.merge**2 * self.width
        norm = scope.layer_norm("norm", norm_width or joined, _EPSILON)
        first, second = scope.linear("linear_fc1", joined, joined), scope.linear("linear_fc2", self.text_width, joined)
        return Head(depth, Stage(joined, (norm, first, Activation("gelu"), second)))


class Qwen35(Qwen3Vl):
    rope_sections = (11, 11, 10)

    def _deepstack_layers(self) -> list[int]:
        return []
