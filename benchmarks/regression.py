#!/usr/bin/env python3
"""Times this tokenmill against another install of it, on the cases of compare.py.

A shared machine's speed drifts within seconds. So both stay loaded, and take turns with pieces of work that last about
a second or less. Run setup.sh first.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from contextlib import ExitStack

from compare import CASES, load_tokenmill
from peers import PEERS, SIZES

PIECE_TOKENS = 256


def serve(size: str, weights: str) -> None:
    """Answers each line of prompts and a count with the seconds that it took to generate that many tokens."""
    generate = load_tokenmill(PEERS / "models" / size, weights)
    generate([list(range(100, 400))], 8)
    for line in sys.stdin:
        prompts, count = json.loads(line)
        start = time.perf_counter()
        generate(prompts, count)
        print(time.perf_counter() - start, flush=True)


def in_turns(sides: list[subprocess.Popen[str]], pieces: list[tuple[list[list[int]], int]]) -> list[float]:
    totals = [0.0] * len(sides)
    for turn, piece in enumerate(pieces):
        for index, side in list(enumerate(sides))[:: -1 if turn % 2 else 1]:
            print(json.dumps(piece), file=side.stdin, flush=True)
            totals[index] += float(side.stdout.readline())
    return totals


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="the Python of the other install")
    parser.add_argument("--size", default="360M", choices=SIZES)
    parser.add_argument("--weights", default="int8", help="as in compare.py")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    parser.add_argument("--turns", type=int, default=24, help="of a decode case; a short prefill gets a quarter")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        serve(args.size, args.weights)
        return

    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        commands = [[python, __file__, *sys.argv[1:], "--child"] for python in (sys.executable, args.baseline)]
        sides = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        in_turns(sides, [([[100]], 1)])  # until both have loaded
        cached: dict[tuple[int, int], list[list[int]]] = {}
        for name in args.cases:
            streams, length, phase = CASES[name]
            # One token more than whole blocks, so that a prompt that is cached costs just one step.
            ends = [*range(PIECE_TOKENS + 1, length, PIECE_TOKENS), length + 1]
            if phase == "prefill" or (streams, length) not in cached:
                repeats = max(args.turns // 4, 1) if phase == "prefill" and length <= 512 else 1
                batches = [
                    [random.choices(range(100, 40_000), k=length + 1) for _ in range(streams)] for _ in range(repeats)
                ]
                seconds = in_turns(sides, [([ids[:end] for ids in batch], 1) for batch in batches for end in ends])
                tokens, cached[streams, length] = repeats * streams * length, batches[-1]
            if phase == "decode":
                count = 16 if streams == 1 else 4
                seconds = in_turns(sides, [(cached[streams, length], count)] * args.turns)
                tokens = streams * count * args.turns
            ours, theirs = (tokens / elapsed for elapsed in seconds)
            print(f"{name:20} tokenmill {ours:7.1f}  baseline {theirs:7.1f}  ratio {ours / theirs:.2f}", flush=True)


if __name__ == "__main__":
    main()
