import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.native import TIERS, Rig, placed
from tokenmill.backends.backend import Chunk
from tokenmill.backends.cpu import _native


def round_to_u8(x):
    low, extent = x.min(-1, keepdims=True), np.ptp(x, axis=-1, keepdims=True)
    return np.round((x - low) * (255 / extent)) * (extent / 255) + low


def round_to_i16(x):
    step = np.linalg.norm(x, axis=-1, keepdims=True) / 32700
    return np.round(x / step) * step


ROUNDING = {"f32": lambda x: x, "f16": lambda x: x.astype(np.float16), "i16": round_to_i16, "u8": round_to_u8}
# The integer types also round each query's element, by up to 1/65,400 of its length, and each of a partition's 128
# weights, by as much of their sum. For values as large as 4, that comes to about 2e-3 at worst.
TOLERANCE = {"f32": 3e-5, "f16": 3e-5, "i16": 2e-3, "u8": 2e-3}


def reference(queries, keys, values, scale, window=0, cap=0, sinks=()):
    keys, values = (x.astype(np.float64).repeat(queries.shape[1] // x.shape[1], 1) for x in (keys, values))
    scores = queries.transpose(1, 0, 2) @ keys.transpose(1, 2, 0) * scale
    scores = cap * np.tanh(scores / cap) if cap else scores
    hidden = np.full(scores.shape[1:], -np.inf)
    weights = np.exp(scores + np.triu(hidden, 1) + (np.tril(hidden, -window) if window else 0))
    totals = weights.sum(-1, keepdims=True) + (np.exp(sinks)[:, None, None] if sinks else 0)
    return (weights / totals @ values.transpose(1, 0, 2)).transpose(1, 0, 2)


def attend(tier, dtype, queries, keys, values, scale, cuts, threads, window=0, cap=0, sinks=(), latent_dim=0):
    length, heads, head_dim = keys.shape
    rig = Rig(tier, threads)
    blocks = np.random.default_rng(threads).permutation(40).tolist()
    cache = placed(_native.KvLayer(_native.KvType[dtype], heads, head_dim, window, latent_dim), 40)
    q, k, v = (rig.input(x.reshape(length, -1)) for x in (queries, keys, values))
    out = rig.output(queries.shape[1] * (latent_dim or head_dim))
    rig.program.store_kv(k, v, cache)
    rig.program.attend(q, cache, scale, cap, sinks, out)
    edges = sorted({0, length, *(cut for cut in cuts if 0 < cut < length)})
    parts = []
    for start, end in itertools.pairwise(edges):
        gone = max(start - window + 1, 0) // 16 if window else 0
        parts.append(rig.run(out, range(start, end), start, [-1] * gone + blocks[gone:]))
    return np.concatenate(parts).reshape(*queries.shape[:2], -1)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("dtype", ROUNDING)
@settings(max_examples=25)
@given(
    length=st.one_of(st.integers(1, 40), st.integers(120, 420)),
    heads=st.integers(1, 3),
    group=st.integers(1, 9),
    head_dim=st.sampled_from([2, 20, 64, 80, 128]),
    cuts=st.lists(st.integers(1, 420), max_size=6),
)
def test_attention_is_accurate_and_ignores_chunking(tier, dtype, length, heads, group, head_dim, cuts):
    rng = np.random.default_rng([length, heads, group])
    queries = 3 * rng.standard_normal((length, heads * group, head_dim), np.float32)
    keys, values = rng.standard_normal((2, length, heads, head_dim), np.float32)
    arguments = (tier, dtype, queries, keys, values, head_dim**-0.5)

    whole = attend(*arguments, cuts=[], threads=1)

    expected = reference(queries, ROUNDING[dtype](keys), ROUNDING[dtype](values), head_dim**-0.5)
    np.testing.assert_allclose(whole, expected, atol=TOLERANCE[dtype])
    assert (attend(*arguments, cuts=cuts, threads=2) == whole).all()
    assert (attend(*arguments, cuts=range(length), threads=3) == whole).all()


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("dtype", ROUNDING)
@settings(max_examples=20)
@given(
    length=st.integers(100, 420),
    group=st.sampled_from([1, 3, 16]),
    window=st.one_of(st.sampled_from([0, 1, 16, 128, 129]), st.integers(2, 300)),
    cap=st.sampled_from([0, 2.5]),
    has_sinks=st.booleans(),
    latent_dim=st.sampled_from([0, 0, 7, 48]),
    cuts=st.lists(st.integers(1, 420), max_size=6),
)
def test_windows_caps_sinks_and_latents(tier, dtype, length, group, window, cap, has_sinks, latent_dim, cuts):
    rng = np.random.default_rng([length, group, window])
    queries = 3 * rng.standard_normal((length, 2 * group, 52), np.float32)
    keys, values = rng.standard_normal((2, length, 2, 52), np.float32)
    scoring = {"window": window, "cap": cap, "sinks": rng.uniform(-1, 6, 2 * group * has_sinks).tolist()}
    arguments = (tier, dtype, queries, keys, values, 0.14)

    whole = attend(*arguments, [], 1, **scoring, latent_dim=latent_dim)

    stored_values = ROUNDING[dtype](keys)[..., :latent_dim] if latent_dim else ROUNDING[dtype](values)
    np.testing.assert_allclose(
        whole, reference(queries, ROUNDING[dtype](keys), stored_values, 0.14, **scoring), atol=TOLERANCE[dtype]
    )
    assert (attend(*arguments, cuts, 2, **scoring, latent_dim=latent_dim) == whole).all()
    assert (attend(*arguments, range(length), 3, **scoring, latent_dim=latent_dim) == whole).all()


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("dtype", ROUNDING)
def test_chunks_of_one_step_may_share_a_block(tier, dtype):
    """A pair's second text and an image each start a chunk. Threads that wrote one block at once would lose values."""
    heads, head_dim, rig = 64, 128, Rig(tier)
    layer = _native.KvLayer(_native.KvType[dtype], heads, head_dim, 0, 0)
    pool = np.zeros(layer.nbytes, np.uint8)
    layer.place(pool, layer.nbytes, 0)
    rows = rig.input(np.random.default_rng(0).standard_normal((2, heads * head_dim), np.float32))
    rig.program.store_kv(rows, rows, layer)

    def stored(*edges):
        pool[:] = 0
        rig.program.run([Chunk(list(range(start, end)), start, 0, [[0]]) for start, end in itertools.pairwise(edges)])
        return pool.tobytes()

    expected = stored(0, 2)
    assert any(expected)
    assert sum(stored(0, 1, 2) != expected for _ in range(300)) == 0


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("outlier", [1, 100])
@pytest.mark.parametrize("size", [2.0**-40, 1, 2.0**40])
def test_i16_is_close_to_the_truth_at_any_size_and_with_a_few_huge_channels(tier, outlier, size):
    queries, keys, values = np.random.default_rng(0).standard_normal((3, 300, 2, 64), np.float32)
    expected = reference(queries, keys, values, 0.125)
    factors = np.where(np.arange(64) % 20 == 3, outlier, 1).astype(np.float32) * size
    actual = attend(tier, "i16", queries / factors, keys * factors, values * size, 0.125, [], 2) / size
    assert np.linalg.norm(actual - expected) < (5e-4 if outlier == 1 else 3e-3) * np.linalg.norm(expected)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("dtype", ["i16", "u8"])
def test_integer_sums_do_not_overflow_at_their_largest(tier, dtype):
    same = np.ones((200, 1, 640), np.float32)
    same[:, :, 1:] = np.where(np.arange(200) < 100, 1, 0)[:, None, None]
    np.testing.assert_allclose(
        attend(tier, dtype, same, same, same, 1, [], 1), reference(same, same, same, 1), atol=1e-2
    )


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("dtype", ["i16", "u8"])
@pytest.mark.parametrize("which", range(3))
@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_an_integer_cache_hides_no_value_that_is_not_finite(tier, dtype, which, fault):
    inputs = np.random.default_rng(0).standard_normal((3, 20, 1, 32), np.float32)
    inputs[which, 9, 0, 5] = fault
    actual = attend(tier, dtype, *inputs, 0.2, [], 1)
    assert np.isfinite(actual[:9]).all()
    assert not np.isfinite(actual[9]).any()


def test_a_latent_is_held_once():
    assert _native.KvLayer(_native.KvType.f16, 1, 576, latent_dim=512).nbytes == 16 * 576 * 2


@pytest.mark.parametrize("tier", TIERS)
def test_the_f16_cache_rounds_to_nearest_and_holds_no_wrong_number(tier):
    rng = np.random.default_rng(0)
    values = (rng.standard_normal((1, 4, 512)) * 10.0 ** rng.integers(-9, 7, (1, 4, 512))).astype(np.float32)
    zeros = np.zeros_like(values)
    stored = attend(tier, "f16", zeros, zeros, values, 1.0, [], 1)
    np.testing.assert_array_equal(stored, np.where(abs(values) > 65504, np.nan, values).astype(np.float16))


def test_u8_takes_little_more_than_half_of_f16():
    u8, f16 = (_native.KvLayer(_native.KvType[dtype], 8, 128).nbytes for dtype in ("u8", "f16"))
    assert u8 / f16 == 0.53125
