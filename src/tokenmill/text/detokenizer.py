"""Decodes token ids to text, one token at a time."""

import codecs
from collections.abc import Iterable
from copy import copy

from tokenmill.text.space_cleanup import clean_up_spaces, settled_length
from tokenmill.text.tokenizer import Tokenizer


class Detokenizer:
    """Turns a stream of ids into text, and never splits a character. Invalid UTF-8 becomes U+FFFD.

    With `starts_text`, the ids are a text of their own, as a chat's answer is, and the pieces add up to what
    transformers decodes from them. Without it they continue a prompt, so a leading space stays. The special tokens in
    `kept` are never skipped, since a parser needs them. A byte token that is the last character of one of the
    `stop_strings`, such as a newline, is not held back.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        *,
        skip_special_tokens: bool,
        kept: frozenset[int] = frozenset(),
        starts_text: bool = False,
        stop_strings: Iterable[str] = (),
    ) -> None:
        self._skipped = tokenizer.skipped_ids if skip_special_tokens else frozenset()
        self._kept = kept
        stop_endings = frozenset(stop[-1].encode() for stop in stop_strings if stop[-1].isascii())
        # A byte-level or GGUF vocabulary decodes to its tokens' bytes, whatever stands before them.
        needs_context = starts_text and not tokenizer.joins_bytes
        self._stream = _ContextStream(tokenizer, stop_endings) if needs_context else _ByteStream(tokenizer)
        self._cleans_up = starts_text and tokenizer.cleans_up_spaces
        self._unsettled = ""  # text in which the clean-up may yet remove a space

    def __copy__(self) -> "Detokenizer":
        clone = object.__new__(Detokenizer)
        vars(clone).update(vars(self), _stream=copy(self._stream))
        return clone

    def push(self, token: int) -> str:
        if token in self._skipped and token not in self._kept:
            return ""
        text = self._stream.push(token)
        if not self._cleans_up:
            return text
        text = self._unsettled + text
        length = settled_length(text)
        self._unsettled = text[length:]
        return clean_up_spaces(text[:length])

    def flush(self) -> str:
        text, self._unsettled = self._unsettled + self._stream.flush(), ""
        return clean_up_spaces(text) if self._cleans_up else text


class _ByteStream:
    """Joins the tokens' bytes, and decodes them as UTF-8."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._pending = b""  # the start of a character

    def push(self, token: int) -> str:
        data = self._pending + self._tokenizer.token_bytes(token)
        text, num_decoded = codecs.utf_8_decode(data, "replace", False)
        self._pending = data[num_decoded:]
        return text

    def flush(self) -> str:
        text, self._pending = self._pending.decode(errors="replace"), b""
        return text


class _ContextStream:
    """Decodes each token after the one before it, since the tokenizer's decoder treats a first token specially."""

    def __init__(self, tokenizer: Tokenizer, stop_endings: frozenset[bytes]) -> None:
        self._tokenizer = tokenizer
        self._stop_endings = stop_endings
        self._previous: list[int] = []  # the last tokens whose text is out, with any whole run of byte tokens
        self._waiting: list[int] = []

    def push(self, token: int) -> str:
        if self._tokenizer.backend.id_to_token(token) is None:  # a model's vocabulary may be padded
            return ""
        self._waiting = [*self._waiting, token]  # a new list, since a copy of this stream shares the old one
        # One bad byte turns a whole run of byte tokens into U+FFFD, so its text is known only once it ends.
        if self._tokenizer.is_byte_token(token) and self._tokenizer.token_bytes(token) not in self._stop_endings:
            return ""
        return self.flush()

    def flush(self) -> str:
        if not self._waiting:
            return ""
        start = len(self._decode(self._previous)) if self._previous else 0
        text = self._decode(self._previous + self._waiting)[start:]
        self._previous, self._waiting = self._waiting, []
        return text

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.backend.decode(ids, skip_special_tokens=False))
