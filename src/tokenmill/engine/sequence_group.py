"""Holds the choices of one request, each as a sequence and the output that is made of its tokens."""

import secrets
from collections.abc import Callable, Sequence

from tokenmill.backends.backend import SampleResult, Sampling
from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.job import Job
from tokenmill.engine.output import OutputProcessor
from tokenmill.engine.request import Request
from tokenmill.engine.scheduler import Scheduler
from tokenmill.text.tokenizer import Tokenizer


class SequenceGroup:
    """Runs the `n` choices of a request, which know nothing of each other."""

    def __init__(
        self,
        request: Request,
        job: Job[GeneratingSequence],
        tokenizer: Tokenizer,
        max_model_len: int,
        make_sampler: Callable[[Sampling], object],
    ) -> None:
        self.request = request
        self.sequences: dict[GeneratingSequence, OutputProcessor] = {}  # the unfinished ones
        params = request.params
        seed = secrets.randbits(64) if params.seed is None else params.seed
        sequence_type, count = self._first_sequences()
        for index in range(count):
            sequence = sequence_type(request, job, index, seed, make_sampler, tokenizer, max_model_len)
            self.sequences[sequence] = OutputProcessor(request, index, tokenizer, max_model_len)

    def update(
        self, sequence: GeneratingSequence, samples: Sequence[SampleResult], scheduler: Scheduler[GeneratingSequence]
    ) -> list[ChoiceUpdate]:
        """Takes a sequence's new tokens, removes it if they end it, and returns what is ready to be delivered."""
        output, updates = self.sequences[sequence], []
        # A stream has an update for each token, so that its chunks do not depend on which drafts were right.
        parts = [[sample] for sample in samples] if self.request.streamed and samples else [samples]
        for part in parts:
            output.add(part, completes_grammar=part is parts[-1] and sequence.completes_grammar)
            if output.has_update:
                updates.append(output.take_update(sequence.num_cached or 0))
            if output.is_finished:
                sequence.is_finished = True
                scheduler.remove(sequence)
                del self.sequences[sequence]
                break
        return updates

    def _first_sequences(self) -> tuple[type[GeneratingSequence], int]:
        """Returns the kind of sequence that the request starts with, and how many."""
        return GeneratingSequence, self.request.params.n
