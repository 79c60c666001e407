"""Defines what a source of drafts implements."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.step_costs import StepCosts
from tokenmill.engine.step_plan import ScheduledChunk

Step = Sequence[ScheduledChunk[GeneratingSequence]]
Lengths = Mapping[GeneratingSequence, int]
Drafts = dict[GeneratingSequence, list[int]]


class Proposer:
    """Guesses the tokens that will follow. A wrong guess costs only time."""

    costs: StepCosts | None = None  # of its passes, if it runs a model
    follows_every_step = False  # it reads each step's hidden states, so no step may be overtaken

    def __init__(self, max_tokens: int) -> None:
        self.max_tokens = max_tokens

    @abstractmethod
    def propose(self, step: Step, lengths: Lengths) -> Drafts:
        """Returns a draft of at most the given length for each of these sequences, which grew in the step."""

    @abstractmethod
    def chances(self, sequence: GeneratingSequence, length: int, least: float) -> list[float]:
        """Returns the chance that a draft is right as far as each of its tokens, for up to `length` of them.

        It may leave out the tokens after one whose chance is below `least`.
        """

    def record(self, sequence: GeneratingSequence, num_drafted: int, num_accepted: int) -> None:
        """Learns how one of its drafts fared."""

    def backlog(self, sequence: GeneratingSequence) -> int:
        """Counts the tokens that it must compute before it can draft for the sequence."""
        return 0

    def finish(self, sequence: GeneratingSequence) -> None:
        """Takes note of an answer that has ended."""

    def forget_contents(self) -> None:
        """Forgets the answers that have ended."""

    def release_idle_memory(self) -> None:
        """Gives back its working memory while the engine is idle."""

    def close(self) -> None:
        """Frees what garbage collection would not."""
