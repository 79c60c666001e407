"""Drafts with the model's own MTP head, which reads each token beside the hidden state that it was sampled from."""

from collections.abc import Mapping, Sequence

import numpy as np

from tokenmill.backends.backend import Backend, Chunk
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.draft_model import DraftLimits, DraftModelProposer, DraftSequence
from tokenmill.engine.step_plan import ScheduledChunk


class MtpProposer(DraftModelProposer):
    """Runs the head after every step, whether it drafts or not, since hidden states are not kept."""

    follows_every_step = True

    def __init__(self, target_backend: Backend, head: Backend, cache: KVCacheManager, limits: DraftLimits) -> None:
        super().__init__(head, cache, limits)
        self._target_backend = target_backend
        self._hidden: dict[DraftSequence, Floats] = {}  # for its next pass

    def _prepare(
        self, step: Sequence[ScheduledChunk[GeneratingSequence]], lengths: Mapping[GeneratingSequence, int]
    ) -> list[DraftSequence]:
        hidden, row = self._target_backend.sent(), 0
        self._hidden = {}
        for target, start, end, _ in step:
            # A rejected token's state is of no use, and neither is any of a target that has left the batch.
            if target.may_draft and target.tables and (sequence := self._sequence_at(target, start)):
                self._hidden[sequence] = hidden[row : row + target.num_computed - start]
            row += end - start
        return list(self._hidden)

    def _sequence_at(self, target: GeneratingSequence, start: int) -> DraftSequence | None:
        """Returns a draft sequence that has computed all that comes before the hidden state of position `start`.

        Where the model started from its prefix cache and the head cannot, the head's context begins there.
        """

        def is_ready(sequence: DraftSequence) -> bool:
            if self._follow(sequence, target.num_computed + 1) and sequence.offset + sequence.num_computed == start + 1:
                return True
            self._drop([target])
            return False

        if target in self._sequences and is_ready(sequence := self._sequences[target]):
            return sequence
        for offset in (1, start + 1):
            sequence = self._add(target, offset, target.salt + offset.to_bytes(4))
            sequence.tokens, sequence.max_cached = [], start + 1 - offset
            if is_ready(sequence):
                return sequence
        return None

    def _num_reusable(self, draft: list[int], accepted: list[int]) -> int:
        return 0  # it was computed from the head's own states, and now there are the model's

    def _forward(self, chunks: Mapping[DraftSequence, Chunk]) -> None:
        rows = [self._hidden[sequence][: len(chunk.tokens)] for sequence, chunk in chunks.items()]
        self._backend.forward(list(chunks.values()), np.concatenate(rows))
        if sampling := [sequence for sequence, chunk in chunks.items() if chunk.num_outputs]:
            self._hidden = dict(zip(sampling, self._backend.sent()[:, None], strict=True))
