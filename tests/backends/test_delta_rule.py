import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.native import TIERS, Rig, placed
from tokenmill.backends.cpu import _native

KEY_HEADS, LENGTH = 2, 60


class Layer:
    def __init__(self, key_dim=12, repeats=2, value_dim=40, taps=4, tiled=False):
        rng = np.random.default_rng([key_dim, repeats, value_dim])
        self.shape = (KEY_HEADS, key_dim, KEY_HEADS * repeats, value_dim, taps, tiled)
        heads = KEY_HEADS * repeats
        channels = 2 * KEY_HEADS * key_dim + heads * value_dim
        self.inputs = [rng.standard_normal((LENGTH, width), np.float32) for width in (channels, heads, heads)]
        self.weights = [rng.standard_normal((channels, taps)), rng.random(heads) / 4, rng.standard_normal(heads)]

    def runner(self, tier, threads):
        rig, (_, _, heads, value_dim, *_) = Rig(tier, threads), self.shape
        room, out = rig.output(self.inputs[0].shape[1]), rig.output(heads * value_dim)
        state, weights = placed(_native.StateLayer(*self.shape), 6), (w.reshape(-1).tolist() for w in self.weights)
        rig.program.delta_rule(*map(rig.input, self.inputs), state, *weights, room, out)
        return lambda start, end, states: rig.run(out, range(start, end), start, states=states)

    def reference(self):
        _, key_dim, heads, value_dim, taps, tiled = self.shape
        (qkv, dt, beta), (convolution, decay_rate, dt_bias) = self.inputs, self.weights
        padded = np.pad(qkv, ((taps - 1, 0), (0, 0)))
        mixed = sum(padded[tap : tap + LENGTH] * convolution[:, tap] for tap in range(taps))
        mixed /= 1 + np.exp(-mixed)
        pairs = mixed[:, : 2 * KEY_HEADS * key_dim].reshape(LENGTH, 2, KEY_HEADS, key_dim)
        pairs = pairs / np.sqrt((pairs**2).sum(-1, keepdims=True) + 1e-6)
        pairs = pairs[:, :, np.arange(heads) % KEY_HEADS if tiled else np.arange(heads) // (heads // KEY_HEADS)]
        values, state = mixed[:, -heads * value_dim :].reshape(LENGTH, heads, -1), np.zeros((heads, key_dim, value_dim))
        for (query, key), value, time, gate in zip(pairs, values, dt, beta, strict=True):
            state *= np.exp(-decay_rate * np.logaddexp(0, time + dt_bias))[:, None, None]
            miss = (value - np.einsum("hk,hkv->hv", key, state)) / (1 + np.exp(-gate))[:, None]
            state += key[:, :, None] * miss[:, None]
            yield np.einsum("hk,hkv->hv", query / key_dim**0.5, state).reshape(-1)


@pytest.mark.parametrize("tier", TIERS)
@settings(max_examples=25)
@given(
    layer=st.builds(
        Layer, st.sampled_from([5, 32, 128]), st.integers(1, 3), st.integers(1, 130), st.integers(1, 5), st.booleans()
    ),
    cuts=st.lists(st.integers(1, LENGTH - 1), max_size=20),
)
def test_the_recurrence_is_accurate_and_ignores_chunking(tier, layer, cuts):
    whole = layer.runner(tier, 1)(0, LENGTH, [(LENGTH, 0)])
    np.testing.assert_allclose(whole, list(layer.reference()), atol=3e-5)

    run, slot = layer.runner(tier, 3), 0
    for start, end in itertools.pairwise(sorted({0, LENGTH, *cuts})):
        source, slot = [(start, slot)] * bool(start), end % 2  # sometimes in place
        assert (run(start, end, [*source, (end, slot)]) == whole[start:end]).all()


def test_any_saved_state_can_be_taken_up_again_and_again():
    run = Layer().runner(TIERS[0], 2)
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
