"""Runs the IR of a model that embeds or scores, as a backend under the engine that pools."""

import sys
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tokenmill.backends.backend import Chunk, Footprint
from tokenmill.backends.ops import HiddenStates
from tokenmill.checkpoint.checkpoint import Checkpoint
from tokenmill.checkpoint.files import require_unchanged
from tokenmill.checkpoint.tensors import Floats
from tokenmill.engine.child import describe_exit, start_child
from tokenmill.engine.pooling.loading import PoolingModel
from tokenmill.errors import GenerationError, ModelLoadError, how_to_install
from tokenmill.models.pooling import build_pooler
from tokenmill.models.traits import attends_both_ways, count_unused_positions
from tokenmill.openvino.messages import Compiled, Ended, PoolingInput, PoolingSetup
from tokenmill.openvino.plan import plan_pooling
from tokenmill.options import Options

_TOKENS_PER_STREAM = 256
_BLOCK_TOKENS = 16


def open_ir_pooling_model(checkpoint: Checkpoint, folder: Path, options: Options) -> PoolingModel:
    if not find_spec("openvino"):
        raise ModelLoadError(f"{folder} is OpenVINO IR, which needs openvino; {how_to_install('openvino')}")
    config, pooling = checkpoint.config, checkpoint.pooling
    if pooling.label_tokens:
        raise ModelLoadError(f"{folder} generates text; to rerank with IR, export a sequence classifier")
    gives_logits = pooling.task == "score" and not pooling.modules
    placement, positions = plan_pooling(folder.absolute(), config, options)
    vocab_size, context = config.size("vocab_size"), positions - count_unused_positions(config)
    backend = IrBackend(PoolingSetup(placement, gives_logits), checkpoint)
    try:
        # Without pooling files it is CLS, as in OVMS. But a decoder's first token has seen no other.
        modes = pooling.modes or ("cls" if attends_both_ways(config) else "lasttoken",)
        pooler = build_pooler(config, pooling, backend.compiled.width, ("lasttoken",) if gives_logits else modes, ())
    except BaseException:
        backend.close()
        raise
    has_token_types = config.size("type_vocab_size", 1, low=0) > 1
    pooler = pooler._replace(reads_every_token=not gives_logits, has_token_types=has_token_types)
    return PoolingModel(backend, pooler, vocab_size, context, context)


class IrBackend:
    """Sends each step's inputs to a worker process, which runs them one by one, so that none is padded."""

    def __init__(self, setup: PoolingSetup, checkpoint: Checkpoint) -> None:
        self._setup, self._files = setup, checkpoint.files
        self._is_interrupted = False
        self.compiled = self._start_worker()
        # The worker holds the weights and keeps no KV cache, so blocks only count the tokens in progress.
        self.footprint = Footprint(
            free_bytes=sys.maxsize,
            weight_bytes=0,
            weight_bytes_per_step=0,
            bytes_per_token=1,
            bytes_per_output=1,
            block_bytes=1,
            block_size=_BLOCK_TOKENS,
            step_tokens=_TOKENS_PER_STREAM * self.compiled.streams,
            pages_on_demand=False,
        )

    def describe(self) -> str:
        return f"OpenVINO {self.compiled.version} on {self._setup.model.device}"

    def load(self, num_blocks: int, num_slots: int, max_model_len: int, max_step_tokens: int) -> None:
        """Does nothing, since the worker has compiled the model already."""

    def forward(self, chunks: Sequence[Chunk], received: HiddenStates | None = None) -> None:
        if self._is_interrupted:
            raise RuntimeError("the step was interrupted")
        if self._process.poll() is not None:
            self.close()
            self._start_worker()
        inputs: list[PoolingInput] = []
        for chunk in chunks:
            if not chunk.first_position:
                inputs.append(PoolingInput([], []))
            inputs[-1].token_ids.extend(chunk.tokens)  # type: ignore[arg-type]  # none is pending
            inputs[-1].token_types.extend([chunk.token_type] * len(chunk.tokens))
        self._sent: Floats = self._ask(inputs, GenerationError)

    def sent(self) -> Floats:
        return self._sent

    def release(self, blocks: Iterable[int], slots: Iterable[int]) -> None:
        """Does nothing, since blocks have no memory here."""

    def interrupt(self) -> None:
        self._is_interrupted = True
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()

    def _start_worker(self) -> Compiled:
        self._process, self._connection = start_child(f"{__package__}.worker.pooling")
        try:
            compiled: Compiled = self._ask(self._setup, ModelLoadError)
            require_unchanged(self._files)  # a later worker must load the same model as the first
        except BaseException:
            self.close()
            raise
        return compiled

    def _ask(self, message: object, error_type: type[Exception]) -> Any:
        try:
            self._connection.send(message)
            answer = self._connection.recv()
        except (EOFError, OSError):
            answer = Ended(f"OpenVINO's process {describe_exit(self._process)}")
        if isinstance(answer, Ended):
            self.close()
            raise error_type(answer.reason)
        return answer
