import gguf
import ml_dtypes
import numpy as np
import pytest

from tests.support.gguf_files import Type, random_blocks
from tests.support.native import TIERS, Rig, pack, pack_bytes, unpack, weights
from tokenmill.backends.cpu import _native, grids
from tokenmill.checkpoint import dtypes

SAME_SIZE = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS"]
KINDS = [*SAME_SIZE, *map(str.upper, grids.PACKED_FORMATS)]
pytestmark = pytest.mark.parametrize("tier", TIERS)


def multiply(tier, matrix, outputs, x, rows):
    rig = Rig(tier)
    out = rig.output(outputs)
    rig.program.linear(rig.input(x), [(weights(matrix), out)])
    return rig.run(out, rows)


def load_blocks(tier, kind, blocks):
    weights = gguf.dequantize(blocks, Type[kind])
    name = grids.PACKED_FORMATS.get(kind.lower(), kind.lower())
    blocks = blocks if kind in SAME_SIZE else grids.unpack(blocks.reshape(-1), kind.lower())
    return pack_bytes(_native.Device(tier, 2), blocks, name, name, *weights.shape), weights


@pytest.mark.parametrize("kind", KINDS)
def test_gguf_blocks_keep_their_values_and_their_size(tier, kind):
    blocks = random_blocks(np.random.default_rng(0), kind, 37, 768)
    matrix, weights = load_blocks(tier, kind, blocks)
    assert (unpack(tier, matrix, weights.shape) == weights).all()
    size = _native.packed_bytes(_native.Format[grids.PACKED_FORMATS.get(kind.lower(), kind.lower())], 48, 768)
    if kind in SAME_SIZE:
        assert size <= (1.04 if kind == "Q3_K" else 1.03) * blocks.nbytes * 48 / 37
    else:
        assert size * 8 <= (4.32 if kind.startswith("IQ3") else 3.57) * 48 * 768


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fill", [None, 0x00, 0xFF, 0x80])
def test_products_are_exact_for_inputs_that_need_no_rounding(tier, kind, fill):
    rng = np.random.default_rng(0)
    blocks = random_blocks(rng, kind, 37, 512)
    if fill is not None:  # every code at an extreme, where a 16-bit sum would overflow first
        blocks[blocks == random_blocks(np.random.default_rng(0), kind, 37, 512, scale=0.37)] = fill
        if kind == "IQ1_M":
            blocks[:, 55::56] &= 0x9F  # or its factor would be NaN
        blocks = blocks[np.isfinite(gguf.dequantize(blocks, Type[kind])).all(1)]
    matrix, weights = load_blocks(tier, kind, blocks)
    x = rng.integers(-1, 2, (70, 512)).astype(np.float32)
    x[:2] = [[1], [-1]]

    actual = multiply(tier, matrix, len(weights), x, range(70))

    assert (np.abs(actual - x @ weights.T.astype(np.float64)) <= 1e-5 * np.abs(weights).sum(1)).all()
    for count in range(1, 15):
        assert (multiply(tier, matrix, len(weights), x, range(count)) == actual[:count]).all()


@pytest.mark.parametrize("kind", KINDS)
def test_no_input_overflows_a_sum_or_is_rounded_too_coarsely(tier, kind):
    rng = np.random.default_rng(0)
    blocks = random_blocks(rng, kind, 48, 256)
    for rows, fill in ((slice(0, 4), 0x00), (slice(4, 8), 0xFF)):
        blocks[rows][(blocks == random_blocks(np.random.default_rng(0), kind, 48, 256, scale=0.37))[rows]] = fill
    matrix, weights = load_blocks(tier, kind, blocks[np.isfinite(gguf.dequantize(blocks, Type[kind])).all(1)])
    # Inputs that agree in sign with a row of weights give it the largest sums.
    sizes = rng.uniform(rng.uniform(0, 1, (len(weights), 1)), 1, weights.shape) * (rng.random(weights.shape) < 0.9)
    x = np.concatenate([np.sign(weights) * sizes, rng.standard_normal((64, 256))]).astype(np.float32)

    errors = multiply(tier, matrix, len(weights), x, range(len(x))) - x @ weights.T.astype(np.float64)

    assert (np.abs(errors) <= np.abs(x).max(1, keepdims=True) / 60 * np.abs(weights).sum(1) + 1e-9).all()
    expected_size = np.sqrt(64) * np.linalg.norm(weights)
    # A scale for each 32 inputs errs by 0.0053, and one that eight groups share up to a power of two by 0.0068.
    assert np.linalg.norm(errors[-64:]) < (0.011 if kind.startswith("IQ4") else 0.008) * expected_size


