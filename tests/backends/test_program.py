import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.native import TIERS, Rig, activation, pack, placed, weights
from tokenmill.backends.backend import Chunk
from tokenmill.backends.cpu import _native


@pytest.mark.parametrize("tier", TIERS)
@settings(max_examples=20)
@given(rows=st.integers(1, 70), heads=st.integers(1, 5), pairs=st.integers(1, 40), still=st.integers(0, 5))
def test_row_operations_match_numpy(tier, rows, heads, pairs, still):
    rng = np.random.default_rng([rows, heads, pairs])
    head_dim = 2 * pairs + still
    width = heads * head_dim
    a, b = (rng.standard_normal((2, rows, width)) * [[[30]], [[1]]]).astype(np.float32)
    weight, frequencies = rng.random(width, np.float32), rng.random(pairs, np.float32)
    rig = Rig(tier)
    x, y, angles = rig.input(a), rig.input(b), rig.output(2 * pairs)
    normed, by_head, added, gated, rotated = (rig.output(width) for _ in range(5))
    rig.program.normalize(x, len(weight), weight.tolist(), [], 1e-5, False, normed)
    rig.program.normalize(x, head_dim, weight[:head_dim].tolist(), [0.5] * head_dim, 1e-5, True, by_head)
    rig.program.add(x, y, 0.5, added)
    rig.program.activate(x, activation("silu"), y, gated)
    rig.program.rotary_angles(frequencies.tolist(), [], 1.5, 0, 1, angles)
    rig.program.rotate(y, angles, head_dim, rotated)

    def actual(tensor):
        return rig.run(tensor, range(rows), first_position=1000)

    wide = a.astype(np.float64)
    assert (actual(added) == a + b / 2).all()
    scales = np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(actual(normed), wide / scales * weight, rtol=2e-6)
    np.testing.assert_allclose(actual(gated), wide / (1 + np.exp(-wide)) * b, rtol=1e-6, atol=1e-30)
    parts = wide.reshape(rows, heads, head_dim)
    centered = (parts - parts.mean(2, keepdims=True)) / np.sqrt(parts.var(2, keepdims=True) + 1e-5)
    np.testing.assert_allclose(actual(by_head), (centered * weight[:head_dim] + 0.5).reshape(rows, width), atol=1e-4)
    split = b.reshape(rows, heads, head_dim)
    turns = np.arange(1000, 1000 + rows, dtype=np.float32)[:, None, None] * frequencies
    turned = (split[..., :pairs] + 1j * split[..., pairs : 2 * pairs]) * 1.5 * np.exp(1j * turns.astype(float))
    expected = np.concatenate([turned.real, turned.imag, split[..., 2 * pairs :]], -1)
    np.testing.assert_allclose(actual(rotated), expected.reshape(rows, width), atol=2e-6)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(
    ("function", "expected"),
    [
        ("gelu_tanh", lambda x, y: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) * y),
        ("gelu", lambda x, y: x / 2 * (1 + np.vectorize(math.erf)(x / 2**0.5)) * y),
        ("relu", lambda x, y: x.clip(0) * y),
        ("sigmoid", lambda x, y: y / (1 + np.exp(-x))),
        ("clamped_silu", lambda x, y: x.clip(max=3) / (1 + np.exp(-1.5 * x.clip(max=3))) * (y.clip(-3, 3) + 1)),
        ("soft_cap", lambda x, y: 3 * np.tanh(x / 3) * y),
        ("clamp", lambda x, y: x.clip(1.5, 3) * y),
        ("scale", lambda x, y: 1.5 * x * y),
    ],
)
def test_activations_match_numpy(tier, function, expected):
    rng = np.random.default_rng(0)
    x, y = rng.standard_normal((2, 9, 45), np.float32) * np.float32([np.logspace(-2, 2, 45), [3] * 45])[:, None]
    for gate in (x, x[:, 20:21].copy()):
        rig = Rig(tier)
        rig.program.activate(rig.input(gate), activation(function, 1.5, 3), rig.input(y), out := rig.output(45))
        np.testing.assert_allclose(rig.run(out, range(9)), expected(gate.astype(float), y), rtol=2e-6, atol=5e-6)


