"""Hashes each token's n-grams to rows of an embedding table."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class NgramHash:
    """Finds a row for each head. The heads are shared equally among the n-grams, from two tokens long upwards."""

    multipliers: Integers  # for the token itself, and then for each before it
    sizes: Integers  # for each head, how many rows it has
    offsets: Integers  # and the first of them
    eos_token_id: int  # it stands in for the tokens before a text's start, and before an end of text

    def __call__(self, ngrams: Integers) -> Integers:
        tokens = ngrams[:, : len(self.multipliers)].copy()
        earlier = tokens[:, 1:]
        earlier[np.logical_or.accumulate((earlier == self.eos_token_id) | (earlier < 0), axis=1)] = self.eos_token_id
        hashes = np.bitwise_xor.accumulate(tokens * self.multipliers, axis=1)[:, 1:]
        return hashes.repeat(len(self.sizes) // hashes.shape[1], axis=1) % self.sizes + self.offsets
