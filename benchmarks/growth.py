#!/usr/bin/env python3
"""Measures how time and memory grow from each load's usual size to ten times that.

Each size has a process and a cache folder of its own. Its memory is what it added to the resident size, at its peak.
Run `setup.sh 135M granite-4.0-h-1b` first.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from peers import PEERS

from tokenmill import LLM, SamplingParams
from tokenmill.checkpoint.local.catalog import read_catalog
from tokenmill.options import Options
from tokenmill.server.markdown.tree import render

MODEL = PEERS / "models/135M/hf"
PASSAGE = "The mill grinds the grain that the farmers bring, and the river turns its wheel. " * 3
MARKDOWN = (
    f"## A step\n\n{PASSAGE}So \\(a^2 + b^2 = c^2\\).\n\n- **one**\n- `two`\n\n```python\nprint(sum(range(9)))\n```\n\n"
)

Work = Callable[[], object]


def load(model: Path | str = MODEL, **options: object) -> LLM:
    llm = LLM(model, **{"weight_format": "int8", "enable_speculation": False} | options)
    llm.generate("Warming up", greedy(8))
    return llm


def greedy(count: int, **settings: object) -> SamplingParams:
    return SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, **settings)


def prompts(count: int, length: int) -> list[dict[str, list[int]]]:
    return [{"prompt_token_ids": random.choices(range(100, 40_000), k=length)} for _ in range(count)]


def after_a_cached_prompt(length: int, params: SamplingParams, **options: object) -> Work:
    llm, prompt = load(**options), prompts(1, length)
    llm.generate(prompt, greedy(1))
    return partial(llm.generate, prompt, params)


def from_disk(length: int) -> Work:
    prompt = prompts(1, length)
    with load(prefix_cache_disk=2**30) as llm:
        llm.generate(prompt, greedy(1))
    return partial(load(prefix_cache_disk=2**30).generate, prompt, greedy(1))


def hybrid(length: int) -> Work:
    llm = load(PEERS / "models/granite-4.0-h-1b/int4.gguf", weight_format="stored")
    return partial(llm.generate, prompts(1, length), greedy(1))


def bad_words(count: int) -> Work:
    return after_a_cached_prompt(32, greedy(64, bad_words=[f"word{number}" for number in range(count)]))


def embed(count: int) -> Work:
    return partial(LLM("sentence-transformers/all-MiniLM-L6-v2").embed, [PASSAGE] * count)


def rerank(count: int) -> Work:
    return partial(LLM("cross-encoder/ms-marco-MiniLM-L6-v2").score, "What turns the wheel?", [PASSAGE] * count)


def list_models(count: int) -> Work:
    folder = Path(os.environ["TOKENMILL_CACHE"])
    for number in range(count):
        (folder / f"model-{number}").mkdir()
        for file in MODEL.glob("[!.]*"):
            (folder / f"model-{number}" / file.name).symlink_to(file)
    return partial(read_catalog, Options(models_dir=folder))


def markdown(count: int) -> Work:
    render(MARKDOWN, is_unfinished=False)
    return partial(render, MARKDOWN * count, is_unfinished=False)


# Each load has its usual size, and a function that prepares the work for a size.
LOADS: dict[str, tuple[int, Callable[[int], Work]]] = {
    "prompt": (800, lambda length: partial(load().generate, prompts(1, length), greedy(1))),
    "streams": (16, lambda count: partial(load().generate, prompts(count, 32), greedy(64))),
    "queue": (400, lambda count: partial(load(max_num_seqs=16).generate, prompts(count, 8), greedy(2))),
    "hybrid": (200, hybrid),
    "disk": (800, from_disk),
    "drafts": (800, partial(after_a_cached_prompt, params=greedy(64), enable_speculation=True)),
    "dry": (800, partial(after_a_cached_prompt, params=greedy(64, dry_multiplier=0.8, dry_penalty_last_n=-1))),
    "bad_words": (100, bad_words),
    "embed": (100, embed),
    "rerank": (100, rerank),
    "models": (100, list_models),
    "markdown": (50, markdown),
}


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(work: Work) -> tuple[float, int]:
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before, start = resident("VmRSS"), time.perf_counter()
    work()
    return time.perf_counter() - start, resident("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=LOADS, default=list(LOADS))
    parser.add_argument("--child", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(LOADS[args.loads[0]][1](args.child))))
        return
    for name in args.loads:
        for size in (LOADS[name][0], 10 * LOADS[name][0]):
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, __file__, "--loads", name, "--child", str(size)]
                output = subprocess.check_output(command, env=os.environ | {"TOKENMILL_CACHE": cache})
            seconds, added = json.loads(output)
            print(f"{name:10} {size:5} {seconds:6.2f} s {added / 1e6:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
