"""Frames a text, or a query and a document, as the model saw them in training."""

import re
import secrets
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

from tokenmill.arithmetic import common_prefix_length
from tokenmill.errors import InvalidInputError, ModelLoadError, renaming
from tokenmill.request_memory import BYTES_PER_TOKEN_ID, hold
from tokenmill.text.control_tokens import Sanitizer, find_control_tokens, pattern_of
from tokenmill.text.pooling.truncation import Framed, Truncation
from tokenmill.text.templates.sandbox import SandboxedTemplate
from tokenmill.text.tokenizer import Tokenizer

_CHARACTERS_PER_TOKEN = 8  # more than most text has
_MARGIN_TOKENS = 128  # far more than cutting a text short can change

# Frames one text, which an error calls by the field's name.
Framer = Callable[[str, str], Framed]


class InputFormat(ABC):
    """Makes the framers of one model. A framer holds what all the texts of a request have in common."""

    takes_prompt = True

    def __init__(self, tokenizer: Tokenizer, *, lowercases: bool) -> None:
        self._tokenizer = tokenizer
        self._lowercases = lowercases

    @abstractmethod
    def for_texts(self, prompt: str, truncation: Truncation) -> Framer: ...

    @abstractmethod
    def for_documents(self, field: str, query: str, prompt: str, truncation: Truncation) -> Framer:
        """Returns the framer that pairs each text with the query, which an error calls `field`."""

    def _encode(self, field: str, text: str, truncation: Truncation) -> list[int]:
        """Encodes a text without special tokens. Its ids do not count as held, since most may be dropped."""
        limit = sys.maxsize if truncation.is_on else truncation.max_tokens
        ids = self._tokenizer.encode_prompt(field, text, limit, add_special_tokens=False)
        hold(field, -BYTES_PER_TOKEN_ID * len(ids))
        return ids

    def _useful_part(self, field: str, text: str, truncation: Truncation) -> str:
        """Returns enough of a text for all the tokens that can stay, so that the rest is never tokenized."""
        text = text.lower() if self._lowercases else text
        wanted = (truncation.useful_tokens or len(text)) + _MARGIN_TOKENS
        length = _CHARACTERS_PER_TOKEN * wanted
        while length < len(text):
            part = text[-length:] if truncation.keeps_end else text[:length]
            if len(self._encode(field, part, truncation)) >= wanted:
                return part
            length *= 4
        return text


class PlainFormat(InputFormat):
    """Puts the tokenizer's own special tokens around a text or a pair."""

    def __init__(self, tokenizer: Tokenizer, *, lowercases: bool, adds_special_tokens: bool = True) -> None:
        super().__init__(tokenizer, lowercases=lowercases)
        self.before, self.after = _special_tokens(
            tokenizer.backend.encode("a", add_special_tokens=adds_special_tokens), 1
        )
        pair = tokenizer.backend.encode("a", "a", add_special_tokens=adds_special_tokens)
        self._pair_tokens, self._has_second_type = _special_tokens(pair, 2), any(pair.type_ids)

    def for_texts(self, prompt: str, truncation: Truncation) -> Framer:
        prompt = self._useful_part("prompt", prompt, truncation)
        prompt_ids = self._encode("prompt", prompt, truncation) if prompt else []
        prompt_length = len(self.before) + len(prompt_ids) if prompt else 0

        def frame(field: str, text: str) -> Framed:
            ids = self._encode(field, prompt + self._useful_part(field, text, truncation), truncation)
            first = common_prefix_length(ids, prompt_ids)
            return Framed(self.before + ids[:first], ids[first:], self.after, prompt_length=prompt_length)

        return frame

    def for_documents(self, field: str, query: str, prompt: str, truncation: Truncation) -> Framer:
        for_query = truncation.for_query
        query_ids = self._encode(field, self._useful_part(field, prompt + query, for_query), for_query)
        before, between, after = self._pair_tokens
        room = max(truncation.max_tokens - len(before) - len(between) - len(after), 0)

        def frame(field: str, text: str) -> Framed:
            ids = self._encode(field, self._useful_part(field, text, truncation), truncation)
            count = truncation.query_length(len(query_ids), len(ids), room)
            kept = query_ids[len(query_ids) - count :] if truncation.keeps_end else query_ids[:count]
            return Framed([*before, *kept, *between], ids, after, self._has_second_type)

        return frame


