"""Runs an encoder's stages on the CPU, as the segments of one program."""

from collections.abc import Sequence

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.backend import EncoderChunk
from tokenmill.backends.cpu import _native
from tokenmill.backends.cpu.pools import KvPool
from tokenmill.backends.cpu.recording import Recording, Target
from tokenmill.backends.cpu.weights import PackedWeights
from tokenmill.backends.ops import Stage
from tokenmill.checkpoint.tensors import Floats
from tokenmill.options import Options


class CpuEncoder:
    max_rows = 1024

    def __init__(self, stages: Sequence[Stage], max_length: int, options: Options) -> None:
        self._segments = {stage: index for index, stage in enumerate(stages)}
        self._recording = Recording(*stages)
        self._weights = PackedWeights(self._recording.uses, options.weight_format)
        self._pool = KvPool(self._recording.caches, options.kv_cache_dtype)
        self._num_blocks, self._num_touched = ceil_div(max_length, _native.BLOCK_TOKENS), 0
        activations = self.max_rows * self._recording.bytes_per_row(per_output=False)
        self.nbytes = self._weights.nbytes + activations + self._num_blocks * self._pool.unit_bytes

    def load(self, device: _native.Device, tier: str) -> None:
        self._program = _native.Program(device, self.max_rows)
        matrices, caches = self._weights.load(device, tier), self._pool.allocate(self._num_blocks)
        self._results = self._recording.build(Target(self._program, matrices, caches, {}, 0))

    def run(self, stage: Stage, chunk: EncoderChunk) -> Floats:
        decoder_chunk, segment = chunk.as_chunk(_native.BLOCK_TOKENS), self._segments[stage]
        self._num_touched = max(self._num_touched, len(decoder_chunk.tables[0]))
        self._program.run([decoder_chunk], chunk.rows.reshape(-1), segment)
        return self._program.view(self._results[segment]).copy()

    def release_idle_memory(self) -> None:
        self._pool.release(range(self._num_touched))
        self._num_touched = 0
