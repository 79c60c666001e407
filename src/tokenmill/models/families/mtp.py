"""Builds the multi-token prediction (MTP) head that some families publish with a model."""

from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

from tokenmill.models.blocks import ConcatenateReceived, Send
from tokenmill.models.decoder import Decoder
from tokenmill.models.families.llama import Llama
from tokenmill.models.scope import Scope


class _Names(NamedTuple):
    scope: Scope
    layer: Scope
    projection: str
    embedding_norm: str
    hidden_norm: str
    last_norm: str


class WithMtpHead(Llama):
    """Adds a head of one more layer, which reads a token's embedding beside the hidden state that predicted it."""

    @abstractmethod
    def mtp_layer_index(self) -> int:
        """Returns the index of a layer that is of the same kind as the head's."""

    @property
    def has_mtp_head(self) -> bool:
        return self._mtp_names() is not None

    def build_with_mtp(self) -> tuple[Decoder, Decoder]:
        config = self.config
        if not (names := self._mtp_names()):
            config.fail("the method mtp needs mtp.fc.weight or eh_proj.weight, which this checkpoint lacks; use ngram")
        config.size("mtp_num_hidden_layers", 1, high=1)
        if config.flag("mtp_use_dedicated_embeddings", False):
            config.fail("mtp_use_dedicated_embeddings is not supported; use ngram or draft_model")
        model, scope = self.build(), names.scope
        *body, head, _ = model.blocks
        blocks = (
            ConcatenateReceived(self.norm(scope, names.embedding_norm), self.norm(scope, names.hidden_norm)),
            scope.linear(names.projection, self.width, 2 * self.width, "sensitive"),
            *self.layer(names.layer, self.mtp_layer_index()),
            self.norm(scope, names.last_norm),
        )
        return (
            replace(model, blocks=(*body, Send(every_token=True), head)),
            replace(model, blocks=(*blocks, Send(every_token=False), head)),
        )

    def _mtp_names(self) -> _Names | None:
        """Finds the head apart from the model, as Qwen has it, or after the last layer, as DeepSeek and GGUF do."""
        apart, after = self.weights / "mtp", self.body / "layers" / self.depth
        layouts = (
            _Names(apart, apart / "layers" / 0, "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"),
            _Names(after, after, "eh_proj", "enorm", "hnorm", "shared_head.norm"),
        )
        return next((names for names in layouts if f"{names.projection}.weight" in names.scope), None)
