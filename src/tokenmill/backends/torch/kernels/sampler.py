"""From a row of logits to a token, and to its logprob. The rules and the noise are those of the CPU's sampler."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokenmill.backends.torch.kernels.common import Pointer, Tile, launch, padded

_LONGEST_RUN = 4096
# A candidate is the bits of its weight above its token, counted down. So better ones are larger, and none are equal.
_TOKEN_BITS = tl.constexpr(24)
_LAST_TOKEN = tl.constexpr(2**24 - 1)
MAX_VOCABULARY = 2**24


def choose(logits: Tensor, integers: Tensor, reals: Tensor, tokens: Tensor, *, all_greedy: bool) -> None:
    """Writes a token for each draw, or -1 where the logits are not finite.

    `integers` has each draw's row, its given token or -1, its top_k and the key of its noise. `reals` has its
    temperature, top_p and min_p.
    """
    width = logits.shape[1]
    run = min(padded(width, 512), _LONGEST_RUN)
    room = integers.new_empty((len(integers), 1 if all_greedy else max(width, run)))
    launch(_choose, (len(integers),), logits, integers, reals, room, room.stride(0), tokens, width, run, num_warps=16)


def score(logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    """For each token: its logprob, its rank, and the logarithm of its row's total."""
    out = logits.new_empty((len(rows), 3), dtype=torch.float32)
    width = logits.shape[1]
    launch(_score, (len(rows),), logits, rows, tokens, out, width, min(padded(width, 512), _LONGEST_RUN), num_warps=16)
    return out


@triton.jit
def _scan(logits: Pointer, width: int, RUN: tl.constexpr) -> tuple[Tile, Tile]:
    """The highest logit at each place of a run, and its first token. A NaN counts as infinite."""
    peaks, tokens = tl.full((RUN,), -float("inf"), tl.float32), tl.zeros((RUN,), tl.int32)
    for first in tl.range(0, width, RUN, loop_unroll_factor=4):
        token = first + tl.arange(0, RUN)
        values = tl.load(logits + token, token < width, -float("inf"))
        values = tl.where(values == values, values, float("inf"))
        tokens = tl.where(values > peaks, token, tokens)
        peaks = tl.maximum(peaks, values)
    return peaks, tokens


@triton.jit
def _candidates(weights: Tile, tokens: Tile) -> Tile:
    return weights.to(tl.int32, bitcast=True).to(tl.int64) << _TOKEN_BITS | (tokens ^ _LAST_TOKEN)


@triton.jit
def _weights(candidates: Tile) -> Tile:
    return (candidates >> _TOKEN_BITS).to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def _measure(room: Pointer, count: Tile, bound: Tile, BY_WEIGHT: tl.constexpr, RUN: tl.constexpr) -> tuple[Tile, ...]:
    """The number or weight of the candidates from `bound` up, the worst of those, and the best of the others."""
    amounts = tl.zeros((RUN,), tl.float32)
    above, below = tl.full((RUN,), 2**62, tl.int64), tl.zeros((RUN,), tl.int64)
    for first in range(0, count, RUN):
        place = first + tl.arange(0, RUN)
        candidates = tl.load(room + place, place < count, -1)
        is_in = candidates >= bound
        amounts += tl.where(is_in, _weights(candidates) if BY_WEIGHT else 1.0, 0.0)
        above = tl.where(is_in, tl.minimum(above, candidates), above)
        below = tl.where(is_in, below, tl.maximum(below, candidates))
    return tl.sum(amounts), tl.min(above), tl.max(below)


@triton.jit
def _cut(room: Pointer, count: Tile, low: Tile, goal: Tile, BY_WEIGHT: tl.constexpr, RUN: tl.constexpr) -> Tile:
    """The worst of the fewest best candidates that reach the goal, found by halving. It is never under `low`."""
    high = tl.full((), 0x3F800001, tl.int64) << _TOKEN_BITS  # just over a weight of 1
    while low < high:
        amount, above, below = _measure(room, count, low + (high - low + 1) // 2, BY_WEIGHT, RUN)
        low, high = tl.where(amount >= goal, above, low), tl.where(amount >= goal, high, below)
    return low


@triton.jit
def _race(room: Pointer, count: Tile, bound: Tile, key: Tile, RUN: tl.constexpr) -> Tile:
    """Each candidate waits an exponential time at the rate of its weight, and the first to arrive wins."""
    earliest, winners = tl.full((RUN,), float("inf"), tl.float32), tl.zeros((RUN,), tl.int32)
    for first in range(0, count, RUN):
        place = first + tl.arange(0, RUN)
        candidates = tl.load(room + place, place < count, 0)
        token = (~candidates & _LAST_TOKEN).to(tl.int32)
        noise = key.to(tl.uint64, bitcast=True) + (token + 1).to(tl.uint64) * 0x9E3779B97F4A7C15
        noise = (noise ^ noise >> 30) * 0xBF58476D1CE4E5B9
        noise = (noise ^ noise >> 27) * 0x94D049BB133111EB
        uniform = tl.minimum((((noise ^ noise >> 31) >> 12).to(tl.float32) + 0.5) * 2.0**-52, 1 - 2.0**-24)
        wait = tl.where(uniform < 0.01, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))
        time = tl.where(candidates >= bound, wait / tl.maximum(_weights(candidates), 1e-36), float("inf"))
        winners = tl.where(time < earliest, token, winners)
        earliest = tl.minimum(earliest, time)
    return tl.min(tl.where(earliest == tl.min(earliest), winners, _LAST_TOKEN))


