"""Defines the blocks that model families share. They hold weights, and name no device or format."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Generic, Protocol, TypeAlias

from tokenmill.backends.ops import Activation, Collective, Expert, Index, Linear, Norm, Ops, Routing, Tensor
from tokenmill.checkpoint.tensors import StoredTensor

PRODUCT = Activation("scale")  # as a gate, it multiplies by its input as it is


class Composite(Protocol):
    def __call__(self, step: "Step[Tensor]", x: Tensor) -> Tensor: ...


class Source(Protocol):
    def __call__(self, step: "Step[Tensor]") -> Tensor: ...


# A tuple runs in order, and None changes nothing.
Block: TypeAlias = "Linear | Norm | Activation | Composite | tuple[Block, ...] | None"


class Step(Generic[Tensor]):
    """Runs one forward pass, and holds the tensors that many of its layers read, such as RoPE's angles."""

    def __init__(self, ops: Ops[Tensor]) -> None:
        self.ops = ops
        self._by_token: dict[object, Tensor] = {}
        self._by_output: dict[object, Tensor] | None = None

    def run(self, block: Block, x: Tensor) -> Tensor:
        match block:
            case None:
                return x
            case Linear():
                return self.ops.linear(x, block)[0]
            case Norm():
                return self.ops.normalize(x, block)
            case Activation():
                return self.ops.activate(x, block)
            case tuple():
                for part in block:
                    x = self.run(part, x)
                return x
        return block(self, x)

    def share(self, key: object, compute: Callable[[], Tensor]) -> None:
        if key not in self._by_token:
            self._by_token[key] = compute()

    def shared(self, key: object) -> Tensor:
        if self._by_output is None:
            return self._by_token[key]
        if key not in self._by_output:
            self._by_output[key] = self.ops.select_outputs(self._by_token[key])
        return self._by_output[key]

    def keep_outputs(self, x: Tensor) -> Tensor:
        """Returns only the rows that need logits, and makes the shared tensors do likewise from now on."""
        self._by_output = {}
        return self.ops.select_outputs(x)


@dataclass(frozen=True, eq=False)
class Stage:
    """Runs blocks on rows that the caller supplies."""

    width: int  # of its input
    blocks: Block

    def __call__(self, ops: Ops[Tensor]) -> Tensor:
        return Step(ops).run(self.blocks, ops.receive(self.width))


def walk(block: object) -> Iterator[object]:
    """Yields the block and everything that it is made of, down to its layers."""
    yield block
    if is_dataclass(block) and not isinstance(block, Linear | StoredTensor):
        block = list(vars(block).values())
    for part in block if isinstance(block, tuple | list) else ():
        yield from walk(part)


def layers_of(block: Block) -> list[Linear]:
    return [part for part in walk(block) if isinstance(part, Linear)]


def scaled(factor: float) -> Activation | None:
    return None if factor == 1 else Activation("scale", factor)


@dataclass(frozen=True)
class Residual:
    blocks: tuple[Block, ...]
    scale: float = 1

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        return step.ops.add(x, step.run(self.blocks, x), self.scale)


@dataclass(frozen=True)
class Sum:
    first: Block
    second: Block

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        return step.ops.add(step.run(self.first, x), step.run(self.second, x))


@dataclass(frozen=True)
class Exchanged:
    """Runs one rank's shard of a block, and then a collective that completes its output."""

    block: Block
    collective: Collective
    width: int

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        return step.ops.exchange(step.run(self.block, x), self.collective, self.width)


@dataclass(frozen=True)
class Lookup:
    """Looks up each token's row of a table."""

    table: Linear

    def __call__(self, step: Step[Tensor]) -> Tensor:
        return step.ops.embed(self.table)


@dataclass(frozen=True)
class Keep:
    """Computes a tensor that later blocks find under `key`, and leaves x as it is."""

    key: str
    width: int
    block: Block

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        step.share(self.key, lambda: step.run(self.block, x))
        return x


@dataclass(frozen=True)
class AddEmbeddings:
    """Adds learned embeddings of the tokens' positions or types."""

    table: Linear
    index: Index = "position"

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        return step.ops.add(x, step.ops.embed(self.table, self.index))


@dataclass(frozen=True)
class ImageEmbeddings:
    """Puts one part of the images' features into their tokens' rows. Only DeepStack has more than one part."""

    part: int
    parts: int

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        return step.ops.add_image_embeddings(x, self.part, self.parts)


@dataclass(frozen=True)
class Send:
    """Hands the hidden states to the caller of the forward pass."""

    every_token: bool  # if false, only the tokens that get logits

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        step.ops.send(x)
        return x


@dataclass(frozen=True)
class ConcatenateReceived:
    """Normalizes each token's embedding and the hidden state that came with it, and concatenates them for MTP."""

    embedding_norm: Norm
    received_norm: Norm

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        received = step.run(self.received_norm, step.ops.receive(self.received_norm.width))
        return step.ops.join_heads(step.run(self.embedding_norm, x), received, 1)


@dataclass(frozen=True)
class GatedMlp:
    layers: Expert
    activation: Activation
    output_gate: Linear | None = None  # its sigmoid scales the output

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        ops = step.ops
        gate, up = ops.linear(x, *self.layers.first_layers)
        out = step.run(self.layers.down, ops.activate(gate, self.activation, up))
        return ops.activate(step.run(self.output_gate, x), Activation("sigmoid"), out) if self.output_gate else out


@dataclass(frozen=True)
class Mixture:
    """Runs a mixture of experts."""

    router: Block
    routing: Routing
    experts: Sequence[Expert]
    activation: Activation
    before_experts: Block = None  # applied to the experts' input, and not to the router's

    def __call__(self, step: Step[Tensor], x: Tensor) -> Tensor:
        scores = step.run(self.router, x)
        return step.ops.experts(step.run(self.before_experts, x), scores, self.routing, self.experts, self.activation)
