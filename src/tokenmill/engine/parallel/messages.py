"""What the engine's process tells a rank, beside a backend's own plain data."""

from typing import NamedTuple

from tokenmill.checkpoint.adapter import Rescale
from tokenmill.checkpoint.tensors import Floats
from tokenmill.options import Options

# An adapter's lora_a, lora_b, scale and rescaling, by its layer's place in the whole model.
Updates = dict[int, tuple[Floats, Floats, float, Rescale | None]]


class Assignment(NamedTuple):
    model: str
    folder: str  # where relative paths start
    options: Options
    sees: bool
    rank: int  # a stage's are consecutive
    place_on_machine: int
    neighbours: int  # the ranks on its machine, with itself
    most_threads: int  # unless the options say
