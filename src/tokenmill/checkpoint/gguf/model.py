"""Holds a GGUF model while its keys and tensors are translated to Hugging Face's."""

from collections.abc import Mapping
from typing import Any, NoReturn

from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.dtypes import FLOAT_TYPES
from tokenmill.checkpoint.tensors import StoredTensor, unpair

_MAX_LAYERS = 4096


def keys_under(metadata: Config, name: str) -> Config:
    prefix = f"{name}."
    values = {key.removeprefix(prefix): value for key, value in metadata.values.items() if key.startswith(prefix)}
    return Config(f"{metadata.source}: {name}", values)


def check_tensors(metadata: Config, tensors: Mapping[str, StoredTensor]) -> None:
    for name, tensor in tensors.items():
        if 0 in tensor.shape or (len(tensor.shape) == 1 and tensor.dtype not in FLOAT_TYPES):
            metadata.fail(f"{name} is empty, or is a vector that is not in floats; convert the model again")


class GgufModel:
    """Holds the GGUF keys, the config that is built from them, and the tensors under their GGUF names."""

    def __init__(self, metadata: Config, architecture: str, tensors: Mapping[str, StoredTensor]) -> None:
        self.keys = keys_under(metadata, architecture)
        self.config: dict[str, Any] = {}
        self._metadata, self._prefix = metadata, f"{architecture}."

        self._blocks = self.keys.size("block_count", high=_MAX_LAYERS)
        # The last blocks may be multi-token prediction (MTP) heads.
        self.depth = self._blocks - self.keys.size("nextn_predict_layers", 0, low=0, high=self._blocks - 1)
        self.width = self.keys.size("embedding_length")
        self.heads = self.uniform("attention.head_count")
        self.head_dim = self.keys.size("attention.key_length", self.width // self.heads)
        kv_heads = self.by_layer("attention.head_count_kv", self.heads, low=0)  # 0 in a layer without attention
        self.head_shapes = [(count, self.head_dim) for count in kv_heads]  # each layer's keys have this shape
        mtp_blocks = tuple(f"blk.{index}." for index in range(self.depth, self._blocks))
        self.tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(mtp_blocks)}

    def copy(self, **keys: str) -> None:
        """Sets each config key from a GGUF key.

        A zero is skipped, since converters write it for a setting that is off.
        """
        self.config |= {ours: self.keys.positive(theirs) for ours, theirs in keys.items() if self.keys.get(theirs)}

    def by_layer(self, key: str, default: int | None = None, low: int = 1) -> list[int]:
        """Returns a size for each layer, from a key that holds one value or a value for each block."""
        values = self.keys.get(key)
        if not isinstance(values, list):
            return [self.keys.size(key, default, low=low)] * self.depth
        if len(values) != self._blocks:
            self.keys.fail(f"{key} has {len(values)} values for {self._blocks} blocks; convert the model again")
        return [Config(self.keys.source, {key: value}).size(key, low=low) for value in values[: self.depth]]

    def uniform(self, key: str, default: int | None = None, low: int = 1) -> int:
        sizes = self.by_layer(key, default, low)
        if len(set(sizes)) > 1:
            self.refuse(f"{key} that differs between layers")
        return sizes[0]

    def flags(self, key: str) -> list[bool]:
        """Returns a flag for each layer, from a key that holds one for each block."""
        return [bool(flag) for flag in self.keys.choices(key, (False, True), self._blocks)[: self.depth]]

    def require(self, key: str, value: object) -> None:
        """Refuses the model if it sets this key to any other value."""
        if self.keys.get(key, value) != value:
            self.refuse(key)

    def refuse(self, key: str) -> NoReturn:
        self._metadata.fail(f"{self._prefix}{key} is not supported for this architecture")

    def misshapen(self, name: str) -> NoReturn:
        shape = list(self.tensors[name].shape)
        self._metadata.fail(f"{name} has the shape {shape}, which does not fit the metadata; convert the model again")

    def has(self, layer: int, name: str) -> bool:
        return f"blk.{layer}.{name}" in self.tensors

    def named(self, stem: str) -> list[str]:
        """Returns the names of the weights and biases with this stem, in every layer."""
        names = (f"blk.{layer}.{stem}.{suffix}" for layer in range(self.depth) for suffix in ("weight", "bias"))
        return [name for name in names if name in self.tensors]

    def unfuse(self, name: str, **rows: int | None) -> None:
        """Splits a fused tensor, if it is there, into named runs of rows. A size of None takes the remaining rows."""
        if name not in self.tensors:
            return
        tensor = self.tensors[name]
        left = tensor.shape[0] - sum(count or 0 for count in rows.values())
        sizes = [left if count is None else count for count in rows.values()]
        if len(tensor.shape) > 2 or min(sizes) < 1 or sum(sizes) != tensor.shape[0]:
            self.misshapen(name)
        layer, _, suffix = name.rsplit(".", 2)
        del self.tensors[name]
        self.tensors |= {
            f"{layer}.{stem}.{suffix}": part for stem, part in zip(rows, tensor.split(*sizes), strict=True)
        }

    def unpair_heads(self, rope_dim: int, *, undo: bool = False) -> None:
        """Reorders the query and key projections from RoPE's interleaved layout to its rotate-half layout."""
        for name in self.named("attn_q") + self.named("attn_k"):
            tensor = self.tensors[name]
            if len(tensor.shape) > 2 or tensor.shape[0] % self.head_dim or rope_dim > self.head_dim:
                self.misshapen(name)
            self.tensors[name] = unpair(tensor, self.head_dim, rope_dim, undo=undo)
