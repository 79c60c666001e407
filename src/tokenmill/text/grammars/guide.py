"""Constrains one sequence's decoding: which tokens it may sample, and which are forced without sampling."""

from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tokenmill.errors import GenerationError
from tokenmill.text.grammars.digit_limit import DigitLimit, number_ending
from tokenmill.text.grammars.lark import Source
from tokenmill.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher

_MAX_FORCED_TOKENS = 1024  # at a time, since consuming them holds the GIL


@dataclass(frozen=True)
class Grammar:
    """Holds a compiled grammar in its initial state. Each sequence advances its own copy of the matcher."""

    matcher: "LLMatcher"
    first_mask: bytes
    digit_limit: DigitLimit | None
    source: Source


@dataclass(frozen=True)
class ThinkingBudget:
    """Limits reasoning to a number of tokens, after which the closing marker is forced."""

    tokens: int
    opening: bytes  # what the output must start with to be reasoning, if the prompt has not opened it
    closing: bytes
    closing_ids: list[int]


def matcher_error(matcher: "LLMatcher") -> str:
    """Returns why a matcher failed, with advice that holds whether it met a dead end or ran out of its limits."""
    reason = matcher.get_error().splitlines()[0][:300]
    return f"llguidance stopped ({reason}); simplify it, or leave out any character that the model has no token for"


class Guide:
    """Tracks one sequence's place in its grammar and its reasoning budget. `mask` has the tokens allowed next."""

    def __init__(self, tokenizer: Tokenizer, grammar: Grammar | None, budget: ThinkingBudget | None) -> None:
        self.mask = grammar.first_mask if grammar else None  # a bit for each token
        self.is_complete = False
        self._tokenizer = tokenizer
        self._grammar = grammar
        self._matcher: LLMatcher | None = None  # copied for the first token, so that a waiting sequence holds none
        self._ending = b""
        self._budget = budget
        self._written: list[int] = []

    def advance(self, token: int, *, needs_mask: bool = True) -> list[int]:
        """Consumes a sampled token, and returns the tokens that are forced after it. The mask is the costly part."""
        forced = self._close_reasoning(token)
        if self._grammar is None:
            return forced
        matcher = self._matcher = self._matcher or self._grammar.matcher.deep_copy()

        def compute_mask() -> bytes | None:
            return matcher.compute_bitmask() if needs_mask and not matcher.is_stopped() else None

        matcher.consume_token(token)
        forced = forced[: matcher.try_consume_tokens(forced)]
        self.mask = compute_mask()  # this also finds the forced text, and unlike the next call it releases the GIL
        if following := matcher.compute_ff_tokens()[:_MAX_FORCED_TOKENS]:
            forced += following[: matcher.try_consume_tokens(following)]
            self.mask = compute_mask()
        self._written += forced if self._budget else ()
        self.is_complete = matcher.is_stopped()
        if matcher.is_error():
            raise GenerationError(f"the grammar could not be followed: {matcher_error(matcher)}")
        if digit_limit := self._grammar.digit_limit:
            self._ending = number_ending(self._ending, b"".join(map(self._tokenizer.token_bytes, (token, *forced))))
            self.mask = digit_limit.narrowed(self.mask, self._ending) if self.mask else None
        return forced

    def masks_along(self, draft: list[int]) -> dict[int, bytes | None]:
        """Returns the mask after each prefix of the draft, by its length, without moving this guide.

        A prefix is left out if the guide would not allow it, or would force the token after it.
        """
        masks = {0: self.mask}
        if not (draft and self._allows(draft[0])):
            return masks
        ahead = copy(self)
        ahead._matcher, ahead._written = self._matcher.deep_copy() if self._matcher else None, list(self._written)
        length = 0
        with suppress(GenerationError):  # a dead end matters only if the model goes there too
            while length < len(draft) and ahead._allows(draft[length]):
                forced = ahead.advance(draft[length])
                if ahead.is_complete or draft[length + 1 : length + 1 + len(forced)] != forced:
                    break
                length += 1 + len(forced)
                masks[length] = ahead.mask
        return masks

    def _allows(self, token: int) -> bool:
        return not self.is_complete and (self.mask is None or bool(self.mask[token // 8] >> token % 8 & 1))

    def _close_reasoning(self, token: int) -> list[int]:
        """Counts a token against the budget, and returns the closing marker's ids once that is spent."""
        if (budget := self._budget) is None:
            return []
        self._written.append(token)
        if len(self._written) < budget.tokens:
            return []
        text = b"".join(map(self._tokenizer.token_bytes, self._written)).lstrip()
        is_unsettled = len(text) < len(budget.opening) or text.decode(errors="replace").endswith("\ufffd")
        if is_unsettled and len(self._written) < budget.tokens + len(budget.opening) + 4:
            return []
        self._budget = None
        return list(budget.closing_ids) if text.startswith(budget.opening) and budget.closing not in text else []