@pytest.mark.parametrize("kind", ["Q3_K", "Q6_K", "IQ4_XS", "IQ2_S"])
@pytest.mark.parametrize("outlier", [1e2, 1e3])
def test_an_outlier_coarsens_only_its_own_group(tier, kind, outlier):
    rng = np.random.default_rng(0)
    matrix, weights = load_blocks(tier, kind, random_blocks(rng, kind, 48, 256))
    x = rng.standard_normal((64, 256)).astype(np.float32)
    x[:, :32] = 0
    x[:, 0] = outlier
    errors = multiply(tier, matrix, 48, x, range(64)) - x @ weights.T.astype(np.float64)
    # The outlier itself may be off by half a step, and then its error is in proportion to its weight.
    errors -= np.outer(errors @ weights[:, 0], weights[:, 0]) / (weights[:, 0] ** 2).sum()
    assert np.linalg.norm(errors) < 0.015 * np.linalg.norm(x[:, 32:] @ weights[:, 32:].T)


def fp4_blocks(rng, kind, rows, columns):
    """Random blocks, and their values as ml_dtypes reads the nibbles."""
    codes = rng.integers(0, 256, (rows, columns // 32, 16), np.uint8)
    codes[:2] = [[[0x77]], [[0xFF]]]  # the extremes
    if kind == "mxfp4":
        fields = rng.integers(110, 135, (*codes.shape[:2], 1), np.uint8)
        scales = fields.view(ml_dtypes.float8_e8m0fnu).astype(np.float32)
    else:
        fields = (1e-3 * rng.standard_normal((*codes.shape[:2], 2))).astype(np.float16)
        scales = 2 * fields.astype(np.float32)
    floats = np.stack([codes & 15, codes >> 4], 2).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
    return np.concatenate([fields.view(np.uint8), codes], 2), (floats * scales[..., None]).reshape(rows, columns)


@pytest.mark.parametrize("kind", ["mxfp4", "fp4_16"])
def test_4_bit_floats_keep_their_values_and_their_size_and_multiply_exactly(tier, kind):
    rng = np.random.default_rng(0)
    blocks, weights = fp4_blocks(rng, kind, 37, 352)
    matrix = pack_bytes(_native.Device(tier, 2), blocks, kind, kind, *weights.shape)
    x = rng.integers(-1, 2, (70, 352)).astype(np.float32)
    x[:2] = [[1], [-1]]

    actual = multiply(tier, matrix, len(weights), x, range(70))

    assert (unpack(tier, matrix, weights.shape) == weights).all()
    assert (dtypes.to_float32(blocks.reshape(-1), kind) == weights.reshape(-1)).all()
    assert _native.packed_bytes(_native.Format[kind], 48, 352) <= 1.03 * blocks.nbytes * 48 / 37
    assert (np.abs(actual - x @ weights.T.astype(np.float64)) <= 1e-5 * np.abs(weights).sum(1)).all()
    for count in range(1, 8):
        assert (multiply(tier, matrix, len(weights), x, range(count)) == actual[:count]).all()


def round_trip(tier, values, packed_format, importance=None):
    return unpack(tier, pack(_native.Device(tier, 2), values, "f32", packed_format, importance), values.shape)


@pytest.mark.parametrize(("packed_format", "top"), [("q4_k", 15), ("q5_k", 31)])
@pytest.mark.parametrize("size", [1e-3, 1.0, 1e3])
def test_fitted_scales_beat_the_plain_range(tier, packed_format, top, size):
    values = size * np.random.default_rng(0).standard_normal((50, 320), np.float32)
    groups = values.reshape(-1, 32)
    low, step = groups.min(1, keepdims=True), np.ptp(groups, axis=1, keepdims=True) / top
    plain_error = np.mean((np.round((groups - low) / step) * step + low - groups) ** 2)
    assert np.mean((round_trip(tier, values, packed_format) - values) ** 2) < 0.93 * plain_error


def test_important_inputs_are_rounded_with_more_care(tier):
    values = np.random.default_rng(0).standard_normal((200, 64), np.float32)
    importance = np.where(np.arange(64) % 32 == 5, 100, 1).astype(np.float32)
    errors = ((round_trip(tier, values, "q4_k", importance) - values) ** 2).mean(0)
    assert errors[5] < 0.1 * errors.mean()


@pytest.mark.parametrize("packed_format", ["q8_0", "q4_k", "q5_k"])
def test_flat_rows_survive_and_a_nan_is_not_hidden(tier, packed_format):
    values = np.array([[0.0], [3.0], [-3.0], [1.0]], np.float32).repeat(70, 1)
    values[3, 40] = np.nan
    rounded = round_trip(tier, values, packed_format)
    np.testing.assert_allclose(rounded[:3], values[:3], rtol=5e-3, atol=1e-6)
    assert np.isnan(rounded[3, 40])
