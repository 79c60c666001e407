"""Measures an engine's throughput and latency on random prompts."""

import random
import statistics
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from queue import SimpleQueue

from tokenmill.engine.events import ChoiceUpdate
from tokenmill.engine.local_engine import LocalEngine
from tokenmill.engine.request import Adapter, Request
from tokenmill.errors import GenerationError, InvalidInputError
from tokenmill.sampling_params import SamplingParams


@dataclass(frozen=True)
class Measurement:
    concurrency: int
    prefill_tokens_per_second: float
    decode_tokens_per_second: float
    first_token_seconds: float  # the median over the streams, which all arrive at once
    bytes_per_second: float  # decoding must read this much


def measure(
    engine: LocalEngine,
    streams: int,
    prompt_tokens: int,
    new_tokens: int,
    adapters: Sequence[Adapter] = (),
) -> Measurement:
    """Times prefill and decoding with this many concurrent streams, which use the adapters in turn."""
    limits, footprint = engine.limits, engine.backend.footprint
    if prompt_tokens + new_tokens > limits.max_model_len or prompt_tokens > limits.max_prompt_tokens:
        cause = f"and --max-tokens do not fit the context of {limits.max_model_len}"
        raise InvalidInputError("prompt_tokens", cause, "lower them")
    prompts = [random.choices(range(limits.vocab_size), k=prompt_tokens) for _ in range(streams)]
    first_tokens = [times[0] for times in _token_times(engine, prompts, 1, adapters)]

    # Decoding is timed from when every stream has started until the first one ends.
    times = _token_times(engine, prompts, new_tokens, adapters)
    first_end = min(stream[-1] for stream in times)
    steps = [moment for moment in max(times, key=lambda stream: stream[0]) if moment <= first_end]
    if len(set(steps)) < 2:
        fix = "raise --max-tokens, --max-num-seqs or --kv-cache-memory"
        raise InvalidInputError("concurrency", f"of {streams} never ran at once", fix)
    steps_per_second = (len(steps) - 1) / (steps[-1] - steps[0])
    kv_bytes = footprint.blocks_for(prompt_tokens + new_tokens // 2, 1) * footprint.block_bytes
    step_bytes = footprint.weight_bytes_per_step + streams * (kv_bytes + 2 * footprint.state_bytes)
    return Measurement(
        concurrency=streams,
        prefill_tokens_per_second=streams * prompt_tokens / max(first_tokens),
        decode_tokens_per_second=streams * steps_per_second,
        first_token_seconds=statistics.median(first_tokens),
        bytes_per_second=steps_per_second * step_bytes,
    )


def format_table(rows: Sequence[Measurement], bandwidth: float) -> str:
    lines = [
        f"{row.concurrency:7}  {row.prefill_tokens_per_second:13.1f}  {row.decode_tokens_per_second:12.1f}  "
        f"{row.first_token_seconds:9.3f} s  {row.bytes_per_second / bandwidth:14.0%}"
        for row in rows
    ]
    return "\n".join(["streams  prefill tok/s  decode tok/s  first token  bandwidth used", *lines])


def _token_times(
    engine: LocalEngine, prompts: list[list[int]], count: int, adapters: Sequence[Adapter]
) -> list[list[float]]:
    """Returns for each prompt the seconds from the start at which its tokens arrived."""
    params = SamplingParams(temperature=0, max_tokens=count)
    requests = [
        Request(uuid.uuid4().hex, prompt, params, frozenset(), streamed=True, adapter=adapter)
        for prompt, adapter in zip(prompts, cycle(adapters or [None]))
    ]
    times: dict[str, list[float]] = {request.id: [] for request in requests}
    endings: SimpleQueue[ChoiceUpdate | GenerationError] = SimpleQueue()

    def deliver(update: ChoiceUpdate | GenerationError) -> None:
        if isinstance(update, ChoiceUpdate):
            times[update.request_id].extend([time.perf_counter() - start] * len(update.token_ids))
        if not isinstance(update, ChoiceUpdate) or update.finish:
            endings.put(update)

    start = time.perf_counter()
    engine.submit(requests, deliver)
    for _ in requests:
        if isinstance(ending := endings.get(), GenerationError):
            raise ending
    return list(times.values())
