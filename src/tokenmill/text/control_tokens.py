"""Keeps control tokens that users type as plain text, as transformers' `sanitize_control_tokens` does.

Before the template runs, each typed control token gives way to a placeholder of digits, which survives whatever a
template does to text. The prompt is tokenized around the placeholders, and their spellings as ordinary text.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from tokenmill.errors import InvalidInputError
from tokenmill.request_memory import check_cancelled
from tokenmill.text.tokenizer import Tokenizer, refuse_if_far_over

MAX_TYPED_TOKENS = 2**17
_SEARCH_LENGTH = 2**14  # characters in one search, which holds the GIL
_MAX_TOKEN_LENGTH = 2**10
_INDEX_DIGITS = 7
_WORD_JOINER = "\u2060"


def find_control_tokens(tokenizer: Tokenizer, template_text: str, listed: Collection[str] | None) -> set[str]:
    """Returns the special tokens, and the other added tokens that are `listed`, or else that the template writes."""
    added = tokenizer.backend.get_added_tokens_decoder().values()
    if listed is not None:
        return {token.content for token in added if token.special or token.content in listed}
    return {
        token.content for token in added if token.special or (token.content.strip() and token.content in template_text)
    }


def pattern_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches any of the tokens, the longest first.

    They are grouped by their first two characters, since a vocabulary may have thousands that start with a bracket.
    """
    groups: dict[str, list[str]] = {}
    for token in sorted(filter(None, tokens), key=len, reverse=True):
        groups.setdefault(token[:2], []).append(re.escape(token[2:]))
    starts = sorted(groups, key=len, reverse=True)
    return re.compile("|".join(f"{re.escape(start)}(?:{'|'.join(groups[start])})" for start in starts) or "(?!)")


class Sanitizer:
    """Hides the control tokens typed into one conversation, and restores them in its prompt."""

    def __init__(self) -> None:
        self._prefix = str(10**24 + secrets.randbelow(10**24))
        self._placeholder = re.compile(rf"{self._prefix}(\d{{{_INDEX_DIGITS}}})")
        self._index_of: dict[str, int] = {}
        self._num_hidden = 0

    def hide(self, value: Any, tokens: re.Pattern[str]) -> Any:
        """Returns a copy of JSON data with a placeholder for each of the tokens, in keys too."""
        if isinstance(value, str):
            pieces, copied = [], 0
            for match in _matches(tokens, value):
                pieces += [value[copied : match.start()], self._placeholder_for(match[0])]
                copied = match.end()
            return "".join([*pieces, value[copied:]])
        if isinstance(value, dict):
            return {self.hide(key, tokens): self.hide(item, tokens) for key, item in value.items()}
        if isinstance(value, list):
            items = [self.hide(item, tokens) for item in value]
            self._keep_apart([item for item in items if _is_text_part(item)], tokens)
            return items
        return value

    def restore(self, prompt: str, *, disarms: bool) -> str:
        """Returns the prompt with the typed tokens back in place of their placeholders.

        `disarms` puts an invisible character into each, for a runtime that tokenizes the text itself.
        """
        pieces = self._split(prompt)
        if disarms:
            pieces[1::2] = [token[:1] + _WORD_JOINER + token[1:] for token in pieces[1::2]]
        return "".join(pieces)

    def encode(self, prompt: str, tokenizer: Tokenizer, limit: int, *, add_special_tokens: bool) -> list[int]:
        """Tokenizes a prompt that has placeholders, with each typed token encoded as ordinary text."""
        first, *rest = self._split(prompt)
        if not rest:
            return tokenizer.encode_prompt("messages", first, limit, add_special_tokens=add_special_tokens)
        pieces = _PieceEncoder(tokenizer, limit)
        as_text = {token: pieces.encode_as_text(token) for token in self._index_of}
        ids = tokenizer.encode_prompt("messages", first, limit, add_special_tokens=False)
        for token, text in zip(rest[::2], rest[1::2], strict=True):
            refuse_if_far_over("messages", len(ids), limit)
            ids += as_text[token] + pieces.encode(text)
        return tokenizer.with_special_tokens(ids) if add_special_tokens else ids

    def _placeholder_for(self, token: str) -> str:
        self._num_hidden += 1
        if self._num_hidden > MAX_TYPED_TOKENS:
            raise InvalidInputError("messages", f"spell out over {MAX_TYPED_TOKENS} control tokens", "shorten them")
        return f"{self._prefix}{self._index_of.setdefault(token, len(self._index_of)):0{_INDEX_DIGITS}}"

    def _keep_apart(self, parts: list[dict[str, str]], tokens: re.Pattern[str]) -> None:
        """Separates text parts that would spell a control token if the template joined them."""
        if len(parts) > 1 and any(_matches(tokens, "".join(part["text"].strip() for part in parts))):
            for part in parts:
                part["text"] += self._placeholder_for("")

    def _split(self, prompt: str) -> list[str]:
        """Returns a list that alternates between the prompt's text and the typed tokens."""
        pieces, tokens = self._placeholder.split(prompt), list(self._index_of)
        pieces[1::2] = [tokens[int(index)] for index in pieces[1::2]]
        return pieces


class _PieceEncoder:
    """Encodes text from the middle of a prompt. After a line end, SentencePiece adds no leading space to it."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer = tokenizer
        self._limit = limit
        self._line_end = tokenizer.encode("\n", add_special_tokens=False)

    def encode(self, text: str, *, with_added_tokens: bool = True) -> list[int]:
        if not text:
            return []
        ids = self._encode("\n" + text, with_added_tokens)
        if ids[: len(self._line_end)] == self._line_end:
            return ids[len(self._line_end) :]
        return self._encode(text, with_added_tokens)

    def encode_as_text(self, token: str) -> list[int]:
        ids = self.encode(token, with_added_tokens=False)
        if len(token) > 1 and self._tokenizer.backend.token_to_id(token) in ids:  # BPE merges can produce the token too
            return self.encode_as_text(token[:1]) + self.encode_as_text(token[1:])
        return ids

    def _encode(self, text: str, with_added_tokens: bool) -> list[int]:
        if with_added_tokens:
            return self._tokenizer.encode_prompt("messages", text, self._limit, add_special_tokens=False)
        backend = self._tokenizer.backend
        if backend.normalizer:
            text = backend.normalizer.normalize_str(text)
        words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)] if backend.pre_tokenizer else [text]
        return [token.id for word in words for token in backend.model.tokenize(word)]


def _matches(tokens: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Yields what `tokens.finditer` would, from short searches between which other threads can run."""
    start = 0
    while start < len(text):
        check_cancelled()
        end = resume = start + _SEARCH_LENGTH
        for match in tokens.finditer(text, start, end + _MAX_TOKEN_LENGTH):
            if match.start() < end:
                yield match
                resume = max(end, match.end())
        start = resume


def _is_text_part(item: object) -> bool:
    return isinstance(item, dict) and isinstance(item.get("text"), str)
