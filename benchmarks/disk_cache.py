#!/usr/bin/env python3
"""Measures the prefix cache's disk tier: the first token after a restart, the cost of writing, and kills.

Run setup.sh first.
"""

import argparse
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

from peers import PEERS, SIZES
from servers import TOKENMILL_SERVE, fetch, running

KILL_CAP = 128 * 2**20


@contextmanager
def temporary_cache() -> Iterator[Path]:
    """Yields the folder of prefixes. It lies beside the models, since /tmp may be in memory."""
    with tempfile.TemporaryDirectory(dir=PEERS) as cache:
        os.environ["TOKENMILL_CACHE"] = cache
        yield Path(cache, "prefix-cache")


def random_prompt(length: int) -> list[int]:
    return random.choices(range(100, 40_000), k=length)


def complete(port: int, prompt: list[int], max_tokens: int) -> tuple[object, int]:
    """Returns the answer with its logprobs, and how many tokens were cached."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    reply = json.loads(fetch(port, "/v1/completions", body)[1])
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def drop_from_file_cache(folder: Path) -> None:
    for path in folder.glob("*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def restart(serve: list[object], args: argparse.Namespace) -> None:
    prompt, seconds, answers = random_prompt(args.tokens), [], []
    with temporary_cache() as folder:
        for _ in range(1 + args.rounds):
            with running([*serve, "--prefix-cache-disk", "10GiB"]) as port:
                drop_from_file_cache(folder)
                start = time.perf_counter()
                answer, cached = complete(port, prompt, 1)
                seconds.append(time.perf_counter() - start)
                answers.append(answer)
        size = sum(path.stat().st_size for path in folder.iterdir())
    if any(answer != answers[0] for answer in answers):
        raise SystemExit("the disk changed an answer")
    cold, warm = seconds[0], statistics.median(seconds[1:])
    print(f"cold {cold:.2f} s, from disk {warm:.2f} s ({cold / warm:.0f} times), at worst {max(seconds[1:]):.2f} s")
    print(f"{cached} tokens were cached, in {size / 1e6:.0f} MB")


def writing(model: Path, args: argparse.Namespace) -> None:
    """Two engines prefill the same long prompt beside a stream, and take turns step by step, since the machine drifts.

    The stream gets a token in each step, so it is slowed just as the prefill is.
    """
    from tokenmill import LLM, SamplingParams

    totals, turns, done = [0.0, 0.0], [threading.Semaphore(1), threading.Semaphore(0)], threading.Event()

    def wait_for_turn(side: int) -> float:
        while not (turns[side].acquire(timeout=0.1) or done.is_set()):
            pass
        return time.perf_counter()

    def generate(llm: LLM, *request: list) -> None:
        llm.generate(*request)
        done.set()

    def take_turns(side: int, llm: LLM) -> None:
        backend, started_at = llm._model.engine.backend, [0.0]
        forward = backend.forward

        def forward_in_turn(chunks: list) -> None:
            started_at[0] = started_at[0] or wait_for_turn(side)
            forward(chunks)
            totals[side] += time.perf_counter() - started_at[0]
            turns[1 - side].release()  # here, since what is copied after a step is written during the next
            started_at[0] = wait_for_turn(side)

        backend.forward = forward_in_turn

    with temporary_cache() as folder, ExitStack() as stack:
        options = {"weight_format": args.weights, "enable_speculation": False}
        engines = [stack.enter_context(LLM(model, **options, prefix_cache_disk=cap)) for cap in (0, 10 * 2**30)]
        prompts = [{"prompt_token_ids": random_prompt(length)} for length in (8, args.tokens)]
        params = [SamplingParams(max_tokens=count, ignore_eos=True) for count in (args.tokens // 255 + 2, 2)]
        threads = [threading.Thread(target=generate, args=(llm, prompts, params)) for llm in engines]
        for side, llm in enumerate(engines):
            take_turns(side, llm)
            threads[side].start()
        for thread in threads:
            thread.join()
        size = sum(path.stat().st_size for path in folder.iterdir())
    print(f"steps took {totals[0]:.2f} s, and {totals[1]:.2f} s while writing {size / 1e6:.0f} MB", end="")
    print(f" ({totals[1] / totals[0] - 1:+.1%})")


def kills(serve: list[object], args: argparse.Namespace) -> None:
    """Two servers share a folder that holds fewer prompts than they get, and each is killed at random times."""
    stems = [random_prompt(400) for _ in range(10)]
    prompts = [stem[: random.randint(280, 400)] + random_prompt(5) for stem in stems for _ in range(2)]
    counts = dict.fromkeys(["kills", "answers", "wrong", "from disk", "peak bytes"], 0)

    def live_and_die(expected: list[object]) -> None:
        while counts["kills"] < args.kills:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            command = [*serve, "--prefix-cache-disk", KILL_CAP, "--threads", 1, "--host", "127.0.0.1", "--port", port]
            with subprocess.Popen(list(map(str, command)), stderr=subprocess.DEVNULL) as process:
                killer, seen = threading.Timer(random.uniform(0.1, 4), process.kill), set()
                while process.poll() is None:
                    number = random.randrange(len(prompts))
                    with suppress(OSError, HTTPException, ValueError):
                        if not killer.ident and fetch(port, "/health")[0] == 200:
                            killer.start()
                        answer, cached = complete(port, prompts[number], 4)
                        counts["answers"] += 1
                        counts["wrong"] += answer != expected[number]
                        counts["from disk"] += cached > 0 and number // 2 not in seen
                        seen.add(number // 2)
                    time.sleep(0.02)
            counts["kills"] += 1

    with temporary_cache() as folder:
        with running(serve) as port:
            expected = [complete(port, prompt, 4)[0] for prompt in prompts]
        threads = [threading.Thread(target=live_and_die, args=[expected]) for _ in range(2)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            with suppress(FileNotFoundError):  # a file was evicted during the count
                size = sum(path.stat().st_blocks * 512 for path in folder.iterdir())
                counts["peak bytes"] = max(counts["peak bytes"], size)
            time.sleep(0.005)
    print(*(f"{name} {count}," for name, count in counts.items()), f"cap {KILL_CAP}")
    if counts["wrong"] or counts["peak bytes"] > KILL_CAP:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["restart", "writing", "kills"])
    parser.add_argument("--size", default="360M", choices=SIZES)
    parser.add_argument("--weights", default="int4", choices=["stored", "int8", "int4"])
    parser.add_argument("--tokens", type=int, default=8000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    model = PEERS / "models" / args.size / "hf"
    serve = [*TOKENMILL_SERVE, model, "--weight-format", args.weights]
    if args.measure == "writing":
        writing(model, args)
    else:
        {"restart": restart, "kills": kills}[args.measure](serve, args)


if __name__ == "__main__":
    main()
