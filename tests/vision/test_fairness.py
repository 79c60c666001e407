"""Requests share the vision encoder, and the room for its features."""

import random
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.vision import asking, noise
from tokenmill import LLM


class Group:
    """Stands in for a request's sequences, and keeps the features that they are given."""

    def __init__(self, request):
        self.request, self.sequences = request, [self]

    def set_images(self, layout):
        self.features = np.concatenate(list(layout._features.values()))


class Bench:
    """Drives an idle engine's image encoder by hand, and measures time in the rows that it has encoded."""

    def __init__(self, llm):
        self.llm, self.encoder = llm, llm._model.engine.core.runner.image_encoder
        self.num_rows, self.ready, self._seed = 0, [], 0
        self.encoder._preprocessor = SimpleNamespace(submit=self._submit, shutdown=lambda **_: None)
        self.encoder._encoder.max_rows, run = 16, self.encoder._encoder.run
        self.encoder._encoder.release_idle_memory = lambda: None

        def counting(stage, chunk):
            self.num_rows += len(chunk.rows)
            return run(stage, chunk)

        self.encoder._encoder.run = counting

    def group(self, count, side, priority=0):
        self._seed += count
        images = [noise(side, side, self._seed - index) for index in range(count)]
        [prepared] = self.llm._prepare_chats(asking("Hi", *images), None, None, {})
        return Group(prepared.with_request_fields(priority=priority).request)

    def add(self, group):
        if self.encoder.add(group):
            self.ready.append(group)
        return group

    def step(self):
        if (group := self.encoder.next_group()) and self.encoder.encode_piece():
            self.ready.append(group)
        return group

    def rows_until(self, group):
        start = self.num_rows
        while group not in self.ready:
            assert self.step(), "nothing can run"
        return self.num_rows - start

    def end(self, group):
        self.ready.remove(group)
        self.encoder.remove(group)

    def alone(self, group):
        """Returns the group's time and features when nothing else runs, and then forgets them."""
        num_rows = self.rows_until(self.add(group))
        self.end(group)
        self.encoder.forget_contents()
        return num_rows, group.features

    def _submit(self, function, image):
        future = Future()
        future.set_result(function(image))
        return future


@pytest.fixture
def bench(request, vision_model):
    with LLM(vision_model(getattr(request, "param", "qwen3_vl")), threads=1) as llm:
        yield Bench(llm)


@pytest.mark.parametrize("bench", ["qwen3_vl", "gemma3"], indirect=True)
@pytest.mark.parametrize("head_start", [0, 3, 40, 100])
def test_a_small_request_overtakes_large_ones(bench, head_start):
    small, large = bench.group(1, 16), [bench.group(4, 64) for _ in range(6)]
    (own_time, features), (_, large_features) = bench.alone(small), bench.alone(large[0])
    for group in large:
        bench.add(group)
    for _ in range(head_start):
        bench.step()
    assert bench.rows_until(bench.add(small)) <= 3 * own_time
    for group in large:
        bench.rows_until(group)
    assert np.array_equal(small.features, features)
    assert np.array_equal(large[0].features, large_features)


@pytest.mark.parametrize("bench", ["qwen3_vl", "gemma3"], indirect=True)
def test_a_large_request_finishes_among_endless_small_ones(bench):
    large = bench.group(3, 64)
    own_time, start = bench.alone(large)[0], bench.num_rows
    bench.add(large)
    while large not in bench.ready:
        if len(bench.encoder._jobs) < 4:
            bench.add(bench.group(1, 16))
        bench.step()
        assert bench.num_rows - start <= 3 * own_time


def test_priority_comes_before_size_and_age(bench):
    groups = [bench.add(group) for group in (bench.group(1, 16, priority=1), bench.group(2, 64))]
    bench.rows_until(groups[0])
    assert bench.ready == groups[::-1]


def test_an_image_that_is_slow_to_decode_delays_only_its_request(bench):
    submit, bench.encoder._preprocessor.submit = bench.encoder._preprocessor.submit, lambda *_: Future()
    bench.add(bench.group(2, 64))
    assert not bench.step()
    bench.encoder._preprocessor.submit = submit
    assert bench.rows_until(bench.add(bench.group(1, 16)))


def test_large_requests_cannot_take_the_room_that_a_small_one_needs(bench):
    bench.encoder._cache.max_bytes = 128 * bench.encoder._cache._bytes_per_token
    first, second = bench.add(bench.group(2, 64)), bench.add(bench.group(2, 64))
    bench.rows_until(first)
    assert not bench.step()
    bench.rows_until(bench.add(bench.group(1, 16)))
    bench.end(first)
    bench.rows_until(second)


@pytest.mark.parametrize("seed", range(4))
def test_any_load_finishes_within_the_room_for_features(bench, seed):
    rng, cache = random.Random(seed), bench.encoder._cache
    cache.max_bytes = 200 * cache._bytes_per_token
    groups = [bench.group(rng.randint(1, 2), rng.choice([16, 16, 32, 64]), rng.randint(0, 1)) for _ in range(12)]
    expected = {group: bench.alone(group)[1] for group in groups}
    groups += [Group(group.request) for group in rng.sample(groups, 4)]  # the same images again
    expected = {group.request.id: features for group, features in expected.items()}
    while groups or bench.encoder._jobs:
        if groups and rng.random() < 0.1:
            bench.add(groups.pop(rng.randrange(len(groups))))
        if bench.encoder._jobs and rng.random() < 0.003:
            bench.encoder.remove(rng.choice(list(bench.encoder._jobs)))
        assert bench.step() or bench.ready or not bench.encoder._jobs
        assert sum(rows.nbytes for rows in cache.features.values()) <= cache.max_bytes
        if bench.ready and rng.random() < 0.02:
            group = rng.choice(bench.ready)
            assert np.array_equal(group.features, expected[group.request.id])
            bench.end(group)
