"""Builds Gemma 4's vision encoder, and the patch embedder that stands in for one in its unified models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import numpy as np

from tokenmill.backends.ops import Activation, Linear, Norm, PagedKv, Rotary, Tensor
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import Floats, StoredTensor
from tokenmill.models.blocks import Block, Residual, Stage, Step
from tokenmill.models.family import ACTIVATIONS, ImageSettings, require_multiple
from tokenmill.models.scope import Scope, rearranged
from tokenmill.models.vision.tower import AxialRope, Coordinates, EncodingJob, Head, Pixels, Run, Tower

_LAYER_NORM_EPSILON = 1e-5


class _Gemma4Base(Tower):
    defaults = {"patch_size": 16, "pooling_kernel_size": 3, "rms_norm_eps": 1e-6}
    attention: ClassVar[str | None] = None  # the text model's use_bidirectional_attention, unless its config has one

    def __init__(self, config: Config, weights: Scope, text_width: int) -> None:
        super().__init__(config, weights, text_width)
        self.channels_first = self.vision.flag("patch_channels_first", False)
        text = config.section("text_config").with_defaults({"use_bidirectional_attention": self.attention})
        is_bidirectional = text.get("use_bidirectional_attention") == "vision"
        # The per-layer embeddings of an image's tokens are those of the padding token.
        self.image_settings = ImageSettings(is_bidirectional=is_bidirectional, token_id=text.count("pad_token_id", 0))

    def _projector(self, weights: Scope) -> Stage:
        prefixes = ("model.embed_vision.multimodal_embedder.", "embed_vision.", "model.embed_vision.")
        scope = weights.holding("embedding_projection.weight", *prefixes)
        projection = scope.linear("embedding_projection", self.text_width, self.width)
        return Stage(self.width, (Norm(self.width, self.vision.positive("rms_norm_eps")), projection))


class Gemma4(_Gemma4Base):
    defaults = _Gemma4Base.defaults | {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16}
    defaults |= {"num_attention_heads": 12, "num_key_value_heads": 12, "head_dim": 64, "position_embedding_size": 10240}

    def encode(self, pixels: Pixels, normalize: Callable[[Pixels], Floats], run: Run) -> EncodingJob:
        return super().encode(pixels, lambda patches: 2 * normalize(patches) - 1, run)

    def _read(self, weights: Scope) -> None:
        vision, width = self.vision, self.width
        body = weights.holding("patch_embedder.position_embedding_table", "vision_tower.", "model.vision_tower.")
        keys = ("patch_size", "pooling_kernel_size", "num_hidden_layers", "num_key_value_heads", "head_dim")
        self.patch_size, self.merge, depth, kv_heads, head_dim = map(vision.size, keys)
        heads = vision.size("num_attention_heads")
        require_multiple(vision, "num_attention_heads", heads, "num_key_value_heads", kv_heads)
        require_multiple(vision, "head_dim", head_dim, "two pairs", 4)
        rope = AxialRope(head_dim // 2, vision.section("rope_parameters").positive("rope_theta", 100))
        caches = [PagedKv(kv_heads, head_dim) for _ in range(2)]
        layers = [self._layer(body / "encoder.layers" / index, caches[index % 2], rope) for index in range(depth)]
        pixels = 3 * self.patch_size**2
        table = body.tensor("patch_embedder.position_embedding_table", 2, vision.size("position_embedding_size"), width)
        projection = body.linear("patch_embedder.input_proj", width, pixels, "exact")
        self._chain(projection, pixels, partial(_sum_of_axes, table.to_float32()), layers)

        bias, scale = np.zeros(width, np.float32), np.ones(width, np.float32)
        if vision.flag("standardize", False):
            bias, scale = (body.tensor(name, width).to_float32() for name in ("std_bias", "std_scale"))

        def pool(x: Floats) -> Floats:
            return np.asarray((x.reshape(len(x), -1, width).mean(axis=1) * width**0.5 - bias) * scale)

        self.heads = [Head(depth, self._projector(weights), pool)]

    def _layer(self, scope: Scope, cache: PagedKv, rope: Rotary) -> tuple[Block, Block]:
        vision, width, head_dim, attention = self.vision, self.width, cache.head_dim, scope / "self_attn"
        queries, keys = vision.size("num_attention_heads") * head_dim, cache.heads * head_dim
        inner, epsilon = vision.size("intermediate_size"), vision.positive("rms_norm_eps")

        def norm(name: str) -> Norm:
            return Norm(width, epsilon, scope.tensor(f"{name}.weight", width))

        def rotated(name: str, outputs: int) -> Block:
            before, layer, after = self._clipped(attention / f"{name}_proj", outputs, width)
            arrange = partial(_pair_halves, head_dim)
            head_norm = Norm(head_dim, epsilon, arrange(attention.tensor(f"{name}_norm.weight", head_dim)))
            return before, rearranged(layer, arrange), after, head_norm, _Rotate(rope, head_dim)

        first_norm, value = norm("input_layernorm"), self._clipped(attention / "v_proj", keys, width)
        store = _StoreKeys(first_norm, rotated("k", keys), (value, Norm(head_dim, epsilon)), cache)
        mixer = (rotated("q", queries), _Attend(cache), self._clipped(attention / "o_proj", width, queries))
        gate, up = (self._clipped(scope / f"mlp.{name}_proj", inner, width) for name in ("gate", "up"))
        activation = ACTIVATIONS[vision.choice("hidden_activation", tuple(ACTIVATIONS), "gelu_pytorch_tanh")]
        mlp = (_Gated(gate, activation, up), self._clipped(scope / "mlp.down_proj", width, inner))
        return store, (
            Residual((first_norm, mixer, norm("post_attention_layernorm"))),
            Residual((norm("pre_feedforward_layernorm"), mlp, norm("post_feedforward_layernorm"))),
        )

    def _clipped(self, scope: Scope, outputs: int, inputs: int) -> tuple[Block, Linear, Block]:
        """Returns a linear layer between the clamps of its inputs and its outputs, which only some models have."""

        def clamp(side: str) -> Activation | None:
            if not self.vision.flag("use_clipped_linears", False):
                return None
            low, high = (_scalar(scope, f"{side}_{bound}") for bound in ("min", "max"))
            if not low <= high:
                self.vision.fail(f"{scope.prefix}{side}_min is not at most its maximum; check the weights")
            return Activation("clamp", low, high)

        return clamp("input"), scope.linear("linear", outputs, inputs), clamp("output")


class Gemma4Unified(_Gemma4Base):
    """Makes each token from its own pixels alone, and leaves the rest to the text model."""

    defaults = _Gemma4Base.defaults | {"mm_embed_dim": 3840, "mm_posemb_size": 1120}
    width_key = "mm_embed_dim"
    attention = "vision"
    merge = 1

    def _read(self, weights: Scope) -> None:
        vision, width = self.vision, self.width
        body = weights.holding("pos_embedding", "model.embed_vision.", "vision_embedder.", "model.vision_embedder.")
        self.patch_size = vision.size("patch_size") * vision.size("pooling_kernel_size")
        pixels = 3 * self.patch_size**2
        projection = (
            body.layer_norm("patch_ln1", pixels, _LAYER_NORM_EPSILON),
            body.linear("patch_dense", width, pixels, "exact"),
            body.layer_norm("patch_ln2", width, _LAYER_NORM_EPSILON),
        )
        table = body.tensor("pos_embedding", vision.size("mm_posemb_size"), 2, width).to_float32().swapaxes(0, 1)
        last_norm = body.layer_norm("pos_norm", width, _LAYER_NORM_EPSILON)
        self._chain(projection, pixels, partial(_sum_of_axes, table), [], last_norm)
        self.heads = [Head(0, self._projector(weights))]


@dataclass(frozen=True)
class _Rotate:
    rope: Rotary
    head_dim: int

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        step.share(self.rope, lambda: step.ops.rotary_angles(self.rope))
        return step.ops.rotate(x, step.shared(self.rope), self.head_dim)


@dataclass(frozen=True)
class _StoreKeys:
    """Stores keys and values that each have their own clamps and norms, and leaves x as it is."""

    norm: Norm
    key: Block
    value: Block
    cache: PagedKv

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        normed = step.run(self.norm, x)
        step.ops.store_kv(self.cache, step.run(self.key, normed), step.run(self.value, normed))
        return x


@dataclass(frozen=True)
class _Attend:
    """Turns queries into the attention's output. The scores are not scaled."""

    cache: PagedKv

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        return step.ops.attend(self.cache, x, 1)


@dataclass(frozen=True)
class _Gated:
    gate: Block
    activation: Activation
    up: Block

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        return step.ops.activate(step.run(self.gate, x), self.activation, step.run(self.up, x))


def _sum_of_axes(table: Floats, _shape: tuple[int, int], rows: Coordinates, columns: Coordinates) -> Floats:
    return np.asarray(table[0, columns] + table[1, rows])


def _pair_halves(head_dim: int, tensor: StoredTensor) -> StoredTensor:
    """Reorders each head for `AxialRope`. As stored, the column rotates its first half, and the row its second."""
    quarters = np.arange(tensor.num_rows).reshape(-1, 4, head_dim // 4)
    return tensor.select(quarters[:, [2, 0, 3, 1]].reshape(-1))


def _scalar(scope: Scope, name: str) -> float:
    shape = (1,) if scope.shape_of(name) else ()
    return float(scope.tensor(name, *shape).to_float32().item())
