"""Drafts by prompt lookup: what followed the last few tokens before is likely to follow them again."""

import sys
from itertools import cycle, islice
from weakref import WeakKeyDictionary

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.acceptance_rates import RatedProposer
from tokenmill.engine.speculation.proposer import Drafts, Lengths, Step


class NgramProposer(RatedProposer):
    """Looks up a sequence's last `shortest` to `longest` tokens among its earlier ones."""

    def __init__(self, max_tokens: int, shortest: int, longest: int) -> None:
        super().__init__(max_tokens)
        self._shortest, self._longest = shortest, longest
        # Each token is kept as one character, so that `str.rfind` does the search.
        self._texts: WeakKeyDictionary[GeneratingSequence, str] = WeakKeyDictionary()
        self._guesses: WeakKeyDictionary[GeneratingSequence, list[int]] = WeakKeyDictionary()

    def propose(self, step: Step, lengths: Lengths) -> Drafts:
        return {sequence: self._guesses[sequence][:length] for sequence, length in lengths.items()}

    def chances(self, sequence: GeneratingSequence, length: int, least: float) -> list[float]:
        guess = self._guesses[sequence] = self._look_up(sequence, length)
        return super().chances(sequence, length, least) if guess else []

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
