"""Encodes the images of requests that wait for them, one piece between two steps.

The oldest request and the one with the least left to encode each get half of the encoder's work. So a small request
takes about twice its own time behind any load, and a large one still finishes.
"""

from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenmill.arithmetic import round_up
from tokenmill.backends.backend import Encoder, EncoderChunk
from tokenmill.engine.images.features import FeatureCache
from tokenmill.engine.images.layout import ImageLayout
from tokenmill.engine.sequence_group import SequenceGroup
from tokenmill.models.blocks import Stage
from tokenmill.models.vision.tower import Coordinates, Pieces, Pixels, Rows, StageJob, Tower
from tokenmill.vision.images import ImageData
from tokenmill.vision.processors import Processor, Tile

if TYPE_CHECKING:
    from tokenmill.engine.cache.disk.tier import DiskTier
    from tokenmill.engine.images.stored_features import Fetch, StoredFeatures

_KEYS_OF_A_FULL_PIECE = 4096  # where a tile has more, its pieces have fewer rows
_MIN_ROWS = 48
_POLL_SECONDS = 0.002
_PREPROCESSING_THREADS = 4
_BLOCK_ROWS = 16  # of every backend's KV cache
_LANE_RATIO = 4


def plan_lanes(max_patches: int) -> list[range]:
    """Divides the encoder's KV cache into lanes, each a quarter as long as the one before.

    A tile keeps its keys in the shortest lane that holds it. So it can overtake a much larger tile that is half done.
    """
    lanes = [range(round_up(max_patches, _BLOCK_ROWS))]
    while (length := len(lanes[-1])) > _BLOCK_ROWS:
        lanes.append(range(lanes[-1].stop, lanes[-1].stop + round_up(length // _LANE_RATIO, _BLOCK_ROWS)))
    return lanes


class _Preprocessing(NamedTuple):
    image: ImageData
    tiles: Future[list[Pixels]]


@dataclass(eq=False)
class _Job:
    """Tracks the encoding of one request's images."""

    group: SequenceGroup
    tiles: dict[int, Tile]  # by their first positions in the prompt
    num_tokens_left: int
    fetch: "Fetch | None" = None
    preprocessing: _Preprocessing | None = None
    pieces: Iterator[None] | None = None  # the work that is left for the tile in progress


class ImageEncoder:
    """Shares the vision encoder between requests. Those that find no room for their features wait for others to end."""

    def __init__(
        self, tower: Tower, processor: Processor, encoder: Encoder, lanes: list[range], max_bytes: int
    ) -> None:
        self.num_encoded = 0  # tiles
        self.device_bytes = encoder.nbytes
        self._tower, self._processor, self._encoder, self._lanes = tower, processor, encoder, lanes
        self._cache = FeatureCache(max_bytes, 4 * tower.text_width * len(tower.heads))
        self._stored: StoredFeatures | None = None
        self._jobs: dict[SequenceGroup, _Job] = {}  # the oldest first
        self._lane_users: dict[range, _Job] = {}
        self._current: _Job | None = None
        self._lead_of_oldest = 0  # over the shortest, in rows times keys
        self._share = 0  # how the current piece counts toward that lead: 1, -1, or 0 if nobody competes for it
        self._preprocessor = ThreadPoolExecutor(_PREPROCESSING_THREADS, "tokenmill-images")

    @property
    def num_waiting(self) -> int:
        return sum(group.request.params.n for group in list(self._jobs))

    def use_disk(self, disk: "DiskTier") -> None:
        from tokenmill.engine.images.stored_features import StoredFeatures

        self._stored = StoredFeatures(disk, self._cache)

    def add(self, group: SequenceGroup) -> bool:
        """Returns whether all the request's images were encoded already, so that it need not wait."""
        request = group.request
        tiles = {start: tile._replace(cache_salt=request.memory_salt) for start, tile in request.tiles.items()}
        job = self._jobs[group] = _Job(group, tiles, 0)
        self._count_tokens_left(job)
        if is_ready := not job.num_tokens_left and self._admit(job):
            self._attach_features(job)
        return is_ready

    def remove(self, group: SequenceGroup) -> None:
        self._cache.release(group)
        if job := self._jobs.pop(group, None):
            self._drop_pixels(job)
            self._leave_lane(job)

    def next_group(self) -> SequenceGroup | None:
        """Returns the request that `encode_piece` will work on, if one has its pixels and room for its features."""
        self._current = None
        if not self._jobs:
            return None
        for choose in (_oldest, _shortest):
            self._admit(choose(self._jobs.values()))
        if not (admitted := [job for job in self._jobs.values() if self._cache.holds(job.group)]):
            return None
        oldest, shortest = _oldest(admitted), _shortest(admitted)
        for job in admitted:
            if job not in (oldest, shortest):
                self._drop_pixels(job)
        fetched = [job for job in (oldest, shortest) if self._has_fetched(job)]  # which may change either's next tile
        for_oldest, for_shortest = (self._runnable_for(job) if job in fetched else None for job in (oldest, shortest))
        if oldest is shortest:
            self._lead_of_oldest = 0
        is_contested = oldest is not shortest and for_oldest and for_shortest
        self._current = (for_oldest or for_shortest) if self._lead_of_oldest < 0 else (for_shortest or for_oldest)
        self._share = 0 if not is_contested else 1 if self._current is oldest else -1
        if not self._current:
            pending: list[Future[Any]] = [job.preprocessing.tiles for job in (oldest, shortest) if job.preprocessing]
            pending += [job.fetch.future for job in (oldest, shortest) if job.fetch and not job.fetch.future.done()]
            wait(pending, _POLL_SECONDS, FIRST_COMPLETED)
        return self._current.group if self._current else None

    def encode_piece(self) -> bool:
        """Does one piece of the current request's work, and returns whether it is ready to be scheduled."""
        job, self._current = self._current, None
        assert job
        if not job.pieces and (tile := self._next_tile(job)):
            assert job.preprocessing
            assert job.preprocessing.image is tile.image
            job.pieces = self._encode(tile, job.preprocessing.tiles.result()[tile.number])
            self._lane_users[self._lane_of(tile)] = job
        for _ in job.pieces or ():
            return False
        self._leave_lane(job)
        self._count_tokens_left(job)
        if not job.num_tokens_left:
            self._attach_features(job)
        return not job.num_tokens_left

    def forget_contents(self) -> None:
        self._cache.evict(0)

    def release_idle_memory(self) -> None:
        self._encoder.release_idle_memory()

    def close(self) -> None:
        for group in list(self._jobs):
            self.remove(group)
        self._cache.clear()
        self._preprocessor.shutdown(wait=False, cancel_futures=True)
        del self._encoder, self._stored

    def _admit(self, job: _Job) -> bool:
        """Returns whether the job has room for its features. While the oldest has none, others get only the reserve."""
        if self._cache.holds(job.group):
            return True
        oldest = _oldest(self._jobs.values())
        reserve_only = job is not oldest and not self._cache.holds(oldest.group)
        return self._cache.try_hold(job.group, job.tiles.values(), reserve_only=reserve_only)

    def _has_fetched(self, job: _Job) -> bool:
        """Takes the job's features that are on disk, and returns whether the wait for them is over."""
        if not self._stored:
            return True
        job.fetch = job.fetch or self._stored.fetch(job.group.request, job.tiles.values())
        return job.fetch.take()

    def _runnable_for(self, job: _Job) -> _Job | None:
        """Returns the job, or the one that is in its next tile's lane, or None while its image is being decoded."""
        if job.pieces or not (tile := self._next_tile(job)):
            return job
        if not job.preprocessing or job.preprocessing.image is not tile.image:
            self._drop_pixels(job)
            tiles = self._preprocessor.submit(self._processor.preprocess, tile.image)
            job.preprocessing = _Preprocessing(tile.image, tiles)
        return self._lane_users.get(self._lane_of(tile), job) if job.preprocessing.tiles.done() else None

    def _next_tile(self, job: _Job) -> Tile | None:
        return next((tile for tile in job.tiles.values() if tile.key not in self._cache.features), None)

    def _count_tokens_left(self, job: _Job) -> None:
        job.num_tokens_left = sum(tile.length for tile in job.tiles.values() if tile.key not in self._cache.features)

    def _lane_of(self, tile: Tile) -> range:
        return next(lane for lane in reversed(self._lanes) if len(lane) >= tile.length * self._tower.merge**2)

    def _leave_lane(self, job: _Job) -> None:
        job.pieces = None
        self._lane_users = {lane: user for lane, user in self._lane_users.items() if user is not job}

    def _drop_pixels(self, job: _Job) -> None:
        if job.preprocessing:
            job.preprocessing.tiles.cancel()
            job.preprocessing = None

    def _attach_features(self, job: _Job) -> None:
        del self._jobs[job.group]
        for tile in job.tiles.values():
            self._cache.features.move_to_end(tile.key)
        if self._stored:
            self._stored.offer(job.group.request, job.tiles.values())
        layout = ImageLayout(job.tiles, self._cache.features, self._tower.image_settings)
        for sequence in job.group.sequences:
            sequence.set_images(layout)

    def _encode(self, tile: Tile, pixels: Pixels) -> Generator[None, None, None]:
        """Encodes a tile, and yields after each piece so that steps can run in between."""
        run = partial(self._run, self._lane_of(tile))
        self._cache.add(tile, (yield from self._tower.encode(pixels, self._processor.normalize, run)))
        self.num_encoded += 1

    def _run(self, lane: range, stage: Stage, rows: Rows, coordinates: Coordinates | None = None) -> StageJob:
        """Runs one stage of the encoder over the rows, a piece at a time."""
        max_rows, num_keys = self._encoder.max_rows, max(len(rows), _KEYS_OF_A_FULL_PIECE)
        full_piece = max_rows * _KEYS_OF_A_FULL_PIECE
        size = min(max(full_piece // num_keys, _MIN_ROWS), max_rows)
        pieces = {}
        for first in range(0, len(rows), size):
            positions = () if coordinates is None else coordinates[first : first + size].reshape(-1).tolist()
            chunk = EncoderChunk(rows[first : first + size], first, len(rows), positions, lane.start)
            pieces[first] = piece = self._encoder.run(stage, chunk)
            # Neither side is ever owed more than a full piece, or a newcomer would pay for those before it.
            lead = self._lead_of_oldest + self._share * len(piece) * num_keys
            self._lead_of_oldest = min(max(lead, -full_piece), full_piece)
            yield
        return Pieces(pieces)


def _oldest(jobs: Iterable[_Job]) -> _Job:
    return min(jobs, key=lambda job: job.group.request.priority)


def _shortest(jobs: Iterable[_Job]) -> _Job:
    return min(jobs, key=lambda job: (job.group.request.priority, job.num_tokens_left))
