"""Judges a proposer's drafts by how its earlier ones fared."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.proposer import Proposer

_FIRST_RATE = (3, 4)
_PRIOR_TOKENS = 6  # the weight of all sequences' record in that of one
_SEQUENCE_DECAY, _OVERALL_DECAY, _IDLE_DECAY = 0.9, 0.98, 0.5


@dataclass
class _AcceptanceRate:
    """Counts the drafted tokens that were verified and those that were accepted. Old counts decay."""

    accepted: float = 0
    compared: float = 0

    def add(self, accepted: int, compared: int, decay: float) -> None:
        self.accepted, self.compared = self.accepted * decay + accepted, self.compared * decay + compared


class RatedProposer(Proposer):
    """Expects each drafted token to be accepted at the recent rate, since it knows nothing more of one."""

    def __init__(self, max_tokens: int) -> None:
        super().__init__(max_tokens)
        self._overall = _AcceptanceRate(*_FIRST_RATE)
        self._rates: WeakKeyDictionary[GeneratingSequence, _AcceptanceRate] = WeakKeyDictionary()

    def chances(self, sequence: GeneratingSequence, length: int, least: float) -> list[float]:
        rate = self._rates.setdefault(sequence, _AcceptanceRate())
        rate.add(0, 0, _SEQUENCE_DECAY)
        prior_accepted = _PRIOR_TOKENS * self._overall.accepted / self._overall.compared
        each = (rate.accepted + prior_accepted) / (rate.compared + _PRIOR_TOKENS)
        return [each**count for count in range(1, length + 1)]

    def record(self, sequence: GeneratingSequence, num_drafted: int, num_accepted: int) -> None:
        compared = min(num_accepted + 1, num_drafted)
        self._overall.add(num_accepted, compared, _OVERALL_DECAY)
        self._rates.setdefault(sequence, _AcceptanceRate()).add(num_accepted, compared, 1)

    def release_idle_memory(self) -> None:
        self._overall.add(*_FIRST_RATE, _IDLE_DECAY)  # the next request may be of another kind
