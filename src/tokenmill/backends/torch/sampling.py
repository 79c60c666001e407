"""A step's draws, all on the device: only their results come back."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.backend import SampleRequest, SampleResult, Sampling
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.kernels import sampler

_WORD = 2**64 - 1


def sample(device: Device, logits: Tensor, draws: Sequence[SampleRequest], tokens: Tensor) -> Iterator[SampleResult]:
    """Queues the work, which leaves the tokens in `tokens` for the next step. Reading the results waits for it."""
    tokens = tokens[: len(draws)]
    results = [tokens]
    if draws:
        _choose(device, logits, draws, tokens)
    if (most := max((draw.top_logprobs for draw in draws), default=-1)) >= 0:
        rows = device.upload(np.array([draw.row for draw in draws], np.int64))
        results += [sampler.score(logits, rows, tokens), *_best(logits, rows, most)]
    wait = device.download(results)

    def read() -> Iterator[SampleResult]:
        for draw, token, *scores in zip(draws, *wait(), strict=True):
            if draw.top_logprobs < 0:
                yield token, 0.0, 0, []
                continue
            (logprob, rank, log_total), best, values = scores
            top = [(other, value - log_total) for other, value in zip(best, values, strict=True) if value > -math.inf]
            yield token if math.isfinite(log_total) else -1, logprob, int(rank), top[: draw.top_logprobs]

    return read()


def _choose(device: Device, logits: Tensor, draws: Sequence[SampleRequest], tokens: Tensor) -> None:
    if not all(0 <= draw.row < len(logits) and 0 <= draw.token < logits.shape[1] for draw in draws):
        raise ValueError("a draw's row or token is out of range")
    samplings = [cast(Sampling | None, draw.sampler) for draw in draws]
    pairs = list(zip(draws, samplings, strict=True))
    integers = np.array(
        [
            (draw.row, -1, min(own.top_k, logits.shape[1]), _noise_key(own, draw.position))
            if own
            else (draw.row, draw.token, 0, 0)
            for draw, own in pairs
        ],
        np.int64,
    )
    reals = np.array([(own.temperature, own.top_p, own.min_p) if own else (0, 0, 0) for own in samplings], np.float32)
    if any(own and (own.logit_bias or draw.banned or draw.history or draw.allowed) for draw, own in pairs):
        logits = logits.clone()  # logprobs describe the model's own
        _adjust(device, logits, [(draw, own) for draw, own in pairs if own])
    sampler.choose(logits, device.upload(integers), device.upload(reals), tokens, all_greedy=not reals[:, 0].any())


def _noise_key(sampling: Sampling, position: int) -> int:
    """The kernel takes the last step of the hash, with each token's id."""
    if not sampling.temperature:
        return 0
    key = _mix(sampling.seed)
    for value in (sampling.choice, position):
        key = _mix(key + (value + 1) * 0x9E3779B97F4A7C15 & _WORD)
    return key - (key >> 63 << 64)


def _mix(x: int) -> int:
    """The finalizer of SplitMix64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _WORD
    return x ^ x >> 31


def _adjust(device: Device, logits: Tensor, draws: Sequence[tuple[SampleRequest, Sampling]]) -> None:
    flat, width = logits.view(-1), logits.shape[1]

    def places(tokens: Sequence[Sequence[int]]) -> Tensor:
        ids = np.fromiter(chain(*tokens), np.int64)
        if len(ids) and not 0 <= ids.min() <= ids.max() < width:
            raise ValueError("token id out of range")
        return device.upload(ids + np.repeat([draw.row * width for draw, _ in draws], [*map(len, tokens)]))

    if biases := [bias for _, own in draws for _, bias in own.logit_bias]:
        biased = places([[token for token, _ in own.logit_bias] for _, own in draws])
        flat[biased] += device.upload(np.array(biases, np.float32))
    if any(draw.banned for draw, _ in draws):
        flat.index_fill_(0, places([draw.banned for draw, _ in draws]), -math.inf)
    if any(draw.history for draw, _ in draws):
        settings = np.zeros((len(logits), 3), np.float32)
        for draw, own in draws:
            settings[draw.row] = own.repetition_penalty, own.presence_penalty, own.frequency_penalty
        generated = places([draw.history[draw.prompt_length :] for draw, _ in draws])
        _penalize(logits, places([draw.history for draw, _ in draws]), generated, device.upload(settings))
    if masks := {draw.row: draw.allowed for draw, _ in draws if draw.allowed}:
        rows = device.upload(np.array(list(masks), np.int64))
        bits = device.upload(_stack_masks(list(masks.values()), width))
        is_allowed = bits[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1
        logits[rows] = logits[rows].masked_fill_(is_allowed.flatten(1)[:, :width] == 0, -math.inf)


def _penalize(logits: Tensor, seen: Tensor, generated: Tensor, settings: Tensor) -> None:
    """A token that was seen many times is written as many times, with the same value."""
    flat = logits.view(-1)
    counts = torch.zeros_like(flat, dtype=torch.int32)
    counts = counts.index_add_(0, generated, counts.new_ones(len(generated)))[seen]
    repetition, presence, frequency = settings[seen // logits.shape[1]].T
    values = flat[seen]
    values = torch.where(values > 0, values / repetition, values * repetition)
    flat[seen] = torch.where(counts > 0, values - (presence + frequency * counts), values)


def _stack_masks(masks: Sequence[bytes], width: int) -> NDArray[np.uint8]:
    return np.stack([np.frombuffer(mask, np.uint8, -(-width // 8)) for mask in masks])


def _best(logits: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The best tokens and their logits. Each logit's bits are joined to its token, so that ties go to the lower id."""
    own = logits[rows] if count else logits.new_empty((len(rows), 0))
    bits = own.view(torch.int32)
    order = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long().mul_(2**32).sub_(torch.arange(own.shape[1], device=own.device))
    tokens = order.topk(min(count, own.shape[1])).indices
    return tokens, own.gather(1, tokens)
