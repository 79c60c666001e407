"""Fits an input to a model's length: by refusing it, by truncating it, or by splitting it into chunks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tokenmill.errors import ContextLengthError


class Framed(NamedTuple):
    """Holds the tokens of a text, between those that stay when it is cut: special tokens, a template, a query."""

    before: list[int]
    text: list[int]
    after: list[int]
    has_second_type: bool = False  # the text and what follows it have the second token type
    prompt_length: int = 0  # how many tokens, from the very first, belong to a prompt


@dataclass(frozen=True, kw_only=True)
class Truncation:
    """Says what to do with an input that is too long. By default it is refused."""

    max_tokens: int  # this bounds a whole input
    is_on: bool = False
    keeps_end: bool = False
    max_text_tokens: int | None = None  # this bounds the text alone
    max_chunks: int = 1  # a longer text is split into as many inputs as this, and the rest is dropped

    @property
    def useful_tokens(self) -> int | None:
        """Returns how many of a text's tokens can be of any use, or None if all must be counted."""
        most = self.max_tokens * self.max_chunks
        return min(most, self.max_text_tokens or most) if self.is_on else None

    @property
    def for_query(self) -> "Truncation":
        return replace(self, max_text_tokens=None, max_chunks=1)

    def query_length(self, query: int, text: int, room: int) -> int:
        """Returns how many of a query's tokens stay. As in transformers, the longer of a pair is cut first."""
        text = min(text, self.max_text_tokens or text)
        if not self.is_on or query + text <= room:
            return query
        return min(query, room // 2) if query <= text or self.max_chunks > 1 else max(room - text, room - room // 2)

    def split(self, field: str, framed: Framed) -> Iterator[list[int]]:
        """Yields the token ids of the input, or of each of its chunks."""
        before, text, after = framed[:3]
        room, total = self.max_tokens - len(before) - len(after), len(before) + len(text) + len(after)
        if total > self.max_tokens and not (self.is_on and room > 0):
            cause = f"came to {total} tokens, and the limit is {self.max_tokens}"
            fix = "no room is left for its text" if self.is_on else "shorten it, or ask to truncate it"
            raise ContextLengthError(field, cause, fix, num_tokens=total, limit=self.max_tokens)
        if self.is_on and len(text) > (kept := min(room * self.max_chunks, self.useful_tokens or 0)):
            text = text[-kept:] if self.keeps_end else text[:kept]
        for start in range(0, len(text) or 1, max(room, 1)):
            yield [*before, *text[start : start + room], *after]
