"""Samples tokens from logits, and computes their logprobs. The rules and the noise are those of the CPU's sampler."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.kernels.common import Pointer, TlTensor, launch, padded

_MAX_RUN = 4096
# A candidate packs its weight (an unnormalized probability) above its inverted token id into one integer.
# So better candidates are larger, and no two are equal.
_TOKEN_BITS = tl.constexpr(24)
_LAST_TOKEN = tl.constexpr(2**24 - 1)
MAX_VOCABULARY = 2**24


def choose(logits: Tensor, integers: Tensor, reals: Tensor, tokens: Tensor, *, all_greedy: bool) -> None:
    """Writes a token for each request, or -1 where the logits are not finite.

    `integers` has each request's row, its forced token or -1, its top_k and the key of its noise. `reals` has its
    temperature, top_p, min_p, typical_p, top_n_sigma, and XTC's threshold, which is 1 where XTC is skipped.
    """
    width = logits.shape[1]
    run = min(padded(width, 512), _MAX_RUN)
    scratch = integers.new_empty((len(integers), 1 if all_greedy else max(width, run)))
    grid = (len(integers),)
    launch(_choose, grid, logits, integers, reals, scratch, scratch.stride(0), tokens, width, run, num_warps=16)


def score(logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    """Returns each token's logprob, its rank, and the log-sum-exp of its row."""
    out = logits.new_empty((len(rows), 3), dtype=torch.float32)
    width = logits.shape[1]
    launch(_score, (len(rows),), logits, rows, tokens, out, width, min(padded(width, 512), _MAX_RUN), num_warps=16)
    return out


@triton.jit
def _scan(logits: Pointer, width: int, RUN: tl.constexpr) -> tuple[TlTensor, TlTensor]:
    """Returns the highest logit at each offset modulo RUN, and its first token. A NaN counts as infinite."""
    peaks, tokens = tl.full((RUN,), -float("inf"), tl.float32), tl.zeros((RUN,), tl.int32)
    for first in tl.range(0, width, RUN, loop_unroll_factor=4):
        token = first + tl.arange(0, RUN)
        values = tl.load(logits + token, token < width, -float("inf"))
        values = tl.where(values == values, values, float("inf"))
        tokens = tl.where(values > peaks, token, tokens)
        peaks = tl.maximum(peaks, values)
    return peaks, tokens


@triton.jit
def _candidates(weights: TlTensor, tokens: TlTensor) -> TlTensor:
    return weights.to(tl.int32, bitcast=True).to(tl.int64) << _TOKEN_BITS | (tokens ^ _LAST_TOKEN)


@triton.jit
def _weights(candidates: TlTensor) -> TlTensor:
    return (candidates >> _TOKEN_BITS).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _by_typicality(candidates: TlTensor, center: TlTensor) -> TlTensor:
    """Returns keys that are packed like candidates, and are larger where the log weight is nearer to `center`."""
    closeness = 1 / (1 + tl.abs(_log_weights(candidates) - center))
    return tl.where(candidates > 0, _candidates(closeness, ~candidates & _LAST_TOKEN), -1)


@triton.jit
def _log_weights(candidates: TlTensor) -> TlTensor:
    return tl.log(tl.maximum(_weights(tl.maximum(candidates, 0)), 1e-36))


@triton.jit
def _measure(
    scratch: Pointer,
    count: TlTensor,
    bound: TlTensor,
    BY_WEIGHT: tl.constexpr,
    RUN: tl.constexpr,
    center: TlTensor | None = None,
) -> tuple[TlTensor, ...]:
    """Returns the count or weight of the candidates from `bound` up, the worst of those, and the best of the rest.

    With a `center`, they are ranked by their typicality.
    """
    amounts = tl.zeros((RUN,), tl.float32)
    above, below = tl.full((RUN,), 2**62, tl.int64), tl.zeros((RUN,), tl.int64)
    for first in range(0, count, RUN):
        index = first + tl.arange(0, RUN)
        candidates = tl.load(scratch + index, index < count, -1)
        keys = candidates if center is None else _by_typicality(candidates, center)
        is_in = keys >= bound
        amounts += tl.where(is_in, _weights(candidates) if BY_WEIGHT else 1.0, 0.0)
        above = tl.where(is_in, tl.minimum(above, keys), above)
        below = tl.where(is_in, below, tl.maximum(below, keys))
    return tl.sum(amounts), tl.min(above), tl.max(below)


