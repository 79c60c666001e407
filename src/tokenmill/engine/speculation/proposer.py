"""Defines what a source of drafts implements."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.step_costs import StepCosts
from tokenmill.engine.step_plan import ScheduledChunk

_FIRST_RATE = (3, 4)
_PRIOR_TOKENS = 6  # the weight of all sequences' record in that of one
_SEQUENCE_DECAY, _OVERALL_DECAY, _IDLE_DECAY = 0.9, 0.98, 0.5

Step = Sequence[ScheduledChunk[GeneratingSequence]]
Lengths = Mapping[GeneratingSequence, int]
Drafts = dict[GeneratingSequence, list[int]]


@dataclass
class _AcceptanceRate:
    """Counts the drafted tokens that were verified and those that were accepted. Old counts decay."""

    accepted: float = 0
    compared: float = 0

    def add(self, accepted: int, compared: int, decay: float) -> None:
        self.accepted, self.compared = self.accepted * decay + accepted, self.compared * decay + compared


class Proposer:
    """Guesses the tokens that will follow. A wrong guess costs only time."""

    costs: StepCosts | None = None  # of its passes, if it runs a model
    follows_every_step = False  # it reads each step's hidden states, so no step may be overtaken

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens
        self._overall = _AcceptanceRate(*_FIRST_RATE)
        self._rates: WeakKeyDictionary[GeneratingSequence, _AcceptanceRate] = WeakKeyDictionary()

    @abstractmethod
    def propose(self, step: Step, lengths: Lengths) -> Drafts:
        """Returns a draft of at most the given length for each of these sequences, which grew in the step."""

    def chances(self, sequence: GeneratingSequence, length: int, least: float) -> list[float]:
        """Returns the chance that a draft is right as far as each of its tokens, for up to `length` of them.

        It may leave out the tokens after one whose chance is below `least`.
        """
        rate = self._rates.setdefault(sequence, _AcceptanceRate())
        rate.add(0, 0, _SEQUENCE_DECAY)
        prior_accepted = _PRIOR_TOKENS * self._overall.accepted / self._overall.compared
        each = (rate.accepted + prior_accepted) / (rate.compared + _PRIOR_TOKENS)
        return [each**count for count in range(1, length + 1)]

    def record(self, sequence: GeneratingSequence, num_drafted: int, num_accepted: int) -> None:
        """Learns how one of its drafts fared."""
        compared = min(num_accepted + 1, num_drafted)
        self._overall.add(num_accepted, compared, _OVERALL_DECAY)
        self._rates.setdefault(sequence, _AcceptanceRate()).add(num_accepted, compared, 1)

    def backlog(self, sequence: GeneratingSequence) -> int:
        """Counts the tokens that it must compute before it can draft for the sequence."""
        return 0

    def finish(self, sequence: GeneratingSequence) -> None:
        """Takes note of an answer that has ended."""

    def forget_contents(self) -> None:
        """Forgets the answers that have ended."""

    def release_idle_memory(self) -> None:
        """Gives back its working memory while the engine is idle. The next request may be of another kind."""
        self._overall.add(*_FIRST_RATE, _IDLE_DECAY)

    def close(self) -> None:
        """Frees what garbage collection would not."""
