#!/usr/bin/env python3
"""Puts a server under two kinds of load, and exits with 1 if a check fails.

mixed: many clients and a KV cache small enough to preempt. A fifth of them leave, and a tenth send malformed requests.
greedy: the costliest legal requests beside a small one. Cap this server's memory with --launcher.
"""

import argparse
import json
import random
import re
import resource
import shlex
import statistics
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import Any, NamedTuple

from greedy_clients import crowd
from servers import TOKENMILL_SERVE, chunks_of, fetch, running, send

WORDS = ["the", "sea", "lamp", "keeper", "climbs", "stairs", "storm", "night", "Grüße", "🦦", "42", "and", "why", "."]
BAD_FIELDS = [{"n": 0}, {"seed": 10**30}, {"top_p": "high"}, {"logit_bias": {"-1": 1}}, {"stop": [5]}, {"model": "x"}]
BAD_BODIES = [b"{", b"[]", b"\xff\xfe\xfd", b"[" * 10_000, json.dumps({"prompt": "word " * 50_000}).encode()]
MEMORY_SLACK = 1.05


class Job(NamedTuple):
    path: str
    body: dict[str, Any]


def make_job(rng: random.Random) -> Job:
    opening = " ".join(random.Random(rng.randrange(4)).choices(WORDS, k=24))  # a few prefixes are shared
    text = f"{opening} {' '.join(rng.choices(WORDS, k=rng.randint(1, 30)))}"
    body = {"max_tokens": rng.randint(1, 48), "temperature": rng.choice([0, 0.8, 1.2]), "seed": rng.getrandbits(32)}
    body |= rng.choice([{}, {"n": 2}, {"top_p": 0.9, "frequency_penalty": 0.5}, {"stop": ["."]}, {"ignore_eos": True}])
    if rng.random() < 0.5:
        return Job("/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}], "logprobs": True})
    return Job("/v1/completions", body | {"prompt": text, "logprobs": 1, "echo": rng.random() < 0.2})


def ask(port: int, job: Job, stream: bool) -> dict[int, list[Any]] | str:
    """Each choice's text, logprobs and ending, or what went wrong."""
    status, text = fetch(port, job.path, job.body | {"stream": stream})
    chunks = chunks_of(text) if stream else [json.loads(text)]
    if status != 200 or any("error" in chunk for chunk in chunks):
        return f"status {status}: {text[-200:]}"
    answers: dict[int, list[Any]] = defaultdict(lambda: ["", [], None])
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        answer, logprobs = answers[choice["index"]], choice["logprobs"] or {}
        answer[0] += choice["text"] if "text" in choice else (choice.get("delta") or choice["message"])["content"]
        answer[1] += logprobs.get("content") or logprobs.get("token_logprobs") or []
        answer[2] = choice["finish_reason"]
    return dict(answers)


def act(port: int, jobs: list[Job], solo: list[Any], seed: int) -> str:
    """One request, and its outcome."""
    rng = random.Random(seed)
    number, stream, kind = rng.randrange(len(jobs)), rng.random() < 0.5, rng.random()
    job = jobs[number]
    if kind < 0.1:
        status, _ = fetch(port, job.path, rng.choice([*BAD_BODIES, *(job.body | bad for bad in BAD_FIELDS)]))
        return "refused" if 400 <= status < 500 else f"FAULT: status {status} for a malformed request"
    if kind < 0.3:
        endless = {"stream": stream, "max_tokens": 300, "ignore_eos": True, "stop": None}
        with closing(send(port, job.path, job.body | endless)) as connection:
            if stream and rng.random() < 0.5:  # as the answer starts
                with connection.getresponse() as response:
                    while (line := response.readline()) and not line.startswith((b"data", b"{")):
                        pass
                    return "left" if response.status == 200 else f"FAULT: status {response.status}"
            time.sleep(rng.random() * 0.2)
        return "left"
    answer = ask(port, job, stream)
    if isinstance(answer, str):
        return f"FAULT: {answer}"
    return "same as alone" if answer == solo[number] else "FAULT: an answer differs from its solo run"


def metric(port: int, pattern: str) -> float:
    return sum(map(float, re.findall(rf"^{pattern}\S* (\S+)$", fetch(port, "/metrics")[1], re.MULTILINE)))


def blocks_settle(port: int) -> bool:
    deadline = time.monotonic() + 10
    while metric(port, "vllm:(?:kv_cache_usage_perc|num_requests_)") and time.monotonic() < deadline:
        time.sleep(0.05)
    return time.monotonic() < deadline


def soak_mixed(args: argparse.Namespace) -> dict[str, bool]:
    jobs = [make_job(random.Random(seed)) for seed in range(args.distinct)]
    flags = ["--weight-format", "int8", "--kv-cache-tokens", 1024, "--served-model-name", "soak"]

    with running([*TOKENMILL_SERVE, args.model, *flags]) as port, ThreadPoolExecutor(args.clients) as pool:
        solo = [ask(port, job, stream=False) for job in jobs]
        outcomes: Counter[str] = Counter()
        memory = []
        for done, outcome in enumerate(pool.map(lambda seed: act(port, jobs, solo, seed), range(args.requests)), 1):
            outcomes[outcome] += 1
            if done % (args.requests // 4) == 0:
                memory.append(metric(port, "process_resident_memory_bytes") / 1e6)
        preemptions = metric(port, "vllm:num_preemptions_total")
        checks = {
            "every request ended as it should": not any(outcome.startswith("FAULT") for outcome in outcomes),
            "no 5xx": not metric(port, r'tokenmill:http_responses_total\S*status="5'),
            "no block or request is left": blocks_settle(port),
            "memory is flat": memory[-1] <= memory[0] * MEMORY_SLACK,
            "the cache was small enough to preempt": preemptions > 0,
        }
    print(*(f"{count} {outcome}" for outcome, count in outcomes.most_common()), sep=", ")
    print(f"{preemptions:.0f} preemptions; memory after each quarter:", *(f"{size:.0f}" for size in memory), "MB")
    return checks


def soak_greedy(args: argparse.Namespace) -> dict[str, bool]:
    with running([*shlex.split(args.launcher), *TOKENMILL_SERVE, args.vision_model, "--weight-format", "int8"]) as port:
        seen = crowd(port, args.seconds)
        checks = {
            "the server survives": fetch(port, "/health")[0] == 200,
            "no 5xx beside greedy clients": not metric(port, r'tokenmill:http_responses_total\S*status="5'),
            "the small client and /health are always served": set(seen.small_statuses) == {200},
            "/health answers within 1 s": max(seen.health) < 1,
            "a small request's first token comes within ten full steps": max(seen.first_tokens) < 10 * seen.full_step,
            "no greedy request is left": blocks_settle(port),
        }
        preemptions = metric(port, "vllm:num_preemptions_total")
    print(*(f"{count} x {outcome}" for outcome, count in sorted(seen.greedy_outcomes.items())), sep="; ")
    for name, times in (("/health", seen.health), ("first token", seen.first_tokens)):
        print(f"{name}: median {statistics.median(times):.3f} s, worst {max(times):.3f} s, of {len(times)}")
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"a full step, alone: {seen.full_step:.3f} s; {preemptions:.0f} preemptions; peak memory {peak:.2f} GiB")
    return checks


def main() -> None:
    loads = {"mixed": soak_mixed, "greedy": soak_greedy}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=loads)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the mixed load")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--distinct", type=int, default=150, help="different requests, each first run alone")
    parser.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="for the greedy load")
    parser.add_argument("--seconds", type=float, default=180, help="of the greedy load")
    parser.add_argument("--launcher", default="", help="such as 'systemd-run --user --scope -p MemoryMax=3G'")
    args = parser.parse_args()
    checks: dict[str, bool] = {}
    for name in [args.only] if args.only else loads:
        checks |= loads[name](args)
    for check, passed in checks.items():
        print("ok    " if passed else "FAILED", check)
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