@triton.jit
def _find_cutoff(
    scratch: Pointer,
    count: TlTensor,
    low: TlTensor,
    goal: TlTensor,
    BY_WEIGHT: tl.constexpr,
    RUN: tl.constexpr,
    center: TlTensor | None = None,
) -> TlTensor:
    """Bisects for the highest bound, at least `low`, whose candidates reach the goal in count or in weight."""
    high = tl.full((), 0x3F800001, tl.int64) << _TOKEN_BITS  # just over a weight of 1
    while low < high:
        amount, above, below = _measure(scratch, count, low + (high - low + 1) // 2, BY_WEIGHT, RUN, center)
        low, high = tl.where(amount >= goal, above, low), tl.where(amount >= goal, high, below)
    return low


@triton.jit
def _keep_typical(scratch: Pointer, count: TlTensor, bound: TlTensor, typical_p: TlTensor, RUN: tl.constexpr) -> None:
    """Zeroes the candidates below `bound`, and then those whose information content is far from the entropy."""
    weights, products = tl.zeros((RUN,), tl.float32), tl.zeros((RUN,), tl.float32)
    for first in range(0, count, RUN):
        index = first + tl.arange(0, RUN)
        candidates = tl.load(scratch + index, index < count, 0)
        candidates = tl.where(candidates >= bound, candidates, 0)
        tl.store(scratch + index, candidates, index < count)
        weights += _weights(candidates)
        products += _weights(candidates) * _log_weights(candidates)
    tl.debug_barrier()
    total = tl.sum(weights)
    center = tl.sum(products) / total
    cutoff = _find_cutoff(scratch, count, tl.full((), 1, tl.int64), typical_p * total, True, RUN, center)
    for first in range(0, count, RUN):
        index = first + tl.arange(0, RUN)
        candidates = tl.load(scratch + index, index < count, 0)
        tl.store(scratch + index, 0, (index < count) & (_by_typicality(candidates, center) < cutoff))
    tl.debug_barrier()


@triton.jit
def _deviation(logits: Pointer, width: int, peak: TlTensor, RUN: tl.constexpr) -> TlTensor:
    """Returns the standard deviation of the logits of the tokens that are not banned."""
    sums, squares, allowed = tl.zeros((RUN,), tl.float64), tl.zeros((RUN,), tl.float64), tl.zeros((RUN,), tl.int32)
    for first in range(0, width, RUN):
        token = first + tl.arange(0, RUN)
        values = tl.load(logits + token, token < width, -float("inf"))
        gaps = tl.where(values > -float("inf"), peak - values, 0.0).to(tl.float64)
        sums += gaps
        squares += gaps * gaps
        allowed += (values > -float("inf")).to(tl.int32)
    count = tl.sum(allowed).to(tl.float64)
    mean = tl.sum(sums) / count
    return tl.sqrt(tl.maximum(tl.sum(squares) / count - mean * mean, 0.0)).to(tl.float32)


@triton.jit
def _gumbel_max(
    scratch: Pointer, count: TlTensor, bound: TlTensor, ceiling: TlTensor, key: TlTensor, RUN: tl.constexpr
) -> TlTensor:
    """Samples with the Gumbel-max trick, in the form that takes the lowest exponential noise divided by weight."""
    lowest, winners = tl.full((RUN,), float("inf"), tl.float32), tl.zeros((RUN,), tl.int32)
    for first in range(0, count, RUN):
        index = first + tl.arange(0, RUN)
        candidates = tl.load(scratch + index, index < count, 0)
        token = (~candidates & _LAST_TOKEN).to(tl.int32)
        bits = key.to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        uniform = tl.minimum((((bits ^ bits >> 31) >> 12).to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
        noise = tl.where(uniform < 0.01, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))
        is_in = (candidates >= bound) & (candidates <= ceiling)
        scores = tl.where(is_in, noise / tl.maximum(_weights(candidates), 1e-36), float("inf"))
        winners = tl.where(scores < lowest, token, winners)
        lowest = tl.minimum(lowest, scores)
    return tl.min(tl.where(lowest == tl.min(lowest), winners, _LAST_TOKEN))


@triton.jit(do_not_specialize=["scratch_stride"])
def _choose(
    logits: Pointer,
    integers: Pointer,
    reals: Pointer,
    scratch: Pointer,
    scratch_stride: int,
    tokens: Pointer,
    width: int,
    RUN: tl.constexpr,
) -> None:
    request = tl.program_id(0).to(tl.int64)
    integers, reals, scratch = integers + request * 4, reals + request * 6, scratch + request * scratch_stride
    forced, top_k, key = tl.load(integers + 1), tl.load(integers + 2).to(tl.float32), tl.load(integers + 3)
    temperature, top_p, min_p = tl.load(reals), tl.load(reals + 1), tl.load(reals + 2)
    typical_p, top_n_sigma, xtc_threshold = tl.load(reals + 3), tl.load(reals + 4), tl.load(reals + 5)
    if forced >= 0:
        tl.store(tokens + request, forced)
        return
    logits += tl.load(integers) * width
    peaks, firsts = _scan(logits, width, RUN)
    peak = tl.max(peaks)
    chosen = tl.min(tl.where(peaks == peak, firsts, width))
    if tl.abs(peak) == float("inf"):
        chosen = -1
    elif temperature > 0:
        # The best token's weight is 1, which makes min_p and top_n_sigma plain floors.
        if top_n_sigma > 0:
            min_p = tl.maximum(min_p, tl.exp(-top_n_sigma * _deviation(logits, width, peak, RUN) / temperature))
        inverse, floor, total = 1 / temperature, tl.maximum(min_p, 1e-36), 0.0
        if top_k > 0:  # the kth best of the peaks is a lower bound on the kth best token
            tl.store(scratch + tl.arange(0, RUN), _candidates(tl.exp((peaks - peak) * inverse), firsts))
            tl.debug_barrier()
            floor = tl.maximum(floor, _weights(_find_cutoff(scratch, RUN, tl.zeros((), tl.int64), top_k, False, RUN)))
            tl.debug_barrier()
        elif (min_p == 0) & (typical_p == 1) & (top_p < 1):
            # All the tokens below this floor weigh too little to be in the nucleus.
            total = _total(logits, width, peak, inverse, RUN)
            floor = tl.maximum(floor, 0.5 * (1 - top_p) * total / width)

        count = 0
        for first in range(0, width, RUN):
            token = first + tl.arange(0, RUN)
            weights = tl.exp((tl.load(logits + token, token < width, -float("inf")) - peak) * inverse)
            is_kept = (weights >= floor).to(tl.int32)
            tl.store(scratch + count + tl.cumsum(is_kept) - 1, _candidates(weights, token), is_kept > 0)
            count += tl.sum(is_kept)
        tl.debug_barrier()

        bound = tl.full((), 1, tl.int64)
        if top_k > 0:
            bound = _find_cutoff(scratch, count, bound, top_k, False, RUN)
        if typical_p < 1:
            _keep_typical(scratch, count, bound, typical_p, RUN)
        if top_p < 1:
            if total == 0:
                total = _measure(scratch, count, bound, True, RUN)[0]
            bound = _find_cutoff(scratch, count, bound, top_p * total, True, RUN)
        ceiling = tl.full((), 2**62, tl.int64)
        if xtc_threshold < 1:  # of the candidates that reach the threshold, only the worst stays
            reaching = _candidates(xtc_threshold * _measure(scratch, count, bound, True, RUN)[0], _LAST_TOKEN)
            ceiling = _measure(scratch, count, tl.maximum(bound, reaching), True, RUN)[1]
        chosen = _gumbel_max(scratch, count, bound, ceiling, key, RUN)
    tl.store(tokens + request, chosen)


@triton.jit
def _total(logits: Pointer, width: int, peak: TlTensor, inverse: TlTensor, RUN: tl.constexpr) -> TlTensor:
    sums = tl.zeros((RUN,), tl.float32)
    for first in tl.range(0, width, RUN, loop_unroll_factor=4):
        token = first + tl.arange(0, RUN)
        sums += tl.exp((tl.load(logits + token, token < width, -float("inf")) - peak) * inverse)
    return tl.sum(sums)


@triton.jit
def _score(logits: Pointer, rows: Pointer, tokens: Pointer, out: Pointer, width: int, RUN: tl.constexpr) -> None:
    request = tl.program_id(0)
    logits += tl.load(rows + request) * width
    peak = tl.max(_scan(logits, width, RUN)[0])
    log_total = peak + tl.log(_total(logits, width, peak, 1.0, RUN))
    logit = tl.load(logits + tl.maximum(tl.load(tokens + request), 0))
    better = tl.zeros((RUN,), tl.int32)
    for first in range(0, width, RUN):
        token = first + tl.arange(0, RUN)
        better += (tl.load(logits + token, token < width, -float("inf")) > logit).to(tl.int32)
    tl.store(out + request * 3, logit - log_total)
    tl.store(out + request * 3 + 1, 1 + tl.sum(better))
    tl.store(out + request * 3 + 2, log_total)
