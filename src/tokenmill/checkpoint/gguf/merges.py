"""Derives the merges with which BPE does what SentencePiece does: join the neighbours whose union scores best."""

import numpy as np
from numpy.typing import NDArray

_BASE = 0x9E3779B97F4A7C15
_MODULUS = 2**64  # at which the arithmetic wraps by itself
_SIEVE_BITS = 24


def merges_of(best_first: list[str]) -> list[str]:
    """Returns every way to cut a token into two others, as "left right".

    Gemma's vocabulary has 1.5 million cuts. Looking up their halves one by one takes seconds, so they are hashed
    all at once.
    """
    # Spaces have become ▁ by the time that merges apply, so no merge makes a token with a space in it.
    tokens = [token for token in best_first if token and " " not in token]
    if not tokens:
        return []
    characters = np.frombuffer("".join(tokens).encode("utf-32-le"), np.uint32)
    lengths = np.fromiter(map(len, tokens), np.intp, len(tokens))
    ends = np.cumsum(lengths)
    starts = ends - lengths
    sums = np.zeros(len(characters) + 1, np.uint64)
    np.cumsum((characters + 1) * _powers(_BASE, len(characters)), out=sums[1:])
    to_origin = _powers(pow(_BASE, -1, _MODULUS), len(characters)) * np.uint64(_BASE)

    def hashes(start: NDArray[np.intp], end: NDArray[np.intp]) -> NDArray[np.uint64]:
        return (sums[end] - sums[start]) * to_origin[start]

    known = np.sort(hashes(starts, ends))
    # There is a cut before each character. One before a token's first leaves an empty half, which matches nothing.
    owners, cuts = np.repeat(np.arange(len(tokens)), lengths), np.arange(len(characters))
    found = _indices_in(known, hashes(cuts, ends[owners]))
    found = found[_indices_in(known, hashes(starts[owners[found]], found))]
    pairs = zip(map(tokens.__getitem__, owners[found].tolist()), (found - starts[owners[found]]).tolist(), strict=True)
    return [f"{token[:cut]} {token[cut:]}" for token, cut in pairs]


def _powers(base: int, count: int) -> NDArray[np.uint64]:
    return np.cumprod(np.full(count, base, np.uint64), dtype=np.uint64)


def _indices_in(known: NDArray[np.uint64], values: NDArray[np.uint64]) -> NDArray[np.intp]:
    """Returns the indices of the values that are in the sorted array.

    A table of top bits rules out most others first.
    """
    shift = np.uint64(64 - _SIEVE_BITS)
    sieve = np.zeros(2**_SIEVE_BITS, np.bool_)
    sieve[known >> shift] = True
    indices = np.flatnonzero(sieve[values >> shift])
    nearest = np.searchsorted(known, values[indices]).clip(max=len(known) - 1)
    return np.asarray(indices[known[nearest] == values[indices]])
