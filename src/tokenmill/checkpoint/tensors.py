"""Presents a checkpoint's tensors by name. Nothing is read from its files until it is asked for."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.files import ModelFile
from tokenmill.checkpoint.rows import Extent, FileRows, read_span
from tokenmill.errors import ModelLoadError

_SLICE_WEIGHTS = 2**21
_SLICE_ROWS = 256  # a slice is a multiple of this, so that it never splits a kernel's tile

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]
Rows = slice | NDArray[np.intp]


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """Reads a tensor lazily, by rows. A row runs along the last dimension; in a vector, each value is a row."""

    name: str  # with how it was derived, if it was: this and the files' contents decide its values
    dtype: str
    shape: tuple[int, ...]
    files: tuple[ModelFile, ...]
    read: Callable[[Rows], Bytes]  # the bytes of those rows, as [row, byte]
    was_quantized: bool = False  # it reads as floats, but deserves no more than 8 bits
    release: Callable[[], None] = lambda: None  # frees what `read` keeps from one slice to the next

    @classmethod
    def in_file(cls, name: str, dtype: str, shape: tuple[int, ...], file: ModelFile, offset: int, nbytes: int) -> Self:
        file.require_length(offset + nbytes)
        rows = _count_rows(shape)
        return cls(name, dtype, shape, (file,), FileRows([Extent(file, offset, rows)], nbytes // max(rows, 1)))

    @classmethod
    def concatenated(cls, name: str, parts: Sequence[Self]) -> Self:
        """Joins matrices that lie in files as they are, one below the other."""
        first, readers = parts[0], [part.read for part in parts if isinstance(part.read, FileRows)]
        if len(readers) < len(parts) or any(
            (part.dtype, part.shape[1:]) != (first.dtype, first.shape[-1:]) for part in parts
        ):
            raise ModelLoadError(
                f"{first.files[0].path}: the shards of {name} differ in type or width; download them again"
            )
        read = FileRows([extent for reader in readers for extent in reader.extents], readers[0].row_bytes)
        return cls(name, first.dtype, (sum(part.num_rows for part in parts), first.shape[1]), tuple(read.files), read)

    @classmethod
    def holding(cls, matrix: Floats, name: str = "a matrix") -> Self:
        return cls(name, "f32", matrix.shape, (), lambda rows: np.ascontiguousarray(matrix[rows]).view(np.uint8))

    @property
    def num_rows(self) -> int:
        return _count_rows(self.shape)

    @property
    def is_quantized(self) -> bool:
        return self.was_quantized or self.dtype not in dtypes.FLOAT_TYPES

    def select(self, rows: Rows) -> Self:
        """Returns the matrix of these rows, or the vector of these values."""
        chosen = range(self.num_rows)[rows] if isinstance(rows, slice) else rows
        label = chosen if isinstance(chosen, range) else xxhash.xxh3_64_hexdigest(chosen.tobytes())

        def read(subset: Rows) -> Bytes:
            if not isinstance(chosen, range):
                return self.read(chosen[subset])
            if not isinstance(subset, slice):
                return self.read(chosen.start + chosen.step * subset)
            part = chosen[subset]
            return self.read(slice(part.start, part.stop, part.step))

        return replace(self, name=f"{self.name}[{label}]", shape=(len(chosen), *self.shape[1:][-1:]), read=read)

    def select_columns(self, columns: NDArray[np.intp]) -> Self:
        """Returns these columns of a matrix, given in rising order.

        If they cut through quantized blocks, the result is floats.
        """
        size = dtypes.block_weights(self.dtype)
        blocks = np.unique(columns // size)
        are_whole = len(blocks) * size == len(columns)

        def read(rows: Rows) -> Bytes:
            data = self.read(rows)
            if are_whole:
                return data.reshape(len(data), self.shape[1] // size, -1).take(blocks, axis=1).reshape(len(data), -1)
            values = dtypes.to_float32(np.ascontiguousarray(data).reshape(-1), self.dtype).reshape(len(data), -1)
            return values.take(columns, axis=1).view(np.uint8)

        name = f"{self.name}[:, {xxhash.xxh3_64_hexdigest(columns.tobytes())}]"
        narrower = replace(self, name=name, shape=(self.shape[0], len(columns)), read=read)
        return narrower if are_whole else replace(narrower, dtype="f32", was_quantized=True)

    def split(self, *sizes: int) -> list[Self]:
        """Splits the tensor into consecutive runs with these numbers of rows."""
        ends = np.cumsum(sizes).tolist()
        return [self.select(slice(end - size, end)) for size, end in zip(sizes, ends, strict=True)]

    def unstack(self) -> list[Self]:
        """Returns a tensor for each index of the first dimension."""
        if len(self.shape) > 2:
            return self.split(*[self.num_rows // self.shape[0]] * self.shape[0])
        return [self.select(slice(i, i + 1)).computed("flat", np.ravel, self.shape[1]) for i in range(self.shape[0])]

    def flattened(self, kept_dimensions: int = 1) -> Self:
        """Joins all the dimensions after the first `kept_dimensions` into one, along which the rows then run."""
        shape = (*self.shape[:kept_dimensions], math.prod(self.shape[kept_dimensions:]))
        joined = math.prod(self.shape[kept_dimensions:-1])  # rows in each new one

        def read_run(first: int, count: int) -> Bytes:
            data = self.read(slice(first * joined, (first + count) * joined))
            return data.reshape(count, joined * data.shape[1])

        return replace(
            self, name=f"{self.name}.flat", shape=shape, read=partial(read_span, read_run, _count_rows(shape))
        )

    def transposed(self) -> Self:
        is_float = self.dtype in dtypes.FLOAT_TYPES

        @cache
        def whole() -> NDArray[np.generic]:
            return self._whole().view(f"u{dtypes.FLOAT_TYPES[self.dtype]}") if is_float else self.to_float32()

        def read(rows: Rows) -> Bytes:
            return np.ascontiguousarray(whole().T[rows]).view(np.uint8)

        dtype, was_quantized = (self.dtype, self.was_quantized) if is_float else ("f32", True)
        return type(self)(f"{self.name}.T", dtype, self.shape[::-1], self.files, read, was_quantized, whole.cache_clear)

    def computed(self, label: str, function: Callable[[Floats], NDArray[np.floating]], *shape: int) -> Self:
        """Applies a function lazily to all the values of a small tensor. The shape is kept, unless one is given."""

        shape = shape or self.shape

        def read(rows: Rows) -> Bytes:
            values = np.ascontiguousarray(function(self.to_float32()), np.float32)
            return values.reshape(_count_rows(shape), -1)[rows].view(np.uint8)

        return replace(self, name=f"{label}({self.name})", dtype="f32", shape=shape, read=read)

    def to_float32(self) -> Floats:
        return dtypes.to_float32(self._whole().reshape(-1), self.dtype).reshape(self.shape)

    def slices(self) -> Iterator[tuple[int, Bytes]]:
        """Yields a matrix in pieces, each as its row count and its bytes. Only one is in memory at a time."""
        step = max(_SLICE_WEIGHTS // self.shape[1] // _SLICE_ROWS, 1) * _SLICE_ROWS
        try:
            for start in range(0, self.shape[0], step):
                data = np.ascontiguousarray(self.read(slice(start, start + step)))
                yield min(step, self.shape[0] - start), data.reshape(-1)
        finally:
            self.release()

    def _whole(self) -> Bytes:
        try:
            return np.ascontiguousarray(self.read(slice(None)))
        finally:
            self.release()


def _count_rows(shape: tuple[int, ...]) -> int:
    return math.prod(shape[:-1] or shape)


def unpair(tensor: StoredTensor, head_dim: int, rope_dim: int | None = None, *, undo: bool = False) -> StoredTensor:
    """Reorders each head's first `rope_dim` rows from RoPE's interleaved layout to its rotate-half layout."""
    rope_dim = head_dim if rope_dim is None else rope_dim
    head = np.r_[0:rope_dim:2, 1:rope_dim:2, rope_dim:head_dim]
    order = np.argsort(head) if undo else head
    return tensor.select((np.arange(0, tensor.num_rows, head_dim)[:, None] + order).reshape(-1))


def tiled_heads(size: int, key_heads: int, heads: int, head_dim: int) -> NDArray[np.intp]:
    """Returns GGUF's order of an axis that ends in DeltaNet's value heads: the first of each key head, and so on."""
    start = size - heads * head_dim
    tiled = np.arange(start, size).reshape(key_heads, -1, head_dim).swapaxes(0, 1)
    return np.concatenate([np.arange(start), tiled.reshape(-1)])


def index_by_name(tensors: Iterable[StoredTensor]) -> dict[str, StoredTensor]:
    named: dict[str, StoredTensor] = {}
    for tensor in tensors:
        if (first := named.setdefault(tensor.name, tensor)) is not tensor:
            paths = f"{first.files[0].path} and {tensor.files[0].path}"
            raise ModelLoadError(f"{tensor.name} is in both {paths}; keep only one")
    return named


class Tensors:
    """Hands out tensors by name, each checked against the shape that the config implies."""

    def __init__(self, source: str, tensors: Mapping[str, StoredTensor]) -> None:
        self._source = source
        self._tensors = tensors
        self.unused = set(tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[StoredTensor]:
        return iter(self._tensors.values())

    @property
    def files(self) -> list[ModelFile]:
        return list(dict.fromkeys(file for tensor in self._tensors.values() for file in tensor.files))

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return self._tensors[name].shape if name in self else None

    def is_quantized(self, name: str) -> bool:
        return name in self and self._tensors[name].is_quantized

    def take_integers(self, name: str, count: int) -> NDArray[np.int64]:
        tensor = self._find(name, (count,))
        if tensor.dtype != "i64":
            raise ModelLoadError(
                f"{tensor.files[0].path}: {name} is {tensor.dtype.upper()}; it must be I64, to be exact"
            )
        return np.ascontiguousarray(tensor.read(slice(None))).view(np.int64).reshape(-1)

    def take(self, name: str, *shape: int) -> StoredTensor:
        tensor = self._find(name, shape)
        if tensor.dtype not in dtypes.FLOAT_TYPES and not (len(shape) > 1 and dtypes.is_readable(tensor.dtype)):
            raise ModelLoadError(
                f"{tensor.files[0].path}: {name} is stored as {tensor.dtype.upper()}; use BF16, F16 or F32 weights"
            )
        return tensor

    def _find(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        tensor = self._tensors.get(name)
        if tensor is None:
            raise ModelLoadError(
                f"{self._source} lacks the tensor {name}; check that its config and weights belong together"
            )
        if tensor.shape != shape:
            raise ModelLoadError(
                f"{tensor.files[0].path}: {name} has the shape {list(tensor.shape)}, but the config implies "
                f"{list(shape)}; check that the config and the weights belong together"
            )
        self.unused.discard(name)
        return tensor
