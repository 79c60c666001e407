import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.native import TIERS, Rig, pack, unpack, weights
from tokenmill.backends.cpu import _native
from tokenmill.checkpoint.dtypes import FLOAT_TYPES, numpy_type

FORMATS = [("f32", "f32"), ("f16", "f16"), ("bf16", "bf16"), ("bf16", "q8_0"), ("f16", "q4_k"), ("f32", "q5_k")]
pytestmark = pytest.mark.parametrize("tier", TIERS)


def product(tier, matrix, outputs, x, rows, bias=(), threads=2):
    rig = Rig(tier, threads)
    out = rig.output(outputs)
    rig.program.linear(rig.input(x), [(weights(matrix, bias), out)])
    return rig.run(out, rows)


@pytest.mark.parametrize(("source", "packed_format"), FORMATS)
@settings(max_examples=25)
@given(rows=st.integers(1, 140), outputs=st.integers(1, 300), inputs=st.integers(1, 300))
def test_products_are_accurate_and_ignore_their_batch(tier, source, packed_format, rows, outputs, inputs):
    rng = np.random.default_rng([rows, outputs, inputs])
    x = (rng.standard_normal((rows, inputs)) * rng.lognormal(0, 2, (rows, 1))).astype(np.float32)
    bias = rng.standard_normal(outputs).astype(np.float32)
    matrix = pack(_native.Device(tier, 2), rng.standard_normal((outputs, inputs)), source, packed_format)
    weights = unpack(tier, matrix, (outputs, inputs)).astype(np.float64)

    actual = product(tier, matrix, outputs, x, range(rows), bias)

    bound = 1e-5 * (np.abs(x) @ np.abs(weights).T + np.abs(bias))
    if packed_format not in FLOAT_TYPES:  # an input moves by at most half of an 8-bit step
        bound += np.abs(x).max(1, keepdims=True) / 254 * np.abs(weights).sum(1)
    assert (np.abs(actual - (x @ weights.T + bias)) <= bound).all()
    for count in (1, 2, 3, 4, 5, 7):
        some = rng.integers(0, rows, count).tolist()
        assert (product(tier, matrix, outputs, x, some, bias, threads=count % 3 + 1) == actual[some]).all()


@pytest.mark.parametrize("source", FLOAT_TYPES)
def test_stored_weights_keep_their_values(tier, source):
    rng = np.random.default_rng(0)
    values = rng.standard_normal((37, 75)) * 10.0 ** rng.integers(-8, 4, (37, 75))
    matrix = pack(_native.Device(tier, 2), values, source)
    assert (unpack(tier, matrix, values.shape) == values.astype(numpy_type(source)).astype(np.float32)).all()


def test_int8_weights_are_within_a_step(tier):
    values = np.random.default_rng(0).standard_normal((37, 96)).astype(np.float32)
    values[3] = 0
    rounded = unpack(tier, pack(_native.Device(tier, 2), values, "f32", "q8_0"), values.shape)
    steps = np.abs(values).reshape(37, 3, 32).max(2).repeat(32, 1) / 127
    assert (np.abs(rounded - values) <= steps).all()
    assert np.abs(rounded - values).mean() < 0.26 * steps.mean()


@pytest.mark.parametrize(("source", "packed_format"), FORMATS)
def test_extreme_values_do_not_saturate(tier, source, packed_format):
    signs = np.array([[1.0] * 64, [-1.0] * 64, [1.0] + [-1.0] * 63, [-1.0] + [1.0] * 63], np.float32)
    matrix = pack(_native.Device(tier, 1), signs, source, packed_format)
    expected = signs @ unpack(tier, matrix, signs.shape).T
    np.testing.assert_allclose(product(tier, matrix, 4, signs, range(4)), expected, rtol=1e-5)


@pytest.mark.parametrize(("source", "packed_format"), FORMATS)
def test_a_nan_reaches_its_own_row_and_no_other(tier, source, packed_format):
    x = np.ones((6, 40), np.float32)
    x[2, 7] = np.nan
    matrix = pack(_native.Device(tier, 1), np.ones((5, 40)), source, packed_format)
    assert np.isnan(product(tier, matrix, 5, x, range(6))).sum(1).tolist() == [0, 0, 5, 0, 0, 0]
