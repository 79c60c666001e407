#!/usr/bin/env python3
"""KL divergence from the unquantized model, and perplexity, for tokenmill's formats and llama.cpp's.

The text is half prose and half code, both from Python's own library. As in llama-perplexity, it is cut
into windows of 512 tokens, and the second half of each is scored. Run setup.sh first.
"""

import argparse
import inspect
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray
from peers import PEERS, SIZES, THREADS, gguf_of, source_of

from tokenmill.backends.backend import Chunk
from tokenmill.backends.cpu.backend import CpuBackend
from tokenmill.checkpoint.gguf.reader import read_gguf
from tokenmill.checkpoint.opening import open_checkpoint
from tokenmill.models.building import build_model
from tokenmill.options import Options
from tokenmill.text.tokenizer import Tokenizer

WINDOW = 512
NUM_SCORED = 255  # the last positions of a window that have a next token
FLOOR = -16  # llama-perplexity saves no logprob much below this, so every KL leaves those tokens out
TOPICS = ("execmodel", "assignment", "exceptions", "naming", "calls", "comparisons", "import", "specialnames")
DEFAULT_CASES = ["llama.cpp:Q8_0", "Q8_0", "int8", "int8:u8", "llama.cpp:Q4_0", "Q4_0", "int4", "int4:u8"]

Logprobs = NDArray[np.float32]


def make_text(tokenizer: Tokenizer, length: int) -> str:
    def first(text: str, count: int) -> str:
        return b"".join(map(tokenizer.token_bytes, tokenizer.encode(text)[:count])).decode(errors="ignore")

    prose = "\n".join(topics[name] for name in TOPICS)
    return first(prose, length // 2) + first(inspect.getsource(argparse), (length + WINDOW) // 2)


def run_tokenmill(model: Path, windows: list[list[int]], **options: str) -> tuple[int, Iterator[Logprobs]]:
    backend = CpuBackend(build_model(open_checkpoint(model)), Options(threads=THREADS, **options))
    length = len(windows[0])
    blocks = list(range(length // backend.footprint.block_size + 1))
    backend.load(len(blocks), 0, length, length)

    def score(ids: list[int]) -> Logprobs:
        backend.forward([Chunk(ids[:-1], 0, NUM_SCORED, [blocks])])
        shifted = backend.logits() - backend.logits().max(1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))

    return backend.footprint.weight_bytes, map(score, windows)


def run_llama_cpp(model: Path, windows: list[list[int]], text: str) -> tuple[int, Iterator[Logprobs]]:
    with tempfile.TemporaryDirectory() as folder:
        source, saved = Path(folder, "text"), Path(folder, "logprobs")
        source.write_text(text)
        command = [PEERS / "build/bin/llama-perplexity", "-m", model, "-f", source, "--kl-divergence-base", saved]
        command += f"-c {WINDOW} -b {WINDOW} -t {THREADS} --chunks {len(windows)} --no-escape".split()
        subprocess.run(command, check=True, capture_output=True)
        data = np.fromfile(saved, np.uint8)
    # A header, the token ids, and for each position a scale, a minimum and 16 bits for each logprob.
    ids_end = 20 + 4 * WINDOW * len(windows)
    their_ids = data[20:ids_end].view(np.int32).tolist()
    if not their_ids == Tokenizer(open_checkpoint(model)).encode(text)[: len(their_ids)] == np.ravel(windows).tolist():
        raise SystemExit(f"llama.cpp and tokenmill give different token ids for {model}")
    rows = data[ids_end:].view(np.uint16).reshape(len(windows), NUM_SCORED, -1)
    scales, minimums = np.split(rows[..., :4].copy().view(np.float32), 2, axis=-1)
    logprobs = (codes[:, 4:] * scale + minimum for codes, scale, minimum in zip(rows, scales, minimums, strict=True))
    return sum(tensor.read(slice(None)).size for tensor in read_gguf(model).tensors), logprobs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", default="360M", choices=SIZES)
    parser.add_argument("--windows", type=int, default=16)
    parser.add_argument("cases", nargs="*", default=DEFAULT_CASES, help="WEIGHTS[:KV_TYPE], or llama.cpp:GGUF_TYPE")
    parser.add_argument("--window", type=int, default=WINDOW, help="tokens; the last 255 of each are scored")
    args = parser.parse_args()
    folder = PEERS / "models" / args.size
    tokenizer = Tokenizer(open_checkpoint(folder / "hf"))
    text = make_text(tokenizer, args.windows * args.window)
    windows = np.reshape(tokenizer.encode(text)[: args.windows * args.window], (-1, args.window)).tolist()

    reference_bytes, scores = run_tokenmill(folder / "hf", windows, kv_cache_dtype="f32")
    reference = list(scores)

    def report(name: str, size: int, logprobs: Iterator[Logprobs]) -> None:
        divergences, surprises = [], []
        for ids, truth, actual in zip(windows, reference, logprobs, strict=True):
            divergences.append((np.exp(truth) * (truth - actual)).sum(1, where=truth > FLOOR))
            surprises.append(-actual[np.arange(len(actual)), ids[-NUM_SCORED:]])
        print(f"{name:18}{size / 1e6:8.1f}{np.mean(divergences):10.6f}{np.exp(np.mean(surprises)):12.4f}", flush=True)

    print(f"SmolLM2-{args.size}, {len(windows) * len(reference[0])} scored tokens")
    print(f"{'':18}{'MB':>8}{'KL':>10}{'perplexity':>12}")
    report("unquantized", reference_bytes, iter(reference))
    for case in args.cases:
        weights, _, detail = case.partition(":")
        if weights == "llama.cpp" and args.window != WINDOW:
            parser.error(f"llama.cpp is scored only with windows of {WINDOW}")
        if weights == "llama.cpp":
            report(case, *run_llama_cpp(folder / gguf_of(detail), windows, text))
            continue
        source, weight_format = source_of(weights)
        options = {"weight_format": weight_format, "kv_cache_dtype": detail or "auto"}
        report(case, *run_tokenmill(folder / source, windows, **options))


if __name__ == "__main__":
    main()
