"""Keeps a model from writing certain strings, or certain sequences of tokens."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from tokenmill.request_memory import check_cancelled
from tokenmill.text.tokenizer import Tokenizer


class BadWords:
    """Knows which tokens would complete one of the strings, after each text that begins one."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, words: Iterable[str]) -> None:
        vocabulary = [tokenizer.token_bytes(token) for token in range(vocab_size)]
        encoded = [word.encode() for word in words]
        self._longest = max(map(len, encoded), default=0)
        self._completions: dict[bytes, list[int]] = defaultdict(list)
        for word in encoded:
            check_cancelled()
            self._completions[b""] += [token for token, text in enumerate(vocabulary) if word in text]
            endings = tuple(word[cut:] for cut in range(1, len(word)))
            for token, text in enumerate(vocabulary):
                if text.startswith(endings):
                    for ending in filter(text.startswith, endings):
                        self._completions[word.removesuffix(ending)].append(token)

    def banned_after(self, generated: Sequence[int], tokenizer: Tokenizer) -> list[int]:
        """Returns the tokens that would complete one of the strings after the generated ids."""
        tail = b"".join(map(tokenizer.token_bytes, generated[-self._longest :]))[-self._longest :]
        return [token for start in range(len(tail) + 1) for token in self._completions.get(tail[start:], ())]


class BadWordIds:
    """Bans a request's `bad_words` as vLLM does: by their own tokens, so a longer token that holds one is allowed."""

    def __init__(self, tokenizer: Tokenizer, vocab_size: int, words: Iterable[str]) -> None:
        self._last_tokens: dict[tuple[int, ...], set[int]] = defaultdict(set)  # by the tokens before them
        for word in words:
            check_cancelled()
            bare = word.lstrip(" ") or word
            for text in (bare, f" {bare}"):
                ids = tokenizer.encode(text, add_special_tokens=False)
                if ids and ids[-1] < vocab_size:
                    self._last_tokens[tuple(ids[:-1])].add(ids[-1])
        self._lengths = sorted(set(map(len, self._last_tokens)))
        self.lookback = max(self._lengths, default=0)

    def banned_after(self, generated: Sequence[int]) -> list[int]:
        """Returns the tokens that would complete a word. Only the last `lookback` generated ids matter."""
        count = len(generated)
        starts = (tuple(generated[count - length :]) for length in self._lengths if length <= count)
        return [token for start in starts for token in self._last_tokens.get(start, ())]
