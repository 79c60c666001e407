import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.native import TIERS, Rig, activation, pack, weights
from tokenmill.backends.cpu import _native

WIDTH, INNER, EXPERTS = 45, 19, 12


def mix(tier, threads, x, logits, matrices, routing):
    """Returns a function from rows to their results."""
    rig = Rig(tier, threads)
    experts = [tuple(weights(pack(rig.device, matrix)) for matrix in expert) for expert in matrices]
    room, out = rig.output(routing[0] * (32 + 32 + 64)), rig.output(WIDTH)
    inputs = rig.input(x), rig.input(logits)
    rig.program.experts(*inputs, experts, _native.Routing(*routing), activation("relu"), room, out)
    return lambda rows: rig.run(out, rows)


def random_layer(rng, rows):
    x, logits = rng.standard_normal((rows, WIDTH), np.float32), rng.standard_normal((rows, EXPERTS), np.float32)
    shapes = [(INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)]
    return x, logits, [[rng.standard_normal(shape, np.float32) / 6 for shape in shapes] for _ in range(EXPERTS)]


@pytest.mark.parametrize("tier", TIERS)
@settings(max_examples=25)
@given(
    rows=st.integers(1, 300),
    top_k=st.integers(1, 6),
    is_sigmoid=st.booleans(),
    normalizes=st.booleans(),
    grouping=st.sampled_from([(1, 1, 1), (4, 2, 1), (3, 2, 2)]),
)
def test_experts_match_numpy_whatever_shares_the_step(tier, rows, top_k, is_sigmoid, normalizes, grouping):
    rng = np.random.default_rng([rows, top_k])
    x, logits, matrices = random_layer(rng, rows)
    bias, scales = rng.random(EXPERTS) / 10, rng.random(EXPERTS) + 1
    routing = (top_k, is_sigmoid, normalizes, *grouping, bias.tolist(), scales.tolist())

    together = mix(tier, 1, x, logits, matrices, routing)(range(rows))

    groups, top_groups, judged_by = grouping
    for row, odds, actual in zip(x, np.exp(logits.astype(float)), together, strict=True):
        scores = odds / (1 + odds if is_sigmoid else odds.sum())
        merits = (scores + bias).reshape(groups, -1)
        merits[np.argsort(-np.sort(merits)[:, -judged_by:].sum(1))[top_groups:]] = -np.inf
        chosen = np.argsort(-merits.reshape(-1))[:top_k]
        shares = scores[chosen] / (scores[chosen].sum() if normalizes else 1) * scales[chosen]
        answers = [down @ ((gate @ row).clip(0) * (up @ row)) for gate, up, down in (matrices[i] for i in chosen)]
        np.testing.assert_allclose(actual, shares @ answers, atol=3e-5)
    some = rng.permutation(rows)[:5].tolist()
    assert (mix(tier, 3, x, logits, matrices, routing)(some) == together[some]).all()


def test_only_chosen_experts_are_read_and_a_nan_spoils_only_its_row():
    x, logits, matrices = random_layer(np.random.default_rng(0), 4)
    logits[:, 5], logits[2] = -50, np.nan
    matrices[5] = [matrix * np.nan for matrix in matrices[5]]
    routing = (3, False, True, 4, 2, 1, [0.0] * EXPERTS, [1.0] * EXPERTS)
    assert np.isnan(mix(TIERS[0], 2, x, logits, matrices, routing)(range(4))).any(1).tolist() == [0, 0, 1, 0]


@pytest.mark.parametrize(
    "counts", [(13, 1, 1, 1), (0, 1, 1, 1), (2, 5, 1, 1), (2, 4, 5, 1), (4, 4, 1, 1), (2, 4, 2, 4)]
)
def test_a_routing_that_does_not_fit_is_refused(counts):
    top_k, *grouping = counts
    routing = (top_k, False, True, *grouping, [0.0] * EXPERTS, [1.0] * EXPERTS)
    with pytest.raises(ValueError, match=r"do not fit|out of range"):
        mix(TIERS[0], 1, *random_layer(np.random.default_rng(0), 1), routing)
