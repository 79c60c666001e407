"""Rounds integers upward, and compares lists of them."""

from collections.abc import Sequence


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def common_prefix_length(first: Sequence[int], second: Sequence[int]) -> int:
    if first is second:
        return len(first)
    for place, (token, other) in enumerate(zip(first, second, strict=False)):
        if token != other:
            return place
    return min(len(first), len(second))
