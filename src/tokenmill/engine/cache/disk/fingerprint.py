"""Digests all that decides the bits of a cached prefix, apart from the request."""

import os
import time
from collections.abc import Iterable, Mapping
from functools import cache
from hashlib import blake2b
from pathlib import Path
from platform import libc_ver

import numpy as np
import PIL
import xxhash

from tokenmill.backends.backend import DeviceBackend
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.recording import Recording
from tokenmill.backends.cpu.weight_cache import WeightCache
from tokenmill.backends.ops import Linear, Model
from tokenmill.checkpoint.adapter import LowRank
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.private_cache import create_private_folder
from tokenmill.options import Options
from tokenmill.resources import start_time

_PACKAGE = Path(__file__).parents[3]
_CLOCK_ERROR_SECONDS = 1.5  # the system gives its boot time in whole seconds


def model_fingerprint(
    checkpoint: Checkpoint, model: Model, backend: DeviceBackend, options: Options, context: int
) -> bytes:
    """Returns a loaded model's fingerprint. The context counts only where RoPE depends on it."""
    memos = WeightCache()
    create_private_folder(memos.folder)
    recording = Recording(model)
    ropes = (rotary.resolve(context) for rotary in recording.rotaries)
    parts = (
        code_version(),
        [memos.digest_of(file) for file in checkpoint.tensors.files],
        [(layer.weight.name, layer.weight.dtype) for layer, _ in recording.uses],  # how those files were read
        checkpoint.config.values,
        options.weight_format,
        backend.arithmetic,
        [(frequencies.tobytes(), magnitude) for frequencies, magnitude in ropes],
        (checkpoint.processor_config.values, options.mm_processor_kwargs),
    )
    return blake2b(repr(parts).encode(errors="backslashreplace"), digest_size=32).digest()


def adapter_digest(layers: Iterable[Linear], updates: Mapping[Linear, LowRank]) -> bytes:
    """Returns a digest of what an adapter does to each of the model's layers."""
    digest = blake2b(digest_size=32)
    for place, layer in enumerate(layers):
        if update := updates.get(layer):
            tensors = (update.lora_a, update.lora_b)
            digest.update(repr((place, update.scale, [(tensor.dtype, tensor.shape) for tensor in tensors])).encode())
            for values in (*(tensor.to_float32() for tensor in tensors), *(update.rescale or ())):
                digest.update(values.tobytes())
    return digest.digest()


@cache
def code_version() -> tuple[object, ...]:
    """Returns a version that nobody has to remember to raise, since it is a digest of the installed code itself."""
    files = [Path(_native.__file__), *sorted(_PACKAGE.rglob("*.py"))]
    digest = xxhash.xxh3_128_digest(b"".join(xxhash.xxh3_128_digest(path.read_bytes()) for path in files))
    started_at = start_time() + _CLOCK_ERROR_SECONDS
    if any(started_at < path.stat().st_mtime < time.time() for path in files):
        digest = os.urandom(16)  # this process may be running older code
    # The libraries compute RoPE's angles and a quantizer's weighting, and resize images.
    return digest, np.__version__, PIL.__version__, libc_ver()
