"""What the engine asks of a device. Only plain data crosses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol, Self

from tokenmill.backends.ops import Linear, Model, Stage
from tokenmill.checkpoint.adapter import LowRank
from tokenmill.checkpoint.tensors import Floats
from tokenmill.options import Options
from tokenmill.sampling_params import SamplingParams

_GREEDY_BELOW = 1e-5  # a temperature
NO_LOGPROBS = -1


class PendingToken(NamedTuple):
    """Stands for a token that a backend which runs ahead is still sampling, and will fill in by itself."""

    sample_index: int  # among the requests of the latest call to `sample`


class ImageInputs(NamedTuple):
    """What images change about a chunk."""

    image_embeddings: Sequence[tuple[int, Floats]]  # the first of the chunk's rows that has features, and those, flat
    coordinates: Sequence[int]  # three for each token, or none where they are its position
    sees_until: int  # its tokens see the keys before this position, even later ones


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence. The last `num_outputs` of them get a row of logits."""

    tokens: Sequence[int | PendingToken]
    first_position: int
    num_outputs: int
    tables: Sequence[list[int]]  # blocks, for each of `Footprint.windows`; those behind a window are not read
    # For a recurrent model, positions and slots: where the state is at the start, unless that is position 0, and
    # where to leave later ones. The last is at the chunk's end.
    states: Sequence[tuple[int, int]] = ()
    adapter: object | None = None
    images: ImageInputs | None = None


class EncoderChunk(NamedTuple):
    """Consecutive rows of an encoder's input, all of which see each other."""

    rows: Floats
    first: int
    total: int
    coordinates: Sequence[int]

    def as_chunk(self, block_size: int) -> Chunk:
        table = list(range(-(-self.total // block_size)))
        return Chunk([0] * len(self.rows), self.first, 0, [table], images=ImageInputs((), self.coordinates, self.total))


class SampleRequest(NamedTuple):
    """What to do with a row of logits: draw a token with `sampler`, or without one score `token`."""

    row: int
    sampler: object | None
    token: int
    position: int
    top_logprobs: int  # or NO_LOGPROBS
    banned: Sequence[int] = ()
    history: Sequence[int] = ()  # only where there are penalties: the prompt, then the output
    prompt_length: int = 0
    allowed: bytes | None = None  # a bit for each token, the lowest first


class Sampling(NamedTuple):
    """How one choice draws its tokens, with nothing left unset."""

    temperature: float  # 0 is greedy
    top_p: float
    min_p: float
    top_k: int  # 0 for all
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
            repetition_penalty=params.repetition_penalty or 1.0,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=list((params.logit_bias or {}).items()),
            seed=seed % 2**64,
            choice=choice,
        )


# The token (-1 if the logits were not finite), its logprob and rank, and the best tokens' logprobs.
SampleResult = tuple[int, float, int, list[tuple[int, float]]]


@dataclass(frozen=True)
class Footprint:
    """What a model will need on a device."""

    free_bytes: int
    weight_bytes: int
    weight_bytes_per_step: int  # for one token: without tables that are only looked up, or idle experts
    bytes_per_token: int  # of a step's activations
    bytes_per_output: int
    block_bytes: int
    block_size: int
    windows: tuple[int | None, ...] = (None,)  # for each block table, how far back its layers look
    state_bytes: int = 0  # of one sequence's recurrent state
    step_tokens: int = 256  # enough rows to hide the reading of the weights; more only make other streams wait
    pages_on_demand: bool = True  # or else a pool has all its memory from the start

    def with_companion(self, other: "Footprint") -> "Footprint":
        """For both, where the other's cache holds as many tokens and slots."""
        sums = ("weight_bytes", "bytes_per_token", "bytes_per_output", "state_bytes")
        block_bytes = self.block_bytes + -(-other.block_bytes * len(other.windows) // len(self.windows))
        return replace(
            self, block_bytes=block_bytes, **{name: getattr(self, name) + getattr(other, name) for name in sums}
        )

    def blocks_for(self, tokens: int, step_tokens: int) -> int:
        """The most blocks that a sequence holds on its way to this length."""
        reaches = (tokens if window is None else window + step_tokens + self.block_size - 2 for window in self.windows)
        return sum(-(-min(reach, tokens) // self.block_size) for reach in reaches)


class Encoder(Protocol):
    """It holds the keys of one input at a time."""

    max_rows: int  # of a piece
    nbytes: int  # its weights, and all that it works in

    def run(self, stage: Stage, piece: EncoderChunk) -> Floats: ...

    def release_idle_memory(self) -> None: ...


class Backend(Protocol):
    @property
    def runs_ahead(self) -> bool:
        """Whether `forward` and `sample` only queue their work, so that the next step can be queued behind it."""

    @property
    def footprint(self) -> Footprint: ...

    @property
    def adaptable(self) -> Iterable[Linear]: ...

    def companion(self, model: Model, options: Options) -> "Backend":
        """For a model that takes turns with this one, and is loaded after it. Common weights are held once."""

    def encoder(self, stages: Sequence[Stage], max_length: int, options: Options) -> Encoder:
        """One that takes turns with this model, and is loaded with it."""

    def describe(self) -> str:
        """The device and the formats, for the start-up line."""

    def load(self, num_blocks: int, num_slots: int, max_model_len: int, max_step_tokens: int) -> None: ...

    def make_adapter(self, updates: Mapping[Linear, LowRank]) -> object:
        """From any thread. Its memory goes with the last reference to it."""

    def copy_blocks(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Each from the first to the second, in order."""

    def forward(self, chunks: Sequence[Chunk], received: Floats | None = None) -> None: ...

    def sent(self) -> Floats:
        """What the model sent in the last forward pass."""

    def edit_logits(self, row: int, edit: Callable[[Floats], None]) -> None:
        """Lets `edit` change a row of the last forward pass's logits in place."""

    def make_sampler(self, sampling: Sampling) -> object: ...

    def sample(self, draws: Sequence[SampleRequest]) -> Iterable[SampleResult]:
        """Works on the last forward pass's logits, whose rows are in the order of its chunks.

        It is reading the results that waits for them.
        """

    def release(self, blocks: Iterable[int], slots: Iterable[int]) -> None:
        """Give the memory of unused blocks and state slots back to the system."""

    def measure_bandwidth(self) -> float:
        """The bytes per second at which the device can read the weights, doing nothing else."""

    def interrupt(self) -> None:
        """From any thread: make the forward pass in progress, and any later one, raise."""

    def close(self) -> None:
        """Give back what would not go with the object itself."""