@triton.jit(do_not_specialize=["room_stride"])
def _choose(
    logits: Pointer,
    integers: Pointer,
    reals: Pointer,
    room: Pointer,
    room_stride: int,
    tokens: Pointer,
    width: int,
    RUN: tl.constexpr,
) -> None:
    draw = tl.program_id(0).to(tl.int64)
    integers, reals, room = integers + draw * 4, reals + draw * 3, room + draw * room_stride
    given, top_k, key = tl.load(integers + 1), tl.load(integers + 2).to(tl.float32), tl.load(integers + 3)
    temperature, top_p, min_p = tl.load(reals), tl.load(reals + 1), tl.load(reals + 2)
    if given >= 0:
        tl.store(tokens + draw, given)
        return
    logits += tl.load(integers) * width
    peaks, firsts = _scan(logits, width, RUN)
    peak = tl.max(peaks)
    chosen = tl.min(tl.where(peaks == peak, firsts, width))
    if tl.abs(peak) == float("inf"):
        chosen = -1
    elif temperature > 0:
        # The best token's weight is 1, which makes min_p a plain floor.
        inverse, floor, total = 1 / temperature, tl.maximum(min_p, 1e-36), 0.0
        if top_k > 0:  # the kth best of the places' peaks is no better than the kth best token
            tl.store(room + tl.arange(0, RUN), _candidates(tl.exp((peaks - peak) * inverse), firsts))
            tl.debug_barrier()
            floor = tl.maximum(floor, _weights(_cut(room, RUN, tl.zeros((), tl.int64), top_k, False, RUN)))
            tl.debug_barrier()
        elif (min_p == 0) & (top_p < 1):  # all the tokens below this floor weigh too little to be in the nucleus
            total = _total(logits, width, peak, inverse, RUN)
            floor = tl.maximum(floor, 0.5 * (1 - top_p) * total / width)

        count = 0
        for first in range(0, width, RUN):
            token = first + tl.arange(0, RUN)
            weights = tl.exp((tl.load(logits + token, token < width, -float("inf")) - peak) * inverse)
            is_kept = (weights >= floor).to(tl.int32)
            tl.store(room + count + tl.cumsum(is_kept) - 1, _candidates(weights, token), is_kept > 0)
            count += tl.sum(is_kept)
        tl.debug_barrier()

        bound = tl.full((), 1, tl.int64)
        if top_k > 0:
            bound = _cut(room, count, bound, top_k, False, RUN)
        if top_p < 1:
            if total == 0:
                total = _measure(room, count, bound, True, RUN)[0]
            bound = _cut(room, count, bound, top_p * total, True, RUN)
        chosen = _race(room, count, bound, key, RUN)
    tl.store(tokens + draw, chosen)


@triton.jit
def _total(logits: Pointer, width: int, peak: Tile, inverse: Tile, RUN: tl.constexpr) -> Tile:
    sums = tl.zeros((RUN,), tl.float32)
    for first in tl.range(0, width, RUN, loop_unroll_factor=4):
        token = first + tl.arange(0, RUN)
        sums += tl.exp((tl.load(logits + token, token < width, -float("inf")) - peak) * inverse)
    return tl.sum(sums)


@triton.jit
def _score(logits: Pointer, rows: Pointer, tokens: Pointer, out: Pointer, width: int, RUN: tl.constexpr) -> None:
    draw = tl.program_id(0)
    logits += tl.load(rows + draw) * width
    peak = tl.max(_scan(logits, width, RUN)[0])
    log_total = peak + tl.log(_total(logits, width, peak, 1.0, RUN))
    own = tl.load(logits + tl.maximum(tl.load(tokens + draw), 0))
    better = tl.zeros((RUN,), tl.int32)
    for first in range(0, width, RUN):
        token = first + tl.arange(0, RUN)
        better += (tl.load(logits + token, token < width, -float("inf")) > own).to(tl.int32)
    tl.store(out + draw * 3, own - log_total)
    tl.store(out + draw * 3 + 1, 1 + tl.sum(better))
    tl.store(out + draw * 3 + 2, log_total)
