"""Reads safetensors files, one or sharded. No offset or size in a header is taken on trust."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenmill.checkpoint.dtypes import SAFETENSORS_TYPES
from tokenmill.checkpoint.files import ModelFile, parse_json
from tokenmill.checkpoint.quantized.formats import assemble_weights
from tokenmill.checkpoint.quantized.settings import QuantConfig
from tokenmill.checkpoint.shards import INDEX_FILE, read_index, weight_files
from tokenmill.checkpoint.tensors import StoredTensor, Tensors, index_by_name
from tokenmill.errors import ModelLoadError

_MAX_HEADER_BYTES = 100_000_000
_MAX_DIMENSIONS = 8
_TABLE_SHARD = re.compile(r"(.+)\.shard_(\d{1,6})\.weight")
_TORCH_WRAPPERS = re.compile(r"^module\.|(?<!\w)(?:_orig_mod|_(?:fsdp|checkpoint)_wrapped_module)\.")


def read_safetensors(folder: Path, quantization: QuantConfig | None = None) -> Tensors:
    shards = weight_files(folder)
    if missing := [shard for shard in shards if not (folder / shard).exists()]:
        raise ModelLoadError(f"{folder / missing[0]} is missing; download the rest of the model")
    stored = [(shard, tensor) for shard in shards for tensor in read_file(folder / shard)]
    copies = Counter(tensor.name for _, tensor in stored)
    if len(copies) < len(stored) and (folder / INDEX_FILE).exists():  # the index says which copy counts
        shard_of = {name: shard for name, shard in read_index(folder).items() if copies[name] > 1}
        stored = [(shard, tensor) for shard, tensor in stored if shard_of.get(tensor.name, shard) == shard]
    tensors = index_by_name(replace(tensor, name=without_torch_wrappers(tensor.name)) for _, tensor in stored)
    tensors = _with_shards_joined(tensors)
    return Tensors(str(folder), assemble_weights(tensors, quantization) if quantization else tensors)


def _with_shards_joined(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Joins each table that is too large for one file, and is stored as name.shard_0.weight and so on."""
    tables: dict[str, dict[int, StoredTensor]] = {}
    for name in list(tensors):
        if match := _TABLE_SHARD.fullmatch(name):
            tables.setdefault(match[1], {})[int(match[2])] = tensors.pop(name)
    for stem, shards in tables.items():
        if missing := set(range(len(shards))) - shards.keys():
            folder = shards[max(shards)].files[0].path.parent
            raise ModelLoadError(f"{folder} lacks {stem}.shard_{min(missing)}.weight; download the rest of the model")
        tensors[f"{stem}.weight"] = StoredTensor.concatenated(f"{stem}.weight", [shards[i] for i in sorted(shards)])
    return tensors


def without_torch_wrappers(name: str) -> str:
    """Removes what torch.compile, DistributedDataParallel, FSDP and activation checkpointing add to a tensor's name."""
    return _TORCH_WRAPPERS.sub("", name)


def read_file(path: Path) -> Iterator[StoredTensor]:
    file = ModelFile(path)
    data_start = 8 + int.from_bytes(file.read(0, 8), "little")
    if data_start > _MAX_HEADER_BYTES:
        raise ModelLoadError(f"{path} is not a safetensors file; check where it came from")
    file.require_length(data_start)
    for name, entry in parse_json(file.read(8, data_start - 8), f"the header of {path}").items():
        if name == "__metadata__":
            continue
        if not _is_valid_entry(entry):
            raise ModelLoadError(f"{path}: the header's entry for {name!r} is damaged; download it again")
        begin, end = entry["data_offsets"]
        dtype, shape = entry["dtype"].lower(), tuple(entry["shape"])
        yield StoredTensor.in_file(name, dtype, shape, file, data_start + begin, end - begin)


def _is_valid_entry(entry: Any) -> bool:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [int(begin), int(end)]}:
            if len(shape) > _MAX_DIMENSIONS or not all(type(size) is int and size >= 0 for size in shape):
                return False
            size = SAFETENSORS_TYPES.get(dtype.lower())
            if size is None:  # only refused if the model needs it, but never mistaken for a GGUF type
                return 0 <= begin <= end and re.fullmatch(r"BOOL|[IUFC]\d\w*", dtype) is not None
            return 0 <= begin <= end and end - begin == math.prod(shape) * size
    return False
