"""Defines what the engine's process tells a rank, beside a backend's own plain data."""

from typing import NamedTuple

from tokenmill.checkpoint.adapter import Rescale
from tokenmill.checkpoint.tensors import Floats
from tokenmill.options import Options

# An adapter's lora_a, lora_b, scale and rescaling, by its layer's place in the whole model.
Updates = dict[int, tuple[Floats, Floats, float, Rescale | None]]


class RankConfig(NamedTuple):
    """Tells a rank which model to load, and where it stands among the others."""

    model: str
    folder: str  # where relative paths start
    options: Options
    has_vision: bool
    rank: int  # the ranks of one pipeline stage are consecutive
    local_rank: int
    workers_per_node: int  # the ranks on its machine, with itself
    max_threads: int  # unless the options say
