"""Runs a model and its vision encoder on the CPU, with one native call for each forward pass."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from weakref import WeakValueDictionary

import numpy as np

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.backend import Chunk, EncoderChunk, Footprint, SampleRequest, SampleResult, Sampling
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.adapters import pack_adapter
from tokenmill.backends.cpu.pools import KvPool, StatePool
from tokenmill.backends.cpu.recording import Recording, Target
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.backends.disk_tables import gather_inputs
from tokenmill.backends.ops import HiddenStates, Linear, Model, Stage
from tokenmill.checkpoint.adapter import LowRank
from tokenmill.checkpoint.tensors import Bytes, Floats, StoredTensor
from tokenmill.errors import ModelLoadError
from tokenmill.options import Options
from tokenmill.resources import available_memory, format_bytes, usable_cores

logger = logging.getLogger(__name__)

_BANDWIDTH_SECONDS = 0.5
_devices: WeakValueDictionary[tuple[str, int, int], _native.Device] = WeakValueDictionary()
_devices_lock = threading.Lock()


class CpuEncoder:
    """Runs an encoder's stages as the segments of one program."""

    max_rows = 1024

    def __init__(self, stages: Sequence[Stage], max_length: int, options: Options) -> None:
        self._segments = {stage: index for index, stage in enumerate(stages)}
        self._recording = Recording(*stages)
        self._weights = PackedWeights(self._recording.uses, options.weight_format)
        self._pool = KvPool(self._recording.caches, _choose_kv_dtype(options))
        self._num_blocks, self._num_touched = ceil_div(max_length, _native.BLOCK_TOKENS), 0
        activations = self.max_rows * self._recording.bytes_per_row(per_output=False)
        self.nbytes = self._weights.nbytes + activations + self._num_blocks * self._pool.unit_bytes

    def load(self, device: _native.Device, tier: str) -> None:
        self._program = _native.Program(device, self.max_rows)
        matrices, caches = self._weights.load(device, tier), self._pool.allocate(self._num_blocks)
        self._results = self._recording.build(Target(self._program, matrices, caches, {}, 0))

    def run(self, stage: Stage, chunk: EncoderChunk) -> Floats:
        decoder_chunk, segment = chunk.as_chunk(_native.BLOCK_TOKENS), self._segments[stage]
        self._num_touched = max(self._num_touched, decoder_chunk.tables[0][-1] + 1)
        self._program.run([decoder_chunk], np.ravel(chunk.rows), segment)
        return self._program.view(self._results[segment]).copy()

    def release_idle_memory(self) -> None:
        self._pool.release(range(self._num_touched))
        self._num_touched = 0


