"""Rounds integers upward."""


def ceil_div(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple
