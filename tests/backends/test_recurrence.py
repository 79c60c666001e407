import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.native import TIERS, Rig, placed
from tokenmill.backends.cpu import _native

KEY_HEADS, LENGTH = 2, 60


class Layer:
    """A convolution and then a recurrence: DeltaNet's, or Mamba's."""

    def __init__(self, key_dim=12, repeats=2, value_dim=40, taps=4, dilation=1, tiled=False, is_mamba=False):
        rng = np.random.default_rng([key_dim, repeats, value_dim])
        self.shape = (KEY_HEADS, key_dim, KEY_HEADS * repeats, value_dim, tiled)
        self.dilation, self.is_mamba, self.dt_limit = dilation, is_mamba, (0.3, 2) if is_mamba else (0, np.inf)
        heads = KEY_HEADS * repeats
        channels = 2 * KEY_HEADS * key_dim + heads * value_dim
        self.inputs = [rng.standard_normal((LENGTH, width), np.float32) for width in (channels, heads, heads)]
        self.convolution = [rng.standard_normal((channels, taps)) / (4 if is_mamba else 1), rng.random(channels) / 4]
        self.vectors = [rng.random(heads) / 4, rng.standard_normal(heads), rng.standard_normal(heads * is_mamba)]

    def runner(self, tier, threads):
        rig, heads = Rig(tier, threads), _native.RecurrentHeads(*self.shape)
        (qkv, dt, beta), (channels, taps) = map(rig.input, self.inputs), self.convolution[0].shape
        mixed, out = rig.output(channels), rig.output(self.shape[2] * self.shape[3])
        history, state = (
            placed(_native.StateLayer(size), 6) for size in (taps * self.dilation * (channels + 31), heads.state_floats)
        )
        rig.program.convolve(
            qkv, history, *(w.reshape(-1).tolist() for w in self.convolution), self.dilation, True, mixed
        )
        vectors = (vector.tolist() for vector in self.vectors)
        rig.program.recur(mixed, dt, None if self.is_mamba else beta, state, heads, *vectors, self.dt_limit, out)
        return lambda start, end, states: rig.run(out, range(start, end), start, states=states)

    def reference(self):
        _, key_dim, heads, value_dim, tiled = self.shape
        (qkv, dt, beta), (weights, bias), (decay_rate, dt_bias, skip) = self.inputs, self.convolution, self.vectors
        padded = np.pad(qkv, (((weights.shape[1] - 1) * self.dilation, 0), (0, 0)))
        mixed = bias + sum(padded[tap * self.dilation :][:LENGTH] * column for tap, column in enumerate(weights.T))
        mixed /= 1 + np.exp(-mixed)
        pairs = mixed[:, : 2 * KEY_HEADS * key_dim].reshape(LENGTH, 2, KEY_HEADS, key_dim)
        if not self.is_mamba:
            pairs = pairs / np.sqrt((pairs**2).sum(-1, keepdims=True) + 1e-6)
        pairs = pairs[:, :, np.arange(heads) % KEY_HEADS if tiled else np.arange(heads) // (heads // KEY_HEADS)]
        values, state = mixed[:, -heads * value_dim :].reshape(LENGTH, heads, -1), np.zeros((heads, key_dim, value_dim))
        times = np.logaddexp(0, dt + dt_bias).clip(*self.dt_limit)
        for (query, key), value, time, gate in zip(pairs, values, times, beta, strict=True):
            state *= np.exp(-decay_rate * time)[:, None, None]
            if self.is_mamba:
                state += key[:, :, None] * (value * time[:, None])[:, None]
                yield (np.einsum("hk,hkv->hv", query, state) + value * skip[:, None]).reshape(-1)
                continue
            miss = (value - np.einsum("hk,hkv->hv", key, state)) / (1 + np.exp(-gate))[:, None]
            state += key[:, :, None] * miss[:, None]
            yield np.einsum("hk,hkv->hv", query / key_dim**0.5, state).reshape(-1)


@pytest.mark.parametrize("tier", TIERS)
@settings(max_examples=25)
@given(
    layer=st.builds(
        Layer,
        key_dim=st.sampled_from([5, 32, 128]),
        repeats=st.integers(1, 3),
        value_dim=st.integers(1, 130),
        taps=st.integers(1, 7),
        dilation=st.integers(1, 4),
        tiled=st.booleans(),
        is_mamba=st.booleans(),
    ),
    cuts=st.lists(st.integers(1, LENGTH - 1), max_size=20),
)
def test_the_recurrence_is_accurate_and_ignores_chunking(tier, layer, cuts):
    whole = layer.runner(tier, 1)(0, LENGTH, [(LENGTH, 0)])
    expected = np.array(list(layer.reference()))
    # Mamba's queries and keys are not normalized, so its sums, and their rounding errors, are far larger.
    np.testing.assert_allclose(whole, expected, atol=2e-6 * np.abs(expected).max() if layer.is_mamba else 3e-5)

    run, slot = layer.runner(tier, 3), 0
    for start, end in itertools.pairwise(sorted({0, LENGTH, *cuts})):
        source, slot = [(start, slot)] * bool(start), end % 2  # sometimes in place
        assert (run(start, end, [*source, (end, slot)]) == whole[start:end]).all()


@pytest.mark.parametrize("is_mamba", [False, True])
def test_any_saved_state_can_be_taken_up_again_and_again(is_mamba):
    run = Layer(is_mamba=is_mamba).runner(TIERS[0], 2)
    saved = [(20, 0), (21, 1), (22, 2), (40, 3)]
    whole = run(0, LENGTH, [*saved, (LENGTH, 4)])
    for position, slot in saved * 2:
        assert (run(position, LENGTH, [(position, slot), (LENGTH, 5)]) == whole[position:]).all()


@pytest.mark.parametrize(
    "states",
    [
        [],
        [(9, 0)],
        [(5, 0)],
        [(5, 0), (8, 1)],
        [(5, 0), (10, 1)],
        [(5, 6), (9, 0)],
        [(5, 0), (5, 1), (9, 2)],
        [(4, 0), (9, 0)],
    ],
)
def test_states_that_do_not_fit_the_chunk_are_refused(states):
    with pytest.raises(ValueError, match="state"):
        Layer().runner(TIERS[0], 1)(5, 9, states)


@pytest.mark.parametrize(("floats", "taps", "dilation"), [(63, 3, 1), (64, 3, 2), (9999, 26, 1), (9999, 3, 0)])
def test_a_convolution_that_outgrows_its_state_is_refused(floats, taps, dilation):
    rig, state = Rig(TIERS[0]), placed(_native.StateLayer(floats), 1)
    with pytest.raises(ValueError, match=r"state|too far back"):
        rig.program.convolve(rig.output(20), state, [1.0] * 20 * taps, [], dilation, False, rig.output(20))
