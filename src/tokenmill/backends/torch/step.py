"""Packs a step's tokens, positions and block tables into one array for the GPU."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.backend import Chunk, ImageInputs
from tokenmill.backends.torch.adapters import Adapter, LoraUsage
from tokenmill.backends.torch.kernels.common import BLOCK_TOKENS
from tokenmill.backends.torch.kernels.low_rank import TILE_ROWS
from tokenmill.checkpoint.tensors import Floats

# This pads a CUDA graph's batch. It reads and writes no block and no state.
_PADDING = Chunk([0], -1, 1, ())
_NO_LORAS = LoraUsage()
_NO_IMAGES = ImageInputs((), ())
_SPAN_FIELDS = 6
_SHORT_SPAN = 8
_MAX_SPLIT_ROWS = 128  # each takes memory for every partition of the longest context
# These arrays of `Step` are gathered on the host under the same names. Some hold records of several values.
_ARRAYS = ("tokens", "positions", "token_types", "table_starts", "owners", "saves", "output_rows")
_RECORD_WIDTHS = {"coordinates": 3, "sequences": 3, "tiles": 4, "output_tiles": 4}
_ALIGNMENT = 4  # or Triton would compile a kernel again for each way that its pointers can fall
_MAX_PADDING = 17 * _ALIGNMENT  # enough to align all the arrays that are uploaded together


class Bounds(NamedTuple):
    """Holds the limits that every index is checked against before a kernel sees it."""

    vocabulary: int
    context: int
    samples: int
    blocks: int
    slots: int
    num_tables: int
    received_width: int = 0
    has_axes: bool = False  # whether the model reads coordinates


class Spans(NamedTuple):
    """Describes runs of query rows, each of which attends to one sequence."""

    # For each span: first row, row count, first position, start of its block table, visible_end, first split row.
    records: Tensor
    longest: int
    split_rows: int  # 0 unless the contexts are split among programs


class Selection(NamedTuple):
    """Says which groups of tokens each row attends to, in sparse attention."""

    groups: Tensor
    group_size: int
    positions: Tensor  # each row's own place among the tokens of its groups

    def spans(self, step: "Step") -> Spans:
        """Returns a span for each row, whose context is its groups."""
        count = len(self.positions)
        rows = torch.arange(count, dtype=torch.int32, device=self.positions.device)
        ones, is_split = torch.ones_like(rows), count <= _MAX_SPLIT_ROWS
        fields = (rows, ones, self.positions, step.table_starts, 0 * ones, rows if is_split else -ones)
        return Spans(torch.stack(fields, dim=1), 1, count if is_split else 0)


@dataclass(frozen=True)
class Step:
    # For each row:
    tokens: Tensor
    positions: Tensor
    token_types: Tensor
    coordinates: Tensor
    table_starts: Tensor
    owners: Tensor  # the index of its sequence
    saves: Tensor  # the slot for the recurrent state after it, or -1
    sequences: Tensor  # for each: its first row, its count, and the slot that its state starts from, or -1
    output_rows: Tensor
    tiles: Tensor  # for each run of rows with an adapter: first row, count, and the adapter's address in two halves
    output_tiles: Tensor
    loras: LoraUsage
    received: Tensor
    image_embeddings: list[tuple[int, Tensor]]
    tables: Tensor  # each sequence's, interleaved
    spans: list[Spans]
    output_spans: list[Spans]
    num_tables: int
    longest_context: int


class _HostArrays:
    """Gathers a step's arrays on the host."""

    def __init__(self, by_row: bool, has_axes: bool) -> None:
        self._by_row, self._has_axes = by_row, has_axes
        self.coordinates, self.token_types = array("i"), array("i")
        self.image_embeddings: list[tuple[int, Floats]] = []
        self.tokens, self.positions, self.table_starts, self.owners, self.saves = (array("i") for _ in range(5))
        self.sequences, self.output_rows, self.tables, self.tiles, self.output_tiles = (array("i") for _ in range(5))
        self.spans: list[tuple[int, ...]] = []
        self.output_spans: list[tuple[int, ...]] = []

    def add(self, chunk: Chunk) -> None:
        row, count, first, outputs = len(self.tokens), len(chunk.tokens), chunk.first_position, chunk.num_outputs
        self._add_rows(self.spans, self.tiles, chunk, row, count)
        self._add_rows(self.output_spans, self.output_tiles, chunk, len(self.output_rows), outputs)
        # The embedding kernel reads ~i as the token of sample i.
        self.tokens.fromlist([token if isinstance(token, int) else ~token.sample_index for token in chunk.tokens])
        self.positions.extend(range(first, first + count))
        self.token_types.fromlist([chunk.token_type] * count)
        images = chunk.images or _NO_IMAGES
        self.image_embeddings += [(row + offset, features) for offset, features in images.image_embeddings]
        if self._has_axes:
            text_coordinates = (index // 3 for index in range(3 * first, 3 * (first + count)))
            self.coordinates.extend(images.coordinates or text_coordinates)
        self.table_starts.fromlist([len(self.tables)] * count)
        self.owners.fromlist([len(self.sequences) // 3] * count)
        slots = dict(chunk.states)
        self.saves.extend(slots.get(position + 1, -1) for position in range(first, first + count))
        self.sequences.fromlist([row, count, slots.get(first, -1)])
        self.output_rows.extend(range(row + count - outputs, row + count))
        tables = chunk.tables
        self.tables.fromlist(tables[0] if len(tables) == 1 else [*chain(*zip(*tables, strict=True))])

    def pad_to(self, rows: int) -> None:
        for _ in range(rows - len(self.tokens)):
            self.add(_PADDING)
        self.output_spans += [(row, 1, -1, 0, 0) for row in range(len(self.output_rows), rows)]
        for values, width in ((self.output_rows, 1), (self.sequences, 3), (self.tiles, 4), (self.output_tiles, 4)):
            values.fromlist([0] * (rows * width - len(values)))

    def _add_rows(self, spans: list[tuple[int, ...]], tiles: "array[int]", chunk: Chunk, row: int, count: int) -> None:
        """Adds the spans and adapter tiles for the chunk's last `count` tokens, whose rows start at `row`."""
        first, visible_end = chunk.first_position + len(chunk.tokens) - count, chunk.visible_end
        if self._by_row:
            spans += [(row + i, 1, first + i, len(self.tables), visible_end) for i in range(count)]
        elif count:
            spans.append((row, count, first, len(self.tables), visible_end))
        if isinstance(chunk.adapter, Adapter):
            address = divmod(chunk.adapter.words.data_ptr(), 2**31)
            for i in range(0, count, TILE_ROWS.value):
                tiles.fromlist([row + i, min(count - i, TILE_ROWS.value), *address])


def build_step(
    chunks: Sequence[Chunk],
    bounds: Bounds,
    upload: Callable[[NDArray[np.int32]], Tensor],
    received: Tensor | None = None,
    loras: LoraUsage = _NO_LORAS,
    graph_rows: int = 0,
) -> Step:
    """Checks the chunks, and uploads what the kernels need to know of them.

    With `graph_rows`, each token is a separate span, so that all steps of that size have the same layout.
    """
    host = _HostArrays(by_row=bool(graph_rows), has_axes=bounds.has_axes)
    for chunk in chunks:
        _check(chunk, bounds)
        host.add(chunk)
    _require_within(host.tokens, -bounds.samples, bounds.vocabulary, "token id")
    _require_within(host.tables, -1, bounds.blocks, "block")
    if graph_rows:
        host.pad_to(graph_rows)
    received_shape = (len(host.tokens), bounds.received_width)
    if received is not None and received.shape != received_shape:
        raise ValueError("the hidden states do not fit the step")

    groups = [*_group(host.spans), *_group(host.output_spans)]
    parts = [getattr(host, name) for name in (*_ARRAYS, *_RECORD_WIDTHS)]
    *others, tables = _upload_together([*parts, *(array("i", chain(*group)) for group in groups), host.tables], upload)
    views = iter(others)

    def spans(group: Sequence[tuple[int, ...]]) -> Spans:
        longest = max((span[1] for span in group), default=0)
        return Spans(next(views).view(-1, _SPAN_FIELDS), longest, _split_rows(group))

    return Step(
        **{name: next(views) for name in _ARRAYS},
        **{name: next(views).view(-1, width) for name, width in _RECORD_WIDTHS.items()},
        received=tables.new_zeros(received_shape, dtype=torch.float32) if received is None else received,
        spans=[*map(spans, groups[:2])],
        output_spans=[*map(spans, groups[2:])],
        tables=tables,
        image_embeddings=[
            (row, upload(features.view(np.int32)).view(torch.float32)) for row, features in host.image_embeddings
        ],
        loras=loras,
        num_tables=bounds.num_tables,
        longest_context=bounds.context,
    )


def max_input_length(rows: int, bounds: Bounds) -> int:
    """Returns the length of the longest array that a graph with this many rows can need."""
    blocks = bounds.num_tables * ceil_div(bounds.context, BLOCK_TOKENS.value)
    per_row = len(_ARRAYS) + sum(_RECORD_WIDTHS.values()) + 2 * _SPAN_FIELDS  # a span and an output span
    return rows * (per_row + blocks) + _MAX_PADDING


def _group(spans: Sequence[tuple[int, ...]]) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]]]:
    """Separates the spans that have too few rows to keep the GPU busy, whose contexts get split, from the others."""
    short, long, split_rows = [], [], 0
    for span in spans:
        if span[1] <= min(_SHORT_SPAN, _MAX_SPLIT_ROWS - split_rows):
            short.append((*span, split_rows))
            split_rows += span[1]
        else:
            long.append((*span, -1))
    return short, long


