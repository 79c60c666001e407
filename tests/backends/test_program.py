import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.native import NO_BIAS, TIERS, Rig, pack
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
    normed, added, gated, rotated = (rig.output(width) for _ in range(4))
    rig.program.rms_norm(x, weight, 1e-5, normed)
    rig.program.add(x, y, added)
    rig.program.silu_gate(x, y, gated)
    rig.program.rotary_angles(frequencies, 1.5, angles)
    rig.program.rotate(y, angles, head_dim, rotated)

    def actual(tensor):
        return rig.run(tensor, range(rows), first_position=1000)

    wide = a.astype(np.float64)
    assert (actual(added) == a + b).all()
    scales = np.sqrt((wide**2).mean(1, keepdims=True) + 1e-5)
    np.testing.assert_allclose(actual(normed), wide / scales * weight, rtol=2e-6)
    np.testing.assert_allclose(actual(gated), wide / (1 + np.exp(-wide)) * b, rtol=1e-6, atol=1e-30)
    split = b.reshape(rows, heads, head_dim)
    turns = np.arange(1000, 1000 + rows, dtype=np.float32)[:, None, None] * frequencies
    turned = (split[..., :pairs] + 1j * split[..., pairs : 2 * pairs]) * 1.5 * np.exp(1j * turns.astype(float))
    expected = np.concatenate([turned.real, turned.imag, split[..., 2 * pairs :]], -1)
    np.testing.assert_allclose(actual(rotated), expected.reshape(rows, width), atol=2e-6)


@pytest.fixture
def rig():
    rig = Rig(TIERS[0], max_tokens=20)
    rig.x = rig.input(np.ones((10, 32), np.float32))
    stride = _native.kv_layer_bytes(_native.KvType.f16, 2, 16)
    rig.cache = _native.KvLayer(np.zeros(3 * stride, np.uint8), stride, 0, _native.KvType.f16, 2, 16)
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
        (([0], -1, 0, [0]), "does not cover"),
        (([0], 0, 2, [0]), "more outputs"),
        (([], 0, 0, [0]), "no tokens"),
        (([0] * 21, 0, 0, [0, 1]), "too many"),
    ],
)
def test_a_malformed_step_is_refused(rig, chunk, message):
    with pytest.raises(ValueError, match=message):
        rig.program.run([chunk])


@pytest.mark.parametrize(
    "record",
    [
        lambda r: r.program.add(r.x, r.output(33), r.output(32)),
        lambda r: r.program.add(r.x, r.x, r.program.tensor(32, True)),
        lambda r: r.program.rms_norm(r.x, np.ones(31, np.float32), 1e-5, r.output(32)),
        lambda r: r.program.linear(r.x, [(pack(r.device, np.ones((4, 31))), NO_BIAS, r.output(4))]),
        lambda r: r.program.linear(r.x, [(pack(r.device, np.ones((4, 32))), NO_BIAS, r.output(5))]),
        lambda r: r.program.rotate(r.x, r.output(18), 16, r.output(32)),
        lambda r: r.program.attend(r.output(48), r.cache, 1.0, r.output(48)),
        lambda r: _native.Matrix(np.zeros(100, np.uint8), _native.Format.f32, 16, 32),
        lambda r: _native.KvLayer(np.zeros(4096, np.uint8), 64, 0, _native.KvType.f16, 2, 16),
    ],
)
def test_shapes_that_do_not_fit_are_refused(rig, record):
    with pytest.raises(ValueError, match=r"match|length|fit|multiple"):
        record(rig)


def test_an_interrupted_program_stops(rig):
    rig.program.interrupt()
    with pytest.raises(RuntimeError, match="interrupted"):
        rig.run(rig.x, [0])
