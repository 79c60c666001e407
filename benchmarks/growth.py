#!/usr/bin/env python3
"""How time and memory grow at ten times the usual prompt length, stream count and queue depth.

Each case has a process of its own. Its memory is what it added to the resident size, at its peak.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

# Requests, tokens in each prompt, tokens in each answer, and sequences that run at once.
CASES = {
    "800 prompt tokens": (1, 800, 1, 256),
    "8,000 prompt tokens": (1, 8000, 1, 256),
    "16 streams": (16, 32, 64, 256),
    "160 streams": (160, 32, 64, 256),
    "400 queued requests": (400, 8, 2, 16),
    "4,000 queued requests": (4000, 8, 2, 16),
}


def resident(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


def measure(model: str, requests: int, prompt_tokens: int, new_tokens: int, at_once: int) -> tuple[float, int]:
    from tokenmill import LLM, SamplingParams

    prompts = [{"prompt_token_ids": random.choices(range(100, 40_000), k=prompt_tokens)} for _ in range(requests)]
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    with LLM(model, weight_format="int8", max_num_seqs=at_once, enable_speculation=False) as llm:
        llm.generate("Warming up", params)
        Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
        before, start = resident("VmRSS"), time.perf_counter()
        llm.generate(prompts, params)
        return time.perf_counter() - start, resident("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--child", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.child:
        print(json.dumps(measure(args.model, *args.child)))
        return
    for name, case in CASES.items():
        command = [sys.executable, __file__, args.model, "--child", json.dumps(case)]
        seconds, added = json.loads(subprocess.check_output(command))
        print(f"{name:22} {seconds:6.2f} s {added / 1e6:6.0f} MB")


if __name__ == "__main__":
    main()