class TemplateFormat(InputFormat):
    """Renders a chat template. A prompt is its system message, and a pair has the roles query and document."""

    def __init__(self, tokenizer: Tokenizer, source: str, variables: Mapping[str, Any], *, lowercases: bool) -> None:
        super().__init__(tokenizer, lowercases=lowercases)
        try:
            self._template = SandboxedTemplate(source)
        except Exception as error:  # Jinja raises many kinds
            raise ModelLoadError(
                f"the chat template does not compile ({error}); give another with `chat_template`"
            ) from None
        self.takes_prompt = "system" in source
        self._variables = {"add_generation_prompt": False, "tools": None, **tokenizer.named_tokens, **variables}
        self._control_tokens: re.Pattern[str] = pattern_of(
            find_control_tokens(tokenizer, self._template.literal_text, None)
        )

    def for_texts(self, prompt: str, truncation: Truncation) -> Framer:
        return self._framer({"system": prompt} if prompt else {}, "user", truncation)

    def for_documents(self, field: str, query: str, prompt: str, truncation: Truncation) -> Framer:
        query, others = self._useful_part(field, query, truncation.for_query), {"system": prompt} if prompt else {}
        length = len(self._encode(field, query, truncation.for_query))
        empty = self._tokenize(field, others | {"query": "", "document": ""}, truncation)
        room = max(truncation.max_tokens - len(empty), 0)

        @lru_cache(maxsize=2)
        def framer_with(count: int) -> Framer:
            kept = self._tokenizer.cut(query, count, keeps_end=truncation.keeps_end) if count < length else query
            return self._framer(others | {"query": kept}, "document", truncation)

        def frame(field: str, text: str) -> Framed:
            ids = self._encode(field, self._useful_part(field, text, truncation), truncation)
            return framer_with(truncation.query_length(length, len(ids), room))(field, text)

        return frame if truncation.is_on and length > room // 2 else framer_with(length)

    def _framer(self, others: dict[str, str], role: str, truncation: Truncation) -> Framer:
        """Finds the tokens around a text by comparing its whole prompt with one that has a mark in its place."""
        mark, sanitizer = secrets.token_hex(8), Sanitizer()
        start, found, end = self._render("model", others | {role: mark}, sanitizer).partition(mark)
        if not found:
            raise InvalidInputError(
                "model", f"has a chat template that drops the {role} message", "give another `chat_template`"
            )
        start_ids, end_ids = (self._encode_prompt("query", part, sanitizer, truncation) for part in (start, end))

        def frame(field: str, text: str) -> Framed:
            ids = self._tokenize(field, others | {role: self._useful_part(field, text, truncation)}, truncation)
            first = common_prefix_length(ids, start_ids)
            last = max(len(ids) - common_prefix_length(ids[::-1], end_ids[::-1]), first)
            return Framed(ids[:first], ids[first:last], ids[last:])

        return frame

    def _tokenize(self, field: str, contents: dict[str, str], truncation: Truncation) -> list[int]:
        sanitizer = Sanitizer()
        return self._encode_prompt(field, self._render(field, contents, sanitizer), sanitizer, truncation)

    def _render(self, field: str, contents: dict[str, str], sanitizer: Sanitizer) -> str:
        with renaming({"messages": field}):
            messages = [
                {"role": role, "content": sanitizer.hide(text, self._control_tokens)} for role, text in contents.items()
            ]
        try:
            return self._template.render({**self._variables, "messages": messages})
        except Exception as error:  # a template is a program, and may fail in any way
            raise InvalidInputError(field, f"was refused by the chat template: {str(error)[:300]}") from None

    def _encode_prompt(self, field: str, prompt: str, sanitizer: Sanitizer, truncation: Truncation) -> list[int]:
        limit = sys.maxsize if truncation.is_on else truncation.max_tokens
        with renaming({"messages": field}):
            return sanitizer.encode(prompt, self._tokenizer, limit, add_special_tokens=False)


def _special_tokens(example: Any, num_texts: int) -> list[list[int]]:
    """Returns the special tokens before, between and after the texts of an encoding."""
    runs: list[list[int]] = [[]]
    for text_index, tokens in groupby(zip(example.sequence_ids, example.ids, strict=True), lambda pair: pair[0]):
        if text_index is None:
            runs[-1] += [token for _, token in tokens]
        else:
            runs.append([])
    return runs + [[]] * (num_texts + 1 - len(runs))
