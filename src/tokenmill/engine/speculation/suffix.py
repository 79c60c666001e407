"""Drafts from text alone: by a vote among the matches in the prompt, the answer and the owner's earlier answers."""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from tokenmill.backends.cpu._native import NgramIndex
from tokenmill.engine.generating_sequence import GeneratingSequence
from tokenmill.engine.speculation.history import Histories, History
from tokenmill.engine.speculation.match_odds import Kind, kind_of
from tokenmill.engine.speculation.proposer import Drafts, Lengths, Proposer, Step

_LEAD_IN_TOKENS = 4  # of the prompt are kept with an answer, so that its first tokens can be matched too
_BIAS_RATE, _BIAS_DECAY = 0.25, 0.95


@dataclass
class _Text:
    """Holds a sequence's tokens, and the latest guess at what follows them."""

    history: History
    index: NgramIndex = field(default_factory=NgramIndex)
    bias: float = 0  # how much better than expected its recent guesses were, in log odds
    guess: list[int] = field(default_factory=list)
    grounds: list[tuple[Kind, float]] = field(default_factory=list)  # each token's kind of match, and its chance

    def follow(self, tokens: list[int]) -> None:
        """Takes in the new tokens. They show whether the guess was right, even if it was never drafted."""
        new_tokens = tokens[len(self.index) :]
        for token, guessed, (kind, chance) in zip(new_tokens, self.guess, self.grounds, strict=False):
            error = (token == guessed) - chance
            self.history.odds.learn(kind, error)
            self.bias = _BIAS_DECAY * self.bias + _BIAS_RATE * error
            if token != guessed:
                break
        self.index.extend(new_tokens)
        self.guess, self.grounds = [], []


class SuffixProposer(Proposer):
    """Matches the text's suffix one token at a time, and knows the chance of each before it is asked for a draft."""

    def __init__(self, max_tokens: int, *, keeps_answers: bool) -> None:
        super().__init__(max_tokens)
        self.histories = Histories()
        self._keeps_answers = keeps_answers
        self._texts: WeakKeyDictionary[GeneratingSequence, _Text] = WeakKeyDictionary()

    def chances(self, sequence: GeneratingSequence, length: int, least: float) -> list[float]:
        if not (text := self._texts.get(sequence)):
            text = self._texts[sequence] = _Text(self.histories.of(sequence.request.memory_salt))
        text.follow(sequence.tokens)
        answers, odds, chances = text.history.answers, text.history.odds, [1.0]
        while len(text.guess) < length and (found := text.index.continuation(text.guess, answers)):
            kind = kind_of(found, sequence.prompt_length)
            chance = odds.chance(kind, text.bias)
            text.guess.append(found[0])
            text.grounds.append((kind, chance))
            chances.append(chances[-1] * chance)
            if chances[-1] < least:
                break
        return chances[1:]

    def propose(self, step: Step, lengths: Lengths) -> Drafts:
        return {sequence: self._texts[sequence].guess[:length] for sequence, length in lengths.items()}

    def finish(self, sequence: GeneratingSequence) -> None:
        self._texts.pop(sequence, None)
        if self._keeps_answers:
            first = max(sequence.prompt_length - _LEAD_IN_TOKENS, 0)
            self.histories.add(sequence.request.memory_salt, sequence.tokens[first:])

    def forget_contents(self) -> None:
        self.histories.clear()
