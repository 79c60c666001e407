#!/usr/bin/env python3
"""What surrounds the kernels: start-up time beside llama-server's, peak memory, and Python's share of a step.

Run setup.sh first.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from peers import PEERS, SIZES, THREADS, source_of
from real_prompts import PROMPTS
from servers import fetch, running

PROMPT = "The capital of France is"


def start_tokenmill(model: Path, weight_format: str, cache: str) -> tuple[float, int]:
    """Seconds to the first token, and the peak resident bytes."""
    command = [sys.executable, "-m", "tokenmill", "run", model, "--weight-format", weight_format]
    command += ["--prompt", PROMPT, "--stream", "--threads", str(THREADS)]
    start = time.perf_counter()
    environment = os.environ | {"TOKENMILL_CACHE": cache}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=environment) as process:
        if not process.stdout.read(1):
            raise SystemExit(f"tokenmill could not run {model}")
        seconds = time.perf_counter() - start
        return seconds, os.wait4(process.pid, 0)[2].ru_maxrss * 1024


def start_llama_server(model: Path) -> float:
    start = time.perf_counter()
    with running([PEERS / "build/bin/llama-server", "-m", model, "-t", THREADS]) as port:
        fetch(port, "/completion", {"prompt": PROMPT, "n_predict": 1})
        return time.perf_counter() - start


def python_share(model: Path, weight_format: str, streams: int) -> float:
    """The share of decoding that is spent outside the forward pass and the sampler."""
    from tokenmill import LLM, SamplingParams

    calls: list[tuple[float, float]] = []

    def timed(call: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def wrapper(argument: Any) -> Any:
            start = time.perf_counter()
            result = call(argument)
            calls.append((start, time.perf_counter()))
            return result

        return wrapper

    with LLM(model, weight_format=weight_format, threads=THREADS) as llm:
        backend = llm._model.engine.backend
        backend.forward, backend.sample = timed(backend.forward), timed(backend.sample)
        prompts = list(islice(cycle(PROMPTS["code"]), streams))
        llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95, max_tokens=128, ignore_eos=True))
    decoding = calls[2:]
    return 1 - sum(end - start for start, end in decoding) / (decoding[-1][1] - decoding[0][0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="360M", choices=SIZES)
    folder = PEERS / "models" / parser.parse_args().size
    for weights, gguf in (("int8", "Q8_0"), ("int4", "Q4_0"), ("Q8_0", "Q8_0"), ("Q4_0", "Q4_0")):
        source, weight_format = source_of(weights)
        with tempfile.TemporaryDirectory() as cache:
            first, first_peak = start_tokenmill(folder / source, weight_format, cache)
            packed = sum(path.stat().st_size for path in Path(cache).rglob("*.bin"))
            ours, theirs = [], []
            for _ in range(5):
                ours.append(start_tokenmill(folder / source, weight_format, cache))
                theirs.append(start_llama_server(folder / source_of(gguf)[0]))
        warm, warm_peak = map(statistics.median, zip(*ours, strict=True))
        print(
            f"{weights}: first start {first:.2f} s, warm {warm:.2f} s, llama-server {statistics.median(theirs):.2f} s; "
            f"packed {packed / 1e6:.0f} MB, peak {first_peak / 1e6:.0f} MB first and {warm_peak / 1e6:.0f} MB warm"
        )
    # Last, since a child's peak memory starts from its parent's.
    for weights in ("int8", "int4"):
        one, many = (python_share(folder / "hf", weights, streams) for streams in (1, 64))
        print(f"{weights}: Python takes {one:.1%} of a step at 1 stream, and {many:.1%} at 64")


if __name__ == "__main__":
    main()
