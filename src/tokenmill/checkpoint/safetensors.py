"""Reads safetensors files, one or sharded. No offset or size in a header is taken on trust."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tokenmill.checkpoint.files import map_file, parse_json
from tokenmill.checkpoint.shards import weight_files
from tokenmill.checkpoint.tensors import FLOAT_TYPES, StoredTensor, Tensors
from tokenmill.errors import ModelLoadError

_MAX_HEADER_BYTES = 100_000_000
_MAX_DIMENSIONS = 8


def read_safetensors(folder: Path) -> Tensors:
    tensors: dict[str, StoredTensor] = {}
    for name in weight_files(folder):
        for tensor in _read_file(folder / name):
            if tensors.setdefault(tensor.name, tensor) is not tensor:
                raise ModelLoadError(
                    f"{tensor.name} is in both {tensors[tensor.name].path} and {name}; keep only one"
                )
    return Tensors(str(folder), tensors)


def _read_file(path: Path) -> Iterator[StoredTensor]:
    mapping = map_file(path)
    data_start = 8 + int.from_bytes(mapping[:8], "little")
    if data_start > _MAX_HEADER_BYTES:
        raise ModelLoadError(f"{path} is not a safetensors file; download it again")

    def require_length(length: int) -> None:
        if length > len(mapping):
            raise ModelLoadError(
                f"{path} is truncated: it has {len(mapping)} bytes of at least {length}; download it again"
            )

    require_length(data_start)
    for name, entry in parse_json(mapping[8:data_start], f"the header of {path}").items():
        if name == "__metadata__":
            continue
        if not _is_sound(entry):
            raise ModelLoadError(f"{path}: the header's entry for {name!r} is damaged; download it again")
        begin, end = entry["data_offsets"]
        require_length(data_start + end)
        dtype, shape = entry["dtype"].lower(), tuple(entry["shape"])
        yield StoredTensor(name, dtype, shape, path, mapping, data_start + begin, end - begin)


def _is_sound(entry: Any) -> bool:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]}:
            if len(shape) > _MAX_DIMENSIONS or not all(type(size) is int and size >= 0 for size in shape):
                return False
            kind = FLOAT_TYPES.get(dtype.lower())
            fits = kind is None or end - begin == math.prod(shape) * np.dtype(kind).itemsize
            return 0 <= begin <= end and fits
    return False
