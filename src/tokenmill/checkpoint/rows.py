"""Reads a tensor's rows from the files that hold them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint.files import ModelFile, read_scattered

_SEEK_BYTES = 2**14  # one more read costs about as much as this many more bytes in a read
_MAX_SKIPPED_BYTES = 2**25  # a run is held in memory whole


class Extent(NamedTuple):
    """Locates consecutive rows in a file."""

    file: ModelFile
    offset: int
    num_rows: int


class FileRows:
    """Reads rows as [row, byte]. Those that lie far apart are read one by one, and others in one run."""

    def __init__(self, extents: Sequence[Extent], row_bytes: int) -> None:
        self.extents, self.row_bytes = extents, row_bytes

    @property
    def files(self) -> list[ModelFile]:
        return list(dict.fromkeys(extent.file for extent in self.extents))

    def __call__(self, rows: slice | NDArray[np.intp]) -> NDArray[np.uint8]:
        if not isinstance(rows, slice) and len(rows) > 1:
            skipped = int(rows.max() - rows.min()) - len(rows)
            if skipped * self.row_bytes > min(len(rows) * _SEEK_BYTES, _MAX_SKIPPED_BYTES):
                return self._read_apart(rows)
        return read_span(self._read_run, sum(extent.num_rows for extent in self.extents), rows)

    def _read_run(self, first: int, count: int) -> NDArray[np.uint8]:
        pieces, start = [], 0
        for file, offset, num_rows in self.extents:
            begin, end = max(first - start, 0), min(first + count - start, num_rows)
            if begin < end:
                pieces.append(file.read(offset + begin * self.row_bytes, (end - begin) * self.row_bytes))
            start += num_rows
        return np.frombuffer(b"".join(pieces), np.uint8).reshape(count, self.row_bytes)

    def _read_apart(self, rows: NDArray[np.intp]) -> NDArray[np.uint8]:
        numbers = {file: number for number, file in enumerate(self.files)}
        files, offsets, counts = np.array([(numbers[file], *rest) for file, *rest in self.extents]).T
        ends = np.cumsum(counts)
        which = np.searchsorted(ends, rows, side="right")
        places = offsets[which] + (rows - (ends - counts)[which]) * self.row_bytes
        return read_scattered(list(numbers), files[which], places, self.row_bytes)


def read_span(
    read_run: Callable[[int, int], NDArray[np.uint8]], num_rows: int, rows: slice | NDArray[np.intp]
) -> NDArray[np.uint8]:
    """Reads rows as one run from the first to the last. `read_run` takes the first row and a count."""
    if isinstance(rows, slice):
        start, stop, step = rows.indices(num_rows)
        return read_run(start, max(stop - start, 0))[::step]
    if not len(rows):
        return read_run(0, 0)
    first = int(rows.min())
    return read_run(first, int(rows.max()) + 1 - first)[rows - first]
