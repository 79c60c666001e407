"""Samples a step's tokens on the GPU, so that only the results come back."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.backend import SampleRequest, SampleResult, Sampling
from tokenmill.backends.torch.device import Device
from tokenmill.backends.torch.kernels import sampler

_MASK_64 = 2**64 - 1


def sample(device: Device, logits: Tensor, requests: Sequence[SampleRequest], tokens: Tensor) -> Iterator[SampleResult]:
    """Queues the sampling, which leaves the tokens in `tokens` for the next step. Reading the results waits for it."""
    tokens = tokens[: len(requests)]
    results = [tokens]
    if requests:
        _choose(device, logits, requests, tokens)
    num_top = max((request.top_logprobs for request in requests), default=-1)
    if num_top >= 0:
        rows = device.upload(np.array([request.row for request in requests], np.int64))
        results += [sampler.score(logits, rows, tokens), *_top_logits(logits, rows, num_top)]
    wait = device.download(results)

    def read() -> Iterator[SampleResult]:
        for request, token, *scores in zip(requests, *wait(), strict=True):
            if request.top_logprobs < 0:
                yield token, 0.0, 0, []
                continue
            (logprob, rank, log_total), best, values = scores
            top = [(other, value - log_total) for other, value in zip(best, values, strict=True) if value > -math.inf]
            yield token if math.isfinite(log_total) else -1, logprob, int(rank), top[: request.top_logprobs]

    return read()


def _choose(device: Device, logits: Tensor, requests: Sequence[SampleRequest], tokens: Tensor) -> None:
    if not all(0 <= request.row < len(logits) and 0 <= request.token < logits.shape[1] for request in requests):
        raise ValueError("a sample request's row or token is out of range")
    samplings = [cast(Sampling | None, request.sampler) for request in requests]
    pairs = list(zip(requests, samplings, strict=True))
    integers = np.array(
        [_integer_settings(request, sampling, logits.shape[1]) for request, sampling in pairs], np.int64
    )
    reals = np.array([_real_settings(sampling, request.position) for request, sampling in pairs], np.float32)
    sampled = [(request, sampling) for request, sampling in pairs if sampling]
    if any(s.logit_bias or r.banned or r.history or r.allowed or r.penalties for r, s in sampled):
        logits = logits.clone()  # logprobs come from the unadjusted logits
        _adjust(device, logits, sampled)
    sampler.choose(logits, device.upload(integers), device.upload(reals), tokens, all_greedy=not reals[:, 0].any())


def _integer_settings(request: SampleRequest, sampling: Sampling | None, vocab_size: int) -> tuple[int, int, int, int]:
    if sampling is None:
        return request.row, request.token, 0, 0
    return request.row, -1, min(sampling.top_k, vocab_size), _noise_key(sampling, request.position)


def _real_settings(sampling: Sampling | None, position: int) -> tuple[float, ...]:
    if sampling is None:
        return (0,) * 6
    xtc_threshold = sampling.xtc_threshold if sampling.xtc_probability and _applies_xtc(sampling, position) else 1
    return sampling.temperature, sampling.top_p, sampling.min_p, sampling.typical_p, sampling.top_n_sigma, xtc_threshold


def _applies_xtc(sampling: Sampling, position: int) -> bool:
    coin = (_mix(_noise_key(sampling, position) & _MASK_64) >> 40) * 2.0**-24
    return coin < float(np.float32(sampling.xtc_probability))


def _noise_key(sampling: Sampling, position: int) -> int:
    """Hashes the seed, the sequence's index and the position. The kernel then hashes in each token's id."""
    if not sampling.temperature:
        return 0
    key = _mix(sampling.seed)
    for value in (sampling.choice, position):
        key = _mix(key + (value + 1) * 0x9E3779B97F4A7C15 & _MASK_64)
    return key - (key >> 63 << 64)


def _mix(x: int) -> int:
    """Applies the finalizer of SplitMix64."""
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & _MASK_64
    x = (x ^ x >> 27) * 0x94D049BB133111EB & _MASK_64
    return x ^ x >> 31


def _adjust(device: Device, logits: Tensor, requests: Sequence[tuple[SampleRequest, Sampling]]) -> None:
    flat, width = logits.view(-1), logits.shape[1]

    def flat_indexes(tokens: Sequence[Sequence[int]]) -> Tensor:
        ids = np.fromiter(chain(*tokens), np.int64)
        if len(ids) and not 0 <= ids.min() <= ids.max() < width:
            raise ValueError("token id out of range")
        return device.upload(ids + np.repeat([request.row * width for request, _ in requests], [*map(len, tokens)]))

    if biases := [bias for _, sampling in requests for _, bias in sampling.logit_bias]:
        biased = flat_indexes([[token for token, _ in sampling.logit_bias] for _, sampling in requests])
        flat[biased] += device.upload(np.array(biases, np.float32))
    if any(request.banned for request, _ in requests):
        flat.index_fill_(0, flat_indexes([request.banned for request, _ in requests]), -math.inf)
    if any(request.history for request, _ in requests):
        settings = np.zeros((len(logits), 3), np.float32)
        for request, sampling in requests:
            settings[request.row] = sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty
        generated = flat_indexes([request.history[request.prompt_length :] for request, _ in requests])
        seen = flat_indexes([request.history for request, _ in requests])
        _penalize(logits, seen, generated, device.upload(settings))
    if any(request.penalties for request, _ in requests):
        known = [{token: amount for token, amount in r.penalties if 0 <= token < width} for r, _ in requests]
        amounts = np.array([amount for penalties in known for amount in penalties.values()], np.float32)
        flat[flat_indexes([list(penalties) for penalties in known])] -= device.upload(amounts)
    if masks := {request.row: request.allowed for request, _ in requests if request.allowed}:
        rows = device.upload(np.array(list(masks), np.int64))
        bits = device.upload(_stack_masks(list(masks.values()), width))
        is_allowed = bits[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=bits.device) & 1
        logits[rows] = logits[rows].masked_fill_(is_allowed.flatten(1)[:, :width] == 0, -math.inf)


def _penalize(logits: Tensor, seen: Tensor, generated: Tensor, settings: Tensor) -> None:
    """Applies the penalties. A token that was seen many times is written as many times, with the same value."""
    flat = logits.view(-1)
    counts = torch.zeros_like(flat, dtype=torch.int32)
    counts = counts.index_add_(0, generated, counts.new_ones(len(generated)))[seen]
    repetition, presence, frequency = settings[seen // logits.shape[1]].T
    values = flat[seen]
    values = torch.where(values > 0, values / repetition, values * repetition)
    flat[seen] = torch.where(counts > 0, values - (presence + frequency * counts), values)


def _stack_masks(masks: Sequence[bytes], width: int) -> NDArray[np.uint8]:
    return np.stack([np.frombuffer(mask, np.uint8, ceil_div(width, 8)) for mask in masks])


def _top_logits(logits: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the best tokens and their logits. The sort key includes the token, so that ties go to the lower id."""
    values = logits[rows] if count else logits.new_empty((len(rows), 0))
    bits = values.view(torch.int32)
    ids = torch.arange(values.shape[1], device=values.device)
    order = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long().mul_(2**32).sub_(ids)
    tokens = order.topk(min(count, values.shape[1])).indices
    return tokens, values.gather(1, tokens)