class CpuBackend:
    runs_ahead = False

    def __init__(
        self, model: Model, options: Options, primary: "CpuBackend | None" = None, whole: Model | None = None
    ) -> None:
        """Plans the model's memory. A pipeline stage quantizes its weights exactly as the `whole` model would."""
        if options.gpu_memory_utilization is not None and not primary:
            logger.warning("`gpu_memory_utilization` has no effect on the CPU; `kv_cache_memory_bytes` sizes the cache")
        self._primary = primary
        self._encoder: CpuEncoder | None = None
        self._tier = _choose_tier()
        self._threads = options.threads or usable_cores()
        self._weight_format = options.weight_format
        self._recording = Recording(model)
        uses = self._recording.uses
        if whole:
            stage_weights = {layer.weight for layer, _ in uses}
            uses = [(layer, estimate) for layer, estimate in Recording(whole).uses if layer.weight in stage_weights]
        self._weights: PackedWeights = PackedWeights(uses, options.weight_format, primary._weights if primary else ())
        self._kv_pool = KvPool(self._recording.caches, _choose_kv_dtype(options))
        self._state_pool = StatePool(self._recording.stateful)
        read_shares = self._recording.read_shares.items()
        self.footprint = Footprint(
            free_bytes=available_memory(),
            weight_bytes=self._weights.nbytes,
            weight_bytes_per_step=int(sum(self._weights.size_of(tensor) * share for tensor, share in read_shares)),
            bytes_per_token=self._recording.bytes_per_row(per_output=False),
            bytes_per_output=self._recording.bytes_per_row(per_output=True),
            block_bytes=self._kv_pool.block_bytes,
            block_padding=self._kv_pool.stride - self._kv_pool.block_bytes,
            block_size=_native.BLOCK_TOKENS,
            windows=self._kv_pool.windows,
            state_bytes=self._state_pool.stride if self._recording.stateful else 0,
        )

    @property
    def adaptable(self) -> Iterable[Linear]:
        return self._sites

    @property
    def arithmetic(self) -> str:
        return f"{self._tier} {self._kv_pool.dtype}"

    def companion(self, model: Model, options: Options) -> "CpuBackend":
        return CpuBackend(model, options, self)

    def encoder(self, stages: Sequence[Stage], max_length: int, options: Options) -> CpuEncoder:
        self._encoder = CpuEncoder(stages, max_length, options)
        return self._encoder

    def describe(self) -> str:
        return (
            f"device cpu, tier {self._tier}, threads {self._threads}, "
            f"weights {self._weight_format} {format_bytes(self._weights.nbytes)}, "
            f"KV cache {self._kv_pool.dtype}"
        )

    def load(self, num_blocks: int, num_slots: int, max_model_len: int, max_step_tokens: int) -> None:
        self._device = _shared_device(self._tier, self._threads)
        self._program = _native.Program(self._device, max_step_tokens)
        caches, states = self._kv_pool.allocate(num_blocks), self._state_pool.allocate(num_slots)
        self._matrices: dict[StoredTensor, _native.Matrix] = self._weights.load(self._device, self._tier)
        if self._primary:
            self._matrices |= self._primary._matrices
        target = Target(self._program, self._matrices, caches, states, max_model_len)
        self._logits, *self._sent = self._recording.build(target)
        self._sites = target.sites
        if self._encoder:
            self._encoder.load(self._device, self._tier)

    def make_adapter(self, updates: Mapping[Linear, LowRank]) -> object:
        return pack_adapter(self._device, self._program, self._sites, updates, is_narrow=self._weights.is_quantized)

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        for source, target in pairs:
            self._kv_pool.copy(source, target)

    def read_cache(self, table: int | None, index: int) -> bytes:
        return self._unit(table, index).tobytes()

    def write_cache(self, table: int | None, index: int, data: bytes) -> None:
        self._unit(table, index)[:] = np.frombuffer(data, np.uint8)

    def forward(self, chunks: Sequence[Chunk], received: HiddenStates | None = None) -> None:
        received = gather_inputs(self._recording.inputs, chunks, received)
        self._program.run(chunks, None if received is None else np.ravel(received))

    def limit_vocabulary(self, size: int) -> None:
        self._program.limit_columns(self._logits, size)

    def sent(self) -> Floats:
        return self._program.view(self._sent[0]).copy()

    def logits(self) -> Floats:
        """Returns a view of the last forward pass's logits."""
        return self._program.view(self._logits)

    def edit_logits(self, row: int, edit: Callable[[Floats], None]) -> None:
        edit(self.logits()[row])

    def make_sampler(self, sampling: Sampling) -> object:
        return _native.Sampling(*sampling)

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampleResult]:
        return _native.sample(self._program, self._logits, requests)

    def release(self, blocks: Iterable[int], slots: Iterable[int]) -> None:
        self._kv_pool.release(blocks)
        self._state_pool.release(slots)

    def measure_bandwidth(self) -> float:
        seconds: list[float] = []
        while len(seconds) < 3 or sum(seconds) < _BANDWIDTH_SECONDS:
            start = time.perf_counter()
            _native.read_memory(self._device, self._weights.buffer)
            seconds.append(time.perf_counter() - start)
        return self._weights.nbytes / min(seconds)

    def interrupt(self) -> None:
        self._program.interrupt()

    def close(self) -> None:
        """Does nothing, since the memory and the threads are freed with the object."""

    def _unit(self, table: int | None, index: int) -> Bytes:
        if table is None:
            return self._state_pool.view(index, self._state_pool.unit_bytes)
        return self._kv_pool.view(index, self._kv_pool.table_bytes[table])


def open_small_encoder(stage: Stage) -> CpuEncoder:
    """Returns a loaded encoder for a stage without attention, which is too little work for more than one thread."""
    encoder, tier = CpuEncoder([stage], 1, Options()), _choose_tier()
    encoder.load(_shared_device(tier, 1), tier)
    return encoder


def _shared_device(tier: str, threads: int) -> _native.Device:
    """Returns a thread pool that the process's models share, since separate pools would spin against each other."""
    with _devices_lock:
        key = (tier, threads, os.getpid())
        try:
            device = _devices[key] = _devices.get(key) or _native.Device(tier, threads)
        except RuntimeError as error:
            raise ModelLoadError(f"{threads} threads could not start ({error}); lower `threads`") from None
        return device


def _choose_kv_dtype(options: Options) -> str:
    if options.kv_cache_dtype != "auto":
        return options.kv_cache_dtype
    return "i16" if _choose_tier().startswith("avx") else "f16"  # elsewhere, 16-bit products are slower than floats


def _choose_tier() -> str:
    tiers = _native.supported_tiers()
    tier = os.environ.get("TOKENMILL_ISA", "").strip().lower() or tiers[0]
    if tier not in tiers:
        raise ModelLoadError(f"TOKENMILL_ISA is {tier!r}, but this processor runs only {', '.join(tiers)}")
    return tier
