"""Remembers earlier answers for drafts to draw on. They stay in memory, and apart for each API key and salt."""

from collections import OrderedDict
from dataclasses import dataclass, field

from tokenmill.backends.cpu._native import NgramIndex
from tokenmill.engine.speculation.match_odds import MatchOdds

MAX_TOKENS = 2**18  # of all the histories together, at up to 72 bytes each
MAX_OWNERS = 256
_SEPARATOR = -1


@dataclass
class History:
    """Holds one owner's answers, and what its drafts have taught."""

    answers: NgramIndex = field(default_factory=NgramIndex)
    odds: MatchOdds = field(default_factory=MatchOdds)


class Histories:
    """Keeps the most recent owners' histories. When they grow too long, the longest loses its older half."""

    def __init__(self) -> None:
        self._by_salt: OrderedDict[bytes, History] = OrderedDict()
        self.num_tokens = 0

    def of(self, salt: bytes) -> History:
        if salt not in self._by_salt:
            self._by_salt[salt] = History()
        self._by_salt.move_to_end(salt)
        if len(self._by_salt) > MAX_OWNERS:
            answers = self._by_salt.popitem(last=False)[1].answers
            self._drop_first(answers, len(answers))
        return self._by_salt[salt]

    def add(self, salt: bytes, answer: list[int]) -> None:
        tokens = [*answer[-MAX_TOKENS // 4 :], _SEPARATOR]
        while self.num_tokens + len(tokens) > MAX_TOKENS:
            longest = max((history.answers for history in self._by_salt.values()), key=len)
            self._drop_first(longest, len(longest) // 2 + 1)
        self.of(salt).answers.extend(tokens)
        self.num_tokens += len(tokens)

    def clear(self) -> None:
        for history in self._by_salt.values():  # a running sequence may still refer to it
            self._drop_first(history.answers, len(history.answers))
        self._by_salt.clear()

    def _drop_first(self, answers: NgramIndex, count: int) -> None:
        answers.drop_first(count)
        self.num_tokens -= count
