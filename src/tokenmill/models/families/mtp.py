"""Builds the multi-token prediction (MTP) head that some families publish with a model."""

from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar, NamedTuple

from tokenmill.models.blocks import Block, ConcatenateReceived, Send
from tokenmill.models.decoder import Decoder
from tokenmill.models.families.llama import Llama
from tokenmill.models.scope import Scope


class MtpNames(NamedTuple):
    scope: Scope
    layer: Scope
    projection: str
    embedding_norm: str
    hidden_norm: str
    last_norm: str


class WithMtpHead(Llama):
    """Adds a head of one more layer, which reads a token's embedding beside the hidden state that predicted it."""

    mtp_projection: ClassVar[str] = "fc"

    @abstractmethod
    def mtp_layer_index(self) -> int:
        """Returns the index of a layer that is of the same kind as the head's."""

    @property
    def has_mtp_head(self) -> bool:
        return self._mtp_names() is not None

    def build_with_mtp(self) -> tuple[Decoder, Decoder]:
        config = self.config
        if not (names := self._mtp_names()):
            wanted = f"mtp.{self.mtp_projection}.weight or eh_proj.weight"
            config.fail(f"the method mtp needs {wanted}, which this checkpoint lacks; use ngram")
        config.size("mtp_num_hidden_layers", 1, high=1)
        if config.flag("mtp_use_dedicated_embeddings", False):
            config.fail("mtp_use_dedicated_embeddings is not supported; use ngram or draft_model")
        model = self.build()
        *body, before_head, head, _ = model.blocks
        head_body = (*self.mtp_inputs(names), *self.layer(names.layer, self.mtp_layer_index()))
        head_ending = self.with_send(self.before_head(names.scope, names.last_norm), Send(every_token=False))
        return (
            replace(model, blocks=(*body, *self.with_send(before_head, Send(every_token=True)), head)),
            replace(model, blocks=(*head_body, *head_ending, head)),
        )

    def mtp_inputs(self, names: MtpNames) -> tuple[Block, ...]:
        scope = names.scope
        return (
            ConcatenateReceived(self.norm(scope, names.embedding_norm), self.norm(scope, names.hidden_norm)),
            scope.linear(names.projection, self.width, 2 * self.width, "sensitive"),
        )

    def with_send(self, before_head: Block, send: Send) -> tuple[Block, ...]:
        """Sends the hidden states that the head reads, which are those after the last norm."""
        return before_head, send

    def _mtp_names(self) -> MtpNames | None:
        """Finds the head apart from the model, as Qwen has it, or after the last layer, as DeepSeek and GGUF do."""
        apart, after = self.weights / "mtp", self.body / "layers" / self.depth
        layouts = (
            MtpNames(
                apart, apart / "layers" / 0, self.mtp_projection, "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
            ),
            MtpNames(after, after, "eh_proj", "enorm", "hnorm", "shared_head.norm"),
        )
        return next((names for names in layouts if f"{names.projection}.weight" in names.scope), None)
