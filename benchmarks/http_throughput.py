#!/usr/bin/env python3
"""Tokens a second to 16 streaming clients: over HTTP, through the Python API, and from llama-server, taking turns.

Run setup.sh first. Each client sends 128 random tokens and reads 128. The time includes the prompts.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from peers import PEERS, SIZES, THREADS, gguf_of
from servers import TOKENMILL_SERVE, chunks_of, fetch, running

CLIENTS, PROMPT_TOKENS, NEW_TOKENS = 16, 128, 128


def rate(count_tokens: Callable[[list[int], int], int]) -> float:
    def run(prompt_tokens: int, new_tokens: int) -> float:
        prompts = [random.choices(range(100, 40_000), k=prompt_tokens) for _ in range(CLIENTS)]
        with ThreadPoolExecutor(CLIENTS) as pool:
            start = time.perf_counter()
            counts = list(pool.map(count_tokens, prompts, [new_tokens] * CLIENTS))
            seconds = time.perf_counter() - start
        assert counts == [new_tokens] * CLIENTS, counts
        return sum(counts) / seconds

    run(8, 4)  # warms up
    return run(PROMPT_TOKENS, NEW_TOKENS)


def over_http(command: list[object]) -> float:
    def count_tokens(prompt: list[int], wanted: int) -> int:
        body = {"prompt": prompt, "max_tokens": wanted, "temperature": 0, "ignore_eos": True, "stream": True}
        _, stream = fetch(port, "/v1/completions", body | {"stream_options": {"include_usage": True}})
        return int(chunks_of(stream)[-1]["usage"]["completion_tokens"])

    with running(command) as port:
        return rate(count_tokens)


def in_process(model: Path) -> float:
    from tokenmill import LLM, SamplingParams

    def count_tokens(prompt: list[int], wanted: int) -> int:
        params = SamplingParams(max_tokens=wanted, temperature=0, ignore_eos=True)
        return len(llm.generate({"prompt_token_ids": prompt}, params)[0].outputs[0].token_ids)

    with LLM(model, weight_format="int8", threads=THREADS, enable_speculation=False) as llm:
        return rate(count_tokens)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="360M", choices=SIZES)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    folder = PEERS / "models" / args.size
    llama = [PEERS / "build/bin/llama-server", "-m", folder / gguf_of("Q8_0"), "-t", THREADS, "-np", CLIENTS]
    contenders = {
        "tokenmill serve": lambda: over_http(
            [*TOKENMILL_SERVE, folder / "hf", "--weight-format", "int8", "--no-enable-speculation"]
        ),
        "Python API": lambda: in_process(folder / "hf"),
        "llama-server": lambda: over_http([*llama, "-c", CLIENTS * 512]),
    }
    rounds = [{name: measure() for name, measure in contenders.items()} for _ in range(args.rounds)]
    medians = {name: statistics.median(row[name] for row in rounds) for name in contenders}
    for name, median in medians.items():
        each = ", ".join(f"{row[name]:.1f}" for row in rounds)
        print(f"{name:16} {median:6.1f} tokens/s ({each}); ratio {medians['tokenmill serve'] / median:.2f}")


if __name__ == "__main__":
    main()
