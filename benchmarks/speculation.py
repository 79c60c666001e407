#!/usr/bin/env python3
"""Times decoding of real text with and without speculation, prompt by prompt in turns, over HTTP.

Every server starts anew for each kind of prompt, and sees each prompt once. tokenmill's answers must not change.
Run setup.sh first. To include ik_llama.cpp, set IK_LLAMA_CPP to its build folder.
"""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import chain
from typing import NamedTuple

from peers import IK_LLAMA_CPP, PEERS, SIZES, THREADS
from real_prompts import PROMPTS
from servers import TOKENMILL_SERVE, running, send

STREAMS = 16
BATCHED = f"{STREAMS} streams"


class Answer(NamedTuple):
    text: str
    tokens: int
    first_at: float
    last_at: float


def ask(port: int, prompt: str, max_tokens: int, *, to_the_end: bool) -> Answer:
    body = {"messages": [{"role": "user", "content": prompt}], "temperature": 0.7, "seed": 1, "max_tokens": max_tokens}
    body |= {"top_p": 1, "top_k": 0, "min_p": 0, "ignore_eos": to_the_end}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    pieces, times, tokens = [], [], 0
    with closing(send(port, "/v1/chat/completions", body)) as connection:
        for line in connection.getresponse():
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line[6:])
            tokens = (chunk.get("usage") or {}).get("completion_tokens", tokens)
            if any(choice["delta"].get("content") or choice.get("finish_reason") for choice in chunk["choices"]):
                pieces.append(chunk["choices"][0]["delta"].get("content") or "")
                times.append(time.perf_counter())
    return Answer("".join(pieces), tokens, times[0], times[-1])


def commands_for(args: argparse.Namespace) -> dict[str, list[object]]:
    folder = PEERS / "models" / args.size
    ours = [*TOKENMILL_SERVE, folder / "hf", "--weight-format", args.weights]
    commands = {"off": [*ours, "--no-enable-speculation"], "default": ours}
    if args.draft:
        commands["draft model"] = [*ours, "--draft-source-model", args.draft]
    builds = {"llama.cpp": (PEERS / "build", []), "ik_llama.cpp": (IK_LLAMA_CPP, ["-rtr", "-fa", "on"])}
    for name in args.peers:
        build, flags = builds[name]
        peer = [build / "bin/llama-server", "-m", folder / f"{args.weights}.gguf", "-t", THREADS, "-c", 2048, *flags]
        commands |= {name: peer, f"{name} n-gram": [*peer, "--spec-type", args.peer_method]}
    return commands


def time_kind(commands: dict[str, list[object]], batches: list[list[str]], max_tokens: int) -> dict[str, float]:
    """Returns each server's tokens a second, from when a batch has all its first tokens until it has all its last."""
    tokens, seconds = dict.fromkeys(commands, 0), dict.fromkeys(commands, 0.0)
    with ExitStack() as stack, ThreadPoolExecutor(STREAMS) as pool:
        ports = {name: stack.enter_context(running(command)) for name, command in commands.items()}
        for turn, batch in enumerate(batches):
            texts = {}
            for name in list(ports)[:: -1 if turn % 2 else 1]:
                asked = [
                    pool.submit(ask, ports[name], prompt, max_tokens, to_the_end=len(batch) > 1) for prompt in batch
                ]
                answers = [future.result() for future in asked]
                texts[name] = [answer.text for answer in answers]
                tokens[name] += sum(answer.tokens - 1 for answer in answers)
                all_started_at = max(answer.first_at for answer in answers)
                seconds[name] += max(answer.last_at for answer in answers) - all_started_at
            if any(texts[name] != texts["off"] for name in texts if "llama.cpp" not in name):
                raise SystemExit("speculation changed an answer")
    return {name: tokens[name] / seconds[name] for name in commands}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="1.7B", choices=SIZES)
    parser.add_argument("--weights", default="int4", choices=["int8", "int4"])
    parser.add_argument("--kinds", nargs="+", choices=[*PROMPTS, BATCHED], default=[*PROMPTS, BATCHED])
    parser.add_argument("--prompts", type=int, default=12, help="of each kind")
    parser.add_argument("--max-tokens", type=int, default=160)
    parser.add_argument("--draft", help="a draft model to time as well")
    parser.add_argument(
        "--peers", nargs="+", default=[], choices=["llama.cpp", "ik_llama.cpp"][: 1 + bool(IK_LLAMA_CPP)]
    )
    parser.add_argument("--peer-method", default="ngram-simple", help="the peers' --spec-type")
    args = parser.parse_args()
    for kind in args.kinds:
        commands = commands_for(args)
        if kind == BATCHED:
            short = list(chain(*zip(PROMPTS["code"], PROMPTS["chat"], strict=True)))
            batches = [short[:STREAMS], [f"Be thorough. {prompt}" for prompt in short[-STREAMS:]]]
            commands = {name: command for name, command in commands.items() if "llama.cpp" not in name}
        else:
            batches = [[prompt] for prompt in PROMPTS[kind][: args.prompts]]
        rates = time_kind(commands, batches, args.max_tokens)
        print(
            f"{kind:10}",
            *(f"| {name} {rate:.1f} ({rate / rates['off']:.2f})" for name, rate in rates.items()),
            flush=True,
        )


if __name__ == "__main__":
    main()
