"""Measure prefill and decode speed, time to first token and memory, on random prompts."""

import json
from collections.abc import Sequence
from dataclasses import asdict

from tokenmill import validation
from tokenmill.cli import flags
from tokenmill.cli.reporting import report_failure
from tokenmill.errors import InvalidInputError
from tokenmill.resources import format_bytes, peak_memory


def main(arguments: Sequence[str]) -> None:
    parser = flags.Parser("bench", "MODEL [flags]", __doc__)
    add = parser.add_argument
    add("--concurrency", type=numbers, default=[1, 4, 16], metavar="N,...", help="streams at once (default: 1,4,16)")
    add("--prompt-tokens", type=int, default=128, metavar="N", help="in each prompt (default: 128)")
    add("--max-tokens", type=int, default=64, metavar="N", help="generated for each prompt (default: 64)")
    add("--json", action="store_true", help="print one JSON object in place of the table")
    parser.set_defaults(enable_speculation=False)  # it would be right about the loops that follow random prompts
    args = parser.parse(arguments)

    with report_failure("benchmark"):
        validation.integer("prompt_tokens", args.prompt_tokens, 1)
        validation.integer("max_tokens", args.max_tokens, 3)
        for streams in args.concurrency:
            validation.integer("concurrency", streams, 1, 4096)
        with flags.load_model(args) as llm:
            from tokenmill.cli.throughput import measure, print_table
            from tokenmill.engine.local_engine import LocalEngine
            from tokenmill.engine.parallel.backend import ParallelBackend

            if not isinstance(engine := llm._model.engine, LocalEngine):
                raise InvalidInputError("model", "is OpenVINO IR, which bench cannot time", "give safetensors or GGUF")
            measure(engine, 1, min(args.prompt_tokens, 32), 2)  # warms up
            adapters = list(llm._model.adapters.values())
            # A shared machine's bandwidth drifts, so the limit is the best of the readings around the runs.
            rows, bandwidth = [], engine.backend.measure_bandwidth()
            for streams in args.concurrency:
                rows.append(measure(engine, streams, args.prompt_tokens, args.max_tokens, adapters))
                bandwidth = max(bandwidth, engine.backend.measure_bandwidth())
            setup = engine.backend.describe()
            peak = peak_memory() + (engine.backend.peak_memory() if isinstance(engine.backend, ParallelBackend) else 0)

    if args.json:
        report = {"model": args.model, "setup": setup, "prompt_tokens": args.prompt_tokens}
        report |= {"max_tokens": args.max_tokens, "peak_memory_bytes": peak, "bandwidth_bytes_per_second": bandwidth}
        results = [asdict(row) | {"bandwidth_share": row.bytes_per_second / bandwidth} for row in rows]
        print(json.dumps(report | {"results": results}, indent=2))
    else:
        print_table(rows, bandwidth)
        print(f"\npeak memory {format_bytes(peak)}, memory bandwidth {bandwidth / 1e9:.1f} GB/s")


def numbers(text: str) -> list[int]:
    return [int(word) for word in text.replace(",", " ").split() or [text]]
