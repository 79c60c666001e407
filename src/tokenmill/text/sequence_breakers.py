"""Finds the token sequences that spell DRY's sequence breakers."""

from collections import defaultdict
from collections.abc import Iterable, Set

from tokenmill.backends.cpu._native import SequenceBreakers
from tokenmill.text.plain_data import well_formed
from tokenmill.text.tokenizer import Tokenizer
from tokenmill.workers import checkpoint, paced

_MAX_TAIL = 20  # tokens, as in llama.cpp; it bounds the work at each position of the window


def find_breakers(tokenizer: Tokenizer, vocab_size: int, texts: Iterable[str]) -> SequenceBreakers:
    """Returns each token that holds a text, and each that ends with a text's start, followed by the rest's tokens."""
    encoded = {well_formed(text).encode() for text in texts}
    holders, ending_with = _scan_vocabulary(tokenizer, vocab_size, encoded)
    heads: dict[tuple[int, ...], set[int]] = defaultdict(set, {(): set().union(*holders.values())})
    for text in encoded:
        checkpoint()
        for cut in range(1, len(text)):
            tokens = ending_with[text[:cut]] - holders[text]
            if tokens and (tail := _encode_rest(tokenizer, text[cut:])):
                heads[tuple(tail[:_MAX_TAIL])] |= tokens
    breakers = SequenceBreakers()
    for rest, firsts in paced(heads.items()):
        breakers.add(rest, list(firsts))
    return breakers


def _scan_vocabulary(
    tokenizer: Tokenizer, vocab_size: int, texts: Set[bytes]
) -> tuple[dict[bytes, set[int]], dict[bytes, set[int]]]:
    """Returns the tokens that hold each text, and those that end with each start of one, in a single pass."""
    starts = {text[:cut] for text in texts for cut in range(1, len(text) + 1)}
    first_bytes = {text[0] for text in texts}
    holders: dict[bytes, set[int]] = defaultdict(set)
    ending_with: dict[bytes, set[int]] = defaultdict(set)
    for token in paced(range(vocab_size if texts else 0)):
        piece = tokenizer.token_bytes(token)
        if first_bytes.isdisjoint(piece):
            continue
        for first in range(len(piece)):
            end = first + 1
            while end <= len(piece) and (start := piece[first:end]) in starts:
                if start in texts:
                    holders[start].add(token)
                if end == len(piece):
                    ending_with[start].add(token)
                end += 1
    return holders, ending_with


def _encode_rest(tokenizer: Tokenizer, rest: bytes) -> list[int]:
    """Returns no tokens for a rest that starts within a character, since that is no text."""
    try:
        return tokenizer.encode(rest.decode(), add_special_tokens=False)
    except UnicodeDecodeError:
        return []