@pytest.fixture
def rig():
    rig = Rig(TIERS[0], max_tokens=20)
    rig.x = rig.input(np.ones((10, 32), np.float32))
    rig.cache = placed(_native.KvLayer(_native.KvType.f16, 2, 16), 3)
    rig.program.store_kv(rig.x, rig.x, rig.cache)
    return rig


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        (([10], 0, 0, [0]), "token id"),
        (([-1], 0, 0, [0]), "token id"),
        (([0], 0, 0, [3]), "block out of range"),
        (([0], 0, 0, [-1]), "block out of range"),
        (([0], 16, 0, [0]), "does not cover"),
        (([0], -1, 0, [0]), "position out of range"),
        (([0], 0, 2, [0]), "more outputs"),
        (([], 0, 0, [0]), "no tokens"),
        (([0] * 21, 0, 0, [0, 1]), "too many"),
    ],
)
def test_a_malformed_step_is_refused(rig, chunk, message):
    with pytest.raises(ValueError, match=message):
        rig.program.run([Chunk(*chunk[:3], [chunk[3]])])


@pytest.mark.parametrize(
    ("sight", "message"),
    [
        (([], [], 17), "does not cover"),
        (([], [], -1), "position out of range"),
        (([], [0, 0], 0), "coordinates do not fit"),
        *(
            (([(row, np.ones(size, np.float32))], [], 0), "features do not fit")
            for row, size in ((0, 32), (0, 128), (1, 64), (-1, 64))
        ),
    ],
)
def test_a_malformed_sight_is_refused(rig, sight, message):
    rig.program.add_image_embeddings(rig.x, 1, 2, rig.output(32))
    with pytest.raises(ValueError, match=message):
        rig.program.run([Chunk([0], 0, 0, [[0]], images=sight[:2], visible_end=sight[2])])


@pytest.mark.parametrize("token_type", [-1, 2])
def test_a_token_type_outside_its_table_is_refused(rig, token_type):
    rig.program.embed(pack(rig.device, np.ones((2, 32), np.float32)), _native.Index.token_type, rig.output(32))
    with pytest.raises(ValueError, match="token type out of range"):
        rig.program.run([Chunk([0], 0, 0, [[0]], token_type=token_type)])


@pytest.mark.parametrize(
    "record",
    [
        lambda r: r.program.add(r.x, r.output(33), 1, r.output(32)),
        lambda r: r.program.add(r.x, r.x, 1, r.program.tensor(32, True)),
        lambda r: r.program.normalize(r.x, 31, [1.0] * 31, [], 1e-5, False, r.output(32)),
        lambda r: r.program.linear(r.x, [(weights(pack(r.device, np.ones((4, 31)))), r.output(4))]),
        lambda r: r.program.linear(r.x, [(weights(pack(r.device, np.ones((4, 32)))), r.output(5))]),
        lambda r: r.program.rotate(r.x, r.output(18), 16, r.output(32)),
        lambda r: r.program.attend(r.output(48), r.cache, 1.0, 0, [], r.output(48)),
        lambda r: r.program.attend(r.x, r.cache, 1.0, 0, [0.0], r.output(32)),
        lambda r: r.program.activate(r.output(3), activation("silu"), r.x, r.output(32)),
        lambda r: r.program.add_image_embeddings(r.x, 2, 2, r.output(32)),
        lambda r: r.program.rotary_angles([1.0], [3], 1, 0, 1, r.output(2)),
        lambda r: r.program.rotary_angles([1.0], [], 1, 0.1, 0, r.output(2)),
        lambda r: r.program.columns(r.x, 30, r.output(3)),
        lambda r: r.program.join_heads(r.x, r.x, 3, r.output(64)),
        lambda r: r.program.linear_by_head(r.x, [pack(r.device, np.ones((4, 16)))] * 2, r.output(8), r.output(8)),
        lambda r: _native.Matrix(np.zeros(100, np.uint8), _native.Format.f32, 16, 32),
        lambda r: _native.KvLayer(_native.KvType.f16, 2, 16).place(np.zeros(4096, np.uint8), 64, 0),
    ],
)
def test_shapes_that_do_not_fit_are_refused(rig, record):
    with pytest.raises(ValueError, match=r"match|length|fit|multiple|positive"):
        record(rig)


def test_an_interrupted_program_stops(rig):
    rig.program.interrupt()
    with pytest.raises(RuntimeError, match="interrupted"):
        rig.run(rig.x, [0])
