#!/usr/bin/env python3
"""Times a forward pass of one to eight consecutive tokens, which is what a step with drafts costs.

The row counts and the weight formats take turns. Run setup.sh first.
"""

import argparse
import statistics
import time
from collections import defaultdict

from peers import PEERS, SIZES, THREADS, source_of

from tokenmill.backends.backend import Chunk
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.models.building import build_model
from tokenmill.options import Options

CONTEXT, MAX_LENGTH = 128, 256
ROWS = (1, 2, 3, 4, 6, 8)


def forward_seconds(backend: CpuBackend, start: int, rows: int) -> float:
    blocks = list(range(MAX_LENGTH // backend.footprint.block_size))
    chunk = Chunk(list(range(100, 100 + rows)), start, rows, [blocks])
    begin = time.perf_counter()
    backend.forward([chunk])
    return time.perf_counter() - begin


def load(size: str, weights: str) -> CpuBackend:
    source, weight_format = source_of(weights)
    model = build_model(open_checkpoint(PEERS / "models" / size / source))
    backend = CpuBackend(model, Options(threads=THREADS, weight_format=weight_format))
    backend.load(MAX_LENGTH // backend.footprint.block_size, 0, MAX_LENGTH, MAX_LENGTH)
    forward_seconds(backend, 0, CONTEXT)
    return backend


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1.7B", choices=SIZES)
    parser.add_argument("--weights", nargs="+", default=["int4", "int8"], help="as in compare.py")
    parser.add_argument("--rounds", type=int, default=30)
    args = parser.parse_args()
    backends = {weights: load(args.size, weights) for weights in args.weights}
    seconds = defaultdict(list)
    for _ in range(args.rounds):
        for weights, backend in backends.items():
            for rows in ROWS:
                seconds[weights, rows].append(forward_seconds(backend, CONTEXT, rows))
    print(f"{'rows':8}", *(f"{rows:6}" for rows in ROWS))
    for weights, backend in backends.items():
        medians = [statistics.median(seconds[weights, rows]) for rows in ROWS]
        rate = backend.footprint.weight_bytes / medians[0] / 1e9
        print(f"{weights:8}", *(f"{1000 * median:6.1f}" for median in medians), f"ms; one row reads {rate:.0f} GB/s")


if __name__ == "__main__":
    main()
