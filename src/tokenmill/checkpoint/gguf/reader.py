"""Parses a GGUF file's metadata and its table of tensors. No count or offset is taken on trust.

The gguf package has a reader too, but it makes arrays for each word of a vocabulary and takes seconds.
"""

import math
import struct
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from tokenmill.arithmetic import ceil_div
from tokenmill.checkpoint import dtypes
from tokenmill.checkpoint.files import ModelFile
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.errors import ModelLoadError

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_NEWER_TYPES = {43: dtypes.GgufType("f8_e4m3", 1, 1)}  # the gguf package lacks these
_LENGTH = struct.Struct("<Q")
_READ_AHEAD = 2**20
_MAX_COUNT = 2**22
_MAX_NESTING = 4
_MAX_DIMENSIONS = 4


@dataclass(frozen=True)
class GgufFile:
    file: ModelFile
    metadata: dict[str, Any]
    tensors: list[StoredTensor]


def read_gguf(path: Path) -> GgufFile:
    cursor = _Cursor(path)
    try:
        num_tensors, num_keys = cursor.preamble()
        metadata = dict(cursor.key_and_value() for _ in range(num_keys))
        entries = [cursor.tensor_entry() for _ in range(num_tensors)]
    except (struct.error, OverflowError):
        raise ModelLoadError(f"{path} is truncated within its header; download it again") from None

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        cursor.fail("general.alignment")
    data_start = ceil_div(cursor.offset, alignment) * alignment
    tensors = []
    for name, shape, type_id, offset in entries:
        dtype = _NEWER_TYPES.get(type_id) or dtypes.from_gguf(type_id)
        if dtype is None:
            raise ModelLoadError(f"{path}: {name} has the unknown type {type_id}; choose another quantization")
        if not shape or shape[-1] % dtype.block_weights:
            cursor.fail(f"the shape of {name}")
        size = math.prod(shape) // dtype.block_weights * dtype.block_bytes
        tensors.append(StoredTensor.in_file(name, dtype.name, shape, cursor.file, data_start + offset, size))
    return GgufFile(cursor.file, metadata, tensors)


def read_leading_metadata(path: Path, source: str, *, skips_vocabulary: bool = False) -> dict[str, Any]:
    """Returns the keys that are whole in a file that holds only the start of a model. Errors call it `source`."""
    cursor, metadata = _Cursor(path, source), {}
    with suppress(struct.error, OverflowError):
        _, num_keys = cursor.preamble()
        for _ in range(num_keys):
            key, value = cursor.key_and_value()
            metadata[key] = value
            # The vocabulary takes long to read, and writers put it after the model's own keys.
            if skips_vocabulary and key.startswith("tokenizer.") and any(".block_count" in known for known in metadata):
                break
    return metadata


class _Cursor:
    def __init__(self, path: Path, source: str = "") -> None:
        self.file = ModelFile(path)
        self.data = self.file.read(0, _READ_AHEAD)  # the start of the file, as far as it has been read
        self.offset = 0
        self._source = source or str(path)

    def fail(self, part: str) -> NoReturn:
        raise ModelLoadError(f"{self._source} is damaged at {part}; download it again")

    def preamble(self) -> tuple[int, int]:
        """Checks the format and its version, and returns the numbers of tensors and of keys."""
        if self.data[:4] != b"GGUF":
            raise ModelLoadError(
                f"{self._source} is not a GGUF file; give a GGUF file, or the folder that holds config.json"
            )
        _, version = self.numbers("I", 2)
        if version not in (2, 3):
            raise ModelLoadError(f"{self._source} is not little-endian GGUF of version 2 or 3; convert the model again")
        return self.count(), self.count()

    def key_and_value(self) -> tuple[str, Any]:
        return self.strings(1)[0], self.values(self.number("I"), 1)[0]

    def numbers(self, code: str, count: int) -> list[Any]:
        layout = struct.Struct(f"<{count}{code}")
        values = layout.unpack_from(self._read_to(self.offset + layout.size), self.offset)
        self.offset += layout.size
        return list(values)

    def number(self, code: str) -> int:
        return int(self.numbers(code, 1)[0])

    def count(self, code: str = "Q", limit: int = _MAX_COUNT) -> int:
        if (count := self.number(code)) > limit:
            self.fail(f"a count of {count}, where the limit is {limit}")
        return count

    def strings(self, count: int) -> list[str]:
        data, end, strings = self._read_to(self.offset + _LENGTH.size), self.offset, []
        for _ in range(count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end + _LENGTH.size > len(data):  # the next string's length is read with this one
                if end > self.file.size:
                    raise struct.error
                data = self._read_to(end + _LENGTH.size)
            strings.append(data[start:end].decode(errors="replace"))
        self.offset = end
        return strings

    def values(self, value_type: int, count: int, depth: int = 0) -> list[Any]:
        if value_type == _STRING:
            return self.strings(count)
        if value_type == _ARRAY and depth < _MAX_NESTING:
            return [self.values(self.number("I"), self.count(), depth + 1) for _ in range(count)]
        if value_type not in _SCALARS:
            self.fail(f"a value of type {value_type}")
        return self.numbers(_SCALARS[value_type], count)

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        [name] = self.strings(1)
        shape = tuple(reversed(self.numbers("Q", self.count("I", _MAX_DIMENSIONS))))
        return name, shape, self.number("I"), self.number("Q")

    def _read_to(self, end: int) -> bytes:
        """Returns the start of the file, up to at least this offset if the file is that long."""
        if len(self.data) < min(end, self.file.size):
            self.data += self.file.read(len(self.data), max(end - len(self.data), len(self.data) // 2, _READ_AHEAD))
        return self.data
