"""Reads safetensors files, one or sharded. No offset or size in a header is taken on trust."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill.checkpoint.dtypes import SAFETENSORS_TYPES
from tokenmill.checkpoint.files import map_file, parse_json
from tokenmill.checkpoint.quantized.formats import assemble_weights
from tokenmill.checkpoint.quantized.settings import Settings
from tokenmill.checkpoint.shards import weight_files
from tokenmill.checkpoint.tensors import StoredTensor, Tensors, index_by_name
from tokenmill.errors import ModelLoadError

_MAX_HEADER_BYTES = 100_000_000
_MAX_DIMENSIONS = 8


def read_safetensors(folder: Path, quantization: Settings | None = None) -> Tensors:
    tensors = index_by_name(tensor for name in weight_files(folder) for tensor in read_file(folder / name))
    return Tensors(str(folder), assemble_weights(tensors, quantization) if quantization else tensors)


def read_file(path: Path) -> Iterator[StoredTensor]:
    mapping = map_file(path)
    data_start = 8 + int.from_bytes(mapping[:8], "little")
    if data_start > _MAX_HEADER_BYTES:
        raise ModelLoadError(f"{path} is not a safetensors file; download it again")
    mapping.require_length(data_start)
    for name, entry in parse_json(mapping[8:data_start], f"the header of {path}").items():
        if name == "__metadata__":
            continue
        if not _is_sound(entry):
            raise ModelLoadError(f"{path}: the header's entry for {name!r} is damaged; download it again")
        begin, end = entry["data_offsets"]
        dtype, shape = entry["dtype"].lower(), tuple(entry["shape"])
        yield StoredTensor.mapped(name, dtype, shape, mapping, data_start + begin, end - begin)


def _is_sound(entry: Any) -> bool:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]}:
            if len(shape) > _MAX_DIMENSIONS or not all(type(size) is int and size >= 0 for size in shape):
                return False
            size = SAFETENSORS_TYPES.get(dtype.lower())
            if size is None:  # only refused if the model needs it, but never mistaken for a GGUF type
                return 0 <= begin <= end and re.fullmatch(r"BOOL|[IUFC]\d\w*", dtype) is not None
            fits = end - begin == math.prod(shape) * size
            return 0 <= begin <= end and fits
    return False
