"""Gathers and checks the stored tensors that together hold one quantized weight."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.tensors import Bytes, Rows, StoredTensor
from tokenmill.errors import ModelLoadError

Array = NDArray[Any]
Indices = NDArray[np.intp]


@dataclass(frozen=True)
class LazyArray:
    """Stands for an array that is read whole when it is first indexed, and kept until its weight is released."""

    shape: tuple[int, ...]
    values: Callable[[], Array]

    def __getitem__(self, index: Any) -> Array:
        return np.asarray(self.values()[index])

    def reshape(self, shape: tuple[int, ...]) -> "LazyArray":
        return LazyArray(shape, lambda: self.values().reshape(shape))

    def transposed(self) -> "LazyArray":
        return LazyArray(self.shape[::-1], lambda: self.values().T)


class WeightParts:
    """Gives access to one weight's codes, scales and zero points, by the suffixes of their names."""

    def __init__(self, tensors: Mapping[str, StoredTensor], stem: str, codes: StoredTensor) -> None:
        self._tensors = tensors
        self._stem = stem
        self._codes = codes
        self._releases: list[Callable[[], None]] = []
        self.used = {codes.name: codes}
        self.is_widened = False  # its 4-bit codes fit no 4-bit block

    def __contains__(self, suffix: str) -> bool:
        return self._stem + suffix in self._tensors

    def first_of(self, *suffixes: str) -> str:
        return next((suffix for suffix in suffixes if suffix in self), suffixes[0])

    def dtype(self, suffix: str) -> str:
        return self._find(suffix).dtype

    def codes(self, types: Collection[str], ranks: Collection[int] = (2, 3)) -> StoredTensor:
        """Returns the tensor of quantized codes, by which the weight was recognized."""
        suffix = self._codes.name.removeprefix(self._stem)
        if len(self._codes.shape) not in ranks:
            self.misshapen(suffix)
        return self.tensor(suffix, types)

    def tensor(self, suffix: str, types: Collection[str], *shapes: tuple[int, ...]) -> StoredTensor:
        """Returns a tensor, after checking its type, and its shape if any shapes are given."""
        tensor = self._find(suffix)
        if tensor.dtype not in types:
            self.fail(suffix, f"is stored as {tensor.dtype.upper()}, and not as {' or '.join(types).upper()}")
        if not math.prod(tensor.shape) or (shapes and tensor.shape not in shapes):
            self.misshapen(suffix)
        self.used[tensor.name] = tensor
        return tensor

    def array(self, suffix: str, types: Collection[str], *shapes: tuple[int, ...]) -> Array:
        """Reads a tensor at once, for checking its values."""
        tensor = self.tensor(suffix, types, *shapes)
        return read_rows(tensor, slice(None)).reshape(tensor.shape)

    def lazy(self, tensor: StoredTensor) -> LazyArray:
        values = cache(lambda: read_rows(tensor, slice(None)).reshape(tensor.shape))
        self._releases.append(values.cache_clear)
        return LazyArray(tensor.shape, values)

    def weight(self, how: str, dtype: str, shape: tuple[int, ...], read: Callable[[Indices], Array]) -> StoredTensor:
        """Returns the finished weight.

        `how` is part of the weight cache's key, so it must hold every setting that changes the values.
        """
        count = math.prod(shape[:-1])

        def read_bytes(rows: Rows) -> Bytes:
            indices = np.arange(*rows.indices(count)) if isinstance(rows, slice) else rows
            with np.errstate(all="ignore"):  # scales are checked for being finite
                values = np.ascontiguousarray(read(indices))
            return values.reshape(len(indices), math.prod(values.shape[1:])).view(np.uint8)

        def release() -> None:
            for release_part in self._releases:
                release_part()

        files = tuple(dict.fromkeys(file for tensor in self.used.values() for file in tensor.files))
        return StoredTensor(f"{self._codes.name} as {how}", dtype, shape, files, read_bytes, dtype == "f32", release)

    def finite(self, scales: Array) -> Array:
        if not np.isfinite(scales).all():
            self.fail(self._codes.name.removeprefix(self._stem), "has a scale that is out of range")
        return scales

    def misshapen(self, suffix: str) -> NoReturn:
        others = [f"{list(t.shape)} of {name!r}" for name, t in self.used.items() if name != self._stem + suffix]
        beside = f" and the {others[0]}" if others else ""
        self.fail(suffix, f"has the shape {list(self._find(suffix).shape)}, which does not fit its format{beside}")

    def fail(self, suffix: str, problem: str) -> NoReturn:
        name = self._stem + suffix
        path = self._tensors.get(name, self._codes).files[0].path
        raise ModelLoadError(f"{path}: {name!r} {problem}; check that the config and the weights belong together")

    def _find(self, suffix: str) -> StoredTensor:
        if suffix not in self:
            self.fail(suffix, "is missing")
        return self._tensors[self._stem + suffix]


def read_rows(tensor: StoredTensor, rows: Rows) -> Array:
    """Returns rows of a tensor in the type that they are stored in."""
    return tensor.read(rows).view(dtypes.numpy_type(tensor.dtype))
