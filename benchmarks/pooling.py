"""Compares embedding speed with sentence-transformers, ONNX Runtime, OpenVINO and llama.cpp on all-MiniLM-L6-v2.

Each engine runs in its own process, and first picks its fastest setting on a sample. The passages are sorted by length
and cut into slices, and the engines take turns at each slice, so that a machine's drift reaches them all alike.
Tokenizing and pooling are timed too. Run setup.sh first.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from pathlib import Path

from tokenizers import Tokenizer

from tokenmill.checkpoint.hub.cache import fetch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PEERS = Path(os.environ.get("TOKENMILL_PEERS", Path.home() / ".cache/tokenmill-peers"))
FLOAT_PEERS = ("sentence-transformers", "onnxruntime", "openvino")
ENGINES = ("tokenmill-stored", "tokenmill-int8", *FLOAT_PEERS, "llama.cpp")
QUERY = "how do I keep the prefix cache on disk?"
_SLICE, _SAMPLE, _QUERY_RUNS = 64, 64, 20
_SETTLING_SECONDS = 0.3  # idle threads spin for a while, and would take a core from the next engine


class Engine:
    """Drives one process of pooling_engines.py."""

    def __init__(self, name: str, folder: Path, peer_python: Path) -> None:
        python = sys.executable if name.startswith("tokenmill") else peer_python
        command = [python, Path(__file__).with_name("pooling_engines.py"), name, folder, PEERS]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.settings: list[str] = self._receive()

    def embed(self, setting: str, texts: list[str], runs: int = 1) -> tuple[float, list[float]]:
        """Returns the median seconds of the runs, and the first text's embedding."""
        time.sleep(_SETTLING_SECONDS)
        print(json.dumps([setting, texts, runs]), file=self._process.stdin, flush=True)
        return self._receive()

    def fastest(self, texts: list[str], runs: int) -> str:
        return min(self.settings, key=lambda setting: self.embed(setting, texts, runs)[0])

    def close(self) -> None:
        self._process.communicate()

    def _receive(self):
        return json.loads(self._process.stdout.readline())


def make_passages(folder: Path, count: int) -> tuple[list[str], int]:
    """Returns passages of 20 to 250 tokens from the docs, the shortest first, and their tokens in all."""
    tokenizer, rng = Tokenizer.from_file(str(folder / "tokenizer.json")), random.Random(0)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    text = " ".join(path.read_text() for path in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    encoding = tokenizer.encode(text, add_special_tokens=False)
    offsets, words = encoding.offsets, encoding.word_ids
    starts = [index for index in range(1, len(words) - 250) if words[index] != words[index - 1]]
    spans = [(rng.choice(starts), length - 2) for length in sorted(rng.randint(20, 250) for _ in range(count))]
    passages = [text[offsets[start][0] : offsets[start + length - 1][1]] for start, length in spans]
    return passages, sum(len(encoded.ids) for encoded in tokenizer.encode_batch(passages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=1000)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--peer-python", type=Path, default=PEERS / "pooling-venv/bin/python")
    args = parser.parse_args()
    folder = fetch(MODEL)
    passages, num_tokens = make_passages(folder, args.passages)
    engines = {name: Engine(name, folder, args.peer_python) for name in args.engines}
    middle = passages[len(passages) // 2 :][:_SAMPLE]
    for_batches = {name: engine.fastest(middle, 1) for name, engine in engines.items()}
    for_query = {name: engine.fastest([QUERY], _QUERY_RUNS) for name, engine in engines.items()}

    seconds, latencies, vectors = dict.fromkeys(engines, 0.0), {name: [] for name in engines}, {}
    for start in range(0, len(passages), _SLICE):
        for name, engine in engines.items():
            taken, vectors[name] = engine.embed(for_batches[name], passages[start : start + _SLICE])
            seconds[name] += taken
            latencies[name].append(engine.embed(for_query[name], [QUERY], _QUERY_RUNS)[0])
    print(f"{len(passages)} passages, {num_tokens} tokens")
    print("engine                 passages/s  query ms  cosine to the first  setting")
    for name, engine in engines.items():
        cosine = sum(a * b for a, b in zip(vectors[name], vectors[args.engines[0]], strict=True))
        rate, latency = len(passages) / seconds[name], 1000 * statistics.median(latencies[name])
        print(f"{name:22} {rate:10.1f} {latency:9.2f} {cosine:20.5f}  {for_batches[name]}")
        engine.close()


if __name__ == "__main__":
    main()
