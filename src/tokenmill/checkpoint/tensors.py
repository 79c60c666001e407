"""A checkpoint's tensors, as views of its memory-mapped files."""

import mmap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tokenmill.errors import ModelLoadError

FLOAT_TYPES: dict[str, type[np.generic]] = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}


@dataclass(frozen=True, eq=False)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    mapping: mmap.mmap
    offset: int
    nbytes: int

    def read_rows(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """The stored bytes of a range of the first dimension."""
        data = np.frombuffer(self.mapping, np.uint8, self.nbytes, self.offset)
        return data.reshape(self.shape[0], -1)[start:stop].reshape(-1)

    def to_float32(self) -> NDArray[np.float32]:
        return self.read_rows().view(FLOAT_TYPES[self.dtype]).astype(np.float32).reshape(self.shape)

    def drop_pages(self) -> None:
        """Take what has been read out of this process's memory. It can still be read again."""
        self.mapping.madvise(mmap.MADV_DONTNEED)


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
                f"{tensor.path}: {name} has the shape {list(tensor.shape)}, but the config implies "
                f"{list(shape)}; check that the config and the weights belong together"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ModelLoadError(
                f"{tensor.path}: {name} is stored as {tensor.dtype.upper()}; use BF16, F16 or F32 weights"
            )
        self.unused.discard(name)
        return tensor
