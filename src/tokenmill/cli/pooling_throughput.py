"""Measures how fast an engine embeds or scores random inputs."""

import random
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from tokenmill.api.inputs import Prepared
from tokenmill.api.submission import BlockingSubmission
from tokenmill.engine.protocol import Engine
from tokenmill.engine.request import PoolingParams, Request
from tokenmill.errors import InvalidInputError

_MIN_RUNS, _MIN_SECONDS = 3, 1


@dataclass(frozen=True)
class Measurement:
    concurrency: int
    inputs_per_second: float
    tokens_per_second: float
    batch_seconds: float  # the median over the runs


def measure(engine: Engine, count: int, length: int) -> Measurement:
    """Times batches of `count` inputs, each of `length` tokens."""
    limits = engine.limits
    if length > limits.max_prompt_tokens:
        raise InvalidInputError("prompt_tokens", f"is over the model's {limits.max_prompt_tokens}", "lower it")
    times: list[float] = []
    while len(times) < _MIN_RUNS or sum(times) < _MIN_SECONDS:
        inputs = [random.choices(range(limits.vocab_size), k=length) for _ in range(count)]
        prepared = [Prepared(None, Request.to_pool(ids, PoolingParams())) for ids in inputs]
        start = time.perf_counter()
        with BlockingSubmission(engine, prepared) as updates:
            list(updates)
        times.append(time.perf_counter() - start)
    seconds = statistics.median(times)
    return Measurement(count, count / seconds, count * length / seconds, seconds)


def format_table(rows: Sequence[Measurement]) -> str:
    lines = [
        f"{row.concurrency:6}  {row.inputs_per_second:8.1f}  {row.tokens_per_second:8.0f}  {row.batch_seconds:8.4f} s"
        for row in rows
    ]
    return "\n".join(["inputs  inputs/s     tok/s  batch time", *lines])
