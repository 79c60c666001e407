"""What a source of drafts implements."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence

from tokenmill.engine.choice import Choice
from tokenmill.engine.scheduler import Work
from tokenmill.engine.speculation.step_costs import StepCosts

Drafts = dict[Choice, list[int]]


class Proposer:
    costs: StepCosts | None = None  # of its passes, if it runs a model

    @abstractmethod
    def propose(self, step: Sequence[Work[Choice]], lengths: Mapping[Choice, int]) -> Drafts:
        """After each step: at most so many tokens to follow each of these choices, which have just gained one."""

    def backlog(self, choice: Choice) -> int:
        """The tokens that it must compute before it can draft for the choice."""
        return 0

    def rest(self) -> None:
        """The engine is idle."""

    def close(self) -> None:
        """Give back what would not go with the object itself."""
