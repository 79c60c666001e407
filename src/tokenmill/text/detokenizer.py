"""Token ids to text, one token at a time."""

import codecs

from tokenmill.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Detokenizer:
    """Never splits a character. Bytes that cannot become one turn into U+FFFD."""

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool, kept: frozenset[int] = frozenset()) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._kept = kept
        self._decoder = _Utf8Decoder(errors="replace")

    def __copy__(self) -> "Detokenizer":
        twin = Detokenizer(self._tokenizer, skip_special_tokens=bool(self._skipped), kept=self._kept)
        twin._decoder.setstate(self._decoder.getstate())
        return twin

    def push(self, token: int) -> str:
        is_skipped = token in self._skipped and token not in self._kept
        return "" if is_skipped else self._decoder.decode(self._tokenizer.token_bytes(token))

    def flush(self) -> str:
        return self._decoder.decode(b"", final=True)
