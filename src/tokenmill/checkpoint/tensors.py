"""A checkpoint's tensors, as views of its memory-mapped files."""

import mmap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.files import MappedFile
from tokenmill.errors import ModelLoadError

_SLICE_WEIGHTS = 2**21
_SLICE_ROWS = 256  # a slice is a multiple of this, so that it never splits a kernel's tile


@dataclass(frozen=True, eq=False)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    file: MappedFile
    offset: int
    nbytes: int
    # The size of heads whose rows are stored with each rotary pair side by side, as GGUF has them.
    interleaved_heads: int = 0

    def __post_init__(self) -> None:
        self.file.require_length(self.offset + self.nbytes)

    def read_rows(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """The stored bytes of a range of the first dimension."""
        rows = np.frombuffer(self.file, np.uint8, self.nbytes, self.offset).reshape(self.shape[0], -1)
        if not self.interleaved_heads:
            return rows[start:stop].reshape(-1)
        order = np.arange(len(rows)).reshape(-1, self.interleaved_heads // 2, 2).swapaxes(1, 2).reshape(-1)
        return np.asarray(rows[order[start:stop]]).reshape(-1)

    def to_float32(self) -> NDArray[np.float32]:
        return dtypes.to_float32(self.read_rows(), self.dtype).reshape(self.shape)

    def slices(self) -> Iterator[tuple[int, NDArray[np.uint8]]]:
        """A matrix in pieces, each as its row count and its bytes. Only one is in memory at a time."""
        step = max(_SLICE_WEIGHTS // self.shape[1] // _SLICE_ROWS, 1) * _SLICE_ROWS
        for start in range(0, self.shape[0], step):
            yield min(step, self.shape[0] - start), self.read_rows(start, start + step)
            self.drop_pages()

    def drop_pages(self) -> None:
        """Take what has been read out of this process's memory. It can still be read again."""
        self.file.madvise(mmap.MADV_DONTNEED)


def index_by_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    named: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if (first := named.setdefault(tensor.name, tensor)) is not tensor:
            raise ModelLoadError(f"{tensor.name} is in both {first.file.path} and {tensor.file.path}; keep only one")
    return named


class Tensors:
    """Hands out tensors by name, each checked against the shape that the config implies."""

    def __init__(self, source: str, tensors: Mapping[str, StoredTensor]) -> None:
        self._source = source
        self._tensors = tensors
        self.unused = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def take(self, name: str, *shape: int) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ModelLoadError(
                f"{self._source} lacks the tensor {name}; check that its config and weights belong together"
            )
        if tensor.shape != shape:
            raise ModelLoadError(
                f"{tensor.file.path}: {name} has the shape {list(tensor.shape)}, but the config implies "
                f"{list(shape)}; check that the config and the weights belong together"
            )
        if tensor.dtype not in dtypes.FLOAT_TYPES and not (len(shape) == 2 and dtypes.is_readable(tensor.dtype)):
            raise ModelLoadError(
                f"{tensor.file.path}: {name} is stored as {tensor.dtype.upper()}; use BF16, F16 or F32 weights"
            )
        self.unused.discard(name)
        return tensor
