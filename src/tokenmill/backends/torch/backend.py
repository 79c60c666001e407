"""Runs a model on a GPU. It only queues work, so the host prepares each step while the one before it runs."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
import triton

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.backend import Chunk, EncoderChunk, Footprint, SampleRequest, SampleResult, Sampling
from tokenmill.backends.disk_tables import gather_inputs
from tokenmill.backends.ops import HiddenStates, Linear, Model, Stage
from tokenmill.backends.torch.adapters import Adapter, LoraUsage, upload_adapter
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.eager import EagerOps, Resources, StepOutputs
from tokenmill.backends.torch.graphs import Graphs, Run, measure_graphs
from tokenmill.backends.torch.hidden_states import DeviceStates, on_device
from tokenmill.backends.torch.kernels.common import BLOCK_TOKENS
from tokenmill.backends.torch.kernels.sampler import MAX_VOCABULARY
from tokenmill.backends.torch.pools import Pools
from tokenmill.backends.torch.sampling import sample
from tokenmill.backends.torch.step import Bounds, Step, build_step
from tokenmill.backends.torch.weights import Weights
from tokenmill.checkpoint.adapter import LowRank
from tokenmill.checkpoint.tensors import Floats
from tokenmill.errors import ModelLoadError
from tokenmill.options import DEFAULT_DRAFT_TOKENS, DEFAULT_GPU_MEMORY_UTILIZATION, DEFAULT_NUM_SEQS, Options
from tokenmill.resources import format_bytes
from tokenmill.sampling_params import SamplingParams

logger = logging.getLogger(__name__)

_STEP_TOKENS = 2048
_HEADROOM = 2**29  # for what CUDA takes outside of any tensor, such as its kernels
_PEAK_FACTOR = 1.5  # times a step's measured peak, since the allocator fragments
_COSTLIEST_SAMPLING = SamplingParams(temperature=1, top_p=0.9, top_k=0, frequency_penalty=1)
_LIVE_TENSORS = 6  # a stage holds at most this many of its widest tensor at once


class TorchEncoder:
    """Runs a vision encoder's stages on the model's GPU."""

    max_rows = 4096

    def __init__(self, stages: Sequence[Stage], max_length: int, options: Options, device: Device) -> None:
        self._device = device
        self._weights = Weights(device, options.weight_format)
        self._pools = Pools(device.torch_device, options.kv_cache_dtype)
        self._bounds = Bounds(1, max_length, 0, ceil_div(max_length, BLOCK_TOKENS.value), 0, 1, has_axes=True)
        self._resources = Resources(device, self._weights, self._pools, self._bounds)
        # The weights and the pools learn the layers from a step without rows.
        empty = build_step([], self._bounds, device.upload)
        width, *_ = [stage(EagerOps(self._resources, empty)).get().shape[1] for stage in stages]
        widest = max(max(layer.weight.shape) for layer in self._weights.sites)
        # The tiles in progress keep a stage's input and its output.
        activations = 4 * (_LIVE_TENSORS * widest * self.max_rows + 2 * width * max_length)
        self.nbytes = self._weights.nbytes + activations + self._bounds.blocks * self._pools.block_bytes

    def load(self) -> None:
        self._weights.load()
        self._pools.allocate(self._bounds.blocks, 0)

    def run(self, stage: Stage, chunk: EncoderChunk) -> DeviceStates:
        self._device.select()
        rows = on_device(self._device, chunk.rows)
        bounds = self._bounds._replace(received_width=rows.shape[1])
        step = build_step([chunk.as_chunk(BLOCK_TOKENS.value)], bounds, self._device.upload, rows)
        return DeviceStates(stage(EagerOps(self._resources, step)).get().float())

    def release_idle_memory(self) -> None:
        """Does nothing, since the pool keeps its memory."""


class TorchBackend:
    def __init__(self, model: Model, options: Options, device: Device, primary: Weights | None = None) -> None:
        if options.threads and not primary:
            logger.warning("`threads` has no effect on a GPU")
        if model.vocab_size > MAX_VOCABULARY:
            raise ModelLoadError(f"vocab_size is {model.vocab_size}; at most {MAX_VOCABULARY} is supported")
        self._model, self._options, self._device = model, options, device
        self._max_num_seqs = options.max_num_seqs or DEFAULT_NUM_SEQS
        self._weights = Weights(device, options.weight_format, primary)
        self._pools = Pools(device.torch_device, options.kv_cache_dtype)
        self._graphs: Graphs | None = None
        self._encoder: TorchEncoder | None = None
        self._is_interrupted = False
        context = min(options.max_model_len or model.default_context, model.longest_context)
        with _explain_out_of_memory():
            budget = self._budget(is_quiet=bool(primary))
            self._prepare(Bounds(model.vocab_size, context, 0, 0, 0, 0))
            self.forward([])  # the weights and the pools learn the model's layers from it
            self._require_memory(budget, self._weights.nbytes, "the weights", "use a smaller `weight_format` or model")
            self._weights.load()
            bytes_per_token, bytes_per_output = self._profile(context)
            graph_bytes = measure_graphs(*self._graph_arguments(options.max_num_batched_tokens or sys.maxsize))
            fixed_bytes = self._weights.nbytes + graph_bytes
            self._require_memory(budget, fixed_bytes, "the weights and CUDA graphs", "lower `max_num_seqs`")
        self.footprint = Footprint(
            free_bytes=min(budget, self._weights.nbytes + device.memory()[0] - _HEADROOM),
            weight_bytes=fixed_bytes,
            weight_bytes_per_step=self._weights.bytes_per_step,
            bytes_per_token=bytes_per_token,
            bytes_per_output=bytes_per_output,
            block_bytes=self._pools.block_bytes,
            block_size=BLOCK_TOKENS.value,
            windows=self._pools.windows,
            state_bytes=self._pools.state_bytes,
            step_tokens=_STEP_TOKENS,
            pages_on_demand=False,
        )

    @property
    def runs_ahead(self) -> bool:
        return not any(self._weights.inputs.values())  # the host must know a token to read its rows from the disk

    @property
    def adaptable(self) -> Iterable[Linear]:
        return self._weights.sites

    @property
    def arithmetic(self) -> str:
        return f"{self._device.name} {self._pools.kv_dtype} {torch.__version__} {triton.__version__}"

    def companion(self, model: Model, options: Options) -> "TorchBackend":
        return TorchBackend(model, options, self._device, self._weights)

    def encoder(self, stages: Sequence[Stage], max_length: int, options: Options) -> TorchEncoder:
        self._encoder = TorchEncoder(stages, max_length, options, self._device)
        return self._encoder

    def describe(self) -> str:
        return (
            f"device cuda ({self._device.name}), "
            f"weights {self._options.weight_format} {format_bytes(self._weights.nbytes)}, "
            f"KV cache {self._pools.kv_dtype}"
        )

    def load(self, num_blocks: int, num_slots: int, max_model_len: int, max_step_tokens: int) -> None:
        with _explain_out_of_memory():
            if self._encoder:
                self._encoder.load()
            self._allocate(num_blocks, num_slots, max_model_len, max_step_tokens)
            self._graphs = Graphs(*self._graph_arguments(max_step_tokens))

    def make_adapter(self, updates: Mapping[Linear, LowRank]) -> object:
        assert self._graphs
        self._device.select()
        with _explain_out_of_memory():
            adapter = upload_adapter(self._device, self._weights.sites, updates)
            self._graphs.admit(adapter.loras)
        return adapter

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        for source, target in pairs:
            self._pools.copy_block(source, target)

    def read_cache(self, table: int | None, index: int) -> bytes:
        return self._pools.unit(table, index).cpu().numpy().tobytes()

    def write_cache(self, table: int | None, index: int, data: bytes) -> None:
        self._device.select()
        self._device.upload(np.frombuffer(data, np.uint8), self._pools.unit(table, index))

    def forward(self, chunks: Sequence[Chunk], received: HiddenStates | None = None) -> None:
        if self._is_interrupted:
            raise RuntimeError("the step was interrupted")
        self._device.select()
        self._logits = self._sent = self._resources.sampled  # frees the last step's outputs
        received = gather_inputs(list(self._weights.inputs.values()), chunks, received)
        inputs = None if received is None else on_device(self._device, received)
        if self._graphs and self._graphs.covers(chunks):
            results = self._graphs.run(chunks, inputs)
        else:
            loras = LoraUsage.of({chunk.adapter.loras for chunk in chunks if isinstance(chunk.adapter, Adapter)})
            step = build_step(chunks, self._bounds, self._device.upload, inputs, loras)
            results = _run(self._model, self._resources, step)
        self._logits = results.logits[: sum(chunk.num_outputs for chunk in chunks)]
        if results.sent is not None:
            rows = len(self._logits) if results.sends_outputs else sum(len(chunk.tokens) for chunk in chunks)
            self._sent = results.sent[:rows]

    def limit_vocabulary(self, size: int) -> None:
        """Does nothing, since a CUDA graph's shapes are fixed."""

    def sent(self) -> DeviceStates:
        return DeviceStates(self._sent.to(torch.float32, copy=True))  # the next replay overwrites them

    def edit_logits(self, row: int, edit: Callable[[Floats], None]) -> None:
        values = self._logits[row].cpu().numpy()
        edit(values)
        self._logits[row] = torch.from_numpy(values)

    def make_sampler(self, sampling: Sampling) -> object:
        return sampling

    def sample(self, requests: Sequence[SampleRequest]) -> Iterator[SampleResult]:
        return sample(self._device, self._logits, requests, self._resources.sampled)

    def release(self, blocks: Iterable[int], slots: Iterable[int]) -> None:
        """Does nothing, since the pools keep their memory."""

    def measure_bandwidth(self) -> float:
        return self._device.measure_bandwidth()

    def interrupt(self) -> None:
        self._is_interrupted = True

    def close(self) -> None:
        del self._graphs, self._encoder, self._resources, self._weights, self._pools, self._logits, self._sent
        self._device.empty_cache()

    def _budget(self, is_quiet: bool) -> int:
        free, total = self._device.memory()
        share = self._options.gpu_memory_utilization
        if self._options.fixes_kv_cache and share and not is_quiet:
            logger.warning("`gpu_memory_utilization` has no effect, since the KV cache's size is given")
        share = 1 if self._options.fixes_kv_cache else (share or DEFAULT_GPU_MEMORY_UTILIZATION)
        return max(min(int(share * total), free - _HEADROOM), 0)

    def _require_memory(self, budget: int, needed: int, what: str, fix: str) -> None:
        if needed >= budget:
            free, total = self._device.memory()
            raise ModelLoadError(
                f"{what} need {format_bytes(needed)} of GPU memory, and {format_bytes(budget)} may be used "
                f"({format_bytes(free)} of {format_bytes(total)} is free); {fix}, raise `gpu_memory_utilization`, "
                "or use `device` cpu"
            )

    def _prepare(self, bounds: Bounds) -> None:
        self._bounds, self._resources = bounds, Resources(self._device, self._weights, self._pools, bounds)

    def _allocate(self, num_blocks: int, num_slots: int, context: int, step_tokens: int = 0) -> None:
        self._pools.allocate(num_blocks, num_slots)
        samples, num_tables = max(self._max_num_seqs, DEFAULT_NUM_SEQS, step_tokens), len(self._pools.windows)
        sizes = (num_blocks, num_slots, num_tables, self._weights.received_width, self._weights.has_axes)
        self._prepare(Bounds(self._model.vocab_size, context, samples, *sizes))

    def _graph_arguments(self, step_tokens: int) -> tuple[Device, Run, Bounds, int]:
        rows = self._max_num_seqs * (1 + self._options.max_draft_tokens)
        rows = max(rows, 1 + DEFAULT_DRAFT_TOKENS) if self._options.speculates_by_default else rows
        run = partial(_run, self._model, self._resources)
        return self._device, run, self._bounds, min(rows, step_tokens)

    def _profile(self, context: int) -> tuple[int, int]:
        """Measures the bytes that a step takes for each token and for each output, from one prefill and one decode.

        The results are thrown away, so all the sequences share one block and one slot.
        """
        self._allocate(1, 1, context)
        tokens = min(self._options.max_num_batched_tokens or _STEP_TOKENS, _STEP_TOKENS)
        outputs = min(self._max_num_seqs, tokens)

        def chunk(count: int, num_outputs: int) -> Chunk:
            tables = [[0] * ceil_div(count, BLOCK_TOKENS.value)] * self._bounds.num_tables
            return Chunk([0] * count, 0, num_outputs, tables, [(count, 0)])

        def decode() -> None:
            self.forward([chunk(1, 1)] * outputs)
            sampler = Sampling.of(_COSTLIEST_SAMPLING, 0, 0)
            list(self.sample([SampleRequest(row, sampler, 0, 1, 1, history=[0]) for row in range(outputs)]))

        prompts = [chunk(min(context, tokens - first), 0) for first in range(0, tokens, context)]
        peaks = self._device.peak_memory_of(partial(self.forward, prompts)), self._device.peak_memory_of(decode)
        self.forward([])
        return int(_PEAK_FACTOR * peaks[0]) // tokens + 1, int(_PEAK_FACTOR * peaks[1]) // outputs + 1


def _run(model: Model, resources: Resources, step: Step) -> StepOutputs:
    ops = EagerOps(resources, step)
    return ops.results(model(ops))


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise ModelLoadError(
            "the GPU ran out of memory while the model was loading; lower `gpu_memory_utilization` or "
            "`kv_cache_memory_bytes`, `max_num_seqs`, `max_num_batched_tokens` or `max_model_len`, "
            "or use a smaller `weight_format`"
        ) from None
