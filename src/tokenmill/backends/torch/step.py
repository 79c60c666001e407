"""A step's tokens, positions and block tables, as one array for the device."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.backends.backend import Chunk
from tokenmill.backends.torch.kernels.common import BLOCK_TOKENS

# Fills a CUDA graph's batch. It reads and writes no block and no state.
PADDING = Chunk([0], -1, 1, ())
_SHORT_SPAN = 8
_MOST_SPLIT_ROWS = 128  # each takes memory for every piece of the longest context
_ALIGNMENT = 4  # or Triton would compile a kernel again for each way that its pointers can fall


class Bounds(NamedTuple):
    """Every index is checked against these before a kernel sees it."""

    vocabulary: int
    context: int
    draws: int
    blocks: int
    slots: int
    num_tables: int


class Spans(NamedTuple):
    """Runs of rows that attend to one sequence each."""

    records: Tensor  # the first row, the count, the first position, the table's start and the first split row
    longest: int
    split_rows: int  # 0 for spans whose contexts are not shared among programs


@dataclass(frozen=True)
class Step:
    # For each row:
    tokens: Tensor
    positions: Tensor
    table_starts: Tensor
    owners: Tensor  # its sequence
    saves: Tensor  # the slot for the recurrent state after it, or -1
    sequences: Tensor  # for each: its first row, its count, and the slot that its state starts from, or -1
    output_rows: Tensor
    tables: Tensor  # each sequence's, interleaved
    spans: list[Spans]
    output_spans: list[Spans]
    num_tables: int
    longest_context: int


def describe(chunks: Sequence[Chunk], bounds: Bounds, upload: Callable[[NDArray[np.int32]], Tensor]) -> Step:
    """Steps whose chunks have the same lengths lie alike in the array, so one graph can replay them all."""
    tokens, positions, table_starts, owners, saves, sequences, output_rows, tables = (array("i") for _ in range(8))
    spans: list[tuple[int, ...]] = []
    output_spans: list[tuple[int, ...]] = []
    for owner, chunk in enumerate(chunks):
        row, count, first, outputs = len(tokens), len(chunk.tokens), chunk.first_position, chunk.num_outputs
        if chunk is not PADDING:
            _check(chunk, bounds)
        spans.append((row, count, first, len(tables)))
        if outputs:
            output_spans.append((len(output_rows), outputs, first + count - outputs, len(tables)))
        tokens.fromlist(chunk.tokens)
        positions.extend(range(first, first + count))
        table_starts.fromlist([len(tables)] * count)
        owners.fromlist([owner] * count)
        slots = dict(chunk.states)
        saves.extend(slots.get(position + 1, -1) for position in range(first, first + count))
        sequences.fromlist([row, count, slots.get(first, -1)])
        output_rows.extend(range(row + count - outputs, row + count))
        tables.fromlist(chunk.tables[0] if len(chunk.tables) == 1 else [*chain(*zip(*chunk.tables, strict=True))])
    _require_within(tokens, -bounds.draws, bounds.vocabulary, "token id")
    _require_within(tables, -1, bounds.blocks, "block")

    groups = [*_group(spans), *_group(output_spans)]
    records = [array("i", chain(*group)) for group in groups]
    parts = [tokens, positions, table_starts, owners, saves, sequences, output_rows, *records, tables]
    views = _upload_together(parts, upload)
    described = [
        Spans(view.view(-1, 5), max((span[1] for span in group), default=0), _split_rows(group))
        for view, group in zip(views[7:11], groups, strict=True)
    ]
    return Step(
        *views[:5],
        sequences=views[5].view(-1, 3),
        output_rows=views[6],
        tables=views[11],
        spans=described[:2],
        output_spans=described[2:],
        num_tables=bounds.num_tables,
        longest_context=bounds.context,
    )


def room_for(sequences: int, bounds: Bounds) -> int:
    """The longest array that so many chunks of one token can make."""
    return sequences * (19 + bounds.num_tables * -(-bounds.context // BLOCK_TOKENS.value)) + 12 * _ALIGNMENT


def _group(spans: Sequence[tuple[int, ...]]) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """The spans that have too few rows to keep the device busy by themselves, and the others."""
    short, long, split_rows = [], [], 0
    for span in spans:
        if span[1] <= min(_SHORT_SPAN, _MOST_SPLIT_ROWS - split_rows):
            short.append((*span, split_rows))
            split_rows += span[1]
        else:
            long.append((*span, -1))
    return short, long


def _split_rows(group: Sequence[tuple[int, ...]]) -> int:
    return sum(span[1] for span in group if span[4] >= 0)


def _upload_together(parts: Sequence["array[int]"], upload: Callable[[NDArray[np.int32]], Tensor]) -> list[Tensor]:
    whole, starts = array("i"), []
    for part in parts:
        starts.append(len(whole))
        whole += part + array("i", [0] * (_ALIGNMENT - len(part) % _ALIGNMENT))
    on_device = upload(np.frombuffer(whole, np.int32))
    # The tables, which come last, stay open-ended: a graph that is captured with none is replayed with many.
    return [on_device[start : start + len(part)] for start, part in zip(starts[:-1], parts, strict=False)] + [
        on_device[starts[-1] :]
    ]


def _check(chunk: Chunk, bounds: Bounds) -> None:
    end = chunk.first_position + len(chunk.tokens)
    if not (0 <= chunk.first_position < end <= bounds.context and 0 <= chunk.num_outputs <= len(chunk.tokens)):
        raise ValueError("position out of range")
    if len(chunk.tables) != bounds.num_tables or len(chunk.tables[0]) * BLOCK_TOKENS.value < end:
        raise ValueError("the block tables do not cover the chunk")
    if not all(0 <= slot < bounds.slots for _, slot in chunk.states):
        raise ValueError("state slot out of range")


def _require_within(indexes: "array[int]", low: int, end: int, name: str) -> None:
    values = np.frombuffer(indexes, np.int32)
    if len(values) and not low <= values.min() <= values.max() < end:
        raise ValueError(f"{name} out of range")
