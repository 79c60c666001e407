import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.native import TIERS, Rig, placed
from tests.support.sparse import sparse_attention, sparse_inputs
from tokenmill.backends.cpu import _native

KV_HEADS = 2
# The largest error that each type's rounding of keys and values explains.
TOLERANCES = {"f32": 2e-5, "f16": 5e-3, "i16": 5e-3, "u8": 0.08}


def runner(tier, threads, inputs, kv_type, head_dim, ratio, top_k):
    length = len(inputs[0])
    rig, blocks = Rig(tier, threads, length), np.random.default_rng(0).permutation(length // 16 + 1).tolist()
    queries, keys, values, index_queries, index_keys = map(rig.input, inputs)
    cache = placed(_native.KvLayer(_native.KvType[kv_type], KV_HEADS, head_dim), len(blocks))
    index, out = placed(_native.KvLayer.indexer(inputs[4].shape[1], ratio), len(blocks)), rig.output(inputs[0].shape[1])
    rig.program.store_kv(keys, values, cache)
    rig.program.store_kv(index_keys, index_keys, index)
    rig.program.attend_sparse(queries, cache, head_dim**-0.5, index_queries, index, top_k, out)
    return lambda start, end: rig.run(out, range(start, end), start, blocks)


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("kv_type", TOLERANCES)
@settings(max_examples=8)
@given(
    shape=st.tuples(st.integers(1, 13), st.sampled_from([6, 20, 64]), st.integers(1, 40)),
    ratio=st.sampled_from([2, 4, 8, 16]),
    budget=st.integers(1, 300),
    cuts=st.lists(st.integers(1, 559), max_size=12),
)
def test_it_is_accurate_and_ignores_chunking_and_threads(tier, kv_type, shape, ratio, budget, cuts):
    inputs = sparse_inputs(np.random.default_rng(shape), 560, KV_HEADS, *shape)
    sizes = (shape[1], ratio, -(-budget // ratio))
    whole = runner(tier, 1, inputs, kv_type, *sizes)(0, 560)
    np.testing.assert_allclose(whole, list(sparse_attention(*inputs, *sizes)), atol=TOLERANCES[kv_type])

    run = runner(tier, 3, inputs, kv_type, *sizes)
    for start, end in itertools.pairwise(sorted({0, 559, 560, *cuts})):
        assert (run(start, end) == whole[start:end]).all()


def test_scores_that_are_not_finite_select_only_tokens_that_exist():
    inputs = sparse_inputs(np.random.default_rng(0), 100, KV_HEADS, 2, 20, 8)
    inputs[3][::3], inputs[4][::7] = np.nan, np.inf
    assert np.isfinite(runner(TIERS[0], 2, inputs, "f32", 20, 4, 3)(0, 100)).all()


@pytest.mark.parametrize(("head_dim", "ratio"), [(0, 4), (641, 4), (8, 1), (8, 3), (8, 32)])
def test_an_indexer_that_does_not_fit_the_blocks_is_refused(head_dim, ratio):
    with pytest.raises(ValueError, match="indexer"):
        _native.KvLayer.indexer(head_dim, ratio)
