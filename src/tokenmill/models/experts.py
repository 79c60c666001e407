"""Reads a layer's experts, however a checkpoint stores them, and how tokens are routed to them."""

from tokenmill.backends.ops import Expert, Linear, Routing
from tokenmill.checkpoint.config import Config
from tokenmill.checkpoint.tensors import StoredTensor
from tokenmill.models.scope import Scope

_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_STACKED_NAMES = {"gate_up_proj": "down_proj", "input_linear.weight": "output_linear.weight"}
_GROUP_TOP_K = {"greedy": 1, "group_limited_greedy": 1, "noaux_tc": 2}


def count_experts(config: Config, top_k_key: str = "num_experts_per_tok") -> tuple[int, int]:
    """Returns how many experts there are, and how many each token chooses."""
    keys = [key for key in ("n_routed_experts", "num_local_experts", "num_experts") if key in config]
    count, top_k = config.size(keys[0] if keys else "num_experts"), config.size(top_k_key)
    if top_k > count:
        config.fail(f"{top_k_key} is {top_k}, and there are only {count} experts")
    return count, top_k


def read_routing(config: Config, choice_bias: StoredTensor | None) -> Routing:
    """Reads the routing that DeepSeek's keys describe. The family's defaults must give topk_method and scoring_func."""
    count, top_k = count_experts(config)
    method = config.choice("topk_method", tuple(_GROUP_TOP_K))
    groups, top_groups = (1, 1) if method == "greedy" else (config.size("n_group", 1), config.size("topk_group", 1))
    if count % groups or top_groups > groups or count // groups < max(_GROUP_TOP_K[method], top_k / top_groups):
        config.fail(f"n_group ({groups}) and topk_group ({top_groups}) do not fit {top_k} of {count} experts")
    return Routing(
        top_k,
        normalizes=config.flag("norm_topk_prob", False),
        is_sigmoid=config.choice("scoring_func", ("softmax", "sigmoid")) == "sigmoid",
        scale=config.positive("routed_scaling_factor", 1),
        choice_bias=choice_bias,
        groups=groups,
        top_groups=top_groups,
        group_top_k=_GROUP_TOP_K[method],
    )


def read_experts(scope: Scope, count: int, inner: int, width: int) -> list[Expert]:
    """Reads experts that are stored one by one, or stacked with each gate above its up projection."""
    if gate_up_name := next((name for name in _STACKED_NAMES if name in scope), None):
        down_name = _STACKED_NAMES[gate_up_name]
        # Qwen3-VL's are published with their inputs first.
        is_transposed = scope.shape_of(down_name) == (count, inner, width) != (count, width, inner)

        def stack(name: str, outputs: int, inputs: int) -> list[StoredTensor]:
            if is_transposed:
                return [weight.transposed() for weight in scope.tensor(name, count, inputs, outputs).unstack()]
            return scope.tensor(name, count, outputs, inputs).unstack()

        gate_up = (both.split(inner, inner) for both in stack(gate_up_name, 2 * inner, width))
        pairs = zip(gate_up, stack(down_name, width, inner), strict=True)
        return [Expert(Linear(gate), Linear(up), Linear(down)) for (gate, up), down in pairs]
    gate, up, down = next((names for names in _NAMES if f"0.{names[0]}.weight" in scope), _NAMES[0])
    shapes = ((gate, inner, width), (up, inner, width), (down, width, inner))
    return [Expert(*((scope / index).linear(*shape) for shape in shapes)) for index in range(count)]


def read_ungated_experts(scope: Scope, count: int, inner: int, width: int) -> list[Expert]:
    """Reads experts that have only an up and a down projection, stored one by one or stacked."""

    def layers(name: str, outputs: int, inputs: int) -> list[Linear]:
        if name in scope:
            return list(map(Linear, scope.tensor(name, count, outputs, inputs).unstack()))
        return [(scope / index).linear(name, outputs, inputs) for index in range(count)]

    return [
        Expert(None, *pair)
        for pair in zip(layers("up_proj", inner, width), layers("down_proj", width, inner), strict=True)
    ]
