"""Reads a step's rows of the embedding tables that stay on disk."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from tokenmill.backends.backend import Chunk
from tokenmill.backends.ops import MAX_NGRAM, DiskTable, HiddenStates
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.tensors import Floats


def gather_inputs(
    tables: Sequence[DiskTable | None], chunks: Sequence[Chunk], received: HiddenStates | None
) -> HiddenStates | None:
    """Returns each token's rows of the tables, side by side. The received hidden states go where there is a None."""
    if not (any(tables) and chunks):
        return received
    ngrams = np.vstack([_ngrams(chunk) for chunk in chunks])
    parts = (_read(table, ngrams) if table else received for table in tables)
    return np.hstack([np.asarray(part) for part in parts if part is not None])


def _ngrams(chunk: Chunk) -> NDArray[np.int64]:
    padded = np.array([*[-1] * (MAX_NGRAM - 1 - len(chunk.preceding)), *chunk.preceding, *chunk.tokens], np.int64)
    return sliding_window_view(padded, MAX_NGRAM)[:, ::-1]


def _read(table: DiskTable, ngrams: NDArray[np.int64]) -> Floats:
    weight, rows = table.weight, table.find_rows(ngrams).reshape(-1)
    if not 0 <= rows.min() <= rows.max() < weight.num_rows:
        raise ValueError("token id out of range")
    for file in weight.files:
        file.is_serving = True
    return dtypes.to_float32(np.ascontiguousarray(weight.read(rows)).reshape(-1), weight.dtype).reshape(len(ngrams), -1)
