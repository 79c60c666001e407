"""What every family has: a config with its defaults filled in, and tensors to build a decoder from."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from tokenmill.backends.ops import Activation
from tokenmill.checkpoint.config import Config
from tokenmill.models.decoder import Decoder
from tokenmill.models.scope import Scope

ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish"), Activation("silu")),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new", "gelu_fast"), Activation("gelu_tanh")),
    "gelu": Activation("gelu"),
    "relu": Activation("relu"),
}


def sizes(vocab: int, hidden: int, intermediate: int | None, layers: int, heads: int) -> dict[str, Any]:
    """Spells a family's default sizes as a config's keys."""
    return {
        "vocab_size": vocab,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


class ImageSettings(NamedTuple):
    """How a text model reads images."""

    parts: int = 1  # of a token's features: one in place of its embedding, and one more after each first layer
    rope_sections: tuple[int, ...] = ()  # the pairs that turn with time, row and column, unless the config says
    is_bidirectional: bool = False  # within a tile


class Family(ABC):
    # What transformers takes for a key that a config leaves out. A family's are laid over those of its bases.
    defaults: ClassVar[dict[str, Any]] = {}

    images: ImageSettings | None = None  # set before it builds

    def __init__(self, config: Config, weights: Scope) -> None:
        layers = (vars(base).get("defaults", {}) for base in reversed(type(self).__mro__))
        self.config = config.with_defaults({key: value for layer in layers for key, value in layer.items()})
        self.weights = weights

    @abstractmethod
    def build(self) -> Decoder: ...

    def check_config(self) -> None:  # noqa: B027 (a family may have nothing to add to its constructor's checks)
        """Raises for a setting that cannot run, as far as that shows without the tensors."""

    def build_with_mtp(self) -> tuple[Decoder, Decoder]:
        """The model, sending its hidden states, and the head that predicts one token further from them."""
        self.config.fail("the method mtp needs Qwen3.5, Qwen3.6 or Qwen3-Next; use ngram or draft_model")
