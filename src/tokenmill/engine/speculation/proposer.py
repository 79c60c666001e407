"""Defines what a source of drafts implements."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.step_costs import StepCosts
from tokenmill.engine.step_plan import ScheduledChunk

Drafts = dict[GeneratingSequence, list[int]]


class Proposer:
    """Guesses the tokens that will follow. A wrong guess costs only time."""

    costs: StepCosts | None = None  # of its passes, if it runs a model
    follows_every_step = False  # it reads each step's hidden states, so no step may be overtaken

    @abstractmethod
    def propose(
        self, step: Sequence[ScheduledChunk[GeneratingSequence]], lengths: Mapping[GeneratingSequence, int]
    ) -> Drafts:
        """Returns a draft of at most the given length for each of these sequences, which grew in the step."""

    def can_draft(self, sequence: GeneratingSequence) -> bool:
        """Says, at little cost, whether `propose` would have anything for the sequence."""
        return True

    def backlog(self, sequence: GeneratingSequence) -> int:
        """Counts the tokens that it must compute before it can draft for the sequence."""
        return 0

    def release_idle_memory(self) -> None:
        """Gives back its working memory, while the engine is idle."""

    def close(self) -> None:
        """Frees what garbage collection would not."""
