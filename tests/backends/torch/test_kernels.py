"""Each kernel against a plain reference in f64, and against itself with its rows batched another way."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.gpu import ON_GPU
from tests.support.kernel_rig import KernelRig
from tests.support.sparse import sparse_attention, sparse_inputs
from tokenmill.backends.ops import Activation, PagedKv, Routing
from tokenmill.backends.torch.kernels import matmul

# On a GPU: one step for each shape of tile.
STEPS = [1, 17, 40, 100, 300, 2100] if ON_GPU else [1, 17]


@pytest.fixture
def rig(device):
    return KernelRig(device)


def error(got, expected):
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def product(layer):
    return lambda ops, x: ops.linear(x, layer)[0]


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("f32", 1e-6), ("bf16", 3e-3), ("q6_k", 8e-3)]
    + [(dtype, 1e-3) for dtype in ("f16", "q8_0", "q4_0", "q4_1", "q4_k", "mxfp4", "fp4_16")],
)
def test_products_and_lookups_in_every_stored_type(rig, dtype, tolerance):
    """The bounds are the rounding of inputs and weights to 16 bits, or for q6_k to int8."""
    layer, weights = rig.layer(dtype, 4100 if ON_GPU else 70, 768, bias=True)
    x = rig.random(sum(STEPS), 768)
    together = rig.run(product(layer), x)
    assert error(together, x @ weights.T + layer.bias.to_float32()) < tolerance
    assert np.array_equal(rig.run(product(layer), x, steps=STEPS), together)
    assert error(rig.run(lambda ops, _: ops.embed(layer), x), weights[: len(x)]) < tolerance


@pytest.mark.parametrize(("dtype", "tolerance"), [("f32", 1e-6), ("q4_1", 1e-3)])
def test_splits_give_the_same_bits_in_one_program_and_in_many(rig, monkeypatch, dtype, tolerance):
    outputs, rows = (1024, 2100) if ON_GPU else (70, 131)
    layer, weights = rig.layer(dtype, outputs, 1312, bias=True)
    x, parts, launch = rig.random(rows, 1312), [], matmul.launch

    def watch(kernel, grid, *arguments, **constants):
        parts.extend([grid[1]] if kernel is matmul._multiply and grid[0] else [])
        launch(kernel, grid, *arguments, **constants)

    monkeypatch.setattr(matmul, "launch", watch)
    together = rig.run(product(layer), x)
    assert error(together, x @ weights.T + layer.bias.to_float32()) < tolerance
    assert np.array_equal(rig.run(product(layer), x[:18], steps=[1, 17]), together[:18])
    assert parts == [1, 3, 3]


@pytest.mark.parametrize(
    ("outputs", "inputs"), [(1024, 4096), (4096, 4096), (4096, 12288), (6144, 4096), (24576, 4096)]
)
def test_one_row_has_work_for_every_processor_of_an_h100(monkeypatch, outputs, inputs):
    grids, on_meta = [], partial(torch.empty, device="meta")
    monkeypatch.setattr(matmul, "launch", lambda kernel, grid, *_, **__: grids.append(grid))
    matrix = matmul.Matrix(matmul.Format(torch.bfloat16, 16), inputs, on_meta(1, outputs, inputs), None, None, None)
    matmul.multiply(on_meta(1, inputs), matrix, matmul.Hardware(132, 227 * 1024))
    assert math.prod(grids[0]) >= 128


@pytest.mark.parametrize(("weight_format", "tolerance"), [("int8", 0.006), ("int4", 0.076)])
def test_rounded_weights(device, weight_format, tolerance):
    """On normal weights, a 4-bit grid that merely spans each group is wrong by 0.078."""
    rig = KernelRig(device, weight_format)
    layer, weights = rig.layer("f32", 90, 500)
    x = rig.random(20, 500)
    assert error(rig.run(product(layer), x), x @ weights.T) < tolerance


def attention(cache, queries, keys, values, cap, sinks):
    count, dim = len(queries), cache.head_dim
    queries = queries.reshape(count, -1, dim).transpose(1, 0, 2).astype(np.float64)
    keys, values = (part.reshape(count, -1, dim).transpose(1, 0, 2) for part in (keys, values))
    keys, values = (part.repeat(len(queries) // cache.heads, 0) for part in (keys, values))
    values = keys[..., : cache.latent_dim] if cache.latent_dim else values
    scores = queries @ keys.transpose(0, 2, 1) * dim**-0.5
    scores = cap * np.tanh(scores / cap) if cap else scores
    distance = np.arange(count)[:, None] - np.arange(count)
    weights = np.exp(scores) * ((distance >= 0) & (distance < (cache.window or count)))
    totals = weights.sum(-1, keepdims=True) + (np.exp(sinks.to_float32())[:, None, None] if sinks else 0)
    return (weights / totals @ values).transpose(1, 0, 2).reshape(count, -1)


SMALL_CACHES = [
    (PagedKv(1, 20), 3, "f16", 0, False),
    (PagedKv(1, 24, window=70), 1, "u8", 2.0, True),
    (PagedKv(1, 54, latent_dim=44), 2, "u8", 0, False),
]
REAL_CACHES = [
    (PagedKv(2, 128), 8, "f16", 0, False),
    (PagedKv(2, 128), 14, "u8", 0, False),
    (PagedKv(2, 128), 2, "f32", 0, False),
    (PagedKv(1, 64, window=128), 8, "f16", 0, True),
    (PagedKv(2, 256, window=700), 4, "f16", 30.0, False),
    (PagedKv(1, 512), 4, "f16", 0, False),
    (PagedKv(1, 576, latent_dim=512), 16, "f16", 0, False),
]


@pytest.mark.parametrize(("cache", "heads", "kv_dtype", "cap", "has_sinks"), SMALL_CACHES + REAL_CACHES * ON_GPU)
def test_attention_over_several_pieces(rig, cache, heads, kv_dtype, cap, has_sinks):
    steps = [1, 250, 8, 1, 1300, 1, 5, 30] if ON_GPU else [252, 8, 1]
    queries = 2 * rig.random(sum(steps), heads * cache.head_dim)
    keys, values = (rig.random(sum(steps), cache.heads * cache.head_dim) for _ in range(2))
    scoring = {"cap": cap, "sinks": rig.floats(heads) if has_sinks else None}
    chunked = rig.attend(cache, kv_dtype, queries, keys, values, steps, **scoring)
    tolerance = {"f32": 2e-6, "f16": 1e-3, "u8": 2e-2}[kv_dtype]
    assert error(chunked, attention(cache, queries, keys, values, **scoring)) < tolerance
    assert np.array_equal(rig.attend(cache, kv_dtype, queries, keys, values, None, **scoring), chunked)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f16", 2e-3), ("q4_1", 2e-3)])
def test_experts(rig, dtype, tolerance):
    experts, weights = rig.experts(dtype, 5, 64, 96)
    x, scores = rig.random(sum(STEPS), 96), rig.random(sum(STEPS), 5)

    def function(ops, x, scores):
        return ops.experts(x, scores, Routing(2), experts, Activation("relu"))

    shares = np.exp(scores) * (scores >= np.sort(scores)[:, -2:-1])
    answers = [(np.maximum(x @ gate.T, 0) * (x @ up.T)) @ down.T for gate, up, down in weights]
    together = rig.run(function, x, scores)
    assert error(together, np.einsum("re,erw->rw", shares / shares.sum(1, keepdims=True), answers)) < tolerance
    assert np.array_equal(rig.run(function, x, scores, steps=STEPS), together)

    x[0] = scores[0] = np.nan
    spoilt = rig.run(function, x, scores)
    assert np.isnan(spoilt[0]).all()
    assert np.array_equal(spoilt[1:], together[1:])


def delta_rule(convolution, rule, qkv, dt, beta):
    taps = convolution.weight.to_float32()[:, 0].T
    past = np.concatenate([np.zeros((3, qkv.shape[1])), qkv])
    mixed = sum(past[tap : tap + len(qkv)] * taps[tap] for tap in range(4))
    *both, values = np.split(mixed / (1 + np.exp(-mixed)), np.array([1, 2]) * rule.key_heads * rule.key_dim, axis=1)
    heads = np.arange(rule.value_heads)
    key_heads = heads % rule.key_heads if rule.tiled else heads // (rule.value_heads // rule.key_heads)
    both = (part.reshape(len(qkv), rule.key_heads, -1)[:, key_heads] for part in both)
    queries, keys = (part / np.sqrt(np.square(part).sum(-1, keepdims=True) + 1e-6) for part in both)
    decays = np.exp(-rule.decay_rate.to_float32() * np.logaddexp(0, dt + rule.dt_bias.to_float32()))
    state = np.zeros((rule.value_heads, rule.value_dim, rule.key_dim))
    for query, key, value, decay, share in zip(queries, keys, values, decays, 1 / (1 + np.exp(-beta)), strict=True):
        state *= decay[:, None, None]
        missing = value.reshape(rule.value_heads, -1) - np.einsum("hvk,hk->hv", state, key)
        state += np.einsum("hv,hk,h->hvk", missing, key, share)
        yield np.einsum("hvk,hk->hv", state, query).reshape(-1) / np.sqrt(rule.key_dim)


@pytest.mark.parametrize("sizes", [(2, 12, 4, 10, True)] + [(2, 128, 4, 128, False)] * ON_GPU)
def test_the_recurrence(rig, sizes):
    layers, steps = rig.recurrent_layers(*sizes), [1, 2, 6, 1] + [300] * ON_GPU
    inputs = [rig.random(sum(steps), width) for width in (layers[0].weight.shape[0], 4, 4)]
    chunked = rig.recur(layers, *inputs, steps)
    assert error(chunked, np.array(list(delta_rule(*layers, *inputs)))) < 1e-5
    assert np.array_equal(rig.recur(layers, *inputs, None), chunked)


@pytest.mark.parametrize(("kv_dtype", "ratio", "top_k", "tolerance"), [("f32", 2, 5, 1e-5), ("u8", 4, 3, 0.03)])
def test_sparse_attention(rig, kv_dtype, ratio, top_k, tolerance):
    steps = [14, 1, 9, 1] + [3000, 1] * ON_GPU
    inputs, layers = (
        sparse_inputs(rig.rng, sum(steps), 1, 3, 20, 5),
        (PagedKv(1, 20), PagedKv(1, 5, compress_ratio=ratio)),
    )
    chunked = rig.attend_sparse(*layers, top_k, inputs, steps, kv_dtype)
    assert error(chunked, np.array(list(sparse_attention(*inputs, 20, ratio, top_k)))) < tolerance
    assert np.array_equal(rig.attend_sparse(*layers, top_k, inputs, None, kv_dtype), chunked)
