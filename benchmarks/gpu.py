#!/usr/bin/env python3
"""Times the CUDA backend beside transformers, on random weights at a real model's shapes. It needs no network."""

import argparse
import random
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import transformers
from random_model import SHAPES, build, save_byte_tokenizer

from tokenmill import LLM, SamplingParams
from tokenmill.cli.throughput import measure

DEVICE = "cuda"
FEW_STREAMS, STREAMS = 16, 64
PROMPT_TOKENS, LONG_PROMPT_TOKENS, NEW_TOKENS = 128, 8192, 128
ROUNDS = 3
COPIED_FLOATS = 2**29


def median_seconds(work: Callable[[], object]) -> float:
    """Returns the median time of several runs, after one that warms up."""
    seconds = []
    for _ in range(1 + ROUNDS):
        start = time.perf_counter()
        work()
        torch.get_device_module(DEVICE).synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def random_prompts(count: int, vocabulary: int) -> list[list[int]]:
    return [random.choices(range(3, vocabulary), k=PROMPT_TOKENS) for _ in range(count)]


def copy_bandwidth() -> float:
    """Returns a copy's bytes per second, counting both those read and those written."""
    source = torch.rand(COPIED_FLOATS, device=DEVICE)
    target = torch.empty_like(source)
    return 20 * source.nbytes / median_seconds(lambda: [target.copy_(source) for _ in range(10)])


def transformers_rate(model: transformers.PreTrainedModel) -> float:
    def generate() -> None:
        ids = torch.tensor(random_prompts(STREAMS, model.config.vocab_size), device=DEVICE)
        limits = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **limits)

    return STREAMS * NEW_TOKENS / median_seconds(generate)


@torch.no_grad()
def prompt_logprobs(model: transformers.PreTrainedModel, ids: list[int]) -> torch.Tensor:
    tokens = torch.tensor([ids], device=DEVICE)
    return model(tokens).logits[0, :-1].float().log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0].cpu()


def tokenmill_rate(llm: LLM, **sampling: float) -> float:
    def generate() -> None:
        prompts = [{"prompt_token_ids": ids} for ids in random_prompts(STREAMS, llm._model.engine.limits.vocab_size)]
        llm.generate(prompts, SamplingParams(max_tokens=NEW_TOKENS, ignore_eos=True, **sampling))

    return STREAMS * NEW_TOKENS / median_seconds(generate)


def check_answers(llm: LLM, ids: list[int], exact: torch.Tensor) -> bool:
    prompt = {"prompt_token_ids": ids}
    [scored] = llm.generate(prompt, SamplingParams(max_tokens=1, prompt_logprobs=0))
    rows = zip(ids[1:], scored.prompt_logprobs[1:], strict=True)
    logprobs = torch.tensor([row[token].logprob for token, row in rows])
    print(f"  mean logprob error against transformers in f32: {(logprobs - exact).abs().mean():.4f}")

    params = SamplingParams(seed=1, max_tokens=NEW_TOKENS // 2, ignore_eos=True, logprobs=2)
    others = [{"prompt_token_ids": other} for other in random_prompts(STREAMS * 5 // 8, 256)]
    [alone] = llm.generate(prompt, params)
    llm._model.engine.reset_prefix_cache()
    is_same = llm.generate([*others, prompt], params)[-1].outputs == alone.outputs
    verdict = "the same to the bit" if is_same else "NOT THE SAME"
    print(f"  a seeded answer is {verdict}, alone from the cache and afresh among {len(others)} others")
    return is_same


def time_tokenmill(llm: LLM, copying: float, baseline: float) -> None:
    engine = llm._model.engine
    reading = engine.backend.measure_bandwidth()
    print(f"  memory: {reading / 1e9:.0f} GB/s reading, {copying / 1e9:.0f} copying; shares are of the higher")
    loads = [(streams, PROMPT_TOKENS) for streams in (1, FEW_STREAMS, STREAMS)]
    for streams, prompt_tokens in [*loads, (1, LONG_PROMPT_TOKENS)]:
        run = partial(measure, engine, streams, prompt_tokens, NEW_TOKENS)
        rows = [run() for _ in range(ROUNDS)]
        row = sorted(rows, key=lambda row: row.decode_tokens_per_second)[ROUNDS // 2]
        prefill = statistics.median(row.prefill_tokens_per_second for row in rows)
        share = row.bytes_per_second / max(reading, copying)
        print(
            f"  {streams:2} x {prompt_tokens:4} tokens: prefill {prefill:6.0f} tok/s, "
            f"decode {row.decode_tokens_per_second:7.1f} tok/s, {share:.1%} of the bandwidth"
        )
    greedy, sampled = tokenmill_rate(llm, temperature=0), tokenmill_rate(llm, temperature=0.6, top_k=20, top_p=0.95)
    print(f"  generate, {STREAMS} streams: {greedy:.0f} tok/s, {greedy / baseline:.2f} x transformers")
    print(f"  the same with sampling: {sampled:.0f} tok/s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-8B")
    parser.add_argument("--weight-formats", nargs="+", default=["stored", "int4", "int8"])
    args = parser.parse_args()
    print(f"{args.shape}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        model = build(args.shape, DEVICE).eval()
        model.save_pretrained(folder, max_shard_size="2GB")
        save_byte_tokenizer(Path(folder))
        baseline, copying = transformers_rate(model), copy_bandwidth()
        [ids] = random_prompts(1, model.config.vocab_size)
        rounded, exact = prompt_logprobs(model, ids), prompt_logprobs(model.float(), ids)
        print(f"transformers {transformers.__version__}\n  generate, {STREAMS} streams: {baseline:.0f} tok/s")
        print(f"  mean logprob error against itself in f32: {(rounded - exact).abs().mean():.4f}")
        del model
        failed = []
        for weight_format in args.weight_formats:
            start = time.perf_counter()
            try:
                with LLM(folder, device="cuda", weight_format=weight_format, enable_speculation=False) as llm:
                    seconds = time.perf_counter() - start
                    print(f"tokenmill: {llm._model.engine.backend.describe()}, loaded in {seconds:.0f} s")
                    failed += [] if check_answers(llm, ids, exact) else [weight_format]
                    time_tokenmill(llm, copying, baseline)
            except Exception:  # time on a GPU is too rare to lose the other formats
                traceback.print_exc()
                failed.append(weight_format)
    if failed:
        raise SystemExit(f"these failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
