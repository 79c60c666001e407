"""Drafts from the model's own head, which reads each token beside the hidden state that it was drawn from."""

from collections.abc import Mapping, Sequence

import numpy as np

from tokenmill.backends.backend import Backend, Chunk
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.choice import Choice
from tokenmill.engine.scheduler import Work
from tokenmill.engine.sequence_cache import SequenceCache
from tokenmill.engine.speculation.draft_model import DraftLimits, DraftModelProposer, Shadow


class MtpProposer(DraftModelProposer):
    """Hidden states are not kept, so the head follows every step, whether it drafts or not."""

    def __init__(self, target: Backend, head: Backend, cache: SequenceCache, limits: DraftLimits) -> None:
        super().__init__(head, cache, limits)
        self._target = target
        self._hidden: dict[Shadow, Floats] = {}  # for its next pass

    def _prepare(self, step: Sequence[Work[Choice]], lengths: Mapping[Choice, int]) -> list[Shadow]:
        hidden, row = self._target.sent(), 0
        self._hidden = {}
        for choice, start, end, _ in step:
            # A rejected token's state is of no use, and neither is any of a choice that has left the batch.
            if choice.may_draft and choice.tables and (shadow := self._shadow_at(choice, start)):
                self._hidden[shadow] = hidden[row : row + choice.num_computed - start]
            row += end - start
        return list(self._hidden)

    def _shadow_at(self, choice: Choice, start: int) -> Shadow | None:
        """One that has computed all that comes before the hidden state of position `start`.

        Where the model started from its prefix cache and the head cannot, the head's context begins there.
        """

        def is_ready(shadow: Shadow) -> bool:
            if self._follow(shadow, choice.num_computed + 1) and shadow.offset + shadow.num_computed == start + 1:
                return True
            self._drop([choice])
            return False

        if choice in self._shadows and is_ready(shadow := self._shadows[choice]):
            return shadow
        for offset in (1, start + 1):
            shadow = self._add(choice, offset, choice.salt + offset.to_bytes(4))
            shadow.tokens, shadow.most_cached = [], start + 1 - offset
            if is_ready(shadow):
                return shadow
        return None

    def _reusable(self, draft: list[int], accepted: list[int]) -> int:
        return 0  # it was computed from the head's own states, and now there are the model's

    def _forward(self, chunks: Mapping[Shadow, Chunk]) -> None:
        rows = [self._hidden[shadow][: len(chunk.tokens)] for shadow, chunk in chunks.items()]
        self._backend.forward(list(chunks.values()), np.concatenate(rows))
        if drawing := [shadow for shadow, chunk in chunks.items() if chunk.num_outputs]:
            self._hidden = dict(zip(drawing, self._backend.sent()[:, None], strict=True))
