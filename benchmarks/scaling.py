#!/usr/bin/env python3
"""What ranks and replicas cost on one machine, against one process with the same cores, over HTTP and taking turns.

Each client sends 128 random tokens and reads 64. With --check, it compares logprobs and weights instead.
"""

import argparse
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from servers import TOKENMILL_SERVE, chunks_of, fetch, running

PROMPT_TOKENS, NEW_TOKENS = 128, 64
LAYOUTS = {
    "one process": [],
    "2 tensor ranks": ["--tensor-parallel-size", 2],
    "2 stages": ["--pipeline-parallel-size", 2],
    "2 replicas": ["--replicas", 2],
}


def rate(port: int, clients: int, prompt_tokens: int, new_tokens: int) -> float:
    def ask(_: int) -> int:
        body = {"prompt": random.choices(range(100, 40_000), k=prompt_tokens), "max_tokens": new_tokens}
        body |= {"temperature": 0, "ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
        usage = chunks_of(fetch(port, "/v1/completions", body)[1])[-1]["usage"]
        return int(usage["completion_tokens" if new_tokens > 1 else "prompt_tokens"])

    with ThreadPoolExecutor(clients) as pool:
        start = time.perf_counter()
        return sum(pool.map(ask, range(clients))) / (time.perf_counter() - start)


def measure(command: list[object]) -> dict[str, float]:
    with running(command) as port:
        rate(port, 4, 8, 4)  # warms up
        return {
            "prefill of 1,024": rate(port, 1, 1024, 1),
            "1 stream": rate(port, 1, 8, NEW_TOKENS),
            "16 streams": rate(port, 16, PROMPT_TOKENS, NEW_TOKENS),
        }


def check(model: str) -> None:
    from tokenmill import LLM, SamplingParams

    prompts = ["The capital of France is", "def fibonacci(n):", "Once upon a time, far away, there was a mill. " * 30]
    params = SamplingParams(temperature=0, max_tokens=32, ignore_eos=True, logprobs=5, prompt_logprobs=5)

    def run(**sizes: int) -> tuple[list, list[int]]:
        with LLM(model, kv_cache_dtype="f32", **sizes) as llm:
            results, backend = llm.generate(prompts, params), llm._model.engine.backend
            footprints = backend.footprints.values() if sizes else [backend.footprint]
        rows = [row for result in results for row in (*result.prompt_logprobs[1:], *result.outputs[0].logprobs)]
        return rows, [footprint.weight_bytes for footprint in footprints]

    expected, [whole] = run()
    for size in ("tensor_parallel_size", "pipeline_parallel_size"):
        rows, weights = run(**{size: 2})
        pairs = zip(rows, expected, strict=True)
        worst = max(abs(a[token].logprob - b[token].logprob) for a, b in pairs for token in a.keys() & b.keys())
        shares = ", ".join(f"{nbytes / whole:.1%}" for nbytes in weights)
        print(f"{size} 2: identical {rows == expected}, worst difference {worst:.1e}, weights {shares}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weight-format", default="int8")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()
    if args.check:
        return check(args.model)
    # Drafts would be right about the loops that follow random prompts.
    command = [*TOKENMILL_SERVE, args.model, "--weight-format", args.weight_format, "--no-enable-speculation"]
    rounds = [{name: measure([*command, *flags]) for name, flags in LAYOUTS.items()} for _ in range(args.rounds)]
    for name in LAYOUTS:
        for case in rounds[0][name]:
            rates = [row[name][case] for row in rounds]
            ratios = sorted(row[name][case] / row["one process"][case] for row in rounds)
            spread = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"{name:15} {case:17} {statistics.median(rates):7.1f} tokens/s, ratio {spread}")


if __name__ == "__main__":
    main()
