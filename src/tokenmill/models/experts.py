"""Reads a layer's experts, however a checkpoint stores them."""

from tokenmill.backends.ops import Expert, Linear
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.models.scope import Scope

_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def count_experts(config: Config, top_k_key: str = "num_experts_per_tok") -> tuple[int, int]:
    """How many there are, and how many a token chooses."""
    keys = [key for key in ("n_routed_experts", "num_local_experts", "num_experts") if key in config]
    count, top_k = config.size(keys[0] if keys else "num_experts"), config.size(top_k_key)
    if top_k > count:
        config.fail(f"{top_k_key} is {top_k}, and there are only {count} experts")
    return count, top_k


def read_experts(scope: Scope, count: int, inner: int, width: int) -> list[Expert]:
    """Each under its own number, or all stacked, with each one's gate above its up projection."""
    if "gate_up_proj" in scope:
        # Qwen3-VL's are published with their inputs first.
        is_turned = scope.shape_of("down_proj") == (count, inner, width) != (count, width, inner)

        def stack(name: str, outputs: int, inputs: int) -> list[StoredTensor]:
            if is_turned:
                return [own.transposed() for own in scope.tensor(name, count, inputs, outputs).unstack()]
            return scope.tensor(name, count, outputs, inputs).unstack()

        widening = (both.split(inner, inner) for both in stack("gate_up_proj", 2 * inner, width))
        pairs = zip(widening, stack("down_proj", width, inner), strict=True)
        return [Expert(Linear(gate), Linear(up), Linear(down)) for (gate, up), down in pairs]
    gate, up, down = next((names for names in _NAMES if f"0.{names[0]}.weight" in scope), _NAMES[0])
    owns = (scope / index for index in range(count))
    return [
        Expert(own.linear(gate, inner, width), own.linear(up, inner, width), own.linear(down, width, inner))
        for own in owns
    ]
