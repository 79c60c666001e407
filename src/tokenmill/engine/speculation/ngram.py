"""Drafts by prompt lookup: what followed the last few tokens before is likely to follow them again."""

import sys
from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.proposer import Drafts, Proposer
from tokenmill.engine.step_plan import ScheduledChunk


class NgramProposer(Proposer):
    """Looks up a sequence's last `shortest` to `longest` tokens among its earlier ones."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._shortest, self._longest = shortest, longest
        # Each token is kept as one character, so that `str.rfind` does the search.
        self._texts: WeakKeyDictionary[GeneratingSequence, str] = WeakKeyDictionary()

    def propose(
        self, step: Sequence[ScheduledChunk[GeneratingSequence]], lengths: Mapping[GeneratingSequence, int]
    ) -> Drafts:
        return {sequence: self._look_up(sequence, length) for sequence, length in lengths.items()}

    def can_draft(self, sequence: GeneratingSequence) -> bool:
        return bool(self._look_up(sequence, 1))

    def _look_up(self, sequence: GeneratingSequence, length: int) -> list[int]:
        text = self._texts.get(sequence, "")
        text += "".join(chr(token % sys.maxunicode) for token in sequence.tokens[len(text) :])
        self._texts[sequence] = text
        longest = sequence.request.params.max_ngram_size or self._longest
        # Find the latest of the longest matches. A longer match cannot end later than a shorter one.
        following, end = None, len(text) - 1
        for size in range(min(self._shortest, longest), longest + 1):
            if (start := text.rfind(text[-size:], 0, end)) < 0:
                break
            following = end = start + size
        return [] if following is None else list(islice(cycle(sequence.tokens[following : following + length]), length))
