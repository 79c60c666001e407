"""Measure a model's speed, latency and memory, on random prompts."""

import argparse
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, cast

from tokenmill import validation
from tokenmill.api.llm import LLM
from tokenmill.cli import flags
from tokenmill.cli.reporting import report_failure
from tokenmill.errors import InvalidInputError
from tokenmill.resources import format_bytes, peak_memory

if TYPE_CHECKING:
    from tokenmill.backends.backend import Backend
    from tokenmill.engine.local_engine import LocalEngine

_MAX_TOKENS = 64


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser("bench", "MODEL [flags]", __doc__)
    add = parser.add_argument
    add("--concurrency", type=numbers, default=[1, 4, 16], metavar="N,...", help="streams at once (default: 1,4,16)")
    add("--prompt-tokens", type=int, default=128, metavar="N", help="in each prompt (default: 128)")
    add("--max-tokens", type=int, metavar="N", help="generated for each prompt (default: 64)")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    parser.set_defaults(enable_speculation=False)  # it would be right about the loops that follow random prompts
    args = parser.parse(arguments)

    with report_failure("benchmark"):
        validation.integer("prompt_tokens", args.prompt_tokens, 1)
        if args.max_tokens is not None:
            validation.integer("max_tokens", args.max_tokens, 3)
        for streams in args.concurrency:
            validation.integer("concurrency", streams, 1, 4096)
        with flags.load_model(args) as llm:
            from tokenmill.engine.local_engine import LocalEngine

            if not isinstance(engine := llm._model.engine, LocalEngine):
                raise InvalidInputError("model", "is OpenVINO IR, which bench cannot time", "give safetensors or GGUF")
            report, table = (_bench_generation if llm._model.task == "generate" else _bench_pooling)(llm, engine, args)
            report = {
                "model": args.model,
                "setup": engine.backend.describe(),
                "prompt_tokens": args.prompt_tokens,
            } | report
    print(json.dumps(report, indent=2) if args.json else table)


def _bench_generation(llm: LLM, engine: "LocalEngine", args: argparse.Namespace) -> tuple[dict[str, object], str]:
    """Returns the results as JSON's values, and as a table."""
    from tokenmill.cli.throughput import format_table, measure
    from tokenmill.engine.parallel.backend import ParallelBackend

    backend, max_tokens = cast("Backend", engine.backend), args.max_tokens or _MAX_TOKENS
    measure(engine, 1, min(args.prompt_tokens, 32), 2)  # warms up
    adapters = list(llm._model.adapters.values())
    # A shared machine's bandwidth drifts, so the limit is the best of the readings around the runs.
    rows, bandwidth = [], backend.measure_bandwidth()
    for streams in args.concurrency:
        rows.append(measure(engine, streams, args.prompt_tokens, max_tokens, adapters))
        bandwidth = max(bandwidth, backend.measure_bandwidth())
    peak = peak_memory() + (backend.peak_memory() if isinstance(backend, ParallelBackend) else 0)
    results = [asdict(row) | {"bandwidth_share": row.bytes_per_second / bandwidth} for row in rows]
    report = {
        "max_tokens": max_tokens,
        "peak_memory_bytes": peak,
        "bandwidth_bytes_per_second": bandwidth,
        "results": results,
    }
    summary = f"peak memory {format_bytes(peak)}, memory bandwidth {bandwidth / 1e9:.1f} GB/s"
    return report, f"{format_table(rows, bandwidth)}\n\n{summary}"


def _bench_pooling(llm: LLM, engine: "LocalEngine", args: argparse.Namespace) -> tuple[dict[str, object], str]:
    from tokenmill.cli.pooling_throughput import format_table, measure

    if args.max_tokens is not None:
        raise InvalidInputError("max_tokens", "is for a model that generates", "leave it out")
    rows = [measure(engine, count, args.prompt_tokens) for count in args.concurrency]
    report = {"task": llm._model.task, "peak_memory_bytes": peak_memory(), "results": [asdict(row) for row in rows]}
    return report, f"{format_table(rows)}\n\npeak memory {format_bytes(peak_memory())}"


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.replace(",", " ").split() or [text]]
