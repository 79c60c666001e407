"""Defines what the engine asks of a device. Only plain data passes between the two."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

from tokenmill.arithmetic import ceil_div
from tokenmill.backends.ops import HiddenStates, Linear, Model, Stage
from tokenmill.checkpoint.adapter import LowRank
from tokenmill.checkpoint.tensors import Floats
from tokenmill.options import Options
from tokenmill.sampling_params import SamplingParams

_GREEDY_BELOW = 1e-5  # any lower temperature means greedy sampling
_XTC_THRESHOLD = 0.1
NO_LOGPROBS = -1


class PendingToken(NamedTuple):
    """Stands for a token that a backend which runs ahead is still sampling, and will fill in by itself."""

    sample_index: int  # among the requests of the latest call to `sample`


class ImageInputs(NamedTuple):
    """Holds the image embeddings and positions of a chunk that has images."""

    image_embeddings: Sequence[tuple[int, Floats]]  # for each image: its first row here, and its flattened features
    coordinates: Sequence[int]  # three M-RoPE positions for each token, or none if all equal its position


class Chunk(NamedTuple):
    """Holds consecutive tokens of one sequence. The last `num_outputs` of them get a row of logits."""

    tokens: Sequence[int | PendingToken]
    first_position: int
    num_outputs: int
    tables: Sequence[list[int]]  # a block table for each of `Footprint.windows`; blocks behind a window are not read
    # For a recurrent model, (position, slot) pairs: the state to resume from, unless the chunk starts at position 0,
    # and then the states to save. The last is at the chunk's end.
    states: Sequence[tuple[int, int]] = ()
    adapter: object | None = None
    images: ImageInputs | None = None
    visible_end: int = 0  # tokens attend to all keys before this position, even to later ones
    token_type: int = 0  # 1 in the second text of a pair
    preceding: Sequence[int] = ()  # the tokens just before it, as far as an n-gram reaches


class EncoderChunk(NamedTuple):
    """Holds consecutive rows of an encoder's input, which has `total` rows that all attend to each other."""

    rows: HiddenStates
    first: int
    total: int
    coordinates: Sequence[int]
    cache_start: int  # where the input's keys and values start in the encoder's cache, at a block's edge

    def as_chunk(self, block_size: int) -> Chunk:
        table = list(range(self.cache_start // block_size, ceil_div(self.cache_start + self.total, block_size)))
        images = ImageInputs((), self.coordinates)
        return Chunk([0] * len(self.rows), self.first, 0, [table], images=images, visible_end=self.total)


class SampleRequest(NamedTuple):
    """Asks for a token to be sampled from a row of logits, or, without a `sampler`, for `token` to be scored."""

    row: int
    sampler: object | None
    token: int
    position: int
    top_logprobs: int  # or NO_LOGPROBS
    banned: Sequence[int] = ()
    history: Sequence[int] = ()  # only where there are penalties: the prompt, then the output
    prompt_length: int = 0
    allowed: bytes | None = None  # a bit for each token, the lowest first
    # DRY's (token, amount to subtract), each token once. One beyond a draft model's vocabulary is skipped.
    penalties: Sequence[tuple[int, float]] = ()


class Sampling(NamedTuple):
    """Holds the sampling parameters of one sequence, with every default filled in."""

    temperature: float  # 0 is greedy
    top_p: float
    min_p: float
    top_k: int  # 0 for all
    typical_p: float
    top_n_sigma: float  # off at 0 or less
    xtc_probability: float
    xtc_threshold: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: list[tuple[int, float]]
    seed: int
    choice: int

    @classmethod
    def of(cls, params: SamplingParams, seed: int, choice: int) -> Self:
        temperature = 1.0 if params.temperature is None else params.temperature
        return cls(
            temperature=0.0 if temperature < _GREEDY_BELOW else temperature,
            top_p=params.top_p or 1.0,
            min_p=params.min_p or 0.0,
            top_k=max(params.top_k or 0, 0),
            typical_p=params.typical_p or 1.0,
            top_n_sigma=params.top_n_sigma or 0.0,
            xtc_probability=params.xtc_probability or 0.0,
            xtc_threshold=_XTC_THRESHOLD if params.xtc_threshold is None else params.xtc_threshold,
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=list((params.logit_bias or {}).items()),
            seed=seed % 2**64,
            choice=choice,
        )


# The token (-1 if the logits were not finite), its logprob, its rank, and the top logprobs.
SampleResult = tuple[int, float, int, list[tuple[int, float]]]


@dataclass(frozen=True)
class Footprint:
    """Says how much memory a model will need on a device."""

    free_bytes: int
    weight_bytes: int
    weight_bytes_per_step: int  # for one token: without tables that are only looked up, or idle experts
    bytes_per_token: int  # of a step's activations
    bytes_per_output: int
    block_bytes: int
    block_size: int
    windows: tuple[int | None, ...] = (None,)  # for each block table, how far back its layers look
    state_bytes: int = 0  # of one sequence's recurrent state
    step_tokens: int = 256  # enough rows to be compute-bound; more only make other streams wait
    pages_on_demand: bool = True  # if false, a pool takes all its memory at the start
    block_padding: int = 0  # memory that a block takes beyond its `block_bytes` of keys and values

    @property
    def padded_block_bytes(self) -> int:
        return self.block_bytes + self.block_padding

    def with_companion(self, other: "Footprint") -> "Footprint":
        """Returns the footprint of both models, whose caches hold the same number of tokens and slots."""
        summed = ("weight_bytes", "bytes_per_token", "bytes_per_output", "state_bytes")
        sums = {name: getattr(self, name) + getattr(other, name) for name in summed}
        for name in ("block_bytes", "block_padding"):
            sums[name] = getattr(self, name) + ceil_div(getattr(other, name) * len(other.windows), len(self.windows))
        return replace(self, **sums)

    def blocks_for(self, tokens: int, step_tokens: int) -> int:
        """Returns the largest number of blocks that a sequence holds on its way to this length."""
        spans = (tokens if window is None else window + step_tokens + self.block_size - 2 for window in self.windows)
        return sum(ceil_div(min(span, tokens), self.block_size) for span in spans)


class Encoder(Protocol):
    """Runs a vision encoder's stages. Its cache holds the keys and values of the inputs in progress."""

    max_rows: int  # of a chunk
    nbytes: int  # its weights, and all that it works in

    def run(self, stage: Stage, chunk: EncoderChunk) -> HiddenStates: ...

    def release_idle_memory(self) -> None: ...


class ForwardBackend(Protocol):
    """Runs a model's forward passes, which is all that pooling needs."""

    @property
    def footprint(self) -> Footprint: ...

    def describe(self) -> str:
        """Returns the device and the formats, as the start-up log shows them."""

    def load(self, num_blocks: int, num_slots: int, max_model_len: int, max_step_tokens: int) -> None: ...

    def forward(self, chunks: Sequence[Chunk], received: HiddenStates | None = None) -> None: ...

    def sent(self) -> HiddenStates:
        """Returns the hidden states that the model passed to `Ops.send` in the last forward pass."""

    def release(self, blocks: Iterable[int], slots: Iterable[int]) -> None:
        """Gives the memory of unused blocks and state slots back to the system."""

    def interrupt(self) -> None:
        """Makes the forward pass in progress, and any later one, raise. Any thread may call it."""

    def close(self) -> None:
        """Frees whatever would not be freed with the object itself."""


class Backend(ForwardBackend, Protocol):
    """Runs a model on one device, and samples from its logits."""

    @property
    def runs_ahead(self) -> bool:
        """Tells whether `forward` and `sample` only queue their work, so that the next step can be queued behind it."""

    @property
    def adaptable(self) -> Iterable[Linear]:
        """Returns the layers that a LoRA adapter may change."""

    def companion(self, model: Model, options: Options) -> "Backend":
        """Returns a backend for a draft model, to be loaded after this one. Weights that both use are held once."""

    def encoder(self, stages: Sequence[Stage], max_length: int, options: Options) -> Encoder:
        """Returns an encoder that shares this model's device, and is loaded with it."""

    def make_adapter(self, updates: Mapping[Linear, LowRank]) -> object:
        """Loads a LoRA adapter, from any thread. Its memory is freed with the last reference to it."""

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Copies each (source, target) pair of KV blocks, in order."""

    def limit_vocabulary(self, size: int) -> None:
        """Allows later passes to save time by giving every token from this id on a logit of minus infinity."""

    def edit_logits(self, row: int, edit: Callable[[Floats], None]) -> None:
        """Lets `edit` change a row of the last forward pass's logits in place."""

    def make_sampler(self, sampling: Sampling) -> object: ...

    def sample(self, requests: Sequence[SampleRequest]) -> Iterable[SampleResult]:
        """Samples from the last forward pass's logits, whose rows are in the order of its chunks.

        It may only queue the work. Iterating over the results waits for them.
        """

    def measure_bandwidth(self) -> float:
        """Returns the bytes per second at which the device can read the weights when it does nothing else."""


class DeviceBackend(Backend, Protocol):
    """Keeps its caches in this process, so that they can be copied to and from the disk."""

    @property
    def arithmetic(self) -> str:
        """Names what decides the bits of its results, beside the model, the weight format and this package's code."""

    def read_cache(self, table: int | None, index: int) -> bytes:
        """Returns a copy of a block of this block table or, without one, of a state slot."""

    def write_cache(self, table: int | None, index: int, data: bytes) -> None:
        """Fills a block or a slot with what `read_cache` returned."""
