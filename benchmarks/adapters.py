#!/usr/bin/env python3
"""Times a batch that is spread over four random rank-16 adapters of every linear layer, in turns with the base."""

import argparse
import statistics
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tokenmill import LLM
from tokenmill.cli.throughput import measure
from tokenmill.options import AdapterSource

RANK = 16


def save_random_adapter(llm: LLM, path: Path, seed: int) -> AdapterSource:
    rng, tensors = np.random.default_rng(seed), {}
    for layer in llm._model.engine.backend.adaptable:
        if (origin := layer.origin) and origin.module != "lm_head" and not origin.is_embedding:
            for half, shape in (("A", (RANK, layer.weight.shape[1])), ("B", (origin.outputs, RANK))):
                tensors[f"{origin.module}.lora_{half}.weight"] = 0.01 * rng.standard_normal(shape, np.float32)
    save_file(tensors, path)
    return AdapterSource(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--weight-format", default="int8")
    parser.add_argument("--streams", type=int, nargs="+", default=[4, 16])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    with (
        LLM(args.model, weight_format=args.weight_format, enable_speculation=False) as llm,
        tempfile.TemporaryDirectory() as folder,
    ):
        sources = [save_random_adapter(llm, Path(folder, f"{seed}.safetensors"), seed) for seed in range(4)]
        adapters = list(map(llm._model.load_adapter, sources))
        for streams in args.streams:
            pairs = [
                [measure(llm._model.engine, streams, 32, 24, in_use) for in_use in ((), adapters)]
                for _ in range(args.rounds)
            ]
            for phase in ("prefill", "decode"):
                rates = [[getattr(measurement, f"{phase}_tokens_per_second") for measurement in pair] for pair in pairs]
                base, ratio = statistics.median(a for a, _ in rates), statistics.median(b / a for a, b in rates)
                print(f"{streams:2} streams, {phase}: {base:.1f} tok/s on the base, {ratio:.1%} of that with adapters")


if __name__ == "__main__":
    main()
