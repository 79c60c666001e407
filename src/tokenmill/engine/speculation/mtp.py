"""Drafts with the model's own MTP head, which reads each token beside the hidden state that it was sampled from."""

from collections.abc import Mapping

import numpy as np

from tokenmill.arithmetic import round_up
from tokenmill.backends.backend import Backend, Chunk
from tokenmill.backends.ops import HiddenStates
from tokenmill.engine.cache.manager import KVCacheManager
from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.draft_model import DraftLimits, DraftModelProposer, DraftSequence
from tokenmill.engine.speculation.proposer import Lengths, Step

# Vocabularies are ordered by frequency, so the head drafts from a first part: a quarter, or more if answers need it.
_LEAST_VOCABULARY = 2**15
_RECENT_TOKENS, _MISSED_SHARE = 128, 32


class MtpProposer(DraftModelProposer):
    """Runs the head after every step, whether it drafts or not, since hidden states are not kept."""

    follows_every_step = True

    def __init__(
        self, target_backend: Backend, head: Backend, cache: KVCacheManager, limits: DraftLimits, prompt_tokens: int
    ) -> None:
        """The head reads about the last `prompt_tokens` of a prompt."""
        super().__init__(head, cache, limits)
        self._target_backend, self._prompt_tokens = target_backend, prompt_tokens
        self._hidden: dict[DraftSequence, HiddenStates] = {}  # for its next pass

    def _prepare(self, step: Step, lengths: Lengths) -> list[DraftSequence]:
        rows, row = {}, 0
        for target, start, end, _ in step:
            # A rejected token's state is of no use, and neither is any of a target that has left the batch.
            is_wanted = target.may_draft and target.tables and target.prompt_length - end < self._prompt_tokens
            if is_wanted and (sequence := self._sequence_at(target, start)):
                rows[sequence] = slice(row, row + target.num_computed - start)
            row += end - start
        if not rows:
            return []
        hidden = self._target_backend.sent()
        self._hidden = {sequence: hidden[span] for sequence, span in rows.items()}
        if lengths:
            self._backend.limit_vocabulary(max(map(self._vocabulary_for, lengths)))
        return list(rows)

    def _vocabulary_for(self, target: GeneratingSequence) -> int:
        """Returns how many of the first token ids cover nearly all that the answer has lately had."""
        size = self._limits.vocab_size
        recent = sorted(target.tokens[max(target.prompt_length, len(target.tokens) - _RECENT_TOKENS) :])
        needed = recent[-1 - len(recent) // _MISSED_SHARE] + 1
        return min(round_up(max(needed, size // 4, _LEAST_VOCABULARY), size // 16 + 1), size)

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
            hidden = self._backend.sent()
            self._hidden = {sequence: hidden[row : row + 1] for row, sequence in enumerate(sampling)}