def _split_rows(group: Sequence[tuple[int, ...]]) -> int:
    return sum(span[1] for span in group if span[5] >= 0)


def _upload_together(parts: Sequence["array[int]"], upload: Callable[[NDArray[np.int32]], Tensor]) -> list[Tensor]:
    whole, starts = array("i"), []
    for part in parts:
        starts.append(len(whole))
        whole += part + array("i", [0] * (_ALIGNMENT - len(part) % _ALIGNMENT))
    on_device = upload(np.frombuffer(whole, np.int32))
    # The tables, which come last, stay open-ended: a graph that is captured with none is replayed with many.
    views = [on_device[start : start + len(part)] for start, part in zip(starts[:-1], parts, strict=False)]
    return [*views, on_device[starts[-1] :]]


def _check(chunk: Chunk, bounds: Bounds) -> None:
    end = chunk.first_position + len(chunk.tokens)
    if not (0 <= chunk.first_position < end <= bounds.context and 0 <= chunk.num_outputs <= len(chunk.tokens)):
        raise ValueError("position out of range")
    coordinates, visible_end = (chunk.images or _NO_IMAGES).coordinates, chunk.visible_end
    if len(coordinates) not in (0, 3 * len(chunk.tokens)) or visible_end > bounds.context:
        raise ValueError("the images do not fit the chunk")
    if len(chunk.tables) != bounds.num_tables or len(chunk.tables[0]) * BLOCK_TOKENS.value < max(end, visible_end):
        raise ValueError("the block tables do not cover the chunk")
    if not all(0 <= slot < bounds.slots for _, slot in chunk.states):
        raise ValueError("state slot out of range")


def _require_within(indexes: "array[int]", low: int, end: int, name: str) -> None:
    values = np.frombuffer(indexes, np.int32)
    if len(values) and not low <= values.min() <= values.max() < end:
        raise ValueError(f"{name} out of range")
