#!/usr/bin/env python3
"""Times the first token for an image, in turns with transformers, and what the image costs another stream."""

import argparse
import statistics
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise

import numpy as np
import torch
import transformers
from PIL import Image

from tokenmill import LLM, SamplingParams

ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


def asking(text: str, seed: int) -> list[dict]:
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (12, 16, 3), np.uint8)).resize((1024, 768))
    return [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": text}]}]


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def with_transformers(name: str, dtype: torch.dtype) -> Callable[[list[dict]], object]:
    processor = transformers.AutoProcessor.from_pretrained(name)
    model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).eval()

    def ask(messages: list[dict]) -> object:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        inputs = processor.apply_chat_template(messages, **options).to(dtype)
        return model.generate(**inputs, max_new_tokens=1, do_sample=False)

    return ask


def longest_pause(llm: LLM) -> float:
    """Returns the longest gap between a stream's tokens while a new image is encoded and prefilled."""
    asker = threading.Thread(target=llm.chat, args=(asking("What is this?", 99), ONE_TOKEN))
    arrivals = []
    asker.start()
    for _ in llm.stream("Once upon a time", SamplingParams(ignore_eos=True)):
        arrivals.append(time.perf_counter())
        if not asker.is_alive():
            break
    return max(later - earlier for earlier, later in pairwise(arrivals))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    engines = {name: LLM(args.model, weight_format=name, device="cpu") for name in ("stored", "int8")}
    askers = {f"tokenmill {name}": partial(llm.chat, sampling_params=ONE_TOKEN) for name, llm in engines.items()}
    for dtype in (torch.float32, torch.bfloat16):
        askers[f"transformers {dtype}"] = with_transformers(args.model, dtype)
    times = {name: [] for name in askers}
    for seed in range(args.rounds):
        for name, ask in askers.items():
            times[name].append(seconds(partial(ask, asking("What is this?", seed))))
    for name, durations in times.items():
        print(f"{name}: {statistics.median(durations):.2f} s ({min(durations):.2f} to {max(durations):.2f})")
    for name, llm in engines.items():
        again = seconds(partial(llm.chat, asking("What colour is it?", 0), ONE_TOKEN))
        print(f"tokenmill {name}: a second question {again:.2f} s; longest pause {longest_pause(llm):.2f} s")


if __name__ == "__main__":
    main()
