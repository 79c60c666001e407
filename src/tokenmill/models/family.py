"""Defines the base of every model family, which builds a decoder from a config and a checkpoint's tensors."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from tokenmill.backends.ops import Activation
from tokenmill.checkpoint.config import Config
from tokenmill.models.blocks import Block
from tokenmill.models.decoder import Decoder
from tokenmill.models.scope import Scope

ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation("gelu_tanh")),
    "gelu": Activation("gelu"),
    "relu": Activation("relu"),
    "relu2": Activation("relu2"),
}
TANH = Activation("soft_cap", limit=1)


def sizes(vocab: int, hidden: int, intermediate: int | None, layers: int, heads: int) -> dict[str, Any]:
    """Spells a family's default sizes as a config's keys."""
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def require_multiple(config: Config, key: str, size: int, divisor_key: str, divisor: int) -> None:
    if size % divisor:
        config.fail(f"{key} ({size}) must be a multiple of {divisor_key} ({divisor})")


class ImageSettings(NamedTuple):
    """Says how a text model takes in image features."""

    parts: int = 1  # the first replaces a token's embedding, and DeepStack adds one after each of the first layers
    rope_sections: tuple[int, ...] = ()  # the default mrope_section: the pairs for time, row and column
    is_bidirectional: bool = False  # whether the tokens of one tile all attend to each other
    token_id: int | None = None  # that the text model sees in a tile's rows, if not their placeholder


class Classifier(NamedTuple):
    """Holds a cross-encoder's head, and the pooling mode that feeds it."""

    mode: str
    blocks: tuple[Block, ...]


class Family(ABC):
    # These are transformers' values for the keys that a config leaves out. A family's override those of its bases.
    defaults: ClassVar[dict[str, Any]] = {}
    is_encoder: ClassVar[bool] = False  # it has no LM head, and its tokens attend both ways

    images: ImageSettings | None = None  # set before `build` is called

    def __init__(self, config: Config, weights: Scope) -> None:
        layers = (vars(base).get("defaults", {}) for base in reversed(type(self).__mro__))
        self.config = config.with_defaults({key: value for layer in layers for key, value in layer.items()})
        self.weights = weights

    @abstractmethod
    def build(self) -> Decoder: ...

    def check_config(self) -> None:  # noqa: B027 (a family may have nothing to add to its constructor's checks)
        """Raises for a setting that cannot run, as far as that shows without the tensors."""

    def check_causal(self) -> bool:
        """Returns whether a token sees only those before it, when the model pools. It runs before `build`."""
        config = self.config
        if not self.is_encoder and "AutoModel" in config.section("auto_map") and "is_causal" not in config:
            config.fail("auto_map names code that is never run, and may attend both ways; set is_causal to say")
        return not self.is_encoder and config.flag("is_causal", True)

    def classifier(self, width: int) -> Classifier:
        return Classifier("lasttoken", (self.weights.labels("score", width),))

    @property
    def can_tie_head(self) -> bool:
        """Tells whether the embedding may stand in for an LM head that the checkpoint lacks."""
        return self.config.flag("tie_word_embeddings", False)

    @property
    def has_mtp_head(self) -> bool:
        return False

    def build_with_mtp(self) -> tuple[Decoder, Decoder]:
        """Returns the model, made to send its hidden states, and the MTP head that drafts a token from them."""
        self.config.fail(
            "the method mtp needs a family that has an MTP head, as Qwen3.5 does; use ngram or draft_model"
        )
