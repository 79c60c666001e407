"""Wraps the backend within a rank."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from tokenmill.backends.backend import Backend, Chunk, SampleRequest, SampleResult, Sampling
from tokenmill.backends.ops import Linear
from tokenmill.checkpoint.adapter import LowRank, Rescale
from tokenmill.checkpoint.tensors import Floats, StoredTensor
from tokenmill.engine.parallel.communication import PipelineParallelGroup
from tokenmill.errors import GenerationError
from tokenmill.models.blocks import ImageEmbeddings
from tokenmill.models.decoder import Decoder
from tokenmill.models.pipeline_split import ReceiveHiddenStates
from tokenmill.models.tensor_split import LayerShard

# An adapter's lora_a, lora_b, scale and rescaling, by its layer's index in the whole model.
Updates = dict[int, tuple[Floats, Floats, float, Rescale | None]]


class Shard:
    """Takes plain data in place of samplers and adapters, and passes hidden states between pipeline stages."""

    def __init__(self, backend: Backend, model: Decoder, pipeline: PipelineParallelGroup | None = None) -> None:
        self.backend = backend
        self._pipeline, self._source = pipeline, model.source
        self._is_last = not pipeline or pipeline.rank == pipeline.size - 1
        self._takes_images = any(isinstance(block, ImageEmbeddings) for block in model.blocks)
        self._adapters: dict[object, object] = {}
        self._has_logits = False

    def map_layers(self, whole: Decoder, cuts: Mapping[Linear, LayerShard]) -> None:
        """Records which slice of the whole model's layers each of its own is, for adapters."""
        self._layer_indices = {layer: index for index, layer in enumerate(whole.layers)}
        self._cuts = cuts

    def load(self, tables: Sequence[int], *capacity: int) -> None:
        """Loads the backend. `tables` says which of a chunk's block tables are this shard's."""
        self._tables = tables
        self.backend.load(*capacity)

    def adaptable(self) -> list[int]:
        """Returns the indices, in the whole model, of this shard's layers that an adapter may change."""
        return [self._layer_indices[self._cut_of(layer).whole] for layer in self.backend.adaptable]

    def add_adapter(self, number: int, updates: Updates) -> None:
        shard_updates = {}
        for layer in self.backend.adaptable:
            cut = self._cut_of(layer)
            if update := updates.get(self._layer_indices[cut.whole]):
                lora_a, lora_b = map(StoredTensor.holding, update[:2])
                shard_updates[layer] = cut.of(LowRank(lora_a, lora_b, *update[2:]))
        if shard_updates:
            self._adapters[number] = self.backend.make_adapter(shard_updates)

    def drop_adapter(self, number: int) -> None:
        self._adapters.pop(number, None)

    def forward(self, chunks: Sequence[Chunk], received: Floats | None) -> None:
        self._has_logits = False
        if self._pipeline and isinstance(self._source, ReceiveHiddenStates):
            received = self._pipeline.receive(sum(len(chunk.tokens) for chunk in chunks), self._source.width)
        self.backend.forward(list(map(self._for_this_stage, chunks)), received)
        if self._pipeline and not self._is_last:
            self._pipeline.send(self.sent())
        self._has_logits = True

    def sent(self) -> Floats:
        return np.asarray(self.backend.sent())

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampleResult]:
        if not self._has_logits:  # it was asked before the failure was known
            raise GenerationError("the step failed")
        make = self.backend.make_sampler
        prepared = [
            request._replace(sampler=request.sampler and make(cast(Sampling, request.sampler))) for request in requests
        ]
        return list(self.backend.sample(prepared))

    def read_logits(self, row: int) -> Floats:
        copies: list[Floats] = []
        self.backend.edit_logits(row, lambda logits: copies.append(logits.copy()))
        return copies[0]

    def write_logits(self, row: int, values: Floats) -> None:
        self.backend.edit_logits(row, lambda logits: np.copyto(logits, values))

    def _cut_of(self, layer: Linear) -> LayerShard:
        return self._cuts.get(layer) or LayerShard(layer)

    def _for_this_stage(self, chunk: Chunk) -> Chunk:
        """Returns the chunk without what is only for other stages."""
        return chunk._replace(
            num_outputs=chunk.num_outputs if self._is_last else 0,
            tables=[chunk.tables[table] for table in self._tables],
            states=chunk.states if self.backend.footprint.state_bytes else (),
            adapter=self._adapters.get(chunk.adapter),
            images=chunk.images if self._takes_images else chunk.images and chunk.images._replace(image_embeddings=()),
        )
