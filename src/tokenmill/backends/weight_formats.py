"""Decides which format each matrix is held in. Every backend follows this policy, and formats have GGUF's names."""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tokenmill.backends.ops import Linear
from tokenmill.checkpoint.dtypes import FLOAT_TYPES

logger = logging.getLogger(__name__)

_INT8 = "q8_0"
_TARGETS = {"int8": {"plain": _INT8, "sensitive": _INT8}, "int4": {"plain": "q4_k", "sensitive": "q5_k"}}


class FormatPolicy(NamedTuple):
    """Applies the `weight_format` option to the formats that one backend has kernels for."""

    weight_format: str
    supported: Mapping[str, int]  # the bits per weight of each format

    def choose(self, layer: Linear) -> str:
        """Returns a supported format for the layer. Where a kernel is missing, that is int8."""
        stored = _INT8 if layer.weight.was_quantized else layer.weight.dtype
        if stored not in self.supported:  # rounding it to 4 bits a second time would double its error
            return _INT8
        if self.weight_format == "stored" or layer.precision == "exact":
            return stored
        target = _TARGETS[self.weight_format][layer.precision]
        if target not in self.supported:
            target = _INT8
        return target if self.supported[target] < self.supported[stored] else stored

    def warn(self, layers: Iterable[Linear]) -> None:
        """Logs which stored formats have to be widened, and which are already too narrow to quantize."""
        choices = {(layer.weight.dtype, self.choose(layer)) for layer in layers}
        if widened := {stored for stored, _ in choices if stored not in self.supported}:
            logger.warning("no kernel reads %s, so those tensors are widened to int8", _names(widened))
        kept = {stored for stored, chosen in choices if stored == chosen and stored not in FLOAT_TYPES}
        if kept and self.weight_format != "stored":
            message = "tensors in %s are already as narrow as %s, and stay as they are"
            logger.warning(message, _names(kept), self.weight_format)


def _names(formats: set[str]) -> str:
    return ", ".join(sorted(formats)).upper()
